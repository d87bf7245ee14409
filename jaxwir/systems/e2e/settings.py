"""The fields of an e2e config."""

from typing import Annotated, Literal

from jaxwir.config import rules, snr
from jaxwir.config.rules import Plugin, Section, Settings, Share, StageSettings, between, read_by
from jaxwir.errors import JaxwirError

MOST_SYMBOLS = 4096


class Augmentation(rules.Augmentation):
    cutmix: Share


class Stages(Section):
    backbone: StageSettings
    codec: StageSettings
    joint: StageSettings


class Estimation(Section):
    draws: Annotated[int, between(1, 1000)]
    estimator: Literal["auto", "draw"]


class Sweep(Estimation):
    snr_db: Annotated[snr.Snrs, read_by(snr.points)]


class E2eSettings(rules.RunSettings):
    augment: Augmentation
    backbone: Plugin
    codec: Plugin
    channel: Plugin
    cut: Annotated[int, between(1)]
    symbols: Annotated[int, between(1, MOST_SYMBOLS)]
    train_snr_db: Annotated[snr.Snrs, read_by(snr.interval)]
    stages: Stages
    sweep: Sweep

    @staticmethod
    def settle(settings: Settings) -> None:
        settings["train_snr_db"] = list(snr.interval(settings["train_snr_db"]))

    def check(self) -> None:
        if not (self.stages.codec.epochs or self.stages.joint.epochs):
            raise JaxwirError(
                "stages.codec.epochs and stages.joint.epochs are both 0, so the codec would never be trained"
            )


SCHEMA = rules.Schema(E2eSettings)
