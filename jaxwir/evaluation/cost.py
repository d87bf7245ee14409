"""Multiply-accumulates and parameters, counted from shapes. Nothing is run."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxwir.runtime.pure import Blueprint, equations


class Cost(NamedTuple):
    """For one image: the MACs of convolutions and dense layers, and the trainable parameters."""

    macs: int
    parameters: int


def total(costs: Sequence[Cost]) -> Cost:
    return Cost(sum(cost.macs for cost in costs), sum(cost.parameters for cost in costs))


def _macs(equation: Any) -> int:
    if equation.primitive.name == "dot_general":
        (contracted, _), _ = equation.params["dimension_numbers"]
        return equation.outvars[0].aval.size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
    if equation.primitive.name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        outputs = kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        # A transposed conv is traced as a conv over an input with zeros inserted, which cost nothing.
        return equation.outvars[0].aval.size * kernel.size // outputs // math.prod(equation.params["lhs_dilation"])
    return 0


def trace(
    function: Callable, blueprint: Blueprint, shapes: Mapping[str, Any], shape: tuple[int, ...]
) -> tuple[tuple[int, ...], Cost]:
    """For one input of this shape to `function(model, x)`: the result's shape, and the cost of what is read."""
    names, one_input = sorted(shapes), jax.ShapeDtypeStruct((1, *shape), "float32")
    jaxpr = jax.make_jaxpr(lambda weights, x: function(blueprint(weights), x))(dict(shapes), one_input).jaxpr
    read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
    used = [name for name, variable in zip(names, jaxpr.invars, strict=False) if id(variable) in read]
    macs = sum(_macs(equation) * repeats for equation, repeats in equations(jaxpr))
    parameters = sum(shapes[name].size for name in used if name in blueprint.parameters)
    return jaxpr.outvars[0].aval.shape[1:], Cost(macs, parameters)  # type: ignore[attr-defined]
