"""A trained run, opened from its folder."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxwir import assembly, checkpoint, config, devices, evaluation, progress, pure, snr, sweep, train
from jaxwir.channels import Link
from jaxwir.data import arrays, images, sources
from jaxwir.data.dataset import Dataset
from jaxwir.errors import JaxwirError, suggest
from jaxwir.inference import Frozen
from jaxwir.report import page, results
from jaxwir.report.results import Row
from jaxwir.systems.e2e import SplitClassifier
from jaxwir.workdir import Workdir

Data = str | os.PathLike[str] | Mapping[str, Any]
Pictures = np.ndarray | str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


class Prediction(NamedTuple):
    """For each image: the likeliest class, and every class's probability in the order of `Run.classes`."""

    labels: list[str]
    probabilities: np.ndarray


def _transmit(model: SplitClassifier, _rows: Array, pixels: Array) -> Array:
    return model.transmit(pixels)


def _receive(model: SplitClassifier, _rows: Array, symbols: Array) -> Array:
    return jax.nn.softmax(model.receive(symbols))


def _send(model: SplitClassifier, link: Link, rows: Array, pixels: Array, snr_db: Array, seed: Array) -> PyTree:
    received = link(sweep.noise_keys(seed, rows, 0), model.transmit(pixels), snr_db.repeat(len(rows)))
    return _receive(model, rows, received)


class Run:
    """The weights, config and results of one workdir. Get one from `jaxwir.run` or `jaxwir.open_run`."""

    def __init__(self, path: str | os.PathLike[str], dataset: Dataset | None = None) -> None:
        self._folder, self._dataset = Workdir(path), dataset
        manifest = self._folder.read()
        self.path: Path = self._folder.path
        self.config: config.Settings = manifest["config"]
        self.classes: list[str] = manifest["data"]["classes"]
        devices.prepare()
        self._stages = assembly.stages(self.config)
        last, train_images = self._stages[-1], manifest["data"]["images"]["train"]
        if checkpoint.latest_step(self._folder.checkpoints / last.name) != last.steps(train_images):
            raise JaxwirError(f"{self.path} has not finished training; run its training command again to resume")
        self._assembly = assembly.Assembly(self.config, len(self.classes))

    def weights(self, stage: str | None = None) -> dict[str, np.ndarray]:
        """Every array by name, as it stood at the end of a stage. The default is the last stage."""
        names = [stage.name for stage in self._stages]
        saved = checkpoint.load(self._folder.checkpoints / (stage or names[-1]))
        if saved is None:
            raise JaxwirError(f"{self.path} has no weights of a stage {stage!r}; {suggest(str(stage), names)}")
        return jax.device_get(saved.weights)

    @functools.cached_property
    def _outline(self) -> tuple[pure.Blueprint, pure.Weights]:
        return pure.outline(self._assembly.builder())

    def _frozen(self, stage: str | None) -> Frozen:
        (blueprint, shapes), weights = self._outline, self.weights(stage)
        for name in sorted(shapes.keys() | weights.keys()):
            if name not in shapes or name not in weights or shapes[name].shape != weights[name].shape:
                raise JaxwirError(f"the weight {name} of {self.path} does not fit the model; has a plug-in changed?")
        return train.frozen(blueprint, weights)

    @functools.cached_property
    def _model(self) -> Frozen:
        return self._frozen(None)

    @functools.cached_property
    def _unsplit(self) -> Frozen | None:
        return self._frozen("backbone") if self._stages[0].name == "backbone" else None

    def _data(self, data: Data | None) -> Dataset:
        if data is not None or self._dataset is None:
            source = os.fspath(data) if isinstance(data, os.PathLike) else data
            dataset = sources.load(**self.config["data"] | ({} if source is None else {"source": source}))
            self._folder.require_same_data(dataset.fingerprint, dataset.title)
            self._dataset = dataset
        return self._dataset

    def _channel(self, changes: str | Mapping[str, Any] | None) -> config.Settings:
        changes = {"name": changes} if isinstance(changes, str) else changes or {}
        changed = config.override(self.config, {f"channel.{option}": value for option, value in changes.items()})
        return config.with_defaults(config.check(changed))["channel"]

    @property
    def results(self) -> list[Row]:
        """Every row of `results.csv`."""
        return results.read(self._folder.results) if self._folder.results.exists() else []

    def is_swept(self) -> bool:
        """Whether `results.csv` already has all of the sweep that the config asks for."""
        channel, options = self._channel(None), self.config["sweep"]
        estimator = evaluation.estimator_title(assembly.link(channel), options["estimator"])
        wanted = "e2e", evaluation.channel_title(channel), "test", options["draws"], estimator
        done = {r.snr_db for r in self.results if (r.scheme, r.channel, r.split, r.draws, r.estimator) == wanted}
        return done.issuperset(snr.points(options["snr_db"]))

    def sweep(
        self,
        snr_db: snr.Snrs | None = None,
        *,
        draws: int | None = None,
        estimator: str | None = None,
        channel: str | Mapping[str, Any] | None = None,
        split: str = "test",
        data: Data | None = None,
        baselines: bool = True,
        save: bool = True,
    ) -> list[Row]:
        """Accuracy at each SNR. With `save`, the rows join `results.csv` and the report is written again.

        `channel` changes the channel: a name, or a dictionary of a name and options. `data` says where
        the run's own data is now. Arguments left out come from the config.
        """
        given = {"snr_db": snr_db, "draws": draws, "estimator": estimator}
        options = self.config["sweep"] | {name: value for name, value in given.items() if value is not None}
        points = snr.points(options.pop("snr_db"))
        for name, value in options.items():
            config.check_field(f"sweep.{name}", value)
        if split not in ("test", "validation"):
            raise JaxwirError(f"split must be test or validation, not {split!r}")
        job = evaluation.Evaluation(self._assembly, self._channel(channel), points, **options)

        def measure() -> list[Row]:
            examples = getattr(self._data(data), split)
            work = f"{len(points):,} SNRs over {len(examples):,} {split} images, in {job.passes:,} passes"
            progress.say(f"sweep: {work}; compiling")
            rows = job.system(self._model, examples, split)
            return rows + job.baselines(self._unsplit, examples, split) if baselines and self._unsplit else rows

        if not save:
            return measure()
        with self._folder.locked():
            earlier = results.read(self._folder.results, to_rewrite=True) if self._folder.results.exists() else []
            rows = measure()
            results.write(self._folder.results, results.merge(earlier, rows))
        self.report()
        return rows

    def report(self) -> Path:
        """Write the figures and `report.html` from `results.csv`, and return the page's path."""
        return page.write_report([self.path])

    def _pixels(self, pictures: Pictures) -> np.ndarray:
        size = self.config["data"]["image_size"]
        files = [pictures] if isinstance(pictures, str | os.PathLike) else pictures
        if not (isinstance(files, Sequence) and files and isinstance(files[0], str | os.PathLike)):
            batch = np.asarray(pictures)
            is_one = batch.ndim == 2 or (batch.ndim == 3 and batch.shape[-1] in (1, 3, 4))
            return arrays.to_pixels(arrays.channels_last(batch[None] if is_one else batch), size)
        pixels, faults = images.load_all(files, size)
        if faults:
            raise JaxwirError(f"cannot read {'; '.join(faults)}")
        return np.stack(list(pixels.values()))

    def _prediction(self, probabilities: np.ndarray) -> Prediction:
        return Prediction([self.classes[index] for index in probabilities.argmax(1)], probabilities)

    def predict(
        self, pictures: Pictures, snr_db: float = 20.0, *, channel: str | Mapping[str, Any] | None = None, seed: int = 0
    ) -> Prediction:
        """Send each picture once through the whole system. Pictures are image files, or an array of images."""
        config.check_field("seed", seed)
        level, *more = snr.points(snr_db)
        if more:
            raise JaxwirError("predict takes one SNR; sweep takes a list")
        link, pixels = assembly.link(self._channel(channel)), self._pixels(pictures)
        shared = np.float32(level), np.uint32(seed)
        return self._prediction(self._model.collect(_send, (pixels,), *shared, static=(link,), title="predict"))

    def transmit(self, pictures: Pictures) -> np.ndarray:
        """The device half: complex symbols of mean power 1, one row for each picture."""
        return self._model.collect(_transmit, (self._pixels(pictures),), title="transmit")

    def receive(self, symbols: np.ndarray) -> Prediction:
        """The server half, on equalised symbols."""
        symbols, count = np.atleast_2d(np.asarray(symbols, np.complex64)), self._assembly.data_symbols
        if symbols.shape[1:] != (count,) or not symbols.size or not np.isfinite(symbols).all():
            raise JaxwirError(f"receive takes {count} finite symbols for each image, but got shape {symbols.shape}")
        return self._prediction(self._model.collect(_receive, (symbols,), title="receive"))


def open_run(path: str | os.PathLike[str]) -> Run:
    """Open a finished run, wherever its folder now is and whatever devices trained it."""
    return Run(path)
