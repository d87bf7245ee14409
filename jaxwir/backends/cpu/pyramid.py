"""SE-PyramidNet on a CPU. In training, units of one padded width are stacked, and share one compiled loop."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.backends import folding, pyramid
from jaxwir.backends.cpu import ops, stacks
from jaxwir.backends.cpu.blocks import KEPT, blockwise, keep, measured, scan
from jaxwir.backends.cpu.convnets import Folded, convolve, moments_of, observe, train_layers
from jaxwir.backends.cpu.layouts import as_array, laid_out, pack, whole
from jaxwir.backends.cpu.planar.kernels import Kernel
from jaxwir.backends.cpu.planar.maps import AnyMaps, Planar
from jaxwir.backends.folding import Affine, Moments, round_up
from jaxwir.nn import backbones
from jaxwir.nn.layers import Logits
from jaxwir.nn.ops import Maps
from jaxwir.nn.pyramid import PyramidUnit
from jaxwir.nn.units import EXPANSION


@jax.custom_vjp
def _power_sums(x: Planar) -> tuple[Planar, Float[Array, "2 channels"]]:
    """Σx and Σx² for each channel, in a pass of their own. Read x from the result, and its gradients add up in one."""
    return x, blockwise(lambda _, x: x.power_sums(), None, x).sum(0)


_power_sums.defvjp(lambda x: (_power_sums(x), x), lambda x, grads: (grads[0].with_power_gradient(x, grads[1]),))


def _shortcut(x: Planar, stride: int, channels: int) -> Planar:
    return (x.average_pool().astype(x.dtype) if stride == 2 else x).with_channels(channels)


@jax.custom_vjp
def _add_branch(x: Planar, branch: Planar, gated: Affine) -> Planar:
    """Its backward pass reads the wide gradient as it comes, and never writes it out in float32."""
    return (gated(branch) + x).astype(x.dtype)


def _add_branch_backward(saved: tuple[Planar, Array], grad: Planar) -> tuple:
    branch, scale = saved
    return grad, grad * scale, Affine(grad.sums(per_image=True, times=branch), grad.sums(per_image=True))


_add_branch.defvjp(
    lambda x, branch, gated: (_add_branch(x, branch, gated), (branch, gated.scale)), _add_branch_backward
)


def _branch_affine(unit: pyramid.Padded, pooled: Float[Array, "batch width"], gram: Array) -> tuple[Affine, Moments]:
    """What the last norm and the gate do to each image's hW in training, and that norm's moments.

    Both follow from the narrow maps h, through their `pooled` means and `gram` = E[hᵀh]: hW has the mean E[h]W and
    the variance diag(Wᵀ Cov[h] W).
    """
    mean = pooled.mean(0)
    rows = jnp.concatenate([gram - jnp.outer(mean, mean), mean[None]])  # without `pooled`, which devices share out
    spread, pooled = (jnp.matmul(x, unit.expand, precision="highest") for x in (rows, pooled))
    moments = spread[-1], jnp.maximum((spread[:-1] * unit.expand).sum(0), 0)
    norm = unit.norms[3].normalising(*moments)
    factor = unit.gate(norm(pooled)) if unit.gate else jnp.ones_like(pooled)
    return Affine(factor * norm.scale, factor * norm.shift), moments


def _train_unit(stride: int, x: Planar, unit: pyramid.Padded) -> tuple[Planar, tuple[Moments, ...]]:
    dtype = x.dtype

    def reduce(weights: tuple[Kernel, Array], x: Planar) -> Planar:
        kernel, bias = weights
        return (x.conv(kernel) + bias).astype(dtype)

    def rectify(norm: Affine, h: Planar) -> tuple[Planar, Array, Array]:
        h = norm(h).relu().astype(dtype)
        return h, h.means(), h.gram(dtype)[None]

    def expand(kernel: Kernel, h: Planar, x: Planar, gated: Affine) -> Planar:
        return _add_branch(_shortcut(x, stride, gated.scale.shape[1]), h.conv(kernel), gated)

    (x, sums), packed = _power_sums(keep(x)), functools.partial(pack, dtype=dtype, pixels=x.pixels)
    norm = unit.norms[0].normalising(*(first := moments_of(x, sums)))
    folded = packed((norm.scale[:, None] * unit.reduce)[None, None]), norm.shift @ unit.reduce
    h, sums, x = measured(reduce, folded, x, hands_on=True)
    norm = unit.norms[1].normalising(*(second := moments_of(h, sums)))
    h, sums, _ = measured(convolve, (norm, packed(unit.spatial, stride=stride)), h)
    h, pooled, gram = blockwise(rectify, unit.norms[2].normalising(*(third := moments_of(h, sums))), h)
    gated, fourth = _branch_affine(unit, keep(pooled), keep(gram.sum(0) / h.pixels))
    return blockwise(expand, packed(unit.expand[None, None]), keep(h), x, gated), (first, second, third, fourth)


def _width(unit: PyramidUnit) -> int:
    return pyramid.padded_width(pyramid.width_of(unit))


def _train_stack(units: Sequence[PyramidUnit], maps: AnyMaps, dtype: DTypeLike) -> Planar:
    """Units of one stride and padded width. Their wide maps are computed again in the backward pass."""
    x, width = whole(maps).astype(dtype), _width(units[0])
    body, pixels = (
        jax.checkpoint(functools.partial(_train_unit, units[0].spatial.stride), prevent_cse=False, policy=KEPT),
        x.pixels,
    )
    if len(units) == 1:  # it may change the maps' shape, which a scan forbids
        x, moments = body(x, pyramid.pad(units[0], x.shape[-1], width))
        pyramid.record(units[0], moments, pixels, x.pixels)
        return x
    x, moments = scan(body, x.with_channels(EXPANSION * width), stacks.stack(units, width))
    stacks.record(units, moments, pixels)
    return x


@jax.jit  # so that units of one shape are traced once
def _run_unit(maps: AnyMaps, unit: pyramid.Folded) -> Planar:
    (reduce, spatial, expand), biases, gate = unit
    x = laid_out(maps).with_channels(reduce.window.inputs).astype(reduce.dtype)
    h = (x.conv(reduce) + biases[0]).relu()
    h = (h.conv(spatial) + biases[1]).relu().astype(x.dtype).map(ops.written)
    branch = h.conv(expand) + biases[2]
    branch = branch * gate(h.means()) if gate else branch
    return (_shortcut(x, spatial.window.stride, branch.shape[-1]) + branch).astype(x.dtype).map(ops.written)


def _fold(unit: PyramidUnit) -> pyramid.Folded:
    """Less padding would cost more in compiling than it saves."""
    folded = pyramid.fold(unit, round_up(len(unit.norm1.scale), 16), round_up(pyramid.width_of(unit), 4))
    kernels = zip(folded.kernels, (1, unit.spatial.stride, 1), strict=True)
    return folded._replace(kernels=tuple(pack(kernel, unit.spatial.dtype, None, stride) for kernel, stride in kernels))


class PyramidNet(backbones.PyramidNet):
    def freeze(self) -> None:
        self.channels = tuple(len(unit.norm4.scale) for unit in self.units)
        self.folded: list = nnx.data([Folded.of(self.stem), *map(_fold, self.units)])
        del self.stem, self.units

    def _units(self, x: AnyMaps, start: int, stop: int) -> Planar:
        if not hasattr(self, "folded"):
            groups = itertools.groupby(self.units[start:stop], lambda u: (_width(u), u.spatial.stride == 2 and id(u)))
            for _, group in groups:
                x = _train_stack(list(group), x, self.stem.conv.dtype)
            return whole(x).with_channels(len(self.units[stop - 1].norm4.scale))
        units: list = self.folded[1:]
        # One loop for each size of map, since smaller maps fit the cache in larger blocks.
        edges = sorted({start, stop, *(k + 1 for k in range(start, stop) if units[k].kernels[1].window.stride == 2)})
        for a, b in itertools.pairwise(edges):
            x = blockwise(lambda units, x: functools.reduce(_run_unit, units, x), units[a:b], x)
        return whole(x).with_channels(self.channels[stop - 1])

    def front(self, images: Maps, cut: int) -> Maps:
        if hasattr(self, "folded"):
            return as_array(self._units(blockwise(Folded.__call__, self.folded[0], images), 0, cut))
        x, norm = train_layers([self.stem], images)
        return as_array(self._units(norm(x), 0, cut))

    def back(self, features: Maps, cut: int) -> Logits:
        is_frozen = hasattr(self, "folded")
        dtype = self.folded[0].kernel.dtype if is_frozen else self.stem.conv.dtype
        x = self._units(ops.cast(features, dtype), cut, self.depth)
        norm = folding.fixed(self.head.norm) if is_frozen else observe(self.head.norm, *_power_sums(x))
        return self.head.linear(norm(x).relu().means())
