"""From checked settings to the model and its one stage."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from numpy.typing import ArrayLike

from jaxwir import devices, plugins, pure
from jaxwir.config import Settings
from jaxwir.data.batches import Augment
from jaxwir.data.dataset import Dataset
from jaxwir.errors import JaxwirError
from jaxwir.nn import ops
from jaxwir.nn.layers import Standardise
from jaxwir.optimizers import Recipe
from jaxwir.steps import Stage
from jaxwir.systems.mec.model import CrossEntropy, Retriever

_PROBE_BATCH = 2


@dataclasses.dataclass(frozen=True)
class Assembly:
    """Builds the model that the settings describe, for this many classes."""

    settings: Settings
    classes: int

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.settings["data"]["image_size"], self.settings["data"]["image_size"], 3

    def _network(self, rngs: nnx.Rngs) -> Any:
        dtype, features = devices.compute_dtype(self.settings["precision"]), self.settings["features"]
        return plugins.build(
            "network", self.settings["network"], shape=self._shape, features=features, dtype=dtype, rngs=rngs
        )

    def check(self) -> None:
        what = f"the network {self.settings['network']['name']}"

        def probe() -> None:
            if not isinstance(network := self._network(nnx.Rngs(0)), nnx.Module):
                raise JaxwirError(f"{what} must be an nnx.Module")
            features = network(jnp.zeros((_PROBE_BATCH, *self._shape)))  # type: ignore[operator]
            pure.expect(what, features, (_PROBE_BATCH, self.settings["features"]))

        with plugins.blamed_on(what):
            ops.shapes_of(probe)

    def builder(self, mean: ArrayLike = (0, 0, 0), std: ArrayLike = (1, 1, 1)) -> Callable[[], Retriever]:
        def build() -> Retriever:
            rngs = nnx.Rngs(self.settings["seed"])
            network, head = self._network(rngs.fork()), nnx.Linear(self.settings["features"], self.classes, rngs=rngs)
            return Retriever(Standardise(mean, std), network, head)

        return build

    def first_weights(self, data: Dataset) -> pure.Weights:
        return pure.initialise(self.builder(*data.pixel_statistics()))

    def stages(self) -> list[Stage]:
        objective, recipe = CrossEntropy(self.settings["label_smoothing"]), Recipe(**self.settings["stages"]["network"])
        return [Stage("network", objective, ("network", "head"), recipe)]

    def augment(self) -> Augment:
        return Augment(**self.settings["augment"], border="edge")
