"""A split classifier with a learned codec, over a fading channel.

    python -m jaxwir.main --config=configs/e2e.py         # quick: an embedded sample, offline
    python -m jaxwir.main --config=configs/e2e.py:small   # CIFAR-100 on a laptop's CPU
    python -m jaxwir.main --config=configs/e2e.py:fast    # CIFAR-100 on one accelerator, one model for all SNRs
    python -m jaxwir.main --config=configs/e2e.py:lean    # the same with 32 symbols
    python -m jaxwir.main --config=configs/e2e.py:paper   # as published: 620 epochs, one model for each SNR

docs/configuration.md explains each field, and docs/benchmarks.md has the measured results.
"""

from ml_collections import ConfigDict

from jaxwir.config import stage


def paper() -> ConfigDict:
    config = ConfigDict(type_safe=False)
    config.system = "e2e"
    config.name = "e2e-paper"
    config.seed = 0
    config.precision = "auto"
    config.checkpoint_every_s = 60.0
    config.data = {
        "source": "tfds:cifar100",
        "image_size": 32,
        "validation_fraction": 0.05,
        "test_fraction": 0.2,
    }
    config.augment = {"shift": 4, "flip": True, "cutmix": 0.0}
    config.backbone = {"name": "jaxwir.nn.backbones:PyramidNet", "depth": 54, "base": 18, "widen": 120}
    config.cut = 45
    config.codec = {"name": "jaxwir.nn.codecs:gdn"}
    config.symbols = 128
    config.channel = {"name": "jaxwir.channels:rayleigh", "equalizer": "zf"}
    config.train_snr_db = "20"
    config.label_smoothing = 0.0
    config.stages = {
        "backbone": stage(300, 32, "sgd", 0.025, 5e-4, "step"),
        "codec": stage(160, 64, "sgd", 0.01, 5e-4, "step"),
        "joint": stage(160, 64, "sgd", 0.01, 5e-4, "step"),
    }
    config.sweep = {"snr_db": "0:25:1", "draws": 10, "estimator": "auto"}
    return config


def mixed() -> ConfigDict:
    """What all our own recipes share: one model for all SNRs."""
    config = paper()
    config.codec.adaptive = True
    config.channel.equalizer = "mmse"
    config.train_snr_db = "-5:20"
    config.label_smoothing = 0.1
    return config


def fast() -> ConfigDict:
    config = mixed()
    config.name = "e2e-fast"
    config.augment.cutmix = 0.5
    config.backbone = {"name": "jaxwir.nn.backbones:WideNet", "widths": [128, 256, 512], "residuals": [1, 2, 1]}
    config.cut = 7
    config.codec = {"name": "jaxwir.nn.codecs:linear"}
    config.stages = {
        "backbone": stage(62, 512, "muon", 0.006, 0.2),
        "codec": stage(4, 512, "muon", 0.01, 0.1),
        "joint": stage(0, 512, "muon", 0.002, 0.1),
    }
    return config


def lean() -> ConfigDict:
    config = fast()
    config.name = "e2e-lean"
    config.symbols = 32
    return config


def small() -> ConfigDict:
    config = fast()
    config.name = "e2e-small"
    config.augment.update(shift=2, cutmix=0.0)
    config.backbone.update(widths=[96, 192], residuals=[1, 1], stem_width=48, stem_stride=2)
    config.cut = 4
    config.stages = {
        "backbone": stage(25, 256, "muon", 0.008, 0.3),
        "codec": stage(2, 128, "muon", 0.01, 0.1),
        "joint": stage(0, 256, "muon", 0.002, 0.1),
    }
    return config


def quick() -> ConfigDict:
    config = mixed()
    config.name = "e2e-quick"
    config.data.source = "embedded:fashion_mnist"
    config.augment.shift = 1
    config.backbone.update(depth=3, base=16, widen=48, stem_width=32, stem_stride=2)
    config.cut = 2
    config.symbols = 32
    config.stages = {
        "backbone": stage(6, 64, "muon", 0.008, 0.1),
        "codec": stage(1, 64, "muon", 0.02, 0.1),
        "joint": stage(4, 64, "muon", 0.008, 0.1),
    }
    return config


PRESETS = {"quick": quick, "small": small, "fast": fast, "lean": lean, "paper": paper}


def get_config(preset: str = "quick") -> ConfigDict:
    return PRESETS[preset]()
