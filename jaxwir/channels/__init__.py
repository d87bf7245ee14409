"""Fading, noise and equalisers, as pure functions `(key, z, snr_db) -> equalised symbols`."""

from jaxwir.channels.fading import Link, awgn, noise_variance, ofdm, rayleigh, rician
from jaxwir.channels.symbols import Symbols, Values, limit_power, mean_power, paired, to_symbols, to_values, unit_power

__all__ = [
    "Link",
    "Symbols",
    "Values",
    "awgn",
    "limit_power",
    "mean_power",
    "noise_variance",
    "ofdm",
    "paired",
    "rayleigh",
    "rician",
    "to_symbols",
    "to_values",
    "unit_power",
]
