"""A batch of feature maps, whatever its layout in memory, and the layout that accelerators use.

Networks are written once, against `FeatureMaps`. `layouts` picks the layout, and packs the kernels to match.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops


class Window(NamedTuple):
    """A square kernel's size and stride, the zeros before and after each axis of its input, and its input channels."""

    size: int
    stride: int
    padding: tuple[int, int]
    inputs: int

    def outputs(self, side: int) -> int:
        return (side + sum(self.padding) - self.size) // self.stride + 1

    def mirrored(self) -> "Window":
        """The taps in reverse order, at stride 1. Only the padding before them counts."""
        return self._replace(stride=1, padding=(self.size - 1 - self.padding[0], 0))


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["values", "backward", "trained"], meta_fields=["window", "dtype"]
)
@dataclasses.dataclass(frozen=True)
class Kernel:
    """A convolution's weights as one layout reads them. Operands are rounded to `dtype`, and summed in float32."""

    window: Window
    dtype: DTypeLike
    values: Array
    backward: Array | None = None  # what the input's gradient reads, if that is worth making ahead
    trained: Array | None = None  # what takes the weights' gradient, if `values` does not


class FeatureMaps(abc.ABC):
    data: Array

    @classmethod
    @abc.abstractmethod
    def of(cls, x: ops.Maps) -> Self: ...

    @staticmethod
    @abc.abstractmethod
    def pack(kernel: Float[Array, "size size k n"], window: Window, dtype: DTypeLike, pixels: int | None) -> Kernel:
        """`pixels` is how many a step of training convolves, or None for weights that are frozen."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """Batch, height, width and channels."""

    @abc.abstractmethod
    def array(self) -> ops.Maps: ...

    @abc.abstractmethod
    def __add__(self, other: Any) -> Self:
        """Add like maps, a value for each channel, or one for each image and channel."""

    @abc.abstractmethod
    def __mul__(self, scale: Any) -> Self:
        """Scale by a value for each channel, or by one for each image and channel."""

    @abc.abstractmethod
    def conv(self, kernel: Kernel) -> Self:
        """In float32."""

    @abc.abstractmethod
    def sums(self, *, per_image: bool, times: Self | None = None) -> Array:
        """Of each channel over the pixels, in float32, after multiplying by like maps if there are any."""

    @abc.abstractmethod
    def gram(self, dtype: DTypeLike) -> Float[Array, "channels channels"]:
        """Σ xxᵀ over all pixels of all images."""

    @abc.abstractmethod
    def max_pool(self) -> Self:
        """2x2. An odd last row or column is dropped."""

    @abc.abstractmethod
    def rectified_pool(self) -> Self:
        """A ReLU, and centred 3x3 max pooling at stride 2."""

    @abc.abstractmethod
    def halve(self) -> Self:
        """2x2 average pooling. An odd last row or column is averaged over the pixels that exist."""

    @abc.abstractmethod
    def with_channels(self, channels: int) -> Self:
        """Append zero channels, or drop the last ones."""

    @abc.abstractmethod
    def after_conv(self, dtype: DTypeLike) -> Self:
        """A convolution's result in the type that suits a bias and a ReLU: accelerators fuse those in `dtype`."""

    def inside(self) -> Self:
        """With zeros wherever the layout holds a value that belongs to no pixel."""
        return self

    def map(self, function: Callable[[Array], Array]) -> Self:
        return dataclasses.replace(self, data=function(self.data))  # type: ignore[type-var]

    @property
    def dtype(self) -> DTypeLike:
        return self.data.dtype

    @property
    def pixels(self) -> int:
        return int(np.prod(self.shape[:3]))

    def astype(self, dtype: DTypeLike) -> Self:
        return self.map(lambda x: ops.cast(x, dtype))

    def relu(self) -> Self:
        return self.map(jax.nn.relu)

    def means(self) -> Float[Array, "batch channels"]:
        return self.sums(per_image=True) / (self.shape[1] * self.shape[2])

    def power_sums(self) -> Float[Array, "1 2 channels"]:
        """Σx and Σx² over all pixels of all images."""
        return jnp.stack([self.sums(per_image=False, times=times) for times in (None, self)])[None]

    def with_power_gradient(self, x: Self, grad: Float[Array, "2 channels"]) -> Self:
        """This gradient of x, plus what x gets through its `power_sums`."""
        return ((x * (2 * grad[1]) + grad[0]).inside() + self).astype(self.dtype)


AnyMaps = ops.Maps | FeatureMaps


def pooled_counts(height: int, width: int) -> Float[np.ndarray, "rows columns"]:
    """The pixels in each 2x2 window."""
    return np.outer(*(np.minimum(size - np.arange(0, size, 2), 2) for size in (height, width))).astype(np.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _gram(x: Float[Array, "batch pixels k"], dtype: DTypeLike) -> Array:
    return ops.product(x.mT, x, dtype).sum(0)


_gram.defvjp(
    lambda x, dtype: (_gram(x, dtype), x),
    lambda dtype, x, grad: (ops.matmul(x, grad + grad.T, dtype).astype(x.dtype),),
)


def _at_each_pixel(values: Array) -> Array:
    return values[:, None, None] if np.ndim(values) == 2 else values


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Interleaved(FeatureMaps):
    """NHWC. An accelerator convolves with XLA's own operation, and a CPU by im2col."""

    data: ops.Maps

    @classmethod
    def of(cls, x: ops.Maps) -> Self:
        return cls(x)

    @staticmethod
    def pack(kernel: Array, window: Window, dtype: DTypeLike, pixels: int | None) -> Kernel:
        return Kernel(window, dtype, kernel if pixels else kernel.astype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def array(self) -> ops.Maps:
        return self.data

    def __add__(self, other: Any) -> Self:
        return self.of(self.data + (other.data if isinstance(other, Interleaved) else _at_each_pixel(other)))

    def __mul__(self, scale: Any) -> Self:
        return self.of(self.data * _at_each_pixel(scale))

    def conv(self, kernel: Kernel) -> Self:
        (size, stride, padding, _), dtype = kernel.window, kernel.dtype
        if size == stride == 1:
            return self.map(lambda x: ops.matmul(x, kernel.values[0, 0], dtype))
        if ops.on_cpu():
            x = jnp.pad(ops.cast(self.data, jnp.float32), ((0, 0), padding, padding, (0, 0)))
            matrix = kernel.values.reshape(-1, kernel.values.shape[-1])
            return self.of(ops.matmul(ops.patches(x, size, stride, dtype), matrix, dtype))
        operands, layout = (self.data.astype(dtype), kernel.values.astype(dtype)), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(*operands, (stride, stride), (padding, padding), dimension_numbers=layout)
        return self.of(y.astype(jnp.float32))

    def sums(self, *, per_image: bool, times: Self | None = None) -> Array:
        x = ops.cast(self.data, jnp.float32)
        sums = (x * times.data if times else x).sum((1, 2))
        return sums if per_image else sums.sum(0)

    def gram(self, dtype: DTypeLike) -> Array:
        return _gram(self.data.reshape(self.shape[0], -1, self.shape[-1]), dtype)

    def max_pool(self) -> Self:
        batch, height, width, channels = self.shape
        x = self.data[:, : height // 2 * 2, : width // 2 * 2]
        return self.of(x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4)))

    def rectified_pool(self) -> Self:
        x = self.data
        for axis in (1, 2):  # the ReLU makes it safe to pad with zeros
            size = x.shape[axis]
            x = jnp.pad(x, [(1, 1) if a == axis else (0, 0) for a in range(4)])
            x = functools.reduce(jnp.maximum, (lax.slice_in_dim(x, tap, tap + size, 2, axis) for tap in range(3)))
        return self.of(x).relu()

    def halve(self) -> Self:
        batch, height, width, channels = self.shape
        x = ops.even(self.data).reshape(batch, (height + 1) // 2, 2, (width + 1) // 2, 2, channels)
        return self.of(x.sum((2, 4)) / pooled_counts(height, width)[..., None])

    def with_channels(self, channels: int) -> Self:
        return self.map(lambda x: ops.resized(x, channels))

    def after_conv(self, dtype: DTypeLike) -> Self:
        return self.astype(dtype)
