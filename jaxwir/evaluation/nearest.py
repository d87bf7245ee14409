"""Exact nearest neighbours by cosine, in float32 and in bounded memory.

The k best rows lie in the k groups of rows whose best scores are highest. So one pass keeps only each group's
maximum, which vectorises where a heap does not, and only those k groups are scored again and sorted.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

_GROUP = 32
_BLOCK = 2048  # rows scored at a time, when all the scores would not fit the cache
_CACHED_SCORES = 2**20
_MOST_QUERIES = 256
_SHARD_VALUES = 2**26
_ONE_DEVICE_VALUES = 2**23  # below this, a second call costs more than a second device saves


def unit(vectors: Float[np.ndarray, "count width"]) -> Float[np.ndarray, "count width"]:
    """At length 1, in float32. A zero vector stays zero."""
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1e-30)[:, None]


@functools.partial(jax.jit, static_argnames=("k",))
def _top(rows: Float[Array, "rows width"], count: Array, queries: Array, k: int) -> tuple[Array, Array]:
    """The best of the first `count` rows. The rest are padding."""
    product = functools.partial(jnp.matmul, precision="highest")
    size, width = len(rows) if len(rows) * len(queries) <= _CACHED_SCORES else _BLOCK, rows.shape[1]

    def maxima(block: tuple[Array, Array]) -> Array:
        vectors, first = block
        scores = product(vectors, queries[0])[:, None] if len(queries) == 1 else product(vectors, queries.T)
        scores = jnp.where((first + jnp.arange(size) < count)[:, None], scores, -jnp.inf)
        return scores.reshape(-1, _GROUP, len(queries)).max(1)

    def best(one: tuple[Array, Array]) -> tuple[Array, Array]:
        query, groups = one
        places = (groups[:, None] * _GROUP + jnp.arange(_GROUP)).ravel()
        scores = product(rows.reshape(-1, _GROUP, width)[groups].reshape(-1, width), query)
        scores, chosen = lax.top_k(jnp.where(places < count, scores, -jnp.inf), k)
        return scores, places[chosen]

    blocks = rows.reshape(-1, size, width), jnp.arange(0, len(rows), size)
    found = maxima((rows, blocks[1][0])) if size == len(rows) else lax.map(maxima, blocks).reshape(-1, len(queries))
    groups = lax.top_k(found.T, min(k, len(found)))[1]
    on_cpu = jax.default_backend() == "cpu"
    return lax.map(best, (queries, groups), batch_size=None if on_cpu else max(2**24 // (k * _GROUP * width), 1))


class Nearest:
    """Vectors held on the devices in equal shards, so that one compiled program serves them all."""

    def __init__(self, count: int, width: int, read: Callable[[int], np.ndarray]) -> None:
        """`read(n)` gives the next n vectors. Beside the shards, at most one more is ever held."""
        devices = jax.local_devices()[: 1 if count * width < _ONE_DEVICE_VALUES else None]
        shards = len(devices) * -(-count * width // (len(devices) * _SHARD_VALUES))
        self.count, self._rows = count, _BLOCK * -(-count // (shards * _BLOCK))
        self._shards = []
        for index, first in enumerate(range(0, count, self._rows)):
            rows, real = np.zeros((self._rows, width), np.float32), min(self._rows, count - first)
            for start in range(0, real, _BLOCK):
                rows[start : min(start + _BLOCK, real)] = unit(read(min(_BLOCK, real - start)))
            self._shards.append(jax.device_put((rows, np.int32(real)), devices[index % len(devices)]))

    def _search(self, queries: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
        count = len(queries)
        if count & (count - 1):  # few shapes, so few programs
            queries = np.resize(queries, (1 << count.bit_length(), queries.shape[1]))
        found = [_top(*shard, queries, min(k, self._rows)) for shard in self._shards]
        scores = np.concatenate([np.asarray(scores) for scores, _ in found], 1)[:count]
        rows = np.concatenate([np.asarray(rows) + i * self._rows for i, (_, rows) in enumerate(found)], 1)[:count]
        if len(found) == 1:
            return scores, rows
        order = np.argsort(-scores, 1, kind="stable")[:, :k]
        return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)

    def search(
        self, queries: Float[np.ndarray, "queries width"], k: int
    ) -> tuple[Float[np.ndarray, "queries k"], Int[np.ndarray, "queries k"]]:
        """The cosines and the rows of each query's k nearest, or of all if there are fewer; the best is first."""
        starts = range(0, len(queries), _MOST_QUERIES)
        found = [self._search(unit(queries[start : start + _MOST_QUERIES]), min(k, self.count)) for start in starts]
        return np.concatenate([scores for scores, _ in found]), np.concatenate([rows for _, rows in found])
