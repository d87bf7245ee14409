"""A plug-in's `nnx.Conv` layers, trained like jaxwir's own on a CPU. Their weights and types stay as they are.

At inference XLA's convolution is the quicker, since each layer here has to change the layout twice.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array

from jaxwir.nn import layouts, ops


def _conv(x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any) -> Array:
    """`lax.conv_general_dilated` as Flax calls it. Only small, plain, square windows are taken over."""
    if ops.on_cpu() and x.ndim == 4 and x.dtype in (jnp.float32, jnp.bfloat16):
        sizes = kernel.shape[:2]
        pairs = lax.padtype_to_pads(x.shape[1:3], sizes, strides, padding) if isinstance(padding, str) else padding
        (size, stride, (before, after)), *others = {
            (s, t, tuple(p)) for s, t, p in zip(sizes, strides, pairs, strict=True)
        }
        is_plain = {*options["lhs_dilation"], *options["rhs_dilation"], options["feature_group_count"]} == {1}
        fits = min(before, after) >= 0 and before + after < size <= min(x.shape[1:3]) + before + after
        if is_plain and fits and size <= 3 and not others:
            window = {"stride": stride, "padding": (int(before), int(after))}
            result = options.get("preferred_element_type") or x.dtype
            return layouts.conv(x, kernel.astype(jnp.float32), x.dtype, result, **window)
    return lax.conv_general_dilated(x, kernel, strides, padding, **options)


def take_over(model: nnx.Module) -> None:
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, nnx.Conv) and layer.conv_general_dilated is lax.conv_general_dilated:
            layer.conv_general_dilated = _conv
