"""One image, from a file or an array, as upright 8-bit RGB of the size that the model takes."""

import io
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxwir import progress
from jaxwir.data.dataset import digest
from jaxwir.errors import JaxwirError

Pixels = UInt8[np.ndarray, "size size 3"]
Item = TypeVar("Item")
Result = TypeVar("Result")

# Pillow knows more formats, but hands some of them to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")
MOST_FILE_BYTES = 2**29


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep grey images by scaling. Pillow's own conversion clips them to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    return Image.fromarray(to_uint8(values if image.mode == "F" else values.clip(0, 65535) / 65535))


def to_uint8(values: np.ndarray) -> np.ndarray:
    """Pixel values as 0 to 255: from floats in 0 to 1, from uint16's whole range, or as they are."""
    if values.dtype == np.uint8:
        return values
    if values.dtype.kind not in "buif":
        raise JaxwirError(f"pixels must be numbers, not {values.dtype}")
    low, high = float(values.min()), float(values.max())
    if not (low >= 0 and (high <= 255 or values.dtype == np.uint16)):
        raise JaxwirError(f"pixels must lie in 0 to 255 or 0 to 1, not {low:g} to {high:g}; do not normalise them")
    # Resizing in floats can overshoot 1 a little.
    scale = 1 / 257 if high > 255 else 255 if values.dtype.kind in "bf" and high < 2 else 1
    return np.rint(values * np.float32(scale)).clip(max=255).astype(np.uint8)


def fit(image: Image.Image, size: int) -> Pixels:
    """RGB over a white ground, scaled to cover a square and cropped about its centre."""
    image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size), Image.Resampling.BICUBIC))


def decode(content: bytes, size: int) -> Pixels:
    """A file's content as pixels. Raises `JaxwirError` with the reason if it is not a readable image."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        image.draft(None, (4 * size, 4 * size))  # JPEG decodes far faster at a fraction of its size
        return fit(ImageOps.exif_transpose(image), size)
    except UnidentifiedImageError:
        raise JaxwirError("not an image in a known format") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise JaxwirError(str(error) or type(error).__name__) from error


def load(path: Path, size: int) -> tuple[Pixels, int] | str:
    """A file's pixels and digest, or else a line that says why it has none."""
    try:
        if not path.is_file():
            return f"{path}: no such file"
        if path.stat().st_size > MOST_FILE_BYTES:
            return f"{path}: larger than {MOST_FILE_BYTES >> 20} MiB"
        content = path.read_bytes()
        return decode(content, size), digest(content)
    except (OSError, JaxwirError) as error:
        return f"{path}: {error}"


def in_parallel(function: Callable[[Item], Result], items: Sequence[Item], title: str) -> Iterator[Result]:
    """`map` on threads, since Pillow's decoders release the interpreter."""
    chunks = (items[start : start + 64] for start in range(0, len(items), 64))
    with (
        ThreadPoolExecutor(os.cpu_count()) as pool,
        progress.bar(title, len(items), "image") as bar,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")  # about odd metadata, which is harmless here
        for results in pool.map(lambda chunk: [function(item) for item in chunk], chunks):
            bar.update(len(results))
            yield from results


def load_all(files: Sequence[str | os.PathLike[str]], size: int) -> tuple[dict[int, Pixels], list[str]]:
    """The pixels of each readable file by its position, and one line for each of the others."""
    results = list(in_parallel(lambda file: load(Path(file), size), files, "read"))
    pixels = {index: result[0] for index, result in enumerate(results) if not isinstance(result, str)}
    return pixels, [result for result in results if isinstance(result, str)]
