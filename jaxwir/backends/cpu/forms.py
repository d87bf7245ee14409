"""Each plain module that has a form for CPUs, and those forms that are short."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxwir.backends import tiles, upsampling
from jaxwir.backends.cpu import convnets, layouts, ops
from jaxwir.backends.cpu.blocks import BLOCK_PIXELS, blockwise
from jaxwir.backends.cpu.planar.kernels import Kernel
from jaxwir.backends.cpu.pyramid import PyramidNet
from jaxwir.backends.cpu.relayout import FlaxConv
from jaxwir.backends.sensing import reconstruct, stacked_kernels
from jaxwir.nn import backbones, layers, sensing
from jaxwir.nn.ops import Maps, to_cells


class Standardise(layers.Standardise):
    """Works on whole rows, since a loop over three colours would not be vectorised."""

    def __call__(self, images: layers.Images) -> Maps:
        mean, scale = (ops.written(jnp.tile(x, images.shape[2])) for x in (self.mean[...], 1 / self.std[...]))
        return ops.written((images.reshape(-1, len(mean)) - mean) * scale).reshape(images.shape)


class Conv(layers.Conv):
    def __call__(self, x: Maps) -> Maps:
        return layouts.conv(x, self.kernel[...], self.dtype, self.stride, self.padding)


class UpsampledConv(layers.UpsampledConv):
    def __call__(self, x: Maps, height: int, width: int) -> Maps:  # type: ignore[override]
        (size, _, inputs, outputs), dtype = self.kernel.shape, self.dtype
        table = upsampling.table(x.shape, size, height, width).reshape(height * width, -1)

        def work(kernel: Array, x: Maps) -> Maps:
            by_tap = jax.vmap(ops.matmul, (0, 0, None))(jnp.broadcast_to(x, (len(kernel), *x.shape)), kernel, dtype)
            products = ops.row_major(by_tap.swapaxes(0, 1).reshape(len(x), -1, outputs))
            return (jnp.broadcast_to(table, (len(x), *table.shape)) @ products).reshape(len(x), height, width, outputs)

        return blockwise(work, self.kernel[...].reshape(-1, inputs, outputs), x)


def _convolve(x: Maps, kernels: Sequence[Kernel]) -> Maps:
    h = layouts.laid_out(x)
    for index, kernel in enumerate(kernels):
        h = (h.relu() if index else h).conv(kernel)
    return h.array()


def _on_tiles(in_use: tiles.InUse, work: tiles.Work, *args: PyTree) -> PyTree:
    return in_use(lambda *patches: work(*map(ops.written, patches)), *args)


class Reconstructor(sensing.Reconstructor):
    def __call__(self, sampler: sensing.Sampler, y: sensing.Measurements, sent: sensing.Sent, tile: int = 0) -> Maps:
        cell, dtype = sampler.cell, self.refiners[0].convs[0].dtype

        def work(weights: tuple, x: Maps, y: sensing.Measurements, sent: Array) -> Maps:
            apply = tiles.everywhere
            if tile:
                in_use = tiles.InUse.of(to_cells(sent, tile).any(-1), BLOCK_PIXELS // (tile * cell) ** 2)
                apply = functools.partial(_on_tiles, in_use)
            return reconstruct(_convolve, apply, weights, x, y, sent)

        pack = jax.vmap(lambda kernel: layouts.pack(kernel, dtype, sent.size * cell**2, padding=(0, 0)))
        weights = sampler.matrices(), list(map(pack, stacked_kernels(self)))
        return blockwise(work, weights, sampler.invert(y), y, sent[..., None].astype(y.dtype))


_NETWORKS = PyramidNet, Reconstructor, convnets.Trunk, convnets.PaperCnn, convnets.CompactCnn
FORMS: dict = {form.__base__: form for form in (Standardise, Conv, FlaxConv, UpsampledConv, *_NETWORKS)}
FORMS |= dict.fromkeys((backbones.ResNet50, backbones.VGG16, backbones.WideNet), convnets.Chain)
