"""The e2e system in plain PyTorch, loaded from jaxwir's weights.

It is the benchmarks' peer and the tests' independent reference, so it imports nothing of jaxwir.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


class Unit(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs, squeezed = 4 * width, max(width // 4, 1)
        self.norm1, self.norm2, self.norm3, self.norm4 = map(nn.BatchNorm2d, (inputs, width, width, outputs))
        self.reduce = nn.Conv2d(inputs, width, 1, bias=False)
        self.spatial = nn.Conv2d(width, width, 3, stride, 1, bias=False)
        self.expand = nn.Conv2d(width, outputs, 1, bias=False)
        self.squeeze, self.excite = nn.Linear(outputs, squeezed), nn.Linear(squeezed, outputs)
        self.stride, self.added = stride, outputs - inputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.reduce(self.norm1(x))).relu_()
        y = self.norm4(self.expand(self.norm3(self.spatial(y)).relu_()))
        gate = self.excite(self.squeeze(y.mean((2, 3))).relu_()).sigmoid()
        if self.stride == 2:
            x = functional.avg_pool2d(x, 2, ceil_mode=True)
        return y * gate[:, :, None, None] + functional.pad(x, (0, 0, 0, 0, 0, self.added))


class Gdn(nn.Module):
    def __init__(self, channels: int, exponent: float) -> None:
        super().__init__()
        self.beta_root, self.gamma_root = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.eye(channels))
        self.exponent = exponent

    def forward(self, x: Tensor) -> Tensor:
        energy = functional.conv2d(
            x.square(), self.gamma_root.square()[..., None, None], self.beta_root.square() + 1e-6
        )
        return x * energy**self.exponent


class Twin(nn.Module):
    """Takes uint8 NHWC images. Symbols are (batch, 2B) reals: the real parts, then the imaginary parts."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self, classes: int, cut: int, symbols: int, side: int = 32, depth: int = 54, base: int = 18, widen: int = 120
    ) -> None:
        super().__init__()
        widths = [base + widen * k // depth for k in range(depth)]
        channels = [16] + [4 * width for width in widths]
        strides = [2 if k in (depth // 3, 2 * depth // 3) else 1 for k in range(depth)]
        self.register_buffer("pixel_mean", torch.zeros(3))
        self.register_buffer("pixel_std", torch.ones(3))
        self.stem, self.stem_norm = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.units = nn.Sequential(*map(Unit, channels, widths, strides))
        self.norm, self.head = nn.BatchNorm2d(channels[-1]), nn.Linear(channels[-1], classes)

        values, self.cut, self.side = 2 * symbols, cut, -(-side // int(np.prod(strides[:cut])))
        self.encode, self.gdn = nn.Conv2d(channels[cut], values, 2, 2, bias=False), Gdn(values, -0.5)
        self.spread, self.inverse_gdn = nn.ConvTranspose2d(values, values, 2, 2, bias=False), Gdn(values, 0.5)
        self.decode = nn.Conv2d(values, channels[cut], 3, 1, 1, bias=False)
        self.decode_norm, self.prelu = nn.BatchNorm2d(channels[cut]), nn.PReLU(channels[cut])

    def _front(self, images: Tensor, cut: int) -> Tensor:
        x = ((images - self.pixel_mean) / self.pixel_std).permute(0, 3, 1, 2)
        x = self.stem_norm(self.stem(x))
        for unit in itertools.islice(self.units, cut):
            x = unit(x)
        return x

    def _back(self, x: Tensor, cut: int) -> Tensor:
        for unit in itertools.islice(self.units, cut, None):
            x = unit(x)
        return self.head(self.norm(x).relu_().mean((2, 3)))

    def forward(self, images: Tensor) -> Tensor:
        """The unsplit network."""
        return self._back(self._front(images, len(self.units)), len(self.units))

    def transmit(self, images: Tensor) -> Tensor:
        x = self._front(images, self.cut)
        x = functional.pad(x, (0, 1, 0, 1)) if self.side % 2 else x
        z = self.gdn(self.encode(x)).mean((2, 3)).float()
        return z * (2 * z.square().mean(1, keepdim=True)).rsqrt()

    def receive(self, z: Tensor) -> Tensor:
        z = z * (2 * z.square().mean(1, keepdim=True) / 10).clamp(min=1).rsqrt()
        x = self.inverse_gdn(self.spread(z.to(self.spread.weight.dtype)[:, :, None, None]))
        x = functional.interpolate(x.contiguous(memory_format=torch.channels_last), self.side)
        return self._back(self.prelu(self.decode_norm(self.decode(x))), self.cut)

    def counterparts(self, weights: Mapping[str, Any]) -> Iterator[tuple[Tensor, np.ndarray]]:
        """Each tensor of the twin, with jaxwir's array for it in PyTorch's layout."""

        def pair(tensor: Tensor, array: np.ndarray) -> tuple[Tensor, np.ndarray]:
            return tensor, array.transpose(3, 2, 0, 1) if array.ndim == 4 else array.T

        def norm(layer: nn.BatchNorm2d, name: str) -> Iterator[tuple[Tensor, np.ndarray]]:
            tensors = layer.weight, layer.bias, layer.running_mean, layer.running_var
            for tensor, field in zip(tensors, ("scale", "bias", "mean", "var"), strict=True):
                yield pair(tensor, weights[f"{name}.{field}"])  # type: ignore[arg-type]

        for index, unit in enumerate(self.units):
            at = f"backbone.units.{index}"
            for name in ("norm1", "norm2", "norm3", "norm4"):
                yield from norm(getattr(unit, name), f"{at}.{name}")
            for name in ("reduce", "spatial", "expand"):
                yield pair(getattr(unit, name).weight, weights[f"{at}.{name}.kernel"])
            for name in ("squeeze", "excite"):
                yield pair(getattr(unit, name).weight, weights[f"{at}.gate.{name}.kernel"])
                yield pair(getattr(unit, name).bias, weights[f"{at}.gate.{name}.bias"])
        yield from norm(self.stem_norm, "backbone.stem.norm")
        yield from norm(self.norm, "backbone.head.norm")
        yield from norm(self.decode_norm, "decoder.norm")
        for name, tensor in {
            "pixels.mean": self.pixel_mean,
            "pixels.std": self.pixel_std,
            "backbone.stem.conv.kernel": self.stem.weight,
            "backbone.head.linear.kernel": self.head.weight,
            "backbone.head.linear.bias": self.head.bias,
            "encoder.conv.kernel": self.encode.weight,
            "encoder.gdn.beta_root": self.gdn.beta_root,
            "decoder.gdn.beta_root": self.inverse_gdn.beta_root,
            "decoder.conv.kernel": self.decode.weight,
            "decoder.activation.slope": self.prelu.weight,
        }.items():
            yield pair(tensor, weights[name])
        yield self.gdn.gamma_root, weights["encoder.gdn.gamma_root"]
        yield self.inverse_gdn.gamma_root, weights["decoder.gdn.gamma_root"]
        values = len(self.spread.weight)
        yield self.spread.weight, weights["decoder.spread.kernel"].reshape(values, 2, 2, values).transpose(0, 3, 1, 2)

    @torch.no_grad()
    def calibrate(self, weights: Mapping[str, Any], images: Tensor) -> None:
        """Set the running statistics in jaxwir's weights to those of this batch."""
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1.0
        self.train().receive(self.transmit(images))
        for tensor, array in self.counterparts(weights):
            if not tensor.requires_grad:
                array[...] = tensor.numpy()

    @torch.no_grad()
    def load(self, weights: Mapping[str, Any]) -> "Twin":
        for tensor, array in self.counterparts(weights):
            tensor.copy_(torch.tensor(array))
        return self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def rayleigh(z: Tensor, snr_db: Tensor) -> Tensor:
    """Block Rayleigh fading with zero-forcing, at one SNR for each row."""
    noise = torch.randn(len(z), z.shape[1] // 2, dtype=torch.complex64, device=z.device)
    noise = noise * 10 ** (-snr_db[:, None] / 20) / torch.randn(len(z), 1, dtype=torch.complex64, device=z.device)
    return z + torch.cat([noise.real, noise.imag], 1)
