"""What a system makes of checked settings and a number of classes: a model, its first weights, and its stages."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

from flax import nnx
from jax.typing import DTypeLike

from jaxwir.config import Settings, plugins, typed
from jaxwir.config.rules import RunSettings
from jaxwir.data.batches import Augment
from jaxwir.data.dataset import Dataset
from jaxwir.runtime import devices, pure
from jaxwir.training.optimizers import Recipe
from jaxwir.training.steps import Stage

PROBE_BATCH = 2


class Assembler[S: RunSettings](abc.ABC):
    BORDER: ClassVar[str]  # how `jnp.pad` fills what a shift uncovers

    def __init__(self, config: Settings, classes: int) -> None:
        self.config, self.classes = config, classes
        self.settings: S = typed(config)

    @abc.abstractmethod
    def check(self) -> None:
        """Try the plug-ins on shapes alone, so that a mistake gives a sentence and not a tracer's error."""

    @abc.abstractmethod
    def builder(self, *args: Any, **kwargs: Any) -> Callable[[], Any]:
        """A function that makes the freshly initialised model."""

    @abc.abstractmethod
    def stages(self) -> list[Stage]: ...

    def first_weights(self, data: Dataset) -> pure.Weights:
        """By default, of a `builder` that takes the pixels' mean and deviation."""
        return pure.initialise(self.builder(*data.pixel_statistics()))

    def augment(self) -> Augment:
        return Augment(**vars(self.settings.augment), border=self.BORDER)

    @property
    def _dtype(self) -> DTypeLike:
        return devices.compute_dtype(self.settings.precision)

    @property
    def _recipes(self) -> dict[str, Recipe]:
        return {name: Recipe(**vars(stage)) for name, stage in vars(self.settings.stages).items()}

    def _title(self, kind: str) -> str:
        return f"the {kind} {getattr(self.settings, kind)['name']}"

    def _plugin(self, kind: str, rngs: nnx.Rngs, **supplied: Any) -> Any:
        """What the config's section of this kind names, built."""
        return plugins.build(kind, getattr(self.settings, kind), dtype=self._dtype, rngs=rngs, **supplied)
