"""The mec system: its networks against PyTorch, its measures against their definitions, and a whole run."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import torch
from scipy import ndimage
from support import CLASSES, TINY_MEC, cosines, examples, patterns, refusal

import jaxwir
from benchmarks.mec_twin import Twin
from benchmarks.uav import random_weights
from jaxwir import backends, config
from jaxwir.data import camera
from jaxwir.evaluation import estimators
from jaxwir.main import main
from jaxwir.runs import train
from jaxwir.runtime import pure
from jaxwir.systems.mec import evaluation
from jaxwir.systems.mec.assembly import Assembly


def assembly(preset, overrides=None):
    return Assembly(config.with_defaults(config.check(jaxwir.load_config(f"mec:{preset}", overrides))), 43)


def test_the_presets_have_the_stated_sizes():
    for preset, holds in (("paper", lambda n: n == 407_051), ("fast", lambda n: n <= 500_000)):
        blueprint, shapes = pure.outline(assembly(preset).builder())
        assert holds(sum(shapes[name].size for name in blueprint.parameters))


@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
@pytest.mark.parametrize(("preset", "size"), [("paper", 48), ("fast", 28)])
def test_logits_and_gradients_match_pytorch(preset, size, backend):
    parts = assembly(preset, {"precision": "float32", "network.widths": [8, 16, 8], "data.image_size": size})
    random, blueprint = np.random.default_rng(0), pure.outline(parts.builder())[0]
    weights = random_weights(parts, random) | {"pixels.std": np.float32([50, 60, 70])}
    pixels, tilt = random.integers(0, 256, (4, size, size, 3), np.uint8), random.standard_normal((4, 43), np.float32)

    def loss(weights):
        backends.convert(model := blueprint(weights))
        return (model.server_half(model.device_half(pixels)) * tilt).sum()

    with backends.using(backend):
        grads = jax.jit(jax.grad(loss))(weights)
        model = train.frozen(blueprint, weights).module()
        logits = jax.jit(lambda x: model.server_half(model.device_half(x)))(pixels)
    twin = Twin(weights)
    np.testing.assert_allclose(logits, twin.eval()(torch.tensor(pixels)).detach(), atol=2e-4)
    (twin.train()(torch.tensor(pixels)) * torch.tensor(tilt)).sum().backward()
    theirs = twin.convs[0].weight.grad.permute(2, 3, 1, 0).numpy()
    ours = grads["network.convs.0.kernel" if preset == "paper" else "network.levels.0.0.conv.kernel"]
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * np.abs(theirs).max())


def test_the_camera_samples_as_scipy_does_and_never_mirrors():
    random, key = np.random.default_rng(0), jax.random.key(0)
    image, places = random.uniform(0, 255, (9, 9, 3)), random.uniform(-2, 10, (2, 9, 9))
    expected = np.dstack([ndimage.map_coordinates(image[..., c], places, order=1, mode="nearest") for c in range(3)])
    np.testing.assert_allclose(camera._sample(jax.numpy.asarray(image), *places), expected, atol=1e-3)

    grid = np.dstack([*np.mgrid[:17, :17], np.full((17, 17), 7)]).astype(np.float32)[None].repeat(50, 0)
    warped = np.asarray(camera.warp(key, grid, 0.3))
    np.testing.assert_allclose(warped[:, 8, 8], [[8, 8, 7]] * 50, atol=1e-4)
    steps = np.stack([warped[:, 9, 8, :2], warped[:, 8, 9, :2]], 1) - 8
    assert 0.5 < np.abs(np.log(np.linalg.det(steps))).max() <= 0.6
    np.testing.assert_allclose(camera.blur(key, grid, 1.5)[:, 8, 8], [[8, 8, 7]] * 50, atol=1e-3)


def test_retrieval_follows_its_definitions():
    random = np.random.default_rng(0)
    labels, gallery_labels = random.integers(0, 4, 30), np.arange(90) % 4
    queries, gallery = (random.standard_normal((len(y), 5)) + np.eye(5)[y] for y in (labels, gallery_labels))
    first, precision = evaluation.retrieval(queries, labels, gallery, gallery_labels)
    for index, scores in enumerate(cosines(queries, gallery)):
        ranks = 1 + np.flatnonzero(gallery_labels[np.argsort(-scores)] == labels[index])
        assert first[index] == ranks[0]
        assert precision[index] == pytest.approx(np.mean([(ranks <= rank).sum() / rank for rank in ranks]))

    first, precision = evaluation.retrieval(np.ones((1, 1)), np.zeros(1), np.ones((8, 1)), np.arange(8) % 4)
    assert (first[0], precision[0]) == (8, 0.25)


def test_frames_of_one_track_count_as_about_one_image():
    tracks = np.arange(200) < 150
    alone = estimators.accuracy(150, 150, 200)
    np.testing.assert_allclose(estimators.grouped_accuracy(tracks, np.arange(200)), alone)
    np.testing.assert_allclose(estimators.grouped_accuracy(tracks.repeat(30), np.arange(6000) // 30), alone, atol=1e-4)


def test_a_run_reports_what_its_halves_do(edge, tmp_path, capsys):
    run, arrays = jaxwir.open_run(shutil.copytree(edge / "run", tmp_path / "run")), patterns()
    rows = {row.scheme: row for row in run.results}
    right = np.array(run.predict(arrays["x_test"]).labels) == np.array(CLASSES)[arrays["y_test"]]
    assert rows["features"].top1 == pytest.approx(right.mean(), abs=1e-6)
    assert min(rows["packed"].top1, rows["features"].recall_at_1, rows["features"].map) > 0.9
    assert (rows["features"].bytes, rows["packed"].bytes, rows["png"].gallery) == (48, 13, 252)
    assert "&lt;b&gt;bold" in (run.path / "report.html").read_text()

    assert main(["sweep", str(run.path), "--split=validation"]) == 0
    with (run.path / "details" / "classes.csv").open() as file:
        found = [(row["name"], row["images"]) for row in csv.DictReader(file) if row["split"] == "validation"]
    assert found == [(name.replace("=1+1", "[=1+1]"), "4") for name in CLASSES]
    assert main(["report", str(run.path), str(edge / "run"), f"--out={tmp_path / 'both'}"]) == 0
    capsys.readouterr()
    assert main(["predict", str(run.path), str(edge / "photos" / "café" / "4.png"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["label"] == "café"
    assert "does not apply to the mec system" in refusal(capsys, "sweep", run.path, "--snr_db=3")


def test_the_plug_in_example_trains_and_exports(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(*examples("mec.md", "python"))
    monkeypatch.syspath_prepend(tmp_path)
    augment = {"augment.warp": 0.05, "augment.blur": 0.5, "augment.light": 0.05}
    settings = config.override(jaxwir.load_config("mec", TINY_MEC | augment), {"network.name": "nets:Perceptron"})
    run = jaxwir.run(settings, tmp_path / "run", data=patterns())
    assert run.results[0].top1 > 0.9
    bundle = jaxwir.export(run.path)
    assert bundle.manifest["accuracy"] is None
    chances = bundle.receive(bundle.transmit(patterns()["x_test"][:7]))
    assert [bundle.classes[index] for index in chances.argmax(1)] == CLASSES


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([":paper", "--config.data.image_size=12"], "down to nothing"),
        (["", "--config.network.cell=5"], "must divide data.image_size"),
        (["", "--config.network.widths=3"], "network.widths must be"),
        (["", "--config.data.track=abc"], "a regular expression with a group"),
        (["", "--config.stages.network.epochs=0"], "never be trained"),
        ([":small"], "GTSRB does not exist"),
    ],
)
def test_a_mistake_gets_one_sentence(capsys, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    assert words in refusal(capsys, f"--config=mec{flags[0]}", *flags[1:])
