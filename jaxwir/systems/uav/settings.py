"""The fields of a uav config."""

import math
from typing import Annotated, Literal

from jaxwir.config import rules, snr
from jaxwir.config.rules import NonNegative, Plugin, Rule, Section, Settings, StageSettings, between, list_of, read_by
from jaxwir.errors import JaxwirError

MOST_RATES = 8

_Weights = Annotated[str, Rule(lambda _: True, "hf:OWNER/NAME, a file, or empty")]


class Data(rules.Data):
    image_size: Annotated[int, between(16, 1024)]


class Augmentation(rules.Augmentation):
    rotate: bool


class Sensing(Section):
    rate: Annotated[float, between(0.001, 1)]
    other_rates: Annotated[tuple[float, ...], list_of(float, 0.001, 1, MOST_RATES)]
    cell: Annotated[int, between(2, 32)]
    bits: Annotated[int, between(1, 16)]
    stages: Annotated[int, between(1, 64)]
    width: Annotated[int, between(1, 256)]


class Policy(Section):
    image_size: Annotated[int, between(8, 1024)]
    units: Annotated[tuple[int, ...], list_of(int, 1, 64, 6)]
    width: Annotated[int, between(1, 512)]
    per_block: bool


class Pretrained(Section):
    classifier: _Weights
    policy: _Weights


class Link(Section):
    bandwidth_hz: Annotated[float, between(1)]
    snr_at_0_db: Annotated[float, between(-100, 100)]
    gains_db: Annotated[tuple[float, ...], read_by(snr.gains)]  # the channel's states
    train_on: Literal["states", "fading"]
    nearest: Annotated[float, between(0.001, 1000)]
    farthest: Annotated[float, between(0.001, 1000)]
    path_loss_exponent: Annotated[float, between(0, 6)]


class Reinforce(Section):
    samples: Annotated[int, between(1, 64)]
    entropy: NonNegative
    temperature: NonNegative
    guess_weight: NonNegative


class Stages(Section):
    sensing: StageSettings
    rates: StageSettings
    classifier: StageSettings
    policy_image: StageSettings
    policy_gain: StageSettings
    policy_joint: StageSettings
    sensing_again: StageSettings
    classifier_again: StageSettings


class Sweep(Section):
    gain_db: Annotated[snr.Snrs, read_by(snr.gains)]
    budgets: Annotated[tuple[int, ...], list_of(int, 1, 64, 64)]


class UavSettings(rules.RunSettings):
    data: Data
    augment: Augmentation
    grid: Annotated[int, between(2, 8)]
    sensing: Sensing
    policy: Policy
    classifier: Plugin
    pretrained: Pretrained
    link: Link
    reward: Plugin
    reinforce: Reinforce
    stages: Stages
    sweep: Sweep

    @staticmethod
    def settle(settings: Settings) -> None:
        settings["link"]["gains_db"] = snr.gains(settings["link"]["gains_db"])

    def check(self) -> None:
        size, link, stages = self.data.image_size, self.link, self.stages
        for field, divisor in (("grid", self.grid), ("sensing.cell", self.sensing.cell)):
            if size % divisor:
                step = math.lcm(self.grid, self.sensing.cell)
                nearest = max(round(size / step), -(-16 // step)) * step
                raise JaxwirError(f"{field}={divisor} does not divide data.image_size={size}; {nearest} would do")
        if self.policy.image_size > size:
            raise JaxwirError(f"policy.image_size={self.policy.image_size} is over data.image_size={size}")
        if link.nearest > link.farthest:
            raise JaxwirError(f"link.nearest={link.nearest} is beyond link.farthest={link.farthest}")
        if not stages.classifier.epochs:
            raise JaxwirError("stages.classifier.epochs is 0, so the classifier would never learn the classes")
        if not (stages.policy_image.epochs or stages.policy_gain.epochs or stages.policy_joint.epochs):
            raise JaxwirError("all three policy stages have 0 epochs, so the policy would never be trained")
        if self.reinforce.guess_weight and not self.policy.per_block:
            raise JaxwirError("only a policy with policy.per_block guesses the class; set reinforce.guess_weight=0")


SCHEMA = rules.Schema(UavSettings)
