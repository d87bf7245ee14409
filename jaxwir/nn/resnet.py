"""ResNets of basic blocks, as in torchvision: ResNet-18 and ResNet-34 are two choices of `units`."""

from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.layers import ConvNorm, Logits
from jaxwir.nn.units import BasicUnit


class Trunk(nnx.Module):
    """A ResNet without its head. Level i has `units[i]` units of `width`·2ⁱ channels, at stride 2ⁱ⁺²."""

    def __init__(self, units: Sequence[int], width: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        counts = list(units) if isinstance(units, Sequence) else []
        if not (0 < len(counts) <= 6 and all(type(n) is int and 0 < n <= 64 for n in counts) and 0 < width <= 512):
            raise JaxwirError(f"a ResNet needs units such as [2,2,2,2] and a width up to 512, not {units} and {width}")
        self.widths = tuple(width << level for level in range(len(counts)))
        self.stem = ConvNorm(3, width, 7, 2, dtype, rngs)
        self.levels = nnx.List(
            [
                nnx.List([BasicUnit(own if i or own == width else own // 2, own, dtype, rngs) for i in range(count)])
                for own, count in zip(self.widths, counts, strict=True)
            ]
        )

    def start(self, images: ops.Maps) -> ops.Maps:
        """A 7x7 convolution with BN and ReLU, and 3x3 max pooling, both at stride 2."""
        return nnx.max_pool(nnx.relu(self.stem(images)), (3, 3), (2, 2), ((1, 1), (1, 1)))

    def __call__(self, images: ops.Maps) -> list[ops.Maps]:
        """The maps at the end of each level."""
        x, ends = self.start(images), []
        for level in self.levels:
            for unit in level:
                x = unit(x)
            ends.append(x)
        return ends


class ResNet(nnx.Module):
    """A classifier. The defaults are ResNet-34."""

    def __init__(
        self,
        *,
        classes: int,
        units: Sequence[int] = (3, 4, 6, 3),
        width: int = 64,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.trunk = Trunk(units, width, dtype, rngs)
        self.head = nnx.Linear(self.trunk.widths[-1], classes, kernel_init=nnx.initializers.normal(0.01), rngs=rngs)

    def __call__(self, images: ops.Maps) -> Logits:
        return self.head(ops.channel_means(self.trunk(images)[-1]))
