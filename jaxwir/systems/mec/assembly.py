"""From checked settings to the model and its one stage."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from numpy.typing import ArrayLike

from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.nn.layers import Standardise
from jaxwir.runs.assembler import PROBE_BATCH, Assembler
from jaxwir.runtime import pure
from jaxwir.systems.mec.model import CrossEntropy, Retriever
from jaxwir.systems.mec.settings import MecSettings
from jaxwir.training.steps import Stage


class Assembly(Assembler[MecSettings]):
    BORDER = "edge"

    @property
    def _shape(self) -> tuple[int, int, int]:
        return self.settings.data.image_size, self.settings.data.image_size, 3

    def _network(self, rngs: nnx.Rngs) -> Any:
        return self._plugin("network", rngs, shape=self._shape, features=self.settings.features)

    def check(self) -> None:
        what = self._title("network")

        def probe() -> None:
            if not isinstance(network := self._network(nnx.Rngs(0)), nnx.Module):
                raise JaxwirError(f"{what} must be an nnx.Module")
            features = network(jnp.zeros((PROBE_BATCH, *self._shape)))  # type: ignore[operator]
            pure.expect(what, features, (PROBE_BATCH, self.settings.features))

        with blamed_on(what):
            jax.eval_shape(probe)

    def builder(self, mean: ArrayLike = (0, 0, 0), std: ArrayLike = (1, 1, 1)) -> Callable[[], Retriever]:
        def build() -> Retriever:
            rngs = nnx.Rngs(self.settings.seed)
            network, head = self._network(rngs.fork()), nnx.Linear(self.settings.features, self.classes, rngs=rngs)
            return Retriever(Standardise(mean, std), network, head)

        return build

    def stages(self) -> list[Stage]:
        return [
            Stage("network", CrossEntropy(self.settings.label_smoothing), ("network", "head"), self._recipes["network"])
        ]
