"""What each cut costs the device and the server, counted from shapes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from jaxwir import config as configs
from jaxwir import cost, devices, pure
from jaxwir.cost import Cost
from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.systems.e2e import assembly

Shape = tuple[int, ...]


class CutCost(NamedTuple):
    """For one image. The device's figures include the encoder, and the server's the decoder."""

    cut: int
    features: Shape
    device_macs: int
    device_parameters: int
    server_macs: int
    server_parameters: int


def _tracer(build: Callable[[], nnx.Module]) -> Callable[[Callable, Shape], Cost]:
    def for_inference() -> nnx.Module:
        model = build()
        model.eval()
        return model

    outline = pure.outline(for_inference)
    return lambda function, shape: cost.trace(function, *outline, jax.ShapeDtypeStruct((1, *shape), jnp.float32))


def _declared(layers: list[tuple[Shape, Cost]]) -> Iterator[tuple[Shape, Cost, Cost]]:
    """The features' shape and the two halves' costs at each cut, from a backbone's own list of its layers."""
    costs = [layer_cost for _, layer_cost in layers]
    for cut in range(1, len(layers) - 1):
        yield layers[cut][0], cost.total(costs[: cut + 1]), cost.total(costs[cut + 1 :])


def _traced(parts: assembly.Assembly, depth: int, side: int) -> Iterator[tuple[Shape, Cost, Cost]]:
    """The same for any backbone, by tracing it."""
    trace = _tracer(lambda: parts.backbone(nnx.Rngs(0)))
    for cut in range(1, depth + 1):
        shape = parts.feature_shape(cut)
        front = trace(lambda model, x, cut=cut: model.front(x, cut), (side, side, 3))
        yield shape, front, trace(lambda model, x, cut=cut: model.back(x, cut), shape)


def _codec(parts: assembly.Assembly, shape: Shape) -> tuple[Cost, Cost]:
    trace = _tracer(lambda: nnx.List(parts.codec(shape, nnx.Rngs(0))))
    return trace(lambda pair, x: pair[0](x), shape), trace(lambda pair, x: pair[1](x), (2 * parts.data_symbols,))


def profile(config: ConfigDict | Mapping[str, Any], classes: int = 100) -> list[CutCost]:
    """MACs of convolutions, dense layers and GDN, and trainable parameters, at every cut."""
    settings = configs.check(config)
    if settings["system"] != "e2e":
        raise JaxwirError(f"profile compares the cuts of an e2e model, and a {settings['system']} model has no cut")
    if classes < 2:
        raise JaxwirError(f"classes must be 2 or more, not {classes}")
    devices.prepare()
    parts, side = assembly.Assembly(settings | {"cut": 1}, classes), settings["data"]["image_size"]
    parts.check()
    backbone = nnx.eval_shape(lambda: parts.backbone(nnx.Rngs(0)))

    with ops.as_defined():
        halves = _declared(backbone.costs(side)) if hasattr(backbone, "costs") else _traced(parts, backbone.depth, side)
        rows = []
        for cut, (shape, front, back) in enumerate(halves, 1):
            encoder, decoder = _codec(parts, shape)
            rows.append(CutCost(cut, shape, *cost.total([front, encoder]), *cost.total([decoder, back])))
    return rows
