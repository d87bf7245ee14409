"""Batch statistics and their gradients, each in one pass over the maps and with no copy in float32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from jaxwir.backends.folding import Affine, Moments
from jaxwir.nn.layers import BatchNorm, Channels
from jaxwir.nn.ops import Maps


def _means(a: Maps, b: Maps) -> tuple[Channels, Channels]:
    """One reduction of two arrays, which XLA finishes in one kernel and not in two."""
    zeros, count = (np.float32(0),) * 2, a.size // a.shape[-1]
    sums = lax.reduce((a, b), zeros, lambda x, y: (x[0] + y[0], x[1] + y[1]), tuple(range(a.ndim - 1)))
    return sums[0] / count, sums[1] / count


def moments(x: Maps) -> Moments:
    mean, mean_square = _means(exact := x.astype(jnp.float32), jnp.square(exact))
    return mean, jnp.maximum(mean_square - jnp.square(mean), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def normalise(x: Maps, learned: Affine, rectified: bool) -> tuple[Maps, Moments]:
    """Batch norm in training, and perhaps a ReLU. The moments have no gradient."""
    y = learned.normalising(*(found := moments(x)))(x)
    return (jnp.maximum(y, 0) if rectified else y).astype(x.dtype), found


def _normalise_forward(x: Maps, learned: Affine, rectified: bool) -> tuple:
    y, found = normalise(x, learned, rectified)
    return (y, found), (x, learned, found)


def _normalise_backward(rectified: bool, saved: tuple, grads: tuple) -> tuple[Maps, Affine]:
    """With x̂ the normalised input and g the output's gradient: γ / σ (g - E[g] - x̂ E[g x̂])."""
    (x, learned, (mean, var)), grad = saved, grads[0].astype(jnp.float32)
    norm, inverse_std = learned.normalising(mean, var), (var + BatchNorm.EPSILON) ** -0.5
    grad, centred = jnp.where(norm(x) > 0, grad, 0) if rectified else grad, x - mean
    (average, product), count = _means(grad, grad * centred), x.size // len(mean)
    x_grad = norm.scale * (grad - average - centred * (product * jnp.square(inverse_std)))
    return x_grad.astype(x.dtype), Affine(count * product * inverse_std, count * average)


normalise.defvjp(_normalise_forward, _normalise_backward)


@jax.custom_vjp
def gram(x: Maps) -> Float[Array, "channels channels"]:
    """E[xᵀx] over all pixels."""
    return jnp.einsum("bhwi,bhwj->ij", x, x, preferred_element_type=jnp.float32) / (x.size // x.shape[-1])


gram.defvjp(lambda x: (gram(x), x), lambda x, grad: (x @ ((grad + grad.T) / (x.size // x.shape[-1])).astype(x.dtype),))
