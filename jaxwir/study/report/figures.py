"""A study's figures and its table, sized for the full width of a two-column paper."""

import textwrap
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxwir.report.style import COLOURS, MARKERS
from jaxwir.report.tables import Table
from jaxwir.study.report.curves import Chart
from jaxwir.study.report.rows import Row

_DASHES = ("-", "-.", (0, (5, 1)), (0, (3, 1, 1, 1, 1, 1)))
_COLOURS = (*COLOURS[:-1], "#882255", "#999933", "#332288")  # black is for a baseline
_BASELINE_COLOURS = ("#000000", "#777777", "#8B5A2B")
_AXES = {"snr_db": "Mean SNR (dB)", "symbols": "Symbols for each image, B"}


def _styles(chart: Chart, schemes: Sequence[Row]) -> list[dict]:
    """A scheme keeps its colour and marker in every figure, and its curves differ in their dashes."""
    styles, seen = [], list[str]()
    for first, *_ in chart.curves.values():
        is_baseline = first.training == "none"
        place = [row.scheme for row in schemes if (row.training == "none") == is_baseline].index(first.scheme)
        colours = _BASELINE_COLOURS if is_baseline else _COLOURS
        dashes = (":", "--", *_DASHES[1:]) if is_baseline else _DASHES
        own = {"color": colours[place % len(colours)], "marker": MARKERS[(place + 4 * is_baseline) % len(MARKERS)]}
        styles.append(own | {"linestyle": dashes[seen.count(first.scheme) % len(dashes)]})
        seen.append(first.scheme)
    return styles


def _curve(axes: Axes, rows: Sequence[Row], metric: str, unit: float, style: dict) -> Line2D:
    x = [getattr(row, row.x) / unit for row in rows]
    mean, low, high = ([100 * getattr(row, metric + end) for row in rows] for end in ("", "_low", "_high"))
    (line,) = axes.plot(x, mean, linewidth=1.1, markersize=3, markevery=max(len(x) // 9, 1), **style)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
    if rows[0].training == "none" and rows[0].x == "device_macs":  # it has no cut to move
        axes.axhline(mean[0], color=style["color"], linestyle=style["linestyle"], linewidth=0.8)
    if metric == "top1" and any(row.top1_sd is not None for row in rows):
        spread = [100 * (row.top1_sd or 0) for row in rows]
        axes.errorbar(x, mean, spread, fmt="none", ecolor=style["color"], elinewidth=0.6, capsize=1.2, capthick=0.6)
    return line


def draw(chart: Chart, schemes: Sequence[Row]) -> Figure:
    """Top-1 and top-5 side by side. Bands are 95% intervals over images, and bars one deviation over seeds."""
    every = [row for rows in chart.curves.values() for row in rows]
    unit, label = 1.0, _AXES.get(chart.x, "")
    if chart.x == "device_macs":
        unit, prefix = (1e9, "G") if max(row.device_macs for row in every) > 2e8 else (1e6, "M")
        label = f"Work on the device ({prefix}MAC)"
    legends = [textwrap.fill(legend, 68) for legend in chart.curves]
    height = 2.7 + 0.06 * sum(legend.count("\n") + 1.4 for legend in legends)
    figure = Figure(figsize=(7.16, height), layout="constrained")
    for axes, metric in zip(figure.subplots(1, 2), ("top1", "top5"), strict=True):
        curves = zip(chart.curves.values(), _styles(chart, schemes), strict=True)
        lines = [_curve(axes, rows, metric, unit, style) for rows, style in curves]
        if chart.x == "symbols":
            ticks = sorted({row.symbols for row in every})
            axes.set_xscale("log", base=2)
            axes.minorticks_off()
            axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set(xlabel=label, ylabel=f"Top-{metric[-1]} accuracy (%)")
        axes.grid(linewidth=0.4, alpha=0.5)
    figure.suptitle(textwrap.fill(chart.conditions, 135), fontsize=7)
    figure.legend(lines, legends, loc="outside lower center", ncols=2, frameon=False, handlelength=3)
    return figure


def draw_table(table: Table) -> Figure:
    figure = Figure(figsize=(4.5, 0.5 + 0.19 * len(table.rows)))
    axes = figure.add_axes((0.02, 0.02, 0.96, 0.8))
    drawn = axes.table(table.rows, colLabels=table.header, edges="open", bbox=axes.dataLim.unit())
    drawn.auto_set_column_width(range(len(table.header)))
    for (line, column), cell in drawn.get_celld().items():
        cell.visible_edges = "horizontal" if line == 0 else "B" if line == len(table.rows) else "open"
        cell.set(linewidth=0.6)
        cell.set_text_props(ha="right" if column else "left", fontsize=8)
    axes.set_axis_off()
    axes.set_title(table.title, fontsize=7)
    return figure
