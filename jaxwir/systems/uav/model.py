"""Kang, Song, Guo, Qin and Yu (arXiv 2112.10948): a drone sends the blocks that a server's classifier needs."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from jaxwir.nn import ops
from jaxwir.nn.layers import Images
from jaxwir.nn.policy import Choice, Gains, Policy, overlaps
from jaxwir.nn.pretrained import PIXEL_MEAN, PIXEL_STD, standardise
from jaxwir.nn.sensing import PEAK_BITS, Code, Sensing
from jaxwir.training import reinforce

Masks = Bool[Array, "*lead blocks"]
"""The chosen blocks, row by row."""


def to_pixels(x: ops.Maps) -> Images:
    return jnp.rint(x * PIXEL_STD + PIXEL_MEAN).clip(0, 255).astype(jnp.uint8)


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the blocks and the sensing cells lie. Its methods take NumPy and JAX arrays alike."""

    size: int
    grid: int
    cell: int
    bits_per_cell: int

    @property
    def side(self) -> int:
        return self.size // self.cell

    @property
    def tile(self) -> int:
        """So many cells a side are always sent together."""
        return 1 if self.side % self.grid else self.side // self.grid

    @functools.cached_property
    def _touches(self) -> np.ndarray:
        touches = overlaps(self.grid, self.side).T > 0
        return np.kron(touches, touches).astype(np.float32)

    def cells(self, masks: Masks | np.ndarray) -> Any:
        """The cells to send: all that a chosen block touches, which is more than its area if they do not tile it."""
        return (masks @ self._touches > 0).reshape(*masks.shape[:-1], self.side, self.side)

    def bits(self, masks: Masks | np.ndarray) -> Any:
        """The whole message: the mask, the quantiser's range, and the cells."""
        return self.grid**2 + PEAK_BITS + self.bits_per_cell * self.cells(masks).sum((-2, -1))


class Drone(nnx.Module):
    """The drone runs `select` and `transmit`, and the server `receive`. `rates` only show sensing at other rates."""

    def __init__(
        self, layout: Layout, sensing: Sensing, rates: Sequence[Sensing], policy: Policy, classifier: Any
    ) -> None:
        self.sensing, self.rates, self.policy, self.classifier = sensing, nnx.List(rates), policy, classifier
        self.layout = layout

    def parts(self) -> dict[str, Any]:
        policy = {f"policy.{name}": getattr(self.policy, name) for name in ("image", "gain", "joint")}
        return {"sensing": self.sensing, "rates": self.rates, "classifier": self.classifier, **policy}

    def choose(self, images: Images, gain_db: Gains) -> Choice:
        return self.policy(standardise(images), gain_db)

    def select(self, images: Images, gain_db: Float[Array, " batch"]) -> Masks:
        """The blocks that are sent in use."""
        return reinforce.greedy(self.choose(images, gain_db[:, None]).logits)[:, 0]

    def transmit(self, images: Images, masks: Masks) -> Code:
        return self.sensing.encode(standardise(images), self.layout.cells(masks))

    def rebuild(self, code: Code) -> ops.Maps:
        """The picture that the classifier sees. No work is spent on what was not sent."""
        return self.sensing.decode(code, self.layout.tile)

    def receive(self, code: Code) -> Float[Array, "batch classes"]:
        return self.classifier(self.rebuild(code)).astype(jnp.float32)

    def try_all(self, images: Images, masks: Masks) -> Float[Array, "*lead classes"]:
        """The server's answer to each image under each of its masks, which may have any number of axes."""
        flat = masks.reshape(-1, masks.shape[-1])
        logits = self.receive(self.transmit(images.repeat(len(flat) // len(images), 0), flat))
        return logits.reshape(*masks.shape[:-1], -1)


def is_right(logits: Float[Array, "*lead classes"], labels: Int[Array, "*lead"]) -> Bool[Array, "*lead"]:
    """Ties go to the lower class, and NaN is a miss."""
    return (logits.argmax(-1) == labels) & ~jnp.isnan(logits).any(-1)
