"""Wireless channels: pure functions `(key, z, snr_db) -> equalised symbols`.

`z` is (batch, symbols), complex, with mean power 1 for each image. The SNR is P E|h|² / σ² with
P = E|h|² = 1, so the noise has variance σ² = 10^(-SNR/10), half of it in each real part.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxwir.channels import multipath
from jaxwir.channels.noise import complex_normal
from jaxwir.channels.symbols import TINY, Symbols, paired, to_values
from jaxwir.errors import JaxwirError, suggest

Decibels = Float[Array, ""] | float
Channel = Callable[[Key[Array, ""], Symbols, Decibels], Symbols]

_GAINS, _NOISE, _PILOTS = range(3)  # a key's streams


def _power(z: Array) -> Array:
    return jnp.square(z.real) + jnp.square(z.imag)


def _scaled(z: Array, factor: Array | float) -> Array:
    """By a real factor, which `*` and `/` would make complex first."""
    return jax.lax.complex(z.real * factor, z.imag * factor)


def noise_variance(snr_db: Decibels) -> Array:
    return 10 ** (-jnp.asarray(snr_db, jnp.float32) / 10)


def _equalise(y: Array, gain: Array | float, disturbance: Array, equalizer: str) -> Array:
    """h* y / |h|² for zero-forcing, or h* y / (|h|² + disturbance) for MMSE."""
    if equalizer not in ("zf", "mmse"):
        raise JaxwirError(f"there is no equalizer {equalizer!r}; {suggest(str(equalizer), ('zf', 'mmse'))}")
    gain = jnp.asarray(gain, jnp.complex64)
    return y * _scaled(gain.conj(), 1 / (_power(gain) + (disturbance if equalizer == "mmse" else TINY)))


def _noisy(key: Key[Array, ""], stream: int, z: Array, variance: Array) -> Array:
    return z + _scaled(complex_normal(key, stream, z.shape), jnp.sqrt(variance))


def awgn(key: Key[Array, ""], z: Symbols, snr_db: Decibels, *, equalizer: str = "zf") -> Symbols:
    """y = z + n. MMSE scales it by 1 / (1 + σ²)."""
    variance = noise_variance(snr_db)
    return _equalise(_noisy(key, _NOISE, z, variance), 1.0, variance, equalizer)


def _rician_gains(key: Key[Array, ""], shape: tuple[int, ...], k_factor: float, per_symbol: bool) -> Array:
    scatter = 1 / (k_factor + 1)
    scattered = complex_normal(key, _GAINS, shape if per_symbol else (*shape[:-1], 1))
    return (1 - scatter) ** 0.5 + scatter**0.5 * scattered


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
    variance, scatter = noise_variance(snr_db), 1 / (k_factor + 1)
    direct, gain = (1 - scatter) ** 0.5, _rician_gains(key, z.shape, k_factor, per_symbol)
    y = _noisy(key, _NOISE, gain * z, variance)
    if not pilots:
        return _equalise(y, gain, variance, equalizer)
    error = variance / pilots
    estimate = _noisy(key, _PILOTS, gain, error)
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


def _times(x: Array, matrix: np.ndarray) -> Array:
    """x @ matrix as one real product, which every backend has a fast form of."""
    real = np.block([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]]).astype(np.float32)
    return paired(jnp.matmul(to_values(x), real, precision="highest"))


def ofdm(
    key: Key[Array, ""],
    z: Symbols,
    snr_db: Decibels,
    *,
    subcarriers: int = 64,
    delays: Sequence[float] = (0, 1, 2, 3),
    powers_db: Sequence[float] = (0, -3, -6, -9),
    equalizer: str = "zf",
    pilots: int = 0,
) -> Symbols:
    """OFDM over Rayleigh taps: subcarrier k gives y = H z + n, with H = Σ hₗ exp(-2πi k dₗ / subcarriers).

    Each image sees one set of taps hₗ, at `delays` dₗ in samples, with `powers_db` scaled to a sum of 1. The cyclic
    prefix covers the longest delay. With no pilots the receiver knows H. Otherwise it knows the profile, and
    estimates the taps from that many pilots: by least squares for zero-forcing, and by linear MMSE for MMSE.
    """
    layout = multipath.layout(subcarriers, delays, powers_db, z.shape[-1], pilots)
    variance, taps = noise_variance(snr_db), complex_normal(key, _GAINS, (*z.shape[:-1], layout.taps))
    gain = _times(taps, layout.response)
    y = _noisy(key, _NOISE, gain * z, variance)
    if not pilots:
        return _equalise(y, gain, variance, equalizer)
    if equalizer == "zf" and not layout.strengths.all():
        raise JaxwirError(f"{pilots} pilots cannot tell the taps apart by least squares; use more, or equalizer=mmse")
    seen = _noisy(key, _PILOTS, _times(taps, layout.to_modes * layout.strengths), variance)
    prior = variance if equalizer == "mmse" else 0.0
    energy, response = np.square(layout.strengths) + prior, layout.to_modes.conj().T @ layout.response
    error = jnp.matmul(variance / energy, np.square(np.abs(response)), precision="highest")
    return _equalise(y, _times(_scaled(seen, layout.strengths / energy), response), variance + error, equalizer)


class Link(NamedTuple):
    """A channel with its options. Equal links hash alike, so they share compiled code."""

    channel: Callable[..., Symbols]
    options: tuple[tuple[str, object], ...] = ()

    def __call__(self, keys: Key[Array, " batch"], z: Symbols, snr_db: Float[Array, " batch"]) -> Symbols:
        """Send each image with its own key and SNR, so that the rest of the batch changes nothing."""
        channel = functools.partial(self.channel, **dict(self.options))
        return jax.vmap(lambda key, one, snr_db: channel(key, one[None], snr_db)[0])(keys, z, snr_db)

    def _all_options(self) -> dict[str, Any]:
        return {"k_factor": 0.0, **(self.channel.__kwdefaults__ or {}), **dict(self.options)}

    @property
    def has_capacity(self) -> bool:
        return self.channel in (awgn, rayleigh, rician, ofdm)

    def capacity(self, keys: Key[Array, " batch"], symbols: int, snr_db: Float[Array, " batch"]) -> Array:
        """Σ log₂(1 + SNR |h|²) in bits over each image's symbols, for the fades that these keys give in a call."""
        options = self._all_options()

        def gains(key: Key[Array, ""]) -> Array:
            if self.channel is awgn:
                return jnp.ones((1, 1))
            if self.channel is not ofdm:
                return _rician_gains(key, (1, symbols), options["k_factor"], options["per_symbol"])
            subcarriers, delays, powers_db = (options[name] for name in ("subcarriers", "delays", "powers_db"))
            layout = multipath.layout(subcarriers, delays, powers_db, symbols, options["pilots"])
            return _times(complex_normal(key, _GAINS, (1, layout.taps)), layout.response)

        return symbols * jnp.log2(1 + _power(jax.vmap(gains)(keys)[:, 0]) / noise_variance(snr_db)[:, None]).mean(1)

    def as_faded_awgn(self) -> tuple["Link", float] | None:
        """An AWGN link and a K factor, if at mean SNR s this link is exactly that one at SNR s |h|²."""
        if self.channel not in (rayleigh, rician):
            return None
        options = self._all_options()
        if options["per_symbol"] or options["pilots"]:
            return None
        return Link(awgn, (("equalizer", options["equalizer"]),)), options["k_factor"]
