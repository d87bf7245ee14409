"""The paper's six comparison policies. Each ranks an image's blocks, and sends those of the lowest ranks."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxwir.nn import ops
from jaxwir.nn.policy import shrink

NAMES = ("rows", "columns", "clockwise", "counterclockwise", "random", "saliency")

_SALIENCY_SIZE = 64


def _spiral(grid: int) -> Int[np.ndarray, "grid grid"]:
    """Each block's rank on a clockwise walk out from the centre, whose first step is to the right."""
    legs = [1j**turn for turn in range(2 * grid - 1) for _ in range(turn // 2 + 1)]
    walk = ((grid - 1) // 2 * (1 + 1j) + np.cumsum([0, *legs]))[: grid**2]
    ranks = np.empty((grid, grid), int)
    ranks[np.rint(walk.imag).astype(int), np.rint(walk.real).astype(int)] = np.arange(grid**2)
    return ranks


def _fourier(real: Array, imaginary: Array) -> tuple[Array, Array]:
    """The 2-D DFT of square maps, as products. XLA's own FFT can deadlock when every core is a device."""
    angles = 2 * np.pi * np.outer(*[np.arange(real.shape[-1])] * 2) / real.shape[-1]
    rotation = np.block([[np.cos(angles), -np.sin(angles)], [np.sin(angles), np.cos(angles)]]).astype(np.float32)
    for _ in range(2):
        both = jnp.matmul(jnp.concatenate([real, imaginary], -1), rotation, precision="highest")
        real, imaginary = (part.mT for part in jnp.split(both, 2, -1))
    return real, imaginary


def saliency(images: ops.Maps, grid: int) -> Float[Array, "batch blocks"]:
    """Each block's mean under Hou and Zhang's spectral residual (2007), found on a grey copy of up to 64 pixels."""
    grey = shrink(images.mean(-1, keepdims=True), min(images.shape[1], _SALIENCY_SIZE))[..., 0]
    real, imaginary = _fourier(grey, jnp.zeros_like(grey))
    log_amplitude = jnp.log(jnp.hypot(real, imaginary) + 1e-3)
    smooth = sum(jnp.roll(log_amplitude, (i - 1, j - 1), (1, 2)) for i, j in np.ndindex(3, 3)) / 9
    # The inverse transform has the magnitude of the conjugate's transform.
    energy = jnp.square(jnp.hypot(*_fourier(real * jnp.exp(-smooth), -imaginary * jnp.exp(-smooth))))
    # The transform joins opposite edges, and that seam would look salient.
    energy = jnp.pad(energy[:, 1:-1, 1:-1], ((0, 0), (1, 1), (1, 1)), "edge")
    return shrink(energy[..., None], grid).reshape(len(images), -1)


def rank(scores: Any) -> Any:
    """0 for the highest score along the last axis. Ties go to the earlier block."""
    return (-scores).argsort(axis=-1, stable=True).argsort(axis=-1)


def ranks(keys: Key[Array, " batch"], images: ops.Maps, grid: int) -> Int[Array, "batch policies blocks"]:
    """Under each policy of `NAMES`."""
    rows, spiral = np.arange(grid**2).reshape(grid, grid), _spiral(grid)
    fixed = np.stack([rows, rows.T, spiral, spiral.T]).reshape(1, 4, -1).repeat(len(images), 0)
    chance = jax.vmap(lambda key: jax.random.uniform(key, (grid**2,)))(keys)
    return jnp.concatenate([fixed, rank(jnp.stack([chance, saliency(images, grid)], 1))], 1)
