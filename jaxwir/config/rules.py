"""Typed settings: sections whose annotations are also the rules for their fields, and the fields that systems share."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, dataclass_transform, get_args, get_origin

Settings = dict[str, Any]
"""A config as plain values, as `run.json` records it."""


class Rule(NamedTuple):
    """What a field is annotated with: the test of its value, and that test in words."""

    holds: Callable[[Any], object]
    words: str = ""
    kind: Any = None  # the value's type in a config, if the annotation does not tell


def between(low: float, high: float = math.inf) -> Rule:
    bounds = f"from {low:,} to {high:,}" if high < math.inf else f"of {low:,} or more"
    return Rule(lambda value: low <= value <= high and math.isfinite(value), bounds)


def list_of(kind: type, low: float, high: float, most: int, fewest: int = 0) -> Rule:
    def holds(values: list) -> bool:
        typed = all(type(value) in (kind, int) and low <= value <= high for value in values)
        return typed and fewest <= len(values) <= most

    count = f"{fewest or 'up'} to {most} {'whole ' * (kind is int)}numbers"
    return Rule(holds, f"a list of {count} from {low:,} to {high:,}")


def read_by(parse: Callable[[Any], object], words: str = "") -> Rule:
    """For a value with several spellings."""
    return Rule(parse, words, object)


Share = Annotated[float, between(0, 1)]
NonNegative = Annotated[float, between(0)]
Plugin = dict[str, Any]
"""A section that names a plug-in. Its other fields are options, which the plug-in's signature checks."""
_PLUGIN_NAME = Rule(bool, "module:attribute", str)


@dataclass_transform(frozen_default=True)
class Section:
    """Each subclass is a frozen dataclass. A field of type `Mapping` has entries whose names the user chooses."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True)


class Data(Section):
    source: Annotated[str, Rule(bool, "a path, tfds:NAME or module:function")]
    image_size: Annotated[int, between(8, 1024)]
    validation_fraction: Annotated[float, between(0.001, 0.5)]
    test_fraction: Annotated[float, between(0.001, 0.5)]


class Augmentation(Section):
    shift: Annotated[int, between(0, 1024)]
    flip: bool


class StageSettings(Section):
    epochs: NonNegative
    batch_size: Annotated[int, between(2, 65_536)]
    optimizer: Literal["sgd", "adam", "adamw", "muon"]
    learning_rate: NonNegative
    weight_decay: NonNegative
    schedule: Literal["constant", "step", "linear"]


class CommonSettings(Section):
    system: Annotated[str, Rule(bool, "a system's name")]
    name: Annotated[str, Rule(re.compile(r"\w[\w.+-]*").fullmatch, "letters, digits, dots and dashes")]
    precision: Literal["auto", "float32", "bfloat16"]
    checkpoint_every_s: NonNegative
    data: Data
    augment: Augmentation
    label_smoothing: Annotated[float, between(0, 0.9)]
    stages: Section  # of `StageSettings`

    @staticmethod
    def settle(settings: Settings) -> None:
        """Give the fields that have several spellings the one that is recorded."""

    def check(self) -> None:
        """Check the fields against each other."""


class RunSettings(CommonSettings):
    seed: Annotated[int, between(0, 2**31 - 1)]


def _is_section(hint: Any) -> bool:
    return isinstance(hint, type) and issubclass(hint, Section)


def _rules(hint: Any, path: str = "") -> Iterator[tuple[str, Rule]]:
    """Every field by its dotted name, in which `*` stands for a name that the user chooses."""
    if _is_section(hint):
        for field in dataclasses.fields(hint):
            yield from _rules(field.type, f"{path}.{field.name}".lstrip("."))
    elif get_origin(hint) is Mapping:
        yield from _rules(get_args(hint)[1], f"{path}.*")
    elif hint == Plugin:
        yield f"{path}.name", _PLUGIN_NAME
    elif get_origin(hint) is Literal:
        yield path, Rule(get_args(hint).__contains__, f"one of {', '.join(get_args(hint))}", str)
    elif hint is bool:
        yield path, Rule(lambda _: True, "true or false", bool)
    else:
        kind, rule = get_args(hint)
        noun = {int: "a whole number ", float: "a number "}.get(kind, "")
        yield path, Rule(rule.holds, noun + rule.words, rule.kind or (list if get_origin(kind) is tuple else kind))


def read(hint: Any, value: Any) -> Any:
    """Plain values as this type. Lists become tuples."""
    if _is_section(hint):
        return hint(**{field.name: read(field.type, value[field.name]) for field in dataclasses.fields(hint)})
    if get_origin(hint) is Mapping:
        return {name: read(get_args(hint)[1], entry) for name, entry in value.items()}
    return tuple(value) if isinstance(value, list) else value


class Schema:
    """What a system's settings allow in a config."""

    def __init__(self, kind: Any) -> None:
        self.kind, self.fields = kind, dict(_rules(kind))
        self.plugins = [field.removesuffix(".name") for field, rule in self.fields.items() if rule is _PLUGIN_NAME]
        self.entries = {f.name: get_args(f.type)[1] for f in dataclasses.fields(kind) if get_origin(f.type) is Mapping}
        """Each section of chosen names, with the type of its entries."""

    def defaults(self, section: str) -> Settings:
        fields = dataclasses.fields(self.entries[section]) if _is_section(self.entries[section]) else ()
        found = {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in found.items()}
