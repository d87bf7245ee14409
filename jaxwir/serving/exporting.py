"""A run's two halves as a bundle: ONNX graphs, a manifest, and test vectors."""

import importlib.util
import io
import json
from typing import Any

import jax
import numpy as np

import jaxwir
from jaxwir import backends
from jaxwir.data import listing
from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.evaluation import halves as both
from jaxwir.evaluation.halves import Halves
from jaxwir.experiment import open_run
from jaxwir.io import files, packing, progress
from jaxwir.runs.trained import Data, Run
from jaxwir.serving import bundle
from jaxwir.serving.embedders import Place

TOLERANCE = 1e-4
_TEST_IMAGES = 4


def _graphs(run: Place, tensor: str) -> dict[str, bytes]:
    from jaxwir.serving import graphs

    with backends.using("plain"), blamed_on("converting the model to ONNX"):
        halves: Halves = open_run(run, precision="float32").halves()
        model, size, about = halves.model.module(), halves.image_size, {"model": halves.identity, "sends": halves.sends}

        def send(pixels: jax.Array) -> tuple[jax.Array, jax.Array]:
            return (values := both.embed(model, None, pixels)), packing.pack(values)

        square, values = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((size, size, 3), (halves.width,)))
        device = graphs.graph(send, square, "square", [tensor, "packed"], about)
        server = graphs.graph(lambda x: both.classify(model, None, x), values, tensor, ["probabilities"], about)
        graphs.prepend_fitting(device, size)
    return {bundle.DEVICE: device.SerializeToString(), bundle.SERVER: server.SerializeToString()}


def _test_vectors(halves: Halves) -> dict[str, np.ndarray]:
    """JAX's own outputs. The pictures are made up, so that a bundle holds none of the user's."""
    random, size = np.random.default_rng(0), halves.image_size
    patches = random.integers(0, 224, (_TEST_IMAGES, 4, 4, 3)).repeat(-(-size // 4), 1).repeat(-(-size // 4), 2)
    pixels = (patches[:, :size, :size] + random.integers(0, 32, (_TEST_IMAGES, size, size, 3))).astype(np.uint8)
    with jax.default_matmul_precision("highest"):
        values = halves.embed(pixels)
        return {"pixels": pixels, "values": values, "probabilities": halves.classify(values)}


def _largest_error(graphs: dict[str, bytes], tensor: str, expected: dict[str, np.ndarray]) -> float:
    values, _ = bundle.session(graphs[bundle.DEVICE]).run(None, {"pixels": expected["pixels"]})
    (chances,) = bundle.session(graphs[bundle.SERVER]).run(None, {tensor: expected["values"]})
    pairs = (values, expected["values"]), (chances, expected["probabilities"])
    return float(np.max([np.abs(ours - theirs).max() for ours, theirs in pairs]))


def _accuracy(run: Run, data: Data | None) -> dict[str, Any] | None:
    """Top-1 on the test images with no channel, for the values as they are and at 8 bits."""
    try:
        examples, halves = run.examples("test", data), run.halves()
    except JaxwirError as error:
        if data is not None:
            raise
        progress.say(f"the cost of 8 bits is not measured, for want of --data: {error}")
        return None
    values = halves.embed(examples.images, title="measure")
    forms = {"float32": values, "packed": packing.unpack(packing.pack(values))}
    top1 = {name: np.mean(halves.classify(sent).argmax(1) == examples.labels) for name, sent in forms.items()}
    return {"images": len(examples)} | {name: round(float(share), 6) for name, share in top1.items()}


def export(run: Place, out: Place | None = None, *, data: Data | None = None) -> bundle.Bundle:
    """Write the bundle of an e2e or mec run to `out`, by default `bundle` in its workdir, and open it."""
    if not importlib.util.find_spec("jax2onnx"):
        raise JaxwirError(f"export needs jax2onnx; {bundle.NEEDS_EXTRA}")
    exact = open_run(run, precision="float32")
    halves, folder = exact.halves(), files.local(out or exact.path / "bundle", "a bundle's --out")
    if folder.exists() and listing.visible(folder):
        if not (folder / bundle.MANIFEST).exists():
            raise JaxwirError(f"{folder} is not empty, and is not a bundle; use another --out")
        if bundle.read_manifest(folder)["model"] != halves.identity:
            raise JaxwirError(f"{folder} holds the bundle of another model; delete it, or use another --out")

    # The halves meet in a tensor that is named after the model, so onnxruntime itself refuses a wrong pair.
    tensor, accuracy = f"{halves.sends}_{halves.identity}", _accuracy(exact, data)
    contents, vectors = _graphs(run, tensor), _test_vectors(halves)
    with blamed_on("running the model in onnxruntime"):
        error = _largest_error(contents, tensor, vectors)
    if not error <= TOLERANCE * max(np.abs(vectors["values"]).max(), 1):
        raise JaxwirError(f"ONNX differs from JAX by {error:.1e}, over {TOLERANCE:g}, so nothing was written")
    np.savez(file := io.BytesIO(), **vectors)  # type: ignore[arg-type]
    contents[bundle.VECTORS] = file.getvalue()
    manifest = {
        "format": bundle.FORMAT,
        "jaxwir": jaxwir.__version__,
        "system": exact.config["system"],
        "model": halves.identity,
        "sends": halves.sends,
        "tensor": tensor,
        "image_size": halves.image_size,
        "values": halves.width,
        "bytes": {"float32": 4 * halves.width, "packed": halves.width + 1},
        "accuracy": accuracy,
        "largest_error": error,
        "classes": list(halves.classes),
        "sha256": {name: bundle.sha256(content) for name, content in contents.items()},
    }
    # With the manifest first, what a kill leaves is known to be ours, and fails its hashes.
    for name, content in {bundle.MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode(), **contents}.items():
        files.write_whole(folder / name, content)
    return bundle.Bundle(folder)
