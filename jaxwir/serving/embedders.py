"""The model behind an index or a server: a trained run, or a pretrained ResNet."""

import os
from typing import NamedTuple

import numpy as np
from flax import nnx

from jaxwir import backends
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.halves import Halves, identify
from jaxwir.evaluation.inference import Frozen
from jaxwir.io import files
from jaxwir.nn import ops, pretrained
from jaxwir.nn.cnns import Features
from jaxwir.nn.layers import Images
from jaxwir.nn.resnet import Trunk
from jaxwir.runtime import devices, pure

DEFAULT_WEIGHTS = "hf:timm/resnet18.tv_in1k"
PRETRAINED_SIZE = 224

Place = str | os.PathLike[str]


class Origin(NamedTuple):
    """Where an embedder is kept. One of the two is empty."""

    run: str = ""
    weights: str = ""

    def __str__(self) -> str:
        return self.run or self.weights


def origin(run: Place | None, weights: Place | None, otherwise: Origin | None = None) -> Origin:
    """What the user named, spelt so that it will always mean the same."""
    if run and weights:
        raise JaxwirError("the embedder is a run or pretrained weights, but not both")
    if run:
        return Origin(run=str(files.place(run)))
    if otherwise and not weights:
        return otherwise
    return Origin(weights=pretrained.pinned(os.fspath(weights or DEFAULT_WEIGHTS)))


class _Pretrained(nnx.Module):
    def __init__(self, trunk: Trunk) -> None:
        self.trunk = trunk

    def device_half(self, images: Images) -> Features:
        return ops.channel_means(self.trunk(pretrained.standardise(images))[-1])


def _pretrained(source: str) -> Halves:
    devices.start()
    arrays, dtype = pretrained.read(source), devices.compute_dtype("auto")
    blueprint, shapes = pure.outline(lambda: Trunk(*pretrained.layout(arrays, source), dtype, nnx.Rngs(0)))
    trunk = blueprint({name: np.zeros(shape.shape, shape.dtype) for name, shape in shapes.items()})
    pretrained.load(trunk, arrays, source)
    identity = identify(PRETRAINED_SIZE, pure.split(trunk)[1])
    backends.convert(trunk, frozen=[trunk])
    return Halves(Frozen(_Pretrained(trunk)), identity, "features", PRETRAINED_SIZE, trunk.widths[-1], ())


def load(origin: Origin) -> Halves:
    if not origin.run:
        return _pretrained(origin.weights)
    from jaxwir.experiment import open_run  # slow to import

    return open_run(origin.run).halves()
