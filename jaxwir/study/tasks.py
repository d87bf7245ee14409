"""The work that a study still lacks, in the order in which it is done."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from jaxwir.study.grid import Cell, Grid
from jaxwir.study.store import Store


class Task(NamedTuple):
    kind: Literal["backbone", "codecs", "joint", "sweep"]
    cells: Sequence[Cell]  # all that need it

    def __str__(self) -> str:
        first = self.cells[0]
        if self.kind == "backbone":
            return f"train the backbone {first.backbone_name}"
        if self.kind == "codecs":
            count = f"{len(self.cells)} codecs together" if len(self.cells) > 1 else f"the codec of {first.name}"
            return f"train {count} on {first.backbone_name}, cut {first.cut}"
        return f"{'train the whole of' if self.kind == 'joint' else 'measure'} {first.name}"


def _runs(cells: Iterable[Cell], fields: int) -> Iterator[list[Cell]]:
    """Sorted cells, in lists that agree in their first fields."""
    return (list(run) for _, run in itertools.groupby(cells, lambda cell: cell[:fields]))


def missing(grid: Grid, store: Store) -> Iterator[Task]:
    """One seed after another, so that a study that is cut short has whole curves."""
    most = grid.settings.together
    for on_backbone in _runs((cell for cell in sorted(grid.snr_db) if not store.read(cell)), 2):
        untrained = [c for c in on_backbone if not (c.is_baseline or store.is_trained(store.run(c), "codec"))]
        waiting = [cell for cell in on_backbone if cell.is_baseline or cell in untrained]
        if waiting and not store.is_trained(store.backbone(waiting[0]), "backbone"):
            yield Task("backbone", waiting)
        for at_cut in _runs(untrained, 3):
            yield from (Task("codecs", at_cut[first : first + most]) for first in range(0, len(at_cut), most))
        for cell in on_backbone:
            if not (cell.is_baseline or store.is_trained(store.run(cell), "joint")):
                yield Task("joint", [cell])
            yield Task("sweep", [cell])
