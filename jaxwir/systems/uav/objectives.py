"""What each stage of the drone system optimises."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxwir.data.batches import Batch
from jaxwir.nn import ops
from jaxwir.nn.pretrained import PIXEL_STD, standardise
from jaxwir.nn.sensing import Sensing, Sent
from jaxwir.systems.uav import orders, whole
from jaxwir.systems.uav.model import Drone, is_right
from jaxwir.systems.uav.uplink import Uplink
from jaxwir.training import reinforce
from jaxwir.training.optimizers import Recipe
from jaxwir.training.steps import Stage, cross_entropy

Outputs = dict[str, Float[Array, " batch"]]

_THUMBNAIL_SHARE = 0.1
_FIXED_SHARE = 0.1  # of each comparison policy but random, which has the rest
_LEARNED_SHARE = 0.4
_LEAST_ERROR = 1e-4  # about 53 dB: flat images would otherwise take all of a logarithm's gradient


def _reconstruction(sensing: Sensing, x: ops.Maps, sent: Sent | None = None) -> Outputs:
    """The logarithm of each image's mean square error over its sent cells, so that the mean PSNR is maximised."""
    code = sensing.encode(x, sent)
    by_cell = ops.to_cells(jnp.square(sensing.decode(code) - x), sensing.sampler.cell).mean(-1)
    loss = jnp.log(by_cell.mean((1, 2), where=code.sent) + _LEAST_ERROR)
    return {"loss": loss, "psnr_db": 20 * np.log10(255 / PIXEL_STD.mean()) - 10 * loss / np.log(10)}


def whole_images(model: Drone, _key: Key[Array, ""], batch: Batch) -> Outputs:
    return _reconstruction(model.sensing, standardise(batch.images))


def other_rates(model: Drone, _key: Key[Array, ""], batch: Batch) -> Outputs:
    each = [_reconstruction(sensing, standardise(batch.images)) for sensing in model.rates]
    return jax.tree.map(lambda *values: sum(values) / len(values), *each)


@dataclasses.dataclass(frozen=True)
class ChosenBlocks:
    """Reconstruction of the blocks that the policy sends. Every second image is whole, so that those stay as good."""

    link: Uplink

    def __call__(self, model: Drone, key: Key[Array, ""], batch: Batch) -> Outputs:
        count = len(batch.images)
        masks = model.select(batch.images, self.link.draw(key, (count,)))
        masks |= (jnp.arange(count) % 2 == 1)[:, None]
        return _reconstruction(model.sensing, standardise(batch.images), model.layout.cells(masks))


@dataclasses.dataclass(frozen=True)
class AnyBlocks:
    """The classifier's loss on what any policy may send, at block counts that are even in their logarithm.

    With a link, the learned policy joins the others, which keep their masks' odds among themselves.
    """

    label_smoothing: float
    link: Uplink | None = None

    def __call__(self, model: Drone, key: Key[Array, ""], batch: Batch) -> Outputs:
        x, count, blocks = standardise(batch.images), len(batch.images), model.layout.grid**2
        order_key, choice_key, gain_key = jax.random.split(key, 3)
        size, policy, learned, thumbnail = jax.random.uniform(choice_key, (4, count))
        budget = jnp.minimum(((blocks + 2.0) ** size).astype(int), blocks)
        rest = 1 - _FIXED_SHARE * (len(orders.NAMES) - 1)
        shares = np.cumsum([rest if name == "random" else _FIXED_SHARE for name in orders.NAMES])
        ranks = orders.ranks(jax.random.split(order_key, count), x, model.layout.grid)
        own = jnp.take_along_axis(ranks, (policy[:, None] >= shares[:-1]).sum(1)[:, None, None], 1)[:, 0]
        masks = own < budget[:, None]
        if self.link:
            chosen = model.select(batch.images, self.link.draw(gain_key, (count,)))
            masks = jnp.where((learned < _LEARNED_SHARE)[:, None], chosen, masks)
        seen = model.rebuild(model.transmit(batch.images, masks))

        blurs = jnp.asarray(whole.blurs(model.layout.bits(np.tri(blocks, dtype=bool)), model.layout.size))[budget - 1]
        blurred = jnp.einsum("bih,bhwc,bjw->bijc", blurs, x, blurs)
        seen = jnp.where((thumbnail < _THUMBNAIL_SHARE)[:, None, None, None], blurred, seen)
        return cross_entropy(model.classifier(seen), batch.targets, self.label_smoothing)


@dataclasses.dataclass(frozen=True)
class Reinforce:
    """One policy update's loss, with sensing, the link, reconstruction, the classifier and the reward inside it.

    `gains` is "one" for the whole batch, "all" of the states for each image, or one for "each" image.
    """

    link: Uplink
    reward: Callable[..., Array]
    reward_options: tuple[tuple[str, Any], ...]
    samples: int
    entropy: float
    temperature: float
    guess_weight: float
    gains: str = "each"
    anneal: bool = False

    def _gains(self, key: Key[Array, ""], count: int) -> Float[Array, "batch gains"]:
        if self.gains == "all":
            return jnp.tile(jnp.asarray(self.link.gains_db, float), (count, 1))
        return jnp.broadcast_to(self.link.draw(key, (count, 1) if self.gains == "each" else ()), (count, 1))

    def __call__(self, model: Drone, key: Key[Array, ""], batch: Batch) -> Outputs:
        gain_key, sample_key = jax.random.split(key)
        gain_db, targets = self._gains(gain_key, len(batch.images)), batch.targets[:, None, None]

        def play(masks: Array) -> tuple[Array, Array]:
            answers, sent = model.try_all(batch.images, masks), masks.any(-1)
            right = is_right(answers, targets.argmax(-1)) & sent
            # A softened answer tells near misses from far ones, and so needs fewer samples.
            credit = (
                (jax.nn.softmax(answers / self.temperature) * targets).sum(-1) * sent if self.temperature else right
            )
            latency_s = self.link.latency_s(model.layout.bits(masks), gain_db[..., None])
            return self.reward(credit.astype(jnp.float32), latency_s, **dict(self.reward_options)), right

        logits, guess = model.choose(batch.images, gain_db)
        found, entropy = reinforce.estimate(sample_key, logits, play, self.samples), reinforce.entropy(logits)
        outputs = {
            "loss": found.loss - self.entropy * (1 - batch.progress if self.anneal else 1) * entropy,
            "top1": found.extra[..., 0],
            "reward": found.rewards[..., 0],
            "blocks": found.actions[..., 0, :].sum(-1),
            "sampled_blocks": found.actions[..., 1:, :].sum(-1).mean(-1),
            "entropy": entropy,
        }
        outputs = {name: values.mean(1, dtype=jnp.float32) for name, values in outputs.items()}
        if guess is not None and self.guess_weight:
            own = cross_entropy(guess, batch.targets, 0)
            outputs |= {"loss": outputs["loss"] + self.guess_weight * own["loss"], "guess_top1": own["top1"]}
        return outputs


def stages(recipes: Mapping[str, Recipe], policy: Reinforce, smoothing: float, has_rates: bool) -> list[Stage]:
    """Sensing, the classifier, the policy's three phases, and the first two again. A stage of 0 epochs is left out.

    Where things lie in the frame matters to the policy, so from its first phase on, images are not shifted.
    """
    image, gain, joint = "policy.image", "policy.gain", "policy.joint"
    every: dict[str, tuple] = {
        "sensing": (whole_images, ("sensing",)),
        **({"rates": (other_rates, ("rates",))} if has_rates else {}),
        "classifier": (AnyBlocks(smoothing), ("classifier",)),
        "policy_image": (dataclasses.replace(policy, gains="one"), (image, joint)),
        "policy_gain": (dataclasses.replace(policy, gains="all"), (gain, joint)),
        "policy_joint": (dataclasses.replace(policy, anneal=True), (image, gain, joint)),
        "sensing_again": (ChosenBlocks(policy.link), ("sensing",)),
        "classifier_again": (AnyBlocks(smoothing, policy.link), ("classifier",)),
    }
    return [
        Stage(name, objective, trains, recipes[name], shifts=name in ("sensing", "rates", "classifier"))
        for name, (objective, trains) in every.items()
        if recipes[name].epochs > 0
    ]
