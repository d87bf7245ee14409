"""What each cut costs the device and the server, counted from shapes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxwir.config import Settings
from jaxwir.evaluation import cost
from jaxwir.evaluation.cost import Cost
from jaxwir.nn import ops
from jaxwir.runtime import pure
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


def backbone_costs(parts: assembly.Assembly, cuts: Sequence[int] | None = None) -> list[tuple[Shape, Cost, Cost]]:
    """The features' shape and the two halves' costs, by default at every cut.

    They come from a backbone's own list of its layers if it has one, and else from tracing it.
    """
    side, backbone = parts.settings["data"]["image_size"], nnx.eval_shape(lambda: parts.backbone(nnx.Rngs(0)))
    cuts, found = cuts or range(1, backbone.depth + 1), []
    parts.require_cut(backbone, max(cuts))
    if hasattr(backbone, "costs"):
        shapes, costs = zip(*backbone.costs(side), strict=True)
        return [(shapes[cut], cost.total(costs[: cut + 1]), cost.total(costs[cut + 1 :])) for cut in cuts]
    with ops.as_defined():
        trace = _tracer(lambda: parts.backbone(nnx.Rngs(0)))
        for cut in cuts:
            shape = parts.feature_shape(cut)
            front = trace(lambda model, x, cut=cut: model.front(x, cut), (side, side, 3))
            found.append((shape, front, trace(lambda model, x, cut=cut: model.back(x, cut), shape)))
    return found


def codec_costs(parts: assembly.Assembly, shape: Shape) -> tuple[Cost, Cost]:
    with ops.as_defined():
        trace = _tracer(lambda: nnx.List(parts.codec(shape, nnx.Rngs(0))))
        return trace(lambda pair, x: pair[0](x), shape), trace(lambda pair, x: pair[1](x), (2 * parts.data_symbols,))


def at_every_cut(settings: Settings, classes: int) -> list[CutCost]:
    """MACs of convolutions, dense layers and GDN, and trainable parameters."""
    parts, rows = assembly.Assembly(settings | {"cut": 1}, classes), []
    parts.check()
    for cut, (shape, front, back) in enumerate(backbone_costs(parts), 1):
        encoder, decoder = codec_costs(parts, shape)
        rows.append(CutCost(cut, shape, *cost.total([front, encoder]), *cost.total([decoder, back])))
    return rows
