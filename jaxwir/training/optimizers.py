"""Optimisers and their learning-rate schedules."""

import dataclasses

import optax

from jaxwir.runtime.pure import Weights


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How one stage is trained. `config.rules` holds the allowed values."""

    epochs: float
    batch_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    schedule: str

    def steps(self, images: int) -> int:
        return max(round(self.epochs * images / self.batch_size), 1)


def _schedule(recipe: Recipe, steps: int) -> optax.Schedule:
    peak = recipe.learning_rate
    if recipe.schedule == "constant":
        return optax.constant_schedule(peak)
    if recipe.schedule == "step":
        return optax.piecewise_constant_schedule(peak, {steps // 2: 0.1, max(steps * 3 // 4, steps // 2 + 1): 0.1})
    warm = max(steps // 20, 1)
    rise, fall = optax.linear_schedule(peak / warm, peak, warm - 1), optax.linear_schedule(peak, 0, steps - warm)
    return optax.join_schedules([rise, fall], [warm])


def _matrix_axes(params: Weights, lead: int) -> dict[str, optax.contrib.MuonDimensionNumbers | None]:
    """Muon takes every kernel, and Adam the rest. A kernel of odd rank is a stack of layers on its first axis."""
    return {
        name: optax.contrib.MuonDimensionNumbers(tuple(range(lead + (x.ndim - lead) % 2, x.ndim - 1)), x.ndim - 1)
        if name.endswith("kernel") and x.ndim - lead > 1
        else None
        for name, x in params.items()
    }


def build(recipe: Recipe, steps: int, params: Weights, *, stacked: bool = False) -> optax.GradientTransformation:
    """With `stacked`, the first axis of every array counts separate models."""
    rate, decay = _schedule(recipe, steps), recipe.weight_decay
    if recipe.optimizer == "sgd":
        return optax.chain(optax.add_decayed_weights(decay), optax.sgd(rate, momentum=0.9, nesterov=True))
    if recipe.optimizer == "adam":
        return optax.chain(optax.add_decayed_weights(decay), optax.adam(rate))
    if recipe.optimizer == "adamw":
        return optax.adamw(rate, weight_decay=decay)
    # Scaled to the size of Adam's updates, so that one learning rate serves both.
    axes = _matrix_axes(params, int(stacked))
    return optax.contrib.muon(
        rate, beta=0.9, weight_decay=decay, consistent_rms=0.2, muon_weight_dimension_numbers=axes
    )
