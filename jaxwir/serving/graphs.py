"""Functions of one image as ONNX graphs of any batch size."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax import lax
from jax.extend import core
from onnx import helper, numpy_helper

from jaxwir.serving import bundle

OPSET = 21
_IR_VERSION = 10  # the one that came with that set of operators, so that older runtimes load the files
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def _pad(x: jax.Array, value: jax.Array, *, padding_config: Sequence[tuple[int, int, int]]) -> jax.Array:
    """`lax.pad` by concatenation. jax2onnx 0.20 fails on the original when the batch size is free."""
    if any(min(low, high) < 0 or interior for low, high, interior in padding_config):
        return lax.pad(x, value, padding_config)
    for axis, (low, high, _) in enumerate(padding_config):
        before, after = (lax.full((*x.shape[:axis], n, *x.shape[axis + 1 :]), value) for n in (low, high))
        x = lax.concatenate([part for part in (before, x, after) if part.size], axis)
    return x


def _replay(traced: core.ClosedJaxpr, *args: jax.Array) -> list[jax.Array]:
    """A traced function as its bare primitives, with nested calls written out and `_pad` for padding."""
    known = dict(zip([*traced.jaxpr.constvars, *traced.jaxpr.invars], [*traced.consts, *args], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [variable.val if isinstance(variable, core.Literal) else known[variable] for variable in variables]

    for equation in traced.jaxpr.eqns:
        primitive, inputs = equation.primitive, read(equation.invars)
        if primitive.name in _CALLS:
            results: Any = _replay(equation.params[_CALLS[primitive.name]], *inputs)
        else:
            results = (_pad if primitive is lax.pad_p else primitive.bind)(*inputs, **equation.params)
        known.update(zip(equation.outvars, results if primitive.multiple_results else [results], strict=True))
    return read(traced.jaxpr.outvars)


def graph(
    function: Callable, one: jax.ShapeDtypeStruct, name: str, outputs: Sequence[str], about: Mapping[str, str]
) -> onnx.ModelProto:
    """`function` takes a batch, but is traced on one image and mapped: models may call `len`, which fixes a size."""
    bundle.runtime()  # before jax2onnx imports it
    import jax2onnx

    traced = jax.make_jaxpr(function)(jax.ShapeDtypeStruct((1, *one.shape), one.dtype))

    def of_one(x: jax.Array) -> list[jax.Array]:
        return [y[0] for y in _replay(traced, x[None])]

    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch") + one.shape, one.dtype)
    logging.getLogger("jax2onnx").setLevel(logging.ERROR)
    model: Any = jax2onnx.to_onnx(jax.vmap(of_one), [batch], opset=OPSET, input_names=[name], output_names=outputs)
    model.ir_version = _IR_VERSION
    helper.set_model_props(model, dict(about))
    return model


def prepend_fitting(model: onnx.ModelProto, size: int) -> None:
    """Give a graph of square float pixels a uint8 input of any size, cropped and scaled as by `images.fit`."""
    constants = {"size": np.array([size, size]), "two": np.array([2]), "black": np.float32(0), "white": np.float32(255)}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(x), f"fit_{n}") for n, x in constants.items())
    bicubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "antialias": 1, "exclude_outside": 1}
    steps: list[tuple[str, list[str], str, dict[str, Any]]] = [
        ("Shape", ["pixels"], "fit_sides", {"start": 1, "end": 3}),
        ("ReduceMin", ["fit_sides"], "fit_side", {}),
        ("Expand", ["fit_side", "fit_two"], "fit_square", {}),
        ("CenterCropPad", ["pixels", "fit_square"], "fit_cropped", {"axes": [1, 2]}),
        ("Cast", ["fit_cropped"], "fit_floats", {"to": onnx.TensorProto.FLOAT}),
        ("Resize", ["fit_floats", "", "", "fit_size"], "fit_scaled", {"axes": [1, 2], **bicubic}),
        ("Clip", ["fit_scaled", "fit_black", "fit_white"], model.graph.input[0].name, {}),
    ]
    for position, (operator, inputs, output, options) in enumerate(steps):
        model.graph.node.insert(position, helper.make_node(operator, inputs, [output], **options))
    any_size = helper.make_tensor_value_info("pixels", onnx.TensorProto.UINT8, ["batch", "height", "width", 3])
    model.graph.input[0].CopyFrom(any_size)
