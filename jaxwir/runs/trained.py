"""A trained run, opened from its folder: what the runs of all systems share."""

import abc
import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxwir import config
from jaxwir.data import arrays, sources
from jaxwir.data.arrays import Pictures
from jaxwir.data.dataset import Dataset, Split
from jaxwir.errors import JaxwirError, suggest
from jaxwir.evaluation.halves import Halves, Sends, identify
from jaxwir.evaluation.inference import Frozen
from jaxwir.report import results
from jaxwir.runs import checkpoint, migrations, train
from jaxwir.runs.assembler import Assembler
from jaxwir.runs.workdir import Workdir
from jaxwir.runtime import devices, hosts, pure
from jaxwir.training.optimizers import Recipe

Data = str | os.PathLike[str] | Mapping[str, Any]


class Prediction(NamedTuple):
    """For each image: the likeliest class, and every class's probability in the order of `Run.classes`."""

    labels: list[str]
    probabilities: np.ndarray


def bind(folder: Workdir, settings: config.Settings, data: Dataset) -> None:
    """Make a locked workdir that of these settings and this data, which every process must have."""

    def record() -> None:
        folder.require_compatible(settings)
        folder.require_same_data(data.fingerprint, data.title)
        folder.record(settings, data)

    hosts.lead(record)
    if hosts.agree(data.fingerprint) != data.fingerprint:
        raise JaxwirError(f"data.source ({data.title}) holds other images here than on the first host")
    folder.describe(data)


def trainer(assembly: Assembler, blueprint: pure.Blueprint, data: Dataset, folder: Workdir) -> train.Trainer:
    seed, every_s = assembly.settings.seed, assembly.settings.checkpoint_every_s
    return train.Trainer(blueprint, data, assembly.augment(), seed, folder.checkpoints, folder.events, every_s)


def has_finished(folder: Workdir, stage: str, recipe: Recipe, recorded_in: Workdir | None = None) -> bool:
    step = checkpoint.latest_step(folder.checkpoints / stage)
    return step is not None and step == recipe.steps((recorded_in or folder).read()["data"]["images"]["train"])


class Run(abc.ABC):
    """The weights, config and results of one workdir. Get one from `jaxwir.run` or `jaxwir.open_run`."""

    Assembly: ClassVar[type[Assembler]]
    Row: ClassVar[Any]
    calls: ClassVar[Any]  # lists the `inference.Call`s of an assembly's sweep

    def __init__(
        self, path: str | os.PathLike[str], dataset: Dataset | None = None, precision: str | None = None
    ) -> None:
        self._folder, self._dataset = Workdir(path), dataset
        manifest = self._folder.read()
        self.path: Path = self._folder.path
        self.config: config.Settings = manifest["config"]
        if precision is not None:
            self.config = config.check(self.config | {"precision": precision})
        self.classes: list[str] = manifest["data"]["classes"]
        devices.start()
        self._assembly: Any = self.Assembly(self.config, len(self.classes))
        self._settings = self._assembly.settings
        self._stages = self._assembly.stages()
        if not has_finished(self._folder, self._stages[-1].name, self._stages[-1].recipe):
            raise JaxwirError(f"{self.path} has not finished training; run its training command again to resume")

    def __fspath__(self) -> str:
        """Whatever takes a run's workdir takes the run too."""
        return str(self.path)

    @abc.abstractmethod
    def is_swept(self) -> bool:
        """Whether `results.csv` already has all of the sweep that the config asks for."""

    @abc.abstractmethod
    def sweep(self) -> list:
        """Measure the accuracy over the link's SNRs or gains."""

    @abc.abstractmethod
    def predict(self, pictures: Pictures) -> Any:
        """Send each picture once through the whole system."""

    @property
    def results(self) -> list:
        """Every row of `results.csv`."""
        return results.read(self._folder.results, self.Row) if self._folder.results.exists() else []

    def report(self) -> Path:
        """Write the figures and `report.html` from the results, and return the page's path."""
        from jaxwir.runs import page  # slow to import, and a server never needs it

        hosts.lead(lambda: str(page.write_report([self.path])))
        return self._folder.report

    def weights(self, stage: str | None = None) -> dict[str, np.ndarray]:
        """Every array by name, as it stood at the end of a stage. The default is the last stage."""
        return self._migrated(self._saved(stage))

    def _saved(self, stage: str | None = None) -> checkpoint.Checkpoint:
        names = [stage.name for stage in self._stages]
        saved = checkpoint.load(self._folder.checkpoints / (stage or names[-1]))
        if saved is None:
            raise JaxwirError(f"{self.path} has no weights of a stage {stage!r}; {suggest(str(stage), names)}")
        return saved._replace(optimizer={})

    def _migrated(self, saved: checkpoint.Checkpoint) -> dict[str, np.ndarray]:
        return jax.device_get(migrations.checkpoint(saved, self._outline[0], self._stages[-1]).weights)

    @functools.cached_property
    def _outline(self) -> tuple[pure.Blueprint, pure.Weights]:
        return pure.outline(self._assembly.builder())

    @functools.cached_property
    def _last(self) -> checkpoint.Checkpoint:
        return self._saved()

    def _frozen(self, weights: Mapping[str, np.ndarray]) -> Frozen:
        blueprint, shapes = self._outline
        for name in sorted(shapes.keys() | weights.keys()):
            if name not in shapes or name not in weights or shapes[name].shape != weights[name].shape:
                raise JaxwirError(f"the weight {name} of {self.path} does not fit the model; has a plug-in changed?")
        return train.frozen(blueprint, weights)

    @functools.cached_property
    def _model(self) -> Frozen:
        return self._frozen(self._migrated(self._last))

    def halves(self) -> Halves:
        """The model as it is indexed with, served and exported."""
        raise JaxwirError(f"{self.path} is a {self._settings.system} run; only e2e and mec runs can be deployed")

    @functools.cached_property
    def _identity(self) -> str:
        """Of the weights as they are stored, so that no migration parts a run from its indexes and bundles."""
        return identify(self._settings.data.image_size, self._last.weights)

    def _halves(self, sends: Sends, width: int) -> Halves:
        return Halves(self._model, self._identity, sends, self._settings.data.image_size, width, self.classes)

    def _data(self, data: Data | None) -> Dataset:
        if data is not None or self._dataset is None:
            source = os.fspath(data) if isinstance(data, os.PathLike) else data
            dataset = sources.load(**vars(self._settings.data) | ({} if source is None else {"source": source}))
            self._folder.require_same_data(dataset.fingerprint, dataset.title)
            self._dataset = dataset
        return self._dataset

    def examples(self, split: str, data: Data | None = None) -> Split:
        """The run's own test or validation images. `data` says where they are now."""
        if split not in ("test", "validation"):
            raise JaxwirError(f"split must be test or validation, not {split!r}")
        return getattr(self._data(data), split)

    def _sweep_options(self, **given: Any) -> Any:
        """The config's `sweep` section, with the arguments that were given in its place."""
        changes = {f"sweep.{name}": value for name, value in given.items() if value is not None}
        return config.typed(config.check(config.override(self.config, changes))).sweep

    def _save(self, measure: Callable[[], Mapping[Path, list]], kinds: Mapping[Path, Any]) -> Mapping[Path, list]:
        """Add what `measure` gives to these files of rows, and report. A file that cannot take it fails first."""
        with hosts.led(self._folder.locked()):
            earlier = {path: results.read(path, kind, to_rewrite=True) for path, kind in kinds.items() if path.exists()}
            found = measure()
            for path, rows in found.items():
                hosts.lead(functools.partial(results.write, path, results.merge(earlier.get(path, []), rows)))
        self.report()
        return found

    def _pixels(self, pictures: Pictures) -> np.ndarray:
        return arrays.pixels_of(pictures, self._settings.data.image_size)

    def _labels(self, probabilities: np.ndarray) -> list[str]:
        return [self.classes[index] for index in probabilities.argmax(1)]

    def _prediction(self, probabilities: np.ndarray) -> Prediction:
        return Prediction(self._labels(probabilities), probabilities)
