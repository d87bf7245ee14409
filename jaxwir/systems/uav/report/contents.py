"""What the page of uav runs holds: the paper's Table I and Figures 4 to 8, and the baselines that it leaves out."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from matplotlib.figure import Figure

from jaxwir.report.results import by_split, first_split
from jaxwir.report.tables import Table
from jaxwir.runs.workdir import Workdir
from jaxwir.systems.uav.report import charts, gallery
from jaxwir.systems.uav.report.rows import POLICIES, SIX, BudgetRow, CountRow, Examples, RateRow, Row, read

TEMPLATE = "systems/uav/report/page.html.jinja"

AnyRow = TypeVar("AnyRow", Row, BudgetRow, CountRow, RateRow)


def _accuracies(columns: Sequence[Sequence[Row | BudgetRow]]) -> list[list[str]]:
    """For columns of one row for each policy: every policy's accuracy, and the lead over the best of six."""
    found = [{row.policy: row for row in column} for column in columns]
    lines = [
        [f"{policy} top-1 %", *(f"{100 * each[policy].top1:.1f}" if policy in each else "" for each in found)]
        for policy in POLICIES
        if any(policy in each for each in found)
    ]
    best = [max((each[name] for name in SIX if name in each), key=lambda r: r.top1, default=None) for each in found]
    if any(best):
        lines.append(["lead on best of six", *(f"{100 * row.lead:+.1f}" if row else "" for row in best)])
        lines.append(
            ["its 95% interval", *(f"{100 * r.lead_low:.1f} to {100 * r.lead_high:.1f}" if r else "" for r in best)]
        )
    return lines


def _source(row: Row | BudgetRow | RateRow) -> str:
    return f"{row.images:,} {row.split} images"


def tables(run: str, _folder: Workdir, rows: Sequence[Row]) -> list[Table]:
    found = []
    for own in by_split(rows):
        if not (learned := sorted((row for row in own if row.policy == "learned"), key=lambda row: row.point)):
            continue
        lines = [
            ["rate (kbit/s)", *(f"{row.rate_bps // 1000:,.0f}" for row in learned)],
            ["all blocks' latency (s)", *(f"{row.whole_latency_s:.3g}" for row in learned)],
            ["blocks", *(f"{row.blocks:.2f}" for row in learned)],
            ["kbit", *(f"{row.bits / 1000:,.1f}" for row in learned)],
            ["latency (s)", *(f"{row.latency_s:.3g}" for row in learned)],
            *_accuracies([[row for row in own if row.point[:-1] == column.point[:-1]] for column in learned]),
        ]
        header = ["gain (dB)", *(f"{row.gain_db:g}" if row.gains == "fixed" else "fading" for row in learned)]
        found.append(Table(f"{run}: reward {own[0].reward}; {_source(own[0])}", header, lines))
    return found


def details(folders: Mapping[str, Workdir]) -> list[Table]:
    found = []
    for run, folder in folders.items():
        for own in by_split(read(folder, BudgetRow)):
            budgets = sorted({row.blocks for row in own})
            lines = _accuracies([[row for row in own if row.blocks == budget] for budget in budgets])
            found.append(Table(f"{run}: fixed budgets; {_source(own[0])}", ["blocks", *map(str, budgets)], lines))
        for rates in by_split(read(folder, RateRow)):
            header = ["sampling rate", "linear PSNR (dB)", "deep PSNR (dB)", "linear SSIM", "deep SSIM"]
            lines = [[f"{r.rate:g}", *(f"{x:.2f}" for x in r[1:3]), *(f"{x:.4f}" for x in r[3:5])] for r in rates]
            found.append(Table(f"{run}: reconstruction of whole images; {_source(rates[0])}", header, lines))
    return found


def _shown[AnyRow: (Row, BudgetRow, CountRow, RateRow)](folder: Workdir, kind: type[AnyRow]) -> list[AnyRow]:
    """Figures show the test images, or the validation images if only those were swept."""
    return sorted(first_split(read(folder, kind)), key=lambda row: row.point)


def figures(folders: Mapping[str, Workdir]) -> Iterator[tuple[str, Figure]]:
    by_gain = {run: [row for row in _shown(folder, Row) if row.gains == "fixed"] for run, folder in folders.items()}
    yield "gains", charts.by_gain(by_gain)
    for index, (run, folder) in enumerate(folders.items(), 1):
        suffix, title = (f"_{index}", run) if len(folders) > 1 else ("", "")
        if counts := _shown(folder, CountRow):
            yield f"counts{suffix}", charts.by_count(counts, title)
        if budgets := _shown(folder, BudgetRow):
            yield f"budgets{suffix}", charts.by_budget(budgets, title)
        if examples := Examples.read(folder):
            classes = folder.read()["data"]["classes"]
            yield f"reconstructions{suffix}", gallery.reconstructions(examples, classes, title)
            yield f"blocks{suffix}", gallery.blocks(examples, classes, title)
