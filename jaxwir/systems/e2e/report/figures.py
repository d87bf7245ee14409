"""Accuracy against SNR, sized for one column of a two-column paper."""

import textwrap
from collections.abc import Sequence

from matplotlib.figure import Figure

from jaxwir.report.style import COLOURS, MARKERS
from jaxwir.systems.e2e.report.curves import Curve

_LINE = 62  # characters of a legend or a title
_DASHES = {"e2e": "-", "label": "--", "unsplit": ":"}


def _shown(curves: Sequence[Curve], metric: str) -> list[Curve]:
    """A sent label is one guess, so it has no top-5. The unsplit network is the same on every channel."""
    systems = [c for c in curves if c.first.scheme == "e2e" or (c.first.scheme, metric) == ("label", "top1")]
    by_span = sorted(curves, key=lambda curve: curve.rows[-1].snr_db - curve.first.snr_db)
    return systems + list({(c.run, c.first.split): c for c in by_span if c.first.scheme == "unsplit"}.values())


def _captions(curves: Sequence[Curve]) -> tuple[str, list[str]]:
    """A title of what all curves share, and for each curve a label of what sets it apart."""
    shared = [text for text in curves[0].conditions if all(text in curve.conditions for curve in curves)]
    many_runs, labels = len({curve.run for curve in curves}) > 1, []
    for curve in curves:
        own = curve.conditions[-1:] if curve.first.scheme == "unsplit" else curve.conditions
        labels.append("; ".join([curve.run] * many_runs + [curve.scheme] + [p for p in own if p not in shared]))
    return textwrap.fill("; ".join(shared), _LINE), [textwrap.fill(label, _LINE) for label in labels]


def draw(curves: Sequence[Curve], metric: str) -> Figure:
    """The figure of "top1" or "top5". Bands are 95% intervals."""
    curves = _shown(curves, metric)
    title, labels = _captions(curves)
    groups = list(dict.fromkeys((curve.run, curve.setting) for curve in curves))
    legend_lines = sum(label.count("\n") + 1.4 for label in labels)
    figure = Figure(figsize=(3.5, 2.5 + 0.105 * legend_lines), layout="constrained")
    axes, lines = figure.subplots(), []
    for index, curve in enumerate(curves):
        style = groups.index((curve.run, curve.setting)) if len(groups) > 1 else index
        colour, is_system = COLOURS[style % len(COLOURS)], curve.first.scheme == "e2e"
        snr_db = [row.snr_db for row in curve.rows]
        mean, low, high = ([100 * getattr(row, metric + end) for row in curve.rows] for end in ("", "_low", "_high"))
        lines += axes.plot(
            snr_db,
            mean,
            _DASHES[curve.first.scheme],
            color=colour,
            linewidth=1.2,
            marker=MARKERS[style % len(MARKERS)] if is_system or len(snr_db) == 1 else None,
            markersize=3,
            markevery=max(len(snr_db) // 13, 1),
        )
        if is_system:
            axes.fill_between(snr_db, low, high, color=colour, alpha=0.18, linewidth=0.8 * (len(snr_db) == 1))
    axes.set(xlabel="Mean SNR (dB)", ylabel=f"Top-{metric[-1]} accuracy (%)")
    axes.grid(linewidth=0.4, alpha=0.5)
    axes.set_title(title, fontsize=6.5)
    figure.legend(lines, labels, loc="outside lower center", frameon=False)
    return figure
