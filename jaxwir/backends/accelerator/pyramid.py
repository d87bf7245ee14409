"""SE-PyramidNet on an accelerator. The units are unrolled, since a loop would copy every map that it saves."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array

from jaxwir.backends import pyramid
from jaxwir.backends.folding import Affine, Moments, padded, round_up
from jaxwir.nn import backbones, ops
from jaxwir.nn.layers import Logits, convolve, moments
from jaxwir.nn.ops import Maps


def _shortcut(x: Maps, stride: int, channels: int) -> Maps:
    return padded(ops.average_pool(x) if stride == 2 else x, channels)


def _add_branch(x: Maps, h: Maps, kernel: Array, gated: Affine) -> Maps:
    """x + (h @ kernel) scale + shift, with a scale and a shift for each image and channel."""
    batch, height, width, channels = h.shape
    if height * width < 4 * channels:
        branch = (h @ kernel.astype(h.dtype)) * gated.scale[:, None, None] + gated.shift[:, None, None]
        return (x + branch).astype(x.dtype)
    own = (kernel * gated.scale[:, None]).astype(h.dtype)
    branch = (h.reshape(batch, -1, channels) @ own).reshape(x.shape)
    return (x + (branch + gated.shift[:, None, None])).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=0)  # so that units of one shape are traced once
def _train(stride: int, unit: pyramid.Padded, x: Maps) -> tuple[Maps, tuple[Moments, ...]]:
    first = moments(x)
    # The second norm would remove the first one's shift, so only its running mean needs to know of it.
    h = x @ (unit.norms[0].normalising(*first).scale[:, None] * unit.reduce).astype(x.dtype)
    second = moments(h)
    h = nnx.relu(unit.norms[1].normalising(*second)(h)).astype(x.dtype)
    h = convolve(h, unit.spatial.astype(x.dtype), stride, (1, 1))
    third = moments(h)
    h = nnx.relu(unit.norms[2].normalising(*third)(h)).astype(x.dtype)
    rows = h.reshape(-1, h.shape[-1])
    gram = jnp.matmul(rows.T, rows, preferred_element_type=jnp.float32) / len(rows)
    gated, fourth = pyramid.branch_affine(unit, ops.channel_means(h), gram)
    y = _add_branch(_shortcut(x, stride, unit.expand.shape[1]), h, unit.expand, gated)
    return y, (first, (unit.norms[0].shift @ unit.reduce, second[1]), third, fourth)


@functools.partial(jax.jit, static_argnums=0)
def _infer(stride: int, unit: pyramid.Folded, x: Maps) -> Maps:
    (reduce, spatial, expand), biases, gate = unit
    x = padded(x, reduce.shape[2])
    h = nnx.relu(x @ reduce[0, 0] + biases[0].astype(x.dtype))
    h = nnx.relu(convolve(h, spatial, stride, (1, 1)) + biases[1].astype(x.dtype))
    factor = gate(ops.channel_means(h)) if gate else jnp.ones((len(x), expand.shape[-1]))
    return _add_branch(_shortcut(x, stride, expand.shape[-1]), h, expand[0, 0], Affine(factor, factor * biases[2]))


class PyramidNet(backbones.PyramidNet):
    CALLS_ITS_LAYERS = True

    def freeze(self) -> None:
        channels, folded = round_up(len(self.stem.norm.scale), 8), []
        self.shapes = tuple((unit.spatial.stride, len(unit.norm4.scale)) for unit in self.units)
        for unit in self.units:
            kernels, *rest = pyramid.fold(unit, channels, pyramid.training_width(unit))
            folded.append(pyramid.Folded(tuple(kernel.astype(unit.spatial.dtype) for kernel in kernels), *rest))
            channels = kernels[-1].shape[-1]
        self.folded, self.units = nnx.data(folded), nnx.List([])

    def _units(self, x: Maps, start: int, stop: int) -> Maps:
        x, channels = x.astype(self.stem.conv.dtype), x.shape[-1]
        for index in range(start, stop):
            if hasattr(self, "folded"):
                stride, channels = self.shapes[index]
                x = _infer(stride, self.folded[index], x)
                continue
            unit, pixels = self.units[index], x.size // x.shape[-1]
            x, channels = padded(x, round_up(x.shape[-1], 8)), len(unit.norm4.scale)
            x, found = _train(unit.spatial.stride, pyramid.pad(unit, x.shape[-1], pyramid.training_width(unit)), x)
            pyramid.record(unit, found, pixels, x.size // x.shape[-1])
        return x[..., :channels]

    def front(self, images: Maps, cut: int) -> Maps:
        return self._units(self.stem(images), 0, cut)

    def back(self, features: Maps, cut: int) -> Logits:
        return self.head(self._units(features, cut, self.depth))
