"""Each plain module that has a form for accelerators, and those forms that are short."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxwir.backends import folding, tiles, upsampling
from jaxwir.backends.accelerator.norms import normalise
from jaxwir.backends.accelerator.pyramid import PyramidNet
from jaxwir.backends.sensing import reconstruct, stacked_kernels
from jaxwir.nn import layers, ops, resnet, sensing
from jaxwir.nn.layers import convolve
from jaxwir.nn.ops import Maps

_ROUNDS = 16  # of the loop over tiles, if every tile is in use

# Along one axis: 1 where output pixel a of a pair reads pixel b of the input's pair i through tap t.
_PAIRS = np.fromfunction(lambda a, i, b, t: a + t == 2 * i + b, (2, 2, 2, 3)).astype(np.float32)


class ConvNorm(layers.ConvNorm):
    """Frozen, it is one convolution with a bias. A ResNet's stem convolves cells of 2x2 pixels, at stride 1."""

    def freeze(self) -> None:
        self.folded = nnx.data(tuple(x.astype(self.conv.dtype) for x in folding.folded(self)))
        del self.conv.kernel, self.norm

    def __call__(self, x: Maps) -> Maps:
        conv, is_frozen = self.conv, hasattr(self, "folded")
        x, kernel = x.astype(conv.dtype), self.folded[0] if is_frozen else conv.kernel[...].astype(conv.dtype)
        if (len(kernel), conv.stride) == (7, 2):  # three colours alone would leave the matrix units idle
            kernel = ops.to_cells(jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).transpose(3, 0, 1, 2), 2)
            y = convolve(ops.to_cells(ops.even(x), 2), kernel.transpose(1, 2, 3, 0), 1, (2, 1))
        else:
            y = convolve(x, kernel, conv.stride, conv.padding)
        if is_frozen:
            return y + self.folded[1]
        y, moments = normalise(y, folding.learned(self.norm), False)
        self.norm.update(*moments, y.size // y.shape[-1])
        return y


class Trunk(resnet.Trunk):
    """Pools one axis at a time, since the gradient of XLA's own pooling is a scatter."""

    CALLS_ITS_LAYERS = True

    def start(self, images: Maps) -> Maps:
        x = ops.surrounded(self.stem(images), 1)  # zeros are safe before a ReLU
        for axis, size in enumerate(x.shape[1:3], 1):
            left, middle, right = (lax.slice_in_dim(x, tap, tap + size - 2, 2, axis) for tap in range(3))
            x = jnp.maximum(jnp.maximum(left, middle), right)
        return nnx.relu(x)


class UpsampledConv(layers.UpsampledConv):
    def __call__(self, x: Maps, height: int, width: int) -> Maps:  # type: ignore[override]
        size, _, inputs, outputs = self.kernel.shape
        kernel = folding.padded(self.kernel[...].astype(self.dtype), folding.round_up(outputs, 8))
        products = jnp.einsum(
            "bsk,tkn->bstn", x.astype(self.dtype).reshape(len(x), -1, inputs), kernel.reshape(size**2, inputs, -1)
        )
        table = upsampling.table(x.shape, size, height, width).mT.reshape(height * width, -1).astype(self.dtype)
        y = jnp.broadcast_to(table, (len(x), *table.shape)) @ products.reshape(len(x), table.shape[1], -1)
        return y[..., :outputs].reshape(len(x), height, width, outputs)


def _paired(kernels: Float[Array, "stages 3 3 k n"]) -> Float[Array, "stages 2 2 4k 4n"]:
    stages, _, _, inputs, outputs = kernels.shape
    table = np.einsum("aibt,cjdu->ijbdactu", _PAIRS, _PAIRS)
    paired = jnp.einsum("ijbdactu,stukn->sijbdkacn", table, kernels, precision="highest")
    return paired.reshape(stages, 2, 2, 4 * inputs, 4 * outputs)


def _convolve_cells(x: Maps, kernels: Sequence[Array]) -> Maps:
    height, width = (side - 2 * len(kernels) for side in x.shape[1:3])
    h = ops.to_cells(ops.even(x.astype(kernels[0].dtype)), 2)
    for index, kernel in enumerate(kernels):
        h = convolve(nnx.relu(h) if index else h, kernel, 1, (0, 0))
    return ops.from_cells(h, 2)[:, :height, :width].astype(jnp.float32)


class Reconstructor(sensing.Reconstructor):
    """Convolves cells of 2x2 pixels, whose four times as many channels fill the matrix units."""

    def __call__(self, sampler: sensing.Sampler, y: sensing.Measurements, sent: sensing.Sent, tile: int = 0) -> Maps:
        mask, apply = sent[..., None].astype(y.dtype), tiles.everywhere
        if tile and jax.sharding.get_abstract_mesh().size <= 1:  # one list of tiles would send pixels between devices
            used = ops.to_cells(mask, tile).any(-1)
            apply = tiles.InUse.of(used, -(-used.size // _ROUNDS))
        kernels = [_paired(kernel).astype(self.refiners[0].convs[0].dtype) for kernel in stacked_kernels(self)]
        return reconstruct(_convolve_cells, apply, (sampler.matrices(), kernels), sampler.invert(y), y, mask)


FORMS = {form.__base__: form for form in (ConvNorm, Trunk, UpsampledConv, Reconstructor, PyramidNet)}
