"""The SE-PyramidNet unit, in one form for training and one for inference.

A unit is BN, 1x1 conv to D, BN, ReLU, 3x3 conv, BN, ReLU, 1x1 conv to 4D, BN, optionally squeeze
and excitation, and a shortcut that appends zero channels.

Widths are padded, so that neighbouring units share one shape and one compiled body. Padding
changes nothing: its weights start at zero and get zero gradient, except at a unit's output,
which later units read as live channels. A mask cuts the gradient there.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops
from jaxwir.nn.blocks import KEPT, blockwise, keep, measured, scan
from jaxwir.nn.feature_maps import AnyMaps, FeatureMaps, Kernel
from jaxwir.nn.layers import Affine, BatchNorm, power_sums
from jaxwir.nn.layouts import laid_out, pack, whole

EXPANSION = 4
_WIDE = 64


class UnitShape(NamedTuple):
    """The true size of one unit."""

    inputs: int
    width: int
    stride: int

    @property
    def outputs(self) -> int:
        return EXPANSION * self.width

    @property
    def squeezed(self) -> int:
        return max(self.width // 4, 1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def padded_width(width: int, pad_to: int) -> int:
    """Wide units can afford twice the padding, which halves the number of bodies that they compile."""
    return round_up(width, pad_to if width <= _WIDE else 2 * pad_to)


def _live(sizes: Sequence[int], padded: int) -> Float[np.ndarray, "units padded"]:
    return (np.arange(padded) < np.array(sizes)[:, None]).astype(np.float32)


class Gate(NamedTuple):
    """Squeeze and excitation: from pooled maps, one factor in (0, 1) for each image and channel."""

    squeeze: Array
    squeeze_bias: Array
    excite: Array
    excite_bias: Array

    def __call__(self, pooled: Float[Array, "batch k"]) -> Float[Array, "batch n"]:
        return jax.nn.sigmoid(jax.nn.relu(pooled @ self.squeeze + self.squeeze_bias) @ self.excite + self.excite_bias)


def _shortcut(x: FeatureMaps, stride: int, channels: int) -> FeatureMaps:
    return (x.halve().astype(x.dtype) if stride == 2 else x).with_channels(channels)


@jax.custom_vjp
def _add_branch(x: FeatureMaps, branch: FeatureMaps, gated: Affine) -> FeatureMaps:
    """Its backward pass reads the wide gradient as it comes, and never writes it out in float32."""
    return (gated(branch) + x).astype(x.dtype)


def _add_branch_backward(saved: tuple[FeatureMaps, Array], grad: FeatureMaps) -> tuple:
    branch, scale = saved
    return grad, grad * scale, Affine(grad.sums(per_image=True, times=branch), grad.sums(per_image=True))


_add_branch.defvjp(
    lambda x, branch, gated: (_add_branch(x, branch, gated), (branch, gated.scale)), _add_branch_backward
)


class FoldedUnit(NamedTuple):
    """One unit at inference, with all four norms folded into its convolutions."""

    reduce: Kernel
    reduce_bias: Array
    spatial: Kernel
    spatial_bias: Array
    expand: Kernel
    expand_bias: Array
    gate: Gate | None

    @jax.jit  # so that units of one shape are traced once
    def __call__(self, maps: AnyMaps) -> FeatureMaps:
        dtype = self.reduce.dtype
        x = laid_out(maps).with_channels(self.reduce.window.inputs).astype(dtype)
        h = (x.conv(self.reduce) + self.reduce_bias).relu()
        h = (h.conv(self.spatial) + self.spatial_bias).relu().astype(dtype).map(ops.written)
        branch = h.conv(self.expand) + self.expand_bias
        branch = branch * self.gate(h.means()) if self.gate else branch
        return (_shortcut(x, self.spatial.window.stride, branch.shape[-1]) + branch).astype(dtype).map(ops.written)


class Units(nnx.Module):
    """Consecutive units of one stride, with every weight padded to one width and stacked on a leading axis."""

    def __init__(self, shapes: Sequence[UnitShape], pad_to: int, gated: bool, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.shapes, self.stride, self.gated, self.dtype = tuple(shapes), shapes[0].stride, gated, dtype
        width = padded_width(shapes[-1].width, pad_to)
        # A scan's input must be as wide as its output; a lone unit takes what the stack before it writes.
        lone_inputs = EXPANSION * padded_width(-(-shapes[0].inputs // EXPANSION), pad_to) if len(shapes) == 1 else 0
        read = _live([s.inputs for s in shapes], lone_inputs or EXPANSION * width)
        inner = _live([s.width for s in shapes], width)
        written = _live([s.outputs for s in shapes], EXPANSION * width)
        squeezed = _live([s.squeezed for s in shapes], shapes[-1].squeezed)

        def he_std(rows: np.ndarray, columns: np.ndarray) -> Array:
            """Variance 2 / fan-out where both the row and the column are live."""
            return jnp.asarray(rows)[:, :, None] * (columns * np.sqrt(2 / columns.sum(1, keepdims=True)))[:, None]

        stds = [
            he_std(read, inner),
            jnp.broadcast_to(he_std(inner, inner)[:, None, None] / 3, (len(shapes), 3, 3, width, width)),
            he_std(inner, written),
            # The gate's dense layers have variance 1 / (3 fan-in), as in PyTorch.
            he_std(squeezed, written).mT / 6**0.5,
            he_std(written, squeezed).mT / 6**0.5,
        ]
        # One draw serves all five, because each call of the generator is slow to compile.
        ends = list(itertools.accumulate(std.size for std in stds))
        draws = jnp.split(jax.random.normal(rngs.params(), (ends[-1],)), ends[:-1])
        self.reduce_kernel, self.spatial_kernel, self.expand_kernel, squeeze, excite = (
            nnx.Param(std * draw.reshape(std.shape)) for std, draw in zip(stds, draws, strict=True)
        )
        if gated:
            self.squeeze, self.squeeze_bias = squeeze, nnx.Param(jnp.zeros(squeezed.shape))
            self.excite, self.excite_bias = excite, nnx.Param(jnp.zeros(written.shape))
        self.norm1, self.norm2, self.norm3, self.norm4 = (BatchNorm(live) for live in (read, inner, inner, written))

    def _train_one(self, x: FeatureMaps, written: Array) -> FeatureMaps:
        """One unit on batch statistics; `self` holds that unit's weights alone.

        The wide maps dominate memory traffic, so no norm touches them. The first is folded into
        the 1x1 conv. The last takes its moments from the narrow maps h, as E[hW] = E[h]W and
        E[(hW)²] = diag(WᵀE[hᵀh]W), and is applied with the gate in the residual sum.
        """
        dtype, stride = self.dtype, self.stride

        def reduce(weights: tuple[Kernel, Array], x: FeatureMaps) -> FeatureMaps:
            kernel, bias = weights
            return (x.conv(kernel) + bias).astype(dtype)

        def convolve(weights: tuple[Affine, Kernel], h: FeatureMaps) -> FeatureMaps:
            norm, kernel = weights
            return norm(h).relu().conv(kernel).astype(dtype)

        def rectify(norm: Affine, h: FeatureMaps) -> tuple[FeatureMaps, Array, Array]:
            h = norm(h).relu().astype(dtype)
            return h, h.means(), h.gram(dtype)[None]

        def expand(kernel: Kernel, h: FeatureMaps, x: FeatureMaps, gated: Affine) -> FeatureMaps:
            return _add_branch(_shortcut(x, stride, len(written)), h.conv(kernel), gated)

        (x, sums), packed = power_sums(keep(x)), functools.partial(pack, dtype=dtype, pixels=x.pixels)
        norm1, kernel = self.norm1.affine(x, sums), self.reduce_kernel[...]
        folded = packed((norm1.scale[:, None] * kernel)[None, None]), norm1.shift @ kernel
        h, sums, x = measured(reduce, folded, x, hands_on=True)
        h, sums, _ = measured(
            convolve, (self.norm2.affine(h, sums), packed(self.spatial_kernel[...], stride=stride)), h
        )
        (h, pooled, gram), kernel = blockwise(rectify, self.norm3.affine(h, sums), h), self.expand_kernel[...]
        pooled = jnp.matmul(keep(pooled), kernel, precision="highest")
        mean_square = (jnp.matmul(keep(gram.sum(0) / h.pixels), kernel, precision="highest") * kernel).sum(0)
        norm4 = self.norm4.observe(keep(pooled.mean(0)), mean_square, h.pixels)
        if self.gated:
            gate = Gate(self.squeeze[...], self.squeeze_bias[...], self.excite[...], self.excite_bias[...])
            factor = written * gate(written * norm4(pooled))
        else:
            factor = jnp.broadcast_to(written, pooled.shape)
        gated = Affine(factor * norm4.scale, factor * norm4.shift)
        return blockwise(expand, packed(kernel[None, None]), keep(h), x, gated)

    def __call__(self, maps: AnyMaps, start: int, stop: int) -> FeatureMaps:
        """Train units `start` to `stop - 1` of this stack: run them, and update their statistics."""
        graph, params, stats = nnx.graphdef(self), nnx.state(self, nnx.Param), nnx.state(self, nnx.BatchStat)
        written = _live([s.outputs for s in self.shapes], self.expand_kernel.shape[-1])

        def one(x: FeatureMaps, own: tuple) -> tuple[FeatureMaps, nnx.State]:
            params, stats, written = own
            unit = nnx.merge(graph, params, stats, copy=True)
            return unit._train_one(x, written), nnx.state(unit, nnx.BatchStat)

        body = jax.checkpoint(one, prevent_cse=False, policy=KEPT)
        x = whole(maps).astype(self.dtype).with_channels(self.reduce_kernel.shape[1])
        if stop - start > 1:
            x, updated = scan(body, x, jax.tree.map(lambda leaf: leaf[start:stop], (params, stats, written)))
        else:  # a lone unit may change the maps' shape, which a scan forbids
            x, updated = body(x, jax.tree.map(lambda leaf: leaf[start], (params, stats, written)))
        nnx.update(self, jax.tree.map(lambda old, new: jnp.asarray(old).at[start:stop].set(new), stats, updated))
        return x

    def folded(self) -> list[FoldedUnit]:
        """The same units for inference. Weights held as NumPy arrays are folded in NumPy, with no compiling."""
        norms = [norm.fixed_affine() for norm in (self.norm1, self.norm2, self.norm3, self.norm4)]
        units, packed = [], functools.partial(pack, dtype=self.dtype, pixels=None)
        lanes = 4 if ops.on_cpu() else 8  # less padding would cost more in compiling than it saves
        for i, shape in enumerate(self.shapes):
            read, written = (slice(round_up(channels, 16)) for channels in (shape.inputs, shape.outputs))
            inner = slice(round_up(shape.width, lanes))
            norm1, norm2, norm3, norm4 = (Affine(norm.scale[i], norm.shift[i]) for norm in norms)
            reduce = (self.reduce_kernel[i] * norm2.scale)[:, inner]
            spatial = (self.spatial_kernel[i] * norm3.scale)[:, :, inner, inner]
            expand = (self.expand_kernel[i] * norm4.scale)[inner]
            gate = None
            if self.gated:  # pooling commutes with the last conv, so the gate reads the narrow maps
                squeeze_bias = norm4.shift @ self.squeeze[i] + self.squeeze_bias[i]
                gate = Gate(
                    expand @ self.squeeze[i], squeeze_bias, self.excite[i][:, written], self.excite_bias[i][written]
                )
            units.append(
                FoldedUnit(
                    reduce=packed((norm1.scale[:, None] * reduce)[None, None, read]),
                    reduce_bias=norm1.shift @ reduce + norm2.shift[inner],
                    spatial=packed(spatial, stride=self.stride),
                    spatial_bias=norm3.shift[inner],
                    expand=packed(expand[None, None, :, written]),
                    expand_bias=norm4.shift[written],
                    gate=gate,
                )
            )
        return units
