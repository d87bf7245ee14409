"""The units of VGG (Simonyan and Zisserman 2015) and of ResNets (He, Zhang, Ren and Sun 2016), and their head."""

from collections.abc import Sequence

from flax import nnx
from jax.typing import DTypeLike

from jaxwir.nn import ops
from jaxwir.nn.layers import ConvNorm, Logits
from jaxwir.nn.ops import Maps

EXPANSION = 4
"""A bottleneck has this many times as many outputs as its 3x3 convolution."""


class VggUnit(nnx.Module):
    """Convolutions through `widths`, each with BN and ReLU, then 2x2 max pooling. The first has size 2 stride + 1."""

    def __init__(
        self, widths: Sequence[int], stride: int, dtype: DTypeLike, rngs: nnx.Rngs, *, pools: bool = True
    ) -> None:
        strides = [stride] + [1] * (len(widths) - 2)
        shapes = zip(widths, widths[1:], strides, strict=False)
        self.layers = nnx.List([ConvNorm(a, b, 2 * step + 1, step, dtype, rngs) for a, b, step in shapes])
        self.pools = pools

    def __call__(self, x: Maps) -> Maps:
        for layer in self.layers:
            x = nnx.relu(layer(x))
        return ops.max_pool(x) if self.pools and x.shape[1] > 1 else x


class BasicUnit(nnx.Module):
    """y = ReLU(F(x) + x), where F is two 3x3 convolutions.

    A unit that widens has stride 2, and a 1x1 convolution as its shortcut.
    """

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        stride = 1 if inputs == outputs else 2
        self.first = ConvNorm(inputs, outputs, 3, stride, dtype, rngs)
        self.second = ConvNorm(outputs, outputs, 3, 1, dtype, rngs)
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, dtype, rngs) if stride == 2 else None

    def __call__(self, x: Maps) -> Maps:
        y = self.second(nnx.relu(self.first(x)))
        return nnx.relu(y + (x if self.shortcut is None else self.shortcut(x)))


class Bottleneck(nnx.Module):
    """y = ReLU(F(x) + x), where F is 1x1, 3x3 and 1x1 convolutions.

    A unit that changes the shape has a 1x1 convolution as its shortcut.
    """

    def __init__(self, inputs: int, width: int, stride: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        outputs = EXPANSION * width
        shapes = [(inputs, width, 1, 1), (width, width, 3, stride), (width, outputs, 1, 1)]
        if stride > 1 or inputs != outputs:
            shapes.append((inputs, outputs, 1, stride))
        self.layers = nnx.List([ConvNorm(*shape, dtype, rngs) for shape in shapes])

    def __call__(self, x: Maps) -> Maps:
        reduce, spatial, expand, *shortcut = self.layers
        y = expand(nnx.relu(spatial(nnx.relu(reduce(x)))))
        return nnx.relu(y + (shortcut[0](x) if shortcut else x))


class Head(nnx.Module):
    """An average over the pixels, and a dense layer."""

    def __init__(self, channels: int, classes: int, rngs: nnx.Rngs) -> None:
        self.linear = nnx.Linear(channels, classes, rngs=rngs)

    def __call__(self, x: Maps) -> Logits:
        return self.linear(ops.channel_means(x))
