"""One image, from a file or an array, as upright 8-bit RGB of the size that the model takes."""

import contextlib
import functools
import io
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import loky
import numpy as np
import pillow_heif
from jaxtyping import UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxwir.data.dataset import digest
from jaxwir.errors import JaxwirError
from jaxwir.io import progress

Pixels = UInt8[np.ndarray, "size size 3"]
Item = TypeVar("Item")
Result = TypeVar("Result")

# Pillow knows more formats, but hands some of them to outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000", "HEIF")
MOST_FILE_BYTES = 2**29
_READ_UNSEEN_BYTES = 2**23
_SLOW_S = 1e-3
MANY_FILES = 8192
_MOST_PROCESSES = 16

pillow_heif.register_heif_opener()


class NotAnImage(JaxwirError):
    pass


class TooLarge(JaxwirError):
    pass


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


def _rgb(image: Image.Image) -> Image.Image:
    """8-bit RGB over a white ground."""
    image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def fit(image: Image.Image, size: int) -> Pixels:
    """In RGB, scaled to cover a square and cropped about its centre."""
    return np.asarray(ImageOps.fit(_rgb(image), (size, size), Image.Resampling.BICUBIC))


@contextlib.contextmanager
def _with_reasons() -> Iterator[None]:
    try:
        yield
    except JaxwirError:
        raise
    except UnidentifiedImageError:
        raise NotAnImage("not an image in a known format") from None
    except Image.DecompressionBombError as error:
        raise TooLarge(str(error)) from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file
        raise JaxwirError(getattr(error, "strerror", None) or str(error).strip() or type(error).__name__) from error


def upright(content: bytes, size: int, most_pixels: float = math.inf) -> Image.Image:
    """A file's content in RGB, with no more detail than `fit` needs. A `JaxwirError` gives the reason if not."""
    with _with_reasons():
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        if image.width * image.height > most_pixels:
            raise TooLarge(f"the image is {image.width:,} by {image.height:,}, over {most_pixels:,} pixels")
        image.draft(None, (4 * size, 4 * size))  # JPEG decodes far faster at a fraction of its size
        ImageOps.exif_transpose(image, in_place=True)
        return _rgb(image)


def decode(content: bytes, size: int, most_pixels: float = math.inf) -> Pixels:
    return fit(upright(content, size, most_pixels), size)


def thumbnail(image: Image.Image, side: int) -> bytes:
    """A JPEG of the pixels alone, with no comment or place of the original's. It shrinks `image`."""
    with _with_reasons():
        image.thumbnail((side, side))
        Image.fromarray(np.asarray(image)).save(file := io.BytesIO(), "JPEG", quality=80)
    return file.getvalue()


def read(path: str | os.PathLike[str]) -> bytes:
    """An image file's content. A large file of another kind, such as a video, is refused unread."""
    if not os.path.isfile(path):
        raise JaxwirError("no such file")
    with _with_reasons(), open(path, "rb") as file:
        if (size := os.fstat(file.fileno()).st_size) > MOST_FILE_BYTES:
            raise TooLarge(f"larger than {MOST_FILE_BYTES >> 20} MiB")
        if size > _READ_UNSEEN_BYTES:
            Image.open(file, formats=FORMATS)
            file.seek(0)
        return file.read()


def load(path: Path, size: int) -> tuple[Pixels, int] | str:
    """A file's pixels and digest, or else a line that says why it has none."""
    try:
        return decode(content := read(path), size), digest(content)
    except JaxwirError as error:
        return f"{path}: {error}"


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], title: str
) -> Iterator[Result]:
    """`map` on threads, since Pillow's decoders release the interpreter.

    Small images are done so quickly that passing the interpreter around would cost more than it gains.
    So items are taken one by one, unless a quarter of them prove slow.
    """
    with progress.bar(title, len(items), "image") as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd metadata, which is harmless here
        done = slow = 0
        while done < len(items) and slow <= max(done // 4, 2):
            start, result = time.perf_counter(), function(items[done])
            done, slow = done + 1, slow + (time.perf_counter() - start > _SLOW_S)
            bar.update()
            yield result
        step = int(np.clip((len(items) - done) // (4 * (os.cpu_count() or 1)), 1, 64))
        chunks = (items[start : start + step] for start in range(done, len(items), step))
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for results in pool.map(lambda chunk: [function(item) for item in chunk], chunks):
                bar.update(len(results))
                yield from results


def _load_quietly(file: str, size: int) -> tuple[Pixels, int] | str:
    with warnings.catch_warnings(action="ignore"):
        return load(Path(file), size)


def load_each(files: Sequence[str | os.PathLike[str]], size: int, title: str) -> list[tuple[Pixels, int] | str]:
    """`load` of each file. Most of a small file's time holds the interpreter, so many files repay starting more."""
    if len(files) < MANY_FILES or loky.cpu_count() == 1:
        return list(in_parallel(lambda file: load(Path(file), size), files, title))
    # Unlike multiprocessing's, loky's processes do not run the user's script again. They leave once they are idle.
    pool, loaded = loky.ProcessPoolExecutor(min(loky.cpu_count(), _MOST_PROCESSES), timeout=5), []
    names = [os.fspath(file) for file in files]  # quicker to send than paths
    try:
        with progress.bar(title, len(files), "image") as bar:
            for result in pool.map(functools.partial(_load_quietly, size=size), names, chunksize=256):
                loaded.append(result)
                bar.update()
    finally:
        pool.shutdown(kill_workers=len(loaded) < len(files))
    return loaded


def load_all(files: Sequence[str | os.PathLike[str]], size: int) -> tuple[dict[int, Pixels], list[str]]:
    """The pixels of each readable file by its position, and one line for each of the others."""
    results = load_each(files, size, "read")
    pixels = {index: result[0] for index, result in enumerate(results) if not isinstance(result, str)}
    return pixels, [result for result in results if isinstance(result, str)]
