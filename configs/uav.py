"""A drone that chooses image blocks by REINFORCE, and sends them by deep compressed sensing.

    python -m jaxwir.main --config=configs/uav.py                                 # quick: synthetic scenes, offline
    python -m jaxwir.main --config=configs/uav.py:small --config.data.source=AID  # a laptop's CPU
    python -m jaxwir.main --config=configs/uav.py:fast --config.data.source=AID   # one accelerator
    python -m jaxwir.main --config=configs/uav.py:paper --config.data.source=AID  # as published

AID is a folder of class folders. docs/uav.md explains each field, and docs/benchmarks.md has the measured results.
"""

from ml_collections import ConfigDict

from jaxwir.config import stage


def paper() -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.system = "uav"
    config.name = "uav-paper"
    config.seed = 0
    config.precision = "auto"
    config.checkpoint_every_s = 120.0
    config.data = {"source": "AID", "image_size": 224, "validation_fraction": 0.05, "test_fraction": 0.2}
    config.augment = {"shift": 16, "flip": True, "rotate": True}
    config.grid = 4
    config.sensing = {"rate": 0.3, "other_rates": [0.1, 0.2, 0.4], "cell": 16, "bits": 8, "stages": 9, "width": 32}
    config.classifier = {"name": "jaxwir.nn.resnet:ResNet", "units": [3, 4, 6, 3], "width": 64}
    config.policy = {"image_size": 56, "units": [2, 2, 2, 2], "width": 64, "per_block": False}
    config.pretrained = {"classifier": "hf:timm/resnet34.tv_in1k", "policy": "hf:timm/resnet18.tv_in1k"}
    config.link = {
        "bandwidth_hz": 100e3,
        "snr_at_0_db": 30.3,
        "gains_db": "-30:30:10",
        "train_on": "states",
        "nearest": 0.2,
        "farthest": 4.0,
        "path_loss_exponent": 3.0,
    }
    config.reward = {"name": "jaxwir.systems.uav.rewards:reciprocal", "decay": 2.0}
    config.reinforce = {"samples": 1, "entropy": 0.003, "temperature": 0.0, "guess_weight": 0.0}
    config.label_smoothing = 0.0
    config.stages = {
        "sensing": stage(10, 16, "adamw", 1e-3, 0.0),
        "rates": stage(10, 16, "adamw", 1e-3, 0.0),
        "classifier": stage(40, 64, "adamw", 3e-4, 0.05),
        "policy_image": stage(30, 128, "adamw", 1e-4, 0.0),
        "policy_gain": stage(2, 16, "adamw", 1e-4, 0.0),
        "policy_joint": stage(100, 128, "adamw", 1e-4, 0.0),
        "sensing_again": stage(2, 16, "adamw", 1e-4, 0.0),
        "classifier_again": stage(0, 64, "adamw", 1e-4, 0.05),
    }
    config.sweep = {"gain_db": "-30:30:10", "budgets": [1, 2, 4, 8, 16]}
    return config


def fast() -> ConfigDict:
    config = paper()
    config.name = "uav-fast"
    config.sensing.update(cell=14, stages=4, width=16)
    config.policy.update(image_size=64, units=[2, 2, 2], per_block=True)
    config.reinforce = {"samples": 3, "entropy": 0.02, "temperature": 0.5, "guess_weight": 0.1}
    config.label_smoothing = 0.1
    config.stages = {
        "sensing": stage(4, 16, "muon", 0.01, 0.0),
        "rates": stage(2, 16, "muon", 0.01, 0.0),
        "classifier": stage(40, 128, "adamw", 5e-4, 0.05),
        "policy_image": stage(4, 64, "adamw", 1e-3, 0.0),
        "policy_gain": stage(0.3, 16, "adamw", 1e-3, 0.0),
        "policy_joint": stage(30, 64, "adamw", 1e-3, 0.0),
        "sensing_again": stage(1, 16, "muon", 0.002, 0.0),
        "classifier_again": stage(6, 128, "adamw", 2e-4, 0.05),
    }
    return config


def small() -> ConfigDict:
    config = fast()
    config.name = "uav-small"
    config.data.image_size = 96
    config.augment.shift = 8
    config.sensing.update(cell=8, stages=2)
    config.reward.decay = 11.0  # a block has 2 / 11 of the paper's bits, so this keeps the paper's trade-off
    config.stages = {
        "sensing": stage(2, 8, "muon", 0.02, 0.0),
        "rates": stage(0.4, 8, "muon", 0.02, 0.0),
        "classifier": stage(10, 128, "adamw", 5e-4, 0.05),
        "policy_image": stage(2, 64, "adamw", 1e-3, 0.0),
        "policy_gain": stage(0.1, 8, "adamw", 1e-3, 0.0),
        "policy_joint": stage(17, 64, "adamw", 1e-3, 0.0),
        "sensing_again": stage(0.2, 8, "muon", 0.002, 0.0),
        "classifier_again": stage(3, 128, "adamw", 2e-4, 0.05),
    }
    return config


def quick() -> ConfigDict:
    config = small()
    config.name = "uav-quick"
    config.data.update(source="embedded:scenes", image_size=48)
    config.augment = {"shift": 0, "flip": True, "rotate": False}
    config.sensing.update(cell=6, stages=1, width=8)
    config.classifier.update(units=[1, 1], width=24)
    config.policy.update(image_size=16, units=[1], width=16)
    config.pretrained = {"classifier": "", "policy": ""}
    config.reward.decay = 25.0
    config.reinforce.entropy = 0.01
    config.sweep.budgets = [1, 2, 4, 16]
    config.stages = {
        "sensing": stage(0.4, 8, "muon", 0.02, 0.0),
        "rates": stage(0.2, 8, "muon", 0.02, 0.0),
        "classifier": stage(8, 64, "muon", 0.01, 0.05),
        "policy_image": stage(1, 32, "adamw", 3e-3, 0.0),
        "policy_gain": stage(0.1, 8, "adamw", 3e-3, 0.0),
        "policy_joint": stage(2, 32, "adamw", 3e-3, 0.0),
        "sensing_again": stage(0.1, 8, "muon", 0.002, 0.0),
        "classifier_again": stage(1, 64, "muon", 0.002, 0.05),
    }
    return config


PRESETS = {"quick": quick, "small": small, "fast": fast, "paper": paper}


def get_config(preset: str = "quick") -> ConfigDict:
    return PRESETS[preset]()
