"""The drone system in plain PyTorch, loaded from jaxwir's weights.

It is the benchmarks' peer and the tests' independent reference, so it imports nothing of jaxwir.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

Weights = Mapping[str, Any]


def assign(tensor: Tensor, array: np.ndarray) -> None:
    array = array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T
    tensor.data.copy_(torch.tensor(np.array(array)))


def dense(weights: Weights, name: str) -> nn.Linear:
    inputs, outputs = weights[f"{name}.kernel"].shape
    layer = nn.Linear(inputs, outputs, bias=f"{name}.bias" in weights)
    for field, tensor in layer.named_parameters():
        assign(tensor, weights[f"{name}.{field.replace('weight', 'kernel')}"])
    return layer


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = (nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)) if stride == 2 else ()
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_())) + self.downsample(x)).relu_()


class Trunk(nn.Module):
    """Its names are torchvision's, so it loads ImageNet weights by itself."""

    def __init__(self, units: Sequence[int], width: int) -> None:
        super().__init__()
        self.conv1, self.bn1, self.depth = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), len(units)
        for level, count in enumerate(units):
            blocks = (Block(width << (level if i else max(level - 1, 0)), width << level) for i in range(count))
            self.add_module(f"layer{level + 1}", nn.Sequential(*blocks))

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)]
        for level in range(self.depth):
            maps.append(getattr(self, f"layer{level + 1}")(maps[-1]))
        return maps[1:]

    def names(self) -> dict[str, str]:
        """jaxwir's name for each tensor."""
        layers = {"conv1": "first.conv", "bn1": "first.norm", "conv2": "second.conv", "bn2": "second.norm"}
        layers |= {"downsample.0": "shortcut.conv", "downsample.1": "shortcut.norm"}
        fields, found = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}, {}
        for name in self.state_dict():
            *path, field = name.split(".")
            if field in fields:
                if len(path) == 1:
                    layer = layers[path[0]].replace("first", "stem")
                else:
                    layer = f"levels.{int(path[0][-1]) - 1}.{path[1]}.{layers['.'.join(path[2:])]}"
                found[name] = f"{layer}.{'kernel' if layer.endswith('conv') else fields[field]}"
        return found

    def load(self, weights: Weights, prefix: str) -> "Trunk":
        tensors = self.state_dict()
        for name, ours in self.names().items():
            assign(tensors[name], weights[f"{prefix}.{ours}"])
        return self


def _area(x: Tensor, size: int) -> Tensor:
    """Each new pixel is the mean over its area."""
    if x.shape[-1] % size == 0:
        return functional.avg_pool2d(x, x.shape[-1] // size)
    shares = torch.eye(x.shape[-1], device=x.device).repeat_interleave(size, 0).unflatten(0, (size, -1)).mean(1)
    return shares @ x.float() @ shares.T


class Policy(nn.Module):
    def __init__(self, settings: Mapping[str, Any], weights: Weights) -> None:
        super().__init__()
        own, gains = settings["policy"], settings["link"]["gains_db"]
        self.size, self.per_block, self.grid = own["image_size"], own["per_block"], settings["grid"]
        self.low, self.high = min(gains), max(gains)
        self.image = Trunk(own["units"], own["width"]).load(weights, "policy.image")
        self.gain = nn.Sequential(dense(weights, "policy.gain.first"), nn.Tanh(), dense(weights, "policy.gain.second"))
        names = (
            ("guess", "steer", "local", "own", "context", "gain", "out", "offset")
            if self.per_block
            else ("hidden", "out")
        )
        self.joint = nn.ModuleDict({name: dense(weights, f"policy.joint.{name}") for name in names})
        self.place = nn.Parameter(torch.tensor(np.array(weights.get("policy.joint.place", 0.0), np.float32)))

    def forward(self, x: Tensor, gain_db: Tensor) -> tuple[Tensor, Tensor | None]:
        """Logits (batch, gains, blocks) for gains (batch, gains), and those of the class if it guesses one."""
        maps, joint = self.image(_area(x, self.size).contiguous(memory_format=torch.channels_last)), self.joint
        gain = self.gain((gain_db.clamp(self.low, self.high)[..., None] - (self.low + self.high) / 2) / 20)

        def unit(x: Tensor) -> Tensor:
            return functional.rms_norm(x.float(), x.shape[-1:], eps=1e-6)

        if not self.per_block:
            pooled = unit(maps[-1].mean((2, 3)))[:, None].expand(-1, gain.shape[1], -1)
            return joint["out"](joint["hidden"](torch.cat([pooled, gain], -1)).relu()).float() - 1, None
        levels = [unit(_area(level, self.grid).flatten(2).mT) for level in maps]
        with torch.autocast(x.device.type, enabled=False):  # as in jaxwir; in bfloat16, Inductor fails on it
            return self._per_block(levels, gain.float())

    def _per_block(self, levels: list[Tensor], gain: Tensor) -> tuple[Tensor, Tensor]:
        joint = self.joint
        guess = joint["guess"](levels[-1].mean(1))
        scale, shift = joint["steer"](3 * guess.softmax(-1).detach())[:, None].chunk(2, -1)
        h = (joint["local"](torch.cat(levels, -1)) * (1 + scale) + self.place).relu()
        h = joint["own"](h) + joint["context"](torch.cat([h.amax(1), levels[-1].mean(1)], -1))[:, None] + shift
        scores = joint["out"]((h[:, None] + joint["gain"](gain)[:, :, None]).relu())[..., 0]
        return (scores + joint["offset"](gain)) - 1, guess


class Server(nn.Module):
    """From an image and a mask to the classifier's logits and the bits sent. `round_convs` sets the precision."""

    phi: Tensor
    pseudo_inverse: Tensor

    def __init__(self, settings: Mapping[str, Any], weights: Weights) -> None:
        super().__init__()
        own, classifier = settings["sensing"], settings["classifier"]
        self.grid, self.cell, self.bits = settings["grid"], own["cell"], own["bits"]
        self.register_buffer("phi", torch.tensor(np.array(weights["sensing.sampler.kernel"])).flatten(0, 2))
        self.register_buffer("pseudo_inverse", torch.linalg.pinv(self.phi))

        def convs(name: str, count: int) -> nn.Sequential:
            layers: list[nn.Module] = []
            for index in range(count):
                kernel = weights[f"sensing.reconstructor.{name}.convs.{index}.kernel"]
                conv = nn.Conv2d(kernel.shape[2], kernel.shape[3], 3, padding=0 if layers else count, bias=False)
                assign(conv.weight, kernel)
                layers += [conv, nn.ReLU(inplace=True)]
            return nn.Sequential(*layers[:-1])

        self.denoisers = nn.ModuleList(convs(f"denoisers.{s}", 3) for s in range(own["stages"]))
        self.residuals = nn.ModuleList(convs(f"refiners.{s}", 2) for s in range(own["stages"]))
        self.trunk = Trunk(classifier["units"], classifier["width"]).load(weights, "classifier.trunk")
        self.head, self.dtype = dense(weights, "classifier.head"), torch.float32

    def round_convs(self, dtype: torch.dtype) -> "Server":
        for part in (self.denoisers, self.residuals, self.trunk):
            part.to(dtype)
        self.dtype = dtype
        return self

    def _measure(self, x: Tensor) -> Tensor:
        cells = x.permute(0, 2, 3, 1).unflatten(2, (-1, self.cell)).unflatten(1, (-1, self.cell))
        return cells.transpose(2, 3).flatten(3) @ self.phi

    def _invert(self, y: Tensor) -> Tensor:
        cells = (y @ self.pseudo_inverse).unflatten(-1, (self.cell, self.cell, 3))
        return cells.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)

    def reconstruct(self, x: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        chosen = functional.interpolate(
            masks.float().view(-1, 1, self.grid, self.grid), x.shape[-1], mode="nearest-exact"
        )
        cells = functional.max_pool2d(chosen, self.cell)
        live, sent = functional.interpolate(cells, x.shape[-1], mode="nearest-exact"), cells[:, 0, :, :, None]
        y = self._measure(x) * sent
        step = y.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-6) / 2 ** (self.bits - 1)
        y = ((y / step).floor().clamp(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1) + 0.5) * step * sent
        x = self._invert(y)
        for denoiser, residual in zip(self.denoisers, self.residuals, strict=True):
            x = live * (x + 0.1 * denoiser(x.to(self.dtype)))
            error = self._invert((y - self._measure(x)) * sent)
            x = x + error + 0.1 * live * residual(error.to(self.dtype))
        return x, cells.sum((1, 2, 3)) * y.shape[-1] * self.bits + self.grid**2 + 32

    def forward(self, x: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        x, bits = self.reconstruct(x, masks)
        return self.head(self.trunk(x.to(self.dtype))[-1].float().mean((2, 3))), bits


def standardise(images: Tensor) -> Tensor:
    """From uint8 NHWC images."""
    colours = zip(images.unbind(-1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    return torch.stack([(x / 255 - mean) / std for x, mean, std in colours], -1).permute(0, 3, 1, 2)


def greedy(logits: Tensor) -> Tensor:
    return (logits > 0).scatter(-1, logits.argmax(-1, keepdim=True), True)


def rewards(
    settings: Mapping[str, Any], server: Server, images: Tensor, labels: Tensor, gain_db: Tensor, masks: Tensor
) -> Tensor:
    """The reciprocal reward of masks (batch, tries, blocks), for one gain for each image."""
    link, reward, temperature = settings["link"], settings["reward"], settings["reinforce"]["temperature"]
    logits, bits = server(standardise(images).repeat_interleave(masks.shape[1], 0), masks.flatten(0, 1))
    logits, labels = logits.unflatten(0, masks.shape[:2]), labels[:, None, None].expand(-1, masks.shape[1], 1)
    chances = (logits / temperature).softmax(-1) if temperature else (logits == logits.amax(-1, keepdim=True)).float()
    credit = chances.gather(-1, labels)[..., 0] * masks.any(-1)
    rate_bps = link["bandwidth_hz"] * torch.log1p(10 ** ((gain_db + link["snr_at_0_db"]) / 10)) / math.log(2)
    return credit / (1 + reward["decay"] * bits.view_as(credit) / rate_bps) + (1 - credit) * reward.get("wrong", 0.15)


def loss(options: Mapping[str, Any], choice: tuple, labels: Tensor, masks: Tensor, reward: Tensor) -> Tensor:
    """For the policy's output at one gain for each image. The first mask is the greedy one."""
    logits, guess = choice
    guessing = options["guess_weight"] * functional.cross_entropy(guess, labels) if options["guess_weight"] else 0
    choices = torch.distributions.Bernoulli(logits=logits, validate_args=False)
    gain = (reward[:, 1:] - reward[:, :1]) * choices.log_prob(masks[:, 1:].float()).sum(-1)
    return guessing - gain.mean() - options["entropy"] * choices.entropy().sum(-1).mean()
