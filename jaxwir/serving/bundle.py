"""An exported bundle, run with onnxruntime and NumPy alone."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from jaxwir.errors import JaxwirError, require_format
from jaxwir.io import packing

FORMAT = 1
MANIFEST, DEVICE, SERVER, VECTORS = "manifest.json", "device.onnx", "server.onnx", "test_vectors.npz"
NEEDS_EXTRA = 'install it with `pip install ".[export]"` in jaxwir\'s folder'


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise JaxwirError(f"{folder} is not a jaxwir bundle: it has no {MANIFEST}")
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version, _ = int(manifest["format"]), manifest["sha256"][DEVICE]
    except (ValueError, KeyError, TypeError):
        raise JaxwirError(f"{folder / MANIFEST} is damaged, or is not jaxwir's") from None
    require_format(folder, version, FORMAT)
    return manifest


def runtime() -> Any:
    """onnxruntime, which must be told to send no telemetry before it is first imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        import onnxruntime
    except ModuleNotFoundError:
        raise JaxwirError("a bundle needs onnxruntime; install it with `pip install onnxruntime`") from None
    return onnxruntime


def session(model: bytes) -> Any:
    return runtime().InferenceSession(model, providers=["CPUExecutionProvider"])


class Bundle:
    """Both halves, once they are known to be the pair that the manifest describes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.manifest = read_manifest(self.path)
        self.classes: list[str] = self.manifest["classes"]
        self._device, self._server = self._half(DEVICE), self._half(SERVER)

    def _half(self, name: str) -> Any:
        if sha256(content := (self.path / name).read_bytes()) != self.manifest["sha256"][name]:
            raise JaxwirError(f"{self.path / name} is damaged, or is a half of another run than the manifest's")
        return session(content)

    def transmit(self, pixels: np.ndarray, *, packed: bool = False) -> np.ndarray:
        """From uint8 RGB images of any one size to float32 values, or to packets of bytes."""
        pixels = np.asarray(pixels)
        if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4) or pixels.shape[-1] != 3 or not pixels.size:
            raise JaxwirError(f"pixels must be uint8 (count, height, width, 3), not {pixels.dtype}{list(pixels.shape)}")
        return self._device.run(None, {"pixels": pixels.reshape(-1, *pixels.shape[-3:])})[packed]

    def receive(self, sent: np.ndarray) -> np.ndarray:
        """From values or packets to each class's probability."""
        sent = np.atleast_2d(sent)
        values = packing.unpack(sent) if sent.dtype == np.uint8 else sent
        if values.shape[1:] != (self.manifest["values"],) or values.dtype.kind != "f" or not np.isfinite(values).all():
            raise JaxwirError(f"the server half takes {self.manifest['values']} finite real values, or their packet")
        return self._server.run(None, {self.manifest["tensor"]: values.astype(np.float32)})[0]


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    return Bundle(path)
