"""What the page of mec runs holds."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from jaxwir.report import results
from jaxwir.report.style import COLOURS, MARKERS
from jaxwir.report.tables import Table
from jaxwir.runs.workdir import Workdir
from jaxwir.systems.mec.report.rows import CLASSES, JPEG_QUALITY, RECALL_AT, ClassRow, Row

TEMPLATE = "systems/mec/report/page.html.jinja"

_SENT = {"features": "features", "packed": "8-bit features", "jpeg": f"JPEG at {JPEG_QUALITY}", "png": "PNG"}
_CLASSES_DRAWN = 50


def _percent(*shares: float) -> list[str]:
    return [f"{100 * share:.2f}" for share in shares]


def tables(run: str, _folder: Workdir, rows: Sequence[Row]) -> list[Table]:
    header = ["sent", "bytes", "top-1 %", "95% interval", *(f"recall@{k} %" for k in RECALL_AT), "mAP %"]
    found = []
    for own in results.by_split(rows):
        lines = [
            [
                _SENT[row.scheme],
                f"{row.bytes:,.0f}",
                *_percent(row.top1),
                " to ".join(_percent(row.top1_low, row.top1_high)),
                *_percent(row.recall_at_1, row.recall_at_5, row.recall_at_10, row.map),
            ]
            for row in own
        ]
        title = f"{run}: {own[0].images:,} {own[0].split} images, searched among {own[0].gallery:,} training images"
        found.append(Table(title, header, lines))
    return found


def _by_class(folder: Workdir) -> list[ClassRow]:
    path = folder.details / CLASSES
    return results.first_split(results.read(path, ClassRow)) if path.exists() else []


def details(folders: Mapping[str, Workdir]) -> list[Table]:
    return [
        Table(
            f"{run}: the {rows[0].split} images by class",
            ["class", "images", "recall %", "mAP %"],
            [[row.name, f"{row.images:,}", *_percent(row.recall, row.map)] for row in rows],
        )
        for run, folder in folders.items()
        if (rows := _by_class(folder))
    ]


def _bytes(runs: Mapping[str, list[Row]]) -> Figure:
    figure = Figure(figsize=(3.5, 2.5 + 0.15 * len(runs)), layout="constrained")
    axes, markers = figure.subplots(), dict(zip(_SENT, MARKERS, strict=False))
    keys = [Line2D([], [], color="grey", marker=markers[s], markersize=3, linestyle="", label=_SENT[s]) for s in _SENT]
    for (run, rows), colour in zip(runs.items(), itertools.cycle(COLOURS)):
        keys.append(Line2D([], [], color=colour, label=f"{run}; {rows[0].images:,} {rows[0].split} images"))
        for row in rows:
            axes.plot([row.bytes] * 2, [100 * row.top1_low, 100 * row.top1_high], color=colour, linewidth=0.8)
            axes.plot(row.bytes, 100 * row.top1, color=colour, marker=markers[row.scheme], markersize=3.5)
    axes.set(xlabel="Bytes sent for each image", ylabel="Top-1 accuracy (%)", xlim=(0, None))
    axes.grid(linewidth=0.4, alpha=0.5)
    figure.legend(handles=keys, loc="outside lower center", frameon=False, ncols=2)
    return figure


def _recalls(run: str, rows: list[ClassRow]) -> Figure:
    worst = sorted(rows, key=lambda row: row.recall)[:_CLASSES_DRAWN]
    figure = Figure(figsize=(3.5, 0.8 + 0.105 * len(worst)), layout="constrained")
    axes = figure.subplots()
    axes.plot([100 * row.recall for row in worst], range(len(worst)), "o", color=COLOURS[0], markersize=3)
    axes.set_yticks(range(len(worst)), [row.name[:32] for row in worst], fontsize=6)
    axes.set(xlabel="Recall (%)", ylim=(len(worst) - 0.5, -0.5))
    axes.grid(linewidth=0.4, alpha=0.5)
    axes.set_title(textwrap.fill(f"{run}: {len(worst)} of {len(rows)} classes, worst first", 45), fontsize=6.5)
    return figure


def figures(folders: Mapping[str, Workdir]) -> Iterator[tuple[str, Figure]]:
    yield (
        "bytes",
        _bytes({run: results.first_split(results.read(folder.results, Row)) for run, folder in folders.items()}),
    )
    for index, (run, folder) in enumerate(folders.items(), 1):
        if rows := _by_class(folder):
            yield f"classes-{index}" if len(folders) > 1 else "classes", _recalls(run, rows)
