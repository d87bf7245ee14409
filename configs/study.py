"""The figures and the table of the first paper, with its rivals and with the baselines that it leaves out.

    python -m jaxwir.main --config=configs/study.py                   # quick: an embedded sample, offline
    python -m jaxwir.main --config=configs/study.py:small             # CIFAR-100 on a laptop's CPU
    python -m jaxwir.main --config=configs/study.py:fast              # CIFAR-100 on an accelerator, three seeds
    python -m jaxwir.main --config=configs/study.py:paper --dry_run   # lists the work of the published recipe

docs/study.md explains each field, and docs/benchmarks.md has the measured results.
"""

from collections.abc import Mapping, Sequence

from ml_collections import ConfigDict

from jaxwir.config import load_config, stage

RIVALS = ["e2e", "jscc_ae", "bottlenet", "deepjscc"]
CODECS = ["e2e", "se_dense", "se_bottlenet", "se_deepjscc"]
BASELINES = ["unsplit", "label", "jpeg"]


def _schemes(cuts: Mapping[str, Sequence[int]], resnet_depth: int) -> dict:
    """`cuts` has each backbone's own cut, and then its other ones."""

    def scheme(title: str, backbone: str, codec: str) -> dict:
        cut, *others = cuts[backbone]
        return {"title": title, "backbone": backbone, "codec": codec, "cut": cut, "other_cuts": others}

    return {
        "e2e": scheme("E2E-WIR-P", "se_pyramid", "gdn"),
        "jscc_ae": scheme("JSCC AE", "resnet", "dense") | {"cut": resnet_depth, "other_cuts": []},
        "bottlenet": scheme("BottleNet++", "resnet", "bottlenet"),
        "deepjscc": scheme("DeepJSCC-VGG16", "vgg", "deepjscc"),
        "se_dense": scheme("SE-PyramidNet, JSCC AE's codec", "se_pyramid", "dense"),
        "se_bottlenet": scheme("SE-PyramidNet, BottleNet++'s codec", "se_pyramid", "bottlenet"),
        "se_deepjscc": scheme("SE-PyramidNet, DeepJSCC's codec", "se_pyramid", "deepjscc"),
        "no_se": scheme("E2E-WIR-P without SE", "se_pyramid", "gdn") | {"backbone": "pyramid"},
        "unsplit": {"title": "Unsplit SE-PyramidNet, no channel", "backbone": "se_pyramid", "codec": "unsplit"},
        "label": {"title": "Classify on the device, send the label", "backbone": "se_pyramid", "codec": "label"},
        "jpeg": {"title": "JPEG with an ideal channel code", "backbone": "se_pyramid", "codec": "jpeg"},
    }


def _figures(snr_db: str, symbols: Sequence[int], pair: Sequence[int]) -> dict:
    """`pair` is Figure 4's two sizes. The larger one serves wherever B is not varied."""
    at_15 = {"snr_db": "15", "train_snr_db": ["matched"]}
    over_cuts = at_15 | {"x": "device_macs", "every_cut": True}
    return {
        "fig2a": at_15 | {"x": "snr_db", "schemes": RIVALS + BASELINES, "symbols": [pair[1]], "snr_db": snr_db},
        "fig2b": at_15 | {"x": "symbols", "schemes": RIVALS + BASELINES, "symbols": list(symbols)},
        "fig3a": at_15 | {"x": "symbols", "schemes": [*CODECS, "unsplit", "label"], "symbols": list(symbols)},
        "fig3b": over_cuts | {"schemes": [*CODECS, "label"], "symbols": [pair[1]]},
        "fig4": over_cuts | {"schemes": ["e2e", "bottlenet", "label"], "symbols": list(pair)},
    }


def _from_e2e(preset: str, name: str, changes: Mapping[str, object] | None = None) -> ConfigDict:
    """The data, the channel, the recipe, the backbone and the codec of an e2e preset, with full-size rivals."""
    config = load_config(f"e2e:{preset}", changes)
    config.update(system="study", name=f"study-{name}", seeds=[0], together=32)
    config.backbones = {
        "se_pyramid": config.backbone.to_dict(),
        "pyramid": config.backbone.to_dict() | {"excite": False},
        "resnet": {"name": "ResNet50"},
        "vgg": {"name": "VGG16"},
    }
    config.codecs = {"gdn": config.codec.to_dict()} | {key: {"name": key} for key in ("dense", "bottlenet", "deepjscc")}
    config.table = {"schemes": RIVALS, "symbols": config.symbols}
    for field in ("seed", "backbone", "codec", "cut", "symbols", "train_snr_db", "sweep.snr_db"):
        del config[field]
    return config


def _on_cifar100(name: str, **pyramid: int) -> ConfigDict:
    """The quick preset's link and codec, with a larger SE-PyramidNet."""
    changes = {f"backbone.{option}": value for option, value in pyramid.items()}
    return _from_e2e(
        "quick", name, changes | {"backbone.stem_width": 64, "data.source": "tfds:cifar100", "symbols": 128}
    )


def paper() -> ConfigDict:
    config = _from_e2e("paper", "paper")
    config.schemes = _schemes({"se_pyramid": [45, 9, 18, 27, 36], "resnet": [15, 3, 7, 10, 13], "vgg": [4]}, 16)
    config.figures = _figures("0:25:5", [16, 32, 64, 128, 256], [64, 128])
    return config


def fast() -> ConfigDict:
    config = _on_cifar100("fast", depth=18, base=48, widen=144, stem_stride=1)
    config.augment.update(shift=4, cutmix=0.5)
    config.stages = {
        "backbone": stage(100, 512, "muon", 0.006, 0.1),
        "codec": stage(4, 512, "muon", 0.01, 0.1),
        "joint": stage(20, 512, "muon", 0.004, 0.1),
    }
    config.seeds = [0, 1, 2]
    config.schemes = _schemes({"se_pyramid": [15, 6, 9, 12], "resnet": [15, 7, 10, 13], "vgg": [4]}, 16)
    config.figures = _figures("0:25:5", [16, 32, 64, 128], [64, 128])
    return config


def small() -> ConfigDict:
    config = _on_cifar100("small", depth=6, base=32, widen=96)
    config.augment.shift = 3
    config.backbones.resnet.update(units=[2, 2, 2], width=32, stem_stride=2)
    config.backbones.vgg.update(convs=[1, 1, 2, 2], width=32)
    config.codecs.dense.hidden = [256]
    config.stages = {
        "backbone": stage(10, 128, "muon", 0.008, 0.1),
        "codec": stage(2, 128, "adamw", 0.015, 0.01),
        "joint": stage(1, 128, "muon", 0.003, 0.1),
    }
    config.sweep.update(draws=4, estimator="draw")
    config.schemes = _schemes({"se_pyramid": [5, 3, 6], "resnet": [5, 3, 6], "vgg": [3]}, 6)
    config.figures = _figures("-5,5,15,25", [8, 32, 128], [32, 128])
    return config


def quick() -> ConfigDict:
    config = _from_e2e("quick", "quick")
    config.seeds = [0, 1]
    config.backbones.resnet.update(units=[1, 1, 1], width=16, stem_stride=2)
    config.backbones.vgg.update(convs=[1, 1, 1], width=16, stem_stride=2)
    config.codecs.dense.hidden = [64]
    config.stages = {
        "backbone": stage(6, 64, "muon", 0.008, 0.1),
        "codec": stage(3, 64, "adamw", 0.01, 0.01),
        "joint": stage(0, 64, "muon", 0.008, 0.1),
    }
    config.schemes = _schemes({"se_pyramid": [2, 1], "resnet": [2, 1], "vgg": [2]}, 3)
    config.figures = _figures("-5,5,15,25", [8, 32], [8, 32])
    return config


PRESETS = {"quick": quick, "small": small, "fast": fast, "paper": paper}


def get_config(preset: str = "quick") -> ConfigDict:
    return PRESETS[preset]()
