"""What shapes alone tell of a study's cells: whether they can be built, and what they cost the device."""

from jaxwir.evaluation import cost
from jaxwir.evaluation.cost import Cost
from jaxwir.study.grid import Cell, Grid
from jaxwir.study.report.rows import CostRow
from jaxwir.systems.e2e import profiling
from jaxwir.systems.e2e.assembly import Assembly
from jaxwir.systems.e2e.profiling import Shape


class Shapes:
    """Cells share their backbones and codecs, so each is traced once."""

    def __init__(self, grid: Grid, classes: int) -> None:
        self._grid, self._classes = grid, classes
        self._features: dict[tuple, Shape] = {}
        self._checked: set[tuple] = set()
        self._halves: dict[tuple, tuple[Shape, Cost, Cost]] = {}

    def assembly(self, cell: Cell) -> Assembly:
        return Assembly(self._grid.config(cell), self._classes)

    def features(self, cell: Cell) -> Shape:
        if (key := (cell.backbone, cell.cut)) not in self._features:
            self._features[key] = self.assembly(cell).check_backbone()
        return self._features[key]

    def check(self, cell: Cell) -> None:
        shape = self.features(cell)
        if not cell.is_baseline and (key := (cell.codec, shape, cell.symbols)) not in self._checked:
            self.assembly(cell).check_codec(shape)
            self._checked.add(key)

    def device_cost(self, cell: Cell) -> Cost:
        if cell.codec == "jpeg":
            return Cost(0, 0)
        assembly = self.assembly(cell)
        if (key := (cell.backbone, cell.cut)) not in self._halves:
            (self._halves[key],) = profiling.backbone_costs(assembly, [assembly.settings.cut])
        shape, front, back = self._halves[key]
        return cost.total([front, back if cell.is_baseline else profiling.codec_costs(assembly, shape)[0]])

    def cost_row(self, scheme: str, cell: Cell) -> CostRow:
        title = self._grid.settings.schemes[scheme].title
        return CostRow(scheme, title, cell.cut, cell.symbols, *self.device_cost(cell))
