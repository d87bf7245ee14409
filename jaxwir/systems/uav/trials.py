"""Every image under every policy at every gain, with no image classified twice from the same message."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxwir.data import images as pictures
from jaxwir.data.dataset import Split
from jaxwir.evaluation.inference import Call, Frozen, Lazy
from jaxwir.evaluation.sweep import noise_keys
from jaxwir.io import progress
from jaxwir.nn.pretrained import standardise
from jaxwir.systems.uav import orders, whole
from jaxwir.systems.uav.model import Drone, is_right
from jaxwir.systems.uav.uplink import Uplink
from jaxwir.training import reinforce

# The compiled program has room for this many gains (or a power of two above), so other gains need no compiling.
_ROOM = 16


class Survey(NamedTuple):
    """What the drone makes of each image. The last of its gains is one drawn from path loss and fading."""

    gain_db: Float[np.ndarray, "images gains"]
    logits: Float[np.ndarray, "images gains blocks"]
    masks: Bool[np.ndarray, "images gains blocks"]
    ranks: Int[np.ndarray, "images policies blocks"]
    guess: Float[np.ndarray, "images classes"] | None

    def with_rivals(
        self, masks: Bool[np.ndarray, "images columns blocks"]
    ) -> Bool[np.ndarray, "images columns 7 blocks"]:
        """These masks, each followed by the six policies' at the same block count."""
        return np.concatenate([masks[:, :, None], self.ranks[:, None] < masks.sum(-1)[..., None, None]], 2)


def _survey(model: Drone, link: Uplink, rows: Array, images: Array, gains_db: Array, seed: Array) -> Survey:
    faded = jax.vmap(link.fade)(noise_keys(seed, rows, 0))
    gain_db = jnp.column_stack([gains_db[None].repeat(len(rows), 0), faded])
    logits, guess = model.choose(images, gain_db)
    ranks = orders.ranks(noise_keys(seed, rows, 1), standardise(images), model.layout.grid)
    return Survey(gain_db, logits, reinforce.greedy(logits), ranks, guess)  # type: ignore[arg-type]


def _padded(gains_db: Sequence[float]) -> np.ndarray:
    count = len(gains_db)
    return np.pad(np.array(gains_db, np.float32), (0, max(_ROOM, 1 << (count - 1).bit_length()) - count))


def survey(model: Frozen, link: Uplink, images: np.ndarray, gains_db: Sequence[float], seed: int) -> Survey:
    found = model.collect(_survey, (images,), _padded(gains_db), np.uint32(seed), static=(link,), title="policies")
    used = [*range(len(gains_db)), -1]
    return Survey(found.gain_db[:, used], found.logits[:, used], found.masks[:, used], found.ranks, found.guess)


def distinct(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For keys shaped (images, ...): each distinct pair's image and key, and where each entry is among the pairs."""
    values, codes = np.unique(keys, return_inverse=True)
    pairs, places = np.unique(
        codes.reshape(len(keys), -1) + len(values) * np.arange(len(keys))[:, None], return_inverse=True
    )
    return pairs // len(values), values[pairs % len(values)], places.reshape(keys.shape)


def _blocks_right(model: Drone, _rows: Array, images: Array, labels: Array, masks: Array) -> Array:
    return is_right(model.try_all(images, masks), labels)


def send_blocks(
    model: Frozen, examples: Split, masks: Bool[np.ndarray, "images *rest blocks"], title: str = ""
) -> np.ndarray:
    """Whether the server is right about each image under each of its masks."""
    shifts = np.arange(masks.shape[-1], dtype=np.uint64)
    owners, keys, places = distinct(np.einsum("...b,b->...", masks, np.uint64(1) << shifts))
    if title:
        progress.say(f"{title}: {places.size:,} trials, of which {len(keys):,} are distinct")
    images = Lazy(len(owners), lambda rows: examples.images[owners[rows]])
    inputs = images, examples.labels[owners], (keys[:, None] >> shifts & 1).astype(bool)
    return model.collect(_blocks_right, inputs, title=title)[places]


def _picture_right(model: Drone, _rows: Array, images: Array, labels: Array) -> Array:
    return is_right(model.classifier(standardise(images)), labels)


def _send_whole(model: Frozen, examples: Split, settings: np.ndarray, degrade: Callable, title: str) -> np.ndarray:
    owners, keys, places = distinct(settings)
    seen = Lazy(len(keys), lambda rows: np.stack([degrade(examples.images[owners[i]], int(keys[i])) for i in rows]))
    return model.collect(_picture_right, (seen, examples.labels[owners]), title=title)[places]


def send_thumbnails(model: Frozen, examples: Split, budgets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For budgets in bits, shaped (images, columns): whether the server is right, and the bits that were used."""
    sides = whole.thumbnail_side(budgets, examples.images.shape[1])
    return _send_whole(model, examples, sides, whole.thumbnail, "thumbnail"), whole.PIXEL_BITS * sides**2


def send_jpegs(model: Frozen, examples: Split, budgets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same at the highest rung that fits. If none does, nothing is sent, and the answer is wrong."""
    sizes = np.array(list(pictures.in_parallel(whole.jpeg_bits, examples.images, "jpeg")))  # type: ignore[arg-type]
    fits = sizes[:, None] <= budgets[..., None]
    rungs, sent = np.where(fits, np.arange(fits.shape[-1]), 0).max(-1), fits.any(-1)
    return _send_whole(model, examples, rungs, whole.jpeg, "jpeg") & sent, np.take_along_axis(sizes, rungs, 1) * sent


def calls(link: Uplink, image: np.ndarray, gains_db: Sequence[float], blocks: int) -> list[Call]:
    """What `survey` and the three ways of sending run."""
    return [
        Call(_survey, (image,), (_padded(gains_db), np.uint32(0)), (link,)),
        Call(_blocks_right, (image, np.int32(0), np.ones(blocks, bool))),
        Call(_picture_right, (image, np.int32(0))),
    ]
