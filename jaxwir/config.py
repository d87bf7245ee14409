"""Loading, overriding and checking a config. Below this layer a config is a plain dictionary."""

import ast
import difflib
import json
import math
import numbers
import os
import re
import runpy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxwir import plugins, snr
from jaxwir.errors import JaxwirError, suggest

Settings = dict[str, Any]

MOST_SYMBOLS = 4096

# A field's type, the test of its value, and that test in words.
_Rule = tuple[type, Callable[[Any], object], str]


def _between(kind: type, low: float, high: float = math.inf) -> _Rule:
    noun = "a whole number" if kind is int else "a number"
    bounds = f"from {low:,} to {high:,}" if high < math.inf else f"of {low:,} or more"
    return kind, lambda value: low <= value <= high and math.isfinite(value), f"{noun} {bounds}"


def _one_of(*choices: str) -> _Rule:
    return str, lambda value: value in choices, f"one of {', '.join(choices)}"


_STAGE = {
    "epochs": _between(float, 0),
    "batch_size": _between(int, 2, 65_536),
    "optimizer": _one_of("sgd", "adamw", "muon"),
    "learning_rate": _between(float, 0),
    "weight_decay": _between(float, 0),
    "schedule": _one_of("step", "linear"),
}
STAGES = ("backbone", "codec", "joint")
_FIELDS: dict[str, _Rule] = {
    "name": (str, re.compile(r"\w[\w.+-]*").fullmatch, "letters, digits, dots and dashes"),
    "seed": _between(int, 0, 2**31 - 1),
    "precision": _one_of("auto", "float32", "bfloat16"),
    "checkpoint_every_s": _between(float, 0),
    "data.source": (str, bool, "a path, tfds:NAME or module:function"),
    "data.image_size": _between(int, 8, 1024),
    "data.validation_fraction": _between(float, 0.001, 0.5),
    "data.test_fraction": _between(float, 0.001, 0.5),
    "augment.shift": _between(int, 0, 1024),
    "augment.flip": (bool, lambda _: True, "true or false"),
    "augment.cutmix": _between(float, 0, 1),
    "cut": _between(int, 1),
    "symbols": _between(int, 1, MOST_SYMBOLS),
    "train_snr_db": (object, snr.interval, ""),
    "label_smoothing": _between(float, 0, 0.9),
    "sweep.snr_db": (object, snr.points, ""),
    "sweep.draws": _between(int, 1, 1000),
    "sweep.estimator": _one_of("auto", "draw"),
    **{f"{kind}.name": (str, bool, "module:attribute") for kind in plugins.BUILT_IN},
    **{f"stages.{stage}.{field}": rule for stage in STAGES for field, rule in _STAGE.items()},
}


def flatten(settings: Mapping[str, Any]) -> Settings:
    """Every field under its dotted name."""
    flat = {}
    for name, value in settings.items():
        inner = flatten(value) if isinstance(value, Mapping) and value else {"": value}
        flat.update({f"{name}.{rest}".rstrip("."): leaf for rest, leaf in inner.items()})
    return flat


def _is_option(field: str) -> bool:
    """Whether a field belongs to a part, whose signature then checks it."""
    kind, _, option = field.partition(".")
    return kind in plugins.BUILT_IN and option not in ("", "name")


def _require_known(field: str) -> None:
    if field not in _FIELDS and not _is_option(field):
        same_leaf = [known for known in _FIELDS if known.split(".")[-1] == field.split(".")[-1]]
        nearest = difflib.get_close_matches(field, same_leaf or _FIELDS, n=1, cutoff=0)[0]
        raise JaxwirError(f"the config has no field {field!r}; did you mean {nearest!r}?")


def check_field(field: str, value: Any) -> None:
    _require_known(field)
    if field in _FIELDS:
        kind, holds, words = _FIELDS[field]
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        typed = is_number and isinstance(value, kind | int) if kind in (int, float) else isinstance(value, kind)
        if not (typed and holds(value)):
            raise JaxwirError(f"{field} must be {words}, not {value!r}")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") or isinstance(value, range):
        return value.tolist() if hasattr(value, "tolist") else list(value)
    raise JaxwirError(f"a config holds numbers, text and lists, not {value!r}; name code as 'module:attribute'")


def check(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """A config as the plain dictionary that a workdir records, once every field is known to be right."""
    settings = json.loads(json.dumps(ConfigDict(config).to_dict(), default=_plain))
    flat = flatten(settings)
    for field, value in flat.items():
        check_field(field, value)
    if missing := _FIELDS.keys() - flat.keys():
        raise JaxwirError(f"the config lacks {min(missing)}; start from a preset of configs/e2e.py")
    if not (flat["stages.codec.epochs"] or flat["stages.joint.epochs"]):
        raise JaxwirError("stages.codec.epochs and stages.joint.epochs are both 0, so the codec would never be trained")
    settings["train_snr_db"] = list(snr.interval(settings["train_snr_db"]))
    for kind in plugins.BUILT_IN:
        settings[kind]["name"] = plugins.full_name(kind, settings[kind]["name"])
    return settings


def with_defaults(settings: Settings) -> Settings:
    """The settings with each part's options spelt out, so that a run outlasts a change of some default."""
    resolved = dict(settings)
    for kind in plugins.BUILT_IN:
        defaults = plugins.defaults(plugins.resolve(kind, settings[kind]["name"]))
        plain = {name: value for name, value in defaults.items() if isinstance(value, int | float | str)}
        resolved[kind] = {"name": None} | plain | settings[kind]
    return resolved


def _parse(field: str, value: Any) -> Any:
    """Text from a command line as the value that it spells."""
    if not isinstance(value, str) or (field in _FIELDS and _FIELDS[field][0] in (str, object)):
        return value
    try:
        return ast.literal_eval(value.title() if value.lower() in ("true", "false") else value)
    except (ValueError, SyntaxError):
        return value


def override(config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """A copy with these dotted fields changed. A part given another name loses the options that it cannot take."""
    settings = ConfigDict(config).to_dict()
    for field, value in sorted(overrides.items(), key=lambda item: not item[0].endswith(".name")):
        _require_known(field)
        *path, leaf = field.split(".")
        section = settings
        for name in path:
            section = section.setdefault(name, {})
        section[leaf] = _parse(field, value)
        if leaf == "name" and len(path) == 1:
            part = plugins.resolve(path[0], plugins.full_name(path[0], value))
            settings[path[0]] = {k: v for k, v in section.items() if k == "name" or plugins.takes(part, k)}
    return ConfigDict(settings, type_safe=False)


def _find(name: str) -> Path:
    """A config file. `configs/NAME.py` and a bare `NAME` also find those that ship with jaxwir."""
    path, package = Path(name).expanduser(), Path(__file__).parent
    if path.is_file():
        return path
    # A wheel has them inside the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    shipped = {file.stem: file for file in folder.glob("[!_]*.py")}
    if str(path.parent) in (".", "configs") and path.stem in shipped:
        return shipped[path.stem]
    raise JaxwirError(f"there is no config file {name!r}; {suggest(name, (f'configs/{n}.py' for n in shipped))}")


def load_config(name: str | os.PathLike[str] = "e2e", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config that `FILE` or `FILE:PRESET` defines through its `get_config`, with dotted fields overridden."""
    file, preset = re.fullmatch(r"(.*?)(?::([\w-]+))?", os.fspath(name), re.DOTALL).groups()  # type: ignore[union-attr]
    path = _find(file)
    with plugins.blamed_on(f"the config {path}"):
        module = runpy.run_path(str(path))
        if preset and preset not in module.get("PRESETS", [preset]):
            raise JaxwirError(f"{file} has no preset {preset!r}; {suggest(preset, module['PRESETS'])}")
        config = ConfigDict(module["get_config"](preset) if preset else module["get_config"]())
    return override(config, overrides or {})
