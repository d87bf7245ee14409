"""REINFORCE over independent Bernoulli choices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PyTree

Logits = Float[Array, "*lead choices"]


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
