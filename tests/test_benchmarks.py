"""The benchmarks and the GPU's script run, at a size that times nothing."""

import json
import subprocess
import sys

import pytest
from support import ROOT

pytest.importorskip("torch", reason="needs the peer extra")
pytestmark = pytest.mark.usefixtures("plain")


def script(name, *flags):
    return subprocess.run([sys.executable, ROOT / "benchmarks" / name, *flags], capture_output=True, text=True)


def test_the_benchmark_runs_and_writes_its_json(tmp_path):
    done = script("run.py", "--size=tiny", f"--json={tmp_path / 'out.json'}")
    assert done.returncode == 0, done.stderr
    results = {result["case"]: result for result in json.loads((tmp_path / "out.json").read_text())}
    groups = {"infer", "sweep", "train", "uav", "mec", "study", "channel", "breadth", "command"}
    assert {name.split("_")[0] for name in results} == groups
    assert all(result["ours_s"] > 0 for result in results.values())
    assert all(result["peer_s"] > 0 for name, result in results.items() if not name.startswith("command"))
    assert results["train_4"]["flop"] == 3 * results["infer"]["flop"]  # 8 images either way
    assert [results[f"mec_search_{name}"]["same_neighbours"] for name in ("one", "256")] == [1, 1]
    assert not any(results["mec_serve"]["errors"].values())


def test_the_gpus_script_goes_on_where_it_stopped(tmp_path):
    def rehearse(*flags):
        wanted = "--only=accuracy_lean,channel_awgn", "--data=embedded:fashion_mnist"
        done = script("gpu_results.py", "--size=tiny", f"--out={tmp_path}", *wanted, *flags)
        assert done.returncode == 0, done.stderr
        lines = (tmp_path / "tiny" / "results.md").read_text().splitlines()[2:]
        return {cells[1]: cells[3:5] for cells in ([cell.strip() for cell in line.split("|")] for line in lines)}

    assert rehearse("--only=accuracy_lean", "--pieces=1", "--piece_s=0.1")["accuracy_lean"][0] == "not measured"
    table = rehearse()
    assert "top-5 at 20 dB, B = 32" in table["accuracy_lean"][0]
    assert [table[name][1] for name in ("accuracy_lean", "channel_awgn_8", "train_4")] == ["2", "1", ""]
