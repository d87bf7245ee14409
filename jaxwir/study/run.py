"""A whole study: do what is missing, pool the scores, and report."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxwir import config
from jaxwir.config import plugins
from jaxwir.data.dataset import Dataset
from jaxwir.errors import JaxwirError
from jaxwir.io import progress
from jaxwir.io.files import write_whole
from jaxwir.report import results
from jaxwir.runs import trained
from jaxwir.runs.workdir import Workdir
from jaxwir.runtime import hosts
from jaxwir.study import tasks
from jaxwir.study.grid import Cell, Grid
from jaxwir.study.pooling import Pool
from jaxwir.study.report import rows
from jaxwir.study.shapes import Shapes
from jaxwir.study.store import Store
from jaxwir.study.worker import Worker, attempt
from jaxwir.systems.e2e import assembly


class Study(NamedTuple):
    """A finished study. Each of `cells` is an e2e workdir, for `jaxwir.open_run`."""

    path: Path
    results: list[rows.Row]
    cells: dict[str, Path]

    def __fspath__(self) -> str:
        return str(self.path)


def _checked_grid(settings: config.Settings) -> Grid:
    """What would fail every cell, or is a plain misspelling, is refused at once."""
    for kind, section in config.plugin_sections(settings):
        plugins.load(kind, section)
    grid = Grid(settings)
    link = assembly.link(grid.settings.channel)
    if not link.has_capacity and any(cell.codec == "jpeg" for cell in grid.snr_db):
        raise JaxwirError("the jpeg baseline needs the capacity of a built-in channel; take it out of the figures")
    return grid


def _missing(grid: Grid, store: Store) -> list[tasks.Task]:
    def find() -> list[tasks.Task]:
        store.require_compatible()
        return list(tasks.missing(grid, store))

    return [tasks.Task(kind, [Cell(*cell) for cell in cells]) for kind, cells in hosts.lead(find)]


def _first(failures: dict[Cell, str]) -> str:
    cell, why = next(iter(failures.items()))
    return f"The first, {cell.name}: {why}"


def dry_run(settings: config.Settings, folder: Workdir) -> list[str]:
    grid = _checked_grid(settings)
    work, shapes = _missing(grid, Store(folder, grid)), Shapes(grid, 2)
    cells = dict.fromkeys(cell for task in work for cell in task.cells)
    if faults := {cell: why for cell in cells if (why := attempt(functools.partial(shapes.check, cell)))}:
        raise JaxwirError(f"{len(faults):,} of {len(grid.snr_db):,} cells would fail. {_first(faults)}")
    return [*map(str, work), f"{len(cells):,} of {len(grid.snr_db):,} cells are missing from {folder.path}"]


def costs(settings: config.Settings, classes: int) -> list[rows.CostRow]:
    """The study's table, from shapes alone."""
    grid = _checked_grid(settings)
    shapes = Shapes(grid, classes)
    return [shapes.cost_row(scheme, cell) for scheme, cell in grid.table().items()]


def _write(grid: Grid, store: Store, shapes: Shapes, failures: dict[Cell, str]) -> None:
    from jaxwir.runs import page  # slow to import

    folder, table = store.folder, list[rows.CostRow]()

    def count(scheme: str, cell: Cell) -> None:
        table.append(shapes.cost_row(scheme, cell))

    for scheme, cell in grid.table().items():
        if why := attempt(functools.partial(count, scheme, cell)):
            failures[cell] = why
    write_whole(folder.failures, "".join(f"{cell.name}: {why}\n" for cell, why in failures.items()))
    pool = Pool(grid, {cell: found for cell in grid.snr_db if (found := store.read(cell))})
    if pooled := list(pool.rows()):
        results.write(folder.details / rows.CELLS, list(pool.cell_rows()))
        results.write(folder.details / rows.COSTS, table, rows.CostRow)
        results.write(folder.results, pooled)
        page.write_pages({folder.path.name: folder}, folder)
    if failures:
        share, rest = f"{len(failures):,} of {len(grid.snr_db):,}", f"; the rest are in {folder.report}" * bool(pooled)
        raise JaxwirError(f"{share} cells failed, as {folder.failures} lists{rest}. {_first(failures)}")


def run(settings: config.Settings, folder: Workdir, load: Callable[[], Dataset]) -> Study:
    grid = _checked_grid(settings)
    store = Store(folder, grid)
    hosts.lead(store.require_compatible)  # before the data, which may take minutes to arrive
    data = load()
    shapes = Shapes(grid, len(data.classes))
    with hosts.led(folder.locked()):
        work = _missing(grid, store)
        trained.bind(folder, settings, data)
        progress.say(f"{grid.settings.name}: {len(grid.snr_db):,} cells in {folder.path}; {len(work):,} tasks are left")
        worker = Worker(grid, store, shapes, data)
        worker.work_through(work)
        hosts.lead(lambda: _write(grid, store, shapes, worker.failures))
    cells = {cell.name: store.run(cell).path for cell in sorted(grid.snr_db) if not cell.is_baseline}
    return Study(folder.path, results.read(folder.results, rows.Row), cells)
