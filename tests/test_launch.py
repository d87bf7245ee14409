"""The launcher, against a fake gcloud and sbatch that really run its scripts, and a bucket on loopback."""

import json
import os
import shlex
import subprocess
import sys
import tarfile
import time

import numpy as np
import pytest
from support import ROOT, SMALL_VGG, assert_same_run, free_port, tiny_flags, until

import jaxwir
from jaxwir.io import files
from launch import machines
from launch.main import main

AWKWARD = """it's "a" $(touch pwned) `b`; c\\ é\n*"""
CLOUD = ("--project=p", "--zone=z")


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """The fake cloud's folder. The working folder is a user's project."""
    folder, project = tmp_path / "cloud", tmp_path / "my project"
    folder.mkdir()
    project.mkdir()
    (project / "my config.py").write_text(
        "import jaxwir\ndef get_config(): return jaxwir.load_config('e2e', {'channel.name': 'parts.links:noted'})"
    )
    (project / "parts").mkdir()
    (project / "parts" / "links.py").write_text("def noted(key, z, snr_db, *, note=''): return z")
    monkeypatch.chdir(project)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "parts", raising=False)  # an example in the docs has that name too
    monkeypatch.setattr(machines, "POLL_S", 0.2)
    monkeypatch.setenv("PATH", f"{ROOT / 'tests' / 'fakes'}:{os.environ['PATH']}")
    for name, value in {"CLOUD": folder, "PYTHON": sys.executable, "PORT": free_port(), "JOB": "echo done"}.items():
        monkeypatch.setenv(f"FAKE_{name}", str(value))
    yield folder
    subprocess.run(["gcloud", "fake", "preempt"], capture_output=True)
    for name in ("parts", "parts.links"):
        sys.modules.pop(name, None)


@pytest.fixture
def unchecked(monkeypatch):
    """Tracing the model before each launch is tested once."""
    monkeypatch.setattr(jaxwir, "dry_run", lambda *_: [])


def launch(capsys, *words):
    capsys.readouterr()
    status = main([str(word) for word in words])
    return status, "".join(capsys.readouterr())


def words_in(file):
    return file.read_text().split("\0")[:-1]


def calls(cloud, verb):
    return [call for call in map(json.loads, (cloud / "calls").read_text().splitlines()) if verb in call]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("machine", "platform", "coordinator", "need", "flag"),
    [
        ("ct6e-standard-1t", "tpu", "", "jax[tpu]", "--image-family=ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"),
        ("g2-standard-8", "gpu", "", "jax[cuda13]", "--instance-termination-action=DELETE"),
        ("v5litepod-8", "tpu", "auto", "jax[tpu]", "--runtime-version=v2-alpha-tpuv5-lite"),
    ],
)
def test_a_job_gets_the_users_files_and_words(
    cloud, bucket, capsys, monkeypatch, machine, platform, coordinator, need, flag
):
    for name in (".env", "notes.txt", ".venv/x.py", "env/pyvenv.cfg", "env/x.py", "../far away.npz", "extra/a.txt"):
        files.write_whole(files.place(name), "x")
    files.write_whole(files.place("requirements.txt"), "their-library\n")
    monkeypatch.setenv("FAKE_JOB", "cat '../data/far away.npz' parts/links.py; ls ../site/jaxwir/configs")
    workdir, note = f"{bucket}/it's a $run", f"--config.channel.note={AWKWARD}"
    words = f"--machine={machine}", f"--workdir={workdir}", "--config=my config.py", note, "--max_hours=0.5"
    status, said = launch(capsys, "up", *CLOUD, *words, "--config.data.source=../far away.npz", "--include=extra")

    assert status == 0, said
    assert "xdef noted" in said
    assert "study.py" in said
    sent = ["--config=my config.py", note, "--config.data.source=../data/far away.npz", f"--workdir={workdir}"]
    assert words_in(cloud / "job") == [platform, coordinator, "-P", "-m", "jaxwir.main", *sent]
    assert not list(cloud.rglob("pwned"))
    assert {need, "their-library"} < set((cloud / "installed").read_text().splitlines())
    assert f"--python={(ROOT / '.python-version').read_text().strip()} " in (cloud / "venv").read_text()
    assert "tensorflow\n" not in (cloud / "installed").read_text()
    with tarfile.open(next(cloud.glob("jaxwir.*/shipment.tar"))) as archive:
        own = {name.removeprefix("work/") for name in archive.getnames() if name.startswith("work/")}
    assert own == {"my config.py", "parts/links.py", "requirements.txt", "extra/a.txt"}

    (creation,) = calls(cloud, "create")
    (cap,) = (int(word.partition("=")[2][:-1]) for word in creation if "duration=" in word)
    assert flag in creation
    assert 1700 < cap <= 2100
    assert not (cloud / "machine.json").exists()
    assert "is absent\njob: finished" in launch(capsys, "status", workdir)[1]


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize(
    ("job", "hours", "outcome"),
    [("kill $$", 1, "failed with exit status 143"), ("/bin/sleep 600", 1e-4, "reached its time cap")],
)
def test_a_machine_deletes_itself_with_no_one_watching(cloud, bucket, capsys, monkeypatch, job, hours, outcome):
    monkeypatch.setenv("FAKE_JOB", job)
    words = "--machine=v6e-8", f"--workdir={bucket}/a", f"--max_hours={hours}", "--detach"
    assert launch(capsys, "up", *CLOUD, *words)[0] == 0
    until(lambda: not (cloud / "machine.json").exists())
    assert f"job: {outcome}" in launch(capsys, "status", f"{bucket}/a/")[1]
    assert launch(capsys, "watch", f"{bucket}/a")[0] == 1
    assert len(calls(cloud, "create")) == 1


@pytest.mark.usefixtures("unchecked")
def test_down_ends_a_job_for_good(cloud, bucket, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_JOB", "echo working; /bin/sleep 600")
    words = "up", *CLOUD, "--machine=g2-standard-8", f"--workdir={bucket}/a", "--spot", "--detach"
    launch(capsys, *words)
    until(lambda: "working" in launch(capsys, "logs", f"{bucket}/a")[1])
    assert "is running\njob: under way\ntime cap: 4.0 hours" in launch(capsys, "status", f"{bucket}/a")[1]
    assert "already has a machine" in launch(capsys, *words)[1]
    assert launch(capsys, "down", f"{bucket}/a", "--dry_run")[1].startswith("gcloud compute instances delete")
    assert (cloud / "machine.json").exists()

    assert launch(capsys, "down", f"{bucket}/a")[0] == 0
    assert not (cloud / "machine.json").exists()
    assert "stopped" in launch(capsys, "watch", f"{bucket}/a")[1]
    assert len(calls(cloud, "create")) == 1


@pytest.mark.usefixtures("unchecked")
def test_machines_that_cannot_reach_the_bucket_are_not_replaced_for_ever(cloud, bucket, capsys):
    (cloud / "no_access").touch()
    status, said = launch(capsys, "up", *CLOUD, "--machine=g2-standard-8", f"--workdir={bucket}/a", "--spot")
    assert (status, len(calls(cloud, "create"))) == (1, 3)
    assert "may read and write the bucket" in said


def test_a_machine_without_an_accelerator_fails_loudly(cloud, bucket, capsys, monkeypatch):
    monkeypatch.delenv("FAKE_JOB")
    status, said = launch(capsys, "up", *CLOUD, "--machine=ct6e-standard-1t", f"--workdir={bucket}/a", "--config=mec")
    assert status == 1
    assert "asks for a tpu, but JAX found only a cpu" in said
    assert not (cloud / "machine.json").exists()


@pytest.mark.xdist_group("hosts")
@pytest.mark.cpu_devices
@pytest.mark.usefixtures("plain")
def test_a_pre_empted_pod_resumes_in_the_bucket(cloud, bucket, shared, lone, capsys, monkeypatch):
    monkeypatch.delenv("FAKE_JOB")
    monkeypatch.setenv("FAKE_ACCELERATOR", "1")
    workdir, fields = f"{bucket}/runs/a", tiny_flags(SMALL_VGG | {"data.source": shared / "data.npz"})
    words = "--machine=v5litepod-16", "--spot", f"--workdir={workdir}", "--detach"
    assert launch(capsys, "up", *CLOUD, *words, *fields)[0] == 0
    until(lambda: list(files.place(workdir).glob("checkpoints/backbone/*/commit_success.txt")))
    subprocess.run(["gcloud", "fake", "preempt"], check=True)
    assert "is lost\njob: cut short" in launch(capsys, "status", workdir)[1]
    (files.place(workdir) / ".lock").unlink()  # a dead holder's lease takes a minute to run out, and has its own test

    time.sleep(1)  # logs are named by the second
    status, said = launch(capsys, "watch", workdir)
    assert (status, len(calls(cloud, "create"))) == (0, 2)
    assert "was lost; asking for another machine" in said
    assert "backbone: " not in said.partition("was lost")[2]
    assert not (cloud / "machine.json").exists()

    run = jaxwir.open_run(workdir)
    assert_same_run(run, lone)
    assert list(run.path.glob("tensorboard/joint/events*"))
    assert "Accuracy against SNR" in run.report().read_text()
    assert run.predict(np.zeros((1, 8, 8, 3), np.uint8)).probabilities.shape == (1, 7)


@pytest.mark.usefixtures("unchecked")
def test_slurm_runs_a_snapshot_again_after_pre_emption(cloud, capsys, monkeypatch):
    job = 'echo "in $PWD"; cat "${PYTHONPATH#*:}/parts/links.py"; [[ -e again ]] || { touch again; exit 143; }'
    monkeypatch.setenv("FAKE_JOB", job)
    monkeypatch.setenv("PYTHONPATH", "")
    note, workdir = f"--config.channel.note={AWKWARD}", files.place("runs/100% mine")
    words = "--machine=slurm", "--nodes=2", "--gpus=4", "--max_hours=1.5", "--flag", "--partition=a b"
    assert launch(capsys, "up", *words, "--workdir=runs/100% mine", "--config=my config.py", note)[0] == 0
    os.remove("parts/links.py")
    status, said = launch(capsys, "watch", workdir)

    assert status == 0
    assert said.count(f"in {os.getcwd()}\ndef noted") == 2
    *environment, config, sent_note, sent_workdir = words_in(cloud / "job")
    assert environment == ["gpu", "auto", "-P", "-m", "jaxwir.main"]
    assert (sent_note, sent_workdir) == (note, f"--workdir={workdir}")
    assert config == f"--config={next(workdir.glob('launch/*/work/my config.py'))}"
    wanted = {"--time=90", "--requeue", "--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=4", "--partition=a b"}
    assert wanted < set(words_in(cloud / "sbatch"))


@pytest.mark.usefixtures("unchecked")
def test_down_cancels_a_slurm_job(cloud, capsys, monkeypatch):
    monkeypatch.setenv("FAKE_JOB", "/bin/sleep 600")
    launch(capsys, "up", "--machine=slurm", "--workdir=a")
    until((cloud / "job").exists)
    assert "is running" in launch(capsys, "status", "a")[1]
    launch(capsys, "down", "a")
    assert "is absent\njob: stopped" in launch(capsys, "status", "a")[1]


def test_a_dry_run_prints_the_commands_and_touches_nothing(cloud, capsys, monkeypatch):
    monkeypatch.setattr(machines, "call", None)
    words = "up", *CLOUD, "--machine=v6e-32", "--workdir=gs://nowhere/a", "--dry_run", "--flag=--runtime-version=mine"
    status, said = launch(capsys, *words, "--config=mec")
    creation = shlex.split(next(line for line in said.splitlines() if line.startswith("gcloud")))
    assert status == 0
    assert creation[:5] == ["gcloud", "compute", "tpus", "queued-resources", "create"]
    assert [word for word in creation if "runtime" in word] == ["--runtime-version=mine"]
    assert "arguments=(--config=mec --workdir=gs://nowhere/a)" in said
    assert not list(cloud.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--machine=v5e-8"], "v5litepod-8"),
        (["--machine=big"], "--machine must be"),
        (["--workdir=runs/a"], "gs://BUCKET/FOLDER"),
        (["--workdir=gs://b/a*"], "without any of"),
        (["--workdir=gs://no-such-bucket/a"], "does not exist"),
        (["--max_hours=inf"], "--max_hours must be"),
        (["--flag=--max-run-duration=99d"], "cannot change --max-run-duration"),
        (["--machine=v5litepod-128"], "128 devices; try --config.stages.backbone.batch_size=128"),
        (["--machine=v4-96"], "48 devices; try --config.stages.backbone.batch_size=96"),
        (["--workdir=gs://BUCKET/a"], "lower case"),
        (["--nodes=2"], "does not apply"),
        (["--config.cut=9"], "cut must be from 1 to 3"),
        (["--config.data.source=missing"], "does not exist"),
        (["--include=../cloud"], "outside the working folder"),
    ],
)
def test_a_mistake_spends_nothing(cloud, bucket, capsys, words, message):
    status, said = launch(capsys, "up", *CLOUD, "--machine=g2-standard-8", f"--workdir={bucket}/a", *words)
    assert (status, said.count("\n")) == (1, 1)
    assert message in said
    assert not list(cloud.iterdir())
