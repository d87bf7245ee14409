"""The examples in the docs, run as written."""

import shlex
import sys
from unittest.mock import ANY

import pytest
from support import examples, refusal

import jaxwir
from jaxwir.main import main


def code(page, language):
    return "\n".join(examples(page, language))


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """The plug-in page's module, with some faulty parts added, in the working folder."""
    faulty = (
        "\ndef short(*, shape, symbols, rngs): return dense(shape=shape, symbols=symbols - 1, rngs=rngs)"
        "\ndef branching(key, z, snr_db): return z if snr_db > 0 else -z"
        "\ndef real(key, z, snr_db): return z.real"
        "\ndef bare(*, rngs): return nnx.Linear(3, 3, rngs=rngs)"
    )
    (tmp_path / "mine.py").write_text(code("plugins.md", "python") + faulty)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.usefixtures("mine")
def test_the_plug_in_examples_train_together():
    assert main(shlex.split(code("plugins.md", "sh").replace("\\\n", ""))[3:]) == 0
    run = jaxwir.open_run("runs/mine")
    (row,) = (row for row in run.results if (row.scheme, row.snr_db) == ("e2e", 20))
    assert (row.channel, row.estimator) == ("mine:phase_noise, degrees=10", "drawn")
    assert row.top1 > 0.95
    assert jaxwir.export(run.path).manifest["accuracy"]["packed"] > 0.95

    first = jaxwir.profile(run.config, classes=2)[0]
    assert first.device_macs == 64 * 9 * 16 * (3 + 16) + 64 * 16 * 64
    assert first.device_parameters == 9 * 16 * (3 + 16) + 2 * 3 * 16 + (64 * 16 + 1) * 64


@pytest.mark.usefixtures("mine")
@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("codec.name=mine:short", "must return a floating array of shape [2, 64], but gave float32[2, 62]"),
        ("channel.name=mine:branching", "the channel mine:branching failed: TracerBoolConversionError"),
        ("channel.name=mine:real", "must return a complexfloating array"),
        ("backbone.name=mine:bare", "with depth, front and back"),
        ("backbone.name=yours:net", "No module named 'yours'"),
        ("data.source=mine:pool", "the data source mine:pool failed"),
    ],
)
def test_a_faulty_plug_in_gets_one_sentence(capsys, flag, words):
    assert words in refusal(capsys, f"--config.{flag}")


def test_the_study_example(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(code("study.md", "python"))
    assert main([f"--config={tmp_path / 'mine.py'}", "--config.seeds=0", "--dry_run", f"--workdir={tmp_path}/a"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "train 5 codecs together on pyramid-seed0, cut 2" in lines
    assert sum("train the backbone" in line for line in lines) == 4
    assert not (tmp_path / "a").exists()


@pytest.mark.usefixtures("plain")
def test_the_python_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code("python.md", "python"), {})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["0.0", "10.0", "20.0"]


@pytest.mark.usefixtures("plain")
def test_the_drone_example_with_its_plug_ins(tmp_path, monkeypatch, capsys):
    parts, example = examples("uav-python.md", "python")
    (tmp_path / "parts.py").write_text(parts)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    exec(example, {})
    assert [line.split()[:2] for line in capsys.readouterr().out.splitlines()] == [["fixed", "0.0"], ["fading", ANY]]
    assert jaxwir.open_run("runs/fields").results[0].reward == "parts:deadline, limit_s=0.002"
