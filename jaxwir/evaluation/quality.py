"""How alike two images are. Pixels run from 0 to 255, and each image gets its own score."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Images = Float[Array, "batch size size 3"]

MOST_PSNR_DB = 100


def psnr_db(a: Images, b: Images) -> Float[Array, " batch"]:
    """Over all three colours. Equal images get `MOST_PSNR_DB`, so that a mean stays finite."""
    return jnp.minimum(10 * jnp.log10(255**2 / jnp.square(a - b).mean((1, 2, 3))), MOST_PSNR_DB)


def ssim(a: Images, b: Images) -> Float[Array, " batch"]:
    """Wang et al. 2004, with the 11-pixel Gaussian window of σ = 1.5, as the mean over the three colours."""
    offsets = np.arange(a.shape[1]) - np.arange(5, a.shape[1] - 5)[:, None]
    window = np.exp(-(offsets**2) / (2 * 1.5**2)) * (np.abs(offsets) <= 5)
    window = (window / window.sum(1, keepdims=True)).astype(np.float32)
    a, b = (x.transpose(0, 3, 1, 2) - 128.0 for x in (a, b))  # centred, so that the variances keep their digits

    def local(x: Array) -> Array:
        return jnp.einsum("ih,bchw,jw->bcij", window, x, window, precision="highest")

    mean_a, mean_b, c1, c2 = local(a), local(b), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    variances, covariance = local(a * a + b * b) - mean_a**2 - mean_b**2, local(a * b) - mean_a * mean_b
    mean_a, mean_b = mean_a + 128, mean_b + 128
    luminance = (2 * mean_a * mean_b + c1) / (mean_a**2 + mean_b**2 + c1)
    return (luminance * (2 * covariance + c2) / (variances + c2)).mean((1, 2, 3))
