"""The fields of each system's config, and the values that they may take."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

from jaxwir import snr
from jaxwir.errors import JaxwirError, suggest

Settings = dict[str, Any]

MOST_SYMBOLS = 4096
MOST_RATES = 8
MOST_STUDY_SNRS = 201

# A field's type, the test of its value, and that test in words.
Rule = tuple[type, Callable[[Any], object], str]


class Schema(NamedTuple):
    fields: dict[str, Rule]  # `*` stands for a name that the user chooses, such as a scheme's
    parts: tuple[str, ...]  # sections that name a plug-in; their other fields are its options
    complete: Callable[[Settings], None]  # checks the fields against each other, and settles their spelling
    defaults: Mapping[str, Settings] = {}  # for the entries of a section of chosen names


def _between(kind: type, low: float, high: float = math.inf) -> Rule:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"from {low:,} to {high:,}" if high < math.inf else f"of {low:,} or more"
    return kind, lambda value: low <= value <= high and math.isfinite(value), f"{noun} {bounds}"


def _one_of(*choices: str) -> Rule:
    return str, lambda value: value in choices, f"one of {', '.join(choices)}"


def _list_of(kind: type, low: float, high: float, most: int, fewest: int = 0) -> Rule:
    def holds(values: list) -> bool:
        typed = all(type(value) in (kind, int) and low <= value <= high for value in values)
        return typed and fewest <= len(values) <= most

    count = f"{fewest or 'up'} to {most} {'whole ' * (kind is int)}numbers"
    return list, holds, f"a list of {count} from {low:,} to {high:,}"


_FLAG: Rule = bool, lambda _: True, "true or false"
_WEIGHTS: Rule = str, lambda _: True, "hf:OWNER/NAME, a file, or empty"
_STAGE = {
    "epochs": _between(float, 0),
    "batch_size": _between(int, 2, 65_536),
    "optimizer": _one_of("sgd", "adam", "adamw", "muon"),
    "learning_rate": _between(float, 0),
    "weight_decay": _between(float, 0),
    "schedule": _one_of("constant", "step", "linear"),
}


def _schema(fields: dict[str, Rule], parts: tuple[str, ...], stages: Sequence[str], complete: Callable) -> Schema:
    shared: dict[str, Rule] = {
        "system": (str, bool, "a system's name"),
        "name": (str, re.compile(r"\w[\w.+-]*").fullmatch, "letters, digits, dots and dashes"),
        "seed": _between(int, 0, 2**31 - 1),
        "precision": _one_of("auto", "float32", "bfloat16"),
        "checkpoint_every_s": _between(float, 0),
        "data.source": (str, bool, "a path, tfds:NAME or module:function"),
        "data.image_size": _between(int, 8, 1024),
        "data.validation_fraction": _between(float, 0.001, 0.5),
        "data.test_fraction": _between(float, 0.001, 0.5),
        "augment.shift": _between(int, 0, 1024),
        "augment.flip": _FLAG,
        "label_smoothing": _between(float, 0, 0.9),
        **{f"{kind}.name": (str, bool, "module:attribute") for kind in parts},
        **{f"stages.{stage}.{field}": rule for stage in stages for field, rule in _STAGE.items()},
    }
    return Schema(shared | fields, parts, complete)


def _complete_e2e(settings: Settings) -> None:
    if not (settings["stages"]["codec"]["epochs"] or settings["stages"]["joint"]["epochs"]):
        raise JaxwirError("stages.codec.epochs and stages.joint.epochs are both 0, so the codec would never be trained")
    settings["train_snr_db"] = list(snr.interval(settings["train_snr_db"]))


_E2E: dict[str, Rule] = {
    "augment.cutmix": _between(float, 0, 1),
    "cut": _between(int, 1),
    "symbols": _between(int, 1, MOST_SYMBOLS),
    "train_snr_db": (object, snr.interval, ""),
    "sweep.snr_db": (object, snr.points, ""),
    "sweep.draws": _between(int, 1, 1000),
    "sweep.estimator": _one_of("auto", "draw"),
}

_POLICY_STAGES = ("policy_image", "policy_gain", "policy_joint")


def _complete_uav(settings: Settings) -> None:
    size, link, stages = settings["data"]["image_size"], settings["link"], settings["stages"]
    for field, divisor in (("grid", settings["grid"]), ("sensing.cell", settings["sensing"]["cell"])):
        if size % divisor:
            step = math.lcm(settings["grid"], settings["sensing"]["cell"])
            nearest = max(round(size / step), -(-16 // step)) * step
            raise JaxwirError(f"{field}={divisor} does not divide data.image_size={size}; {nearest} would do")
    if settings["policy"]["image_size"] > size:
        raise JaxwirError(f"policy.image_size={settings['policy']['image_size']} is over data.image_size={size}")
    if link["nearest"] > link["farthest"]:
        raise JaxwirError(f"link.nearest={link['nearest']} is beyond link.farthest={link['farthest']}")
    if not stages["classifier"]["epochs"]:
        raise JaxwirError("stages.classifier.epochs is 0, so the classifier would never learn the classes")
    if not any(stages[name]["epochs"] for name in _POLICY_STAGES):
        raise JaxwirError("all three policy stages have 0 epochs, so the policy would never be trained")
    if settings["reinforce"]["guess_weight"] and not settings["policy"]["per_block"]:
        raise JaxwirError("only a policy with policy.per_block guesses the class; set reinforce.guess_weight=0")
    link["gains_db"] = snr.gains(link["gains_db"])


_UAV: dict[str, Rule] = {
    "data.image_size": _between(int, 16, 1024),
    "augment.rotate": _FLAG,
    "grid": _between(int, 2, 8),
    "sensing.rate": _between(float, 0.001, 1),
    "sensing.other_rates": _list_of(float, 0.001, 1, MOST_RATES),
    "sensing.cell": _between(int, 2, 32),
    "sensing.bits": _between(int, 1, 16),
    "sensing.stages": _between(int, 1, 64),
    "sensing.width": _between(int, 1, 256),
    "policy.image_size": _between(int, 8, 1024),
    "policy.units": _list_of(int, 1, 64, 6),
    "policy.width": _between(int, 1, 512),
    "policy.per_block": _FLAG,
    "pretrained.classifier": _WEIGHTS,
    "pretrained.policy": _WEIGHTS,
    "link.bandwidth_hz": _between(float, 1),
    "link.snr_at_0_db": _between(float, -100, 100),
    "link.gains_db": (object, snr.gains, ""),
    "link.train_on": _one_of("states", "fading"),
    "link.nearest": _between(float, 0.001, 1000),
    "link.farthest": _between(float, 0.001, 1000),
    "link.path_loss_exponent": _between(float, 0, 6),
    "reinforce.samples": _between(int, 1, 64),
    "reinforce.entropy": _between(float, 0),
    "reinforce.temperature": _between(float, 0),
    "reinforce.guess_weight": _between(float, 0),
    "sweep.gain_db": (object, snr.gains, ""),
    "sweep.budgets": _list_of(int, 1, 64, 64),
}


def _has_a_group(pattern: str) -> bool:
    try:
        return not pattern or re.compile(pattern).groups > 0
    except re.error:
        return False


def _complete_mec(settings: Settings) -> None:
    if not settings["stages"]["network"]["epochs"]:
        raise JaxwirError("stages.network.epochs is 0, so the network would never be trained")


_MEC: dict[str, Rule] = {
    "data.track": (str, _has_a_group, "empty, or a regular expression with a group"),
    "augment.cutmix": _between(float, 0, 1),
    "augment.warp": _between(float, 0, 1),
    "augment.blur": _between(float, 0, 64),
    "augment.light": _between(float, 0, 2),
    "features": _between(int, 2, 4096),
}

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


def _complete_study(settings: Settings) -> None:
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
        figure["snr_db"] = snr.points(figure["snr_db"], most=MOST_STUDY_SNRS)
        figure["train_snr_db"], figure["symbols"] = _regimes(figure["train_snr_db"]), sorted(set(figure["symbols"]))
    settings["seeds"] = sorted(set(settings["seeds"]))


def _study() -> Schema:
    names: Rule = list, lambda values: all(isinstance(value, str) for value in values), "a list of schemes' names"
    own: dict[str, Rule] = {
        "seeds": _list_of(int, 0, 2**31 - 1, 100, fewest=1),
        "together": _between(int, 1, 1024),
        "schemes.*.title": (
            str,
            lambda title: len(title) <= 200 and title.isprintable(),
            "one line of up to 200 letters",
        ),
        "schemes.*.backbone": (str, bool, "one of the study's backbones"),
        "schemes.*.codec": (str, bool, "one of the study's codecs, or a baseline"),
        "schemes.*.cut": _between(int, 0),
        "schemes.*.other_cuts": _list_of(int, 1, 10_000, 200),
        "figures.*.x": _one_of("snr_db", "symbols", "device_macs"),
        "figures.*.schemes": (list, lambda values: values and names[1](values), "a list of one or more schemes' names"),
        "figures.*.symbols": _list_of(int, 1, MOST_SYMBOLS, 64, fewest=1),
        "figures.*.snr_db": (object, snr.points, ""),
        "figures.*.train_snr_db": (object, _regimes, "matched, an SNR, low:high, or a list of those"),
        "figures.*.every_cut": _FLAG,
        "table.schemes": names,
        "table.symbols": _between(int, 1, MOST_SYMBOLS),
        **{field: _E2E[field] for field in ("augment.cutmix", "sweep.draws", "sweep.estimator")},
    }
    found = _schema(own, ("backbones.*", "codecs.*", "channel"), ("backbone", "codec", "joint"), _complete_study)
    del found.fields["seed"]
    defaults = {"title": "", "cut": 0, "other_cuts": []}, {"train_snr_db": MATCHED, "every_cut": False}
    return found._replace(defaults=dict(zip(("schemes", "figures"), defaults, strict=True)))


SCHEMAS = {
    "e2e": _schema(_E2E, ("backbone", "codec", "channel"), ("backbone", "codec", "joint"), _complete_e2e),
    "uav": _schema(
        _UAV,
        ("classifier", "reward"),
        ("sensing", "rates", "classifier", *_POLICY_STAGES, "sensing_again", "classifier_again"),
        _complete_uav,
    ),
    "mec": _schema(_MEC, ("network",), ("network",), _complete_mec),
    "study": _study(),
}
