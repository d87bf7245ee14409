"""Block compressed sensing: the sampling kernel, the quantiser, and the unrolled reconstruction.

An image is cut into square cells, and each cell x is measured as y = Φx. No layer has a bias.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, UInt

from jaxwir.nn import ops
from jaxwir.nn.layers import Conv

Measurements = Float[Array, "batch rows columns measurements"]
Sent = Bool[Array, "batch rows columns"]

PEAK_BITS = 32

# A correction is far smaller than the image. Scaling it lets its kernel learn at the same rate as the others.
CORRECTION_SCALE = 0.1


def measurements(cell: int, rate: float) -> int:
    """m = ⌈3 k² rate⌉."""
    return max(math.ceil(round(3 * cell**2 * rate, 9)), 1)


def principal_directions(images: ops.Maps, cell: int) -> Float[np.ndarray, "n n"]:
    """The eigenvectors of E[xxᵀ] over the images' cells, as columns, from the strongest down."""
    cells = np.asarray(ops.to_cells(images, cell), np.float64).reshape(-1, 3 * cell**2)
    return np.linalg.eigh(cells.T @ cells)[1][:, ::-1]


class Sampler(nnx.Module):
    """Φ as the kernel of a convolution at stride `cell`, and its pseudo-inverse Φ⁺ as that of the transposed one."""

    def __init__(self, cell: int, rate: float) -> None:
        self.cell, count = cell, measurements(cell, rate)
        self.kernel = nnx.Variable(jnp.eye(3 * cell**2, count).reshape(cell, cell, 3, count))
        self.inverse = nnx.Variable(jnp.eye(count, 3 * cell**2).reshape(count, cell, cell, 3))

    def pretrain(self, directions: Float[np.ndarray, "n n"]) -> None:
        """Minimise E‖x - ΨΦx‖² over Φ and an auxiliary layer Ψ, in closed form.

        Every basis of the m strongest principal directions is optimal. A random one gives all
        measurements about the same variance, which spares the quantiser a range set by the first alone.
        """
        count = self.kernel.shape[-1]
        kernel = directions[:, :count] @ np.linalg.qr(np.random.default_rng(0).normal(size=(count, count)))[0]
        self.kernel.set_value(jnp.asarray(kernel.reshape(self.kernel.shape)))
        self.inverse.set_value(jnp.asarray(np.linalg.pinv(kernel).reshape(self.inverse.shape)))

    def matrices(self) -> tuple[Float[Array, "n m"], Float[Array, "m n"]]:
        """Φᵀ and Φ⁺ᵀ, which act on rows."""
        count = self.kernel.shape[-1]
        return self.kernel[...].reshape(-1, count), self.inverse[...].reshape(count, -1)

    def __call__(self, images: ops.Maps) -> Measurements:
        return ops.to_cells(images, self.cell) @ self.matrices()[0]

    def invert(self, y: Measurements) -> ops.Maps:
        """The linear reconstruction, Φ⁺y."""
        return ops.from_cells(y @ self.matrices()[1], self.cell)


class Code(NamedTuple):
    """What crosses the link. The indices of unsent cells are zero, and are not sent."""

    indices: UInt[Array, "batch rows columns measurements"]
    peak: Float[Array, " batch"]
    sent: Sent


def quantise(y: Measurements, sent: Sent, bits: int) -> Code:
    """2^bits even bins between -peak and peak, where the peak is that of the image's sent measurements."""
    y = jnp.where(sent[..., None], y, 0)
    peak = jnp.maximum(jnp.abs(y).max((1, 2, 3)), 1e-6)
    indices = jnp.floor((y / peak[:, None, None, None] + 1) * 2 ** (bits - 1)).clip(0, 2**bits - 1)
    return Code(jnp.where(sent[..., None], indices, 0).astype(jnp.uint8 if bits <= 8 else jnp.uint16), peak, sent)


def dequantise(code: Code, bits: int) -> Measurements:
    y = ((code.indices + 0.5) / 2 ** (bits - 1) - 1) * code.peak[:, None, None, None]
    return jnp.where(code.sent[..., None], y, 0)


class Correction(nnx.Module):
    """3x3 convolutions through these widths, with ReLUs between. The last starts at zero.

    The input is surrounded by zeros once, and each convolution takes a pixel off every edge.
    """

    def __init__(self, widths: Sequence[int], dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        stds = [(2 / (9 * inputs)) ** 0.5 for inputs in widths[:-2]] + [0.0]
        shapes = zip(widths, widths[1:], stds, strict=False)
        self.convs = nnx.List([Conv(a, b, 3, padded=False, std=std, dtype=dtype, rngs=rngs) for a, b, std in shapes])

    def __call__(self, x: ops.Maps) -> ops.Maps:
        x = ops.surrounded(x, len(self.convs))
        for index, conv in enumerate(self.convs):
            x = conv(nnx.relu(x) if index else x)
        return CORRECTION_SCALE * x.astype(jnp.float32)


class Reconstructor(nnx.Module):
    """From x = Φ⁺y, each stage does x += D(x), E = Φ⁺(y - Φx) and x += E + R(E). D has three convolutions, R two.

    An unsent cell was not measured as zero: it has no residual, and its pixels stay zero. The corrections
    start at zero, so training starts from the linear reconstruction.
    """

    def __init__(self, stages: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.denoisers = nnx.List([Correction((3, width, width, 3), dtype, rngs) for _ in range(stages)])
        self.refiners = nnx.List([Correction((3, width, 3), dtype, rngs) for _ in range(stages)])

    def __call__(self, sampler: Sampler, y: Measurements, sent: Sent, tile: int = 0) -> ops.Maps:
        """A `tile` says that cells are sent in squares of so many a side, and that no gradient is needed."""
        x, live = sampler.invert(y), sent.repeat(sampler.cell, 1).repeat(sampler.cell, 2)[..., None]
        for denoise, refine in zip(self.denoisers, self.refiners, strict=True):
            x = (x + denoise(x)) * live
            error = sampler.invert(y - sampler(x))
            x = x + error + refine(error) * live
        return x


class Sensing(nnx.Module):
    """Both ends of compressed sensing at one rate: the drone runs `encode`, and the server `decode`."""

    def __init__(
        self, *, rate: float, cell: int, bits: int, stages: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        self.rate, self.bits = rate, bits
        self.sampler, self.reconstructor = Sampler(cell, rate), Reconstructor(stages, width, dtype, rngs)

    def encode(self, images: ops.Maps, sent: Sent | None = None) -> Code:
        """The quantised measurements of these cells, by default of all."""
        y = self.sampler(images)
        return quantise(y, jnp.ones(y.shape[:3], bool) if sent is None else sent, self.bits)

    def decode(self, code: Code, tile: int = 0) -> ops.Maps:
        return self.reconstructor(self.sampler, dequantise(code, self.bits), code.sent, tile)

    def decode_linearly(self, code: Code) -> ops.Maps:
        return self.sampler.invert(dequantise(code, self.bits))
