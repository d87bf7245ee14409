"""From each cell's scores to the rows of a study: means over seeds, and paired differences between schemes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxwir.evaluation import estimators
from jaxwir.study.grid import Cell, Grid, Point
from jaxwir.study.report.rows import CellRow, Row
from jaxwir.study.store import Measured
from jaxwir.systems.e2e.evaluation import channel_title


def _rounded(values: Any) -> list:
    return np.round(values, 6).tolist()


def _spread(by_seed: np.ndarray) -> float | None:
    """The standard deviation of the seeds' own means."""
    return round(float(by_seed.mean(1).std(ddof=1)), 6) if len(by_seed) > 1 else None


class Pool:
    """The points of a grid that at least one seed has measured."""

    def __init__(self, grid: Grid, measured: Mapping[Cell, Measured]) -> None:
        self._grid, self._measured = grid, measured
        self._cells = {p: cells for p in grid.points if (cells := [c for c in grid.cells(p) if c in measured])}
        self._firsts = {point.figure: point for point in reversed(grid.points)}
        self._cuts: dict[Point, list[Point]] = {}
        for point in self._cells:
            self._cuts.setdefault(point._replace(cut=0), []).append(point)

    def _scores(self, point: Point) -> dict[int, np.ndarray]:
        found = {cell.seed: self._measured[cell] for cell in self._cells[point]}
        return {seed: one.scores[:, one.at(point.snr_db)].astype(float) for seed, one in found.items()}

    def _macs(self, point: Point) -> int:
        return int(self._measured[self._cells[point][0]].device_macs)

    def _reference(self, point: Point) -> Point | None:
        """The figure's first scheme under the same conditions: at the same cut, or else the nearest in device work.

        A baseline, and the first scheme's own later training SNRs, are held against its first training SNR.
        """
        first, backbone = self._firsts[point.figure], self._cells[point][0].backbone
        regime = point.regime if first.regime and point.regime and point.scheme != first.scheme else first.regime
        candidates = self._cuts.get(point._replace(scheme=first.scheme, regime=regime, cut=0), [])

        def distance(other: Point) -> tuple[bool, int]:
            is_same_cut = (self._cells[other][0].backbone, other.cut) == (backbone, point.cut)
            return not is_same_cut, abs(self._macs(other) - self._macs(point))

        return None if point in candidates else min(candidates, key=distance, default=None)

    def _gap(self, point: Point) -> dict:
        reference = self._reference(point)
        own, theirs = self._scores(point), self._scores(reference) if reference else {}
        if not (reference and (seeds := sorted(own.keys() & theirs.keys()))):
            return {"against": "", "against_cut": None} | dict.fromkeys(("gap", "gap_low", "gap_high", "gap_sd"))
        first, second = (np.array([side[seed][0] for seed in seeds]) for side in (own, theirs))
        gap = _rounded(estimators.paired_difference(first.mean(0), second.mean(0)))
        about = {"against": reference.scheme, "against_cut": reference.cut, "gap_sd": _spread(first - second)}
        return about | dict(zip(("gap", "gap_low", "gap_high"), gap, strict=True))

    def rows(self) -> Iterator[Row]:
        settings = self._grid.settings
        for point in self._cells:
            by_seed = np.array(list(self._scores(point).values()))
            scores, accuracies = by_seed.mean(0), dict[str, Any]()
            for name, own in zip(("top1", "top5"), scores, strict=True):
                found = _rounded(estimators.accuracy(own.sum(), np.square(own).sum(), len(own)))
                accuracies.update(zip((name, f"{name}_low", f"{name}_high"), found, strict=True))
            yield Row(
                figure=point.figure,
                scheme=point.scheme,
                snr_db=point.snr_db,
                symbols=point.symbols,
                cut=point.cut,
                training=point.training,
                train_snr_db=point.train_snr_db.replace(":", " to "),
                device_macs=self._macs(point),
                top1_sd=_spread(by_seed[:, 0]),
                seeds=len(by_seed),
                images=scores.shape[1],
                channel=channel_title(settings.channel),
                title=settings.schemes[point.scheme].title,
                x=settings.figures[point.figure].x,
                **accuracies,
                **self._gap(point),
            )

    def cell_rows(self) -> Iterator[CellRow]:
        for cell, found in sorted(self._measured.items()):
            for snr_db in sorted(self._grid.snr_db[cell]):
                top1, top5 = _rounded(found.scores[:, found.at(snr_db)].mean(1, dtype=float))
                yield CellRow(cell.name, cell.seed, snr_db, top1, top5, str(found.notes[found.at(snr_db)]))
