"""A trained uav run: sweeps over gains and policies, and its two halves."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxwir.config import snr
from jaxwir.data.arrays import Pictures
from jaxwir.errors import JaxwirError
from jaxwir.io import progress
from jaxwir.nn.sensing import Code
from jaxwir.report.results import SplitName
from jaxwir.runs import trained
from jaxwir.runs.trained import Data
from jaxwir.runtime import hosts
from jaxwir.systems.uav import assembly, evaluation, messages
from jaxwir.systems.uav.evaluation import Evaluation
from jaxwir.systems.uav.model import Drone, to_pixels
from jaxwir.systems.uav.report import rows as uav_rows
from jaxwir.systems.uav.settings import UavSettings


class Answer(NamedTuple):
    """For each message: the likeliest class, every class's probability, and the picture that the server rebuilt."""

    labels: list[str]
    probabilities: np.ndarray
    pictures: np.ndarray


class Prediction(NamedTuple):
    """For each image: the server's answer, and what was sent. `mask` is a grid of the chosen blocks."""

    labels: list[str]
    probabilities: np.ndarray
    blocks: np.ndarray
    mask: np.ndarray
    bits: np.ndarray
    latency_s: np.ndarray


def _transmit(model: Drone, rows: Array, pixels: Array, gain_db: Array) -> tuple[Array, Code]:
    masks = model.select(pixels, gain_db.repeat(len(rows)))
    return masks, model.transmit(pixels, masks)


def _send(model: Drone, rows: Array, pixels: Array, gain_db: Array) -> tuple[Array, Array]:
    masks, code = _transmit(model, rows, pixels, gain_db)
    return masks, jax.nn.softmax(model.receive(code))


def _receive(model: Drone, _rows: Array, *fields: Array) -> tuple[Array, Array]:
    seen = model.rebuild(Code(*fields))
    return jax.nn.softmax(model.classifier(seen)), to_pixels(seen)


class Run(trained.Run):
    _settings: UavSettings
    Assembly = assembly.Assembly
    Row = uav_rows.Row
    calls = staticmethod(evaluation.calls)

    def is_swept(self) -> bool:
        rivals = (row for row in self.results if (row.policy, row.split, row.gains) == ("random", "test", "fixed"))
        budgets = {row.blocks for row in uav_rows.read(self._folder, uav_rows.BudgetRow) if row.split == "test"}
        options = self._settings.sweep
        has_gains = {row.gain_db for row in rivals}.issuperset(snr.gains(options.gain_db))
        return has_gains and budgets.issuperset(self._budgets(options.budgets))

    def _budgets(self, budgets: Sequence[int]) -> list[int]:
        return sorted({min(budget, self._settings.grid**2) for budget in budgets})

    def sweep(
        self,
        gain_db: snr.Snrs | None = None,
        *,
        budgets: str | Sequence[int] | None = None,
        split: SplitName = "test",
        data: Data | None = None,
        baselines: bool = True,
        save: bool = True,
    ) -> list[uav_rows.Row]:
        """Every policy at each gain, and under fading. With `save`, the rows join `results.csv` and the report.

        `budgets` are fixed block counts, whose rows are only saved. `data` says where the run's own data
        is now. Arguments left out come from the config.
        """
        options = self._sweep_options(budgets=budgets)
        gains_db = snr.gains(options.gain_db if gain_db is None else gain_db)
        kinds = uav_rows.RateRow, uav_rows.BudgetRow, uav_rows.CountRow, uav_rows.Row  # the last marks the sweep done
        paths = {uav_rows.path(self._folder, kind): kind for kind in kinds}

        def evaluate(budgets: Sequence[int]) -> Evaluation:
            examples = self.examples(split, data)
            progress.say(f"sweep: {len(gains_db):,} gains over {len(examples):,} {split} images; compiling")
            return Evaluation(self._assembly, self._model, examples, split, gains_db, budgets, baselines)

        def measure() -> dict[Path, list]:
            job = evaluate(self._budgets(options.budgets))
            rates, examples = job.reconstructions()
            hosts.lead(lambda: examples.write(self._folder))
            return dict(zip(paths, map(list, (rates, job.budget_rows(), job.count_rows(), job.rows())), strict=True))

        if budgets is not None and not save:
            raise JaxwirError("the rows of budgets go into the run's own files, so they need a sweep that is saved")
        return self._save(measure, paths)[self._folder.results] if save else list(evaluate([]).rows())

    def predict(self, pictures: Pictures, gain_db: float = 0.0) -> Prediction:
        """Send each picture once through the whole system. Pictures are image files, or an array of images."""
        gain, grid = np.float32(snr.single(gain_db, "gain")), self._settings.grid
        masks, chances = self._model.collect(_send, (self._pixels(pictures),), gain, title="predict")
        bits = self._assembly.layout.bits(masks)
        latency_s = bits / float(self._assembly.link.rate_bps(gain))
        return Prediction(self._labels(chances), chances, masks.sum(1), masks.reshape(-1, grid, grid), bits, latency_s)

    def transmit(self, pictures: Pictures, gain_db: float = 0.0) -> list[bytes]:
        """The drone's half: one message for each picture."""
        masks, code = self._model.collect(
            _transmit, (self._pixels(pictures),), np.float32(snr.single(gain_db, "gain")), title="transmit"
        )
        bits = self._settings.sensing.bits
        return [messages.pack(mask, Code(*fields), bits) for mask, *fields in zip(masks, *code, strict=True)]

    def receive(self, sent: bytes | Sequence[bytes]) -> Answer:
        """The server's half, on messages from `transmit`."""
        sent = [sent] if isinstance(sent, bytes | bytearray) else list(sent)
        if not sent or not all(isinstance(message, bytes | bytearray) for message in sent):
            raise JaxwirError("receive takes the bytes of one message, or a list of them")
        form = self._assembly.layout, self._assembly.measurements, self._settings.sensing.bits
        fields = tuple(map(np.array, zip(*(messages.unpack(message, *form) for message in sent), strict=True)))
        chances, pictures = self._model.collect(_receive, fields, title="receive")
        return Answer(self._labels(chances), chances, pictures)
