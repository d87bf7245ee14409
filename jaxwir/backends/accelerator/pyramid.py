"""SE-PyramidNet on an accelerator. The units are unrolled, since a loop would copy every map that it saves.

A training step passes over a unit's wide maps ten times: four forward, and six backward.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxwir.backends import pyramid
from jaxwir.backends.accelerator.norms import gram, moments, normalise
from jaxwir.backends.folding import Moments, padded, round_up
from jaxwir.nn import backbones, ops
from jaxwir.nn.layers import BatchNorm, Channels, Logits, convolve
from jaxwir.nn.ops import Maps
from jaxwir.nn.pyramid import PyramidUnit

Rows = Float[Array, "batch pixels channels"]

_TINY = 2.0**-80


def _rows(x: Maps) -> Rows:
    return x.reshape(len(x), -1, x.shape[-1])


def _each_times(x: Rows, matrix: Array) -> Rows:
    """x @ matrix, as a product for each image. XLA fuses what follows into such a product, but not a plain one."""
    return x @ jnp.broadcast_to(matrix.astype(x.dtype), (len(x), *matrix.shape))


def _fused(function: Callable[..., Rows], *arrays: Array) -> Rows:
    """A product and the arithmetic after it, as one kernel. XLA fuses them only if it may not touch the operands."""
    return lax.optimization_barrier(function(*lax.optimization_barrier(arrays)))


def _branch_sum(x: Rows, h: Rows, kernel: Array, factor: Array, bias: Array | None = None) -> Rows:
    branch = _each_times(h, kernel)
    return x + (branch if bias is None else branch + bias) * factor[:, None]


def _gradient_sum(shortcut_grad: Rows, grad: Rows, kernel: Array, x: Rows, mean: Array, slope: Array) -> Rows:
    return (_each_times(grad, kernel) + x - mean) * slope + shortcut_grad


def _shortcut(x: Maps, stride: int, channels: int) -> Maps:
    return padded(ops.average_pool(x) if stride == 2 else x, channels)


def _add(x: Maps, h: Maps, *weights: Array) -> Maps:
    return _fused(_branch_sum, _rows(x), _rows(h), *(each.astype(x.dtype) for each in weights)).reshape(x.shape)


@jax.custom_vjp
def _add_branch(x: Maps, h: Maps, kernel: Array, factor: Float[Array, "batch channels"]) -> Maps:
    """x + (h @ kernel) factor."""
    return _add(x, h, kernel, factor)


def _add_branch_backward(saved: tuple[Maps, Array, Array], grad: Maps) -> tuple:
    """Each image's hᵀg gives the gradients of both the kernel and the factor, so h @ kernel is never needed."""
    h, kernel, factor = saved
    h_grad = (_rows(grad) @ (factor[..., None] * kernel.T).astype(h.dtype)).reshape(h.shape)
    products = (_rows(h).mT @ _rows(grad)).astype(jnp.float32)
    return grad, h_grad, (products * factor[:, None]).sum(0), (products * kernel).sum(1)


_add_branch.defvjp(lambda x, *rest: (_add_branch(x, *rest), rest), _add_branch_backward)


@jax.custom_vjp
def _reduce(x: Maps, scale: Channels, kernel: Array) -> tuple[Maps, Maps, Moments]:
    """The first norm and convolution, less a constant that the second norm would remove; x again; and its moments."""
    mean, var = moments(x)
    return x @ ((scale * (var + BatchNorm.EPSILON) ** -0.5)[:, None] * kernel).astype(x.dtype), x, (mean, var)


def _reduce_forward(x: Maps, scale: Channels, kernel: Array) -> tuple:
    results = _reduce(x, scale, kernel)
    return results, (x, scale, kernel, results[2])


def _reduce_backward(saved: tuple, grads: tuple) -> tuple[Maps, Channels, Array]:
    """x's three gradients, by the convolution, the variance and the shortcut, are added in one pass."""
    (x, scale, kernel, (mean, var)), (grad, shortcut_grad, _) = saved, grads
    inverse_std = (var + BatchNorm.EPSILON) ** -0.5
    products = jnp.einsum("bhwi,bhwj->ij", x, grad, preferred_element_type=jnp.float32)
    scale_grad, folded = (products * kernel).sum(1) * inverse_std, (scale * inverse_std)[:, None]
    slope = -scale_grad * scale * jnp.square(inverse_std) / (x.size // len(mean))
    # XLA fuses only a chain of single operands, so the slope is factored out. It must then not be zero.
    slope = jnp.where(jnp.abs(slope) < _TINY, _TINY, slope)
    back, mean, slope = (each.astype(x.dtype) for each in ((folded * kernel).T / slope, mean, slope))
    x_grad = _fused(_gradient_sum, _rows(shortcut_grad), _rows(grad), back, _rows(x), mean, slope)
    return x_grad.reshape(x.shape), scale_grad, folded * products


_reduce.defvjp(_reduce_forward, _reduce_backward)


@functools.partial(jax.jit, static_argnums=0)  # so that units of one shape are traced once
def _train(stride: int, unit: pyramid.Padded, x: Maps) -> tuple[Maps, tuple[Moments, ...]]:
    h, x, first = _reduce(x, unit.norms[0].scale, unit.reduce)
    h, (_, var) = normalise(h, unit.norms[1], True)
    is_last = jnp.arange(h.shape[-1]) == h.shape[-1] - 1
    h = convolve(h, unit.spatial.astype(x.dtype), stride, (1, 1))
    h, third = normalise(h, unit.norms[2]._replace(shift=unit.norms[2].shift + is_last), True)
    # h's last channel is now 1. So the last row of E[hᵀh]W is the mean of hW, and the kernel's can hold a shift.
    spread = jnp.matmul(gram(h), unit.expand, precision="highest")
    fourth = spread[-1], jnp.maximum((spread * unit.expand).sum(0) - jnp.square(spread[-1]), 0)
    norm = unit.norms[3].normalising(*fourth)
    kernel = jnp.where(is_last[:, None], norm.shift, unit.expand * norm.scale)
    factor = unit.gate(ops.channel_means(h) @ kernel) if unit.gate else jnp.ones((len(x), len(norm.scale)))
    x = _shortcut(x, stride, len(norm.scale))
    if h.shape[1] * h.shape[2] > h.shape[3]:
        y = _add_branch(x, h, kernel, factor)
    else:  # a matrix for each image would be larger than its maps
        y = x + (h @ kernel.astype(h.dtype)) * factor.astype(h.dtype)[:, None, None]
    return y, (first, ((unit.norms[0].shift[:, None] * unit.reduce).sum(0), var), third, fourth)


@functools.partial(jax.jit, static_argnums=0)
def _infer(stride: int, unit: pyramid.Folded, x: Maps) -> Maps:
    (reduce, spatial, expand), biases, gate = unit
    x = padded(x, reduce.shape[2])
    h = nnx.relu(convolve(x, reduce, 1, (0, 0)) + biases[0].astype(x.dtype))
    h = nnx.relu(convolve(h, spatial, stride, (1, 1)) + biases[1].astype(x.dtype))
    factor = gate(ops.channel_means(h)) if gate else jnp.ones((len(x), expand.shape[-1]))
    return _add(_shortcut(x, stride, expand.shape[-1]), h, expand[0, 0], factor, biases[2])


def _width(unit: PyramidUnit) -> int:
    """In training, with room for a channel of ones."""
    return pyramid.padded_width(pyramid.width_of(unit) + 1)


class PyramidNet(backbones.PyramidNet):
    CALLS_ITS_LAYERS = True

    def freeze(self) -> None:
        channels, folded = round_up(len(self.stem.norm.scale), 8), []
        self.shapes = tuple((unit.spatial.stride, len(unit.norm4.scale)) for unit in self.units)
        last_third = max(index for index, (stride, _) in enumerate(self.shapes) if stride == 2)
        for index, unit in enumerate(self.units):
            # Widening the maps costs two passes over them. The last third widens little, and runs most in a sweep.
            outputs = round_up(self.shapes[-1][1], 8) if index >= last_third else 0
            kernels, biases, gate = pyramid.fold(unit, channels, round_up(pyramid.width_of(unit), 8), outputs)
            folded.append(pyramid.Folded(tuple(kernel.astype(unit.spatial.dtype) for kernel in kernels), biases, gate))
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
            x, found = _train(unit.spatial.stride, pyramid.pad(unit, x.shape[-1], _width(unit)), x)
            pyramid.record(unit, found, pixels, x.size // x.shape[-1])
        return x[..., :channels]

    def front(self, images: Maps, cut: int) -> Maps:
        return self._units(self.stem(images), 0, cut)

    def back(self, features: Maps, cut: int) -> Logits:
        return self.head(self._units(features, cut, self.depth))
