"""The reconstruction as one loop over its stages, on only the tiles that were sent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxwir.nn import ops
from jaxwir.nn.sensing import CORRECTION_SCALE, Measurements, Reconstructor


def stacked_kernels(network: Reconstructor) -> list[Array]:
    """The denoiser's three and the refiner's two, each with a first axis for the stages."""
    stages = ([*one.convs, *other.convs] for one, other in zip(network.denoisers, network.refiners, strict=True))
    return [jnp.stack([conv.kernel[...] for conv in convs]) for convs in zip(*stages, strict=True)]


def reconstruct(
    convolve: Callable[[ops.Maps, Sequence[Any]], ops.Maps],
    apply: Callable,
    weights: tuple[tuple[Array, Array], Sequence[Any]],
    x: ops.Maps,
    y: Measurements,
    sent: ops.Maps,
) -> ops.Maps:
    """`convolve` runs unpadded convolutions with ReLUs between, and `apply` is `tiles.everywhere` or the like."""
    ((forward, inverse), kernels), cell = weights, x.shape[1] // y.shape[1]

    def live(x: ops.Maps, sent: Array) -> ops.Maps:
        return x * sent.repeat(cell, 1).repeat(cell, 2)

    def stage(x: ops.Maps, kernels: Sequence[Any]) -> tuple[ops.Maps, None]:
        def denoise(x: ops.Maps, y: Measurements, sent: Array) -> tuple[ops.Maps, ops.Maps]:
            x = live(x[:, 3:-3, 3:-3] + CORRECTION_SCALE * convolve(x, kernels[:3]), sent)
            error = ops.from_cells((y - ops.to_cells(x, cell) @ forward) @ inverse, cell)
            return x + error, error

        def refine(error: ops.Maps, x: ops.Maps, sent: Array) -> ops.Maps:
            return x + live(CORRECTION_SCALE * convolve(error, kernels[3:]), sent)

        x, error = apply(denoise, 3, x, y, sent)
        return apply(refine, 2, error, x, sent), None

    return lax.scan(stage, x, kernels)[0]
