"""Image retrieval on an edge server: a CNN whose last hidden layer is both sent and searched."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Key

from jaxwir.data.batches import Batch
from jaxwir.nn.cnns import Features
from jaxwir.nn.layers import Images, Logits, Standardise
from jaxwir.training.steps import cross_entropy


class Retriever(nnx.Module):
    """The device computes the features. The server classifies them, and looks for their neighbours."""

    def __init__(self, pixels: Standardise, network: Any, head: nnx.Linear) -> None:
        self.pixels, self.network, self.head = pixels, network, head

    def parts(self) -> dict[str, Any]:
        return {"network": self.network, "head": self.head}

    def device_half(self, images: Images) -> Features:
        return self.network(self.pixels(images)).astype(jnp.float32)

    def server_half(self, features: Features) -> Logits:
        return self.head(jax.nn.relu(features))


@dataclasses.dataclass(frozen=True)
class CrossEntropy:
    label_smoothing: float

    def __call__(self, model: Retriever, key: Key[Array, ""], batch: Batch) -> dict[str, Array]:
        return cross_entropy(model.server_half(model.device_half(batch.images)), batch.targets, self.label_smoothing)
