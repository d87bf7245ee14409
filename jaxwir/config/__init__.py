"""Configs: loading and checking them, and the plug-ins and SNRs that they name. Nothing here imports JAX."""

from jaxwir.config.loading import (
    SYSTEMS,
    check,
    defaults,
    flatten,
    load_config,
    override,
    plugin_sections,
    split_name,
    stage,
    typed,
    with_defaults,
)
from jaxwir.config.rules import Settings

__all__ = [
    "SYSTEMS",
    "Settings",
    "check",
    "defaults",
    "flatten",
    "load_config",
    "override",
    "plugin_sections",
    "split_name",
    "stage",
    "typed",
    "with_defaults",
]
