"""The programs that a run would execute, compiled for an accelerator from shapes alone, and what they cost it."""

import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from jaxwir import backends
from jaxwir.data.batches import Window
from jaxwir.evaluation import counts
from jaxwir.evaluation.inference import Call
from jaxwir.io import progress
from jaxwir.runs import train
from jaxwir.runs.assembler import Assembler
from jaxwir.runtime import devices, pure, targets
from jaxwir.training.steps import Stepper

_IMAGES = 50_000  # stands for the size of the data set, of which a step reads only its batch


class ProgramCost(NamedTuple):
    """For one step of a stage, or one batch of the sweep."""

    program: str
    launches: int
    bytes: int
    scratch_bytes: int
    compile_s: float  # of CPU time, over all cores
    memory_bytes: int  # the scratch memory, arguments and results, without the training images


def _cost(name: str, programs: Iterable[tuple[jax.stages.Traced, int]], data_bytes: int = 0) -> ProgramCost:
    """Of programs that run one after another, each with the trips of its outermost loop."""
    progress.say(f"{name}: compiling")
    each = []
    for traced, trips in programs:
        lowered, began = traced.lower(), time.process_time()
        compiled: Any = lowered.compile()
        compile_s, memory = time.process_time() - began, compiled.memory_analysis()
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes - data_bytes
        scratch = memory.temp_size_in_bytes
        each.append((*counts.count(compiled.as_text(), trips), scratch, compile_s, scratch + held))
    launches, moved, scratches, seconds, totals = zip(*each, strict=True)
    return ProgramCost(name, sum(launches), sum(moved), max(scratches), round(sum(seconds), 2), max(totals))


def costs(assembly: Assembler, sweep: Callable[[Any], Iterable[Call]], mesh: Mesh) -> list[ProgramCost]:
    """One for each stage, and one for the calls that `sweep(assembly)` lists."""
    side, found = assembly.settings.data.image_size, []
    images = min(_IMAGES, 2**31 // (side * side * 3))
    key: Any = jax.ShapeDtypeStruct((), jax.eval_shape(jax.random.key, 0).dtype, sharding=devices.replicated(mesh))
    with backends.using("accelerator"), targets.uncached():
        blueprint, shapes = pure.outline(assembly.builder())
        weights: Any = {name: np.ones(x.shape, x.dtype) for name, x in shapes.items()}
        for stage in assembly.stages():
            stepper = Stepper(
                blueprint, weights, stage, stage.steps(images), assembly.classes, assembly.augment(), mesh
            )
            window = Window.outline(images, side, stage.recipe.batch_size, mesh)
            found.append(_cost(stage.name, [(stepper.trace(window, key), 1)], window.images.size))
        model = train.frozen(blueprint, weights)
        return [*found, _cost("sweep", (model.trace(call, mesh) for call in sweep(assembly)))]
