"""The fields of a mec config."""

import re
from typing import Annotated

from jaxwir.config import rules
from jaxwir.config.rules import Plugin, Rule, Section, Share, StageSettings, between
from jaxwir.errors import JaxwirError


def _has_a_group(pattern: str) -> bool:
    try:
        return not pattern or re.compile(pattern).groups > 0
    except re.error:
        return False


class Data(rules.Data):
    track: Annotated[str, Rule(_has_a_group, "empty, or a regular expression with a group")]


class Augmentation(rules.Augmentation):
    cutmix: Share
    warp: Share
    blur: Annotated[float, between(0, 64)]
    light: Annotated[float, between(0, 2)]


class Stages(Section):
    network: StageSettings


class MecSettings(rules.RunSettings):
    data: Data
    augment: Augmentation
    network: Plugin
    features: Annotated[int, between(2, 4096)]
    stages: Stages

    def check(self) -> None:
        if not self.stages.network.epochs:
            raise JaxwirError("stages.network.epochs is 0, so the network would never be trained")


SCHEMA = rules.Schema(MecSettings)
