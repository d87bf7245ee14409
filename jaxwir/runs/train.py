"""The one training loop: it runs a list of stages, and resumes wherever it was stopped."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxwir import backends
from jaxwir.data.batches import Augment, Batch, Feed
from jaxwir.data.dataset import Dataset
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.inference import Frozen
from jaxwir.io import progress
from jaxwir.runs import checkpoint, events, migrations
from jaxwir.runtime import devices, hosts
from jaxwir.runtime.pure import Blueprint, Weights
from jaxwir.training.steps import Objective, Stage, Stepper

_MOMENTS = "first", "second"
_VALIDATIONS = 5  # at most, in one stage, and an epoch or more apart
_CALL_S = 3.0  # the host looks at the loss about this often; each call has to get its scratch memory


def frozen(blueprint: Blueprint, weights: Mapping[str, ArrayLike]) -> Frozen:
    model = blueprint(jax.device_get(weights))
    backends.convert(model, frozen=model.parts().values())
    return Frozen(model)


def _outputs(
    model: Any, objective: Objective, classes: int, rows: Array, images: Array, labels: Array, *conditions: Array
) -> PyTree:
    key = jax.random.fold_in(jax.random.key(0), rows[0])
    return objective(model, key, Batch(images, jax.nn.one_hot(labels, classes), conditions=conditions))


@dataclasses.dataclass(frozen=True)
class Trainer:
    """Trains any model whose `parts()` names its modules by their paths. Every random choice follows from the step."""

    blueprint: Blueprint
    data: Dataset
    augment: Augment
    seed: int
    checkpoints: Path
    events: Path
    checkpoint_every_s: float

    def run(self, stages: Sequence[Stage], initialise: Callable[[], Weights]) -> None:
        """Finish every stage. Each leaves its final weights in `checkpoints / stage.name`."""
        for index, stage in enumerate(stages):
            self.finish(stage, index, functools.partial(self.weights, stages[index - 1]) if index else initialise)

    def is_finished(self, stage: Stage) -> bool:
        return checkpoint.latest_step(self.checkpoints / stage.name) == stage.steps(len(self.data.train))

    def _load(self, stage: Stage) -> checkpoint.Checkpoint | None:
        saved = checkpoint.load(self.checkpoints / stage.name)
        return saved and migrations.checkpoint(saved, self.blueprint, stage)

    def weights(self, stage: Stage) -> Weights:
        """As a finished stage left them."""
        saved = self._load(stage)
        assert saved
        return saved.weights

    def finish(self, stage: Stage, index: int, first_weights: Callable[[], Weights]) -> None:
        """Start or resume one stage. Its place among the stages decides its batches and its noise."""
        if not self.is_finished(stage):
            steps = stage.steps(len(self.data.train))
            if start := self._load(stage):
                progress.say(f"{stage.name}: resuming at step {start.step:,} of {steps:,}")
            self._run_stage(stage, index, steps, start or checkpoint.Checkpoint(0, first_weights(), {}))

    def _run_stage(self, stage: Stage, index: int, steps: int, start: checkpoint.Checkpoint) -> None:
        batch_size = stage.recipe.batch_size
        mesh = devices.mesh_for(batch_size, training=True)
        feed = Feed(self.data.train, batch_size, (self.seed, index), mesh)
        where = "streamed from the host" if feed.streamed else "on the device"
        progress.say(
            f"{stage.name}: {steps:,} steps of {batch_size} on {devices.describe(mesh)}, data {where}; compiling"
        )
        moments = [start.optimizer.get(name, {}) for name in _MOMENTS]
        classes = len(self.data.classes)
        stepper = Stepper(self.blueprint, start.weights, stage, steps, classes, self.augment, mesh, moments)
        key = hosts.put(jax.random.fold_in(jax.random.key(self.seed), index), devices.replicated(mesh))
        window = feed.window(start.step)
        with ThreadPoolExecutor(1) as beside:  # much of compiling keeps only one core busy
            validation = beside.submit(self._validate, stage, start.weights, first_only=True)
            stepper.compile(window, key)
            validation.result()

        validate_every = max(math.ceil(steps / _VALIDATIONS), math.ceil(len(self.data.train) / batch_size))
        step, count, saved_at = start.step, 1, time.monotonic()
        with (
            progress.bar(stage.name, steps, "step", step) as bar,
            events.log(self.events / stage.name, step) as log,
        ):
            while step < steps:
                began, pause = time.monotonic(), min((step // validate_every + 1) * validate_every, steps)
                taken, metrics = stepper.advance(feed.window(step), key, step, min(count, pause - step))
                scalars = {name: float(value) for name, value in jax.device_get(metrics).compute().items()}
                step += taken
                if not math.isfinite(scalars["loss"]):
                    raise self._diverged(stage, step)
                now = time.monotonic()
                count = int(np.clip(taken * _CALL_S / (now - began), 1, feed.most_steps))
                count, is_due = hosts.agree([count, now - saved_at >= self.checkpoint_every_s])
                bar.set_postfix(scalars, refresh=False)
                bar.update(taken)
                log.add("train", scalars, step)
                if step == pause:
                    log.add("validation", self._validation(stage, start.weights | stepper.weights(), step, steps), step)
                if step == steps or is_due:
                    log.flush()
                    self._save(stage, start.weights, stepper, step, finished=step == steps)
                    saved_at = time.monotonic()

    def _validate(self, stage: Stage, weights: Weights, *, first_only: bool = False) -> dict[str, np.ndarray]:
        model, split = frozen(self.blueprint, weights), self.data.validation
        static, conditions = (stage.objective, len(self.data.classes)), map(np.float32, stage.conditions)
        inputs = (split.images[:1], split.labels[:1]) if first_only else (split.images, split.labels)
        return model.collect(_outputs, inputs, *conditions, static=static, out_of=len(split))

    def _validation(self, stage: Stage, weights: Weights, step: int, steps: int) -> dict[str, float]:
        outputs = self._validate(stage, weights)
        means = {name: float(values.mean()) for name, values in outputs.items()}
        shown = (
            f"{name.replace('top1', 'top-1')} {x:.1%}" if name.endswith("top1") else f"{name} {x:.3g}"
            for name, x in means.items()
            if name != "loss"
        )
        progress.say(f"{stage.name}: step {step:,} of {steps:,}, validation {', '.join(shown)}")
        return means

    def _save(self, stage: Stage, weights: Weights, stepper: Stepper, step: int, *, finished: bool) -> None:
        trained, optimizer = stepper.weights(), {} if finished else dict(zip(_MOMENTS, stepper.moments(), strict=True))
        # The loss is measured before the update, so it can be finite when the weights no longer are.
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((trained, optimizer))):
            raise self._diverged(stage, step)
        checkpoint.save(self.checkpoints / stage.name, checkpoint.Checkpoint(step, weights | trained, optimizer))

    def _diverged(self, stage: Stage, step: int) -> JaxwirError:
        last = checkpoint.latest_step(self.checkpoints / stage.name)
        kept = f"the checkpoint at step {last:,} is kept" if last else "nothing of this stage was saved"
        return JaxwirError(
            f"the loss or the weights became NaN or infinite by step {step:,} of stage {stage.name}; {kept}. "
            f"Try a lower stages.{stage.name}.learning_rate in a new workdir"
        )
