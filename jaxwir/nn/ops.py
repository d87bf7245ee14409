"""Matrix products and convolutions, in the form that each backend runs fastest.

Accelerators get XLA's own convolution. On the CPU, XLA has no bfloat16 convolution, and a
convolution's gradient is many times slower inside a loop, so there every convolution is a
matrix product: Winograd's F(2x2, 3x3) where it applies, and im2col elsewhere.

Operands are rounded to `dtype`, sums are accumulated in float32, and results are float32.
Call the products from inside `blocks.blockwise`: on the CPU they assume one device's data.
"""

import functools
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxwir.nn import winograd

Maps = Float[Array, "batch height width channels"]

# Below this many input channels, Winograd's transforms cost more than the products they save.
_WINOGRAD_MIN_CHANNELS = 8
_STRIP = 16

# A user context is part of the key of JAX's tracing cache, so the two forms never mix.
_AS_DEFINED = jax.make_user_context(False)


def as_defined() -> AbstractContextManager:
    """Within this context, a CPU traces the accelerators' form: each convolution as the one operation it is."""
    return _AS_DEFINED(True)


def on_cpu() -> bool:
    return jax.default_backend() == "cpu" and not _AS_DEFINED.value


def to_bits(tree: PyTree) -> PyTree:
    """bfloat16 arrays as uint16. To slice or update bfloat16 in a loop, XLA's CPU backend converts all of it."""
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.uint16) if x.dtype == jnp.bfloat16 else x, tree)


def from_bits(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x, tree)


@jax.custom_jvp
def written(x: Array) -> Array:
    """x, which XLA must write out. On a CPU it would otherwise compute x again inside each of its readers."""
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(x), inlineable="false") if on_cpu() else x


written.defjvp(lambda xs, tangents: (written(*xs), tangents[0]))


def _product(a: Array, b: Array, dtype: DTypeLike) -> Array:
    return jnp.matmul(a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def _row_major(x: Array) -> Array:
    """Make XLA write these matrices out row by row. On the CPU, it multiplies any other layout in float32."""
    return lax.optimization_barrier(x.reshape(*x.shape[:-2], -1)).reshape(x.shape) if on_cpu() else x


def _transposed(x: Array) -> Array:
    """x.mT, written out. A tall matrix goes in strips, since walking down its columns would miss the cache."""
    *lead, rows, columns = x.shape
    if not on_cpu() or rows % _STRIP or rows * columns < 2**16:
        return _row_major(x.mT)
    strips = written(_row_major(x.reshape(*lead, rows // _STRIP, _STRIP, columns).mT))
    return _row_major(strips.swapaxes(-3, -2).reshape(*lead, columns, rows))


def _inner_products(a: Float[Array, "*lead rows k"], b: Float[Array, "*lead rows n"], dtype: DTypeLike) -> Array:
    """aᵀb, the shape of every kernel's gradient. It is found as (bᵀa)ᵀ if that transposes fewer values."""
    (rows, k), n = a.shape[-2:], b.shape[-1]
    if rows * k > (rows + k) * n:
        return _inner_products(b, a, dtype).mT
    return _row_major(_product(_transposed(a), b, dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Float[Array, "*lead k"], kernel: Float[Array, "k n"], dtype: DTypeLike) -> Float[Array, "*lead n"]:
    """x @ kernel. Unlike `jnp.matmul`, it keeps both backward products in `dtype` too."""
    return _product(x.reshape(-1, x.shape[-1]), kernel, dtype).reshape(*x.shape[:-1], -1)


def _matmul_backward(dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    x, kernel = saved
    kernel_grad = _inner_products(x.reshape(-1, x.shape[-1]), grad.reshape(-1, grad.shape[-1]), dtype)
    return matmul(grad, _transposed(kernel), dtype).astype(x.dtype), kernel_grad.astype(kernel.dtype)


matmul.defvjp(lambda x, kernel, dtype: (matmul(x, kernel, dtype), (x, kernel)), _matmul_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def gram(x: Float[Array, "*lead rows k"], dtype: DTypeLike) -> Float[Array, "*lead k k"]:
    """xᵀx."""
    return _product(x.mT, x, jnp.float32 if on_cpu() else dtype)


gram.defvjp(
    lambda x, dtype: (gram(x, dtype), x),
    lambda dtype, x, grad: (_product(x, _row_major(grad + grad.mT), dtype).astype(x.dtype),),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _winograd(x: Maps, kernel: Float[Array, "16 k n"], dtype: DTypeLike) -> Maps:
    return winograd.untile(_product(winograd.input_tiles(x), kernel, dtype), x.shape)


def _winograd_backward(dtype: DTypeLike, saved: tuple[Array, Array], grad: Array) -> tuple[Array, Array]:
    """The input's gradient is a convolution with the mirrored kernel, whose tiles serve the kernel's too.

    That kernel gradient is right for the 3x3 filters behind the tiles, which is all that is trained.
    """
    x, kernel = saved
    tiles = winograd.input_tiles(grad)
    x_grad = winograd.untile(_product(tiles, _transposed(kernel[winograd.MIRROR]), dtype), x.shape)
    kernel_grad = _row_major(_product(_row_major(winograd.output_tiles(x)), tiles, dtype))
    return x_grad, kernel_grad[winograd.MIRROR].astype(kernel.dtype)


_winograd.defvjp(lambda x, kernel, dtype: (_winograd(x, kernel, dtype), (x, kernel)), _winograd_backward)


def rounded(x: Array, dtype: DTypeLike) -> Array:
    """A product's result in the type that suits what follows: accelerators fuse that into the product in `dtype`."""
    return x if on_cpu() else x.astype(dtype)


def even(x: Maps) -> Maps:
    """The maps in float32, with zeros appended to an odd height or width."""
    return jnp.pad(x.astype(jnp.float32), ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)))


def pack(kernel: Float[Array, "size size k n"], stride: int) -> Array:
    """A square HWIO kernel in the form that `conv` takes."""
    if on_cpu() and stride == 1 and kernel.shape[0] == 3 and kernel.shape[2] >= _WINOGRAD_MIN_CHANNELS:
        return winograd.kernel_tiles(kernel)
    return kernel


def conv(x: Maps, kernel: Array, stride: int, dtype: DTypeLike) -> Maps:
    """Convolve with a kernel from `pack`.

    The output has ceil(size / stride) pixels a side. Odd kernels are centred, as with PyTorch's
    `padding=k // 2`, which at stride 2 is not XLA's "SAME".
    """
    if kernel.ndim == 3:
        return _winograd(even(x), kernel, dtype)[:, : x.shape[1], : x.shape[2]]
    return padded_conv(x, kernel, stride, ((len(kernel) - 1) // 2, len(kernel) // 2), dtype)


def max_pool(x: Maps) -> Maps:
    """2x2 max pooling. An odd last row or column is dropped."""
    batch, height, width, channels = x.shape
    return x[:, : height // 2 * 2, : width // 2 * 2].reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))


def pooled_conv(x: Maps, kernel: Array, dtype: DTypeLike) -> Maps:
    """`max_pool` of `conv`, for inference. A tile of Winograd's is one pooling window, so it is never laid out."""
    if kernel.ndim == 4:
        return max_pool(rounded(conv(x, kernel, 1, dtype), dtype))
    maxima = winograd.tile_maxima(_product(winograd.input_tiles(even(x)), kernel, dtype), even(x).shape)
    return maxima[:, : x.shape[1] // 2, : x.shape[2] // 2]


def _taps(x: Maps, size: int, stride: int) -> list[Maps]:
    """What each tap of a kernel reads."""
    height, width = (side - size + 1 for side in x.shape[1:3])
    return [
        lax.slice(x, (0, i, j, 0), (len(x), i + height, j + width, x.shape[-1]), (1, stride, stride, 1))
        for i, j in np.ndindex(size, size)
    ]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _columns(x: Maps, size: int, stride: int, dtype: DTypeLike) -> Maps:
    """im2col. Each value is rounded once, before it is copied."""
    taps = _taps(written(to_bits(x.astype(dtype))), size, stride)
    return from_bits(jnp.concatenate(taps, axis=-1)).astype(jnp.float32)


@_columns.defjvp
def _columns_tangent(size: int, stride: int, dtype: DTypeLike, xs: tuple, tangents: tuple) -> tuple[Maps, Maps]:
    return _columns(*xs, size, stride, dtype), jnp.concatenate(_taps(tangents[0], size, stride), axis=-1)


def padded_conv(x: Maps, kernel: Array, stride: int, padding: tuple[int, int], dtype: DTypeLike) -> Maps:
    """Convolve with a square HWIO kernel, after adding this many zeros before and after each axis."""
    if not on_cpu():
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x.astype(dtype), kernel.astype(dtype), (stride, stride), (padding, padding), dimension_numbers=layout
        )
        return y.astype(jnp.float32)
    size, _, inputs, outputs = kernel.shape
    x = jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
    if stride == 1 and 4 * outputs <= inputs:  # the products are then smaller than the input's copies would be
        products = matmul(x, kernel.transpose(2, 0, 1, 3).reshape(inputs, -1), dtype)
        parts = jnp.split(products, size * size, axis=-1)
        return functools.reduce(jnp.add, (_taps(part, size, 1)[index] for index, part in enumerate(parts)))
    return matmul(_columns(x.astype(jnp.float32), size, stride, dtype), kernel.reshape(-1, outputs), dtype)


def pool(x: Maps, dtype: DTypeLike) -> Float[Array, "batch channels"]:
    """Each image's mean. On the CPU it is a product, which reads the rounded x that the next product needs anyway."""
    if not on_cpu():
        return x.mean((1, 2))
    batch, height, width, channels = x.shape
    owners = np.eye(max(batch, 2), batch, dtype=np.float32).repeat(height * width, axis=1)  # one row would be slow
    return matmul(jnp.asarray(owners), x.reshape(-1, channels), dtype)[:batch] / (height * width)


def halve(x: Maps) -> Maps:
    """2x2 average pooling. An odd last row or column is averaged over the pixels that exist."""
    batch, height, width, channels = x.shape
    x = even(x).reshape(batch, (height + 1) // 2, 2, (width + 1) // 2, 2, channels)
    rows, columns = (np.minimum(size - np.arange(0, size, 2), 2) for size in (height, width))
    return x.sum((2, 4)) / np.outer(rows, columns).astype(np.float32)[..., None]


def to_cells(x: Maps, size: int) -> Maps:
    """Each square of `size` pixels a side as one pixel, whose channels are its rows, columns and colours."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // size, size, width // size, size * channels).swapaxes(2, 3)
    return x.reshape(batch, height // size, width // size, -1)


def from_cells(x: Maps, size: int) -> Maps:
    """The inverse of `to_cells`."""
    batch, rows, columns, _ = x.shape
    return x.reshape(batch, rows, columns, size, -1).swapaxes(2, 3).reshape(batch, rows * size, columns * size, -1)


def with_channels(x: Array, channels: int) -> Array:
    """Append zero channels, or drop the last ones."""
    if channels <= x.shape[-1]:
        return x[..., :channels]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, channels - x.shape[-1])])
