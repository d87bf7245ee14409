"""The way into and out of this backend's `FeatureMaps`, for maps and for kernels."""

import math
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise, shares
from jaxwir.nn.feature_maps import AnyMaps, FeatureMaps, Interleaved, Kernel, Window
from jaxwir.nn.planar.maps import Planar


def _layout() -> type[FeatureMaps]:
    return Planar if ops.on_cpu() else Interleaved


def laid_out(x: AnyMaps) -> FeatureMaps:
    """Within `blockwise`: the maps in this backend's layout."""
    return x if isinstance(x, FeatureMaps) else _layout().of(x)


def whole(x: AnyMaps) -> FeatureMaps:
    """Outside `blockwise`: the same, in the blocks that suit maps of this size."""
    if isinstance(x, Planar):
        return x.in_blocks_of(shares((x,))[-1])
    return blockwise(lambda _, x: laid_out(x), None, x)


def as_array(x: AnyMaps) -> ops.Maps:
    """Outside `blockwise`: the maps as NHWC."""
    return blockwise(lambda _, x: x.array(), None, x) if isinstance(x, FeatureMaps) else x


def pack(
    kernel: Float[Array, "size size k n"],
    dtype: DTypeLike,
    *,
    pixels: int | None,
    stride: int = 1,
    padding: tuple[int, int] | None = None,
    layout: type[FeatureMaps] | None = None,
) -> Kernel:
    """A square HWIO kernel for `FeatureMaps.conv`. `pixels` is how many a training step convolves, or None if frozen.

    By default the output has ceil(size / stride) pixels a side. Odd kernels are then centred, as with PyTorch's
    `padding=k // 2`, which at stride 2 is not XLA's "SAME".
    """
    size, _, inputs, _ = kernel.shape
    window = Window(size, stride, padding or ((size - 1) // 2, size // 2), inputs)
    return (layout or _layout()).pack(kernel, window, dtype, pixels)


def conv_to_maps(x: AnyMaps, kernel: Kernel) -> FeatureMaps:
    """Outside `blockwise`: a convolution, left in the layout that the next one reads."""
    return blockwise(lambda kernel, x: laid_out(x).conv(kernel), kernel, x)


def repays_layout(kernel: Array, stride: int) -> bool:
    """Whether a convolution is worth leaving NHWC for: through Winograd's method, or for a picture's few colours."""
    size, _, inputs, _ = kernel.shape
    return (size, stride) == (3, 1) or inputs <= 3


def conv(x: ops.Maps, kernel: Array, dtype: DTypeLike, result: DTypeLike = jnp.float32, **window: Any) -> ops.Maps:
    """A lone convolution, from NHWC to NHWC. `pack` has the options."""
    layout = _layout() if repays_layout(kernel, window.get("stride", 1)) else Interleaved
    packed = pack(kernel, dtype, pixels=math.prod(x.shape[:3]), layout=layout, **window)
    return blockwise(lambda kernel, x: layout.of(x).conv(kernel).astype(result).array(), packed, x)
