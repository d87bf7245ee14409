"""The parts of SE-PyramidNet: Han, Kim and Kim's bottleneck unit (2017), with Hu, Shen and Sun's gate (2018)."""

from collections.abc import Sequence
from typing import Any

from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxwir.nn import ops
from jaxwir.nn.layers import BatchNorm, Conv, Logits, normal
from jaxwir.nn.ops import Maps
from jaxwir.nn.units import EXPANSION


def _dense_init(key: Array, shape: Sequence[int], dtype: Any = None, out_sharding: Any = None) -> Array:
    return normal(key, shape, (3 * shape[0]) ** -0.5)  # PyTorch's variance


class SqueezeExcite(nnx.Module):
    """y = x · sigmoid(W₂ ReLU(W₁ x̄ + b₁) + b₂), where x̄ is each channel's mean over the pixels."""

    def __init__(self, channels: int, hidden: int, rngs: nnx.Rngs) -> None:
        self.squeeze = nnx.Linear(channels, hidden, kernel_init=_dense_init, rngs=rngs)
        self.excite = nnx.Linear(hidden, channels, kernel_init=_dense_init, rngs=rngs)

    def __call__(self, x: Maps) -> Maps:
        gate = nnx.sigmoid(self.excite(nnx.relu(self.squeeze(ops.channel_means(x)))))
        return (x * gate[:, None, None]).astype(x.dtype)


class PyramidUnit(nnx.Module):
    """y = SE(F(x)) + x, where F is BN, 1x1 conv to D, BN, ReLU, 3x3 conv, BN, ReLU, 1x1 conv to 4D, and BN.

    The shortcut appends zero channels. At stride 2 it also averages 2x2 pixels.
    """

    def __init__(self, inputs: int, width: int, stride: int, excite: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        outputs = EXPANSION * width
        self.norm1, self.norm2, self.norm3, self.norm4 = map(BatchNorm, (inputs, width, width, outputs))
        self.reduce = Conv(inputs, width, 1, dtype=dtype, rngs=rngs)
        self.spatial = Conv(width, width, 3, stride=stride, dtype=dtype, rngs=rngs)
        self.expand = Conv(width, outputs, 1, dtype=dtype, rngs=rngs)
        self.gate = SqueezeExcite(outputs, max(width // 4, 1), rngs) if excite else None

    def __call__(self, x: Maps) -> Maps:
        y = nnx.relu(self.norm2(self.reduce(self.norm1(x))))
        y = nnx.relu(self.norm3(self.spatial(y)))
        y = self.norm4(self.expand(y))
        if self.gate is not None:
            y = self.gate(y)
        if self.spatial.stride == 2:
            x = ops.average_pool(x)
        return y + ops.resized(x, y.shape[-1]).astype(y.dtype)


class PyramidHead(nnx.Module):
    """BN, ReLU, an average over the pixels, and a dense layer."""

    def __init__(self, channels: int, classes: int, rngs: nnx.Rngs) -> None:
        self.norm, self.linear = BatchNorm(channels), nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: Maps) -> Logits:
        return self.linear(ops.channel_means(nnx.relu(self.norm(x))))
