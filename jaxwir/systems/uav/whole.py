"""The baselines that send the whole picture in a given number of bits: a thumbnail, and JPEG."""

import io
import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from jaxwir.data.images import Pixels

PIXEL_BITS = 24
_RESAMPLING = Image.Resampling.BICUBIC

LADDER = ((1 / 16, 30), *((2 ** (-step / 4), 85) for step in range(16, -1, -1)), (1, 95))
"""JPEG's settings, from the smallest file up: the share of the picture's side, and the quality.

At equal bits, a small picture of high quality is classified better than a large one of low quality.
"""


def thumbnail_side(bits: Int[np.ndarray, "*lead"], size: int) -> Int[np.ndarray, "*lead"]:
    return np.minimum(np.sqrt(bits // PIXEL_BITS).astype(int), size)


def thumbnail(pixels: Pixels, side: int) -> Pixels:
    """The picture as the server sees it, shrunk and enlarged again."""
    return np.asarray(Image.fromarray(pixels).resize((side, side), _RESAMPLING).resize(pixels.shape[:2], _RESAMPLING))


def blurs(bits: Iterable[int], size: int) -> Float[np.ndarray, "budgets size size"]:
    """For each budget, what `thumbnail` does along one axis, as a matrix."""
    identity, sides = Image.fromarray(np.eye(size, dtype=np.float32)), thumbnail_side(np.array(bits), size).tolist()
    return np.array([identity.resize((size, side), _RESAMPLING).resize((size, size), _RESAMPLING) for side in sides])


def _encode(pixels: Pixels, rung: int) -> bytes:
    share, quality = LADDER[rung]
    side, file = math.ceil(share * len(pixels)), io.BytesIO()
    Image.fromarray(pixels).resize((side, side), _RESAMPLING).save(file, "JPEG", quality=quality)
    return file.getvalue()


def jpeg_bits(pixels: Pixels) -> list[int]:
    """At each rung: one byte that names it, and the scan. The headers follow from the rung, so they are not sent."""
    files = (_encode(pixels, rung) for rung in range(len(LADDER)))
    start_of_scan, scan_header, end_of_image = b"\xff\xda", 14, 2
    return [8 * (1 + len(file) - file.index(start_of_scan) - scan_header - end_of_image) for file in files]


def jpeg(pixels: Pixels, rung: int) -> Pixels:
    return np.asarray(Image.open(io.BytesIO(_encode(pixels, rung))).resize(pixels.shape[:2], _RESAMPLING))
