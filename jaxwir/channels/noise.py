"""Complex Gaussian noise, in one pass over memory.

On a CPU, `jax.random.normal` runs Threefry as a loop that writes every round out, and needs two blocks
for a complex value. Here the rounds are unrolled, and Box and Muller's method takes both halves of one block.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Key, UInt32

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: UInt32[Array, " 2"], a: Array, b: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011), which is JAX's own generator."""
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    a, b = a + schedule[0], b + schedule[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + schedule[group % 3], b + (schedule[(group + 1) % 3] + group)
    return a, b


def _series(x: Array, first: int) -> Array:
    """Taylor's series of the cosine (0) or the sine (1), good to float32 within ±π/2. XLA's own do not vectorise."""
    terms = [(-1) ** k / math.factorial(2 * k + first) for k in reversed(range(7))]
    total = jnp.full_like(x, terms[0])
    for term in terms[1:]:
        total = total * (x * x) + term
    return total * x if first else total


def complex_normal(key: Key[Array, ""], stream: int, shape: tuple[int, ...]) -> Complex[Array, "*shape"]:
    """CN(0, 1). The streams of one key are independent, so it needs no splitting."""
    words = jax.random.key_data(key)
    places = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    # JAX's own draws and splits count from a high word of 0, which these streams keep clear of.
    a, b = threefry(words[:2], jnp.uint32(2**31 + stream), places)
    radius = jnp.sqrt(-jnp.log(((a >> 1).astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-31))
    radius = jnp.where(a & 1, -radius, radius)  # the other half of the circle
    angle = lax.bitcast_convert_type(b, jnp.int32).astype(jnp.float32) * (math.pi * 2.0**-32)
    return lax.complex(radius * _series(angle, 0), radius * _series(angle, 1))
