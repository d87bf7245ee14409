"""Batch norm as a scale and a shift, which a neighbouring layer can absorb. NumPy weights need no compiling."""

from typing import Any, NamedTuple

import numpy as np
from jax import lax
from jaxtyping import Array

from jaxwir.nn.layers import BatchNorm, Channels, ConvNorm

Moments = tuple[Channels, Channels]
"""The mean and the variance."""


class Affine(NamedTuple):
    """x ↦ scale x + shift, for each channel."""

    scale: Channels
    shift: Channels

    def __call__(self, x: Any) -> Any:
        return x * self.scale + self.shift

    def normalising(self, mean: Channels, var: Channels) -> "Affine":
        """This, after a normalisation by these moments."""
        scale = self.scale * (var + BatchNorm.EPSILON) ** -0.5
        return Affine(scale, self.shift - mean * scale)


def learned(norm: BatchNorm) -> Affine:
    return Affine(norm.scale[...], norm.bias[...])


def fixed(norm: BatchNorm) -> Affine:
    """What the layer does at inference."""
    return learned(norm).normalising(norm.mean[...], norm.var[...])


def folded(layer: ConvNorm) -> tuple[Array, Channels]:
    """The kernel and the bias of one convolution that does what the pair does at inference."""
    norm = fixed(layer.norm)
    return layer.conv.kernel[...] * norm.scale, norm.shift


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded(x: Any, *sizes: int) -> Any:
    """With zeros appended to the last axes, up to these sizes."""
    if (shape := (*x.shape[: -len(sizes)], *sizes)) == x.shape:
        return x
    if isinstance(x, np.ndarray):
        result = np.zeros(shape, x.dtype)
        result[tuple(map(slice, x.shape))] = x
        return result
    return lax.pad(x, np.zeros((), x.dtype), [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)])
