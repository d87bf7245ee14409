"""Small CNNs that turn an image into the feature vector which is sent and searched."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.layers import Affine, BatchNorm
from jaxwir.nn.resnet import ConvNorm, Folded

Features = Float[Array, "batch features"]

# PyTorch's default, for kernels and biases alike: uniform within 1 / √fan-in.
_TORCH_KERNEL = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _pool(x: ops.Maps) -> ops.Maps:
    """2x2 max pooling. An odd last row or column is dropped."""
    batch, height, width, channels = x.shape
    x = x[:, : height // 2 * 2, : width // 2 * 2].reshape(batch, height // 2, 2, width // 2, 2, channels)
    return x.max((2, 4))


def _require_widths(widths: Sequence[int], most: int) -> list[int]:
    sizes = list(widths) if isinstance(widths, Sequence) else []
    if not (0 < len(sizes) <= most and all(type(n) is int and 0 < n <= 2048 for n in sizes)):
        raise JaxwirError(f"network.widths must be up to {most} whole numbers from 1 to 2,048, not {widths}")
    return sizes


def _dense(layer: nnx.Linear, maps: ops.Maps, dtype: DTypeLike) -> Features:
    flat = maps.reshape(len(maps), -1)
    return jnp.matmul(flat.astype(dtype), layer.kernel[...].astype(dtype), preferred_element_type=jnp.float32)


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
        self.dense = nnx.Linear(side * side * channels, features, kernel_init=_TORCH_KERNEL, rngs=rngs)

    def __call__(self, x: ops.Maps) -> Features:
        dtype = self.dtype

        def layer(rectified: bool, weights: tuple[Array, Array], x: ops.Maps) -> ops.Maps:
            kernel, bias = weights
            if kernel.ndim == 3:  # Winograd's tiles, which pad
                y = ops.conv(x, kernel, 1, dtype)[:, 1:-1, 1:-1]
            else:
                y = ops.padded_conv(x, kernel, 1, (0, 0), dtype)
            y = _pool(y) + bias
            return (jax.nn.relu(y) if rectified else y).astype(dtype)

        for index, conv in enumerate(self.convs):
            x = blockwise(functools.partial(layer, index < 2), (ops.pack(conv.kernel[...], 1), conv.bias[...]), x)
        return _dense(self.dense, x, dtype) + self.dense.bias[...]  # type: ignore[index]


def _even_contrast(x: ops.Maps) -> ops.Maps:
    """Each image at zero mean and unit variance. The floor keeps a flat image from becoming noise."""
    x = x - x.mean((1, 2, 3), keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean((1, 2, 3), keepdims=True) + 1e-4)


def _run_level(layers: Sequence[Folded], x: ops.Maps) -> ops.Maps:
    first, second = layers
    return jax.nn.relu(_pool(second(ops.written(jax.nn.relu(first(x)))))).astype(first.kernel.dtype)


def _finish_level(norm: Affine, y: ops.Maps) -> ops.Maps:
    return jax.nn.relu(_pool(norm(y))).astype(y.dtype)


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
                for inputs, width in zip([shape[-1] * cell**2, *widths], widths, strict=False)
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

    def __call__(self, images: ops.Maps) -> Features:
        x = ops.to_cells(_even_contrast(images), self.cell)
        if self.norm.use_running_average:
            for level in self.folded_levels or self._fold():
                x = blockwise(_run_level, level, x)
        else:
            for first, second in self.levels:
                y, norm = second(*first(x))
                x = blockwise(_finish_level, norm, y)
        return self.norm(_dense(self.dense, x, self.dtype)[:, None, None])[:, 0, 0]
