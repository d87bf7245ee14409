"""Result rows grouped into named curves, and those curves as a table."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxwir.config import Settings, plugins
from jaxwir.report.tables import Table
from jaxwir.systems.e2e.report.rows import Row


class Curve(NamedTuple):
    """One scheme of one run, over one channel and one split."""

    run: str
    model: str
    rows: list[Row]

    @property
    def first(self) -> Row:
        return self.rows[0]

    @property
    def scheme(self) -> str:
        row = self.first
        if row.scheme == "e2e":
            kinds = {r.training for r in self.rows}
            kind = "fixed" if len(kinds) > 1 else row.training
            return f"{self.model}, {kind} training SNR ({row.train_snr_db} dB)"
        return {"label": "Classify on the device, send the label", "unsplit": "Unsplit network, no channel"}[row.scheme]

    @property
    def conditions(self) -> tuple[str, str, str]:
        return self.first.channel, f"B = {self.first.symbols}", f"{self.first.images:,} {self.first.split} images"

    @property
    def setting(self) -> str:
        return "; ".join(self.conditions)


def model_name(config: Settings) -> str:
    """The paper's name is kept for the paper's backbone and codec. A plug-in goes by its import path."""
    backbone, codec = (plugins.title(kind, {"name": config[kind]["name"]}) for kind in ("backbone", "codec"))
    if backbone == "PyramidNet" and config["backbone"].get("excite", True):
        backbone = "SE-PyramidNet"
    return "E2E-WIR-P" if (backbone, codec) == ("SE-PyramidNet", "gdn") else f"{backbone} with the {codec} codec"


def group(run: str, config: Settings, rows: Iterable[Row]) -> list[Curve]:
    curves: dict[tuple[str, str, str], list[Row]] = {}
    for row in rows:
        curves.setdefault((row.split, row.channel, row.scheme), []).append(row)
    return [Curve(run, model_name(config), sorted(rows, key=lambda row: row.snr_db)) for rows in curves.values()]


def tables(curves: Sequence[Curve]) -> list[Table]:
    """For each curve of the system: its accuracy by SNR in per cent, beside its baselines' top-1."""
    found = []
    for curve in (curve for curve in curves if curve.first.scheme == "e2e"):
        rivals = [c for c in curves if (c.run, c.setting) == (curve.run, curve.setting) and c is not curve]
        top1 = [{row.snr_db: f"{100 * row.top1:.1f}" for row in rival.rows} for rival in rivals]
        header = ["SNR (dB)", "top-1 %", "95% interval", "top-5 %", *(f"{c.first.scheme} top-1 %" for c in rivals)]
        rows = [
            [
                f"{row.snr_db:g}",
                f"{100 * row.top1:.1f}",
                f"{100 * row.top1_low:.1f} to {100 * row.top1_high:.1f}",
                f"{100 * row.top5:.1f}",
                *(rival.get(row.snr_db, "") for rival in top1),
            ]
            for row in curve.rows
        ]
        found.append(Table(f"{curve.run}: {curve.scheme}; {curve.setting}", header, rows))
    return found
