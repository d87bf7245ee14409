"""Plug-ins named by `"module:attribute"` strings. Built-in ones go the same way as a user's own."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from jaxwir.errors import JaxwirError, blamed_on, suggest

BUILT_IN = {
    "backbone": ("jaxwir.nn.backbones", "PyramidNet", "WideNet", "ResNet50", "VGG16"),
    "codec": ("jaxwir.nn.codecs", "gdn", "linear", "dense", "bottlenet", "deepjscc"),
    "channel": ("jaxwir.channels", "awgn", "rayleigh", "rician", "ofdm"),
    "classifier": ("jaxwir.nn.resnet", "ResNet"),
    "network": ("jaxwir.nn.cnns", "PaperCnn", "CompactCnn"),
    "reward": ("jaxwir.systems.uav.rewards", "reciprocal", "exponential"),
}
"""For each kind of plug-in, the module in which a name without a colon is looked up, and the plug-ins there."""

# jaxwir passes these itself, so they are not options.
_SUPPLIED = {"classes", "shape", "symbols", "dtype", "rngs"}


def full_name(kind: str, name: str) -> str:
    module, *own = BUILT_IN[kind]
    if ":" not in name and name not in own:
        raise JaxwirError(f"the {kind} {name!r} is neither built in nor a module:attribute; {suggest(name, own)}")
    return name if ":" in name else f"{module}:{name}"


def resolve(kind: str, name: str) -> Callable:
    # `python -m` puts the working folder on the path and a console script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with blamed_on(f"importing the {kind} {name!r}"):
        found = pkgutil.resolve_name(name)
    if not callable(found):
        raise JaxwirError(f"the {kind} {name!r} is not a function or a class")
    return found


def _parameters(function: Callable) -> Mapping[str, inspect.Parameter]:
    # Flax's metaclass hides a module's signature behind *args and **kwargs.
    return inspect.signature(function.__init__ if inspect.isclass(function) else function).parameters


def takes(function: Callable, option: str) -> bool:
    parameters = _parameters(function)
    return option in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def defaults(function: Callable) -> dict[str, Any]:
    """Each option that has a default, with that default."""
    parameters = _parameters(function).items()
    return {name: p.default for name, p in parameters if p.default is not p.empty and name not in _SUPPLIED}


def load(kind: str, section: Mapping[str, Any]) -> tuple[Callable, dict[str, Any]]:
    """The function that a config section names, and the section's other fields as its checked options."""
    function = resolve(kind, section["name"])
    known = defaults(function)
    options = {name: value for name, value in section.items() if name != "name"}
    for name, value in options.items():
        if name in _SUPPLIED or not takes(function, name):
            raise JaxwirError(f"{kind}.{name} is not an option of {section['name']}; {suggest(name, known)}")
        expected = type(known.get(name))
        if expected in (bool, int, float) and type(value) not in (expected, int if expected is float else expected):
            raise JaxwirError(f"{kind}.{name} must be of type {expected.__name__}, not {value!r}")
    return function, options


def build(kind: str, section: Mapping[str, Any], **supplied: Any) -> Any:
    """Call a plug-in's factory with its options, and with those of `supplied` that it asks for."""
    factory, options = load(kind, section)
    with blamed_on(f"building the {kind} {section['name']}"):
        return factory(**options, **{name: value for name, value in supplied.items() if takes(factory, name)})


def sizes(option: str, value: Any, most: int, least: int = 1) -> list[int]:
    """An option that is a short list of whole numbers. On a command line, a list of one looks like a number."""
    found = list(value) if isinstance(value, list | tuple) else [value]
    if not (0 < len(found) <= 8 and all(type(size) is int and least <= size <= most for size in found)):
        raise JaxwirError(f"the option {option} must be 1 to 8 whole numbers from {least} to {most:,}, not {value!r}")
    return found


def hashable(options: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Options in a form that `jit` can key on."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return tuple(sorted((name, frozen(value)) for name, value in options.items()))


def title(kind: str, section: Mapping[str, Any]) -> str:
    """A plug-in and its options in one line, such as "rayleigh, equalizer=zf"."""
    options = (f"{key}={str(value).removesuffix('.0')}" for key, value in sorted(section.items()) if key != "name")
    return ", ".join([section["name"].removeprefix(f"{BUILT_IN[kind][0]}:"), *options])
