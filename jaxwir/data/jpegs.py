"""JPEG as a source code for a link, where every bit counts."""

import io

import numpy as np
from PIL import Image

from jaxwir.data.images import Pixels

RESAMPLING = Image.Resampling.BICUBIC


def resized(picture: Image.Image, side: int) -> Image.Image:
    return picture.resize((side, side), RESAMPLING)


def encode(picture: Image.Image, quality: int) -> bytes:
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=quality)
    return file.getvalue()


def bits(file: bytes) -> int:
    """One byte that names the size and the quality, and the scan. The headers follow from that, so are not sent."""
    start_of_scan, scan_header, end_of_image = b"\xff\xda", 14, 2
    return 8 * (1 + len(file) - file.index(start_of_scan) - scan_header - end_of_image)


def decode(file: bytes, side: int) -> Pixels:
    """The picture as the server sees it, enlarged to this size."""
    return np.asarray(resized(Image.open(io.BytesIO(file)), side))
