"""Synthetic scenes made from the embedded sample, in which the informative blocks are known.

A scene is a 4x4 grid over a mottled ground. A few blocks each hold another item of the scene's
class, so each one adds evidence. As many hold decoys: items of any class, as bright but in another colour.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt8

from jaxwir.data.dataset import Source, Split, digest

TITLE = "synthetic scenes composed from the embedded Fashion-MNIST sample"
GRID = 4
PLANTED = 4
COUNTS = {"train": 5000, "test": 500}
_GROUND, _ITEM, _DECOY = np.array([[70, 100, 60], [255, 220, 140], [140, 220, 255]], np.float32)


class Scenes(NamedTuple):
    images: UInt8[np.ndarray, "count size size 3"]
    labels: Int[np.ndarray, " count"]
    planted: Bool[np.ndarray, "count grid grid"]


def compose(items: Split, count: int, seed: int = 0) -> Scenes:
    """`count` scenes, with blocks the size of the items."""
    random, side, classes = np.random.default_rng(seed), items.images.shape[1], items.labels.max() + 1
    labels, order = np.arange(count) % classes, random.random((count, GRID**2)).argsort(1)
    planted, decoys = order < PLANTED, order >= GRID**2 - PLANTED

    sizes = np.bincount(items.labels)
    kinds = np.where(planted, labels[:, None], random.integers(classes, size=order.shape))
    picks = (sizes.cumsum() - sizes)[kinds] + (random.random(order.shape) * sizes[kinds]).astype(int)
    cover = items.images[items.labels.argsort(kind="stable")[picks], ..., :1] / np.float32(255)
    cover *= (planted | decoys)[..., None, None, None]
    colour = np.where(planted[..., None], _ITEM, _DECOY)[:, :, None, None]
    ground = _GROUND + 40 * (random.random((*order.shape, 1, 1, 3), np.float32) - 0.5)
    blocks = (ground + cover * (colour - ground)).astype(np.uint8).reshape(count, GRID, GRID, side, side, 3)
    images = blocks.swapaxes(2, 3).reshape(count, GRID * side, GRID * side, 3)
    return Scenes(images, labels.astype(np.int32), planted.reshape(count, GRID, GRID))


def from_items(items: Source) -> Source:
    """Test scenes are made of test items alone."""
    splits = {}
    for seed, (name, count) in enumerate(COUNTS.items()):
        scenes, origin = compose(items.splits[name], count, seed), digest(items.splits[name].digests)
        # Named by their place and their items, which outlast any resizer's rounding.
        digests = np.fromiter((digest(f"{origin} {i}".encode()) for i in range(count)), np.uint64)
        splits[name] = Split(scenes.images, scenes.labels, digests)
    return Source(TITLE, items.classes, splits)
