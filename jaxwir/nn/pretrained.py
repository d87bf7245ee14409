"""ImageNet weights for a ResNet's trunk, from Hugging Face or a file, under torchvision's and timm's names."""

import collections
import importlib.util
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.nn.layers import ConvNorm, Images
from jaxwir.nn.resnet import Trunk

HUB = "hf:"
_FILE = "model.safetensors"

# ImageNet's, which the weights expect.
PIXEL_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
PIXEL_STD = np.array([0.229, 0.224, 0.225], np.float32) * 255


def standardise(images: Images | np.ndarray) -> Any:
    """Pixels as the weights take them. Zero is then the colour of ImageNet's mean."""
    return (images - PIXEL_MEAN) / PIXEL_STD


def _file(source: str) -> Path:
    if source.startswith(HUB):
        import huggingface_hub

        model, _, revision = source.removeprefix(HUB).partition("@")
        return Path(huggingface_hub.hf_hub_download(model, _FILE, revision=revision or None))
    path = Path(source).expanduser().absolute()
    path = path / _FILE if path.is_dir() else path
    if not path.is_file():
        raise JaxwirError(f"the weights {path} do not exist; name a file, or a model as {HUB}OWNER/NAME")
    return path


def pinned(source: str) -> str:
    """The source, spelt so that it outlasts a change of working folder, or of the model's main branch."""
    with blamed_on(f"reading the weights {source}"):
        path = _file(source)
    return f"{source.partition('@')[0]}@{path.parent.name}" if source.startswith(HUB) else str(path)


def read(source: str) -> dict[str, np.ndarray]:
    """The arrays of `hf:OWNER/NAME[@REVISION]`, of a safetensors file or its folder, or of PyTorch's own file."""
    import safetensors.numpy

    with blamed_on(f"reading the weights {source}"):
        path = _file(source)
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load_file(path)
        if not importlib.util.find_spec("torch"):
            raise JaxwirError(f"{path} is not a .safetensors file; to read PyTorch's own format, install torch")
        import torch

        return {name: x.float().numpy() for name, x in torch.load(path, "cpu", weights_only=True).items()}


def layout(arrays: Mapping[str, np.ndarray], source: str) -> tuple[list[int], int]:
    """The units and the width of the ResNet that these arrays are."""
    levels = collections.Counter(name[5] for name in arrays if re.fullmatch(r"layer\d\.\d+\.conv1\.weight", name))
    if not levels or "conv1.weight" not in arrays or "layer1.0.conv3.weight" in arrays:
        raise JaxwirError(f"{source} is not a ResNet of basic blocks, such as timm's or torchvision's 18 or 34")
    return [levels[level] for level in sorted(levels)], len(arrays["conv1.weight"])


def _layers(trunk: Trunk) -> Iterator[tuple[str, str, ConvNorm]]:
    yield "conv1", "bn1", trunk.stem
    for level, units in enumerate(trunk.levels, 1):
        for index, unit in enumerate(units):
            at = f"layer{level}.{index}"
            yield f"{at}.conv1", f"{at}.bn1", unit.first
            yield f"{at}.conv2", f"{at}.bn2", unit.second
            if unit.shortcut is not None:
                yield f"{at}.downsample.0", f"{at}.downsample.1", unit.shortcut


def load(trunk: Trunk, arrays: Mapping[str, np.ndarray], source: str) -> None:
    """Set every weight of the trunk. The source's head is not used, nor its levels past the trunk's last."""
    places: dict[str, nnx.Variable] = {}
    for conv, norm, layer in _layers(trunk):
        fields = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
        places[f"{conv}.weight"] = layer.conv.kernel
        places |= {f"{norm}.{theirs}": getattr(layer.norm, ours) for theirs, ours in fields.items()}
    levels = tuple(f"layer{level + 1}." for level in range(len(trunk.levels)))
    given = {n: x.transpose(2, 3, 1, 0) if x.ndim == 4 else x for n, x in arrays.items() if x.ndim}
    for name in sorted(places.keys() | {name for name in given if name.startswith(levels)}):
        if name not in places or name not in given or given[name].shape != places[name].shape:
            units = [len(level) for level in trunk.levels]
            raise JaxwirError(f"{source} is not a ResNet of units {units} and width {trunk.widths[0]}: {name} differs")
        places[name].set_value(np.ascontiguousarray(given[name], np.float32))
