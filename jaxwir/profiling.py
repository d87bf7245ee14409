"""What each cut costs the device and the server, counted from shapes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxwir import assembly, cost, devices, pure
from jaxwir import config as configs
from jaxwir.cost import Cost
from jaxwir.errors import JaxwirError
from jaxwir.nn import ops


class CutCost(NamedTuple):
    """For one image. The device's figures include the encoder, and the server's the decoder."""

    cut: int
    features: tuple[int, ...]
    device_macs: int
    device_parameters: int
    server_macs: int
    server_parameters: int


def _one(shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *shape), jnp.float32)


def _tracer(build: Callable[[], nnx.Module]) -> Callable[[Callable, tuple[int, ...]], Cost]:
    def for_inference() -> nnx.Module:
        model = build()
        model.eval()
        return model

    outline = pure.outline(for_inference)
    return lambda function, shape: cost.trace(function, *outline, _one(shape))


def profile(config: ConfigDict | Mapping[str, Any], classes: int = 100) -> list[CutCost]:
    """MACs of convolutions, dense layers and GDN, and trainable parameters, at every cut."""
    settings = configs.check(config)
    if classes < 2:
        raise JaxwirError(f"classes must be 2 or more, not {classes}")
    devices.prepare()
    parts, side = assembly.Assembly(settings | {"cut": 1}, classes), settings["data"]["image_size"]
    parts.check()
    backbone = nnx.eval_shape(lambda: parts.backbone(nnx.Rngs(0)))
    own = backbone.costs(side) if hasattr(backbone, "costs") else None
    trace_backbone = None if own else _tracer(lambda: parts.backbone(nnx.Rngs(0)))

    rows = []
    with ops.as_defined():
        for cut in range(1, backbone.depth + 1):
            if own:
                shape, front, back = own[cut][0], *(cost.total([c for _, c in part]) for part in (own[: cut + 1], own[cut + 1 :]))
            else:
                shape = parts.feature_shape(cut)
                front = trace_backbone(lambda model, x, cut=cut: model.front(x, cut), (side, side, 3))
                back = trace_backbone(lambda model, x, cut=cut: model.back(x, cut), shape)
            trace_codec = _tracer(lambda shape=shape: nnx.List(parts.codec(shape, nnx.Rngs(0))))
            encoder = trace_codec(lambda pair, x: pair[0](x), shape)
            decoder = trace_codec(lambda pair, x: pair[1](x), (2 * parts.data_symbols,))
            rows.append(CutCost(cut, shape, *cost.total([front, encoder]), *cost.total([decoder, back])))
    return rows
