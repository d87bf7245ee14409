"""What a study's folder holds of each backbone and cell."""

import io
import json
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxwir import config
from jaxwir.evaluation import sweep
from jaxwir.io.files import write_whole
from jaxwir.runs import checkpoint, migrations, trained
from jaxwir.runs.workdir import Workdir, require_same
from jaxwir.study.grid import Cell, Grid
from jaxwir.training.optimizers import Recipe

_OF_A_BACKBONE = ("seed", "precision", "data.", "augment.", "backbone.", "label_smoothing", "stages.backbone.")


class Measured(NamedTuple):
    snr_db: np.ndarray
    scores: sweep.Scores
    notes: np.ndarray  # for each SNR, what was chosen on the validation images
    device_macs: int

    def at(self, snr_db: float) -> int:
        return self.snr_db.tolist().index(snr_db)


class Store:
    """Only what has weights is bound to its settings, so a cell that failed can be mended in place."""

    def __init__(self, folder: Workdir, grid: Grid) -> None:
        self.folder, self._grid = folder, grid
        self._method = json.dumps([grid.settings.channel, vars(grid.settings.sweep)], sort_keys=True)

    def backbone(self, cell: Cell) -> Workdir:
        return Workdir(self.folder.backbones / cell.backbone_name)

    def run(self, cell: Cell) -> Workdir:
        return Workdir(self.folder.cells / cell.name)

    def _backbone_settings(self, cell: Cell) -> tuple[Path, config.Settings]:
        fields = config.flatten(self._grid.config(cell))
        own = {field: value for field, value in fields.items() if field.startswith(_OF_A_BACKBONE)}
        return self.backbone(cell).path / "settings.json", own

    def bind_backbone(self, cell: Cell) -> None:
        path, settings = self._backbone_settings(cell)
        write_whole(path, json.dumps(settings, indent=2) + "\n")

    def recorded(self, cell: Cell) -> config.Settings:
        """The fields that the cell's backbone was bound to, as they were written."""
        return json.loads(self._backbone_settings(cell)[0].read_bytes())

    def require_compatible(self) -> None:
        for cell in {cell.backbone_name: cell for cell in self._grid.snr_db}.values():
            if checkpoint.latest_step(self.backbone(cell).checkpoints / "backbone"):
                path, settings = self._backbone_settings(cell)
                defaults = config.defaults("backbone", settings["backbone.name"])
                stored = config.flatten({"backbone": defaults}) | migrations.backbone_fields(self.recorded(cell))
                require_same(path.parent, stored, settings)
        for cell in self._grid.snr_db:
            if not cell.is_baseline:
                self.run(cell).require_compatible(self._grid.config(cell))

    def is_trained(self, folder: Workdir, stage: str) -> bool:
        recipe = Recipe(**vars(getattr(self._grid.settings.stages, stage)))
        return not recipe.epochs or trained.has_finished(folder, stage, recipe, self.folder)

    def _scores(self, cell: Cell) -> Path:
        """They lie beside the weights that they measure, so that deleting those deletes them too."""
        return self.backbone(cell).path / f"{cell.name}.npz" if cell.is_baseline else self.run(cell).path / "scores.npz"

    def read(self, cell: Cell) -> Measured | None:
        """The cell's scores, if it has them for all its SNRs and by today's method."""
        try:
            with np.load(io.BytesIO(self._scores(cell).read_bytes())) as arrays:
                found, method = Measured(*(arrays[field] for field in Measured._fields)), arrays["method"]
        except (FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return found if method == self._method and self._grid.snr_db[cell] <= set(found.snr_db.tolist()) else None

    def write(self, cell: Cell, measured: Measured) -> None:
        content, compact = io.BytesIO(), measured._replace(scores=measured.scores.astype(np.float32))
        np.savez_compressed(content, method=self._method, **compact._asdict())
        write_whole(self._scores(cell), content.getvalue())
