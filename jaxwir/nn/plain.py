"""The units of the rival backbones: ResNet-50's bottleneck and VGG's block. Frozen, they fold their norms."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops
from jaxwir.nn.blocks import blockwise
from jaxwir.nn.resnet import ConvNorm, Folded
from jaxwir.nn.units import EXPANSION


class _Folding(nnx.Module):
    """Convolutions with norms, which `freeze` replaces by their inference form."""

    def __init__(self, layers: Sequence[ConvNorm], stride: int) -> None:
        self.layers, self.stride = nnx.List(layers), stride
        self.folded_layers: list[Folded] = nnx.data([])

    def freeze(self) -> None:
        self.folded_layers, self.layers = nnx.data([layer.folded() for layer in self.layers]), nnx.List([])


def _run_bottleneck(stride: int, layers: Sequence[Folded], x: ops.Maps) -> ops.Maps:
    reduce, spatial, expand, *shortcut = layers
    y = expand(jax.nn.relu(spatial(jax.nn.relu(reduce(x)), stride)))
    return jax.nn.relu(y + (shortcut[0](x, stride) if shortcut else x)).astype(reduce.kernel.dtype)


class Bottleneck(_Folding):
    """1x1, 3x3 and 1x1 convolutions, and a shortcut that is a 1x1 convolution where the shape changes."""

    def __init__(self, inputs: int, width: int, stride: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        outputs = EXPANSION * width
        shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        shapes += [(inputs, outputs, 1, stride)] * (stride > 1 or inputs != outputs)
        super().__init__([ConvNorm(*shape, dtype, rngs) for shape in shapes], stride)

    def __call__(self, x: ops.Maps) -> ops.Maps:
        if self.folded_layers:
            return blockwise(functools.partial(_run_bottleneck, self.stride), self.folded_layers, x)
        reduce, spatial, expand, *shortcut = self.layers
        y, norm = expand(*spatial(*reduce(x)))
        if shortcut:
            x, shortcut_norm = shortcut[0](x)
            x = shortcut_norm(x)
        return jax.nn.relu(norm(y) + x).astype(y.dtype)


def _rectified(x: ops.Maps, pools: bool) -> ops.Maps:
    return jax.nn.relu(ops.max_pool(x) if pools and x.shape[1] > 1 else x)


def _run_block(stride: int, pools: bool, layers: Sequence[Folded], x: ops.Maps) -> ops.Maps:
    x = layers[0](x, stride)
    for layer in layers[1:]:
        x = layer(ops.written(jax.nn.relu(x)))
    return _rectified(x, pools).astype(layers[0].kernel.dtype)


class Block(_Folding):
    """Convolutions, each with BN and ReLU, and then 2x2 max pooling. The first has size 2 stride + 1."""

    def __init__(
        self, widths: Sequence[int], stride: int, dtype: DTypeLike, rngs: nnx.Rngs, *, pools: bool = True
    ) -> None:
        strides = [stride] + [1] * (len(widths) - 2)
        shapes = zip(widths, widths[1:], strides, strict=False)
        super().__init__([ConvNorm(a, b, 2 * step + 1, step, dtype, rngs) for a, b, step in shapes], stride)
        self.pools = pools

    def __call__(self, x: ops.Maps) -> ops.Maps:
        pools, norm = self.pools, None
        if self.folded_layers:
            return blockwise(functools.partial(_run_block, self.stride, pools), self.folded_layers, x)
        for layer in self.layers:
            x, norm = layer(x, norm)
        return blockwise(lambda norm, x: _rectified(norm(x), pools).astype(x.dtype), norm, x)


class Head(nnx.Module):
    """An average over the pixels, and a dense layer."""

    def __init__(self, channels: int, classes: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: ops.Maps) -> Float[Array, "batch classes"]:
        return self.linear(x.mean((1, 2), dtype=jnp.float32))
