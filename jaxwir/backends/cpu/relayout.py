"""A plug-in's ordinary JAX, run on a CPU like jaxwir's own networks.

The function is traced, and its equations are done again one by one. A convolution leaves its maps in the CPU's
layout, where norms, activations, sums and pooling follow it. Any other operation gets NHWC back.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.extend import core

from jaxwir.backends.cpu import layouts, pointwise
from jaxwir.backends.cpu.planar.kernels import Window
from jaxwir.backends.cpu.planar.maps import Planar
from jaxwir.backends.cpu.pointwise import Equation, Value
from jaxwir.runtime import pure

_NHWC = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))
_SQUARES = 1, 2, 2, 1


class FlaxConv(nnx.Conv):
    """Flax's own layer, unchanged. It marks a model for `relaid`."""


def _window(equation: Equation) -> Window | None:
    """A convolution's, if it is plain and square, and its result is no larger than its input."""
    params, (x, kernel) = equation.params, (variable.aval for variable in equation.invars)
    is_plain = {*params["lhs_dilation"], *params["rhs_dilation"], params["batch_group_count"]} == {1}
    if not (is_plain and params["dimension_numbers"] == _NHWC and x.dtype in pointwise.FLOATS):
        return None
    (size, stride, padding), *others = {*zip(kernel.shape, params["window_strides"], params["padding"], strict=False)}
    fits = min(padding) >= 0 and sum(padding) < size <= min(x.shape[1:3]) + sum(padding)
    return Window(size, stride, (int(padding[0]), int(padding[1])), x.shape[-1]) if fits and not others else None


def _conv(equation: Equation, x: Value, kernel: Value) -> Value | None:
    window, dtype, result = _window(equation), x.dtype, equation.outvars[0].aval.dtype
    groups, kernel = equation.params["feature_group_count"], pointwise.array(kernel).astype(jnp.float32)
    # A larger window's copies of a block would overflow the cache.
    if not window or window.size > (7 if kernel.shape[2] <= 3 else 3):
        return None
    if groups > 1:
        if kernel.shape[2:] != (1, groups):
            return None
        return pointwise.read(lambda kernel, x: x.depthwise(kernel, window).astype(result), kernel[:, :, 0], x)
    if not (pointwise.sources(x) or layouts.repays_layout(kernel, window.stride)):
        return layouts.conv(pointwise.array(x), kernel, dtype, window.stride, window.padding, result)
    packed = layouts.pack(kernel, dtype, math.prod(x.shape[:3]), window.stride, window.padding)
    return pointwise.read(lambda kernel, x: x.conv(kernel).astype(result), packed, x)


def _sum(equation: Equation, x: Value) -> Value | None:
    axes = sorted(equation.params["axes"])
    if not pointwise.sources(x) or x.dtype != jnp.float32 or axes not in ([1, 2], [0, 1, 2]):
        return None
    sums = pointwise.read(lambda _, x: x.sums(per_image=True), None, x)
    return sums.sum(0) if 0 in axes else sums


def _pool(pool: Callable[[Planar], Planar], equation: Equation, x: Value) -> Value | None:
    """Only 2x2 windows that cover the maps."""
    params, dtype = equation.params, equation.outvars[0].aval.dtype
    is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1} and not any(map(any, params["padding"]))
    is_plain &= params["window_dimensions"] == params["window_strides"] == _SQUARES
    if not (is_plain and pointwise.sources(x)) or x.shape[1] % 2 or x.shape[2] % 2:
        return None
    return pointwise.read(lambda _, x: pool(x).astype(dtype), None, x)


_RULES: dict[str, Callable[..., Value | None]] = {
    "conv_general_dilated": _conv,
    "reduce_sum": _sum,
    "reduce_window_max": functools.partial(_pool, Planar.max_pool),
    "reduce_window_sum": functools.partial(_pool, lambda x: x.average_pool() * 4.0),
}


def _convolves(equation: Equation) -> bool:
    inner = (each for jaxpr in core.jaxprs_in_params(equation.params) for each, _ in pure.equations(jaxpr))
    return any(each.primitive is lax.conv_general_dilated_p for each in inner)


def _rewritten(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return jax.make_jaxpr(functools.partial(_on_arrays, closed.jaxpr, closed.consts))(*closed.in_avals)


def _step(equation: Equation, operands: list[Value]) -> Sequence[Value]:
    name, params = equation.primitive.name, equation.params
    if name == "jit" and (any(map(pointwise.sources, operands)) or _convolves(equation)):
        return _run(params["jaxpr"].jaxpr, params["jaxpr"].consts, operands)
    result = _RULES[name](equation, *operands) if name in _RULES else pointwise.put_off(equation, operands)
    if result is not None:
        return [result]
    arrays, bodies = list(map(pointwise.array, operands)), {}
    if name == "remat2" and _convolves(equation):
        return jax.checkpoint(functools.partial(_on_arrays, params["jaxpr"], ()), policy=params["policy"])(*arrays)
    if name in ("scan", "while") and _convolves(equation):
        bodies = {key: _rewritten(params[key]) for key in ("jaxpr", "body_jaxpr") if key in params}
    return pointwise.bind(equation, arrays, **bodies)


def _run(jaxpr: core.Jaxpr, constants: Sequence[Any], arguments: Sequence[Value]) -> list[Value]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(variables: Sequence[Any]) -> list[Value]:
        return [each.val if isinstance(each, core.Literal) else values[each] for each in variables]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _step(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _on_arrays(jaxpr: core.Jaxpr, constants: Sequence[Any], *arguments: jax.Array) -> list[jax.Array]:
    return list(map(pointwise.array, _run(jaxpr, constants, arguments)))


def relaid(function: Callable, model: nnx.Module) -> Callable:
    """The same pure function of arrays, which runs this model. It has reverse-mode gradients only."""

    def call(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = _on_arrays(closed.jaxpr, closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    has_convs = any(isinstance(layer, FlaxConv) for _, layer in nnx.iter_modules(model))
    return call if has_convs else function  # jaxwir's own networks need no second trace
