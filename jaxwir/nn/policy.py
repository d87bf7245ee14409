"""The network that gives each block of an image its chance of being sent."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxwir.nn import ops
from jaxwir.nn.resnet import Trunk

Gains = Float[Array, "batch gains"]
GainFeatures = Float[Array, "batch gains features"]

_GAIN_FEATURES = 64
_HIDDEN = 128
_GAIN_UNIT_DB = 20
_FIRST_LOGIT = -1.0  # about a quarter of the blocks
_BELIEF_SCALE = 3  # so that one sure class weighs about as much as a whole vector of features


class Choice(NamedTuple):
    logits: Float[Array, "batch gains blocks"]
    guess: Float[Array, "batch classes"] | None = None  # the drone's own logits for the class


def overlaps(old: int, new: int) -> Float[np.ndarray, "new old"]:
    """Two even divisions of one length: the share of each new part that lies in each old one."""
    starts, edges = np.arange(new)[:, None] * old, np.arange(old) * new
    return (np.minimum(starts + old, edges + new) - np.maximum(starts, edges)).clip(0).astype(np.float32) / old


def shrink(x: ops.Maps, size: int) -> ops.Maps:
    """Square maps at another size, each pixel the mean over its area."""
    if x.shape[1] % size == 0:
        return x.reshape(len(x), size, x.shape[1] // size, size, -1, x.shape[-1]).mean((2, 4), dtype=jnp.float32)
    shares = overlaps(x.shape[1], size)
    return jnp.einsum("ih,bhwc,jw->bijc", shares, x.astype(jnp.float32), shares)


def _unit_rms(x: Array) -> Array:
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)


class GainNet(nnx.Module):
    """An MLP on the gain. A gain beyond the channel's states counts as the nearest of them."""

    def __init__(self, span_db: tuple[float, float], rngs: nnx.Rngs) -> None:
        self.span_db = span_db
        self.first = nnx.Linear(1, _GAIN_FEATURES, bias_init=nnx.initializers.normal(1.0), rngs=rngs)
        self.second = nnx.Linear(_GAIN_FEATURES, _GAIN_FEATURES, rngs=rngs)

    def __call__(self, gain_db: Gains) -> GainFeatures:
        centred = (gain_db.clip(*self.span_db) - sum(self.span_db) / 2) / _GAIN_UNIT_DB
        return self.second(jnp.tanh(self.first(centred[..., None])))


class PooledHead(nnx.Module):
    """The paper's joint MLP: from the pooled image features and the gain's, one output for each block."""

    def __init__(self, widths: Sequence[int], grid: int, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(widths[-1] + _GAIN_FEATURES, 2 * _HIDDEN, rngs=rngs)
        self.out = nnx.Linear(2 * _HIDDEN, grid**2, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, maps: Sequence[ops.Maps], gain: GainFeatures) -> Choice:
        pooled = _unit_rms(ops.channel_means(maps[-1]))[:, None].repeat(gain.shape[1], 1)
        return Choice(self.out(jax.nn.relu(self.hidden(jnp.concatenate([pooled, gain], -1)))) + _FIRST_LOGIT)


class BlockHead(nnx.Module):
    """One joint MLP for all blocks, on the features at each block's place, so that what one learns serves the rest.

    What a block is worth depends on the class, so the head guesses that, and the guess steers both layers.
    The second layer also sees the strongest response of any block, which lets blocks compete.
    """

    def __init__(self, widths: Sequence[int], grid: int, classes: int, rngs: nnx.Rngs) -> None:
        self.grid = grid
        self.guess, self.steer = nnx.Linear(widths[-1], classes, rngs=rngs), nnx.Linear(classes, 2 * _HIDDEN, rngs=rngs)
        self.local = nnx.Linear(sum(widths), _HIDDEN, rngs=rngs)
        self.place = nnx.Param(0.5 * jax.random.normal(rngs.params(), (grid**2, _HIDDEN)))
        self.own = nnx.Linear(_HIDDEN, _HIDDEN, rngs=rngs)
        self.context = nnx.Linear(_HIDDEN + widths[-1], _HIDDEN, use_bias=False, rngs=rngs)
        self.gain = nnx.Linear(_GAIN_FEATURES, _HIDDEN, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(_HIDDEN, 1, kernel_init=nnx.initializers.zeros, rngs=rngs)
        self.offset = nnx.Linear(_GAIN_FEATURES, 1, use_bias=False, kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, maps: Sequence[ops.Maps], gain: GainFeatures) -> Choice:
        levels = [_unit_rms(shrink(x, self.grid).reshape(len(gain), self.grid**2, -1)) for x in maps]
        pooled = levels[-1].mean(1)
        guess = self.guess(pooled)
        scale, shift = jnp.split(self.steer(_BELIEF_SCALE * lax.stop_gradient(jax.nn.softmax(guess)))[:, None], 2, -1)
        h = jax.nn.relu(self.local(jnp.concatenate(levels, -1)) * (1 + scale) + self.place[...])
        h = self.own(h) + self.context(jnp.concatenate([h.max(1), pooled], -1))[:, None] + shift
        scores = self.out(jax.nn.relu(h[:, None] + self.gain(gain)[:, :, None]))[..., 0]
        return Choice(scores + self.offset(gain) + _FIRST_LOGIT, guess)


class Policy(nnx.Module):
    """logits = joint(image(low-resolution picture), gain(g)). The picture's features serve any number of gains."""

    def __init__(
        self,
        *,
        classes: int,
        grid: int,
        span_db: tuple[float, float],
        image_size: int,
        units: Sequence[int],
        width: int,
        per_block: bool,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.image_size, self.image, self.gain = image_size, Trunk(units, width, dtype, rngs), GainNet(span_db, rngs)
        widths = self.image.widths
        self.joint = BlockHead(widths, grid, classes, rngs) if per_block else PooledHead(widths, grid, rngs)

    def __call__(self, images: ops.Maps, gain_db: Gains) -> Choice:
        return self.joint(self.image(shrink(images, self.image_size)), self.gain(gain_db))
