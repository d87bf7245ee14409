"""The fields of an e2e config."""

from jaxwir.config import snr
from jaxwir.config.rules import Rule, Settings, between, one_of, schema
from jaxwir.errors import JaxwirError

MOST_SYMBOLS = 4096
STAGES = ("backbone", "codec", "joint")


def _complete(settings: Settings) -> None:
    if not (settings["stages"]["codec"]["epochs"] or settings["stages"]["joint"]["epochs"]):
        raise JaxwirError("stages.codec.epochs and stages.joint.epochs are both 0, so the codec would never be trained")
    settings["train_snr_db"] = list(snr.interval(settings["train_snr_db"]))


_FIELDS: dict[str, Rule] = {
    "augment.cutmix": between(float, 0, 1),
    "cut": between(int, 1),
    "symbols": between(int, 1, MOST_SYMBOLS),
    "train_snr_db": (object, snr.interval, ""),
    "sweep.snr_db": (object, snr.points, ""),
    "sweep.draws": between(int, 1, 1000),
    "sweep.estimator": one_of("auto", "draw"),
}

SCHEMA = schema(_FIELDS, ("backbone", "codec", "channel"), STAGES, _complete)
