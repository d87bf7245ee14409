"""jaxwir's side of a training case."""

import dataclasses

import jax

from benchmarks.timing import Work
from jaxwir.data.batches import Augment, Feed
from jaxwir.data.dataset import Split
from jaxwir.runtime import devices, pure
from jaxwir.training.steps import Stage, Stepper


def our_steps(
    blueprint: pure.Blueprint,
    weights: pure.Weights,
    stage: Stage,
    augment: Augment,
    examples: Split,
    *,
    classes: int,
    batch: int,
    steps: int,
) -> Work:
    """The trainer's own steps, shuffling and augmentation included."""
    stage = dataclasses.replace(stage, recipe=dataclasses.replace(stage.recipe, batch_size=batch))
    mesh = devices.mesh_for(batch, training=True)
    feed, key = Feed(examples, batch, (0,), mesh), jax.device_put(jax.random.key(0), devices.replicated(mesh))
    stepper = Stepper(blueprint, weights, stage, 10**6, classes, augment, mesh)
    stepper.compile(feed.window(0), key)

    def work() -> None:
        step = 0
        while step < steps:
            step += stepper.advance(feed.window(step), key, step, min(steps - step, feed.most_steps))[0]
        jax.block_until_ready(stepper.state)

    return work
