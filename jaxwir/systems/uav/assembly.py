"""From checked settings to the drone system's model, link and stages."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxwir.config import plugins
from jaxwir.data.dataset import Dataset
from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.nn import pretrained, sensing
from jaxwir.nn.policy import Policy
from jaxwir.nn.pretrained import standardise
from jaxwir.nn.resnet import ResNet
from jaxwir.runs.assembler import PROBE_BATCH, Assembler
from jaxwir.runtime import pure
from jaxwir.systems.uav import objectives
from jaxwir.systems.uav.model import Drone, Layout
from jaxwir.systems.uav.settings import UavSettings
from jaxwir.systems.uav.uplink import Uplink
from jaxwir.training.steps import Stage

_PRETRAINING_VALUES = 2**25


class Assembly(Assembler[UavSettings]):
    BORDER = "reflect"  # black borders would look like content

    @property
    def link(self) -> Uplink:
        return Uplink(**vars(self.settings.link))

    @property
    def measurements(self) -> int:
        return sensing.measurements(self.settings.sensing.cell, self.settings.sensing.rate)

    @property
    def layout(self) -> Layout:
        size, own = self.settings.data.image_size, self.settings.sensing
        return Layout(size, self.settings.grid, own.cell, self.measurements * own.bits)

    @property
    def other_rates(self) -> list[float]:
        return sorted(set(self.settings.sensing.other_rates) - {self.settings.sensing.rate})

    @property
    def trained_rates(self) -> tuple[float, ...]:
        others = self.other_rates if self.settings.stages.rates.epochs else []
        return tuple(sorted([self.settings.sensing.rate, *others]))

    def _classifier(self, rngs: nnx.Rngs) -> Any:
        section = self.settings.classifier
        classifier = self._plugin("classifier", rngs, classes=self.classes)
        if not isinstance(classifier, nnx.Module):
            raise JaxwirError(f"the classifier {section['name']} must be an nnx.Module")
        if self.settings.pretrained.classifier and not isinstance(classifier, ResNet):
            raise JaxwirError(f"pretrained.classifier is for the built-in ResNet; with {section['name']}, set it empty")
        return classifier

    def _policy(self, rngs: nnx.Rngs) -> Policy:
        span_db = self.link.gains_db[0], self.link.gains_db[-1]
        options: dict[str, Any] = {"grid": self.settings.grid, "span_db": span_db, "dtype": self._dtype}
        return Policy(**vars(self.settings.policy), **options, classes=self.classes, rngs=rngs)

    def _build(self) -> Drone:
        rngs = nnx.Rngs(self.settings.seed)
        classifier, policy = self._classifier(rngs.fork()), self._policy(rngs.fork())
        options = {name: getattr(self.settings.sensing, name) for name in ("cell", "bits", "stages", "width")}
        rates = self.settings.sensing.rate, *self.other_rates
        own, *others = (sensing.Sensing(rate=rate, **options, dtype=self._dtype, rngs=rngs) for rate in rates)
        return Drone(self.layout, own, others, policy, classifier)

    def builder(self) -> Callable[[], Drone]:
        return self._build

    def objective(self) -> objectives.Reinforce:
        reward, options = plugins.load("reward", self.settings.reward)
        return objectives.Reinforce(self.link, reward, plugins.hashable(options), **vars(self.settings.reinforce))

    def check(self) -> None:
        objective, side = self.objective(), self.settings.data.image_size
        classifier, reward = self._title("classifier"), self._title("reward")

        def probe() -> None:
            self._policy(nnx.Rngs(0))
            with blamed_on(classifier):
                logits = self._classifier(nnx.Rngs(0))(jnp.zeros((PROBE_BATCH, side, side, 3)))
            pure.expect(classifier, logits, (PROBE_BATCH, self.classes))
            with blamed_on(reward):
                ones = jnp.ones((PROBE_BATCH, 1, 2))
                pure.expect(reward, objective.reward(ones, ones, **dict(objective.reward_options)), ones.shape)

        jax.eval_shape(probe)

    def first_weights(self, data: Dataset) -> pure.Weights:
        """Random or pretrained networks, and sampling kernels pre-trained on an even sample of the training images."""
        sources = {part: source for part, source in vars(self.settings.pretrained).items() if source}
        arrays = {part: pretrained.read(source) for part, source in sources.items()}
        model = self._build()
        for part, source in sources.items():
            pretrained.load(model.policy.image if part == "policy" else model.classifier.trunk, arrays[part], source)
        sample = data.train.images[:: max(data.train.images.size // _PRETRAINING_VALUES, 1)]
        directions = sensing.principal_directions(standardise(sample), self.settings.sensing.cell)
        for each in (model.sensing, *model.rates):
            each.sampler.pretrain(directions)
        return jax.device_get(pure.split(model)[1])

    def stages(self) -> list[Stage]:
        return objectives.stages(self._recipes, self.objective(), self.settings.label_smoothing, bool(self.other_rates))
