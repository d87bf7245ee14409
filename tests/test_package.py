"""The wheel, used far from the checkout."""

import csv
import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT


def test_the_quick_preset_runs_from_the_wheel(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("jaxwir", "configs", "launch"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    zipfile.ZipFile(next((source / "dist").glob("*.whl"))).extractall(site)
    assert all((site / file.relative_to(ROOT)).exists() for file in ROOT.glob("jaxwir/**/*.*") if file.suffix != ".pyc")
    assert all((site / "jaxwir" / file.relative_to(ROOT)).exists() for file in ROOT.glob("launch/*.*"))

    environment = {
        name: value for name, value in os.environ.items() if name not in ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")
    }
    done = subprocess.run(
        [sys.executable, "-m", "jaxwir.main", "--config=configs/e2e.py"],
        cwd=site,
        env=environment | {"JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "embedded Fashion-MNIST sample" in done.stderr
    assert "x cpu" in done.stderr
    with (site / "runs" / "e2e-quick" / "results.csv").open() as file:
        (row,) = (row for row in csv.DictReader(file) if (row["scheme"], float(row["snr_db"])) == ("e2e", 20))
    assert float(row["top1"]) > 0.8
    assert (site / "runs" / "e2e-quick" / "report.html").exists()
