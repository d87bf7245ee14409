"""The order of pixels in a CPU's feature maps, and how to read a pixel's neighbours in it.

A block of images is cut into tiles of 2x2 pixels. A pixel's place in its tile is its phase, and a channel's row
holds one phase of all tiles, then the next. So a kernel's tap, a stride of 2 and a pooling window all read long runs
of memory, however small the images.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxwir.nn import ops

Phases = Shaped[Array, "channels 2 2 tiles"]
Rows = Float[Array, "*blocks channels pixels"]
Groups = Float[Array, "*blocks channels groups"]  # a value for each image of a block, or one for all of it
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


def split(x: ops.Maps) -> tuple[Rows, Grid]:
    grid = Grid.around(*x.shape[:3])
    return ops.linear(*_transposes(grid, x.shape[-1]), x), grid


def merge(x: Rows, grid: Grid) -> ops.Maps:
    return ops.linear(*_transposes(grid, len(x))[::-1], x)


def sampled(x: Rows, grid: Grid, height: int, width: int, stride: int) -> tuple[Rows, Grid]:
    """Every `stride`-th pixel, in a grid of their own. At an even stride, x need only hold the first phase."""
    smaller = Grid.around(grid.images, height, width)
    (image, *pixel), inside = smaller.places(), smaller.inside()
    (row, down), (column, across) = (np.divmod(stride * place * inside, 2) for place in pixel)
    places = np.ravel_multi_index((down, across, image, row, column), (2, 2, grid.images, grid.rows, grid.columns))
    owners = np.full(x.shape[1], -1)
    owners[places[inside]] = np.flatnonzero(inside)

    def picked(x: Rows, places: np.ndarray) -> Rows:
        return _gather(x, np.arange(len(x)) * x.shape[1], places)

    def adjoint(grad: Rows) -> Rows:
        return jnp.where(owners < 0, 0, picked(grad, owners.clip(0)))

    return ops.linear(lambda x: picked(x, places), adjoint, x), smaller


def _each_phase(x: Rows) -> list[Array]:
    """In float32. XLA would not vectorise a loop that computes one array at four places, so x is written first."""
    return [x.astype(jnp.float32) for x in ops.from_bits(jnp.split(ops.to_bits(ops.written(x)), 4, axis=-1))]


def _at_each_phase(x: Array) -> Rows:
    return jnp.broadcast_to(x[..., None, :], (*x.shape[:-1], 4, x.shape[-1])).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def total(x: Rows) -> Float[Array, "channels tiles"]:
    return functools.reduce(jnp.add, _each_phase(x))


total.defvjp(lambda x: (total(x), x[:0]), lambda x, grad: (ops.cast(_at_each_phase(grad), x.dtype),))


@jax.custom_vjp
def largest(x: Rows) -> Float[Array, "channels tiles"]:
    """Of equal values, the first takes the gradient."""
    return functools.reduce(jnp.maximum, _each_phase(x))


def _largest_backward(x: Rows, grad: Array) -> tuple[Rows]:
    a, b, c, d = _each_phase(x)
    first = jnp.where(jnp.maximum(a, b) >= jnp.maximum(c, d), jnp.where(a >= b, 0, 1), jnp.where(c >= d, 2, 3))
    chosen = ops.written(first)[:, None] == jnp.arange(4)[:, None]
    return (ops.written(jnp.where(chosen, ops.written(grad)[:, None], 0)).reshape(x.shape),)


largest.defvjp(lambda x: (largest(x), x), _largest_backward)


def _spread(x: Groups, pixels: int) -> Rows:
    *lead, groups = x.shape
    return jnp.broadcast_to(x[..., None, :, None], (*lead, 4, groups, pixels // 4 // groups)).reshape(*lead, pixels)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)  # so that each shape is traced once
def summed(groups: int, *factors: Rows) -> Groups:
    """Each group's sum of a product. The loop that multiplies also adds the phases, and so writes only a quarter."""
    terms = [functools.reduce(jnp.multiply, each) for each in zip(*map(_each_phase, factors), strict=True)]
    quarter = ops.written(functools.reduce(jnp.add, terms))
    return quarter.reshape(*quarter.shape[:-1], groups, -1).sum(-1)


def _summed_backward(_groups: int, factors: tuple[Rows, ...], grad: Groups) -> tuple[Rows, ...]:
    found = [scaled(x, grad) for x in reversed(factors)] if factors[1:] else [_spread(grad, factors[0].shape[-1])]
    return tuple(ops.cast(each, x.dtype) for each, x in zip(found, factors, strict=True))


summed.defvjp(lambda groups, *factors: (summed(groups, *factors), factors), _summed_backward)


@jax.custom_vjp
def scaled(x: Rows, scale: Groups) -> Rows:
    return ops.cast(x, jnp.float32) * _spread(scale, x.shape[-1])


def _scaled_backward(saved: tuple[Rows, Groups], grad: Rows) -> tuple[Rows, Groups]:
    (x, scale), grad = saved, ops.written(grad)
    return ops.cast(scaled(grad, scale), x.dtype), summed(scale.shape[-1], grad, x)


scaled.defvjp(lambda *args: (scaled(*args), args), _scaled_backward)


@jax.custom_vjp
def shifted(x: Rows, shift: Groups) -> Rows:
    return x + _spread(shift, x.shape[-1])


shifted.defvjp(
    lambda x, shift: (shifted(x, shift), shift), lambda shift, grad: (ops.written(grad), summed(shift.shape[-1], grad))
)
