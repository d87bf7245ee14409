"""A small CNN whose features an edge server classifies and searches.

    python -m jaxwir.main --config=configs/mec.py                                   # quick: an embedded sample, offline
    python -m jaxwir.main --config=configs/mec.py:small --config.data.source=GTSRB  # a laptop's CPU
    python -m jaxwir.main --config=configs/mec.py:fast --config.data.source=GTSRB   # our best recipe
    python -m jaxwir.main --config=configs/mec.py:paper --config.data.source=GTSRB  # as published

GTSRB is a folder in the official layout or in Kaggle's. docs/mec.md explains each field, and docs/benchmarks.md
has the measured results.
"""

from ml_collections import ConfigDict

from jaxwir.config import stage
from jaxwir.data.dataset import GTSRB_TRACK


def paper() -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.system = "mec"
    config.name = "mec-paper"
    config.seed = 0
    config.precision = "auto"
    config.checkpoint_every_s = 60.0
    config.data = {
        "source": "GTSRB",
        "image_size": 48,
        "validation_fraction": 0.05,
        "test_fraction": 0.2,
        "track": GTSRB_TRACK,
    }
    config.augment = {"shift": 0, "flip": False, "cutmix": 0.0, "warp": 0.0, "blur": 0.0, "light": 0.0}
    config.network = {"name": "jaxwir.nn.cnns:PaperCnn", "widths": [64, 96, 128]}
    config.features = 128
    config.label_smoothing = 0.0
    config.stages = {"network": stage(10, 50, "adam", 1e-3, 5e-4, "constant")}
    return config


def small() -> ConfigDict:
    config = paper()
    config.name = "mec-small"
    config.augment.update(shift=4, warp=0.2, blur=4.0, light=0.8)
    config.network = {"name": "jaxwir.nn.cnns:CompactCnn", "widths": [32, 64, 128], "cell": 2}
    config.label_smoothing = 0.1
    config.stages = {"network": stage(6, 128, "muon", 0.006, 0.2)}
    return config


def fast() -> ConfigDict:
    config = small()
    config.name = "mec-fast"
    config.stages = {"network": stage(30, 128, "muon", 0.006, 0.2)}
    return config


def quick() -> ConfigDict:
    config = small()
    config.name = "mec-quick"
    config.data.update(source="embedded:fashion_mnist", image_size=32)
    config.augment.update(shift=1, warp=0.0, blur=0.0, light=0.0)
    config.network.widths = [32, 64]
    config.stages = {"network": stage(8, 64, "muon", 0.006, 0.1)}
    return config


PRESETS = {"quick": quick, "small": small, "fast": fast, "paper": paper}


def get_config(preset: str = "quick") -> ConfigDict:
    return PRESETS[preset]()
