"""E2E-WIR-P (Lee and Yu, PIMRC 2023): a classifier cut in two, with a learned codec around the channel."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int, Key

from jaxwir import channels
from jaxwir.channels import Link, Symbols, Values
from jaxwir.data.batches import Batch
from jaxwir.nn.backbones import Backbone
from jaxwir.nn.layers import Images, Logits, Standardise
from jaxwir.training.optimizers import Recipe
from jaxwir.training.steps import Stage, cross_entropy

MOST_RECEIVED_POWER = 10.0
"""Zero-forced noise has infinite variance under fading, and one deep fade would wreck a batch's statistics."""


def encode(encoder: Any, features: Array) -> Values:
    """The symbols' real parts and then their imaginary parts. Real arithmetic is all that ONNX has."""
    return channels.unit_power(encoder(features))


def decode(decoder: Any, values: Values) -> Array:
    return decoder(channels.limit_power(values, MOST_RECEIVED_POWER))


def cross(link: Link, key: Key[Array, ""], symbols: Symbols, snr_db: tuple | Array) -> Symbols:
    """Send each image at an SNR drawn evenly in dB between two ends."""
    snr_key, noise_key = jax.random.split(key)
    drawn_db = jax.random.uniform(snr_key, (len(symbols),), jnp.float32, snr_db[0], snr_db[1])
    return link(jax.random.split(noise_key, len(symbols)), symbols, drawn_db)


class Unsplit(nnx.Module):
    """The backbone with no cut."""

    def __init__(self, pixels: Standardise, backbone: Backbone) -> None:
        self.pixels, self.backbone = pixels, backbone

    def parts(self) -> dict[str, Any]:
        return {"backbone": self.backbone}

    def classify(self, images: Images) -> Logits:
        depth = self.backbone.depth
        return self.backbone.back(self.backbone.front(self.pixels(images), depth), depth)


class SplitClassifier(Unsplit):
    """The device runs `transmit` and the server `receive`."""

    def __init__(self, pixels: Standardise, backbone: Backbone, encoder: Any, decoder: Any, cut: int) -> None:
        super().__init__(pixels, backbone)
        self.encoder, self.decoder, self.cut = encoder, decoder, cut

    def parts(self) -> dict[str, Any]:
        return super().parts() | {"encoder": self.encoder, "decoder": self.decoder}

    def device_half(self, images: Images) -> Values:
        return encode(self.encoder, self.backbone.front(self.pixels(images), self.cut))

    def server_half(self, values: Values) -> Logits:
        return self.backbone.back(decode(self.decoder, values), self.cut)

    def transmit(self, images: Images) -> Symbols:
        return channels.paired(self.device_half(images))

    def receive(self, symbols: Symbols) -> Logits:
        return self.server_half(channels.to_values(symbols))


class LabelSender(nnx.Module):
    """The baseline that classifies on the device and sends the label as one codeword of unit power.

    The codewords are orthogonal if the symbols have room for them, and otherwise spread at random.
    """

    def __init__(self, classes: int, symbols: int) -> None:
        codebook = jax.nn.initializers.orthogonal()(jax.random.key(0), (classes, 2 * symbols))
        self.codebook = nnx.Variable(channels.to_values(channels.to_symbols(codebook)))

    def transmit(self, labels: Int[Array, " batch"]) -> Symbols:
        return channels.to_symbols(self.codebook[labels])

    def receive(self, symbols: Symbols) -> Logits:
        return channels.to_values(symbols) @ self.codebook[...].T


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    """The objective of all three stages. The first has no link; the others' conditions are the ends of the SNR."""

    label_smoothing: float
    link: Link | None = None

    def __call__(self, model: SplitClassifier, key: Key[Array, ""], batch: Batch) -> dict[str, Array]:
        if self.link is None:
            logits = model.classify(batch.images)
        else:
            logits = model.receive(cross(self.link, key, model.transmit(batch.images), batch.conditions))
        return cross_entropy(logits, batch.targets, self.label_smoothing)


def stages(recipes: Mapping[str, Recipe], link: Link, snr_db: tuple[float, float], smoothing: float) -> list[Stage]:
    """The backbone alone, then the codec on the frozen backbone, then both. A stage of 0 epochs is left out."""
    over_the_link = CrossEntropy(smoothing, link)
    every = [
        Stage("backbone", CrossEntropy(smoothing), ("backbone",), recipes["backbone"]),
        Stage("codec", over_the_link, ("encoder", "decoder"), recipes["codec"], conditions=snr_db),
        Stage("joint", over_the_link, ("backbone", "encoder", "decoder"), recipes["joint"], conditions=snr_db),
    ]
    return [stage for stage in every if stage.recipe.epochs > 0]
