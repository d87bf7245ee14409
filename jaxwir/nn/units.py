"""The SE-PyramidNet unit, in one form for training and one for inference.

A unit is BN, 1x1 conv to D, BN, ReLU, 3x3 conv, BN, ReLU, 1x1 conv to 4D, BN, optionally squeeze
and excitation, and a shortcut that appends zero channels.

Widths are padded, so that neighbouring units share one shape and one compiled body. Padding
changes nothing: its weights start at zero and get zero gradient, except at a unit's output,
which later units read as live channels. A mask cuts the gradient there.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops
from jaxwir.nn.blocks import KEPT, blockwise, keep
from jaxwir.nn.layers import Affine, BatchNorm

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


def _add_branch(x: ops.Maps, branch: ops.Maps, stride: int) -> ops.Maps:
    shortcut = ops.halve(x) if stride == 2 else x
    return (ops.with_channels(shortcut, branch.shape[-1]) + branch).astype(x.dtype)


class FoldedUnit(NamedTuple):
    """One unit at inference, with all four norms folded into its convolutions."""

    reduce: Array
    reduce_bias: Array
    spatial: Array
    spatial_bias: Array
    expand: Array
    expand_bias: Array
    gate: Gate | None

    def __call__(self, x: ops.Maps, stride: int) -> ops.Maps:
        dtype = self.reduce.dtype
        x = ops.with_channels(x, len(self.reduce)).astype(dtype)
        h = jax.nn.relu(ops.matmul(x, self.reduce, dtype) + self.reduce_bias)
        h = jax.nn.relu(ops.conv(h, self.spatial, stride, dtype) + self.spatial_bias)
        factor = self.gate(ops.pool(h, dtype))[:, None, None] if self.gate else 1
        return _add_branch(x, (ops.matmul(h, self.expand, dtype) + self.expand_bias) * factor, stride)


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

    def _train_one(self, x: ops.Maps, written: Array) -> ops.Maps:
        """One unit on batch statistics; `self` holds that unit's weights alone.

        The wide maps dominate memory traffic, so no norm touches them. The first is folded into
        the 1x1 conv. The last takes its moments from the narrow maps h, as E[hW] = E[h]W and
        E[(hW)²] = diag(WᵀE[hᵀh]W), and is applied with the gate in the residual sum.
        """
        dtype, stride = self.dtype, self.stride

        def reduce(weights: tuple[Array, Array], x: ops.Maps) -> ops.Maps:
            kernel, bias = weights
            return (ops.matmul(x, kernel, dtype) + bias).astype(dtype)

        def convolve(weights: tuple[Affine, Array], h: ops.Maps) -> ops.Maps:
            norm, kernel = weights
            return ops.conv(jax.nn.relu(norm(h)), kernel, stride, dtype).astype(dtype)

        def measure(norm: Affine, h: ops.Maps) -> tuple[Array, Array]:
            h = jax.nn.relu(norm(h)).reshape(len(h), -1, h.shape[-1])
            return h.mean(1), ops.gram(h, dtype) / h.shape[1]

        def expand(weights: tuple[Affine, Array], h: ops.Maps, x: ops.Maps, gated: Affine) -> ops.Maps:
            norm, kernel = weights
            return _add_branch(x, gated(ops.matmul(jax.nn.relu(norm(h)), kernel, dtype)), stride)

        x = keep(x)
        norm1, kernel = self.norm1.affine(x), self.reduce_kernel[...]
        h = keep(blockwise(reduce, (norm1.scale[:, None] * kernel, norm1.shift @ kernel), x))
        h = keep(blockwise(convolve, (self.norm2.affine(h), ops.pack(self.spatial_kernel[...], stride)), h))
        norm3, kernel = self.norm3.affine(h), self.expand_kernel[...]
        pooled, gram = blockwise(measure, norm3, h)
        pooled = jnp.matmul(keep(pooled), kernel, precision="highest")
        mean_square = (jnp.matmul(keep(gram.mean(0)), kernel, precision="highest") * kernel).sum(0)
        norm4 = self.norm4.observe(pooled.mean(0), mean_square, h.size // h.shape[-1])
        if self.gated:
            gate = Gate(self.squeeze[...], self.squeeze_bias[...], self.excite[...], self.excite_bias[...])
            factor = (written * gate(written * norm4(pooled)))[:, None, None]
        else:
            factor = jnp.broadcast_to(written, pooled.shape)[:, None, None]
        return blockwise(expand, (norm3, kernel), h, x, Affine(factor * norm4.scale, factor * norm4.shift))

    def __call__(self, x: ops.Maps, start: int, stop: int) -> ops.Maps:
        """Train units `start` to `stop - 1` of this stack: run them, and update their statistics."""
        graph, params, stats = nnx.graphdef(self), nnx.state(self, nnx.Param), nnx.state(self, nnx.BatchStat)
        written = _live([s.outputs for s in self.shapes], self.expand_kernel.shape[-1])

        def one(x: ops.Maps, own: tuple) -> tuple[ops.Maps, nnx.State]:
            params, stats, written = own
            unit = nnx.merge(graph, params, stats, copy=True)
            return unit._train_one(x, written), nnx.state(unit, nnx.BatchStat)

        body = jax.checkpoint(one, prevent_cse=False, policy=KEPT)
        x = ops.with_channels(x, self.reduce_kernel.shape[1]).astype(self.dtype)
        if stop - start > 1:
            x, updated = lax.scan(body, x, jax.tree.map(lambda leaf: leaf[start:stop], (params, stats, written)))
        else:  # a lone unit may change the maps' shape, which a scan forbids
            x, updated = body(x, jax.tree.map(lambda leaf: leaf[start], (params, stats, written)))
        nnx.update(self, jax.tree.map(lambda old, new: jnp.asarray(old).at[start:stop].set(new), stats, updated))
        return x

    def folded(self) -> list[FoldedUnit]:
        """The same units for inference. Weights held as NumPy arrays are folded in NumPy, with no compiling."""
        norms = [norm.fixed_affine() for norm in (self.norm1, self.norm2, self.norm3, self.norm4)]
        units = []
        for i, shape in enumerate(self.shapes):
            # Nothing is scanned here, so the maps need only fill vector registers.
            read, written = (slice(round_up(channels, 16)) for channels in (shape.inputs, shape.outputs))
            inner = slice(round_up(shape.width, 8))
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
                    reduce=(norm1.scale[:, None] * reduce)[read].astype(self.dtype),
                    reduce_bias=norm1.shift @ reduce + norm2.shift[inner],
                    spatial=ops.pack(spatial, self.stride).astype(self.dtype),
                    spatial_bias=norm3.shift[inner],
                    expand=expand[:, written].astype(self.dtype),
                    expand_bias=norm4.shift[written],
                    gate=gate,
                )
            )
        return units
