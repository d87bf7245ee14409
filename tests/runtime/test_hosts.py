"""Two real processes on loopback, beside one."""

import os
import subprocess

import pytest
from support import SMALL_VGG, assert_same_run, free_port, start, tiny_flags, until

import jaxwir

pytestmark = [pytest.mark.xdist_group("hosts"), pytest.mark.cpu_devices]


@pytest.fixture
def pair(monkeypatch):
    started = []

    def both(*words, second=()):
        monkeypatch.setenv("JAXWIR_COORDINATOR", f"127.0.0.1:{free_port()}")
        monkeypatch.setenv("JAXWIR_PROCESSES", "2")
        for index in range(2):
            monkeypatch.setenv("JAXWIR_PROCESS_ID", str(index))
            started.append(start(*words, *second * index, devices=2, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE))
        monkeypatch.delenv("JAXWIR_COORDINATOR")
        return started[-2:]

    yield both
    for process in started:
        process.kill()
        process.communicate()


def test_two_processes_match_one_and_resume_after_a_kill(pair, shared, lone, tmp_path):
    fields = tiny_flags(SMALL_VGG | {"data.source": shared / "data.npz", "checkpoint_every_s": 0})
    first, second = pair(*fields, f"--workdir={tmp_path}")
    until(lambda: list(tmp_path.glob("checkpoints/backbone/[0-9]*[0-9]")))
    second.kill()
    first.communicate(timeout=200)
    assert first.returncode
    assert not (tmp_path / "results.csv").exists()

    processes = pair(*fields, f"--workdir={tmp_path}")
    logs = [process.communicate(timeout=300)[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert ["backbone: resuming at step" in log and "on 4 x cpu" in log for log in logs] == [True, False]
    assert_same_run(jaxwir.open_run(tmp_path), lone)
    assert len(os.listdir(tmp_path / "tensorboard" / "joint")) == 1


def test_only_the_first_process_writes_and_its_error_stops_all(pair, lone, shared, tmp_path):
    words = "sweep", lone.path, f"--data={shared / 'data.npz'}", f"--out={tmp_path / 'first.csv'}"
    processes = pair(*words, second=(f"--out={tmp_path / 'second.csv'}",))
    assert [process.wait(300) for process in processes] == [0, 0]
    assert os.listdir(tmp_path) == ["first.csv"]

    for process in pair(f"--workdir={lone.path}"):
        assert "use another --workdir" in process.communicate(timeout=100)[1].splitlines()[-1]
        assert process.returncode == 1
