"""Wireless channels: pure functions `(key, z, snr_db) -> equalised symbols`.

`z` is (batch, symbols), complex, with mean power 1 for each image. The SNR is P E|h|² / σ² with
P = E|h|² = 1, so the noise has variance σ² = 10^(-SNR/10), half of it in each real part.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float, Key

from jaxwir.errors import JaxwirError, suggest

Symbols = Complex[Array, "batch symbols"]
Values = Float[Array, "batch values"]  # the real parts, and then the imaginary parts
Decibels = Float[Array, ""] | float
Channel = Callable[[Key[Array, ""], Symbols, Decibels], Symbols]

# Keeps a division by zero power finite, in the value and in the gradient.
_TINY = 1e-12


def _power(z: Array) -> Array:
    return jnp.square(z.real) + jnp.square(z.imag)


def noise_variance(snr_db: Decibels) -> Array:
    return 10 ** (-jnp.asarray(snr_db, jnp.float32) / 10)


def mean_power(values: Values) -> Array:
    """Of each image's symbols."""
    return 2 * jnp.square(values).mean(-1, keepdims=True)


def unit_power(values: Values) -> Values:
    """Scale each image's values so that, paired into symbols, they have mean power 1."""
    values = values.astype(jnp.float32)
    return values * jax.lax.rsqrt(mean_power(values) + _TINY)


def limit_power(values: Values, most: float) -> Values:
    """Scale down each image whose symbols' mean power is above `most`."""
    return values * jax.lax.rsqrt(jnp.maximum(mean_power(values) / most, 1))


def paired(values: Values) -> Symbols:
    return jax.lax.complex(*jnp.split(values, 2, axis=-1))


def to_symbols(values: Values) -> Symbols:
    """Pair real values into complex symbols, at mean power 1 for each image."""
    return paired(unit_power(values))


def to_values(z: Symbols) -> Values:
    return jnp.concatenate([z.real, z.imag], axis=-1)


def _equalise(y: Array, gain: Array | float, disturbance: Array, equalizer: str) -> Array:
    """h* y / |h|² for zero-forcing, or h* y / (|h|² + disturbance) for MMSE."""
    if equalizer not in ("zf", "mmse"):
        raise JaxwirError(f"there is no equalizer {equalizer!r}; {suggest(str(equalizer), ('zf', 'mmse'))}")
    gain = jnp.asarray(gain)
    return y * jnp.conj(gain) / (_power(gain) + (disturbance if equalizer == "mmse" else _TINY))


def awgn(key: Key[Array, ""], z: Symbols, snr_db: Decibels, *, equalizer: str = "zf") -> Symbols:
    """y = z + n. MMSE scales it by 1 / (1 + σ²)."""
    variance = noise_variance(snr_db)
    return _equalise(z + jnp.sqrt(variance) * jax.random.normal(key, z.shape, z.dtype), 1.0, variance, equalizer)


def rician(
    key: Key[Array, ""],
    z: Symbols,
    snr_db: Decibels,
    *,
    k_factor: float = 4.0,
    per_symbol: bool = False,
    equalizer: str = "zf",
    pilots: int = 0,
) -> Symbols:
    """y = h z + n, equalised, where h ~ CN(√(K / (K + 1)), 1 / (K + 1)) and K is linear, not in dB.

    Each image sees one h, or each symbol its own. With no pilots the receiver knows h. Otherwise it
    estimates h from that many unit-power pilots sent beside `z`: by least squares for zero-forcing,
    and by linear MMSE, allowing for the estimate's error, for MMSE.
    """
    if not 0 <= k_factor <= 10_000:
        raise JaxwirError(f"k_factor must be from 0 to 10,000, not {k_factor}")
    if pilots and per_symbol:
        raise JaxwirError("pilots cannot estimate per_symbol fading, where every symbol has its own gain")
    gain_key, noise_key, pilot_key = jax.random.split(key, 3)
    variance, scatter = noise_variance(snr_db), 1 / (k_factor + 1)
    direct = (1 - scatter) ** 0.5
    gain = direct + scatter**0.5 * jax.random.normal(gain_key, z.shape if per_symbol else (len(z), 1), z.dtype)
    y = gain * z + jnp.sqrt(variance) * jax.random.normal(noise_key, z.shape, z.dtype)
    if not pilots:
        return _equalise(y, gain, variance, equalizer)
    error = variance / pilots
    estimate = gain + jnp.sqrt(error) * jax.random.normal(pilot_key, gain.shape, z.dtype)
    trust = scatter / (scatter + error) if equalizer == "mmse" else 1.0
    return _equalise(y, direct + trust * (estimate - direct), variance + trust * error, equalizer)


def rayleigh(
    key: Key[Array, ""],
    z: Symbols,
    snr_db: Decibels,
    *,
    per_symbol: bool = False,
    equalizer: str = "zf",
    pilots: int = 0,
) -> Symbols:
    """Rician fading with no direct path: h ~ CN(0, 1)."""
    return rician(key, z, snr_db, k_factor=0.0, per_symbol=per_symbol, equalizer=equalizer, pilots=pilots)


class Link(NamedTuple):
    """A channel with its options. Equal links hash alike, so they share compiled code."""

    channel: Callable[..., Symbols]
    options: tuple[tuple[str, object], ...] = ()

    def __call__(self, keys: Key[Array, " batch"], z: Symbols, snr_db: Float[Array, " batch"]) -> Symbols:
        """Send each image with its own key and SNR, so that the rest of the batch changes nothing."""
        channel = functools.partial(self.channel, **dict(self.options))
        return jax.vmap(lambda key, one, snr_db: channel(key, one[None], snr_db)[0])(keys, z, snr_db)

    def as_faded_awgn(self) -> tuple["Link", float] | None:
        """An AWGN link and a K factor, if at mean SNR s this link is exactly that one at SNR s |h|²."""
        if self.channel not in (rayleigh, rician):
            return None
        options = {"k_factor": 0.0, **self.channel.__kwdefaults__, **dict(self.options)}  # type: ignore[dict-item]
        if options["per_symbol"] or options["pilots"]:
            return None
        return Link(awgn, (("equalizer", options["equalizer"]),)), options["k_factor"]
