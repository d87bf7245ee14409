"""A model as the two functions that are deployed: pixels to real values, and those values to classes."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Array, Float, UInt8

from jaxwir.errors import JaxwirError
from jaxwir.evaluation.inference import Frozen

Sends = Literal["features", "symbols"]

_CPU_MOST = 64  # small models finish fewer images faster than the host can hand them out
MOST_MAGNITUDE = 10**12  # far beyond any real value, and its square is still finite


def identify(image_size: int, weights: Mapping[str, Any]) -> str:
    """A hash that tells one trained model from another, wherever it is kept and in whatever precision it runs."""
    found = hashlib.sha256(str(image_size).encode())
    for name in sorted(weights):
        found.update(f"{name} {weights[name].shape}".encode() + np.asarray(weights[name], "<f4").tobytes())
    return found.hexdigest()[:16]


def embed(model: Any, _rows: Array | None, pixels: Array) -> Array:
    return model.device_half(pixels)


def classify(model: Any, _rows: Array | None, values: Array) -> Array:
    return jax.nn.softmax(model.server_half(values))


@dataclasses.dataclass(frozen=True)
class Halves:
    """`model` has a `device_half`, and also a `server_half` if there are classes."""

    model: Frozen
    identity: str
    sends: Sends
    image_size: int
    width: int  # real values for each image
    classes: Sequence[str]

    def embed(self, pixels: UInt8[np.ndarray, "count size size 3"], **options: Any) -> Float[np.ndarray, "count width"]:
        return self.model.collect(embed, (pixels,), cpu_most=_CPU_MOST, **options)

    def classify(self, values: Float[np.ndarray, "count width"], **options: Any) -> Float[np.ndarray, "count classes"]:
        """Each class's probability."""
        return self.model.collect(classify, (values,), cpu_most=_CPU_MOST, **options)

    def checked(self, values: Any) -> Float[np.ndarray, "count width"]:
        """One vector or many from a user, as float32 rows. Complex symbols become their two parts."""
        try:
            rows = np.atleast_2d(values)
        except ValueError:
            raise JaxwirError(f"the {self.sends} must be rows of equal length") from None
        found, is_complex = f"{' x '.join(map(str, rows.shape))} of type {rows.dtype}", rows.dtype.kind == "c"
        wanted = f"{self.width // 2} complex" if is_complex else f"{self.width} real"
        rows = np.concatenate([rows.real, rows.imag], -1) if is_complex else rows
        if rows.dtype.kind not in "iuf" or rows.shape[1:] != (self.width,) or not len(rows):
            raise JaxwirError(f"the {self.sends} must be {wanted} numbers for each image, not {found}")
        if not (np.abs(rows) <= MOST_MAGNITUDE).all():
            raise JaxwirError(f"the {self.sends} must be finite, and within ±{MOST_MAGNITUDE:,}")
        return rows.astype(np.float32)
