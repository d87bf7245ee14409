"""The CSV files of a study. Accuracies and their differences are fractions."""

from typing import Literal, NamedTuple

from jaxwir.systems.e2e.report.rows import Training

CELLS = "cells.csv"
COSTS = "costs.csv"


class Row(NamedTuple):
    """One point of one figure, over all seeds. `gap` is its top-1 less that of the scheme `against`."""

    figure: str
    scheme: str
    snr_db: float
    symbols: int
    cut: int
    training: Training
    train_snr_db: str
    device_macs: int
    top1: float
    top5: float
    top1_low: float
    top1_high: float
    top5_low: float
    top5_high: float
    top1_sd: float | None
    against: str
    against_cut: int | None
    gap: float | None
    gap_low: float | None
    gap_high: float | None
    gap_sd: float | None
    seeds: int
    images: int
    channel: str
    title: str
    x: Literal["snr_db", "symbols", "device_macs"]


class CellRow(NamedTuple):
    cell: str
    seed: int
    snr_db: float
    top1: float
    top5: float
    chosen: str


class CostRow(NamedTuple):
    scheme: str
    title: str
    cut: int
    symbols: int
    device_macs: int
    device_parameters: int
