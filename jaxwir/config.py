"""Loading, overriding and checking a config. Below this layer a config is a plain dictionary."""

import ast
import difflib
import json
import numbers
import os
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxwir import plugins
from jaxwir.errors import JaxwirError, suggest
from jaxwir.schemas import SCHEMAS, Schema, Settings

DEFAULT_SYSTEM = "e2e"


def _schema(settings: Mapping[str, Any]) -> Schema:
    system = settings.get("system", DEFAULT_SYSTEM)
    if not (isinstance(system, str) and system in SCHEMAS):
        raise JaxwirError(f"there is no system {system!r}; {suggest(str(system), SCHEMAS)}")
    return SCHEMAS[system]


def stage(
    epochs: float, batch_size: int, optimizer: str, learning_rate: float, weight_decay: float, schedule: str = "linear"
) -> Settings:
    """The fields of one entry of `config.stages`."""
    return {
        "epochs": float(epochs),
        "batch_size": batch_size,
        "optimizer": optimizer,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "schedule": schedule,
    }


def flatten(settings: Mapping[str, Any]) -> Settings:
    """Every field under its dotted name."""
    flat = {}
    for name, value in settings.items():
        inner = flatten(value) if isinstance(value, Mapping) and value else {"": value}
        flat.update({f"{name}.{rest}".rstrip("."): leaf for rest, leaf in inner.items()})
    return flat


def _require_known(schema: Schema, field: str) -> None:
    kind, _, option = field.partition(".")
    if field not in schema.fields and not (kind in schema.parts and option):  # a part's signature checks its options
        same_leaf = [known for known in schema.fields if known.split(".")[-1] == field.split(".")[-1]]
        nearest = difflib.get_close_matches(field, same_leaf or schema.fields, n=1, cutoff=0)[0]
        raise JaxwirError(f"the config has no field {field!r}; did you mean {nearest!r}?")


def _check_field(schema: Schema, field: str, value: Any) -> None:
    _require_known(schema, field)
    if field in schema.fields:
        kind, holds, words = schema.fields[field]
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
    settings = {"system": DEFAULT_SYSTEM} | json.loads(json.dumps(ConfigDict(config).to_dict(), default=_plain))
    schema, flat = _schema(settings), flatten(settings)
    for field, value in flat.items():
        _check_field(schema, field, value)
    if missing := schema.fields.keys() - flat.keys():
        raise JaxwirError(f"the config lacks {min(missing)}; start from a preset of configs/{settings['system']}.py")
    schema.complete(settings)
    for kind in schema.parts:
        settings[kind]["name"] = plugins.full_name(kind, settings[kind]["name"])
    return settings


def with_defaults(settings: Settings) -> Settings:
    """The settings with each part's options spelt out, so that a run outlasts a change of some default."""
    resolved = dict(settings)
    for kind in _schema(settings).parts:
        defaults = plugins.defaults(plugins.resolve(kind, settings[kind]["name"]))
        plain = {name: value for name, value in defaults.items() if isinstance(value, int | float | str)}
        resolved[kind] = {"name": None} | plain | settings[kind]
    return resolved


def _parse(schema: Schema, field: str, value: Any) -> Any:
    """Text from a command line as the value that it spells. A list needs no brackets."""
    kind = schema.fields[field][0] if field in schema.fields else None
    if not isinstance(value, str) or kind in (str, object):
        return value
    try:
        if kind is list:
            return ast.literal_eval(f"[{value.strip('[]() ')}]")
        return ast.literal_eval(value.title() if value.lower() in ("true", "false") else value)
    except (ValueError, SyntaxError):
        return value


def override(config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """A copy with these dotted fields changed. A part given another name loses the options that it cannot take."""
    settings = ConfigDict(config).to_dict()
    schema = _schema(settings)
    for field, value in sorted(overrides.items(), key=lambda item: not item[0].endswith(".name")):
        _require_known(schema, field)
        *path, leaf = field.split(".")
        section = settings
        for name in path:
            section = section.setdefault(name, {})
        section[leaf] = _parse(schema, field, value)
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
