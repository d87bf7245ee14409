"""Many codecs on one frozen backbone, trained in one step. Each ends as it would have alone."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Key

from jaxwir import channels
from jaxwir.backends import relaid
from jaxwir.channels import Link
from jaxwir.config import snr
from jaxwir.data.batches import Batch
from jaxwir.nn.layers import Standardise
from jaxwir.runtime import pure
from jaxwir.runtime.pure import Weights
from jaxwir.systems.e2e import model as e2e
from jaxwir.systems.e2e.assembly import Assembly, link
from jaxwir.training.steps import Stage, cross_entropy


class Bank(nnx.Module):
    """Codecs of one kind and size. Every array has a first axis with one entry for each training SNR."""

    def __init__(self, encoder: Any, decoder: Any) -> None:
        self.encoder, self.decoder, self.snr_db = encoder, decoder, nnx.Variable(jnp.zeros(2))

    def relay(self, link: Link, key: Key[Array, ""], features: Array) -> Array:
        """What each codec makes of the features, as (batch, codecs, ...). All meet the same fades and noise."""
        blueprint, stacked = pure.split(self)

        def one(weights: Weights) -> tuple[Array, Weights]:
            own = blueprint(weights)
            received = e2e.cross(link, key, channels.paired(e2e.encode(own.encoder, features)), own.snr_db[...])
            return e2e.decode(own.decoder, channels.to_values(received)), pure.split(own)[1]

        restored, after = jax.vmap(relaid(one, self), out_axes=(1, 0))(stacked)
        nnx.update(self, nnx.state(blueprint(after), nnx.Not(nnx.Param)))
        return restored


class Together(e2e.Unsplit):
    def __init__(self, pixels: Standardise, backbone: Any, banks: Sequence[Bank], cut: int) -> None:
        super().__init__(pixels, backbone)
        self.banks, self.cut = nnx.List(banks), cut

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"banks": self.banks}


@dataclasses.dataclass(frozen=True)
class SummedCrossEntropy:
    """The front runs once, and the back once on all codecs' outputs. A sum leaves each codec its own gradient."""

    label_smoothing: float
    link: Link

    def __call__(self, model: Together, key: Key[Array, ""], batch: Batch) -> dict[str, Array]:
        features = model.backbone.front(model.pixels(batch.images), model.cut)
        restored = jnp.concatenate([bank.relay(self.link, key, features) for bank in model.banks], axis=1)
        count, codecs = restored.shape[:2]
        logits = model.backbone.back(restored.reshape(count * codecs, *features.shape[1:]), model.cut)
        outputs = cross_entropy(logits, batch.targets.repeat(codecs, axis=0), self.label_smoothing)
        loss, top1 = (outputs[name].reshape(count, codecs) for name in ("loss", "top1"))
        return {"loss": loss.sum(1), "top1": top1.mean(1)}


class Group:
    """Runs that differ only in their codec, symbols and training SNR, as one model with one stage."""

    def __init__(self, members: Sequence[Assembly], shape: tuple[int, ...]) -> None:
        self.members, self._first, self._shape = members, members[0], shape
        banks: dict[str, list[int]] = {}
        for index, member in enumerate(members):
            banks.setdefault(repr((member.settings.codec, member.settings.symbols)), []).append(index)
        self._banks = list(banks.values())

    def _bank(self, indices: Sequence[int]) -> Bank:
        member = self.members[indices[0]]
        return Bank(*member.codec(self._shape, member.streams()[1]))

    def blueprint(self) -> pure.Blueprint:
        def build() -> Together:
            pixels, backbone = Standardise((0, 0, 0), (1, 1, 1)), self._first.backbone(nnx.Rngs(0))
            return Together(pixels, backbone, list(map(self._bank, self._banks)), self._first.settings.cut)

        return pure.outline(build)[0]

    def stage(self) -> Stage:
        settings, (_, own, *_) = self._first.settings, self._first.stages()
        objective = SummedCrossEntropy(settings.label_smoothing, link(settings.channel))
        return dataclasses.replace(own, objective=objective, trains=("banks",), stacked=True)

    def first_weights(self, backbone: Weights) -> Weights:
        """A trained backbone's weights, with fresh codecs."""
        stacked: dict[str, Any] = dict(backbone)
        for name, array in pure.initialise(lambda: nnx.List(list(map(self._bank, self._banks)))).items():
            settings = [self.members[index].settings for index in self._banks[int(name.partition(".")[0])]]
            is_snr = name.partition(".")[2] == "snr_db"
            own = [np.array(snr.interval(one.train_snr_db), np.float32) if is_snr else array for one in settings]
            stacked[f"banks.{name}"] = np.stack(own)
        return stacked

    def own_weights(self, weights: Weights, member: int) -> Weights:
        """One member's weights, named as in a run of its own."""
        bank = next(number for number, indices in enumerate(self._banks) if member in indices)
        prefix, place = f"banks.{bank}.", self._banks[bank].index(member)
        own = {name.removeprefix(prefix): x[place] for name, x in weights.items() if name.startswith(prefix)}
        del own["snr_db"]
        return {name: x for name, x in weights.items() if not name.startswith("banks.")} | own
