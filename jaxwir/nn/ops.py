"""Pooling and reshaping of feature maps."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

Maps = Float[Array, "batch height width channels"]


def even(x: Maps) -> Maps:
    """With zeros appended to an odd height or width."""
    return jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)))


def surrounded(x: Maps, pixels: int) -> Maps:
    """With so many zeros on every side."""
    return jnp.pad(x, ((0, 0), (pixels, pixels), (pixels, pixels), (0, 0)))


def _windows(x: Maps) -> Float[Array, "batch rows 2 columns 2 channels"]:
    batch, height, width, channels = x.shape
    return x[:, : height // 2 * 2, : width // 2 * 2].reshape(batch, height // 2, 2, width // 2, 2, channels)


def max_pool(x: Maps) -> Maps:
    """2x2. An odd last row or column is dropped. Of equal values, the first takes the gradient."""
    x = _windows(x)
    for axis in (4, 2):  # the gradient of `max` tests for equality, which fails where XLA computes x twice
        first, second = jnp.unstack(x, axis=axis)
        x = jnp.where(first < second, second, first)
    return x


def pooled_counts(height: int, width: int) -> Float[np.ndarray, "rows columns"]:
    """The pixels in each 2x2 window."""
    return np.outer(*(np.minimum(size - np.arange(0, size, 2), 2) for size in (height, width))).astype(np.float32)


def average_pool(x: Maps) -> Maps:
    """2x2. An odd last row or column is averaged over the pixels that exist."""
    return (_windows(even(x)).sum((2, 4), jnp.float32) / pooled_counts(*x.shape[1:3])[..., None]).astype(x.dtype)


def channel_means(x: Maps) -> Float[Array, "batch channels"]:
    """Global average pooling, in float32."""
    return x.mean((1, 2), jnp.float32)


def owners(size: int, cells: int) -> Int[np.ndarray, " size"]:
    """The cell that each pixel of an axis lies in, when up to this many cells of one length cover it."""
    return np.arange(size) // -(-size // cells)


def upsample(x: Maps, height: int, width: int) -> Maps:
    """Enlarge to this size by repeating pixels."""
    for axis, size in ((1, height), (2, width)):
        x = lax.slice_in_dim(x.repeat(-(-size // x.shape[axis]), axis), 0, size, axis=axis)
    return x


def to_cells(x: Maps, size: int) -> Maps:
    """Each square of `size` pixels a side as one pixel, whose channels are its rows, columns and colours."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // size, size, width // size, size * channels).swapaxes(2, 3)
    return x.reshape(batch, height // size, width // size, -1)


def from_cells(x: Maps, size: int) -> Maps:
    """The inverse of `to_cells`."""
    batch, rows, columns, _ = x.shape
    return x.reshape(batch, rows, columns, size, -1).swapaxes(2, 3).reshape(batch, rows * size, columns * size, -1)


def resized(x: Array, size: int, axis: int = -1) -> Array:
    """Append zeros along an axis, or drop its last entries."""
    if size <= x.shape[axis]:
        return lax.slice_in_dim(x, 0, size, axis=axis) if size < x.shape[axis] else x
    return jnp.pad(x, [(0, size - old if a == axis % x.ndim else 0) for a, old in enumerate(x.shape)])
