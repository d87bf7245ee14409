"""Sums and maxima over a block's pixels, and their adjoints, which spread a value over them."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar.phases import Rows

Groups = Float[Array, "*blocks channels groups"]  # a value for each image of a block, or one for all of it


def _each_phase(x: Rows) -> list[Array]:
    """In float32. XLA would not vectorise a loop that computes one array at four places, so x is written first."""
    return [x.astype(jnp.float32) for x in ops.from_bits(jnp.split(ops.to_bits(ops.written(x)), 4, axis=-1))]


def _at_each_phase(x: Array) -> Rows:
    return jnp.broadcast_to(x[..., None, :], (*x.shape[:-1], 4, x.shape[-1])).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def total(x: Rows) -> Float[Array, "channels tiles"]:
    return functools.reduce(jnp.add, _each_phase(x))


total.defvjp(lambda x: (total(x), x[:0]), lambda x, grad: (ops.cast(_at_each_phase(grad), x.dtype),))


@jax.custom_vjp
def largest(x: Rows) -> Float[Array, "channels tiles"]:
    """Of equal values, the first takes the gradient."""
    return functools.reduce(jnp.maximum, _each_phase(x))


def _largest_backward(x: Rows, grad: Array) -> tuple[Rows]:
    a, b, c, d = _each_phase(x)
    first = jnp.where(jnp.maximum(a, b) >= jnp.maximum(c, d), jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    chosen = ops.written(first)[:, None] == jnp.arange(4)[:, None]
    return (ops.written(jnp.where(chosen, ops.written(grad)[:, None], 0)).reshape(x.shape),)


largest.defvjp(lambda x: (largest(x), x), _largest_backward)


def _spread(x: Groups, pixels: int) -> Rows:
    *lead, groups = x.shape
    return jnp.broadcast_to(x[..., None, :, None], (*lead, 4, groups, pixels // 4 // groups)).reshape(*lead, pixels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)  # so that each shape is traced once
def summed(groups: int, *factors: Rows) -> Groups:
    """Each group's sum of a product. The loop that multiplies also adds the phases, and so writes only a quarter."""
    terms = [functools.reduce(jnp.multiply, each) for each in zip(*map(_each_phase, factors), strict=True)]
    quarter = ops.written(functools.reduce(jnp.add, terms))
    return quarter.reshape(*quarter.shape[:-1], groups, -1).sum(-1)


def _summed_backward(_groups: int, factors: tuple[Rows, ...], grad: Groups) -> tuple[Rows, ...]:
    found = [scaled(x, grad) for x in reversed(factors)] if factors[1:] else [_spread(grad, factors[0].shape[-1])]
    return tuple(ops.cast(each, x.dtype) for each, x in zip(found, factors, strict=True))


summed.defvjp(lambda groups, *factors: (summed(groups, *factors), factors), _summed_backward)


@jax.custom_vjp
def scaled(x: Rows, scale: Groups) -> Rows:
    return ops.cast(x, jnp.float32) * _spread(scale, x.shape[-1])


def _scaled_backward(saved: tuple[Rows, Groups], grad: Rows) -> tuple[Rows, Groups]:
    (x, scale), grad = saved, ops.written(grad)
    return ops.cast(scaled(grad, scale), x.dtype), summed(scale.shape[-1], grad, x)


scaled.defvjp(lambda *args: (scaled(*args), args), _scaled_backward)


@jax.custom_vjp
def shifted(x: Rows, shift: Groups) -> Rows:
    return x + _spread(shift, x.shape[-1])


shifted.defvjp(
    lambda x, shift: (shifted(x, shift), shift), lambda shift, grad: (ops.written(grad), summed(shift.shape[-1], grad))
)
