"""What the page of e2e runs holds."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.figure import Figure

from jaxwir.report import results
from jaxwir.report.tables import Table
from jaxwir.runs.workdir import Workdir
from jaxwir.systems.e2e.report import curves
from jaxwir.systems.e2e.report.figures import draw
from jaxwir.systems.e2e.report.rows import Row

TEMPLATE = "systems/e2e/report/page.html.jinja"


def tables(run: str, folder: Workdir, rows: Sequence[Row]) -> list[Table]:
    return curves.tables(curves.group(run, folder.read()["config"], rows))


def details(_folders: Mapping[str, Workdir]) -> list[Table]:
    return []


def figures(folders: Mapping[str, Workdir]) -> Iterator[tuple[str, Figure]]:
    found = []
    for run, folder in folders.items():
        found += curves.group(run, folder.read()["config"], results.read(folder.results, Row))
    for metric in ("top1", "top5"):
        yield metric, draw(found, metric)
