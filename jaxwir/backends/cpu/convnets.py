"""Networks of convolutions with batch norm, in the CPU's layout from their first layer to their last.

In training, a norm's sums are taken in the pass that makes its input, and it is applied in the pass that reads its
output. Frozen, every norm is folded into its convolution, and each block of images runs through several layers.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxwir.backends import folding
from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.blocks import blockwise, keep, measured
from jaxwir.backends.cpu.layouts import as_array, conv, conv_to_maps, laid_out, pack, whole
from jaxwir.backends.cpu.planar.kernels import Kernel
from jaxwir.backends.cpu.planar.maps import AnyMaps, Planar
from jaxwir.backends.folding import Affine, Moments, padded, round_up
from jaxwir.nn import backbones, cnns, resnet
from jaxwir.nn.layers import BatchNorm, ConvNorm, Logits
from jaxwir.nn.ops import Maps, max_pool, to_cells
from jaxwir.nn.units import BasicUnit, VggUnit

_LANES = 16  # channels that fill the vector units


def moments_of(x: Planar, sums: Float[Array, "*blocks 2 channels"]) -> Moments:
    mean, mean_square = keep(sums.reshape(-1, 2, x.shape[-1]).sum(0) / x.pixels)
    return mean, jnp.maximum(mean_square - jnp.square(mean), 0)


def observe(norm: BatchNorm, x: Planar, sums: Array) -> Affine:
    """What the norm does in training to x, which has these `power_sums`. It updates the running statistics."""
    norm.update(*(moments := moments_of(x, sums)), x.pixels)
    return folding.learned(norm).normalising(*moments)


def convolve(weights: tuple[Affine | None, Kernel], x: AnyMaps) -> Planar:
    """Of x, or of ReLU(norm(x))."""
    norm, kernel = weights
    return (norm(laid_out(x)).relu() if norm else laid_out(x)).conv(kernel).astype(kernel.dtype)


def train_layers(layers: Sequence[ConvNorm], x: Any) -> tuple[Planar, Affine]:
    """Layers with ReLUs between. The last norm is returned, and not yet applied."""
    norm: Any = None
    for layer in layers:
        kernel = padded(layer.conv.kernel[...], x.shape[-1], len(layer.norm.scale))
        x, sums, _ = measured(
            convolve, (norm, pack(kernel, layer.conv.dtype, math.prod(x.shape[:3]), layer.conv.stride)), x
        )
        norm = observe(layer.norm, x, sums)
    return x, norm


class Folded(NamedTuple):
    kernel: Kernel
    bias: Array

    @classmethod
    def of(cls, layer: ConvNorm, lanes: int = 1) -> "Folded":
        kernel, bias = folding.folded(layer)
        kernel = padded(kernel, round_up(kernel.shape[2], lanes), len(bias))
        return cls(pack(kernel, layer.conv.dtype, None, layer.conv.stride), bias)

    def __call__(self, x: AnyMaps) -> Planar:
        return laid_out(x).conv(self.kernel) + self.bias


def _layers(unit: Any) -> tuple[list, list]:
    """A unit's branch, and the layer of its shortcut if it has one."""
    if isinstance(unit, BasicUnit):
        return [unit.first, unit.second], [] if unit.shortcut is None else [unit.shortcut]
    return (list(unit.layers), []) if isinstance(unit, VggUnit) else (list(unit.layers[:3]), list(unit.layers[3:]))


def _fold(unit: Any) -> tuple[list[Folded], ...]:
    return tuple([Folded.of(layer) for layer in layers] for layers in _layers(unit))


def _rectified(pools: bool, x: Planar) -> Planar:
    return (x.max_pool() if pools and x.shape[1] > 1 else x).relu()


def _train_vgg(pools: bool, layers: Sequence[ConvNorm], x: AnyMaps) -> Planar:
    x, norm = train_layers(layers, x)
    return blockwise(lambda norm, x: _rectified(pools, norm(x)).astype(x.dtype), norm, x)


def _train_unit(unit: Any, x: AnyMaps) -> Planar:
    branch, shortcut = _layers(unit)
    if isinstance(unit, VggUnit):
        return _train_vgg(unit.pools, branch, x)
    y, norm = train_layers(branch, x := whole(x))
    if shortcut:
        x, shortcut_norm = train_layers(shortcut, x)
        x = shortcut_norm(x)
    return (norm(y) + x).relu().astype(y.dtype)


def _run_vgg(pools: bool, weights: tuple[list[Folded], ...], x: AnyMaps) -> Planar:
    *layers, last = weights[0]
    for layer in layers:
        x = layer(x).relu().map(ops.written)
    return _rectified(pools, last(x)).astype(last.kernel.dtype)


def _run_residual(weights: tuple[list[Folded], ...], maps: AnyMaps) -> Planar:
    ((first, *rest), shortcut), x = weights, laid_out(maps)
    y = functools.reduce(lambda y, layer: layer(y.relu()), rest, first(x))
    return (y + (shortcut[0](x) if shortcut else x)).relu().astype(first.kernel.dtype)


class Chain(backbones.Chain):
    """For the backbones that are made of VGG's and ResNet's units."""

    def freeze(self) -> None:
        units = [self.stem, *self.units]
        self.pools = tuple(getattr(unit, "pools", None) for unit in units)
        self.folded = nnx.data([_fold(unit) if isinstance(unit, nnx.Module) else None for unit in units])
        del self.stem, self.units

    def _run(self, x: AnyMaps, span: slice) -> AnyMaps:
        if not hasattr(self, "folded"):
            for unit in [self.stem, *self.units][span]:
                x = _train_unit(unit, x) if isinstance(unit, nnx.Module) else x
            return x
        for pools, weights in zip(self.pools[span], self.folded[span], strict=True):
            work: Callable = _run_residual if pools is None else functools.partial(_run_vgg, pools)
            x = blockwise(work, weights, x) if weights else x
        return x

    def front(self, images: Maps, cut: int) -> Maps:
        return as_array(self._run(images, slice(cut + 1)))

    def back(self, features: Maps, cut: int) -> Logits:
        x = self._run(features, slice(cut + 1, None))
        return self.head.linear(x.means()) if isinstance(x, Planar) else self.head(x)


def _enter_level(unit: tuple[list[Folded], ...], x: Planar) -> tuple[Planar, Planar]:
    (first, _), shortcut = unit
    return first(x).relu().astype(x.dtype), shortcut[0](x).astype(x.dtype) if shortcut else x


def _finish_level(units: Sequence[tuple[list[Folded], ...]], h: Planar, x: Planar) -> Planar:
    for index, ((first, second), _) in enumerate(units):
        x = (second(first(x).relu() if index else h) + x).relu().map(ops.written)
    return x.astype(h.dtype)


class Trunk(resnet.Trunk):
    def freeze(self) -> None:
        self.folded = nnx.data([Folded.of(self.stem), *([_fold(unit) for unit in level] for level in self.levels)])
        del self.stem, self.levels

    def __call__(self, images: Maps) -> list[Maps]:
        if hasattr(self, "folded"):
            stem, *levels = self.folded
            x = blockwise(lambda stem, x: stem(x).rectified_pool().astype(stem.kernel.dtype), stem, images)
            # In two loops, since the halved maps fit the cache in larger blocks.
            ends = [x := blockwise(_finish_level, units, *blockwise(_enter_level, units[0], x)) for units in levels]
        else:
            x, norm = train_layers([self.stem], images)
            x = blockwise(lambda norm, x: norm(x).rectified_pool().astype(x.dtype), norm, x)
            ends = [x := functools.reduce(lambda x, unit: _train_unit(unit, x), level, x) for level in self.levels]
        return list(map(as_array, ends))


def _dense(network: Any, x: AnyMaps) -> cnns.Features:
    rows = as_array(x).reshape(x.shape[0], 1, 1, -1)
    return conv(rows, network.dense.kernel[...][None, None], network.dtype, 1, (0, 0))[:, 0, 0]


def _pool(bias: Array, x: Planar) -> Planar:
    return (x.max_pool() + bias).relu()


def _first_layer(weights: tuple[Kernel, Array], images: Maps) -> Planar:
    return _pool(weights[1], laid_out(images).conv(weights[0]))


class PaperCnn(cnns.PaperCnn):
    def __call__(self, images: Maps) -> cnns.Features:
        x: Any = self.visible(images)
        for index, layer in enumerate(self.convs):
            kernel, bias = layer.kernel[...], layer.bias[...]
            if index == 2:  # its output is a third of its input, and a `Planar` one would take the same room
                x = max_pool(conv(as_array(x), kernel, self.dtype, 1, (0, 0))) + bias
                continue
            packed = pack(kernel, self.dtype, math.prod(x.shape[:3]), padding=(0, 0))
            # The first maps are cheaper to compute again than to store for the backward pass, and the next are not.
            x = blockwise(_pool, bias, conv_to_maps(x, packed)) if index else blockwise(_first_layer, (packed, bias), x)
        return _dense(self, x) + self.dense.bias[...]  # type: ignore[index]


def _cells(size: int, _: None, images: Maps) -> Planar:
    """The network's input. The images come already reshaped to the cells' shape, which moves no value."""
    x, side = ops.written(cnns.even_contrast(images.reshape(len(images), -1))), images.shape[1] * size
    cells = laid_out(to_cells(x.reshape(len(x), side, side, -1), size)).map(ops.written)
    return cells.with_channels(round_up(images.shape[-1], _LANES))


def _run_level(cell: int, level: Sequence[Folded], x: Any) -> Planar:
    first, second = level
    x = first(_cells(cell, None, x) if cell else x).relu().map(ops.written)
    return (x.conv(second.kernel).max_pool() + second.bias).relu().astype(second.kernel.dtype)


class CompactCnn(cnns.CompactCnn):
    def freeze(self) -> None:
        levels = enumerate(self.levels)
        self.folded = nnx.data([[Folded.of(a, 1 if index else _LANES), Folded.of(b)] for index, (a, b) in levels])
        self.dense.kernel.set_value(self.dense.kernel[...].astype(self.dtype))
        del self.levels

    def __call__(self, images: Maps) -> cnns.Features:
        side = images.shape[1] // self.cell
        x: Any = images.reshape(len(images), side, side, -1)
        if hasattr(self, "folded"):
            for index, level in enumerate(self.folded):
                x = blockwise(functools.partial(_run_level, 0 if index else self.cell), level, x)
        else:
            x = blockwise(functools.partial(_cells, self.cell), None, x)
            for layers in self.levels:
                x = _train_vgg(True, list(layers), x)
        return self.norm(_dense(self, x))
