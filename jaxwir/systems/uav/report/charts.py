"""Curves and histograms of uav runs."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxwir.report.style import COLOURS, MARKERS
from jaxwir.systems.uav.report.rows import POLICIES, SIX, BudgetRow, CountRow, Row, some_gains

_WIDE = 7.16  # inches, over both columns
_FEWEST_IMAGES = 10  # for a point of accuracy by block count
_DASHES = {"jpeg": "--", "thumbnail": ":", "label": "-."}
_ACCURACY = "Top-1 accuracy (%)"


def _look(policy: str) -> dict[str, Any]:
    index = POLICIES.index(policy)
    if policy == "learned":
        return {"color": "black", "linewidth": 1.5, "marker": "o", "markersize": 3, "zorder": 3}
    if policy in SIX:
        return {"color": COLOURS[index - 1], "linewidth": 0.8, "marker": MARKERS[index], "markersize": 2.2}
    return {"color": "0.45", "linewidth": 1.0, "linestyle": _DASHES[policy], "marker": ".", "markersize": 3}


def _accuracy(axes: Axes, rows: Sequence[Row] | Sequence[BudgetRow], across: str) -> None:
    for policy in POLICIES:
        if own := [row for row in rows if row.policy == policy]:
            x = [getattr(row, across) for row in own]
            axes.plot(x, [100 * row.top1 for row in own], label=policy, **_look(policy))
            if policy == "learned":
                low, high = ([100 * getattr(row, end) for row in own] for end in ("top1_low", "top1_high"))
                axes.fill_between(x, low, high, color="black", alpha=0.12, linewidth=0)
    axes.set_ylabel(_ACCURACY)


def _finish(figure: Figure, legend_of: Axes, columns: int) -> Figure:
    for axes in figure.axes:
        axes.grid(linewidth=0.4, alpha=0.5)
        axes.set_axisbelow(True)
    figure.legend(
        *legend_of.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        columnspacing=1,
    )
    return figure


def by_gain(runs: Mapping[str, Sequence[Row]]) -> Figure:
    """Table I as curves, with a row of panels for each run."""
    figure = Figure(figsize=(_WIDE, 0.3 + 2.3 * len(runs)), layout="constrained")
    grid = figure.add_gridspec(3 * len(runs), 2, width_ratios=(3, 2))
    for index, (run, rows) in enumerate(runs.items()):
        main = figure.add_subplot(grid[3 * index : 3 * index + 3, 0], xlabel="Channel gain (dB)")
        _accuracy(main, rows, "gain_db")
        main.set_title("; ".join([run, *(f"{r.images:,} {r.split} images" for r in rows[:1])]), fontsize=7)
        learned = [row for row in rows if row.policy == "learned"]
        panels = ("blocks", "Blocks", 1), ("bits", "kbit", 1e-3), ("latency_s", "Latency\n(ms)", 1e3)
        for line, (field, label, scale) in enumerate(panels):
            side = figure.add_subplot(grid[3 * index + line, 1], ylabel=label)
            side.plot([r.gain_db for r in learned], [scale * getattr(r, field) for r in learned], **_look("learned"))
            side.set_ylim(0, 1.12 * side.get_ylim()[1])
            side.tick_params(labelbottom=line == 2)
        side.set_xlabel("Channel gain (dB)")
    figure.align_ylabels()
    return _finish(figure, main, 5)


def by_count(rows: Sequence[CountRow], title: str) -> Figure:
    """At each gain: how many images get each block count (Figure 4), and their accuracy (Figures 5 and 6)."""
    gains = sorted({row.gain_db for row in rows})
    gains = [gains[i] for i in some_gains(len(gains))]
    figure = Figure(figsize=(_WIDE, 3.4), layout="constrained")
    panels = figure.subplots(2, len(gains), sharex=True, sharey="row", squeeze=False, height_ratios=(2, 3))
    for gain_db, (top, bottom) in zip(gains, panels.T, strict=True):
        for policy in ("learned", *SIX):
            own = [row for row in rows if (row.gain_db, row.policy) == (gain_db, policy) and row.images]
            if policy == "learned":
                top.bar([row.blocks for row in own], [row.images for row in own], color=COLOURS[0])
            enough = [row for row in own if row.images >= _FEWEST_IMAGES]
            bottom.plot(
                [r.blocks for r in enough], [100 * r.correct / r.images for r in enough], label=policy, **_look(policy)
            )
        top.set_title(f"{gain_db:g} dB", fontsize=8)
        bottom.set_xlabel("Blocks")
        bottom.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    panels[0, 0].set_ylabel("Images")
    panels[1, 0].set_ylabel(_ACCURACY)
    if title:
        figure.suptitle(title, fontsize=7)
    return _finish(figure, panels[1, 0], len(POLICIES))


def by_budget(rows: Sequence[BudgetRow], title: str) -> Figure:
    figure = Figure(figsize=(3.5, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Blocks sent of every image")
    _accuracy(axes, rows, "blocks")
    axes.set_title(title, fontsize=7)
    axes.set_xscale("log")
    budgets = sorted({row.blocks for row in rows})
    axes.set_xticks(budgets, map(str, budgets))
    axes.minorticks_off()
    return _finish(figure, axes, 4)
