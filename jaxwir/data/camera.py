"""Augmentation that imitates another shot of the same thing: a new viewpoint, other light, and blur."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

Pictures = Float[Array, "batch side side 3"]


def _between(key: Key[Array, ""], shape: tuple[int, ...], reach: float) -> Array:
    return jax.random.uniform(key, shape, minval=-reach, maxval=reach)


def _sample(image: Array, rows: Array, columns: Array) -> Array:
    """Bilinear interpolation, with the edge repeated outside the image."""
    side = len(image)
    rows, columns = (jnp.clip(places, 0, side - 1) for places in (rows, columns))
    top, left = (jnp.minimum(places.astype(int), side - 2) for places in (rows, columns))
    down, right = (rows - top)[..., None], (columns - left)[..., None]
    # One gather brings all four neighbours, and is far quicker than four.
    around = jnp.concatenate([image[:-1, :-1], image[:-1, 1:], image[1:, :-1], image[1:, 1:]], axis=-1)
    a, b, c, d = jnp.split(around.reshape(-1, 12).at[top * (side - 1) + left].get(mode="promise_in_bounds"), 4, -1)
    return (1 - down) * ((1 - right) * a + right * b) + down * ((1 - right) * c + right * d)


def warp(key: Key[Array, ""], images: Pictures, strength: float) -> Pictures:
    """An affine map about the centre: a turn of up to `strength` radians, and zooms and a shear of as much."""
    count, side = images.shape[:2]
    turn, zoom, stretch, shear = _between(key, (4, count, 1, 1), strength)
    centre = (side - 1) / 2
    down, across = jnp.ogrid[:side, :side]
    down, across = (down - centre) * jnp.exp(zoom + stretch / 2), (across - centre) * jnp.exp(zoom - stretch / 2)
    across = across + down * shear / 2
    rows, columns = down * jnp.cos(turn) - across * jnp.sin(turn), down * jnp.sin(turn) + across * jnp.cos(turn)
    return jax.vmap(_sample)(images, rows + centre, columns + centre)


def blur(key: Key[Array, ""], images: Pictures, most_pixels: float) -> Pictures:
    """A Gaussian blur with its own deviation on each axis. Small deviations are the likeliest."""
    count, side = images.shape[:2]
    deviation = most_pixels * jax.random.uniform(key, (2, count, 1, 1)) ** 3 + 1e-3
    distance = jnp.arange(side)[:, None] - jnp.arange(side)
    down, across = jax.nn.softmax(-jnp.square(distance / deviation) / 2)
    return jnp.einsum("bij,bjwc,bvw->bivc", down, images, across)


def relight(key: Key[Array, ""], images: Pictures, strength: float) -> Pictures:
    """A gain of up to e^±strength, a slope of light across the picture, and a third as much for each colour."""
    count, side = images.shape[:2]
    gain, down, across, *colours = _between(key, (6, count, 1, 1, 1), strength)
    ramp = jnp.linspace(-1, 1, side)[:, None]
    return (
        images
        * jnp.exp(gain + jnp.concatenate(colours, -1) / 3)
        * jnp.exp(down * ramp[:, None])
        * jnp.exp(across * ramp)
    )
