"""RADICAL-Pilot: for real where a private network can be had, and with a stand-in client for what goes wrong."""

import csv
import os
import select
import shutil
import subprocess
import sys

import pytest
from support import photos, refusal

import jaxwir
from jaxwir.main import main
from jaxwir.serving import pilot

# RADICAL-Pilot listens on every interface, so it runs only where there is none but loopback.
PRIVATE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
HAS_PRIVATE = shutil.which("unshare") and subprocess.run([*PRIVATE, "true"]).returncode == 0

# Does the first shard, fails the second, and never gets to the third. It leaves a process behind.
STAND_IN = """
import pathlib, subprocess, sys
from jaxwir.serving import pilot_task
subprocess.Popen(["sleep", "600"], stdout=open(pathlib.Path(__file__).with_name("agent"), "w"))
pilot_task.run(pathlib.Path("0.in"))
pathlib.Path("4.failed").write_text("out of memory")
sys.stdin.read()
"""


@pytest.mark.skipif(not HAS_PRIVATE, reason="needs a network namespace")
def test_a_real_pilot_gives_the_answers_of_this_process(edge, tmp_path):
    folder = tmp_path / "my photos"
    photos(folder, 20)[3].write_bytes(b"ruined")
    words = [sys.executable, "-m", "jaxwir.main", "classify", edge / "run", ".", f"--out={tmp_path / 'out.csv'}"]
    flags = ["--pilot=local.localhost", "--pilot.cores=2", "--pilot.shard=12", "--pilot.timeout_s=400"]
    before = sorted(folder.rglob("*"))
    subprocess.run([*PRIVATE, *words, *flags], cwd=folder, check=True)
    assert sorted(folder.rglob("*")) == before

    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    expected = jaxwir.classify(edge / "run", folder)
    assert [(row["path"], row["label"].strip("[]"), row["error"]) for row in rows] == [
        (one.path, one.label or "", one.error or "") for one in expected
    ]
    chances = [float(row["probability"] or 0) for row in rows]
    assert chances == pytest.approx([one.probability or 0 for one in expected], abs=2e-4)


def test_failed_and_late_tasks_name_their_files_and_the_rest_is_kept(edge, tmp_path, monkeypatch, capsys):
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(pilot, "CLIENT", "stand_in")
    folder, index = tmp_path / "photos", tmp_path / "index"
    photos(folder, 10)
    os.mkfifo(tmp_path / "agent")
    agent = os.open(tmp_path / "agent", os.O_RDONLY | os.O_NONBLOCK)

    class Clock:
        """The time is up once the stand-in has done all that it will."""

        sleep = staticmethod(pilot.time.sleep)
        monotonic = staticmethod(lambda: 999 * any(pilot.cache_folder().glob("pilot/*/4.failed")))

    monkeypatch.setattr(pilot, "time", Clock)
    words = ["index", str(folder), f"--index={index}", f"--run={edge / 'run'}"]
    assert main([*words, "--pilot=local.localhost", "--pilot.shard=4", "--pilot.timeout_s=5"]) == 1
    assert "did not finish 6 files" in capsys.readouterr().err
    assert select.select([agent], [], [], 60)[0], "the pipe closes when the process that was left behind ends"
    reasons = [line.split(": ", 1)[1].split(" (logs")[0] for line in (index / "skipped.txt").read_text().splitlines()]
    assert sorted(reasons) == ["task 4: out of memory"] * 4 + ["task 8: no result in 5 s"] * 2
    assert jaxwir.update_index(folder, index)[1:5] == (10, 6, 0, [])
    query = folder / "2" / "1.png"
    assert jaxwir.open_index(index).search(query)[0][0] == (str(query), pytest.approx(1), "2")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--pilot.cores=2"], "needs a resource"),
        (["--pilot=x", "--pilot.core=2"], "did you mean 'cores'"),
        (["--pilot=x", "--pilot.cores=two"], "must be of type int"),
        (["--pilot=x", "--pilot.task_cores=0"], "task_cores"),
    ],
)
def test_a_wrong_option_is_named(capsys, flags, words):
    assert words in refusal(capsys, "classify", "run", "photos", *flags)
