"""What the server does with a decoded request: embed, classify and search, a batch at a time."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxwir.data import listing
from jaxwir.evaluation import halves as both
from jaxwir.evaluation.halves import Halves
from jaxwir.serving import batching
from jaxwir.serving.index import Index, label_of

TOP = 5
MOST_BATCH = 16


class Answer(NamedTuple):
    top: list[tuple[str, float]]  # labels with their probabilities, or with their shares of the neighbours
    neighbours: list[dict[str, Any]]
    batch: int
    began: float
    times_s: dict[str, float]


class Programs(NamedTuple):
    """The three steps for one size of batch, on NumPy arrays."""

    embed: Callable[[np.ndarray], np.ndarray]
    classify: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None  # the best probabilities, and their classes


def _likeliest(model: Any, rows: Array, values: Array) -> tuple[Array, Array]:
    chances = both.classify(model, rows, values)
    return jax.lax.top_k(chances, min(TOP, chances.shape[1]))


def _vote(neighbours: list[dict[str, Any]]) -> list[tuple[str, float]]:
    votes = collections.Counter(neighbour["label"] for neighbour in neighbours if neighbour["label"] is not None)
    return [(label, round(count / len(neighbours), 4)) for label, count in votes.most_common(TOP)]


class Service:
    """Everything is compiled and has run once by the time that this exists."""

    def __init__(self, halves: Halves, index: Index | None, k: int) -> None:
        self.halves, self.k = halves, k
        self._programs = {size: self._compile(size) for size in batching.sizes(MOST_BATCH)}
        self.use(index)
        self._batchers = {ndim: batching.Batcher(self._answer, MOST_BATCH) for ndim in (1, 3)}

    def _compile(self, size: int) -> Programs:
        model, side = self.halves.model, self.halves.image_size
        embed = model.compiled(both.embed, pixels := np.zeros((size, side, side, 3), np.uint8))
        return Programs(embed, model.compiled(_likeliest, embed(pixels)) if self.halves.classes else None)

    def use(self, index: Index | None) -> None:
        """Search this index from now on."""
        for size in batching.sizes(MOST_BATCH) if index else ():
            index.nearest.search(np.ones((size, self.halves.width)), self.k)  # type: ignore[union-attr]
        self.index = index

    def __call__(self, sent: np.ndarray) -> Answer:
        """The answer to one image's pixels, or to its values. Any greenlet may ask."""
        index, top, found, *rest = self._batchers[sent.ndim](sent)
        neighbours = [
            {
                "path": listing.spelling(path := index.paths[row]),
                "score": min(round(score, 6), 1.0),
                "label": label_of(path),
                "thumbnail": f"thumbnails/{index.ids[row]}",
            }
            for score, row in zip(*found, strict=True)
        ]
        labels = [(self.halves.classes[label], round(chance, 4)) for chance, label in zip(*top, strict=True)]
        return Answer(labels or _vote(neighbours), neighbours, *rest)

    def _answer(self, requests: list[np.ndarray]) -> list[tuple]:
        programs, index, began, times_s = self._programs[len(requests)], self.index, time.perf_counter(), {}

        def timed(step: str, work: Callable, *args: Any) -> Any:
            start = time.perf_counter()
            result = work(*args)
            times_s[step] = time.perf_counter() - start
            return result

        batch, nothing = np.stack(requests), np.zeros((2, len(requests), 0))
        values = timed("embed", programs.embed, batch) if batch.ndim == 4 else batch
        top = timed("classify", programs.classify, values) if programs.classify else nothing
        found = timed("search", index.nearest.search, values, self.k) if index else nothing
        columns = (zip(*(array.tolist() for array in pair), strict=True) for pair in (top, found))
        return [(index, *own, len(requests), began, times_s) for own in zip(*columns, strict=True)]
