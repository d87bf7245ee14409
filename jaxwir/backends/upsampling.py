"""A convolution of upsampled maps, done before the upsampling: each tap meets each distinct pixel only once."""

import numpy as np
from jaxtyping import Float

from jaxwir.nn.ops import owners


def _sources(side: int, size: int, count: int) -> Float[np.ndarray, "position tap source"]:
    padded = np.pad(owners(side, count), ((size - 1) // 2, size // 2), constant_values=-1)
    return (np.lib.stride_tricks.sliding_window_view(padded, size)[..., None] == np.arange(count)).astype(np.float32)


def table(shape: tuple[int, ...], size: int, height: int, width: int) -> Float[np.ndarray, "pixels taps sources"]:
    """For maps of this shape: 1 where a tap at a pixel of the result reads a copy of that source pixel."""
    both = np.einsum("hia,wjb->hwijab", _sources(height, size, shape[1]), _sources(width, size, shape[2]))
    return both.reshape(height * width, size * size, -1)
