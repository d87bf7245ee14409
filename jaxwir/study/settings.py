"""The fields of a study."""

from collections.abc import Iterable
from typing import Any, Final

from jaxwir.config import snr
from jaxwir.config.rules import FLAG, Rule, Settings, between, list_of, one_of, schema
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


def _complete(settings: Settings) -> None:
    schemes, figures = settings["schemes"], settings["figures"]
    for stage in ("backbone", "codec"):
        if not settings["stages"][stage]["epochs"]:
            raise JaxwirError(f"stages.{stage}.epochs is 0, and a study's cells share that stage")
    if taken := (settings["codecs"].keys() & BASELINES) | (figures.keys() & {TABLE}):
        raise JaxwirError(f"the name {min(taken)!r} is jaxwir's own; give that codec or figure another")
    for key, scheme in schemes.items():
        scheme["title"] = scheme["title"] or key
        _require_among(f"schemes.{key}.backbone", scheme["backbone"], settings["backbones"])
        _require_among(f"schemes.{key}.codec", scheme["codec"], [*settings["codecs"], *BASELINES])
        if (scheme["codec"] in BASELINES) == bool(scheme["cut"]):
            raise JaxwirError(f"schemes.{key}.cut must be 0 for a baseline, and 1 or more for a codec")
    for field, section in (("table", settings["table"]), *((f"figures.{k}", figure) for k, figure in figures.items())):
        section["schemes"] = list(dict.fromkeys(section["schemes"]))
        for name in section["schemes"]:
            _require_among(f"{field}.schemes", name, schemes)
    for figure in figures.values():
        figure["snr_db"] = snr.points(figure["snr_db"], most=MOST_SNRS)
        figure["train_snr_db"], figure["symbols"] = _regimes(figure["train_snr_db"]), sorted(set(figure["symbols"]))
    settings["seeds"] = sorted(set(settings["seeds"]))


def _names(fewest: int) -> Rule:
    def holds(values: list) -> bool:
        return len(values) >= fewest and all(isinstance(value, str) for value in values)

    return list, holds, f"a list of {fewest} or more schemes' names"


_FIELDS: dict[str, Rule] = {
    "seeds": list_of(int, 0, 2**31 - 1, 100, fewest=1),
    "together": between(int, 1, 1024),
    "schemes.*.title": (str, lambda text: len(text) <= 200 and text.isprintable(), "one line of up to 200 letters"),
    "schemes.*.backbone": (str, bool, "one of the study's backbones"),
    "schemes.*.codec": (str, bool, "one of the study's codecs, or a baseline"),
    "schemes.*.cut": between(int, 0),
    "schemes.*.other_cuts": list_of(int, 1, 10_000, 200),
    "figures.*.x": one_of("snr_db", "symbols", "device_macs"),
    "figures.*.schemes": _names(1),
    "figures.*.symbols": list_of(int, 1, e2e.MOST_SYMBOLS, 64, fewest=1),
    "figures.*.snr_db": (object, snr.points, ""),
    "figures.*.train_snr_db": (object, _regimes, "matched, an SNR, low:high, or a list of those"),
    "figures.*.every_cut": FLAG,
    "table.schemes": _names(0),
    "table.symbols": between(int, 1, e2e.MOST_SYMBOLS),
    **{field: e2e.SCHEMA.fields[field] for field in ("augment.cutmix", "sweep.draws", "sweep.estimator")},
}
_DEFAULTS: dict[str, Settings] = {
    "schemes": {"title": "", "cut": 0, "other_cuts": []},
    "figures": {"train_snr_db": MATCHED, "every_cut": False},
}

SCHEMA = schema(_FIELDS, ("backbones.*", "codecs.*", "channel"), e2e.STAGES, _complete)._replace(defaults=_DEFAULTS)
del SCHEMA.fields["seed"]
