"""ResNets of basic blocks, as in torchvision: ResNet-18 and ResNet-34 are two choices of `units`."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.layers import Affine, BatchNorm, Conv

_STEM = 7


def _stem_kernel(kernel: Float[Array, "7 7 3 n"]) -> Float[Array, "4 4 12 n"]:
    """The stem's kernel over cells of 2x2 pixels, where it has stride 1 and enough channels to multiply well."""
    padded = kernel.__array_namespace__().pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0)))
    return padded.reshape(4, 2, 4, 6, -1).swapaxes(1, 2).reshape(4, 4, 12, -1)


def _stem(kernel: Array, images: ops.Maps, dtype: DTypeLike) -> ops.Maps:
    return ops.padded_conv(ops.to_cells(ops.even(images), 2), kernel, 1, (2, 1), dtype)


def _pool(x: ops.Maps) -> ops.Maps:
    """3x3 max pooling at stride 2, one axis at a time, and a ReLU, which makes it safe to pad with zeros."""
    for axis in (1, 2):
        size = x.shape[axis]
        x = jnp.pad(x, [(1, 1) if a == axis else (0, 0) for a in range(4)])
        x = functools.reduce(jnp.maximum, (jax.lax.slice_in_dim(x, tap, tap + size, 2, axis) for tap in range(3)))
    return jax.nn.relu(x)


class Folded(NamedTuple):
    """A convolution at inference, with its norm folded in."""

    kernel: Array
    bias: Array

    def __call__(self, x: ops.Maps, stride: int = 1) -> ops.Maps:
        return ops.rounded(ops.conv(x, self.kernel, stride, self.kernel.dtype), self.kernel.dtype) + self.bias


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.conv = Conv(inputs, outputs, size, stride=stride, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(jnp.ones(outputs))

    def __call__(self, x: ops.Maps, before: Affine | None = None) -> tuple[ops.Maps, Affine]:
        """The convolution of x, or of ReLU(before(x)), and the norm that is still to be applied to it."""
        stride, dtype, kernel = self.conv.stride, self.conv.dtype, self.conv.kernel[...]

        def work(weights: tuple[Affine | None, Array], x: ops.Maps) -> ops.Maps:
            norm, kernel = weights
            x = jax.nn.relu(norm(x)) if norm else x
            y = _stem(kernel, x, dtype) if len(self.conv.kernel) == _STEM else ops.conv(x, kernel, stride, dtype)
            return y.astype(dtype)

        if len(kernel) == _STEM:
            kernel = _stem_kernel(kernel)
        elif x.size > kernel.size:  # on few pixels, transforming the kernel at every step costs more than it saves
            kernel = ops.pack(kernel, stride)
        y = blockwise(work, (before, kernel), x)
        return y, self.norm.affine(y)

    def folded(self) -> Folded:
        norm, dtype = self.norm.fixed_affine(), self.conv.dtype
        kernel = self.conv.kernel[...] * norm.scale
        kernel = _stem_kernel(kernel) if len(kernel) == _STEM else ops.pack(kernel, self.conv.stride)
        return Folded(kernel.astype(dtype), norm.shift.astype(jnp.float32 if ops.on_cpu() else dtype))


class Unit(nnx.Module):
    """Two 3x3 convolutions and a shortcut, which is a 1x1 convolution where the maps halve."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, stride, dtype, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, dtype, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, dtype, rngs) if stride == 2 else None

    def __call__(self, x: ops.Maps) -> ops.Maps:
        y, norm = self.second(*self.first(x))
        if self.shortcut is not None:
            x, shortcut_norm = self.shortcut(x)
            x = shortcut_norm(x)
        return jax.nn.relu(norm(y) + x).astype(y.dtype)

    def folded(self) -> list[Folded]:
        return [layer.folded() for layer in (self.first, self.second, self.shortcut) if layer is not None]


def _run_stem(stem: Folded, images: ops.Maps) -> ops.Maps:
    dtype = stem.kernel.dtype
    return _pool(ops.rounded(_stem(stem.kernel, images, dtype), dtype) + stem.bias).astype(dtype)


def _run_level(units: Sequence[list[Folded]], x: ops.Maps) -> ops.Maps:
    dtype = x.dtype
    for first, second, *shortcut in units:
        y = second(jax.nn.relu(first(x, 2 if shortcut else 1)))
        x = ops.written(jax.nn.relu(y + (shortcut[0](x, 2) if shortcut else x)))
    return x.astype(dtype)


class Trunk(nnx.Module):
    """A ResNet without its head. Level i has `units[i]` units of `width`·2ⁱ channels, at stride 2ⁱ⁺²."""

    def __init__(self, units: Sequence[int], width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        counts = list(units) if isinstance(units, Sequence) else []
        if not (0 < len(counts) <= 6 and all(type(n) is int and 0 < n <= 64 for n in counts) and 0 < width <= 512):
            raise JaxwirError(f"a ResNet needs units such as [2,2,2,2] and a width up to 512, not {units} and {width}")
        self.widths = tuple(width << level for level in range(len(counts)))
        self.stem = ConvNorm(3, width, _STEM, 2, dtype, rngs)
        self.levels = nnx.List(
            [
                nnx.List([Unit(own if i or own == width else own // 2, own, dtype, rngs) for i in range(count)])
                for own, count in zip(self.widths, counts, strict=True)
            ]
        )
        self.folded_layers: list = nnx.data([])

    def _fold(self) -> list:
        return [self.stem.folded(), *([unit.folded() for unit in level] for level in self.levels)]

    def freeze(self) -> None:
        """Replace the trainable units by their inference form, so that no call has to fold them."""
        self.folded_layers, self.levels = nnx.data(self._fold()), nnx.List([])

    def __call__(self, images: ops.Maps) -> list[ops.Maps]:
        """The maps at the end of each level."""
        steps: list[Callable]
        if self.stem.norm.use_running_average:
            stem, *levels = self.folded_layers or self._fold()
            x, steps = blockwise(_run_stem, stem, images), [functools.partial(blockwise, _run_level, u) for u in levels]
        else:
            y, norm = self.stem(images)
            x = blockwise(lambda norm, y: _pool(norm(y)).astype(y.dtype), norm, y)
            steps = [nnx.Sequential(*level) for level in self.levels]
        return [x := step(x) for step in steps]


class ResNet(nnx.Module):
    """A classifier. The defaults are ResNet-34."""

    def __init__(
        self,
        *,
        classes: int,
        units: Sequence[int] = (3, 4, 6, 3),
        width: int = 64,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.trunk = Trunk(units, width, dtype, rngs)
        self.head = nnx.Linear(self.trunk.widths[-1], classes, kernel_init=nnx.initializers.normal(0.01), rngs=rngs)

    def freeze(self) -> None:
        self.trunk.freeze()

    def __call__(self, images: ops.Maps) -> Float[Array, "batch classes"]:
        return self.head(self.trunk(images)[-1].mean((1, 2), dtype=jnp.float32))
