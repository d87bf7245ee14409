"""Doing a study's tasks. A cell that fails is noted, and the rest go on."""

import functools
import os
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxwir import config
from jaxwir.data.dataset import Dataset, digest
from jaxwir.errors import JaxwirError, reason
from jaxwir.evaluation import sweep
from jaxwir.evaluation.inference import Frozen
from jaxwir.io import progress
from jaxwir.io.files import remove_tree
from jaxwir.nn.layers import Standardise
from jaxwir.runs import checkpoint, train, trained
from jaxwir.runs.workdir import FREE, Workdir
from jaxwir.runtime import hosts, pure
from jaxwir.study.grid import Cell, Grid
from jaxwir.study.shapes import Shapes
from jaxwir.study.store import Measured, Store
from jaxwir.study.tasks import Task
from jaxwir.systems.e2e.digital import Jpeg
from jaxwir.systems.e2e.evaluation import Evaluation, classify
from jaxwir.systems.e2e.model import Unsplit
from jaxwir.systems.e2e.together import Group

# JAX keeps every program that it has compiled. On a CPU a cell's take a thousand memory maps, of Linux's 65,530.
_TASKS_IN_MEMORY = 20


def attempt(action: Callable[[], object]) -> str:
    """Why the action failed, or nothing. A lost disk or host would fail every other cell too, so that is raised."""
    try:
        action()
    except Exception as error:
        is_shared = isinstance(error, OSError) or (hosts.several() and not isinstance(error, JaxwirError))
        if is_shared or os.environ.get("JAXWIR_TRACEBACK"):
            raise
        return reason(error)
    return ""


class _Backbone:
    """One backbone and seed, and what its cells share of it."""

    def __init__(self, cell: Cell, shapes: Shapes, folder: Workdir, data: Dataset) -> None:
        self.name, self._assembly, self._data = cell.backbone_name, shapes.assembly(cell), data
        self._stage = self._assembly.stages()[0]
        self._trainer = trained.trainer(self._assembly, pure.outline(self._build)[0], data, folder)

    def _build(self) -> Unsplit:
        return Unsplit(
            Standardise(*self._data.pixel_statistics()), self._assembly.backbone(self._assembly.streams()[0])
        )

    def train(self) -> None:
        self._trainer.finish(self._stage, 0, lambda: pure.initialise(self._build))

    @functools.cached_property
    def weights(self) -> pure.Weights:
        return self._trainer.weights(self._stage)

    @functools.cached_property
    def network(self) -> Frozen:
        return train.frozen(self._trainer.blueprint, self.weights)

    @functools.cached_property
    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        return self.network.collect(classify, (self._data.test.images, self._data.test.labels), title="baselines")

    @functools.cached_property
    def jpeg(self) -> Jpeg:
        return Jpeg(self.network, self._data.validation, self._data.test)


class Worker:
    def __init__(self, grid: Grid, store: Store, shapes: Shapes, data: Dataset) -> None:
        self._grid, self._store, self._shapes, self._data = grid, store, shapes, data
        self._latest: _Backbone | None = None
        self.failures: dict[Cell, str] = {}

    def _fail(self, cells: Sequence[Cell], why: str) -> None:
        if why:
            self.failures.update(dict.fromkeys(cells, why))
            progress.say(f"study: {cells[0].name}{f' and {len(cells) - 1} more' * (len(cells) > 1)} failed: {why}")

    def work_through(self, tasks: Sequence[Task]) -> None:
        for cell in dict.fromkeys(cell for task in tasks for cell in task.cells):
            self._fail([cell], attempt(functools.partial(self._shapes.check, cell)))
        for number, task in enumerate(tasks, 1):
            if cells := [cell for cell in task.cells if cell not in self.failures]:
                progress.say(f"study: {number} of {len(tasks)}: {Task(task.kind, cells)}")
                self._do(Task(task.kind, cells))
            if number % _TASKS_IN_MEMORY == 0:
                jax.clear_caches()

    def _do(self, task: Task) -> None:
        why, half = attempt(lambda: getattr(self, f"_{task.kind}")(task.cells)), len(task.cells) // 2
        if why and task.kind == "codecs" and half:
            progress.say(f"study: {why}; training these codecs in two halves, to find the one that fails")
            self._do(Task(task.kind, task.cells[:half]))
            self._do(Task(task.kind, task.cells[half:]))
        else:
            self._fail(task.cells, why)

    def _shared(self, cell: Cell) -> _Backbone:
        if self._latest is None or self._latest.name != cell.backbone_name:
            self._latest = _Backbone(cell, self._shapes, self._store.backbone(cell), self._data)
        return self._latest

    def _backbone(self, cells: Sequence[Cell]) -> None:
        hosts.lead(lambda: self._store.bind_backbone(cells[0]))
        self._shared(cells[0]).train()

    def _codecs(self, cells: Sequence[Cell]) -> None:
        group = Group([self._shapes.assembly(cell) for cell in cells], self._shapes.features(cells[0]))
        # Named by all that its weights depend on, so that only the same group resumes from them.
        configs = [
            sorted((config.flatten(self._grid.config(cell)) | self._store.recorded(cell)).items()) for cell in cells
        ]
        configs = [[item for item in fields if not item[0].startswith(FREE)] for fields in configs]
        folder = Workdir(self._store.backbone(cells[0]).path / f"codecs-{digest(repr(configs).encode()):016x}")
        trainer, stage = trained.trainer(group.members[0], group.blueprint(), self._data, folder), group.stage()
        first_weights = functools.cache(lambda: group.first_weights(self._shared(cells[0]).weights))
        trainer.finish(stage, 1, first_weights)

        ends = first_weights(), trainer.weights(stage)
        for index, (cell, member) in enumerate(zip(cells, group.members, strict=True)):
            run = self._store.run(cell)
            hosts.lead(functools.partial(run.record, member.config, self._data))
            for done, weights in zip(member.stages(), ends, strict=False):
                steps = done.steps(len(self._data.train))
                if checkpoint.latest_step(run.checkpoints / done.name) != steps:
                    own = checkpoint.Checkpoint(steps, group.own_weights(weights, index), {})
                    checkpoint.save(run.checkpoints / done.name, own)
        hosts.lead(lambda: remove_tree(folder.checkpoints))

    def _joint(self, cells: Sequence[Cell]) -> None:
        assembly, run = self._shapes.assembly(cells[0]), self._store.run(cells[0])
        trainer, (_, codec, joint) = (
            trained.trainer(assembly, self._blueprint(cells[0]), self._data, run),
            assembly.stages(),
        )
        with hosts.led(run.locked()):
            trainer.finish(joint, 2, lambda: trainer.weights(codec))

    def _blueprint(self, cell: Cell) -> pure.Blueprint:
        return pure.outline(self._shapes.assembly(cell).builder(shape=self._shapes.features(cell)))[0]

    def _sweep(self, cells: Sequence[Cell]) -> None:
        (cell,), test = cells, self._data.test
        assembly, snr_db = self._shapes.assembly(cell), sorted(self._grid.snr_db[cell])
        job = Evaluation(assembly, assembly.settings.channel, snr_db, **vars(self._grid.settings.sweep))
        notes: Sequence[object] = [""] * len(snr_db)
        if cell.codec == "unsplit":
            scores = np.array([[self._shared(cell).answers[1] < k] * len(snr_db) for k in (1, sweep.TOP)])
        elif cell.codec == "label":
            scores = job.label_scores(self._shared(cell).answers[0], test)
        elif cell.codec == "jpeg":
            scores, notes = self._shared(cell).jpeg.scores(job.link, job.plan, assembly.data_symbols, cell.seed)
        else:
            trainer = trained.trainer(assembly, self._blueprint(cell), self._data, self._store.run(cell))
            model = train.frozen(trainer.blueprint, trainer.weights(assembly.stages()[-1]))
            scores = job.scores(model, test.images, test.labels)
        texts = np.array([str(note) for note in notes])
        measured = Measured(np.array(snr_db), scores, texts, self._shapes.device_cost(cell).macs)
        hosts.lead(lambda: self._store.write(cell, measured))
