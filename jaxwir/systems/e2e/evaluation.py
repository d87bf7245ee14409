"""The rows of an e2e sweep: the system, and the two baselines that it must be read against."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Array

from jaxwir.channels import Link
from jaxwir.config import plugins, snr
from jaxwir.data.dataset import Split
from jaxwir.errors import JaxwirError
from jaxwir.evaluation import estimators, sweep
from jaxwir.evaluation.inference import Call, Frozen
from jaxwir.report.results import SplitName
from jaxwir.systems.e2e.assembly import Assembly, link, pilots
from jaxwir.systems.e2e.model import LabelSender, Unsplit
from jaxwir.systems.e2e.report.rows import Estimator, Row, Scheme, Training

MOST_DRAWS = 100_000
_OFF_IF_ZERO = ("pilots", "per_symbol")


def channel_title(section: Mapping[str, Any]) -> str:
    return plugins.title("channel", {k: value for k, value in section.items() if value or k not in _OFF_IF_ZERO})


def estimator_title(link: Link, estimator: str) -> Estimator:
    return "weighted" if estimator == "auto" and link.as_faded_awgn() else "drawn"


def classify(model: Unsplit, _rows: Array, images: Array, labels: Array) -> tuple[Array, Array]:
    logits = model.classify(images)
    return logits.argmax(1), sweep.rank(logits, labels)


def calls(assembly: Assembly) -> list[Call]:
    """The system's sweep, as the config asks for it."""
    options, side = assembly.settings.sweep, assembly.settings.data.image_size
    job = Evaluation(assembly, assembly.settings.channel, snr.points(options.snr_db), options.draws, options.estimator)
    return [sweep.call(job.link, job.plan, np.zeros((side, side, 3), np.uint8))]


class Evaluation:
    """One channel and one list of SNRs. Every scheme meets the same images and the same noise."""

    def __init__(
        self, assembly: Assembly, channel: Mapping[str, Any], snr_db: Sequence[float], draws: int, estimator: str
    ) -> None:
        if len(snr_db) * draws > MOST_DRAWS:
            raise JaxwirError(f"{len(snr_db):,} SNRs times {draws:,} draws is over {MOST_DRAWS:,}; lower one of them")
        own = link(channel)
        self._assembly, self._channel, self._snr_db, self._draws = assembly, channel, snr_db, draws
        self._estimator = estimator_title(own, estimator)
        self.link, self.plan = sweep.plan(own, np.array(snr_db), draws, weighted=estimator == "auto")

    def _rows(self, scheme: Scheme, curve: sweep.Curve, images: int, split: SplitName) -> list[Row]:
        low, high = snr.interval(self._assembly.settings.train_snr_db)
        trained_at = f"{low:g}" if low == high else f"{low:g} to {high:g}"
        rows, table = [], np.array(curve)
        for index, snr_db in enumerate(self._snr_db):
            training: Training = "mixed" if low < high else "matched" if snr_db == low else "fixed"
            (top1, top1_low, top1_high), (top5, top5_low, top5_high) = np.round(table[..., index], 6).tolist()
            rows.append(
                Row(
                    scheme,
                    snr_db,
                    top1,
                    top5,
                    top1_low,
                    top1_high,
                    top5_low,
                    top5_high,
                    images=images,
                    split=split,
                    channel=channel_title(self._channel),
                    symbols=self._assembly.data_symbols + pilots(self._channel),
                    training=training if scheme == "e2e" else "none",
                    train_snr_db=trained_at if scheme == "e2e" else "",
                    estimator=self._estimator,
                    draws=self._draws,
                )
            )
        return rows

    def _sweep(self, system: Frozen, inputs: np.ndarray, labels: np.ndarray, title: str) -> sweep.Curve:
        return sweep.sweep(system, self.link, self.plan, inputs, labels, seed=self._assembly.settings.seed, title=title)

    def scores(self, system: Frozen, inputs: np.ndarray, labels: np.ndarray) -> sweep.Scores:
        seed = self._assembly.settings.seed
        return sweep.scores(system, self.link, self.plan, inputs, labels, seed=seed, title="sweep")

    def _sender(self) -> Frozen:
        return Frozen(LabelSender(self._assembly.classes, self._assembly.data_symbols))

    def label_scores(self, guesses: np.ndarray, examples: Split) -> sweep.Scores:
        return self.scores(self._sender(), guesses, examples.labels)[[0, 0]]

    def system(self, model: Frozen, examples: Split, split: SplitName) -> list[Row]:
        return self._rows("e2e", self._sweep(model, examples.images, examples.labels, "sweep"), len(examples), split)

    def baselines(self, unsplit: Frozen, examples: Split, split: SplitName) -> list[Row]:
        """The unsplit network with no channel, and the same network on the device with its label sent."""
        guesses, ranks = unsplit.collect(classify, (examples.images, examples.labels), title="baselines")
        hits = [np.full(len(self._snr_db), np.sum(ranks < k)) for k in (1, sweep.TOP)]
        ceiling = sweep.Curve(*(estimators.accuracy(total, total, len(examples)) for total in hits))

        top1 = self._sweep(self._sender(), guesses, examples.labels, "baselines").top1
        sent = sweep.Curve(top1, top1)  # one label is sent, so there is no second guess
        return self._rows("label", sent, len(examples), split) + self._rows("unsplit", ceiling, len(examples), split)
