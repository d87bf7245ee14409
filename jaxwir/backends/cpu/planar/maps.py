"""Feature maps as blocks of a few images, each a matrix with a row for each channel.

Every loop then runs along the pixels, so any number of channels fills the vector registers, and none of a
convolution's three products needs a transpose. Convolutions, pooling and `array` take one block; see
`blocks.blockwise`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar import conv as products
from jaxwir.backends.cpu.planar import depthwise, phases, reductions
from jaxwir.backends.cpu.planar.kernels import Kernel, Window
from jaxwir.backends.cpu.planar.phases import ACROSS, DOWN, Grid, Phases, Rows
from jaxwir.nn.ops import Maps, pooled_counts, resized

_MOST_SLICES = 16


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _gram(x: Rows, dtype: DTypeLike) -> Array:
    return ops.product(x, x, dtype, transposed=True)


_gram.defvjp(
    lambda x, dtype: (_gram(x, dtype), x),
    lambda dtype, x, grad: (ops.cast(ops.product(ops.row_major(grad + grad.T), x, dtype), x.dtype),),
)


def _moved(x: Array, source: int, destination: int) -> Array:
    """`jnp.moveaxis`. XLA copies a few slices ten times as fast as it transposes."""

    def move(x: Array, source: int, destination: int) -> Array:
        if not 1 < x.shape[source] <= _MOST_SLICES:
            return jnp.moveaxis(x, source, destination)
        slices = jnp.unstack(ops.written(ops.to_bits(x)), axis=source)
        return ops.from_bits(ops.written(jnp.stack(slices, destination)))

    return ops.linear(lambda x: move(x, source, destination), lambda x: move(x, destination, source), x)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["data"], meta_fields=["grid"])
@dataclasses.dataclass(frozen=True)
class Planar:
    data: Float[Array, "*blocks channels pixels"]
    grid: Grid

    @classmethod
    def of(cls, x: Maps) -> Self:
        """As one block."""
        return cls(*phases.split(x))

    @property
    def shape(self) -> tuple[int, ...]:
        *blocks, channels, _ = self.data.shape
        return math.prod(blocks) * self.grid.images, self.grid.height, self.grid.width, channels

    def array(self) -> Maps:
        return phases.merge(self.data, self.grid)

    def in_blocks_of(self, images: int) -> Self:
        if images == self.grid.images:
            return self
        shared, rows = math.gcd(images, self.grid.images), 4 * self.shape[-1]
        x = self.data.reshape(len(self.data), rows, self.grid.images // shared, -1)
        x = _moved(_moved(x, 2, 1).reshape(-1, images // shared, rows, x.shape[-1]), 1, 2)
        return type(self)(x.reshape(len(x), self.shape[-1], -1), self.grid._replace(images=images))

    def _exact(self) -> Array:
        return ops.cast(self.data, jnp.float32)

    def inside(self) -> Self:
        """With zeros wherever the layout holds a value that belongs to no pixel."""
        return self.map(self.grid.masked)

    def _grouped(self, values: Any) -> Float[Array, "*blocks channels groups"]:
        *blocks, channels, _ = self.data.shape
        if np.ndim(values) == 2:
            return values.reshape(*blocks, self.grid.images, channels).mT
        return jnp.broadcast_to(values, (*blocks, channels))[..., None]

    def __add__(self, other: Any) -> Self:
        """Add like maps, a value for each channel, or one for each image and channel."""
        if isinstance(other, Planar):
            return type(self)(self._exact() + other.in_blocks_of(self.grid.images)._exact(), self.grid)
        return type(self)(reductions.shifted(self._exact(), self._grouped(other)), self.grid)

    def __mul__(self, scale: Any) -> Self:
        return type(self)(reductions.scaled(self.data, self._grouped(scale)), self.grid)

    def sums(self, *, per_image: bool, times: Self | None = None) -> Array:
        """Of each channel over the pixels, in float32, after multiplying by like maps if there are any."""
        factors = [x.inside().data for x in (self, times) if x]
        sums = reductions.summed(self.grid.images if per_image else 1, *factors).mT.reshape(-1, self.shape[-1])
        return sums if per_image else sums.sum(0)

    def gram(self, dtype: DTypeLike) -> Array:
        """Σ xxᵀ over all pixels of all images."""
        return _gram(self.inside().data, dtype)

    def _phases(self) -> Phases:
        return ops.written(self.astype(jnp.float32).inside().data).reshape(-1, 2, 2, self.grid.tiles)

    def _sampled(self, x: Array, height: int, width: int, stride: int = 2) -> Self:
        return type(self)(*phases.sampled(x.reshape(len(x), -1), self.grid, height, width, stride))

    def _through(self, window: Window, y: Rows) -> Self:
        height, width = window.outputs(self.grid.height), window.outputs(self.grid.width)
        if window.stride > 1:
            return self._sampled(y, height, width, window.stride)
        return type(self)(y, self.grid._replace(height=height, width=width))

    def conv(self, kernel: Kernel) -> Self:
        x = self.inside() if kernel.window.size > 1 else self
        return self._through(kernel.window, products.conv(x.data, self.grid, kernel))

    def depthwise(self, kernel: Float[Array, "size size channels"], window: Window) -> Self:
        """Each channel convolved with a filter of its own, in float32."""
        return self._through(window, depthwise.conv(self.grid, window, kernel, self._phases()))

    def max_pool(self) -> Self:
        return self._sampled(reductions.largest(self._exact()), self.grid.height // 2, self.grid.width // 2)

    def rectified_pool(self) -> Self:
        """A ReLU, and centred 3x3 max pooling at stride 2."""
        x = self._phases()
        for axis in (ACROSS, DOWN):
            reads = (self.grid.read(x, axis, offset) for offset in (-1, 0, 1))
            x = jnp.expand_dims(ops.written(functools.reduce(jnp.maximum, reads)), axis)
        return self._sampled(x, -(-self.grid.height // 2), -(-self.grid.width // 2)).relu()

    def average_pool(self) -> Self:
        counts = pooled_counts(self.grid.height, self.grid.width)
        sums = self._sampled(reductions.total(self.inside().data), *counts.shape)
        _, row, column = sums.grid.places() * sums.grid.inside()
        return sums.map(lambda x: x * (1 / counts[row, column]))

    def with_channels(self, channels: int) -> Self:
        """Append zero channels, or drop the last ones."""
        return (
            self
            if channels == self.shape[-1]
            else self.astype(jnp.float32).map(lambda x: resized(x, channels, -2)).astype(self.dtype)
        )

    def map(self, function: Callable[[Array], Array]) -> Self:
        return type(self)(function(self.data), self.grid)

    @property
    def dtype(self) -> DTypeLike:
        return self.data.dtype

    @property
    def pixels(self) -> int:
        return math.prod(self.shape[:3])

    def astype(self, dtype: DTypeLike) -> Self:
        return self.map(lambda x: ops.cast(x, dtype))

    def relu(self) -> Self:
        return self.map(jax.nn.relu)

    def means(self) -> Float[Array, "batch channels"]:
        return self.sums(per_image=True) / (self.grid.height * self.grid.width)

    def power_sums(self) -> Float[Array, "1 2 channels"]:
        """Σx and Σx² over all pixels of all images."""
        return jnp.stack([self.sums(per_image=False, times=times) for times in (None, self)])[None]

    def with_power_gradient(self, x: Self, grad: Float[Array, "2 channels"]) -> Self:
        """This gradient of x, plus what x gets through its `power_sums`."""
        return ((x * (2 * grad[1]) + grad[0]).inside() + self).astype(self.dtype)


AnyMaps = Maps | Planar
