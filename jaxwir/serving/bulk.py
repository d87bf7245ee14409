"""Work on many image files in this process. Each file gives a tuple of results, or the reason why it has none."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from jaxwir.data import images
from jaxwir.data.dataset import digest
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.halves import Halves

Outcome = tuple | str
Work = Callable[[Halves, Iterable[str], int], Iterator[list[Outcome]]]
"""`(halves, files, their number)` to the files' outcomes in order, a chunk at a time."""

THUMBNAIL_PIXELS = 192
_CHUNK_BYTES = 2**23
_MOST_CHUNK = 1024


def _embedded(halves: Halves, files: Iterable[str], count: int, *, stored: bool) -> Iterator[tuple[list, np.ndarray]]:
    """For each chunk: what was read from each file, and the values of the readable ones. The next is read meanwhile."""
    size, remaining = halves.image_size, iter(files)
    chunk = 1 << int(np.log2(np.clip(_CHUNK_BYTES // size**2, 1, _MOST_CHUNK)))

    def read(file: str) -> tuple | str:
        try:
            image = images.upright(content := images.read(file), size)
            return (
                images.fit(image, size),
                *((digest(content), images.thumbnail(image, THUMBNAIL_PIXELS)) if stored else ()),
            )
        except JaxwirError as error:
            return str(error)

    def read_chunk() -> list:
        return list(images.in_parallel(read, list(itertools.islice(remaining, chunk)), ""))

    with ThreadPoolExecutor(1) as reader:
        following = reader.submit(read_chunk)
        while found := following.result():
            following, pixels = reader.submit(read_chunk), [one[0] for one in found if not isinstance(one, str)]
            yield found, halves.embed(np.stack(pixels), out_of=count) if pixels else np.zeros((0, halves.width))


def embed(halves: Halves, files: Iterable[str], count: int) -> Iterator[list[Outcome]]:
    """Each result is the file's digest, its vector as little-endian float32, and a JPEG thumbnail."""
    for found, values in _embedded(halves, files, count, stored=True):
        vectors = iter(values.astype("<f4"))
        yield [one if isinstance(one, str) else (one[1], next(vectors).tobytes(), one[2]) for one in found]


def classify(halves: Halves, files: Iterable[str], count: int) -> Iterator[list[Outcome]]:
    """Each result is the likeliest class's name, and its probability."""
    for found, values in _embedded(halves, files, count, stored=False):
        chances = halves.classify(values, out_of=count) if len(values) else ()
        answers = ((halves.classes[row.argmax()], float(row.max())) for row in chances)
        yield [one if isinstance(one, str) else next(answers) for one in found]
