"""Traced operations on each value of a CPU's feature maps, put off until something reads their result.

The reader then does them a block at a time, in the cache. For `relayout`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jaxwir.backends.cpu import layouts, ops
from jaxwir.backends.cpu.blocks import blockwise
from jaxwir.backends.cpu.planar.maps import Planar

Equation = Any  # a `JaxprEqn`, whose variables here are all arrays

FLOATS = jnp.float32, jnp.bfloat16

# The layout holds values that belong to no pixel. Only operations whose slopes are finite everywhere may meet them.
_SMOOTH = {"add", "sub", "mul", "neg", "abs", "max", "min", "square", "tanh", "logistic", "erf", "erfc"}
_SMOOTH |= {"select_n", "lt", "le", "gt", "ge", "stop_gradient"}


def bind(equation: Equation, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """Do a traced operation again."""
    with equation.ctx.manager:
        results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params | changes))
    return results if equation.primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True, eq=False)
class Pending:
    """The result of an equation, whose operands are `Planar`, pending too, or the same at every pixel."""

    equation: Equation
    operands: tuple

    @property
    def shape(self) -> tuple[int, ...]:
        return self.equation.outvars[0].aval.shape

    @property
    def dtype(self) -> np.dtype:
        return self.equation.outvars[0].aval.dtype


Value = Array | Planar | Pending


def _walk(value: Value, seen: set[int]) -> Iterator[Value]:
    """Each distinct value that goes into this one, after its own operands."""
    if id(value) not in seen:
        seen.add(id(value))
        for operand in value.operands if isinstance(value, Pending) else ():
            yield from _walk(operand, seen)
        yield value


def array(value: Value) -> Array:
    """As the traced function had it."""
    found: dict[int, Array] = {}
    for node in _walk(value, set()):
        if isinstance(node, Pending):
            (found[id(node)],) = bind(node.equation, [found[id(operand)] for operand in node.operands])
        else:
            found[id(node)] = layouts.as_array(node)
    return found[id(value)]


def sources(value: Value) -> list[Planar]:
    return [each for each in _walk(value, set()) if isinstance(each, Planar)]


@functools.cache
def _activations() -> dict[str, Callable]:
    """JAX's own that have a derivative of their own, by where they are defined."""
    return {_origin(jax.make_jaxpr(each)(0.0).eqns[0]): each for each in (jax.nn.relu, jax.nn.relu6)}


def _origin(call: Equation) -> str:
    return call.params["call_jaxpr"].jaxpr.debug_info.func_src_info


def _on_rows(equation: Equation, operands: Sequence[Value]) -> Callable[..., Array] | None:
    """The equation for operands in float32 and in any order of pixels, if it has such a form."""
    name, params = equation.primitive.name, equation.params
    if name == "convert_element_type":
        is_float = equation.invars[0].aval.dtype in FLOATS and params["new_dtype"] in FLOATS
        return (lambda x: ops.cast(ops.cast(x, params["new_dtype"]), jnp.float32)) if is_float else None
    if name == "custom_jvp_call":  # any other keeps its own derivative only as it was traced
        return _activations().get(_origin(equation))
    is_smooth = (name == "integer_pow" and params["y"] > 0) or (name == "div" and not sources(operands[1]))
    return (lambda *operands: equation.primitive.bind(*operands, **params)) if is_smooth or name in _SMOOTH else None


def put_off(equation: Equation, operands: Sequence[Value]) -> Value | None:
    """The equation's result, if it can stay in the layout."""
    if equation.primitive.name == "broadcast_in_dim" and equation.outvars[0].aval.ndim == 4:
        is_scalar = equation.invars[0].aval.shape == () and equation.invars[0].aval.dtype in FLOATS
        return (
            Pending(equation, tuple(operands)) if is_scalar and math.prod(equation.params["shape"][1:3]) > 1 else None
        )
    maps = [each for operand in operands for each in sources(operand)]
    if not (maps and _on_rows(equation, operands)) or equation.outvars[0].aval.shape != maps[0].shape:
        return None
    laid_out = []
    for operand, variable in zip(operands, equation.invars, strict=True):
        shape, is_plain = variable.aval.shape, not isinstance(operand, Planar | Pending)
        is_whole = is_plain and shape == maps[0].shape
        if is_plain and (variable.aval.dtype not in FLOATS or (math.prod(shape[1:3]) > 1 and not is_whole)):
            return None
        laid_out.append(layouts.whole(array(operand)) if is_whole else operand)
    result = Pending(equation, tuple(laid_out))
    if len({(each.shape, each.grid[1:]) for each in sources(result)}) > 1:
        return None
    # A chain of residual sums would otherwise be done again, from its start, by each of its readers.
    is_long = len(sources(result)) > 2 and result.dtype in FLOATS
    return read(lambda _, x: x.astype(result.dtype), None, result) if is_long else result


def read(work: Callable[[PyTree, Planar], PyTree], weights: PyTree, value: Value) -> PyTree:
    """`blockwise(work, weights, value)`, where each block of the value is made as it is needed, in float32."""
    nodes: list[Any] = list(_walk(value if sources(value) else layouts.whole(array(value)), set()))
    places = {id(node): place for place, node in enumerate(nodes)}
    images, _, _, channels = value.shape
    maps, per_image, per_channel, steps = {}, {}, {}, {}
    for place, node in enumerate(nodes):
        if isinstance(node, Pending):
            function = _on_rows(node.equation, node.operands) or (lambda x: x)  # what a broadcast is left to do
            steps[place] = function, [places[id(operand)] for operand in node.operands]
        elif isinstance(node, Planar):
            maps[place] = node
        elif np.ndim(node) and len(node) > 1:
            per_image[place] = jnp.broadcast_to(node.astype(jnp.float32)[:, 0, 0], (images, channels))
        else:
            per_channel[place] = jnp.asarray(node, jnp.float32).ravel() if np.ndim(node) else jnp.float32(node)

    def on_block(weights: tuple[PyTree, dict], block: tuple[dict, dict]) -> PyTree:
        (weights, per_channel), (maps, per_image) = weights, block
        zeros = next(iter(maps.values())).map(lambda x: jnp.zeros(x.shape))
        rows = {place: ops.cast(x.data, jnp.float32) for place, x in maps.items()}
        rows |= {place: (zeros + x).data for place, x in (per_channel | per_image).items()}
        for place, (function, operands) in steps.items():
            rows[place] = function(*(rows[operand] for operand in operands))
        return work(weights, zeros.map(lambda _: rows[max(rows)]))

    return blockwise(on_block, (weights, per_channel), (maps, per_image))  # type: ignore[arg-type]
