"""The order of pixels in a CPU's feature maps, and how to read a pixel's neighbours in it.

A block of images is cut into tiles of 2x2 pixels. A pixel's place in its tile is its phase, and a channel's row
holds one phase of all tiles, then the next. So a kernel's tap, a stride of 2 and a pooling window all read long runs
of memory, however small the images.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxwir.backends.cpu import ops
from jaxwir.backends.cpu.planar.kernels import Window
from jaxwir.nn.ops import Maps

Phases = Shaped[Array, "channels 2 2 tiles"]
Rows = Float[Array, "*blocks channels pixels"]
DOWN, ACROSS = 1, 2  # the two phases' axes


class Grid(NamedTuple):
    """Each image has `rows` × `columns` tiles. They may reach past its pixels, and the values there mean nothing."""

    images: int
    height: int
    width: int
    rows: int
    columns: int

    @classmethod
    def around(cls, images: int, height: int, width: int) -> "Grid":
        return cls(images, height, width, -(-height // 2), -(-width // 2))

    @property
    def tiles(self) -> int:
        return self.images * self.rows * self.columns

    @property
    def is_full(self) -> bool:
        return (self.height, self.width) == (2 * self.rows, 2 * self.columns)

    def places(self) -> Int[np.ndarray, "3 pixels"]:
        """The image, the row and the column of each value."""
        down, across, image, row, column = np.indices((2, 2, self.images, self.rows, self.columns)).reshape(5, -1)
        return np.array([image, 2 * row + down, 2 * column + across])

    def inside(self) -> Bool[np.ndarray, " pixels"]:
        _, row, column = self.places()
        return (row < self.height) & (column < self.width)

    def masked(self, x: Rows) -> Rows:
        return x if self.is_full else jnp.where(self.inside(), x, 0)

    def read(self, x: Phases, axis: int, offset: int) -> Shaped[Array, "channels 2 tiles"]:
        """The pixel this far along an axis from each tile's first, or zero beyond the tiles."""
        x, steps = lax.index_in_dim(x, offset % 2, axis, keepdims=False), offset // 2
        if not steps:
            return x
        stride, count = (self.columns, self.rows) if axis == DOWN else (1, self.columns)
        if abs(steps) >= count:
            return jnp.zeros_like(x)
        places = np.arange(self.tiles) // stride % count + steps
        shifted = lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), (0, 0, 0), (-steps * stride, steps * stride, 0)])
        if axis == DOWN and self.images == 1:
            return shifted
        return jnp.where((places >= 0) & (places < count), shifted, np.zeros((), x.dtype))


def taps(x: Phases, grid: Grid, window: Window) -> Rows:
    """What each tap reads: for all four phases of the output, or at an even stride for the first alone."""
    phases = range(2 if window.stride % 2 else 1)
    for axis in (ACROSS, DOWN):
        x = ops.written(x)
        reads = [grid.read(x, axis, offset - window.padding[0]) for offset in range(window.size + phases[-1])]
        x = jnp.concatenate([jnp.stack([reads[tap + phase] for phase in phases], axis) for tap in range(window.size)])
    return x.reshape(len(x), -1)


def summed_taps(x: Rows, grid: Grid, window: Window) -> Phases:
    """The adjoint of `taps`."""
    phases = 2 if window.stride % 2 else 1
    x = x.reshape(len(x), phases, phases, -1)
    for axis in (DOWN, ACROSS):
        each, sums = jnp.split(ops.written(x), window.size), []
        for phase in range(2):
            offsets = enumerate(phase + window.padding[0] - np.arange(window.size))
            reads = [grid.read(each[tap], axis, int(offset)) for tap, offset in offsets if offset % 2 < phases]
            sums.append(functools.reduce(jnp.add, reads))
        x = jnp.stack(sums, axis)
    return ops.written(x)


def _gather(x: Array, rows: np.ndarray, columns: np.ndarray) -> Array:
    """The value at each sum of a row's and a column's offset. It takes a CPU half the time of a transpose, or less."""
    places = jnp.add(rows.astype(np.uint32)[:, None], columns.astype(np.uint32))
    return ops.written(ops.from_bits(ops.to_bits(ops.written(x)).ravel().at[places].get(mode="promise_in_bounds")))


def _transposes(grid: Grid, channels: int) -> tuple[Callable[[Array], Rows], Callable[[Rows], Array]]:
    """From NHWC to this order, and back."""
    inside, sides, each = grid.inside(), grid[:3], np.arange(channels)
    pixels = np.ravel_multi_index(tuple(grid.places() * inside), sides)
    places = np.flatnonzero(inside)[np.argsort(pixels[inside])]
    return (
        lambda x: grid.masked(_gather(x, each, pixels * channels)),
        lambda x: _gather(x, places, each * len(inside)).reshape(*sides, channels),
    )


def split(x: Maps) -> tuple[Rows, Grid]:
    grid = Grid.around(*x.shape[:3])
    return ops.linear(*_transposes(grid, x.shape[-1]), x), grid


def merge(x: Rows, grid: Grid) -> Maps:
    return ops.linear(*_transposes(grid, len(x))[::-1], x)


def sampled(x: Rows, grid: Grid, height: int, width: int, stride: int) -> tuple[Rows, Grid]:
    """Every `stride`-th pixel, in a grid of their own. At an even stride, x need only hold the first phase."""
    smaller = Grid.around(grid.images, height, width)
    (image, *pixel), inside = smaller.places(), smaller.inside()
    (row, down), (column, across) = (np.divmod(stride * place * inside, 2) for place in pixel)
    places = (((2 * down + across) * grid.images + image) * grid.rows + row) * grid.columns + column
    owners = np.full(x.shape[1], -1)
    owners[places[inside]] = np.flatnonzero(inside)

    def picked(x: Rows, places: np.ndarray) -> Rows:
        return _gather(x, np.arange(len(x)) * x.shape[1], places)

    def adjoint(grad: Rows) -> Rows:
        return jnp.where(owners < 0, 0, picked(grad, owners.clip(0)))

    return ops.linear(lambda x: picked(x, places), adjoint, x), smaller
