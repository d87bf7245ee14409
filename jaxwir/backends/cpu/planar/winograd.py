"""The transforms of Winograd's F(2x2, 3x3): a 3x3 convolution in 16 products a tile, not 36.

With d a 4x4 patch of the input and g a filter, the 2x2 output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar.phases import ACROSS, DOWN, Grid, Phases

Tiles = Float[Array, "16 channels tiles"]

_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)

# Mirroring a filter swaps the first and last row, and column, of its tile.
MIRROR = np.arange(16).reshape(4, 4)[np.ix_([3, 1, 2, 0], [3, 1, 2, 0])].ravel()


def kernel_tiles(kernel: Float[Array, "3 3 a b"], *, mirrored: bool = False) -> Float[Array, "16 a b"]:
    """G g Gᵀ for each filter g. A NumPy kernel gives a NumPy result."""
    table = np.kron(_G, _G)[MIRROR] if mirrored else np.kron(_G, _G)
    return (table @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])  # type: ignore[return-value]


def _rounded(parts: Sequence[Array], channels: int, dtype: DTypeLike) -> Tiles:
    stacked = jnp.stack([ops.to_bits(ops.cast(part, dtype)) for part in parts])
    return ops.written(ops.from_bits(stacked.reshape(16, channels, -1)))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def input_tiles(x: Phases, grid: Grid, before: int, dtype: DTypeLike) -> Tiles:
    """Bᵀ d B for each patch d, which starts this many pixels before its tile."""

    def along(x: Phases, axis: int) -> list[Array]:
        d = [grid.read(x, axis, offset - before) for offset in range(4)]
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]

    half = ops.written(jnp.stack(along(x, ACROSS)))
    return _rounded(along(half.reshape(-1, 2, 1, grid.tiles), DOWN), len(x), dtype)


def output_tiles(x: Phases, dtype: DTypeLike) -> Tiles:
    """A y Aᵀ for each tile y: the adjoint of `untile`."""

    def spread(first: Array, second: Array) -> list[Array]:
        return [first, first + second, first - second, -second]

    half = ops.written(jnp.stack(spread(x[:, :, 0], x[:, :, 1])))
    return _rounded(spread(half[:, :, 0], half[:, :, 1]), len(x), dtype)


@jax.jit
def untile(tiles: Tiles) -> Float[Array, "channels pixels"]:
    """Aᵀ m A for each tile m."""

    def gather(m: Array) -> list[Array]:
        return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]

    phases = [phase for half in gather(tiles.reshape(4, 4, *tiles.shape[1:])) for phase in gather(half)]
    return jnp.stack(phases, 1).reshape(tiles.shape[1], -1)
