"""The fields of a uav config."""

import math

from jaxwir.config import snr
from jaxwir.config.rules import FLAG, Rule, Settings, between, list_of, one_of, schema
from jaxwir.errors import JaxwirError

MOST_RATES = 8

_WEIGHTS: Rule = str, lambda _: True, "hf:OWNER/NAME, a file, or empty"
_POLICY_STAGES = ("policy_image", "policy_gain", "policy_joint")


def _complete(settings: Settings) -> None:
    size, link, stages = settings["data"]["image_size"], settings["link"], settings["stages"]
    for field, divisor in (("grid", settings["grid"]), ("sensing.cell", settings["sensing"]["cell"])):
        if size % divisor:
            step = math.lcm(settings["grid"], settings["sensing"]["cell"])
            nearest = max(round(size / step), -(-16 // step)) * step
            raise JaxwirError(f"{field}={divisor} does not divide data.image_size={size}; {nearest} would do")
    if settings["policy"]["image_size"] > size:
        raise JaxwirError(f"policy.image_size={settings['policy']['image_size']} is over data.image_size={size}")
    if link["nearest"] > link["farthest"]:
        raise JaxwirError(f"link.nearest={link['nearest']} is beyond link.farthest={link['farthest']}")
    if not stages["classifier"]["epochs"]:
        raise JaxwirError("stages.classifier.epochs is 0, so the classifier would never learn the classes")
    if not any(stages[name]["epochs"] for name in _POLICY_STAGES):
        raise JaxwirError("all three policy stages have 0 epochs, so the policy would never be trained")
    if settings["reinforce"]["guess_weight"] and not settings["policy"]["per_block"]:
        raise JaxwirError("only a policy with policy.per_block guesses the class; set reinforce.guess_weight=0")
    link["gains_db"] = snr.gains(link["gains_db"])


_FIELDS: dict[str, Rule] = {
    "data.image_size": between(int, 16, 1024),
    "augment.rotate": FLAG,
    "grid": between(int, 2, 8),
    "sensing.rate": between(float, 0.001, 1),
    "sensing.other_rates": list_of(float, 0.001, 1, MOST_RATES),
    "sensing.cell": between(int, 2, 32),
    "sensing.bits": between(int, 1, 16),
    "sensing.stages": between(int, 1, 64),
    "sensing.width": between(int, 1, 256),
    "policy.image_size": between(int, 8, 1024),
    "policy.units": list_of(int, 1, 64, 6),
    "policy.width": between(int, 1, 512),
    "policy.per_block": FLAG,
    "pretrained.classifier": _WEIGHTS,
    "pretrained.policy": _WEIGHTS,
    "link.bandwidth_hz": between(float, 1),
    "link.snr_at_0_db": between(float, -100, 100),
    "link.gains_db": (object, snr.gains, ""),
    "link.train_on": one_of("states", "fading"),
    "link.nearest": between(float, 0.001, 1000),
    "link.farthest": between(float, 0.001, 1000),
    "link.path_loss_exponent": between(float, 0, 6),
    "reinforce.samples": between(int, 1, 64),
    "reinforce.entropy": between(float, 0),
    "reinforce.temperature": between(float, 0),
    "reinforce.guess_weight": between(float, 0),
    "sweep.gain_db": (object, snr.gains, ""),
    "sweep.budgets": list_of(int, 1, 64, 64),
}

_STAGES = ("sensing", "rates", "classifier", *_POLICY_STAGES, "sensing_again", "classifier_again")
SCHEMA = schema(_FIELDS, ("classifier", "reward"), _STAGES, _complete)
