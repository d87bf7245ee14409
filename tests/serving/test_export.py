"""Bundles: against JAX, against each other, and on a device that has only onnxruntime and NumPy."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from support import ROOT, examples, patterns, refusal

import jaxwir
from jaxwir import JaxwirError
from jaxwir.main import main

pytestmark = pytest.mark.xdist_group("export")


@pytest.fixture(scope="module")
def runs(edge, shared):
    return {"mec": edge / "run", "e2e": shared / "run"}


@pytest.fixture(scope="module")
def bundles(runs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    for system, run in runs.items():
        assert main(["export", str(run), f"--out={folder / system}"]) == 0
    return folder


@pytest.mark.parametrize("system", ["mec", "e2e"])
def test_both_halves_match_jax_on_other_images_and_batch_sizes(system, runs, bundles):
    bundle, run, arrays = jaxwir.open_bundle(bundles / system), jaxwir.open_run(runs[system]), patterns()
    pixels = run.examples("test").images
    sent = run.transmit(pixels)
    values = np.hstack([sent.real, sent.imag]) if system == "e2e" else sent
    np.testing.assert_allclose(bundle.transmit(pixels), values, atol=1e-4)
    np.testing.assert_allclose(bundle.transmit(pixels[0]), values[:1], atol=1e-4)
    np.testing.assert_allclose(bundle.receive(values * 9), run.receive(sent * 9).probabilities, atol=1e-4)

    packets = bundle.transmit(pixels, packed=True)
    assert packets[0].nbytes == bundle.manifest["bytes"]["packed"] == values.shape[1] + 1
    top1 = np.mean(bundle.receive(packets).argmax(1) == arrays["y_test"])
    assert bundle.manifest["accuracy"]["packed"] == pytest.approx(top1, abs=1e-6)
    vectors = np.load(bundle.path / "test_vectors.npz")
    np.testing.assert_allclose(bundle.receive(bundle.transmit(vectors["pixels"])), vectors["probabilities"], atol=1e-4)

    for name in ("device.onnx", "server.onnx"):
        onnx.checker.check_model(model := onnx.load(bundle.path / name), full_check=True)
        assert {node.domain for node in model.graph.node} == {""}
        assert os.fsencode(ROOT) not in (bundle.path / name).read_bytes()


@pytest.mark.parametrize("size", [(96, 64), (40, 100)])
def test_the_device_crops_and_scales_as_jaxwir_does(size, runs, bundles):
    frame = np.asarray(Image.fromarray(patterns()["x_test"][0]).resize(size))
    expected = jaxwir.open_run(runs["mec"]).transmit(frame)
    np.testing.assert_allclose(
        jaxwir.open_bundle(bundles / "mec").transmit(frame), expected, atol=0.05 * expected.max()
    )


def test_halves_of_different_runs_refuse_to_pair(runs, bundles, tmp_path, capsys):
    mixed = shutil.copytree(bundles / "mec", tmp_path / "mixed")
    shutil.copy(bundles / "e2e" / "server.onnx", mixed)
    with pytest.raises(JaxwirError, match="a half of another run"):
        jaxwir.open_bundle(mixed)
    device, server = (onnxruntime.InferenceSession(mixed / name) for name in ("device.onnx", "server.onnx"))
    with pytest.raises(ValueError, match="missing from input feed"):
        server.run(None, {device.get_outputs()[0].name: np.zeros((1, 16), np.float32)})

    assert "the bundle of another model" in refusal(capsys, "export", runs["e2e"], f"--out={mixed}")
    assert "is not a bundle" in refusal(capsys, "export", runs["e2e"], f"--out={tmp_path}")


def test_the_documented_client_needs_only_onnxruntime_and_numpy(runs, bundles, tmp_path):
    (tmp_path / "site").mkdir()
    for module in (np, onnxruntime):
        for folder in Path(module.__file__).parents[1].glob(f"{module.__name__}*"):
            (tmp_path / "site" / folder.name).symlink_to(folder)
    shutil.copytree(bundles / "mec", tmp_path / "bundle")
    np.save(tmp_path / "frame.npy", patterns()["x_test"][6].repeat(5, 0).repeat(5, 1))
    (client,) = examples("export.md", "python")
    assert len(client.splitlines()) == 10
    with jaxwir.serve(runs["mec"], port=0) as server:
        command = [sys.executable, "-S", "-c", client.replace("http://127.0.0.1:8080", server.url)]
        environment = {"PYTHONPATH": "site", "ORT_DISABLE_TELEMETRY": "1"}
        assert subprocess.check_output(command, cwd=tmp_path, env=environment, text=True) == "seven\n"
