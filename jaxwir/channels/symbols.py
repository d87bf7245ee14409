"""Real values as complex symbols, and their power."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

Symbols = Complex[Array, "batch symbols"]
Values = Float[Array, "batch values"]  # the real parts, and then the imaginary parts

TINY = 1e-12
"""Keeps a division by zero power finite, in the value and in the gradient."""


def mean_power(values: Values) -> Array:
    """Of each image's symbols."""
    return 2 * jnp.square(values).mean(-1, keepdims=True)


def unit_power(values: Values) -> Values:
    """Scale each image's values so that, paired into symbols, they have mean power 1."""
    values = values.astype(jnp.float32)
    return values * jax.lax.rsqrt(mean_power(values) + TINY)


def limit_power(values: Values, most: float) -> Values:
    """Scale down each image whose symbols' mean power is above `most`."""
    return values * jax.lax.rsqrt(jnp.maximum(mean_power(values) / most, 1))


def paired(values: Values) -> Symbols:
    return jax.lax.complex(*jnp.split(values, 2, axis=-1))


def to_symbols(values: Values) -> Symbols:
    """Pair real values into complex symbols, at mean power 1 for each image."""
    return paired(unit_power(values))


def to_values(z: Symbols) -> Values:
    return jnp.concatenate([z.real, z.imag], axis=-1)
