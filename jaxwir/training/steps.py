"""The compiled training step of one stage."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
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

from jaxwir import backends
from jaxwir.data.batches import Augment, Batch, Window
from jaxwir.runtime import devices, hosts, pure
from jaxwir.runtime.pure import Blueprint, Weights
from jaxwir.training import optimizers
from jaxwir.training.buffers import Buffers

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
    conditions: tuple[float, ...] = ()  # reach the objective as data, so that other values need no compiling

    def steps(self, images: int) -> int:
        return self.recipe.steps(images)


@functools.cache
def _averages(*names: str) -> type[Metrics]:
    return Metrics.create(**{name: Average.from_output(name) for name in names})


class State(NamedTuple):
    """What a step changes, in `Buffers`."""

    params: list[Array]
    statistics: list[Array]
    moments: list[optimizers.Moments]


class _Fixed(NamedTuple):
    """What it does not. The recipe's numbers are data too, so that other values need no compiling."""

    weights: Weights
    conditions: tuple
    weight_decay: np.float32
    steps: np.float32


class Stepper:
    """Advances one stage by many steps a call, data-parallel over a mesh, in donated buffers.

    No device is touched before `compile`. `moments` are the optimiser's, as an earlier stepper gave them.
    """

    def __init__(
        self,
        blueprint: Blueprint,
        weights: Weights,
        stage: Stage,
        steps: int,
        classes: int,
        augment: Augment,
        mesh: Mesh,
        moments: Sequence[Weights] = ({}, {}),
    ) -> None:
        model = blueprint(weights := jax.device_get(weights))
        prefixes = tuple(f"{part}." for part in stage.trains)
        trained = {name: weights[name] for name in blueprint.names if name.startswith(prefixes)}
        params = {name: x for name, x in trained.items() if name in blueprint.parameters}
        statistics = {name: x for name, x in trained.items() if name not in params}
        is_muon = stage.recipe.optimizer == "muon"
        self._params = Buffers.of(params, optimizers.matrices(model, params, stacked=stage.stacked) if is_muon else {})
        self._statistics = Buffers.of(statistics, {})
        filled = (self._params.join({n: own.get(n, np.zeros_like(x)) for n, x in params.items()}) for own in moments)
        self.state = State(
            self._params.join(params), self._statistics.join(statistics), list(zip(*filled, strict=True))
        )

        model.train()
        backends.convert(model, frozen=[part for name, part in model.parts().items() if name not in stage.trains])
        self._blueprint, weights = pure.split(model)
        self._relaid = functools.partial(backends.relaid, model=model)
        frozen = {name: x for name, x in weights.items() if name not in trained}
        numbers = np.float32(stage.recipe.weight_decay), np.float32(steps)
        self._fixed = _Fixed(frozen, tuple(map(np.float32, stage.conditions)), *numbers)
        self._augment = augment if stage.shifts else dataclasses.replace(augment, shift=0)
        self._stage, self._length, self._classes, self._mesh = stage, steps, classes, mesh
        self._on_cpu = backends.current() != "accelerator"

    def weights(self) -> Weights:
        """Those that are trained, as they now stand."""
        params, statistics = jax.device_get(self.state[:2])
        return self._params.split(params) | self._statistics.split(statistics)

    def moments(self) -> list[Weights]:
        return [self._params.split(list(own)) for own in zip(*jax.device_get(self.state.moments), strict=True)]

    def _step(
        self, state: State, fixed: _Fixed, images: Array, labels: Array, key: Array, step: Array, rate: Array
    ) -> tuple[State, Metrics]:
        augment_key, objective_key = jax.random.split(jax.random.fold_in(key, step))
        arrays = images, jax.nn.one_hot(labels, self._classes)
        images, targets = lax.with_sharding_constraint(arrays, devices.batched(self._mesh))
        batch = self._augment(augment_key, Batch(images, targets, step / fixed.steps, fixed.conditions))
        # Or XLA may spread the buffers over the devices, and then gather each weight by itself.
        whole = functools.partial(lax.with_sharding_constraint, shardings=devices.replicated(self._mesh))
        state = whole(state)
        statistics = self._statistics.split(state.statistics)

        def loss(params: Weights) -> tuple[Array, tuple[dict, Weights]]:
            model = self._blueprint(fixed.weights | statistics | params)
            outputs = self._stage.objective(model, objective_key, batch)
            return outputs["loss"].mean(), (outputs, pure.split(model)[1])

        grads, (outputs, after) = jax.grad(self._relaid(loss), has_aux=True)(self._params.split(state.params))
        optimizer, dtype = self._stage.recipe.optimizer, jnp.float32 if self._on_cpu else jnp.bfloat16
        grads, after = whole(self._params.join(grads)), whole(self._statistics.join(after))
        update = functools.partial(optimizers.update, optimizer, rate, fixed.weight_decay, step, dtype)
        updated = list(map(update, state.params, grads, state.moments))
        state = State([x for x, _ in updated], after, [moments for _, moments in updated])
        return state, _averages(*outputs).single_from_model_output(**outputs)

    def _steps(
        self, state: State, fixed: _Fixed, window: Window, key: Array, rates: Array, first: Array, count: Array
    ) -> tuple[State, Metrics]:
        """Looping here lets steps share their scratch memory, which a CPU is slow to get from the system."""
        step = jax.jit(self._step)

        def inputs(index: Array) -> tuple[Array, ...]:
            return *window.take(index), key, first + index, rates[index]

        def body(index: Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
            state, metrics = step(carry[0], fixed, *inputs(index))
            return state, carry[1].merge(metrics)

        zero = jnp.zeros((), jnp.int32)
        traced = step.trace(state, fixed, *inputs(zero))
        # On a CPU, the gradient of XLA's own convolution, which a plug-in may use, crawls inside a loop.
        self.loops = not self._on_cpu or all(
            equation.primitive.name != "conv_general_dilated" for equation, _ in pure.equations(traced.jaxpr.jaxpr)
        )
        start = state, type(traced.out_info[1]).empty()
        return lax.fori_loop(0, count, body, start) if self.loops else body(zero, start)

    def _rates(self, window: Window, first: int) -> np.ndarray:
        return self._stage.recipe.rates(first + np.arange(window.steps), self._length)

    def trace(self, window: Window, key: Key[Array, ""]) -> jax.stages.Traced:
        """The program that `advance` runs. The window and the key may be mere shapes, and the mesh's devices absent."""
        everywhere = devices.replicated(self._mesh)
        places = everywhere, everywhere, jax.tree.map(lambda x: x.sharding, window), *[everywhere] * 4
        steps = jax.jit(self._steps, donate_argnums=0, in_shardings=places, out_shardings=everywhere)
        with jax.sharding.use_abstract_mesh(self._mesh.abstract_mesh):
            return steps.trace(self.state, self._fixed, window, key, self._rates(window, 0), 0, 1)

    def compile(self, window: Window, key: Key[Array, ""]) -> None:
        self._compiled = self.trace(window, key).lower().compile()
        self.state, self._fixed = hosts.put((self.state, self._fixed), devices.replicated(self._mesh))

    def advance(self, window: Window, key: Key[Array, ""], first: int, count: int) -> tuple[int, Metrics]:
        """Take up to `count` steps, numbered from `first`. Returns how many were taken, and their metrics."""
        rates = self._rates(window, first)
        self.state, metrics = self._compiled(self.state, self._fixed, window, key, rates, first, count)
        return count if self.loops else 1, metrics
