"""Classifiers that can be cut in two."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxwir.config.plugins import sizes
from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.layers import ConvNorm, Logits
from jaxwir.nn.pyramid import PyramidHead, PyramidUnit
from jaxwir.nn.units import EXPANSION, BasicUnit, Bottleneck, Head, VggUnit


class Backbone(Protocol):
    """An NNX module for which `back(front(images, cut), cut)` is one classifier at every cut from 1 to `depth`."""

    depth: int

    def front(self, images: ops.Maps, cut: int) -> Array: ...

    def back(self, features: Array, cut: int) -> Logits: ...


class Chain(nnx.Module):
    """A backbone made of any layers: a stem, units that it can be cut after, and a head."""

    def __init__(self, stem: Any, units: Sequence[Any], head: Any) -> None:
        self.stem, self.units, self.head = stem, nnx.List(units), head
        self.depth = len(units)

    def front(self, images: ops.Maps, cut: int) -> Array:
        x = self.stem(images)
        for unit in self.units[:cut]:
            x = unit(x)
        return x

    def back(self, features: Array, cut: int) -> Logits:
        for unit in self.units[cut:]:
            features = unit(features)
        return self.head(features)


def _require_sizes(width: int, stem_stride: int) -> None:
    if not (0 < width <= 512 and stem_stride in (1, 2, 4)):
        raise JaxwirError(f"width must be from 1 to 512 and stem_stride 1, 2 or 4, not {width} and {stem_stride}")


class ResNet50(Chain):
    """A ResNet of bottlenecks, for small images. Level i has `units[i]` of width `width`·2ⁱ, and halves the maps."""

    def __init__(
        self,
        *,
        classes: int,
        units: Sequence[int] = (3, 4, 6, 3),
        width: int = 64,
        stem_stride: int = 1,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        _require_sizes(width, stem_stride)
        stem, built, channels = VggUnit((3, width), stem_stride, dtype, rngs, pools=False), [], width
        for level, count in enumerate(sizes("units", units, 64)):
            for index in range(count):
                built.append(Bottleneck(channels, width << level, 2 if level and not index else 1, dtype, rngs))
                channels = EXPANSION * width << level
        super().__init__(stem, built, Head(channels, classes, rngs))


class VGG16(Chain):
    """VGG with batch norm. Unit i has `convs[i]` convolutions of width `width`·2ⁱ, at most 8 `width`, and a pooling."""

    def __init__(
        self,
        *,
        classes: int,
        convs: Sequence[int] = (2, 2, 3, 3, 3),
        width: int = 64,
        stem_stride: int = 1,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        _require_sizes(width, stem_stride)
        built, channels = [], 3
        for level, count in enumerate(sizes("convs", convs, 64)):
            widths = [channels] + [width << min(level, 3)] * count
            built.append(VggUnit(widths, 1 if level else stem_stride, dtype, rngs))
            channels = widths[-1]
        super().__init__(nnx.identity, built, Head(channels, classes, rngs))


class WideNet(Chain):
    """Few, wide 3x3 convolutions, which keep matrix units busy, as in Page's ResNet-9 and Jordan's airbench.

    Level i is a convolution to `widths[i]` with max pooling, and then `residuals[i]` basic residual units.
    """

    def __init__(
        self,
        *,
        classes: int,
        widths: Sequence[int] = (128, 256, 512),
        residuals: Sequence[int] = (1, 1, 1),
        stem_width: int = 64,
        stem_stride: int = 1,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        _require_sizes(stem_width, stem_stride)
        widths, residuals = sizes("widths", widths, 4096), sizes("residuals", residuals, 64, least=0)
        if len(widths) != len(residuals):
            raise JaxwirError(f"widths and residuals must be equally long, not {widths} and {residuals}")
        stem, units = VggUnit((3, stem_width), stem_stride, dtype, rngs, pools=False), list[Callable]()
        for inputs, width, count in zip([stem_width, *widths], widths, residuals, strict=False):
            units.append(VggUnit((inputs, width), 1, dtype, rngs))
            units += [BasicUnit(width, width, dtype, rngs) for _ in range(count)]
        super().__init__(stem, units, Head(widths[-1], classes, rngs))


class PyramidNet(Chain):
    """SE-PyramidNet. Unit k has width D = ⌊base + widen (k - 1) / depth⌋, and the maps halve after each third.

    The defaults are the paper's. Without `excite` it is the plain PyramidNet.
    """

    def __init__(
        self,
        *,
        classes: int,
        depth: int = 54,
        base: int = 18,
        widen: int = 120,
        stem_width: int = 16,
        stem_stride: int = 1,
        excite: bool = True,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if depth < 3 or widen < 0 or min(base, stem_width, stem_stride) < 1 or stem_width > EXPANSION * base:
            raise JaxwirError("PyramidNet needs depth >= 3, widen >= 0, stem_width <= 4 * base and the rest >= 1")
        stem, units, channels = ConvNorm(3, stem_width, 2 * stem_stride + 1, stem_stride, dtype, rngs), [], stem_width
        for k in range(depth):
            width, stride = base + widen * k // depth, 2 if k in (depth // 3, 2 * depth // 3) else 1
            units.append(PyramidUnit(channels, width, stride, excite, dtype, rngs))
            channels = EXPANSION * width
        super().__init__(stem, units, PyramidHead(channels, classes, rngs))
