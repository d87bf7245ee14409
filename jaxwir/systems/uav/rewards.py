"""The paper's rewards, which trade accuracy against latency."""

import jax.numpy as jnp
from jaxtyping import Array


def reciprocal(correct: Array, latency_s: Array, *, decay: float = 2.0, wrong: float = 0.15) -> Array:
    """1 / (1 + λT) for a right answer, and η for a wrong one. `correct` is from 0 to 1."""
    return correct / (1 + decay * latency_s) + (1 - correct) * wrong


def exponential(correct: Array, latency_s: Array, *, decay: float = 2.0, wrong: float = -0.02) -> Array:
    """exp(-λT) for a right answer, and η for a wrong one."""
    return correct * jnp.exp(-decay * latency_s) + (1 - correct) * wrong
