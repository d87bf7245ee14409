"""Classifiers that can be cut in two."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.config.plugins import sizes
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.cost import Cost
from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.feature_maps import AnyMaps, FeatureMaps
from jaxwir.nn.layers import BatchNorm, Conv
from jaxwir.nn.layouts import as_array, whole
from jaxwir.nn.plain import Block, Bottleneck, Head
from jaxwir.nn.units import EXPANSION, FoldedUnit, Units, UnitShape, padded_width
from jaxwir.runtime import pure

Logits = Float[Array, "batch classes"]


class Backbone(Protocol):
    """An NNX module for which `back(front(images, cut), cut)` is one classifier at every cut from 1 to `depth`."""

    depth: int

    def front(self, images: ops.Maps, cut: int) -> Array: ...

    def back(self, features: Array, cut: int) -> Logits: ...


def _in_turn(units: Sequence[Callable], x: Any) -> Any:
    return functools.reduce(lambda x, unit: unit(x), units, x)


class Chain(nnx.Module):
    """A backbone made of any layers: a stem, units that it can be cut after, and a head."""

    def __init__(self, stem: Callable, units: Sequence[Callable], head: Callable) -> None:
        self.stem, self.units, self.head = stem, nnx.List(units), head
        self.depth = len(units)

    def front(self, images: ops.Maps, cut: int) -> Array:
        return as_array(_in_turn(list(self.units)[:cut], self.stem(images)))

    def back(self, features: Array, cut: int) -> Logits:
        return self.head(_in_turn(list(self.units)[cut:], features))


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
        stem, built, channels = Block((3, width), stem_stride, dtype, rngs, pools=False), [], width
        for level, count in enumerate(sizes("units", units, 64)):
            for index in range(count):
                built.append(Bottleneck(channels, width << level, 2 if level and not index else 1, dtype, rngs))
                channels = EXPANSION * width << level
        super().__init__(stem, built, Head(channels, classes, rngs))

    def freeze(self) -> None:
        pure.freeze([self.stem, *self.units])  # type: ignore[list-item]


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
            built.append(Block(widths, 1 if level else stem_stride, dtype, rngs))
            channels = widths[-1]
        super().__init__(nnx.identity, built, Head(channels, classes, rngs))

    def freeze(self) -> None:
        pure.freeze(self.units)  # type: ignore[arg-type]


class PyramidNet(nnx.Module):
    """SE-PyramidNet. Unit k has width ⌊base + widen (k - 1) / depth⌋, and the maps halve after each third.

    The defaults are the paper's. Without `excite` it is the plain PyramidNet. `pad_to` changes the stored
    shapes and the speed, never the function.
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
        pad_to: int = 8,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if depth < 3 or widen < 0 or min(base, stem_width, stem_stride, pad_to) < 1 or stem_width > 4 * base:
            raise JaxwirError("PyramidNet needs depth >= 3, widen >= 0, stem_width <= 4 * base and the rest >= 1")
        shapes, channels = [], stem_width
        for k in range(depth):
            shapes.append(UnitShape(channels, base + widen * k // depth, 2 if k in (depth // 3, 2 * depth // 3) else 1))
            channels = shapes[-1].outputs
        self.depth, self.shapes, self.excite = depth, tuple(shapes), excite
        self.stem = Conv(3, stem_width, 2 * stem_stride + 1, stride=stem_stride, dtype=dtype, rngs=rngs)
        self.stem_norm = BatchNorm(jnp.ones(stem_width))
        # A strided unit changes the maps' size, so it stands alone.
        runs = itertools.groupby(shapes, lambda s: (padded_width(s.width, pad_to), s.stride == 2 and object()))
        self.stacks = nnx.List([Units(list(run), pad_to, excite, dtype, rngs) for _, run in runs])
        self.folded_units: list[FoldedUnit] = nnx.data([])
        self.norm = BatchNorm(jnp.ones(channels))
        self.head = nnx.Linear(channels, classes, rngs=rngs)

    def _fold(self) -> list[FoldedUnit]:
        return [unit for stack in self.stacks for unit in stack.folded()]

    def freeze(self) -> None:
        """Replace the trainable units by their inference form, so that no call has to fold them."""
        self.folded_units, self.stacks = nnx.data(self._fold()), nnx.List([])

    def _units(self, x: AnyMaps, start: int, stop: int) -> FeatureMaps:
        if self.norm.use_running_average:
            units, strides = self.folded_units or self._fold(), [shape.stride for shape in self.shapes]
            # One loop for each size of map, since smaller maps fit the cache in larger blocks.
            edges = sorted({start, stop, *(k + 1 for k in range(start, stop) if strides[k] == 2)})
            for a, b in itertools.pairwise(edges):
                x = blockwise(_in_turn, list(units[a:b]), x)
        else:
            first = 0
            for stack in self.stacks:
                a, b = max(start - first, 0), min(stop - first, len(stack.shapes))
                x = stack(x, a, b) if a < b else x
                first += len(stack.shapes)
        return whole(x).with_channels(self.shapes[stop - 1].outputs)

    def front(self, images: ops.Maps, cut: int) -> ops.Maps:
        return as_array(self._units(self.stem_norm(self.stem.maps(images)), 0, cut))

    def back(self, features: ops.Maps, cut: int) -> Logits:
        return self.head(self.norm(self._units(ops.cast(features, self.stem.dtype), cut, self.depth)).relu().means())

    def costs(self, image_size: int) -> list[tuple[tuple[int, ...], Cost]]:
        """The output shape and the cost of the stem, each unit and the head, without the padding."""
        side = -(-image_size // self.stem.stride)
        stem = self.stem.kernel.size
        costs = [((side, side, self.shapes[0].inputs), Cost(side**2 * stem, stem + 2 * self.shapes[0].inputs))]
        for s in self.shapes:
            reduce, rest = s.inputs * s.width, 9 * s.width**2 + s.width * s.outputs
            gate, biases = (2 * s.outputs * s.squeezed, s.squeezed + s.outputs) if self.excite else (0, 0)
            norms = 2 * (s.inputs + 2 * s.width + s.outputs)
            before, side = side, -(-side // s.stride)
            macs = before**2 * reduce + side**2 * rest + gate
            costs.append(((side, side, s.outputs), Cost(macs, reduce + rest + gate + biases + norms)))
        channels, classes = self.head.kernel.shape
        return [*costs, ((classes,), Cost(channels * classes, (channels + 1) * classes + 2 * channels))]
