"""Convolutions of one block of a CPU's feature maps, as matrix products: Winograd's where it applies, else im2col.

XLA's own has no bfloat16 form on a CPU, and its gradient is many times slower inside a loop.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar import winograd
from jaxwir.backends.cpu.planar.kernels import Kernel, Window
from jaxwir.backends.cpu.planar.phases import Grid, Phases, Rows, summed_taps, taps

# Below this many channels, in or out, Winograd's transforms and its 16 small products cost more than they save.
_WINOGRAD_MIN_CHANNELS = 20


def pack(kernel: Float[Array, "size size k n"], window: Window, dtype: DTypeLike, pixels: int | None) -> Kernel:
    """Weights multiply from the left, so each pass has its own form of them. NumPy arrays need no compiling."""
    *_, inputs, outputs = kernel.shape
    is_wide = min(inputs, outputs) >= _WINOGRAD_MIN_CHANNELS
    # On few pixels, transforming the kernel at every step costs more than it saves.
    if window[:2] == (3, 1) and is_wide and (not pixels or pixels > outputs):
        forward = winograd.kernel_tiles(ops.row_major(kernel.swapaxes(2, 3)))
        if not pixels:
            return Kernel(window, dtype, ops.cast(forward, dtype))
        backward = trained = winograd.kernel_tiles(kernel, mirrored=True)
    else:
        # With few outputs, all taps' products are smaller than the input's copies would be, so they come first.
        if window.size > 1 and window.stride == 1 and 4 * outputs <= inputs and not is_wide:
            backward = kernel[::-1, ::-1].transpose(2, 0, 1, 3).reshape(inputs, -1)
        else:
            backward = kernel.reshape(-1, outputs)
        forward = ops.row_major(backward.T)
        if not pixels:
            return Kernel(window, dtype, ops.cast(forward, dtype))
        trained = min(backward, forward, key=len)  # a product is quicker with its longer side last
    forward, backward = (ops.cast(lax.stop_gradient(x), dtype) for x in (forward, backward))
    return Kernel(window, dtype, forward, backward, trained)


def _gradient(kernel: Kernel, found: Array | None) -> Kernel:
    return dataclasses.replace(jax.tree.map(jnp.zeros_like, kernel), trained=found)


@jax.custom_vjp
def _mix(kernel: Kernel, x: Rows) -> Rows:
    return ops.product(kernel.values, x, kernel.dtype)


def _mix_backward(saved: tuple[Kernel, Rows], grad: Rows) -> tuple[Kernel, Rows]:
    kernel, x = saved
    grad, found = ops.written(ops.cast(grad, kernel.dtype)), None
    if kernel.trained is not None:
        fewer, more = sorted((x, grad), key=len)
        found = ops.product(fewer, more, kernel.dtype, transposed=True)
    backward = ops.row_major(kernel.values.T) if kernel.backward is None else kernel.backward
    return _gradient(kernel, found), ops.cast(ops.product(backward, grad, kernel.dtype), x.dtype)


_mix.defvjp(lambda kernel, x: (_mix(kernel, x), (kernel, x)), _mix_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _winograd(grid: Grid, kernel: Kernel, x: Phases) -> Rows:
    tiles = winograd.input_tiles(x, grid, kernel.window.padding[0], kernel.dtype)
    return winograd.untile(ops.product(kernel.values, tiles, kernel.dtype))


def _winograd_backward(grid: Grid, saved: tuple[Kernel, Phases], grad: Rows) -> tuple[Kernel, Phases]:
    """The input's gradient is a convolution with the mirrored kernel, whose tiles serve the kernel's too.

    That kernel gradient is right for the 3x3 filters behind the tiles, which is all that is trained.
    """
    (kernel, x), found = saved, None
    grad = ops.written(grad).reshape(-1, *x.shape[1:])
    tiles = winograd.input_tiles(grad, grid, 2 - kernel.window.padding[0], kernel.dtype)
    if kernel.trained is not None:
        found = ops.product(winograd.output_tiles(x, kernel.dtype), tiles, kernel.dtype, transposed=True)
    backward = ops.row_major(kernel.values[winograd.MIRROR].mT) if kernel.backward is None else kernel.backward
    x_grad = ops.written(winograd.untile(ops.product(backward, tiles, kernel.dtype)))
    return _gradient(kernel, found), x_grad.reshape(x.shape)


_winograd.defvjp(lambda grid, kernel, x: (_winograd(grid, kernel, x), (kernel, x)), _winograd_backward)


def _columns(x: Phases, grid: Grid, window: Window, dtype: DTypeLike) -> Rows:
    """im2col. Each value is rounded once, before it is copied."""
    return ops.cast(ops.from_bits(taps(ops.to_bits(ops.cast(x, dtype)), grid, window)), jnp.float32)


def conv(x: Rows, grid: Grid, kernel: Kernel) -> Rows:
    """At an odd stride, the result at stride 1. At an even one, the result at stride 2, with one value a tile."""
    window, dtype = kernel.window, kernel.dtype
    if window.size == 1:
        return _mix(kernel, x if window.stride % 2 else x[:, : grid.tiles])
    if kernel.values.ndim == 2 and kernel.values.shape[1] == window.inputs:  # `pack` put the products first
        mirrored = window.mirrored()
        summed, columns = (lambda x: summed_taps(x, grid, mirrored)), (lambda x: _columns(x, grid, mirrored, dtype))
        return ops.linear(summed, columns, _mix(kernel, x)).reshape(-1, x.shape[1])
    # Between frozen layers, the transforms take in the bias and the ReLU. Anything longer would not vectorise.
    is_simple = kernel.trained is None and x.dtype == jnp.float32 and grid.is_full
    x = ops.cast(x, jnp.float32).reshape(len(x), 2, 2, -1)
    if kernel.values.ndim == 3:
        return _winograd(grid, kernel, x) if is_simple else ops.written(_winograd(grid, kernel, ops.written(x)))
    copies = ops.linear(lambda x: _columns(x, grid, window, dtype), lambda x: summed_taps(x, grid, window), x)
    return _mix(kernel, copies)
