"""Local work on images that are mostly empty, done only on the tiles that hold something."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, PyTree

from jaxwir.nn import ops

Work = Callable[..., PyTree]
"""`work(source, *aligned)`: the source has a halo around the area that the other maps, and the results, cover."""

_WINDOWS = lax.ScatterDimensionNumbers((1, 2, 3), (0,), (0, 1, 2))  # each at an image, a row and a column


def everywhere(work: Work, halo: int, source: ops.Maps, *aligned: ops.Maps) -> PyTree:
    return work(ops.surrounded(source, halo), *aligned)


@dataclasses.dataclass(frozen=True)
class InUse:
    """Called like `everywhere`, for work that gives zeros on the unused tiles. It has no gradient."""

    grid: int
    order: Array  # every tile's number, with those in use first
    count: Array
    size: int  # tiles in one round of the loop

    @classmethod
    def of(cls, used: Bool[Array, "batch grid grid"], size: int) -> "InUse":
        return cls(used.shape[1], jnp.argsort(~used.ravel()), used.sum(), min(max(size, 1), used.size))

    def __call__(self, work: Work, halo: int, source: ops.Maps, *aligned: ops.Maps) -> PyTree:
        grid, total, side = self.grid, len(self.order), source.shape[1] // self.grid
        size, padded = self.size, ops.surrounded(source, halo)

        def corner(tile: Array, step: int) -> Array:
            return jnp.stack([tile // grid**2, tile // grid % grid * step, tile % grid * step], -1)

        def cut(maps: ops.Maps, halo: int, tile: Array) -> Array:
            step = (maps.shape[1] - 2 * halo) // grid
            sizes = 1, step + 2 * halo, step + 2 * halo, maps.shape[-1]
            return lax.dynamic_slice(maps, (*corner(tile, step), 0), sizes, allow_negative_indices=False)[0]

        def on(tiles: Array) -> PyTree:
            patches = jax.vmap(lambda tile: (cut(padded, halo, tile), *(cut(maps, 0, tile) for maps in aligned)))(tiles)
            return work(*patches)

        def one_round(index: Array, results: PyTree) -> PyTree:
            tiles = lax.dynamic_slice_in_dim(self.order, index * size, size)  # the last may overlap the one before
            put = functools.partial(lax.scatter, dimension_numbers=_WINDOWS, unique_indices=True, mode="clip")
            return jax.tree.map(lambda old, new: put(old, corner(tiles, side), new), results, on(tiles))

        shapes = jax.eval_shape(on, self.order[:size])
        empty = jax.tree.map(lambda x: jnp.zeros((*source.shape[:3], x.shape[-1]), x.dtype), shapes)
        with jax.named_scope(f"at_most_{-(-total // size)}_trips"):  # for `evaluation.counts`
            return lax.fori_loop(0, -(-self.count // size), one_round, empty)
