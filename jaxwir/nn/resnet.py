"""ResNets of basic blocks, as in torchvision: ResNet-18 and ResNet-34 are two choices of `units`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise, measured
from jaxwir.nn.feature_maps import AnyMaps, FeatureMaps, Kernel
from jaxwir.nn.layers import Affine, BatchNorm, Conv
from jaxwir.nn.layouts import as_array, laid_out, pack, whole

_STEM = 7


def _packed(kernel: Float[Array, "size size k n"], stride: int, dtype: DTypeLike, pixels: int | None) -> Kernel:
    """On an accelerator, the stem convolves cells of 2x2 pixels: at stride 1, with enough channels to multiply well."""
    if (len(kernel), stride) != (_STEM, 2) or ops.on_cpu():
        return pack(kernel, dtype, pixels=pixels, stride=stride)
    padded = kernel.__array_namespace__().pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0)))
    return pack(
        padded.reshape(4, 2, 4, 6, -1).swapaxes(1, 2).reshape(4, 4, 12, -1), dtype, pixels=pixels, padding=(2, 1)
    )


def _conv(x: AnyMaps, kernel: Kernel) -> FeatureMaps:
    return laid_out(x if x.shape[-1] == kernel.window.inputs else ops.to_cells(ops.even(as_array(x)), 2)).conv(kernel)


class Folded(NamedTuple):
    """A convolution at inference, with its norm folded in."""

    kernel: Kernel
    bias: Array

    def __call__(self, x: AnyMaps) -> FeatureMaps:
        return _conv(x, self.kernel).after_conv(self.kernel.dtype) + self.bias


def _convolve(weights: tuple[Affine | None, Kernel], x: AnyMaps) -> FeatureMaps:
    norm, kernel = weights
    return _conv(norm(laid_out(x)).relu() if norm else x, kernel).astype(kernel.dtype)


class ConvNorm(nnx.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.conv = Conv(inputs, outputs, size, stride=stride, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(jnp.ones(outputs))

    def __call__(self, x: AnyMaps, before: Affine | None = None) -> tuple[FeatureMaps, Affine]:
        """The convolution of x, or of ReLU(before(x)), and the norm that is still to be applied to it."""
        kernel = _packed(self.conv.kernel[...], self.conv.stride, self.conv.dtype, math.prod(x.shape[:3]))
        y, sums, _ = measured(_convolve, (before, kernel), x)
        return y, self.norm.affine(y, sums)

    def folded(self) -> Folded:
        norm, dtype = self.norm.fixed_affine(), self.conv.dtype
        kernel = _packed(self.conv.kernel[...] * norm.scale, self.conv.stride, dtype, None)
        return Folded(kernel, norm.shift.astype(jnp.float32 if ops.on_cpu() else dtype))


def join(y: FeatureMaps, norm: Affine, x: AnyMaps, shortcut: ConvNorm | None) -> FeatureMaps:
    """The end of a residual unit in training: ReLU(norm(y) + x), with x through the shortcut's layer, if any."""
    if shortcut is None:
        return (norm(y) + whole(x)).relu().astype(y.dtype)
    x, shortcut_norm = shortcut(x)
    return (norm(y) + shortcut_norm(x)).relu().astype(y.dtype)


class Unit(nnx.Module):
    """Two 3x3 convolutions and a shortcut, which is a 1x1 convolution where the maps halve."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, stride, dtype, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, dtype, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, dtype, rngs) if stride == 2 else None

    def __call__(self, x: FeatureMaps) -> FeatureMaps:
        return join(*self.second(*self.first(x)), x, self.shortcut)

    def folded(self) -> list[Folded]:
        return [layer.folded() for layer in (self.first, self.second, self.shortcut) if layer is not None]


def _run_stem(stem: Folded, images: ops.Maps) -> FeatureMaps:
    return stem(images).rectified_pool().astype(stem.kernel.dtype)


def _enter_level(unit: list[Folded], x: FeatureMaps) -> tuple[FeatureMaps, FeatureMaps]:
    first, _, *shortcut = unit
    return first(x).relu().astype(x.dtype), shortcut[0](x).astype(x.dtype) if shortcut else x


def _finish_level(units: Sequence[list[Folded]], h: FeatureMaps, x: FeatureMaps) -> FeatureMaps:
    for index, (first, second, *_) in enumerate(units):
        x = (second(first(x).relu() if index else h) + x).relu().map(ops.written)
    return x.astype(h.dtype)


def _run_level(units: Sequence[list[Folded]], x: FeatureMaps) -> FeatureMaps:
    """In two loops, since the halved maps fit the cache in larger blocks."""
    return blockwise(_finish_level, units, *blockwise(_enter_level, units[0], x))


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

    def __call__(self, images: ops.Maps) -> list[FeatureMaps]:
        """The maps at the end of each level."""
        steps: list[Callable]
        if self.stem.norm.use_running_average:
            stem, *levels = self.folded_layers or self._fold()
            x, steps = blockwise(_run_stem, stem, images), [functools.partial(_run_level, u) for u in levels]
        else:
            y, norm = self.stem(images)
            x = blockwise(lambda norm, y: norm(y).rectified_pool().astype(y.dtype), norm, y)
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
        return self.head(self.trunk(images)[-1].means())
