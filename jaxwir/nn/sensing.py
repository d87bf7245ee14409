"""Block compressed sensing: the sampling kernel, the quantiser, and the unrolled reconstruction.

An image is cut into square cells, and each cell x is measured as y = Φx. No layer has a bias.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, UInt

from jaxwir.nn import ops, tiles
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.feature_maps import Kernel
from jaxwir.nn.layouts import laid_out, pack

Measurements = Float[Array, "batch rows columns measurements"]
Sent = Bool[Array, "batch rows columns"]

PEAK_BITS = 32

# A correction is far smaller than the image. Scaling it lets its kernel learn at the same rate as the others.
_CORRECTION = 0.1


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
    """What crosses the link. The levels of unsent cells are zero, and are not sent."""

    levels: UInt[Array, "batch rows columns measurements"]
    peak: Float[Array, " batch"]
    sent: Sent


def quantise(y: Measurements, sent: Sent, bits: int) -> Code:
    """2^bits even levels between -peak and peak, where the peak is that of the image's sent measurements."""
    y = jnp.where(sent[..., None], y, 0)
    peak = jnp.maximum(jnp.abs(y).max((1, 2, 3)), 1e-6)
    levels = jnp.floor((y / peak[:, None, None, None] + 1) * 2 ** (bits - 1)).clip(0, 2**bits - 1)
    return Code(jnp.where(sent[..., None], levels, 0).astype(jnp.uint8 if bits <= 8 else jnp.uint16), peak, sent)


def dequantise(code: Code, bits: int) -> Measurements:
    y = ((code.levels + 0.5) / 2 ** (bits - 1) - 1) * code.peak[:, None, None, None]
    return jnp.where(code.sent[..., None], y, 0)


# Along one axis: 1 where output pixel a of a pair reads pixel b of the input's pair i through tap t.
_PAIRS = np.fromfunction(lambda a, i, b, t: a + t == 2 * i + b, (2, 2, 2, 3)).astype(np.float32)


def _paired(kernels: Float[Array, "stages 3 3 k n"]) -> Float[Array, "stages 2 2 4k 4n"]:
    """The same unpadded convolutions over cells of 2x2 pixels, whose channels fill an accelerator's matrix units."""
    stages, _, _, inputs, outputs = kernels.shape
    table = np.einsum("aibt,cjdu->ijbdactu", _PAIRS, _PAIRS)
    paired = jnp.einsum("ijbdactu,stukn->sijbdkacn", table, kernels, precision="highest")
    return paired.reshape(stages, 2, 2, 4 * inputs, 4 * outputs)


def _packed(kernels: Float[Array, "stages 3 3 k n"], dtype: DTypeLike, pixels: int) -> Kernel:
    packed = functools.partial(pack, dtype=dtype, pixels=pixels, padding=(0, 0))
    return jax.vmap(packed)(kernels if ops.on_cpu() else _paired(kernels))


def _correction(x: ops.Maps, kernels: Sequence[Kernel]) -> ops.Maps:
    """Unpadded 3x3 convolutions with ReLUs between, each of which takes a pixel off every edge."""
    height, width = (side - 2 * len(kernels) for side in x.shape[1:3])
    h = laid_out(x if ops.on_cpu() else ops.to_cells(ops.even(x), 2))
    for index, kernel in enumerate(kernels):
        h = (h.after_conv(kernel.dtype).relu() if index else h).conv(kernel)
    return _CORRECTION * (h.array() if ops.on_cpu() else ops.from_cells(h.array(), 2)[:, :height, :width])


class Reconstructor(nnx.Module):
    """From x = Φ⁺y, each stage does x += D(x), E = Φ⁺(y - Φx) and x += E + R(E). D has three convolutions, R two.

    An unsent cell was not measured as zero: it has no residual, and its pixels stay zero. The last
    convolutions start at zero, so training starts from the linear reconstruction.
    """

    def __init__(self, stages: int, width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        def kernel(inputs: int, outputs: int) -> nnx.Param:
            shape = stages, 3, 3, inputs, outputs
            return nnx.Param((2 / (9 * inputs)) ** 0.5 * jax.random.normal(rngs.params(), shape))

        self.dtype = dtype
        self.denoise_in_kernel, self.denoise_kernel = kernel(3, width), kernel(width, width)
        self.residual_in_kernel = kernel(3, width)
        self.denoise_out_kernel, self.residual_out_kernel = (
            nnx.Param(jnp.zeros((stages, 3, 3, width, 3))) for _ in range(2)
        )

    def __call__(self, sampler: Sampler, y: Measurements, sent: Sent, tile: int = 0) -> ops.Maps:
        """With `tile`, squares of that many cells a side are skipped if none is sent. That has no gradient."""
        cell, dtype = sampler.cell, self.dtype
        if not ops.on_cpu() and jax.sharding.get_abstract_mesh().size > 1:
            tile = 0  # one list of tiles over several accelerators would send pixels between them

        def work(weights: tuple, x: ops.Maps, y: Measurements, sent: Array) -> ops.Maps:
            (forward, inverse), kernels = weights
            apply = tiles.InUse.of(ops.to_cells(sent, tile).any(-1)) if tile else tiles.everywhere

            def live(x: ops.Maps, sent: Array) -> ops.Maps:
                return x * sent.repeat(cell, 1).repeat(cell, 2)

            def stage(x: ops.Maps, kernels: list[Kernel]) -> tuple[ops.Maps, None]:
                def denoise(x: ops.Maps, y: Measurements, sent: Array) -> tuple[ops.Maps, ops.Maps]:
                    x = live(x[:, 3:-3, 3:-3] + _correction(x, kernels[:3]), sent)
                    error = ops.from_cells((y - ops.to_cells(x, cell) @ forward) @ inverse, cell)
                    return x + error, error

                def refine(error: ops.Maps, x: ops.Maps, sent: Array) -> ops.Maps:
                    return x + live(_correction(error, kernels[3:]), sent)

                x, error = apply(denoise, 3, x, y, sent)
                return apply(refine, 2, error, x, sent), None

            return lax.scan(stage, x, kernels)[0]

        denoise = self.denoise_in_kernel, self.denoise_kernel, self.denoise_out_kernel
        every = *denoise, self.residual_in_kernel, self.residual_out_kernel
        kernels = [_packed(kernel[...], dtype, sent.size * cell**2) for kernel in every]
        return blockwise(work, (sampler.matrices(), kernels), sampler.invert(y), y, sent[..., None].astype(y.dtype))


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
