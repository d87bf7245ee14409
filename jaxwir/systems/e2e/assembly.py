"""From checked settings to a model, its link and its stages. Every plug-in is tried on shapes alone first."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from numpy.typing import ArrayLike

from jaxwir.channels import Link
from jaxwir.config import plugins, snr
from jaxwir.errors import JaxwirError, blamed_on
from jaxwir.nn.layers import Standardise
from jaxwir.runs.assembler import PROBE_BATCH, Assembler
from jaxwir.runtime import pure
from jaxwir.systems.e2e import model as e2e
from jaxwir.systems.e2e.settings import E2eSettings
from jaxwir.training.steps import Stage


def link(section: Mapping[str, Any]) -> Link:
    """The channel that a config section names."""
    channel, options = plugins.load("channel", section)
    what, z = f"the channel {section['name']}", jax.ShapeDtypeStruct((PROBE_BATCH, 8), jnp.complex64)
    if pilots(section) < 0:
        raise JaxwirError(f"channel.pilots must be 0 or more, not {pilots(section)}")
    with blamed_on(what):
        found = Link(channel, plugins.hashable(options))
        hash(found)
        result = jax.eval_shape(lambda z: channel(jax.random.key(0), z, jnp.zeros(()), **options), z)
    pure.expect(what, result, z.shape, jnp.complexfloating)
    return found


def pilots(channel: Mapping[str, Any]) -> int:
    return channel.get("pilots", 0)


class Assembly(Assembler[E2eSettings]):
    BORDER = "constant"

    @property
    def data_symbols(self) -> int:
        """What is left of B for the encoder, once the pilots are paid for."""
        symbols, spent = self.settings.symbols, pilots(self.settings.channel)
        if spent >= symbols:
            raise JaxwirError(f"channel.pilots={spent} leaves none of the symbols={symbols} for data")
        return symbols - spent

    def backbone(self, rngs: nnx.Rngs) -> Any:
        backbone = self._plugin("backbone", rngs, classes=self.classes)
        if not (isinstance(backbone, nnx.Module) and all(hasattr(backbone, a) for a in ("depth", "front", "back"))):
            raise JaxwirError(f"{self._title('backbone')} must be an nnx.Module with depth, front and back")
        return backbone

    def codec(self, shape: tuple[int, ...], rngs: nnx.Rngs) -> tuple[nnx.Module, nnx.Module]:
        pair = self._plugin("codec", rngs, shape=shape, symbols=self.data_symbols)
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(p, nnx.Module) for p in pair)):
            raise JaxwirError(f"{self._title('codec')} must return two nnx.Modules")
        return pair[0], pair[1]

    @staticmethod
    def require_cut(backbone: Any, cut: int) -> None:
        if cut > backbone.depth:
            raise JaxwirError(f"cut must be from 1 to {backbone.depth}, the backbone's depth, not {cut}")

    def features(self, backbone: Any, cut: int) -> jax.Array:
        """Stand-in features at a cut, for use while tracing shapes."""
        self.require_cut(backbone, cut)
        side = self.settings.data.image_size
        return backbone.front(jnp.zeros((PROBE_BATCH, side, side, 3)), cut)

    def feature_shape(self, cut: int) -> tuple[int, ...]:
        def features() -> jax.Array:
            (backbone := self.backbone(nnx.Rngs(0))).eval()  # which leaves less to trace
            return self.features(backbone, cut)

        return jax.eval_shape(features).shape[1:]

    def check_backbone(self) -> tuple[int, ...]:
        """The shape of one image's features at the cut, once both halves have been tried."""
        cut, name = self.settings.cut, self._title("backbone")

        def probe() -> jax.Array:
            backbone = self.backbone(nnx.Rngs(0))
            features = self.features(backbone, cut)
            pure.expect(name, backbone.back(features, cut), (PROBE_BATCH, self.classes))
            return features

        with blamed_on(name):
            return jax.eval_shape(probe).shape[1:]

    def check_codec(self, shape: tuple[int, ...]) -> None:
        name = self._title("codec")

        def probe() -> None:
            (encoder, decoder), features = self.codec(shape, nnx.Rngs(0)), jnp.zeros((PROBE_BATCH, *shape))
            values = encoder(features)
            pure.expect(f"the encoder of {name}", values, (PROBE_BATCH, 2 * self.data_symbols))
            pure.expect(f"the decoder of {name}", decoder(values), features.shape)

        with blamed_on(name):
            jax.eval_shape(probe)

    def check(self) -> None:
        link(self.settings.channel)
        self.check_codec(self.check_backbone())

    def streams(self) -> tuple[nnx.Rngs, nnx.Rngs]:
        """The random streams that initialise the backbone, and the codec."""
        rngs = nnx.Rngs(self.settings.seed)
        return rngs.fork(), rngs.fork()

    def builder(
        self, mean: ArrayLike = (0, 0, 0), std: ArrayLike = (1, 1, 1), shape: tuple[int, ...] = ()
    ) -> Callable[[], e2e.SplitClassifier]:
        """For pixels of this mean and deviation. `shape` is that of the features, if it is known already."""
        shape = shape or self.feature_shape(self.settings.cut)

        def build() -> e2e.SplitClassifier:
            for_backbone, for_codec = self.streams()
            backbone, codec = self.backbone(for_backbone), self.codec(shape, for_codec)
            return e2e.SplitClassifier(Standardise(mean, std), backbone, *codec, self.settings.cut)

        return build

    def stages(self) -> list[Stage]:
        snr_db = snr.interval(self.settings.train_snr_db)
        return e2e.stages(self._recipes, link(self.settings.channel), snr_db, self.settings.label_smoothing)
