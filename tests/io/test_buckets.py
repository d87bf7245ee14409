"""Workdirs on gs://, through the real client and a server on loopback."""

import jax
import numpy as np
import pytest
from support import ROOT, refusal

import jaxwir
from jaxwir.io import buckets, files
from jaxwir.runs import checkpoint


def test_a_checkpoint_counts_only_once_it_is_whole(bucket):
    folder, weights = files.place(f"{bucket}/stage"), {"a": np.arange(3.0)}
    for step in (9, 10):
        checkpoint.save(folder, checkpoint.Checkpoint(step, weights, {}))
    files.write_whole(folder / "11" / "default" / "manifest.ocdbt", "cut short")
    assert [path.name for path in sorted(folder.iterdir())] == ["10", "11"]
    assert checkpoint.load(folder).step == 10

    checkpoint.save(folder, checkpoint.Checkpoint(11, jax.tree.map(np.negative, weights), {}))
    assert [path.name for path in folder.iterdir()] == ["11"]
    np.testing.assert_array_equal(checkpoint.load(folder).weights["a"], [0, -1, -2])


def test_a_new_checkpoint_removes_only_earlier_ones(tmp_path):
    for name in ("1.partial", "2.orbax-checkpoint-tmp", "3_backup"):
        files.write_whole(tmp_path / name / "file", "")
    checkpoint.save(tmp_path, checkpoint.Checkpoint(4, {"a": np.zeros(1)}, {}))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["3_backup", "4"]


def test_a_lease_bars_a_second_writer_until_its_holder_dies(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "BEAT_S", 0.3)
    folder = files.place(f"{bucket}/run")
    with files.locked(folder), pytest.raises(jaxwir.JaxwirError, match="another jaxwir command"), files.locked(folder):
        pass
    assert not (folder / ".lock").exists()
    files.write_whole(folder / ".lock", "of a machine that is gone")
    with files.locked(folder):
        assert (folder / ".lock").read_text() != "of a machine that is gone"


def test_a_run_copied_to_a_bucket_opens_and_reports(bucket, capsys):
    files.copy_tree(ROOT / "tests" / "formats" / "2", files.place(f"{bucket}/drone"))
    run, local = jaxwir.open_run(f"{bucket}/drone"), jaxwir.open_run(ROOT / "tests" / "formats" / "2")
    assert run.results == local.results
    np.testing.assert_equal(run.weights(), local.weights())
    assert str(run.report()) == f"{bucket}/drone/report.html"
    assert "must be on a local disk" in refusal(capsys, f"--config.data.source={bucket}/data")
    assert "start with gs://" in refusal(capsys, "--workdir=s3://b/a")
