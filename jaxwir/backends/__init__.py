"""Faster forms of the networks in `nn`: one set for accelerators, and one for CPUs.

A form is a subclass of a plain module that computes the same function of the same weights. Its `freeze`, if it
has one, replaces those weights by whatever inference reads. Forms exist only while a model runs, and are never saved.
"""

import contextlib
import contextvars
import importlib
import os
from collections.abc import Iterable, Iterator
from typing import Literal, cast, get_args

import jax
from flax import nnx

from jaxwir.backends.cpu.relayout import relaid
from jaxwir.errors import JaxwirError

__all__ = ["Name", "convert", "current", "relaid", "using"]

Name = Literal["plain", "accelerator", "cpu"]

_chosen: contextvars.ContextVar[Name | None] = contextvars.ContextVar("backend", default=None)


def current() -> Name:
    """That of `using`, or else that of JAXWIR_BACKEND, or else the device's own."""
    name = _chosen.get() or os.environ.get("JAXWIR_BACKEND")
    if name and name not in get_args(Name):
        raise JaxwirError(f"JAXWIR_BACKEND must be plain, accelerator or cpu, not {name!r}")
    return cast(Name, name or ("cpu" if jax.default_backend() == "cpu" else "accelerator"))


@contextlib.contextmanager
def using(name: Name) -> Iterator[None]:
    """Models that are converted in this context take this backend's forms. Any form runs on any device."""
    token = _chosen.set(name)
    try:
        yield
    finally:
        _chosen.reset(token)


def _is_as_built(network: nnx.Module) -> bool:
    """A form knows nothing of layers that a user has put into one of jaxwir's networks."""
    kinds = {type(module) for _, module in nnx.iter_modules(network)} - {nnx.List, nnx.Linear, nnx.Conv}
    return all(kind.__module__.startswith("jaxwir.nn.") for kind in kinds)


def convert(model: nnx.Module, frozen: Iterable[nnx.Module] = ()) -> None:
    """Give the model's modules their forms, in place. The `frozen` parts go into inference mode for good."""
    forms = {} if current() == "plain" else importlib.import_module(f"jaxwir.backends.{current()}.forms").FORMS
    parts = list(frozen)
    for part in parts:
        part.eval()
    frozen_ids = {id(module) for part in parts for _, module in nnx.iter_modules(part)}
    done: set[tuple] = set()  # the paths of forms that never call the modules inside them
    for path, module in sorted(nnx.iter_modules(model), key=lambda item: len(item[0])):
        form = forms.get(type(module))
        if form and not any(path[:end] in done for end in range(len(path))) and _is_as_built(module):
            module.__class__ = form
            if id(module) in frozen_ids and hasattr(module, "freeze"):
                module.freeze()
            if not getattr(form, "CALLS_ITS_LAYERS", False):
                done.add(path)
