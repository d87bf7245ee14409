"""The compiled training step of one stage."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from clu.metrics import Average
from clu.metrics import Collection as Metrics
from jax import lax
from jax.sharding import Mesh
from jaxtyping import Array, Float, Key

from jaxwir.data.batches import Augment, Batch, Window
from jaxwir.evaluation import cost
from jaxwir.nn.relayout import relaid
from jaxwir.runtime import devices, hosts, pure
from jaxwir.runtime.pure import Blueprint, Weights
from jaxwir.training import optimizers

Objective = Callable[[Any, Key[Array, ""], Batch], dict[str, Float[Array, " batch"]]]
"""`(model, key, batch) -> {"loss": ..., ...}`, with one value for each image. All of them are logged."""


def cross_entropy(logits: Float[Array, "batch classes"], targets: Array, smoothing: float) -> dict[str, Array]:
    """A classifier's outputs for an `Objective`."""
    return {
        "loss": optax.softmax_cross_entropy(logits.astype(jnp.float32), optax.smooth_labels(targets, smoothing)),
        "top1": (logits.argmax(-1) == targets.argmax(-1)).astype(jnp.float32),
    }


@dataclasses.dataclass(frozen=True)
class Stage:
    """An objective, the parts of the model that it trains, and how. All other parts are frozen."""

    name: str
    objective: Objective
    trains: tuple[str, ...]
    recipe: optimizers.Recipe
    shifts: bool = True  # whether the augmentation may shift the images
    stacked: bool = False  # whether the first axis of each trained array counts separate models
    levels: tuple[float, ...] = ()  # reach the objective as data, so that other values need no compiling

    def steps(self, images: int) -> int:
        return self.recipe.steps(images)


@functools.cache
def _averages(*names: str) -> type[Metrics]:
    return Metrics.create(**{name: Average.from_output(name) for name in names})


class State(NamedTuple):
    """What a step changes."""

    params: Weights
    statistics: Weights
    optimizer: optax.OptState


class _Fixed(NamedTuple):
    """What it does not."""

    weights: Weights
    levels: tuple


class Stepper:
    """Advances one stage by many steps a call, data-parallel over a mesh, in donated buffers."""

    def __init__(
        self,
        blueprint: Blueprint,
        weights: Weights,
        stage: Stage,
        steps: int,
        classes: int,
        augment: Augment,
        mesh: Mesh,
    ) -> None:
        model = blueprint(jax.device_get(weights))
        model.train()
        pure.freeze(part for name, part in model.parts().items() if name not in stage.trains)
        self._blueprint, weights = pure.split(model)
        self._relaid = functools.partial(relaid, model=model)
        prefixes = tuple(f"{part}." for part in stage.trains)
        trained = {name: array for name, array in weights.items() if name.startswith(prefixes)}
        params = {name: array for name, array in trained.items() if name in self._blueprint.parameters}
        statistics = {name: array for name, array in trained.items() if name not in params}
        frozen = {name: array for name, array in weights.items() if name not in trained}

        augment = augment if stage.shifts else dataclasses.replace(augment, shift=0)
        self._stage, self._length, self._classes, self._augment, self._mesh = stage, steps, classes, augment, mesh
        self._optimizer = optimizers.build(stage.recipe, steps, params, stacked=stage.stacked)
        self._fixed = hosts.put(_Fixed(frozen, tuple(map(np.float32, stage.levels))), devices.replicated(mesh))
        self.restore(State(params, statistics, jax.jit(self._optimizer.init)(params)))
        self._compiled: Any = None

    def restore(self, state: State) -> None:
        self.state = hosts.put(state, devices.replicated(self._mesh))

    def _step(
        self, state: State, fixed: _Fixed, images: Array, labels: Array, key: Array, step: Array
    ) -> tuple[State, Metrics]:
        augment_key, objective_key = jax.random.split(jax.random.fold_in(key, step))
        arrays = images, jax.nn.one_hot(labels, self._classes)
        images, targets = lax.with_sharding_constraint(arrays, devices.batched(self._mesh))
        batch = self._augment(augment_key, Batch(images, targets, step / self._length, fixed.levels))

        def loss(params: Weights) -> tuple[Array, tuple[dict, Weights]]:
            model = self._blueprint(fixed.weights | state.statistics | params)
            outputs = self._stage.objective(model, objective_key, batch)
            after = pure.split(model)[1]
            return outputs["loss"].mean(), (outputs, {name: after[name] for name in state.statistics})

        grads, (outputs, statistics) = jax.grad(self._relaid(loss), has_aux=True)(state.params)
        updates, optimizer = self._optimizer.update(grads, state.optimizer, state.params)
        state = State(optax.apply_updates(state.params, updates), statistics, optimizer)  # type: ignore[arg-type]
        return state, _averages(*outputs).single_from_model_output(**outputs)

    def _steps(
        self, state: State, fixed: _Fixed, window: Window, key: Array, first: Array, count: Array
    ) -> tuple[State, Metrics]:
        """Looping here lets steps share their scratch memory, which a CPU is slow to get from the system."""
        step = jax.jit(self._step)

        def inputs(index: Array) -> tuple[Array, ...]:
            return *window.take(index), key, first + index

        def body(index: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = step(carry[0], fixed, *inputs(index))
            return state, carry[1].merge(metrics)

        zero = jnp.zeros((), jnp.int32)
        traced = step.trace(state, fixed, *inputs(zero))
        # On a CPU, the gradient of XLA's own convolution, which a plug-in may use, crawls inside a loop.
        self.loops = jax.default_backend() != "cpu" or all(
            equation.primitive.name != "conv_general_dilated" for equation, _ in cost.equations(traced.jaxpr.jaxpr)
        )
        start = state, type(traced.out_info[1]).empty()
        return lax.fori_loop(0, count, body, start) if self.loops else body(zero, start)

    def compile(self, window: Window, key: Key[Array, ""]) -> None:
        steps = jax.jit(self._steps, donate_argnums=0, out_shardings=devices.replicated(self._mesh))
        with jax.set_mesh(self._mesh):
            self._compiled = steps.lower(self.state, self._fixed, window, key, 0, 1).compile()

    def advance(self, window: Window, key: Key[Array, ""], first: int, count: int) -> tuple[int, Metrics]:
        """Take up to `count` steps, numbered from `first`. Returns how many were taken, and their metrics."""
        self.state, metrics = self._compiled(self.state, self._fixed, window, key, first, count)
        return count if self.loops else 1, metrics
