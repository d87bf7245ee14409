"""The baselines that send the whole picture in a given number of bits: a thumbnail, and JPEG."""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxwir.data import jpegs
from jaxwir.data.images import Pixels
from jaxwir.data.jpegs import RESAMPLING

PIXEL_BITS = 24

LADDER = ((1 / 16, 30), *((2 ** (-step / 4), 85) for step in range(16, -1, -1)), (1, 95))
"""JPEG's settings, from the smallest file up: the share of the picture's side, and the quality.

At equal bits, a small picture of high quality is classified better than a large one of low quality.
"""


def thumbnail_side(bits: Int[np.ndarray, "*lead"], size: int) -> Int[np.ndarray, "*lead"]:
    return np.minimum(np.sqrt(bits // PIXEL_BITS).astype(int), size)


def thumbnail(pixels: Pixels, side: int) -> Pixels:
    """The picture as the server sees it, shrunk and enlarged again."""
    return np.asarray(jpegs.resized(jpegs.resized(Image.fromarray(pixels), side), len(pixels)))


def blurs(bits: Iterable[int], size: int) -> Float[np.ndarray, "budgets size size"]:
    """For each budget, what `thumbnail` does along one axis, as a matrix."""
    identity, sides = Image.fromarray(np.eye(size, dtype=np.float32)), thumbnail_side(np.array(bits), size).tolist()
    return np.array([identity.resize((size, side), RESAMPLING).resize((size, size), RESAMPLING) for side in sides])


def _encode(pixels: Pixels, rung: int) -> bytes:
    share, quality = LADDER[rung]
    return jpegs.encode(jpegs.resized(Image.fromarray(pixels), math.ceil(share * len(pixels))), quality)


def jpeg_bits(pixels: Pixels) -> list[int]:
    """At each rung."""
    return [jpegs.bits(_encode(pixels, rung)) for rung in range(len(LADDER))]


def jpeg(pixels: Pixels, rung: int) -> Pixels:
    return jpegs.decode(_encode(pixels, rung), len(pixels))
