"""The fields of a study."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Final, Literal

from jaxwir.config import rules, snr
from jaxwir.config.rules import Plugin, Rule, Section, Settings, between, list_of, read_by
from jaxwir.errors import JaxwirError, suggest
from jaxwir.systems.e2e import settings as e2e

MOST_SNRS = 201
BASELINES = ("unsplit", "label", "jpeg")
"""What a study's scheme may name in place of a codec."""
MATCHED: Final = "matched"
TABLE = "table1"


def _regimes(spec: Any) -> list[str]:
    """A figure's training SNRs, each as "matched", "15" or "-5:20"."""
    items = spec.strip("[]() ").split(",") if isinstance(spec, str) else spec if isinstance(spec, list) else [spec]
    found = (
        MATCHED
        if str(item).strip(" '\"").casefold() == MATCHED
        else ":".join(dict.fromkeys(f"{end + 0.0:g}" for end in snr.interval(item)))
        for item in items
    )
    return list(dict.fromkeys(found))


def _require_among(field: str, name: str, choices: Iterable[str]) -> None:
    if name not in choices:
        raise JaxwirError(f"{field} names {name!r}, which the study does not define; {suggest(name, choices)}")


def _names(fewest: int) -> Rule:
    def holds(values: list) -> bool:
        return len(values) >= fewest and all(isinstance(value, str) for value in values)

    return Rule(holds, f"a list of {fewest} or more schemes' names")


class Scheme(Section):
    backbone: Annotated[str, Rule(bool, "one of the study's backbones")]
    codec: Annotated[str, Rule(bool, "one of the study's codecs, or a baseline")]
    title: Annotated[str, Rule(lambda s: len(s) <= 200 and s.isprintable(), "one line of up to 200 letters")] = ""
    cut: Annotated[int, between(0)] = 0
    other_cuts: Annotated[tuple[int, ...], list_of(int, 1, 10_000, 200)] = ()


class Figure(Section):
    x: Literal["snr_db", "symbols", "device_macs"]
    schemes: Annotated[tuple[str, ...], _names(1)]
    symbols: Annotated[tuple[int, ...], list_of(int, 1, e2e.MOST_SYMBOLS, 64, fewest=1)]
    snr_db: Annotated[tuple[float, ...], read_by(snr.points)]
    train_snr_db: Annotated[tuple[str, ...], read_by(_regimes, "matched, an SNR, low:high, or a list of those")] = (
        MATCHED,
    )
    every_cut: bool = False


class Table(Section):
    schemes: Annotated[tuple[str, ...], _names(0)]
    symbols: Annotated[int, between(1, e2e.MOST_SYMBOLS)]


class StudySettings(rules.CommonSettings):
    augment: e2e.Augmentation
    seeds: Annotated[tuple[int, ...], list_of(int, 0, 2**31 - 1, 100, fewest=1)]
    together: Annotated[int, between(1, 1024)]
    backbones: Mapping[str, Plugin]
    codecs: Mapping[str, Plugin]
    channel: Plugin
    schemes: Mapping[str, Scheme]
    figures: Mapping[str, Figure]
    table: Table
    stages: e2e.Stages
    sweep: e2e.Estimation

    @staticmethod
    def settle(settings: Settings) -> None:
        for key, scheme in settings["schemes"].items():
            scheme["title"] = scheme["title"] or key
        for section in (settings["table"], *settings["figures"].values()):
            section["schemes"] = list(dict.fromkeys(section["schemes"]))
        for figure in settings["figures"].values():
            figure["snr_db"] = snr.points(figure["snr_db"], most=MOST_SNRS)
            figure["train_snr_db"], figure["symbols"] = _regimes(figure["train_snr_db"]), sorted(set(figure["symbols"]))
        settings["seeds"] = sorted(set(settings["seeds"]))

    def check(self) -> None:
        for name, stage in (("backbone", self.stages.backbone), ("codec", self.stages.codec)):
            if not stage.epochs:
                raise JaxwirError(f"stages.{name}.epochs is 0, and a study's cells share that stage")
        if taken := (self.codecs.keys() & BASELINES) | (self.figures.keys() & {TABLE}):
            raise JaxwirError(f"the name {min(taken)!r} is jaxwir's own; give that codec or figure another")
        for key, scheme in self.schemes.items():
            _require_among(f"schemes.{key}.backbone", scheme.backbone, self.backbones)
            _require_among(f"schemes.{key}.codec", scheme.codec, [*self.codecs, *BASELINES])
            if (scheme.codec in BASELINES) == bool(scheme.cut):
                raise JaxwirError(f"schemes.{key}.cut must be 0 for a baseline, and 1 or more for a codec")
        shown = {"table": self.table.schemes} | {f"figures.{key}": one.schemes for key, one in self.figures.items()}
        for field, names in shown.items():
            for name in names:
                _require_among(f"{field}.schemes", name, self.schemes)


SCHEMA = rules.Schema(StudySettings)
