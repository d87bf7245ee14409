"""What each cut costs the device and the server, counted from shapes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from flax import nnx

from jaxwir.config import Settings
from jaxwir.evaluation import cost
from jaxwir.evaluation.cost import Cost
from jaxwir.nn.backbones import Chain
from jaxwir.runtime import pure
from jaxwir.systems.e2e.assembly import Assembly

Shape = tuple[int, ...]


class CutCost(NamedTuple):
    """For one image. The device's figures include the encoder, and the server's the decoder."""

    cut: int
    features: Shape
    device_macs: int
    device_parameters: int
    server_macs: int
    server_parameters: int


def _tracer(build: Callable[[], nnx.Module]) -> Callable[[Callable, Shape], tuple[Shape, Cost]]:
    def for_inference() -> nnx.Module:
        model = build()
        model.eval()
        return model

    outline = pure.outline(for_inference)
    return lambda function, shape: cost.trace(function, *outline, shape)


def _layer_costs(build: Callable[[], Chain], shape: Shape) -> Iterator[tuple[Shape, Cost]]:
    """The output shape and the cost of the stem, each unit and the head."""
    blueprint, shapes = pure.outline(build)
    (chain := blueprint({name: np.zeros(x.shape, x.dtype) for name, x in shapes.items()})).eval()
    for layer in (chain.stem, *chain.units, chain.head):
        shape, own = cost.trace(operator.call, *pure.split(nnx.Sequential(layer)), shape)
        yield shape, own


def backbone_costs(assembly: Assembly, cuts: Sequence[int] | None = None) -> list[tuple[Shape, Cost, Cost]]:
    """The features' shape and the two halves' costs, by default at every cut."""
    side, build = assembly.settings.data.image_size, lambda: assembly.backbone(nnx.Rngs(0))
    backbone = nnx.eval_shape(build)
    cuts, found = cuts or range(1, backbone.depth + 1), []
    assembly.require_cut(backbone, max(cuts))
    if (type(backbone).front, type(backbone).back) == (Chain.front, Chain.back):  # each layer is traced only once
        shapes, costs = zip(*_layer_costs(build, (side, side, 3)), strict=True)
        return [(shapes[cut], cost.total(costs[: cut + 1]), cost.total(costs[cut + 1 :])) for cut in cuts]
    trace = _tracer(build)
    for cut in cuts:
        shape, front = trace(lambda model, x, cut=cut: model.front(x, cut), (side, side, 3))
        found.append((shape, front, trace(lambda model, x, cut=cut: model.back(x, cut), shape)[1]))
    return found


def codec_costs(assembly: Assembly, shape: Shape) -> tuple[Cost, Cost]:
    trace = _tracer(lambda: nnx.List(assembly.codec(shape, nnx.Rngs(0))))
    values, encoder = trace(lambda pair, x: pair[0](x), shape)
    return encoder, trace(lambda pair, x: pair[1](x), values)[1]


def at_every_cut(settings: Settings, classes: int) -> list[CutCost]:
    """MACs of convolutions, dense layers and GDN, and trainable parameters."""
    assembly, rows = Assembly(settings | {"cut": 1}, classes), []
    assembly.check()
    for cut, (shape, front, back) in enumerate(backbone_costs(assembly), 1):
        encoder, decoder = codec_costs(assembly, shape)
        rows.append(CutCost(cut, shape, *cost.total([front, encoder]), *cost.total([decoder, back])))
    return rows
