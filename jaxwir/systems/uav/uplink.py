"""The drone's uplink: from channel gain to rate, and from bits to latency."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Key

from jaxwir.systems.uav.settings import Link


class Uplink(Link):
    """An error-free link at Shannon's rate, whose gain stays the same for one image.

    Distances are multiples of the one at which the mean gain is 0 dB.
    """

    def rate_bps(self, gain_db: ArrayLike) -> Array:
        """W log₂(1 + SNR), where the SNR is the gain plus `snr_at_0_db`. A NumPy array needs no compiling."""
        xp: Any = np if isinstance(gain_db, np.ndarray) else jnp
        return self.bandwidth_hz * xp.logaddexp2(0.0, (xp.asarray(gain_db) + self.snr_at_0_db) * math.log2(10) / 10)

    def latency_s(self, bits: ArrayLike, gain_db: ArrayLike) -> Array:
        return jnp.asarray(bits) / self.rate_bps(gain_db)

    def fade(self, key: Key[Array, ""], shape: tuple[int, ...] = ()) -> Array:
        """Gains g = d^-α u in dB, with log d even over the range, and u = |h|² for h ~ CN(0, 1)."""
        distance_key, fade_key = jax.random.split(key)
        log_distance = jax.random.uniform(distance_key, shape, float, jnp.log10(self.nearest), jnp.log10(self.farthest))
        power = jnp.maximum(jax.random.exponential(fade_key, shape), 1e-8)  # float32 can draw an exact zero
        return 10 * (jnp.log10(power) - self.path_loss_exponent * log_distance)

    def draw(self, key: Key[Array, ""], shape: tuple[int, ...] = ()) -> Array:
        """Gains to train on."""
        if self.train_on == "fading":
            return self.fade(key, shape)
        return jax.random.choice(key, jnp.asarray(self.gains_db, float), shape)
