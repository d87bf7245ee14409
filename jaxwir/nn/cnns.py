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
from jaxwir.nn.layers import BatchNorm, ConvNorm

Features = Float[Array, "batch features"]

# PyTorch's default, for kernels and biases alike: uniform within 1 / √fan-in.
_TORCH_KERNEL = nnx.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _require_widths(widths: Sequence[int], most: int) -> list[int]:
    sizes = list(widths) if isinstance(widths, Sequence) else []
    if not (0 < len(sizes) <= most and all(type(n) is int and 0 < n <= 2048 for n in sizes)):
        raise JaxwirError(f"network.widths must be up to {most} whole numbers from 1 to 2,048, not {widths}")
    return sizes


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
        conv = functools.partial(nnx.Conv, padding="VALID", kernel_init=_TORCH_KERNEL, dtype=dtype, rngs=rngs)
        self.convs: nnx.List = nnx.List([])
        for size, width in zip((3, 3, 4), _require_widths(widths, 3), strict=False):
            bias = nnx.initializers.normal((3 * size * size * channels) ** -0.5)
            self.convs.append(conv(channels, width, (size, size), bias_init=bias))
            side, channels = (side - size + 1) // 2, width
        if side < 1:
            raise JaxwirError(f"PaperCnn pools images of {shape[0]} pixels down to nothing; raise data.image_size")
        self.side = side
        self.dense = nnx.Linear(side * side * channels, features, kernel_init=_TORCH_KERNEL, dtype=dtype, rngs=rngs)

    def visible(self, images: ops.Maps) -> ops.Maps:
        """The pixels that reach a feature. Pooling drops odd rows and columns, so the last ones may not."""
        side = self.side
        for layer in reversed(self.convs):
            side = 2 * side + len(layer.kernel) - 1
        return images[:, :side, :side]

    def __call__(self, images: ops.Maps) -> Features:
        x = self.visible(images)
        for index, layer in enumerate(self.convs):
            x = ops.max_pool(layer(x))
            x = nnx.relu(x) if index < 2 else x
        return self.dense(x.reshape(len(x), -1)).astype(jnp.float32)


def even_contrast(x: Float[Array, "batch values"]) -> Float[Array, "batch values"]:
    """Each image at zero mean and unit variance. The floor under the variance keeps a flat image flat."""
    x = x - x.mean(1, keepdims=True)
    return x * jax.lax.rsqrt(jnp.square(x).mean(1, keepdims=True) + 1e-4)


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
        self.dense = nnx.Linear(side * side * widths[-1], features, use_bias=False, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(features)

    def __call__(self, images: ops.Maps) -> Features:
        x = ops.to_cells(even_contrast(images.reshape(len(images), -1)).reshape(images.shape), self.cell)
        for first, second in self.levels:
            x = nnx.relu(ops.max_pool(second(nnx.relu(first(x)))))
        return self.norm(self.dense(x.reshape(len(x), -1)).astype(jnp.float32))
