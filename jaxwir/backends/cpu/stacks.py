"""The weights of several SE-PyramidNet units as padded stacks, for one compiled loop.

XLA compiles a kernel for every slice, however small. So like vectors are joined first, and are then moved together.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxwir.backends import pyramid
from jaxwir.backends.folding import Moments, padded
from jaxwir.nn.layers import BatchNorm
from jaxwir.nn.pyramid import PyramidUnit
from jaxwir.nn.units import EXPANSION


@dataclasses.dataclass
class _Unpadded:
    weight: Array
    sizes: tuple[int, ...]


def _real(vectors: Sequence[Array], size: int) -> Bool[np.ndarray, "units size"]:
    """Where a stack of these vectors is not padding."""
    return np.arange(size) < np.array([[len(x)] for x in vectors])


def _stack(*each: _Unpadded) -> Array:
    weights, sizes = [own.weight for own in each], each[0].sizes
    if weights[0].ndim > 1:
        return jnp.stack([padded(x, *sizes) for x in weights])
    real = _real(weights, *sizes)
    return jnp.concatenate(weights)[real.cumsum().reshape(real.shape) - 1] * real


def stack(units: Sequence[PyramidUnit], width: int) -> pyramid.Padded:
    each = (pyramid.pad(unit, EXPANSION * width, width, fit=lambda x, *sizes: _Unpadded(x, sizes)) for unit in units)
    return jax.tree.map(_stack, *each)


def record(units: Sequence[PyramidUnit], stacked: Sequence[Moments], pixels: int) -> None:
    """Update the running statistics of all the units' first norms as those of one norm, and so on."""
    for norms, moments in zip(zip(*map(pyramid.norms_of, units), strict=True), stacked, strict=True):
        means, variances = [norm.mean[...] for norm in norms], [norm.var[...] for norm in norms]
        real = _real(means, moments[0].shape[1])
        joined, ends = BatchNorm(int(real.sum())), real.sum(1).cumsum()[:-1]
        joined.mean[...], joined.var[...] = jnp.concatenate(means), jnp.concatenate(variances)
        joined.update(moments[0][real], moments[1][real], pixels)
        for norm, mean, var in zip(norms, *(jnp.split(x[...], ends) for x in (joined.mean, joined.var)), strict=True):
            norm.mean[...], norm.var[...] = mean, var
