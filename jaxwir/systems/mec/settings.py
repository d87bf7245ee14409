"""The fields of a mec config."""

import re

from jaxwir.config.rules import Rule, Settings, between, schema
from jaxwir.errors import JaxwirError


def _has_a_group(pattern: str) -> bool:
    try:
        return not pattern or re.compile(pattern).groups > 0
    except re.error:
        return False


def _complete(settings: Settings) -> None:
    if not settings["stages"]["network"]["epochs"]:
        raise JaxwirError("stages.network.epochs is 0, so the network would never be trained")


_FIELDS: dict[str, Rule] = {
    "data.track": (str, _has_a_group, "empty, or a regular expression with a group"),
    "augment.cutmix": between(float, 0, 1),
    "augment.warp": between(float, 0, 1),
    "augment.blur": between(float, 0, 64),
    "augment.light": between(float, 0, 2),
    "features": between(int, 2, 4096),
}

SCHEMA = schema(_FIELDS, ("network",), ("network",), _complete)
