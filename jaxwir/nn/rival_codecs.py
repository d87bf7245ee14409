"""The layers of the rivals' codecs. Each gives 2B values at any cut of any backbone."""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxwir.channels import Values
from jaxwir.nn import ops
from jaxwir.nn.layers import GDN, BatchNorm, Conv, InverseGDN, PReLU, UpsampledConv

_FEWEST_CHANNELS = 16


class Dense(nnx.Module):
    """Dense layers through these widths, with BN and a leaky ReLU between them."""

    def __init__(self, widths: Sequence[int], dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.layers = nnx.List([Conv(a, b, 1, dtype=dtype, rngs=rngs) for a, b in itertools.pairwise(widths)])
        self.norms = nnx.List([BatchNorm(width) for width in widths[1:]])

    def __call__(self, x: ops.Maps) -> ops.Maps:
        for index, (layer, norm) in enumerate(zip(self.layers, self.norms, strict=True)):
            x = norm(layer(jax.nn.leaky_relu(x) if index else x))
        return x


class DenseEncoder(Dense):
    def __call__(self, features: ops.Maps) -> Values:
        return super().__call__(features.mean((1, 2), jnp.float32, keepdims=True))[:, 0, 0]


class DenseDecoder(nnx.Module):
    def __init__(self, shape: tuple[int, ...], widths: Sequence[int], dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shape, self.dense = shape, Dense(widths, dtype, rngs)

    def __call__(self, values: Values) -> ops.Maps:
        return jnp.broadcast_to(self.dense(values[:, None, None]), (len(values), *self.shape))


class Grid(nnx.Module):
    """How values lie in a map: on as fine a square grid as the halved features have, at 16 channels or more."""

    def __init__(self, shape: tuple[int, ...], values: int) -> None:
        halved = -(-min(shape[:2]) // 2)
        self.side = int(ops.owners(halved, max(math.isqrt(values // _FEWEST_CHANNELS), 1))[-1]) + 1
        self.channels, self.values = -(-values // self.side**2), values

    def pool(self, x: ops.Maps) -> ops.Maps:
        if x.shape[1:3] == (self.side, self.side):
            return x
        rows, columns = (np.eye(self.side, dtype=np.float32)[ops.owners(size, self.side)] for size in x.shape[1:3])
        shares = np.einsum("ha,wb->hwab", rows, columns)
        sums = (x[:, :, :, None, None] * shares[..., None]).sum((1, 2))
        return sums / np.maximum(shares.sum((0, 1)), 1)[..., None]

    def flatten(self, x: ops.Maps) -> Values:
        return x.reshape(len(x), -1)[:, : self.values]

    def unflatten(self, values: Values) -> ops.Maps:
        return ops.resized(values, self.side**2 * self.channels).reshape(len(values), self.side, self.side, -1)


class BottleNetEncoder(nnx.Module):
    """2x2 conv at stride 2, an average onto the grid, BN, and a sigmoid. Its mean of ½ would only waste power."""

    def __init__(self, shape: tuple[int, ...], values: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.grid = Grid(shape, values)
        self.conv = Conv(shape[-1], self.grid.channels, 2, stride=2, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(self.grid.channels)

    def __call__(self, features: ops.Maps) -> Values:
        return self.grid.flatten(jax.nn.sigmoid(self.norm(self.grid.pool(self.conv(features)))) - 0.5)


class BottleNetDecoder(nnx.Module):
    """2x2 transposed conv at stride 2, BN, ReLU, and upsampling to the features' size."""

    def __init__(self, shape: tuple[int, ...], values: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shape, self.grid = shape, Grid(shape, values)
        self.spread = Conv(self.grid.channels, 4 * shape[-1], 1, dtype=dtype, rngs=rngs)
        self.norm = BatchNorm(shape[-1])

    def __call__(self, values: Values) -> ops.Maps:
        x = jax.nn.relu(self.norm(ops.from_cells(self.spread(self.grid.unflatten(values)), 2)))
        return ops.upsample(x, *self.shape[:2])


class StridedEncoder(nnx.Module):
    """3x3 conv at stride 2, GDN, PReLU, and an average onto the grid."""

    def __init__(self, shape: tuple[int, ...], values: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.grid = Grid(shape, values)
        self.conv = Conv(shape[-1], self.grid.channels, 3, stride=2, dtype=dtype, rngs=rngs)
        self.gdn, self.activation = GDN(self.grid.channels), PReLU(self.grid.channels)

    def __call__(self, features: ops.Maps) -> Values:
        return self.grid.flatten(self.grid.pool(self.activation(self.gdn(self.conv(features)))))


class StridedDecoder(nnx.Module):
    """1x1 conv, inverse GDN, PReLU, upsampling to the features' size, 3x3 conv, BN and PReLU."""

    def __init__(self, shape: tuple[int, ...], values: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shape, self.grid = shape, Grid(shape, values)
        inner, channels = self.grid.channels, shape[-1]
        self.mix = Conv(inner, inner, 1, dtype=dtype, rngs=rngs)
        self.gdn, self.rectify = InverseGDN(inner), PReLU(inner)
        self.conv = UpsampledConv(inner, channels, 3, dtype=dtype, rngs=rngs)
        self.norm, self.activation = BatchNorm(channels), PReLU(channels)

    def __call__(self, values: Values) -> ops.Maps:
        x = self.rectify(self.gdn(self.mix(self.grid.unflatten(values))))
        return self.activation(self.norm(self.conv(x, *self.shape[:2])))
