"""`results.csv` of an e2e run: one row for each scheme and SNR. Accuracies are fractions."""

from typing import Literal, NamedTuple, get_args

from jaxwir.report.results import SplitName

Scheme = Literal["e2e", "label", "unsplit"]
Training = Literal["matched", "fixed", "mixed", "none"]  # none for a scheme that never trained on a channel
Estimator = Literal["weighted", "drawn"]


class Row(NamedTuple):
    scheme: Scheme
    snr_db: float
    top1: float
    top5: float
    top1_low: float
    top1_high: float
    top5_low: float
    top5_high: float
    images: int
    split: SplitName
    channel: str
    symbols: int
    training: Training
    train_snr_db: str
    estimator: Estimator
    draws: int

    @property
    def point(self) -> tuple:
        return self.split, self.channel, get_args(Scheme).index(self.scheme), self.snr_db
