"""A study's rows grouped into figures and named curves, and those as tables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxwir.report.tables import Table
from jaxwir.study.report.rows import CostRow, Row


class Chart(NamedTuple):
    name: str
    conditions: str  # what all its points share
    curves: dict[str, list[Row]]  # by their legend

    @property
    def x(self) -> str:
        return next(iter(self.curves.values()))[0].x


def _training(row: Row) -> str:
    at = f" ({row.train_snr_db} dB)" * (row.training != "matched")
    return f"{row.training} training SNR{at}" * (row.training != "none")


def _chart(name: str, rows: Sequence[Row]) -> Chart:
    first, curves = rows[0], dict[str, list[Row]]()
    facets = {"symbols": "B = {}", "snr_db": "SNR {:g} dB"}
    varies = {field: len({getattr(row, field) for row in rows}) > 1 for field in facets if field != first.x}
    for row in rows:
        own = [facets[field].format(getattr(row, field)) for field in varies if varies[field]]
        cuts = {other.cut for other in rows if other.scheme == row.scheme}
        twins = {other.scheme for other in rows if other.title == row.title}
        title = row.title + f" ({row.scheme})" * (len(twins) > 1)
        cut = f"cut {row.cut}" * (len(cuts) > 1 and row.x != "device_macs")
        curves.setdefault(", ".join(filter(None, [title, cut, *own, _training(row)])), []).append(row)
    shared = [facets[field].format(getattr(first, field)) for field in varies if not varies[field]]
    fewest, most = min(row.seeds for row in rows), max(row.seeds for row in rows)
    seeds = f"{fewest} to " * (fewest < most) + f"{most} seed{'s' * (most > 1)}"
    conditions = "; ".join([first.channel, *shared, f"{first.images:,} test images", seeds])
    return Chart(name, conditions, {key: sorted(own, key=lambda r: getattr(r, r.x)) for key, own in curves.items()})


def charts(rows: Iterable[Row]) -> list[Chart]:
    grouped: dict[str, list[Row]] = {}
    for row in rows:
        grouped.setdefault(row.figure, []).append(row)
    return [_chart(name, own) for name, own in grouped.items()]


def _percent(value: float | None, sign: str = "") -> str:
    return "" if value is None else f"{100 * value:{sign}.1f}"


def table(chart: Chart) -> Table:
    """In per cent. Columns that nothing fills, such as the spread of one seed, are left out."""
    x = {"snr_db": "SNR (dB)", "symbols": "B", "device_macs": "device MMAC"}[chart.x]
    header = ["scheme", x, "top-1", "95% interval", "seeds' SD", "top-5", "gap", "paired 95% interval", "gap's SD"]
    lines = [
        [
            "" if index else legend,
            f"{row.device_macs / 1e6:,.2f}" if row.x == "device_macs" else f"{getattr(row, row.x):g}",
            _percent(row.top1),
            f"{_percent(row.top1_low)} to {_percent(row.top1_high)}",
            _percent(row.top1_sd),
            _percent(row.top5),
            _percent(row.gap, "+"),
            f"{_percent(row.gap_low, '+')} to {_percent(row.gap_high, '+')}" * (row.gap is not None),
            _percent(row.gap_sd),
        ]
        for legend, rows in chart.curves.items()
        for index, row in enumerate(rows)
    ]
    header, *lines = map(list, zip(*(c for c in zip(header, *lines, strict=True) if any(c[1:])), strict=True))
    every = [row for rows in chart.curves.values() for row in rows]
    against = next((f"; gaps are to {r.title}" for r in every if any(r.scheme == o.against for o in every)), "")
    return Table(f"{chart.name}: {chart.conditions}{against}", header, lines)


def cost_table(name: str, rows: Sequence[CostRow]) -> Table:
    lines = [
        [r.title, str(r.cut or ""), f"{r.device_macs / 1e9:#.4g}", f"{r.device_parameters / 1e6:.3f}"] for r in rows
    ]
    title = f"{name}: on the device, for one image and B = {max(row.symbols for row in rows)}"
    return Table(title, ["scheme", "cut", "GMAC", "M parameters"], lines)
