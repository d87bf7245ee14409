"""Depthwise convolution of one block of a CPU's feature maps, as a sum of shifted rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar import reductions
from jaxwir.backends.cpu.planar.kernels import Window
from jaxwir.backends.cpu.planar.phases import ACROSS, DOWN, Grid, Phases, Rows, taps
from jaxwir.nn.ops import resized

Filters = Float[Array, "size size channels"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def conv(grid: Grid, window: Window, kernel: Filters, x: Phases) -> Rows:
    """At an odd stride, the result at stride 1. At an even one, the result at stride 2, with one value a tile."""
    size, before, phases = window.size, window.padding[0], 2 if window.stride % 2 else 1
    shifted = [ops.written(grid.read(x, ACROSS, offset - before))[:, :, None] for offset in range(size + phases - 1)]

    def one_phase(down: int, across: int) -> Array:
        reads = ((grid.read(shifted[j + across], DOWN, i + down - before), i, j) for i, j in np.ndindex(size, size))
        return ops.written(functools.reduce(jnp.add, (x[:, 0] * kernel[i, j, :, None] for x, i, j in reads)))

    return jnp.stack([one_phase(*phase) for phase in np.ndindex(phases, phases)], 1).reshape(len(x), -1)


def _backward(grid: Grid, window: Window, saved: tuple[Filters, Phases], grad: Rows) -> tuple[Filters, Phases]:
    (kernel, x), grad = saved, ops.written(grad)
    read = ops.written(taps(x, grid, window)).reshape(-1, *grad.shape)
    if window.stride % 2:
        kernel_grad = jnp.stack([reductions.summed(1, tap, grad) for tap in read])
    else:
        kernel_grad, grad = ops.written(read * grad).sum(-1), ops.written(resized(grad, 4 * grid.tiles))
    x_grad = conv(grid, window.mirrored(), kernel[::-1, ::-1], grad.reshape(x.shape))
    return kernel_grad.reshape(kernel.shape), ops.written(x_grad).reshape(x.shape)


conv.defvjp(lambda grid, window, kernel, x: (conv(grid, window, kernel, x), (kernel, x)), _backward)
