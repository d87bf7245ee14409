"""What a schema is, the rules that its fields follow, and the fields that all systems share."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

Settings = dict[str, Any]

# A field's type, the test of its value, and that test in words.
Rule = tuple[type, Callable[[Any], object], str]


class Schema(NamedTuple):
    fields: dict[str, Rule]  # `*` stands for a name that the user chooses, such as a scheme's
    parts: tuple[str, ...]  # sections that name a plug-in; their other fields are its options
    complete: Callable[[Settings], None]  # checks the fields against each other, and settles their spelling
    defaults: Mapping[str, Settings] = {}  # for the entries of a section of chosen names


def between(kind: type, low: float, high: float = math.inf) -> Rule:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"from {low:,} to {high:,}" if high < math.inf else f"of {low:,} or more"
    return kind, lambda value: low <= value <= high and math.isfinite(value), f"{noun} {bounds}"


def one_of(*choices: str) -> Rule:
    return str, lambda value: value in choices, f"one of {', '.join(choices)}"


def list_of(kind: type, low: float, high: float, most: int, fewest: int = 0) -> Rule:
    def holds(values: list) -> bool:
        typed = all(type(value) in (kind, int) and low <= value <= high for value in values)
        return typed and fewest <= len(values) <= most

    count = f"{fewest or 'up'} to {most} {'whole ' * (kind is int)}numbers"
    return list, holds, f"a list of {count} from {low:,} to {high:,}"


FLAG: Rule = bool, lambda _: True, "true or false"
_STAGE = {
    "epochs": between(float, 0),
    "batch_size": between(int, 2, 65_536),
    "optimizer": one_of("sgd", "adam", "adamw", "muon"),
    "learning_rate": between(float, 0),
    "weight_decay": between(float, 0),
    "schedule": one_of("constant", "step", "linear"),
}


def schema(fields: dict[str, Rule], parts: tuple[str, ...], stages: Sequence[str], complete: Callable) -> Schema:
    shared: dict[str, Rule] = {
        "system": (str, bool, "a system's name"),
        "name": (str, re.compile(r"\w[\w.+-]*").fullmatch, "letters, digits, dots and dashes"),
        "seed": between(int, 0, 2**31 - 1),
        "precision": one_of("auto", "float32", "bfloat16"),
        "checkpoint_every_s": between(float, 0),
        "data.source": (str, bool, "a path, tfds:NAME or module:function"),
        "data.image_size": between(int, 8, 1024),
        "data.validation_fraction": between(float, 0.001, 0.5),
        "data.test_fraction": between(float, 0.001, 0.5),
        "augment.shift": between(int, 0, 1024),
        "augment.flip": FLAG,
        "label_smoothing": between(float, 0, 0.9),
        **{f"{kind}.name": (str, bool, "module:attribute") for kind in parts},
        **{f"stages.{stage}.{field}": rule for stage in stages for field, rule in _STAGE.items()},
    }
    return Schema(shared | fields, parts, complete)
