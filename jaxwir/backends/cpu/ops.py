"""Rounding and products of plain arrays, as a CPU runs them fastest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxwir.nn.ops import Maps


def to_bits(tree: PyTree) -> PyTree:
    """bfloat16 arrays as uint16. To move bfloat16 about, XLA's CPU backend converts all of it, and back."""
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x, tree)


def from_bits(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x, tree)


_barrier = jax.jit(lax.optimization_barrier)


@jax.custom_jvp
def written(x: Array) -> Array:
    """x, materialised. XLA would otherwise compute it again inside each of its consumers."""
    return set_xla_metadata(_barrier(x), inlineable="false")


written.defjvp(lambda xs, tangents: (written(*xs), tangents[0]))


@functools.partial(jax.jit, inline=True)
def _nearest_bfloat16(x: Array) -> Array:
    """Ties go away from zero. XLA's own rounding also guards NaNs that no CPU makes, which halves a loop's speed."""
    bits = lax.bitcast_convert_type(x, jnp.uint32) + np.uint32(0x8000)
    return lax.bitcast_convert_type((bits >> np.uint32(16)).astype(jnp.uint16), jnp.bfloat16)


_narrow, _widen = jax.custom_vjp(_nearest_bfloat16), jax.custom_vjp(lambda x: x.astype(jnp.float32))
_narrow.defvjp(lambda x: (_narrow(x), None), lambda _, grad: (_widen(grad),))
_widen.defvjp(lambda x: (_widen(x), None), lambda _, grad: (_narrow(grad),))
_SINGLE, _HALF = np.dtype(jnp.float32), np.dtype(jnp.bfloat16)
_QUICK_CASTS = {(_SINGLE, _HALF): _narrow, (_HALF, _SINGLE): _widen}


def cast(x: Any, dtype: DTypeLike) -> Any:
    """`x.astype(dtype)`, with a CPU's quicker rounding in both passes. NumPy arrays stay NumPy arrays."""
    quick = _QUICK_CASTS.get((x.dtype, np.dtype(dtype)))
    return quick(x) if quick and not isinstance(x, np.ndarray) else x.astype(dtype)


def linear(function: Callable[[Array], Array], adjoint: Callable[[Array], Array], x: Array) -> Array:
    """`function(x)`, whose gradient is `adjoint` and not the scatters and pads that JAX would derive."""
    paired = jax.custom_vjp(function)
    paired.defvjp(lambda x: (paired(x), None), lambda _, grad: (adjoint(grad),))
    return paired(x)


def product(a: Array, b: Array, dtype: DTypeLike, *, transposed: bool = False) -> Array:
    """ab, or abᵀ, of operands rounded to `dtype`, summed in float32. A CPU has no quick form of aᵀb."""
    lead = tuple(range(a.ndim - 2))
    contracted = (a.ndim - 1,), (b.ndim - 1 if transposed else b.ndim - 2,)
    a, b = cast(a, dtype), cast(b, dtype)
    return lax.dot_general(a, b, (contracted, (lead, lead)), preferred_element_type=jnp.float32)


def row_major(x: Array) -> Array:
    """Make XLA write these matrices out row by row. On the CPU, it multiplies any other layout in float32."""
    if isinstance(x, np.ndarray):
        return x
    return lax.optimization_barrier(x.reshape(*x.shape[:-2], -1)).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Float[Array, "*lead k"], kernel: Float[Array, "k n"], dtype: DTypeLike) -> Float[Array, "*lead n"]:
    """x @ kernel, as `product` has it. Unlike `jnp.matmul`, it keeps both backward products in `dtype` too."""
    return product(x.reshape(-1, x.shape[-1]), kernel, dtype).reshape(*x.shape[:-1], -1)


def _matmul_backward(dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    (x, kernel), grad = saved, grad.reshape(-1, grad.shape[-1])
    x_grad = product(grad, kernel, dtype, transposed=True).reshape(x.shape)
    rows = x.reshape(len(grad), -1)
    if rows.size > grad.size + kernel.size:  # (gᵀx)ᵀ then transposes fewer values
        kernel_grad = row_major(product(row_major(grad.T), rows, dtype)).T
    else:
        kernel_grad = product(row_major(rows.T), grad, dtype)
    return cast(x_grad, x.dtype), cast(kernel_grad, kernel.dtype)


matmul.defvjp(lambda x, kernel, dtype: (matmul(x, kernel, dtype), (x, kernel)), _matmul_backward)


def _taps(x: Maps, size: int, stride: int) -> Maps:
    height, width = (side - size + 1 for side in x.shape[1:3])
    corners = [((0, i, j, 0), (len(x), i + height, j + width, x.shape[-1])) for i, j in np.ndindex(size, size)]
    return jnp.concatenate([lax.slice(x, *corner, (1, stride, stride, 1)) for corner in corners], axis=-1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def patches(x: Maps, size: int, stride: int, dtype: DTypeLike) -> Maps:
    """im2col, in float32. Each value is rounded once, before it is copied."""
    return from_bits(_taps(written(to_bits(cast(x, dtype))), size, stride)).astype(jnp.float32)


patches.defjvp(lambda size, stride, dtype, xs, dxs: (patches(*xs, size, stride, dtype), _taps(dxs[0], size, stride)))
