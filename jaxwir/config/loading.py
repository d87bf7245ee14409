"""Loading, overriding and checking a config. Systems read it as typed settings, and workdirs record a dictionary."""

import ast
import copy
import difflib
import importlib
import inspect
import json
import numbers
import os
import re
import runpy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from jaxwir.config import plugins
from jaxwir.config.rules import Schema, Settings, read
from jaxwir.errors import JaxwirError, blamed_on, suggest
from jaxwir.io import files

DEFAULT_SYSTEM = "e2e"
SYSTEMS = {name: f"jaxwir.systems.{name}" for name in ("e2e", "uav", "mec")} | {"study": "jaxwir.study"}
"""Each system's package. It has the modules `settings`, `run` and `report.contents`."""


def _schema(settings: Mapping[str, Any]) -> Schema:
    system = settings.get("system", DEFAULT_SYSTEM)
    if not (isinstance(system, str) and system in SYSTEMS):
        raise JaxwirError(f"there is no system {system!r}; {suggest(str(system), SYSTEMS)}")
    return importlib.import_module(f"{SYSTEMS[system]}.settings").SCHEMA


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


def _pattern(schema: Schema, field: str) -> str:
    """The field as the schema spells it."""
    section, *rest = field.split(".")
    return ".".join([section, "*", *rest[1:]]) if rest and section in schema.entries else field


def _plugin_of(schema: Schema, field: str) -> str | None:
    """The kind of plug-in whose section holds this field."""
    owners = (path for path in schema.plugins if _pattern(schema, field).startswith(f"{path}."))
    return next((path.removesuffix("s.*") for path in owners), None)


def plugin_sections(settings: Mapping[str, Any]) -> Iterator[tuple[str, Settings]]:
    """Each section that names a plug-in, with its kind."""
    for path in _schema(settings).plugins:
        section = settings[path.removesuffix(".*")]
        yield from ((path.removesuffix("s.*"), one) for one in (section.values() if "*" in path else [section]))


def _require_known(schema: Schema, field: str) -> None:
    if _pattern(schema, field) not in schema.fields and not _plugin_of(schema, field):  # a signature checks its options
        words = field.split(".")
        known = [name.replace("*", words[1] if len(words) > 1 else "NAME") for name in schema.fields]
        same_leaf = [name for name in known if name.split(".")[-1] == words[-1]]
        nearest = difflib.get_close_matches(field, same_leaf or known, n=1, cutoff=0)[0]
        raise JaxwirError(f"the config has no field {field!r}; did you mean {nearest!r}?")


def _check_field(schema: Schema, field: str, value: Any) -> None:
    _require_known(schema, field)
    if rule := schema.fields.get(_pattern(schema, field)):
        holds, words, kind = rule
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        typed = is_number and isinstance(value, kind | int) if kind in (int, float) else isinstance(value, kind)
        if not (typed and holds(value)):
            raise JaxwirError(f"{field} must be {words}, not {value!r}")


def _complete_entries(schema: Schema, settings: Settings) -> None:
    """Check the names that the user chose, and give their entries the fields that may be left out."""
    for section in schema.entries:
        for name, entry in settings.get(section, {}).items():
            if not re.fullmatch(r"[a-z0-9_]{1,40}", name):  # it becomes a part of files' names
                raise JaxwirError(f"a name in {section} takes up to 40 of a to z, 0 to 9 and _, not {name!r}")
            settings[section][name] = schema.defaults(section) | entry


def _required(schema: Schema, settings: Settings) -> Iterator[str]:
    for field in schema.fields:
        names = settings.get(field.partition(".")[0]) or ["NAME"] if "*" in field else [""]
        yield from (field.replace("*", name) for name in names)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist") or isinstance(value, range):
        return value.tolist() if hasattr(value, "tolist") else list(value)
    raise JaxwirError(f"a config holds numbers, text and lists, not {value!r}; name code as 'module:attribute'")


def typed(settings: Settings) -> Any:
    """Checked settings as their system's frozen dataclass."""
    return read(_schema(settings).kind, settings)


def check(config: ConfigDict | Mapping[str, Any]) -> Settings:
    """A config as the plain dictionary that a workdir records, once every field is known to be right."""
    settings = {"system": DEFAULT_SYSTEM} | json.loads(json.dumps(ConfigDict(config).to_dict(), default=_plain))
    schema = _schema(settings)
    for field, value in flatten(settings).items():
        _check_field(schema, field, value)
    _complete_entries(schema, settings)
    if missing := set(_required(schema, settings)) - flatten(settings).keys():
        raise JaxwirError(f"the config lacks {min(missing)}; start from a preset of configs/{settings['system']}.py")
    schema.kind.settle(settings)
    typed(settings).check()
    for kind, section in plugin_sections(settings):
        section["name"] = plugins.full_name(kind, section["name"])
    return settings


def defaults(kind: str, name: str) -> Settings:
    """A plug-in's options that have a plain default."""
    found = plugins.defaults(plugins.resolve(kind, name))
    return {option: value for option, value in found.items() if isinstance(value, int | float | str)}


def with_defaults(settings: Settings) -> Settings:
    """The settings with each plug-in's options spelt out, so that a run outlasts a change of some default."""
    resolved = copy.deepcopy(settings)
    for kind, section in plugin_sections(resolved):
        section.update(defaults(kind, section["name"]) | section)
    return resolved


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def _parse(schema: Schema, field: str, value: Any) -> Any:
    """Text from a command line as the value that it spells. A list needs no brackets, and its words no quotes."""
    rule = schema.fields.get(_pattern(schema, field))
    kind = rule and rule.kind
    if not isinstance(value, str) or kind in (str, object):
        return value
    if kind is list:
        return [_literal(item.strip()) for item in value.strip("[](), ").split(",") if item.strip()]
    return _literal(value)


def override(config: ConfigDict | Mapping[str, Any], overrides: Mapping[str, Any]) -> ConfigDict:
    """A copy with these dotted fields changed. A plug-in given another name loses the options that it cannot take."""
    settings = ConfigDict(config).to_dict()
    schema = _schema(settings)
    for field, value in sorted(overrides.items(), key=lambda item: not item[0].endswith(".name")):
        *path, leaf = field.split(".")
        if ".".join(path) in schema.entries and value in ("", None):
            if settings[path[0]].pop(leaf, None) is None:
                raise JaxwirError(f"there is no {field} to remove; {suggest(leaf, settings[path[0]])}")
            continue
        _require_known(schema, field)
        section = settings
        for name in path:
            section = section.setdefault(name, {})
        section[leaf] = _parse(schema, field, value)
        if leaf == "name" and _pattern(schema, field) in schema.fields and (kind := _plugin_of(schema, field)):
            plugin = plugins.resolve(kind, plugins.full_name(kind, value))
            for option in [k for k in section if k != "name" and not plugins.takes(plugin, k)]:
                del section[option]
    return ConfigDict(settings, type_safe=False)


def _find(name: str) -> Path:
    """A config file. `configs/NAME.py` and a bare `NAME` also find those that ship with jaxwir."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    shipped = {file.stem: file for file in files.shipped("configs").glob("[!_]*.py")}
    if str(path.parent) in (".", "configs") and path.stem in shipped:
        return shipped[path.stem]
    raise JaxwirError(f"there is no config file {name!r}; {suggest(name, (f'configs/{n}.py' for n in shipped))}")


def split_name(name: str) -> tuple[str, str]:
    """The file and the preset, if any, of `FILE:PRESET`."""
    file, colon, preset = name.rpartition(":")
    return (file, preset) if colon and re.fullmatch(r"[\w-]+", preset) else (name, "")


def load_config(name: str | os.PathLike[str] = "e2e", overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config that `FILE` or `FILE:PRESET` defines through its `get_config`, with dotted fields overridden."""
    file, preset = split_name(os.fspath(name))
    path = _find(file)
    with blamed_on(f"the config {path}"):
        module = runpy.run_path(str(path))
        if "get_config" not in module:
            raise JaxwirError(f"{file} is not a config, since it defines no get_config()")
        presets = module.get("PRESETS", [preset] if inspect.signature(module["get_config"]).parameters else [])
        if preset and preset not in presets:
            raise JaxwirError(f"{file} has no preset {preset!r}; {suggest(preset, presets)}")
        config = ConfigDict(module["get_config"](preset) if preset else module["get_config"]())
    return override(config, overrides or {})
