"""REINFORCE over independent Bernoulli choices, and the rewards that trade accuracy against latency."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PyTree

Logits = Float[Array, "*lead choices"]


def reciprocal(correct: Array, latency_s: Array, *, decay: float = 2.0, wrong: float = 0.15) -> Array:
    """1 / (1 + λT) for a right answer, and η for a wrong one. `correct` is from 0 to 1."""
    return correct / (1 + decay * latency_s) + (1 - correct) * wrong


def exponential(correct: Array, latency_s: Array, *, decay: float = 2.0, wrong: float = -0.02) -> Array:
    """exp(-λT) for a right answer, and η for a wrong one."""
    return correct * jnp.exp(-decay * latency_s) + (1 - correct) * wrong


def greedy(logits: Logits) -> Bool[Array, "*lead choices"]:
    """Every choice with p > 0.5, and always the likeliest: to choose nothing is never better."""
    return (logits > 0) | (jnp.arange(logits.shape[-1]) == logits.argmax(-1)[..., None])


def entropy(logits: Logits) -> Float[Array, "*lead"]:
    """Of all the choices together, in nats."""
    return (jax.nn.softplus(logits) - logits * jax.nn.sigmoid(logits)).sum(-1)


class Estimate(NamedTuple):
    loss: Float[Array, "*lead"]  # its gradient estimates that of minus the expected reward
    actions: Bool[Array, "*lead tries choices"]  # the greedy action, and then the samples
    rewards: Float[Array, "*lead tries"]
    extra: PyTree


def estimate(
    key: Key[Array, ""], logits: Logits, play: Callable[[Array], tuple[Array, PyTree]], samples: int
) -> Estimate:
    """-(R(a) - R(greedy)) log π(a), averaged over samples a. `play(actions)` gives all the rewards, and any extra."""
    own, fixed = logits[..., None, :], lax.stop_gradient(logits)[..., None, :]
    sampled = jax.random.bernoulli(key, jax.nn.sigmoid(fixed), (*logits.shape[:-1], samples, logits.shape[-1]))
    actions = jnp.concatenate([greedy(fixed), sampled], axis=-2)
    rewards, extra = lax.stop_gradient(play(actions))
    log_chance = jax.nn.log_sigmoid(jnp.where(sampled, own, -own)).sum(-1)
    return Estimate(-((rewards[..., 1:] - rewards[..., :1]) * log_chance).mean(-1), actions, rewards, extra)
