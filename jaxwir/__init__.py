"""Wireless image recognition in JAX. docs/python.md describes this interface."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxwir.errors import JaxwirError
    from jaxwir.experiment import dry_run, open_run, profile, run
    from jaxwir.runs.page import write_report
    from jaxwir.runs.trained import Run
    from jaxwir.runs.workdir import load_config
    from jaxwir.serving.bundle import open_bundle
    from jaxwir.serving.exporting import export
    from jaxwir.serving.index import open_index
    from jaxwir.serving.indexing import update_index
    from jaxwir.serving.jobs import classify
    from jaxwir.serving.pilot import Pilot
    from jaxwir.serving.server import serve

__all__ = [
    "JaxwirError",
    "Pilot",
    "Run",
    "classify",
    "dry_run",
    "export",
    "load_config",
    "open_bundle",
    "open_index",
    "open_run",
    "profile",
    "run",
    "serve",
    "tune",
    "update_index",
    "write_report",
]
__version__ = "0.6.0"

# Imported on first use, so that `--help` and `report` do not wait for JAX.
_HOMES = {
    "JaxwirError": "errors",
    "Run": "runs.trained",
    "load_config": "runs.workdir",
    "Pilot": "serving.pilot",
    "classify": "serving.jobs",
    "export": "serving.exporting",
    "open_bundle": "serving.bundle",
    "open_index": "serving.index",
    "serve": "serving.server",
    "update_index": "serving.indexing",
    "dry_run": "experiment",
    "open_run": "experiment",
    "profile": "experiment",
    "run": "experiment",
    "write_report": "runs.page",
}


def tune() -> None:
    """Tune this whole process as the command line does: CPU devices, XLA's flags, its cache, and glibc's allocator.

    Call it before JAX's first computation. Nothing else in the library changes these settings.
    """
    from jaxwir.runtime import devices

    devices.prepare()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jaxwir' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxwir.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
