"""A trained e2e run: sweeps over SNR, and its two halves."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, PyTree

from jaxwir import config
from jaxwir.channels import Link
from jaxwir.config import snr
from jaxwir.data.arrays import Pictures
from jaxwir.evaluation import sweep
from jaxwir.evaluation.halves import Halves
from jaxwir.evaluation.inference import Frozen
from jaxwir.io import progress
from jaxwir.report.results import SplitName
from jaxwir.runs import trained
from jaxwir.runs.trained import Data, Prediction
from jaxwir.systems.e2e import assembly, evaluation
from jaxwir.systems.e2e.model import SplitClassifier
from jaxwir.systems.e2e.report import rows as e2e_rows
from jaxwir.systems.e2e.settings import E2eSettings


def _send(model: SplitClassifier, link: Link, rows: Array, pixels: Array, snr_db: Array, seed: Array) -> PyTree:
    received = link(sweep.noise_keys(seed, rows, 0), model.transmit(pixels), snr_db.repeat(len(rows)))
    return jax.nn.softmax(model.receive(received))


class Run(trained.Run):
    _settings: E2eSettings
    Assembly = assembly.Assembly
    Row = e2e_rows.Row
    calls = staticmethod(evaluation.calls)

    @functools.cached_property
    def _unsplit(self) -> Frozen | None:
        return self._frozen(self.weights("backbone")) if self._stages[0].name == "backbone" else None

    def _channel(self, changes: str | Mapping[str, Any] | None) -> config.Settings:
        changes = {"name": changes} if isinstance(changes, str) else changes or {}
        changed = config.override(self.config, {f"channel.{option}": value for option, value in changes.items()})
        return config.with_defaults(config.check(changed))["channel"]

    def is_swept(self) -> bool:
        channel, options = self._channel(None), self._settings.sweep
        estimator = evaluation.estimator_title(assembly.link(channel), options.estimator)
        wanted = "e2e", evaluation.channel_title(channel), "test", options.draws, estimator
        done = {r.snr_db for r in self.results if (r.scheme, r.channel, r.split, r.draws, r.estimator) == wanted}
        return done.issuperset(snr.points(options.snr_db))

    def sweep(
        self,
        snr_db: snr.Snrs | None = None,
        *,
        draws: int | None = None,
        estimator: str | None = None,
        channel: str | Mapping[str, Any] | None = None,
        split: SplitName = "test",
        data: Data | None = None,
        baselines: bool = True,
        save: bool = True,
    ) -> list[e2e_rows.Row]:
        """Accuracy at each SNR. With `save`, the rows join `results.csv` and the report is written again.

        `channel` changes the channel: a name, or a dictionary of a name and options. `data` says where
        the run's own data is now. Arguments left out come from the config.
        """
        options = self._sweep_options(draws=draws, estimator=estimator)
        points = snr.points(options.snr_db if snr_db is None else snr_db)
        job = evaluation.Evaluation(self._assembly, self._channel(channel), points, options.draws, options.estimator)
        path = self._folder.results

        def measure() -> dict[Path, list[e2e_rows.Row]]:
            examples = self.examples(split, data)
            work = f"{len(points):,} SNRs over {len(examples):,} {split} images, in {job.plan.passes:,} passes"
            progress.say(f"sweep: {work}; compiling")
            rows = job.system(self._model, examples, split)
            return {path: rows + job.baselines(self._unsplit, examples, split) if baselines and self._unsplit else rows}

        return (self._save(measure, {path: self.Row}) if save else measure())[path]

    def halves(self) -> Halves:
        return self._halves("symbols", 2 * self._assembly.data_symbols)

    def predict(
        self, pictures: Pictures, snr_db: float = 20.0, *, channel: str | Mapping[str, Any] | None = None, seed: int = 0
    ) -> Prediction:
        """Send each picture once through the whole system. Pictures are image files, or an array of images."""
        config.check(self.config | {"seed": seed})
        link, pixels = assembly.link(self._channel(channel)), self._pixels(pictures)
        shared = np.float32(snr.single(snr_db)), np.uint32(seed)
        return self._prediction(self._model.collect(_send, (pixels,), *shared, static=(link,), title="predict"))

    def transmit(self, pictures: Pictures) -> np.ndarray:
        """The device half: complex symbols of mean power 1, one row for each picture."""
        real, imaginary = np.split(self.halves().embed(self._pixels(pictures), title="transmit"), 2, axis=1)
        return real + 1j * imaginary

    def receive(self, symbols: np.ndarray) -> Prediction:
        """The server half, on equalised symbols."""
        halves = self.halves()
        return self._prediction(halves.classify(halves.checked(np.asarray(symbols, np.complex64)), title="receive"))
