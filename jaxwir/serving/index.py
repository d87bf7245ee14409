"""An index opened for searching."""

import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxwir.data import arrays, listing
from jaxwir.errors import JaxwirError
from jaxwir.evaluation.halves import Halves
from jaxwir.evaluation.nearest import Nearest
from jaxwir.io import files
from jaxwir.serving import embedders
from jaxwir.serving.embedders import Origin, Place
from jaxwir.serving.store import Store

MOST_NEIGHBOURS = 1000


class Neighbour(NamedTuple):
    path: str
    score: float  # the cosine
    label: str | None  # the name of the folder that the file is in, unless that is the indexed folder itself


def require_neighbours(k: int) -> None:
    if not (isinstance(k, int | np.integer) and 1 <= k <= MOST_NEIGHBOURS):
        raise JaxwirError(f"k must be a whole number from 1 to {MOST_NEIGHBOURS:,}, not {k!r}")


def label_of(path: str) -> str | None:
    return listing.spelling(path.rsplit("/", 2)[-2]) if "/" in path else None


def embedder_of(store: Store, run: Place | None, weights: Place | None) -> tuple[Origin, Halves]:
    """The index's own embedder, from where it was or from where the user says that it is now. No other will do."""
    if not (about := store.about()):
        raise JaxwirError(f"{store.path} holds no images; run `jaxwir index` again")
    recorded = Origin(about["run"], about["weights"])
    origin = embedders.origin(run, weights, recorded)
    if origin == recorded and origin.run and not files.place(origin.run).exists():
        raise JaxwirError(f"{store.path} was made with the run {origin}, which is gone; give its new place as --run")
    if (halves := embedders.load(origin)).identity != about["identity"]:
        raise JaxwirError(
            f"{store.path} was made with the model {about['identity']} from {recorded}, but {origin} holds "
            f"{halves.identity}; their vectors cannot be compared, so make another index"
        )
    return origin, halves


class Index:
    """The images that an index held when it was opened. Get one from `jaxwir.open_index`."""

    def __init__(self, store: Store, halves: Halves) -> None:
        about, ids = store.about(), []
        self.path, self.folder, self.halves = store.path, Path(about["folder"]), halves
        self.paths: list[str] = []
        self.updated: str | None = about.get("updated")
        with store.snapshot() as (count, cursor):
            if not count:
                raise JaxwirError(f"{store.path} holds no images; run `jaxwir index` again")

            def read(rows: int) -> np.ndarray:
                numbers, paths, vectors = zip(*cursor.fetchmany(rows), strict=True)
                ids.append(np.array(numbers))
                self.paths += map(os.fsdecode, paths)
                return np.frombuffer(b"".join(vectors), "<f4").reshape(rows, halves.width)

            self.nearest = Nearest(count, halves.width, read)
        self.ids = np.concatenate(ids)

    def __len__(self) -> int:
        return len(self.paths)

    def search(self, pictures: arrays.Pictures, k: int = 10) -> list[list[Neighbour]]:
        """The k nearest images to each picture, the best first. Pictures are image files, or an array of images."""
        require_neighbours(k)
        return self.search_vectors(self.halves.embed(arrays.pixels_of(pictures, self.halves.image_size)), k)

    def search_vectors(self, vectors: Any, k: int = 10) -> list[list[Neighbour]]:
        """The same for features or symbols that the index's embedder gave."""
        require_neighbours(k)
        scores, rows = self.nearest.search(self.halves.checked(vectors), int(k))
        paths = [[self.paths[row] for row in own] for own in rows.tolist()]
        return [
            [Neighbour(os.path.join(self.folder, p), score, label_of(p)) for p, score in zip(*own, strict=True)]
            for own in zip(paths, scores.astype(float).round(6).clip(-1, 1).tolist(), strict=True)
        ]


def open_index(path: Place, *, run: Place | None = None, weights: Place | None = None) -> Index:
    """`run` or `weights` says where the index's embedder is now, if it has moved."""
    with contextlib.closing(Store(path)) as store:
        return Index(store, embedder_of(store, run, weights)[1])
