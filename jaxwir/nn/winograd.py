"""The transforms of Winograd's F(2x2, 3x3): a 3x3 convolution in 16 products a tile, not 36.

With d a 4x4 tile of the input and g a filter, the 2x2 output is Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A.
Maps are NHWC, with even height and width.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

Tiles = Float[Array, "16 tiles channels"]

_A = np.array([[1, 0], [1, 1], [1, -1], [0, -1]], np.float32)
_G = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)

# Mirroring a filter swaps the first and last row, and column, of its tile.
MIRROR = np.arange(16).reshape(4, 4)[np.ix_([3, 1, 2, 0], [3, 1, 2, 0])].ravel()


def _every_second(x: Array, axis: int, start: int, count: int) -> Array:
    return lax.slice_in_dim(x, start, start + 2 * count - 1, 2, axis)


def kernel_tiles(kernel: Float[Array, "3 3 k n"]) -> Float[Array, "16 k n"]:
    """G g Gᵀ for each filter g. A NumPy kernel gives a NumPy result."""
    return (np.kron(_G, _G) @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])


def input_tiles(x: Array) -> Tiles:
    """Bᵀ d B for each overlapping 4x4 tile d of the zero-padded maps."""
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    for axis in (-2, -3):
        d = [_every_second(x, axis, start, x.shape[axis] // 2 - 1) for start in range(4)]
        x = jnp.stack([d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]])
    return x.reshape(16, -1, x.shape[-1])


def output_tiles(x: Array) -> Float[Array, "16 channels tiles"]:
    """A y Aᵀ for each 2x2 tile y: the adjoint of `untile`. Channels go first while the data is still small."""
    batch, height, width, channels = x.shape
    y = x.reshape(batch, height // 2, 2, width // 2, 2, channels).transpose(2, 4, 5, 0, 1, 3).reshape(4, -1)
    return (np.kron(_A, _A) @ y).reshape(16, channels, -1)


def tile_maxima(tiles: Tiles, shape: Sequence[int]) -> Array:
    """The largest of each tile's four outputs, which is 2x2 max pooling of what `untile` would give."""
    m = tiles.reshape(4, 4, shape[0], shape[1] // 2, shape[2] // 2, -1)
    rows = [m[0, j] + m[1, j] + m[2, j] for j in range(4)], [m[1, j] - m[2, j] - m[3, j] for j in range(4)]
    return jnp.maximum(*(jnp.maximum(r[0] + r[1] + r[2], r[1] - r[2] - r[3]) for r in rows))


def untile(tiles: Tiles, shape: Sequence[int]) -> Array:
    """Aᵀ m A for each tile m, laid out again as maps of the given batch, height and width."""
    batch, height, width = shape[:3]
    m = tiles.reshape(4, 4, batch, height // 2, 1, width // 2, 1, -1)
    for axis in (-4, -2):
        # A select fuses with whatever reads the result; a stack would be written out first.
        first = (jnp.arange(2) == 0).reshape(2, *[1] * (-axis - 1))
        m = jnp.where(first, m[0] + m[1] + m[2], m[1] - m[2] - m[3])
    return m.reshape(batch, height, width, -1)
