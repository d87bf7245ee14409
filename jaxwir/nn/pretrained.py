"""ImageNet weights for a ResNet's trunk, from Hugging Face or a file, under torchvision's and timm's names."""

import importlib.util
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from flax import nnx

from jaxwir.errors import JaxwirError
from jaxwir.nn.resnet import ConvNorm, Trunk
from jaxwir.plugins import blamed_on

HUB = "hf:"
_FILE = "model.safetensors"


def read(source: str) -> dict[str, np.ndarray]:
    """The arrays of `hf:OWNER/NAME`, of a safetensors file or its folder, or of a PyTorch state dictionary."""
    import huggingface_hub
    import safetensors.numpy

    with blamed_on(f"reading the weights {source}"):
        if source.startswith(HUB):
            return safetensors.numpy.load_file(huggingface_hub.hf_hub_download(source.removeprefix(HUB), _FILE))
        path = Path(source).expanduser()
        path = path / _FILE if path.is_dir() else path
        if not path.is_file():
            raise JaxwirError(f"the weights {path} do not exist; name a file, or a model as {HUB}OWNER/NAME")
        if path.suffix.lower() == ".safetensors":
            return safetensors.numpy.load_file(path)
        if not importlib.util.find_spec("torch"):
            raise JaxwirError(f"{path} is not a .safetensors file; to read PyTorch's own format, install torch")
        import torch

        return {name: x.float().numpy() for name, x in torch.load(path, "cpu", weights_only=True).items()}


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
