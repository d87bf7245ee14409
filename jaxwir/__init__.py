"""Wireless image recognition in JAX. docs/python.md describes this interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxwir.config import load_config
    from jaxwir.errors import JaxwirError
    from jaxwir.experiment import open_run, run
    from jaxwir.report.page import write_report
    from jaxwir.systems.e2e.profiling import profile
    from jaxwir.trained import Run

__all__ = ["JaxwirError", "Run", "load_config", "open_run", "profile", "run", "write_report"]
__version__ = "0.2.0"

# Imported on first use, so that `--help` and `report` do not wait for JAX.
_HOMES = {
    "JaxwirError": "errors",
    "Run": "trained",
    "load_config": "config",
    "open_run": "experiment",
    "profile": "systems.e2e.profiling",
    "run": "experiment",
    "write_report": "report.page",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxwir' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxwir.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
