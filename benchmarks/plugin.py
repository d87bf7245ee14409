"""A backbone as a user would write it, from Flax's own layers, and its PyTorch twin."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from flax import nnx
from jax.typing import DTypeLike
from torch import Tensor, nn

from benchmarks import mec_twin
from benchmarks.uav_twin import assign, dense
from jaxwir.nn import ops
from jaxwir.nn.backbones import Chain

WIDTHS, STRIDES = (3, 40, 40, 72, 72, 136), (1, 1, 2, 1, 2)


def _pool(maps: ops.Maps) -> Any:
    return maps.mean((1, 2))


def convnet(*, classes: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Chain:
    def unit(inputs: int, outputs: int, stride: int) -> nnx.Module:
        conv = nnx.Conv(inputs, outputs, (3, 3), stride, padding=1, use_bias=False, dtype=dtype, rngs=rngs)
        return nnx.Sequential(conv, nnx.BatchNorm(outputs, momentum=0.9, rngs=rngs), nnx.relu)

    stem, *units = (unit(*widths, stride) for widths, stride in zip(itertools.pairwise(WIDTHS), STRIDES, strict=True))
    return Chain(stem, units, nnx.Sequential(_pool, nnx.Linear(WIDTHS[-1], classes, rngs=rngs)))


class Twin(nn.Module):
    def __init__(self, weights: Mapping[str, Any]) -> None:
        super().__init__()
        self.layers, self.head = nn.Sequential(), dense(weights, "backbone.head.layers.1")
        self.mean, self.std = (float(weights[f"pixels.{name}"][0]) for name in ("mean", "std"))
        for index, (widths, stride) in enumerate(zip(itertools.pairwise(WIDTHS), STRIDES, strict=True)):
            name = f"backbone.units.{index - 1}.layers" if index else "backbone.stem.layers"
            conv = nn.Conv2d(*widths, 3, stride, 1, bias=False)
            assign(conv.weight, weights[f"{name}.0.kernel"])
            self.layers.extend(nn.Sequential(conv, mec_twin.norm(weights, f"{name}.1", nn.BatchNorm2d), nn.ReLU(True)))
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def calibrate(self, _weights: Mapping[str, Any], _images: Tensor) -> None:
        """Five layers stay in range under their first statistics."""

    def forward(self, images: Tensor) -> Tensor:
        x = ((images - self.mean) / self.std).permute(0, 3, 1, 2).to(self.head.weight.dtype)
        return self.head(self.layers(x).mean((2, 3)))
