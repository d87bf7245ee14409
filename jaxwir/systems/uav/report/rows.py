"""The files of a uav sweep. Accuracies are fractions, and a lead is the learned policy's accuracy minus the row's."""

import io
import zipfile
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from jaxwir.errors import JaxwirError
from jaxwir.io.files import write_whole
from jaxwir.report import results
from jaxwir.report.results import SplitName
from jaxwir.runs.workdir import Workdir

Policy = Literal[
    "learned", "rows", "columns", "clockwise", "counterclockwise", "random", "saliency", "jpeg", "thumbnail", "label"
]
POLICIES = get_args(Policy)
SIX = POLICIES[1:7]
EXAMPLES = 6
_MOST_PANELS = 7


def some_gains(count: int) -> Int[np.ndarray, " panels"]:
    """Which of a sweep's gains a figure with a panel for each shows."""
    return np.unique(np.linspace(0, count - 1, _MOST_PANELS).round().astype(int))


class Row(NamedTuple):
    """One policy at one gain. Under fading, each image has its own gain, and the row has their mean."""

    policy: Policy
    gain_db: float
    blocks: float
    bits: float
    latency_s: float
    top1: float
    top1_low: float
    top1_high: float
    lead: float
    lead_low: float
    lead_high: float
    rate_bps: float
    whole_latency_s: float  # of all the blocks
    gains: Literal["fixed", "fading"]
    reward: str
    images: int
    split: SplitName

    @property
    def point(self) -> tuple:
        return self.split, self.gains == "fading", self.gain_db * (self.gains == "fixed"), POLICIES.index(self.policy)


class BudgetRow(NamedTuple):
    """One policy when every image sends the same number of blocks."""

    policy: Policy
    blocks: int
    bits: float
    top1: float
    top1_low: float
    top1_high: float
    lead: float
    lead_low: float
    lead_high: float
    images: int
    split: SplitName

    @property
    def point(self) -> tuple:
        return self.split, self.blocks, POLICIES.index(self.policy)


class CountRow(NamedTuple):
    """The images for which the learned policy sends this many blocks at one gain, and how many a policy gets right."""

    policy: Policy
    gain_db: float
    blocks: int
    images: int
    correct: int
    split: SplitName

    @property
    def point(self) -> tuple:
        return self.split, self.gain_db, self.blocks, POLICIES.index(self.policy)


class RateRow(NamedTuple):
    """The mean quality of whole images at one sampling rate."""

    rate: float
    linear_psnr_db: float
    deep_psnr_db: float
    linear_ssim: float
    deep_ssim: float
    images: int
    split: SplitName

    @property
    def point(self) -> tuple:
        return self.split, self.rate


_DETAILS = {BudgetRow: "budgets.csv", CountRow: "counts.csv", RateRow: "rates.csv"}


def path(folder: Workdir, kind: type) -> Path:
    return folder.results if kind is Row else folder.details / _DETAILS[kind]


def read(folder: Workdir, kind: type[results.Row]) -> list[results.Row]:
    return results.read(path(folder, kind), kind) if path(folder, kind).exists() else []


class Examples(NamedTuple):
    """A few images of the latest sweep, for the report to show."""

    images: UInt8[np.ndarray, "count size size 3"]
    labels: Int[np.ndarray, " count"]
    rates: Float[np.ndarray, " rates"]
    reconstructions: UInt8[np.ndarray, "count rates size size 3"]
    gains_db: Float[np.ndarray, " gains"]
    masks: Bool[np.ndarray, "count gains blocks"]
    right: Bool[np.ndarray, "count gains"]

    def write(self, folder: Workdir) -> None:
        content = io.BytesIO()
        np.savez_compressed(content, **self._asdict())
        write_whole(folder.details / "examples.npz", content.getvalue())

    @classmethod
    def read(cls, folder: Workdir) -> "Examples | None":
        if not (file := folder.details / "examples.npz").exists():
            return None
        try:
            with np.load(io.BytesIO(file.read_bytes())) as arrays:
                return cls(**arrays)
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
            raise JaxwirError(f"{file} is damaged; run `jaxwir sweep` on its run again") from None
