"""What the page of a study holds, and the CSV and LaTeX files beside its figures."""

from collections.abc import Iterator, Mapping, Sequence

from matplotlib.figure import Figure

from jaxwir.errors import JaxwirError
from jaxwir.io import sheets
from jaxwir.report import results
from jaxwir.report.tables import Table
from jaxwir.runs.workdir import Workdir
from jaxwir.study.report import curves
from jaxwir.study.report.figures import draw, draw_table
from jaxwir.study.report.rows import COSTS, CostRow, Row
from jaxwir.study.settings import TABLE

TEMPLATE = "study/report/page.html.jinja"


def _read(folders: Mapping[str, Workdir]) -> tuple[list[Row], list[CostRow]]:
    folder, *others = folders.values()
    if others:
        raise JaxwirError("a report shows one study; to compare schemes, put them in the same study")
    return results.read(folder.results, Row), results.read(folder.details / COSTS, CostRow)


def tables(_study: str, _folder: Workdir, rows: Sequence[Row]) -> list[Table]:
    return [curves.table(chart) for chart in curves.charts(rows)]


def details(folders: Mapping[str, Workdir]) -> list[Table]:
    costs = _read(folders)[1]
    return [curves.cost_table(TABLE, costs)] if costs else []


def figures(folders: Mapping[str, Workdir]) -> Iterator[tuple[str, Figure]]:
    rows = _read(folders)[0]
    schemes = list({row.scheme: row for row in rows}.values())
    yield from ((chart.name, draw(chart, schemes)) for chart in curves.charts(rows))
    yield from ((TABLE, draw_table(table)) for table in details(folders))


def files(folders: Mapping[str, Workdir]) -> Iterator[tuple[str, str]]:
    rows, costs = _read(folders)
    for chart in curves.charts(rows):
        yield f"{chart.name}.csv", sheets.to_csv(Row._fields, (row for row in rows if row.figure == chart.name))
        yield f"{chart.name}.tex", curves.table(chart).to_latex()
    for table in details(folders):
        yield f"{TABLE}.csv", sheets.to_csv(CostRow._fields, costs)
        yield f"{TABLE}.tex", table.to_latex()
