"""From a study's figures to the points that they show, and the cells that measure those points."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxwir.config import snr, typed
from jaxwir.config.rules import Settings
from jaxwir.errors import JaxwirError
from jaxwir.study.settings import BASELINES, MATCHED, StudySettings
from jaxwir.systems.e2e.report.rows import Training

MOST_CELLS = 10_000
MOST_POINTS = 100_000


class Cell(NamedTuple):
    """One trained system, or one baseline on a trained backbone. What does not apply to a baseline is 0 or empty."""

    seed: int
    backbone: str
    cut: int
    codec: str
    symbols: int
    train_snr_db: str

    @property
    def is_baseline(self) -> bool:
        return self.codec in BASELINES

    @property
    def backbone_name(self) -> str:
        return f"{self.backbone}-seed{self.seed}"

    @property
    def name(self) -> str:
        fields = ("cut", self.cut), ("b", self.symbols), ("snr", self.train_snr_db.replace(":", "to"))
        own = (f"{field}{value}" for field, value in fields if value)
        return "-".join([self.backbone, self.codec, *own, f"seed{self.seed}"])


class Point(NamedTuple):
    """One mark of one figure."""

    figure: str
    scheme: str
    regime: str  # an entry of the figure's train_snr_db; empty for a baseline
    cut: int
    symbols: int
    snr_db: float

    @property
    def train_snr_db(self) -> str:
        return f"{self.snr_db:g}" if self.regime == MATCHED else self.regime

    @property
    def training(self) -> Training:
        if self.regime == MATCHED:
            return MATCHED
        return "mixed" if ":" in self.regime else "fixed" if self.regime else "none"


def _points(settings: StudySettings) -> Iterator[Point]:
    for name, figure in settings.figures.items():
        for key in figure.schemes:
            scheme = settings.schemes[key]
            cuts = sorted({scheme.cut, *scheme.other_cuts}) if figure.every_cut else [scheme.cut]
            trained = ([""], [0]) if scheme.codec in BASELINES else (figure.train_snr_db, cuts)
            for rest in itertools.product(*trained, figure.symbols, figure.snr_db):
                yield Point._make((name, key, *rest))


class Grid:
    def __init__(self, config: Settings) -> None:
        self._config = config
        self.settings: StudySettings = typed(config)
        self.points = list(itertools.islice(_points(self.settings), MOST_POINTS + 1))
        self.snr_db: dict[Cell, set[float]] = {}
        """Every cell, with the SNRs that it must be measured at."""
        for point in self.points:
            for cell in self.cells(point):
                self.snr_db.setdefault(cell, set()).add(point.snr_db)
            if len(self.snr_db) > MOST_CELLS or len(self.points) > MOST_POINTS:
                raise JaxwirError(f"a study takes at most {MOST_CELLS:,} cells and {MOST_POINTS:,} points")

    def cells(self, point: Point) -> list[Cell]:
        """One for each seed."""
        scheme = self.settings.schemes[point.scheme]
        symbols = 0 if scheme.codec == "unsplit" else point.symbols
        rest = scheme.backbone, point.cut, scheme.codec, symbols, point.train_snr_db
        return [Cell(seed, *rest) for seed in self.settings.seeds]

    def table(self) -> dict[str, Cell]:
        """The cell whose cost each scheme of the table shows."""
        table, schemes = self.settings.table, self.settings.schemes
        points = {key: Point("", key, "", schemes[key].cut, table.symbols, 0) for key in table.schemes}
        return {key: self.cells(point)[0] for key, point in points.items()}

    def config(self, cell: Cell) -> Settings:
        """The e2e config that trains this cell by itself. A baseline's is good for its backbone and its link."""
        own = self._config
        shared = ("precision", "checkpoint_every_s", "data", "augment", "channel", "label_smoothing", "stages")
        return {
            "system": "e2e",
            "name": cell.name,
            "seed": cell.seed,
            "backbone": own["backbones"][cell.backbone],
            "codec": own["codecs"].get(cell.codec, {}),
            "cut": cell.cut or 1,
            "symbols": cell.symbols,
            "train_snr_db": list(snr.interval(cell.train_snr_db or 0)),
            "sweep": own["sweep"] | {"snr_db": "0:25:1"},
            **{field: own[field] for field in shared},
        }
