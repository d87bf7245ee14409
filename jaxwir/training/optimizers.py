"""Optimisers and their learning-rate schedules."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxwir.config.rules import StageSettings
from jaxwir.nn.layers import Conv
from jaxwir.runtime.pure import Weights

Moments = tuple[Any, Any]
"""Running averages of the gradient and of its square. Only Adam changes the second."""

_MOMENTUM = 0.9


class Recipe(StageSettings):
    """How one stage is trained."""

    def steps(self, images: int) -> int:
        return max(round(self.epochs * images / self.batch_size), 1)

    def rates(self, step: Int[np.ndarray, " steps"], steps: int) -> Float[np.ndarray, " steps"]:
        """The learning rate at these steps of a stage."""
        if self.schedule == "linear":
            warm = max(steps // 20, 1)
            share = np.where(step < warm, (step + 1) / warm, (steps - step) / max(steps - warm, 1))
        else:
            drops = [steps // 2, max(steps * 3 // 4, steps // 2 + 1)] if self.schedule == "step" else []
            share = 0.1 ** np.searchsorted(drops, step, "right")
        return (self.learning_rate * share).astype(np.float32)


def _kernel_axes(layer: Any, rank: int) -> tuple[int, int]:
    """How many of a kernel's axes are its layer's inputs, and its outputs. Any before those count separate layers."""
    if isinstance(layer, nnx.LinearGeneral):
        return len(layer.in_features), len(layer.out_features)
    if isinstance(layer, nnx.Conv):
        return len(layer.kernel_size) + 1, 1
    return 1 if isinstance(layer, nnx.Linear) else 3 if isinstance(layer, Conv) else rank - 1, 1


def matrices(model: nnx.Module, params: Weights, *, stacked: bool = False) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each kernel, as Muon sees it. With `stacked`, first axes count separate models."""
    layers, found = {".".join(map(str, path)): layer for path, layer in nnx.iter_modules(model)}, {}
    for name, x in params.items():
        if name.endswith("kernel") and (rank := x.ndim - stacked) > 1:
            inputs, outputs = _kernel_axes(layers.get(name.rpartition(".")[0]), rank)
            found[name] = math.prod(x.shape[-inputs - outputs : -outputs]), math.prod(x.shape[-outputs:])
    return found


def orthogonalise(x: Float[Array, "layers rows columns"], dtype: DTypeLike) -> Float[Array, "layers rows columns"]:
    """About UVᵀ for each matrix UΣVᵀ, by five of Jordan's Newton-Schulz steps X ← aX + (bA + cA²)X, with A = XXᵀ."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT, dtype).mT
    x = (x / (jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8)).astype(dtype)

    def step(_: int, x: Array) -> Array:
        gram = x @ x.mT
        return 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x

    return lax.fori_loop(0, 5, step, x, unroll=dtype != jnp.float32).astype(jnp.float32)


def update(
    optimizer: str,
    rate: Array,
    decay: Array | np.float32,
    step: Array,
    dtype: DTypeLike,
    weights: Array,
    grad: Array,
    moments: Moments,
) -> tuple[Array, Moments]:
    """One step on a vector of weights, or for Muon on a stack of matrices, which it orthogonalises in `dtype`."""
    first, second = moments
    if optimizer in ("sgd", "adam"):
        grad += decay * weights
    if optimizer == "sgd":
        change, (first,) = optax.trace(_MOMENTUM, nesterov=True).update(grad, optax.TraceState(first))  # type: ignore[misc]
    elif weights.ndim == 3:
        first = optax.tree.update_moment(grad, first, _MOMENTUM, 1)
        direction = orthogonalise(optax.tree.update_moment(grad, first, _MOMENTUM, 1), dtype)
        # Scaled to the size of Adam's updates, so that one learning rate serves both.
        change = 0.2 * max(weights.shape[1:]) ** 0.5 * direction + decay * weights
    else:
        adam = optax.scale_by_adam(nesterov=optimizer == "muon")
        change, (_, first, second) = adam.update(grad, optax.ScaleByAdamState(step, first, second))  # type: ignore[misc]
        change += decay * weights if optimizer == "adamw" else 0
    return weights - rate * change, (first, second)
