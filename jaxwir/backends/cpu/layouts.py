"""The way into and out of the CPU's layout, for maps and for kernels."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.blocks import blockwise, shares
from jaxwir.backends.cpu.planar import conv as products
from jaxwir.backends.cpu.planar.kernels import Kernel, Window
from jaxwir.backends.cpu.planar.maps import AnyMaps, Planar
from jaxwir.nn.ops import Maps


def laid_out(x: AnyMaps) -> Planar:
    """Within `blockwise`: the maps in the CPU's layout."""
    return x if isinstance(x, Planar) else Planar.of(x)


def whole(x: AnyMaps) -> Planar:
    """Outside `blockwise`: the same, in the blocks that suit maps of this size."""
    if isinstance(x, Planar):
        return x.in_blocks_of(shares((x,))[-1])
    return blockwise(lambda _, x: laid_out(x), None, x)


def as_array(x: AnyMaps) -> Maps:
    """Outside `blockwise`: the maps as NHWC."""
    return blockwise(lambda _, x: x.array(), None, x) if isinstance(x, Planar) else x


def pack(
    kernel: Float[Array, "size size k n"],
    dtype: DTypeLike,
    pixels: int | None,
    stride: int = 1,
    padding: tuple[int, int] | None = None,
) -> Kernel:
    """A kernel for `Planar.conv`, by default centred. `pixels` is how many a step convolves, or None if frozen."""
    size, _, inputs, _ = kernel.shape
    return products.pack(kernel, Window(size, stride, padding or (size // 2,) * 2, inputs), dtype, pixels)


def conv_to_maps(x: AnyMaps, kernel: Kernel) -> Planar:
    """Outside `blockwise`: a convolution, left in the layout that the next one reads."""
    return blockwise(lambda kernel, x: laid_out(x).conv(kernel), kernel, x)


def repays_layout(kernel: Array, stride: int) -> bool:
    """Whether a convolution is worth leaving NHWC for: through Winograd's method, or for a picture's few colours."""
    size, _, inputs, _ = kernel.shape
    return (size, stride) == (3, 1) or inputs <= 3


def conv(
    x: Maps, kernel: Array, dtype: DTypeLike, stride: int, padding: tuple[int, int], result: DTypeLike = jnp.float32
) -> Maps:
    """A lone convolution, from NHWC to NHWC."""
    if repays_layout(kernel, stride):
        packed = pack(kernel, dtype, math.prod(x.shape[:3]), stride, padding)
        return blockwise(lambda kernel, x: Planar.of(x).conv(kernel).astype(result).array(), packed, x)

    def im2col(matrix: Array, x: Maps) -> Maps:
        if (len(kernel), stride) != (1, 1):
            x = jnp.pad(ops.cast(x, jnp.float32), ((0, 0), padding, padding, (0, 0)))
            x = ops.patches(x, len(kernel), stride, dtype)
        return ops.cast(ops.matmul(x, matrix, dtype), result)

    return blockwise(im2col, kernel.reshape(-1, kernel.shape[-1]), x)
