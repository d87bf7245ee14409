"""The algebra that both backends' forms of SE-PyramidNet share.

A unit's wide maps, of 4D channels, dominate its memory traffic, so no norm is applied to them by itself. Widths
are padded with zeros, so that neighbouring units share their compiled code and products are aligned.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Array, Float

from jaxwir.backends.folding import Affine, Moments, fixed, learned, padded, round_up
from jaxwir.nn.pyramid import PyramidUnit
from jaxwir.nn.units import EXPANSION


class Gate(NamedTuple):
    """Squeeze and excitation: from pooled maps, one factor in (0, 1) for each image and channel."""

    squeeze: Array
    squeeze_bias: Array
    excite: Array
    excite_bias: Array

    def __call__(self, pooled: Float[Array, "batch k"]) -> Float[Array, "batch n"]:
        return jax.nn.sigmoid(jax.nn.relu(pooled @ self.squeeze + self.squeeze_bias) @ self.excite + self.excite_bias)


class Padded(NamedTuple):
    """One unit's weights. Every channel of padding stays zero, since its norm's scale and shift are zero."""

    norms: tuple[Affine, ...]
    reduce: Float[Array, "inputs width"]
    spatial: Float[Array, "3 3 width width"]
    expand: Float[Array, "width outputs"]
    gate: Gate | None


def width_of(unit: PyramidUnit) -> int:
    return unit.spatial.kernel.shape[-1]


def norms_of(unit: PyramidUnit) -> tuple:
    return unit.norm1, unit.norm2, unit.norm3, unit.norm4


def padded_width(width: int) -> int:
    """Wide units can afford twice the padding, which halves the number of shapes to compile."""
    return round_up(width, 8 if width <= 64 else 16)


def pad(
    unit: PyramidUnit, inputs: int, width: int, outputs: int = 0, *, frozen: bool = False, fit: Callable = padded
) -> Padded:
    """The norms are what they do at inference if `frozen`, and otherwise their learned scale and shift.

    `fit(weight, *sizes)` pads each weight.
    """
    outputs = outputs or EXPANSION * min(width, padded_width(width_of(unit)))
    hidden, gate = round_up(width // 4, 8), None
    norms = zip(map(fixed if frozen else learned, norms_of(unit)), (inputs, width, width, outputs), strict=True)
    if unit.gate is not None:
        layers = (unit.gate.squeeze, outputs, hidden), (unit.gate.excite, hidden, outputs)
        gate = Gate(*(x for at, a, b in layers for x in (fit(at.kernel[...], a, b), fit(at.bias[...], b))))  # type: ignore[index]
    return Padded(
        tuple(Affine(fit(scale, size), fit(shift, size)) for (scale, shift), size in norms),
        fit(unit.reduce.kernel[...].reshape(-1, width_of(unit)), inputs, width),
        fit(unit.spatial.kernel[...], width, width),
        fit(unit.expand.kernel[...].reshape(width_of(unit), -1), width, outputs),
        gate,
    )


def record(unit: PyramidUnit, moments: tuple[Moments, ...], pixels_in: int, pixels_out: int) -> None:
    """Update the running statistics of the unit's four norms."""
    for norm, own, count in zip(norms_of(unit), moments, (pixels_in, pixels_in, pixels_out, pixels_out), strict=True):
        norm.update(*(x[: len(norm.mean)] for x in own), count)


class Folded(NamedTuple):
    """One unit at inference: three convolutions with all four norms folded in, and a gate on the narrow maps."""

    kernels: tuple
    biases: tuple
    gate: Gate | None


def fold(unit: PyramidUnit, inputs: int, width: int, outputs: int = 0) -> Folded:
    (norm1, norm2, norm3, norm4), reduce, spatial, expand, gate = pad(unit, inputs, width, outputs, frozen=True)
    reduce, expand = reduce * norm2.scale, expand * norm4.scale
    if gate:  # pooling commutes with the last convolution
        gate = gate._replace(squeeze=expand @ gate.squeeze, squeeze_bias=norm4.shift @ gate.squeeze + gate.squeeze_bias)
    kernels = (norm1.scale[:, None] * reduce)[None, None], spatial * norm3.scale, expand[None, None]
    return Folded(kernels, (norm1.shift @ reduce + norm2.shift, norm3.shift, norm4.shift), gate)
