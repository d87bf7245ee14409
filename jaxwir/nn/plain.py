"""The units of the rival backbones: ResNet-50's bottleneck and VGG's block. Frozen, they fold their norms."""

import functools
from collections.abc import Sequence

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.feature_maps import AnyMaps, FeatureMaps
from jaxwir.nn.layouts import laid_out, whole
from jaxwir.nn.resnet import ConvNorm, Folded, join
from jaxwir.nn.units import EXPANSION


class _Folding(nnx.Module):
    """Convolutions with norms, which `freeze` replaces by their inference form."""

    def __init__(self, layers: Sequence[ConvNorm]) -> None:
        self.layers = nnx.List(layers)
        self.folded_layers: list[Folded] = nnx.data([])

    def freeze(self) -> None:
        self.folded_layers, self.layers = nnx.data([layer.folded() for layer in self.layers]), nnx.List([])


def _run_bottleneck(layers: Sequence[Folded], maps: AnyMaps) -> FeatureMaps:
    (reduce, spatial, expand, *shortcut), x = layers, laid_out(maps)
    y = expand(spatial(reduce(x).relu()).relu())
    return (y + (shortcut[0](x) if shortcut else x)).relu().astype(reduce.kernel.dtype)


class Bottleneck(_Folding):
    """1x1, 3x3 and 1x1 convolutions, and a shortcut that is a 1x1 convolution where the shape changes."""

    def __init__(self, inputs: int, width: int, stride: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        outputs = EXPANSION * width
        shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        shapes += [(inputs, outputs, 1, stride)] * (stride > 1 or inputs != outputs)
        super().__init__([ConvNorm(*shape, dtype, rngs) for shape in shapes])

    def __call__(self, x: AnyMaps) -> FeatureMaps:
        if self.folded_layers:
            return blockwise(_run_bottleneck, self.folded_layers, x)
        (reduce, spatial, expand, *shortcut), x = self.layers, whole(x)
        return join(*expand(*spatial(*reduce(x))), x, shortcut[0] if shortcut else None)


def _rectified(x: FeatureMaps, pools: bool) -> FeatureMaps:
    return (x.max_pool() if pools and x.shape[1] > 1 else x).relu()


def _run_block(pools: bool, layers: Sequence[Folded], maps: AnyMaps) -> FeatureMaps:
    x = layers[0](maps)
    for layer in layers[1:]:
        x = layer(x.relu().map(ops.written))
    return _rectified(x, pools).astype(layers[0].kernel.dtype)


class Block(_Folding):
    """Convolutions, each with BN and ReLU, and then 2x2 max pooling. The first has size 2 stride + 1."""

    def __init__(
        self, widths: Sequence[int], stride: int, dtype: DTypeLike, rngs: nnx.Rngs, *, pools: bool = True
    ) -> None:
        strides = [stride] + [1] * (len(widths) - 2)
        shapes = zip(widths, widths[1:], strides, strict=False)
        super().__init__([ConvNorm(a, b, 2 * step + 1, step, dtype, rngs) for a, b, step in shapes])
        self.pools = pools

    def __call__(self, x: AnyMaps) -> FeatureMaps:
        pools, norm = self.pools, None
        if self.folded_layers:
            return blockwise(functools.partial(_run_block, pools), self.folded_layers, x)
        for layer in self.layers:
            x, norm = layer(x, norm)
        return blockwise(lambda norm, x: _rectified(norm(x), pools).astype(x.dtype), norm, x)


class Head(nnx.Module):
    """An average over the pixels, and a dense layer."""

    def __init__(self, channels: int, classes: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: AnyMaps) -> Float[Array, "batch classes"]:
        return self.linear(whole(x).means())
