"""The mec networks in plain PyTorch, loaded from jaxwir's weights.

It is the benchmarks' peer and the tests' independent reference, so it imports nothing of jaxwir.
"""

import itertools

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.uav_twin import Weights, assign, dense


def _conv(weights: Weights, name: str, padding: int) -> nn.Conv2d:
    size, _, inputs, outputs = weights[f"{name}.kernel"].shape
    layer = nn.Conv2d(inputs, outputs, size, padding=padding, bias=f"{name}.bias" in weights)
    for field, tensor in layer.named_parameters():
        assign(tensor, weights[f"{name}.{field.replace('weight', 'kernel')}"])
    return layer


def norm(weights: Weights, name: str, kind: type) -> nn.Module:
    layer = kind(len(weights[f"{name}.scale"]))
    for theirs, ours in {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}.items():
        assign(getattr(layer, theirs), weights[f"{name}.{ours}"])
    return layer


def _paper(weights: Weights) -> list[nn.Module]:
    first, second, third = (_conv(weights, f"network.convs.{index}", 0) for index in range(3))
    return [first, nn.MaxPool2d(2), nn.ReLU(), second, nn.MaxPool2d(2), nn.ReLU(), third, nn.MaxPool2d(2)]


def _compact(weights: Weights) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for level in itertools.takewhile(lambda n: f"network.levels.{n}.0.conv.kernel" in weights, itertools.count()):
        for name, after in ((f"network.levels.{level}.0", []), (f"network.levels.{level}.1", [nn.MaxPool2d(2)])):
            layers += [_conv(weights, f"{name}.conv", 1), norm(weights, f"{name}.norm", nn.BatchNorm2d)]
            layers += [*after, nn.ReLU(inplace=True)]
    return layers


class Twin(nn.Module):
    """The paper's CNN or the compact one, whichever the weights are."""

    mean: Tensor
    std: Tensor

    def __init__(self, weights: Weights, cell: int = 2) -> None:
        super().__init__()
        self.is_compact = "network.norm.scale" in weights
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(np.array(weights[f"pixels.{name}"])))
        self.convs = nn.Sequential(*(_compact if self.is_compact else _paper)(weights))
        self.cell = cell
        self.dense, self.head = dense(weights, "network.dense"), dense(weights, "head")
        self.norm = norm(weights, "network.norm", nn.BatchNorm1d) if self.is_compact else nn.Identity()
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def embed(self, pixels: Tensor) -> Tensor:
        x = (pixels.float() - self.mean) / self.std
        if self.is_compact:
            variance, mean = torch.var_mean(x, (1, 2, 3), correction=0, keepdim=True)
            side = x.shape[1] // self.cell
            x = ((x - mean) * torch.rsqrt(variance + 1e-4)).reshape(-1, side, self.cell, side, 3 * self.cell)
            x = x.transpose(2, 3).flatten(3)
        maps = self.convs(x.permute(0, 3, 1, 2).to(self.head.weight.dtype))
        return self.norm(self.dense(maps.permute(0, 2, 3, 1).flatten(1)))

    def classify(self, features: Tensor) -> Tensor:
        return self.head(features.to(self.head.weight.dtype).relu())

    def forward(self, pixels: Tensor) -> Tensor:
        return self.classify(self.embed(pixels))
