"""The trainer: its arithmetic, its batches, and what it survives."""

import json
import re
import subprocess
import time

import jax
import numpy as np
import pytest
from support import patterns, refusal, start, tiny_config, tiny_flags

import jaxwir
from jaxwir import config
from jaxwir.data import sources
from jaxwir.data.batches import Augment, Batch, Feed
from jaxwir.report import results
from jaxwir.runs import checkpoint
from jaxwir.runs.workdir import Workdir
from jaxwir.runtime import devices, pure
from jaxwir.systems.e2e import assembly
from jaxwir.systems.e2e.report.rows import Row
from jaxwir.training import steps


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(found[name], expected[name], err_msg=name)


def one_step(shared, mesh, room=None):
    """The weights and statistics after one joint SGD step, with every kind of augmentation."""
    settings = config.check(tiny_config({"stages.joint.optimizer": "sgd", "stages.joint.learning_rate": 0.1}))
    blueprint = pure.outline(assembly.Assembly(settings, 7).builder())[0]
    weights = jaxwir.open_run(shared / "run").weights()
    stepper = steps.Stepper(
        blueprint, weights, assembly.Assembly(settings, 2).stages()[-1], 1, 7, Augment(1, True, 0.5), mesh
    )
    window, key = Feed(sources.load(patterns(), 8).train, 16, (0,), mesh, room).window(0), jax.random.key(0)
    stepper.compile(window, key)
    # Every device holds every weight whole. Only CutMix moves images between them.
    moved = re.findall(r"= (\S+) (?:all-gather|all-to-all|collective-permute)\(", stepper._compiled.as_text())
    assert len(moved) <= 4, moved
    before = stepper.state
    stepper.advance(window, key, 0, 1)
    assert all(array.is_deleted() for array in before.params), "the old buffers were not donated"
    return weights, stepper.weights()


def test_a_step_agrees_on_one_device_on_four_and_streamed(shared):
    before, one = one_step(shared, devices.mesh_for(1))
    assert devices.mesh_for(16).size == 4
    four, streamed = (one_step(shared, devices.mesh_for(16), room)[1] for room in (None, 0))
    for name in one:
        np.testing.assert_allclose(four[name], one[name], atol=2e-5, rtol=1e-4, err_msg=name)
        np.testing.assert_allclose(streamed[name], four[name], atol=1e-6, err_msg=name)
    for name in ("backbone.units.0.norm4.var", "decoder.norm.mean", "encoder.conv.kernel"):
        assert np.abs(one[name] - before[name]).max() > 1e-3


def test_each_stage_changes_only_its_own_parts(shared):
    run = jaxwir.open_run(shared / "run")
    first, second, third = (run.weights(stage) for stage in ("backbone", "codec", "joint"))

    def changed(a, b):
        return {name.partition(".")[0] for name in a if not np.array_equal(a[name], b[name])}

    assert changed(first, second) == {"encoder", "decoder"}
    assert changed(second, third) == {"backbone", "encoder", "decoder"}
    assert third["backbone.units.1.reduce.kernel"].shape == (1, 1, 16, 8)


def test_kill_9_then_the_same_command_gives_the_unbroken_weights(shared, tmp_path):
    words = [*tiny_flags({"data.source": shared / "data.npz", "checkpoint_every_s": 0}), f"--workdir={tmp_path}"]
    # First in mid-stage, then while a checkpoint is half written.
    for sign in ("backbone/[0-9][0-9]", "joint/*.partial"):
        process = start(*words)
        while not list((tmp_path / "checkpoints").glob(sign)):
            assert process.poll() is None
            time.sleep(0.002)
        process.kill()
        process.wait()
    with pytest.raises(jaxwir.JaxwirError, match="has not finished"):
        jaxwir.open_run(tmp_path)
    assert start(*words).wait() == 0
    assert_identical(jaxwir.open_run(tmp_path).weights(), jaxwir.open_run(shared / "run").weights())
    assert (tmp_path / "results.csv").read_text() == (shared / "run" / "results.csv").read_text()


def test_a_run_saved_on_four_devices_and_moved_opens_on_one(workdir, tmp_path):
    process = start("sweep", workdir, f"--out={tmp_path / 'one.csv'}", devices=1, stderr=subprocess.PIPE)
    assert "Warning" not in process.communicate()[1]
    assert process.returncode == 0
    one, four = results.read(tmp_path / "one.csv", Row), results.read(workdir / "results.csv", Row)
    np.testing.assert_allclose([row.top1 for row in one], [row.top1 for row in four], atol=2e-3)


def test_a_nan_stops_the_run_and_spares_the_last_checkpoint(shared, tmp_path, monkeypatch):
    advance = steps.Stepper.advance

    def poisoned(self, window, key, first, count):
        if first >= 3:
            self.state = self.state._replace(params=[x * np.nan for x in self.state.params])
        return advance(self, window, key, first, 1)

    monkeypatch.setattr(steps.Stepper, "advance", poisoned)
    with pytest.raises(jaxwir.JaxwirError, match=r"NaN .* step 4 of stage backbone; the checkpoint at step 3 is kept"):
        jaxwir.run(tiny_config({"checkpoint_every_s": 0}), tmp_path, data=shared / "data.npz")
    saved = checkpoint.load(tmp_path / "checkpoints" / "backbone")
    assert saved.step == 3
    assert all(np.isfinite(array).all() for array in saved.weights.values())


def test_two_commands_cannot_write_one_workdir(shared, workdir, capsys):
    with Workdir(workdir).locked():
        flags = tiny_flags({"data.source": shared / "data.npz"})
        for words in ([*flags, f"--workdir={workdir}"], ["sweep", workdir], ["report", workdir]):
            assert "another jaxwir command is writing" in refusal(capsys, *words)


def test_a_finished_run_is_not_trained_again_and_its_data_may_move(workdir, monkeypatch):
    monkeypatch.setattr(steps.Stepper, "__init__", None)
    before = (workdir / "results.csv").read_text()
    jaxwir.run(tiny_config(), workdir, data=patterns())
    assert (workdir / "results.csv").read_text() == before


def test_another_config_other_data_or_a_strangers_files_are_refused(workdir, tmp_path):
    with pytest.raises(jaxwir.JaxwirError, match=r"stages\.joint\.epochs is 3, not 4"):
        jaxwir.run(tiny_config({"stages.joint.epochs": 4}), workdir, data=patterns())
    with pytest.raises(jaxwir.JaxwirError, match="does not hold the images and labels"):
        jaxwir.run(tiny_config(), workdir, data=patterns(test=100))
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(jaxwir.JaxwirError, match="that no jaxwir run made"):
        jaxwir.run(tiny_config(), tmp_path, data=patterns())
    assert (tmp_path / "results.csv").read_text() == "mine"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_later_format_and_a_damaged_checkpoint_are_named(workdir, capsys):
    for file in (workdir / "checkpoints" / "joint").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    with pytest.raises(jaxwir.JaxwirError, match="is damaged"):
        jaxwir.open_run(workdir).weights()
    manifest = json.loads((workdir / "run.json").read_text())
    (workdir / "run.json").write_text(json.dumps(manifest | {"format": 99}))
    assert "upgrade jaxwir" in refusal(capsys, "sweep", workdir)


def test_events_and_splits_are_recorded(shared):
    (events,) = (shared / "run" / "tensorboard" / "joint").iterdir()
    assert all(tag in events.read_bytes() for tag in (b"train/loss", b"train/top1", b"validation/top1"))
    rows = json.loads((shared / "run" / "splits.json").read_text())["validation"]
    np.testing.assert_array_equal(sources.load(patterns(), 8, 0.1).validation.images, patterns()["x_train"][rows])


def test_every_epoch_shows_every_image_once():
    split = sources.load(patterns(), 8).train
    feed = Feed(split, 16, (0,), devices.mesh_for(16))
    rows = np.asarray(feed.window(0).rows)
    first, second = rows.ravel()[: 2 * len(split)].reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(len(split)))
    assert (first != second).any()
    np.testing.assert_array_equal(feed.window(20).rows[0], rows[20])


def test_augmentation_makes_every_shift_and_mirror_and_nothing_else():
    image = np.random.default_rng(0).integers(1, 256, (5, 5, 3), np.uint8)
    padded = np.pad(image, ((1, 1), (1, 1), (0, 0)))
    expected = {padded[y : y + 5, x : x + 5][:, ::step].tobytes() for y, x in np.ndindex(3, 3) for step in (1, -1)}
    batch = Augment(1, True)(jax.random.key(0), Batch(np.stack([image] * 400), np.ones((400, 1))))
    assert {one.tobytes() for one in np.asarray(batch.images)} == expected


def test_cutmix_weighs_labels_by_their_pixels():
    labels = np.arange(200) % 2
    images = np.broadcast_to(labels[:, None, None, None], (200, 9, 9, 3)).astype(np.uint8)
    mixed = Augment(cutmix=0.5)(jax.random.key(0), Batch(images, jax.nn.one_hot(labels, 2)))
    np.testing.assert_allclose(mixed.targets[:, 1], np.mean(mixed.images, axis=(1, 2, 3)), atol=1e-6)
    assert 0.35 < np.mean(np.asarray(mixed.targets[:, 1]) != labels) < 0.6
