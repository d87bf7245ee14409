"""Small CNNs that turn an image into the feature vector which is sent and searched."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.feature_maps import FeatureMaps, Interleaved, Kernel
from jaxwir.nn.layers import Affine, BatchNorm
from jaxwir.nn.layouts import as_array, conv, conv_to_maps, laid_out, pack
from jaxwir.nn.resnet import ConvNorm, Folded
from jaxwir.nn.units import round_up

Features = Float[Array, "batch features"]

_LANES = 16
# PyTorch's default, for kernels and biases alike: uniform within 1 / √fan-in.
_TORCH_KERNEL = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _require_widths(widths: Sequence[int], most: int) -> list[int]:
    sizes = list(widths) if isinstance(widths, Sequence) else []
    if not (0 < len(sizes) <= most and all(type(n) is int and 0 < n <= 2048 for n in sizes)):
        raise JaxwirError(f"network.widths must be up to {most} whole numbers from 1 to 2,048, not {widths}")
    return sizes


def _dense(layer: nnx.Linear, x: ops.Maps, dtype: DTypeLike) -> Features:
    return conv(x.reshape(len(x), 1, 1, -1), layer.kernel[...][None, None], dtype)[:, 0, 0]


def _pool(bias: Array, x: FeatureMaps) -> FeatureMaps:
    return (x.max_pool() + bias).relu()


def _first_layer(weights: tuple[Kernel, Array], images: ops.Maps) -> FeatureMaps:
    return _pool(weights[1], laid_out(images).conv(weights[0]))


class PaperCnn(nnx.Module):
    """Convolutions of size 3, 3 and 4 without padding, each max-pooled and the first two rectified; a dense layer."""

    def __init__(
        self,
        *,
        shape: tuple[int, ...],
        features: int,
        widths: Sequence[int] = (64, 96, 128),
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        (side, _, channels), self.dtype = shape, dtype
        self.convs: nnx.List = nnx.List([])
        for size, width in zip((3, 3, 4), _require_widths(widths, 3), strict=False):
            bias = nnx.initializers.normal((3 * size * size * channels) ** -0.5)
            self.convs.append(
                nnx.Conv(channels, width, (size, size), kernel_init=_TORCH_KERNEL, bias_init=bias, rngs=rngs)
            )
            side, channels = (side - size + 1) // 2, width
        if side < 1:
            raise JaxwirError(f"PaperCnn pools images of {shape[0]} pixels down to nothing; raise data.image_size")
        self.side = side
        self.dense = nnx.Linear(side * side * channels, features, kernel_init=_TORCH_KERNEL, rngs=rngs)

    def __call__(self, images: ops.Maps) -> Features:
        needed = self.side  # pooling drops odd rows and columns, so the last pixels reach no feature
        for layer in reversed(self.convs):
            needed = 2 * needed + len(layer.kernel) - 1
        x: Any = images[:, :needed, :needed]
        for index, layer in enumerate(self.convs):
            kernel, bias = layer.kernel[...], layer.bias[...]  # type: ignore[index]
            if index == 2:  # its output is a third of its input, and a `Planar` one would take the same room
                x = Interleaved(conv(as_array(x), kernel, self.dtype, padding=(0, 0))).max_pool() + bias
                continue
            packed = pack(kernel, self.dtype, pixels=math.prod(x.shape[:3]), padding=(0, 0))
            # The first maps are cheaper to compute again than to store for the backward pass, and the next are not.
            x = blockwise(_pool, bias, conv_to_maps(x, packed)) if index else blockwise(_first_layer, (packed, bias), x)
        return _dense(self.dense, as_array(x), self.dtype) + self.dense.bias[...]  # type: ignore[index]


def _cells(size: int, _: None, images: ops.Maps) -> FeatureMaps:
    """`ops.to_cells` of each image at zero mean and unit variance, with zero channels that fill the vector units.

    The images come already reshaped to the cells' shape, which moves no value.
    """
    x = images.reshape(len(images), -1)
    x = x - x.mean(1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + 1e-4)  # the floor keeps a flat image flat
    side = images.shape[1] * size
    cells = laid_out(ops.to_cells(ops.written(x).reshape(len(x), side, side, -1), size)).map(ops.written)
    return cells.with_channels(round_up(images.shape[-1], _LANES))


def _run_level(cell: int, level: Sequence[Folded], x: Any) -> FeatureMaps:
    first, second = level
    x = first(_cells(cell, None, x) if cell else x).relu().map(ops.written)
    x = x.conv(second.kernel).after_conv(second.kernel.dtype).max_pool()
    return (x + second.bias).relu().astype(second.kernel.dtype)


def _finish_level(norm: Affine, y: FeatureMaps) -> FeatureMaps:
    return norm(y).max_pool().relu().astype(y.dtype)


class CompactCnn(nnx.Module):
    """For each width, two normalised 3x3 convolutions and a max pool; then a normalised dense layer.

    Each image's contrast is evened first, and each square of `cell` pixels a side is read as one pixel.
    """

    def __init__(
        self,
        *,
        shape: tuple[int, ...],
        features: int,
        widths: Sequence[int] = (32, 64, 128),
        cell: int = 2,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        widths = _require_widths(widths, 8)
        if cell < 1 or shape[0] % cell or (side := shape[0] // cell >> len(widths)) < 1:
            raise JaxwirError(f"network.cell={cell} must divide data.image_size, into {2 ** len(widths)} cells or more")
        self.cell, self.dtype = cell, dtype
        self.levels = nnx.List(
            [
                nnx.List([ConvNorm(inputs, width, 3, 1, dtype, rngs), ConvNorm(width, width, 3, 1, dtype, rngs)])
                for inputs, width in zip([round_up(shape[-1] * cell**2, _LANES), *widths], widths, strict=False)
            ]
        )
        self.folded_levels: list = nnx.data([])
        self.dense = nnx.Linear(side * side * widths[-1], features, use_bias=False, rngs=rngs)
        self.norm = BatchNorm(jnp.ones(features))

    def _fold(self) -> list:
        return [[layer.folded() for layer in level] for level in self.levels]

    def freeze(self) -> None:
        """Replace the trainable layers by their inference form, so that no call has to fold them."""
        self.folded_levels, self.levels = nnx.data(self._fold()), nnx.List([])
        self.dense.kernel.set_value(self.dense.kernel[...].astype(self.dtype))

    def __call__(self, images: ops.Maps) -> Features:
        side = images.shape[1] // self.cell
        x = images.reshape(len(images), side, side, -1)
        if self.norm.use_running_average:
            for index, level in enumerate(self.folded_levels or self._fold()):
                x = blockwise(functools.partial(_run_level, 0 if index else self.cell), level, x)
        else:
            x = blockwise(functools.partial(_cells, self.cell), None, x)
            for first, second in self.levels:
                y, norm = second(*first(x))
                x = blockwise(_finish_level, norm, y)
        return self.norm(_dense(self.dense, as_array(x), self.dtype)[:, None, None])[:, 0, 0]
