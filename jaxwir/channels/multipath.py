"""The fixed geometry of an OFDM link: where its symbols lie, and what its pilots tell of the taps."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex, Float

from jaxwir.errors import JaxwirError

MOST_SUBCARRIERS = 4096
MOST_TAPS = 64


class Layout(NamedTuple):
    """For a row g of unit-variance taps, the data symbols' gains are g @ response.

    The pilots tell as much as one look at each of the modes g @ to_modes, scaled by its strength, in white noise.
    That is the singular value decomposition of the pilots' response, and it makes every estimator diagonal.
    """

    response: Complex[np.ndarray, "taps symbols"]
    to_modes: Complex[np.ndarray, "taps taps"]
    strengths: Float[np.ndarray, " taps"]

    @property
    def taps(self) -> int:
        return len(self.response)


def places(subcarriers: int, symbols: int, pilots: int) -> tuple[np.ndarray, np.ndarray]:
    """The subcarrier of each data symbol and pilot. Pilots are spread evenly, and data fills what is left, in order."""
    of_pilots = np.arange(pilots) * subcarriers // max(pilots, 1)
    taken = np.bincount(of_pilots, minlength=subcarriers)
    times, carriers = np.divmod(np.arange(symbols + pilots), subcarriers)
    return carriers[times >= taken[carriers]][:symbols], of_pilots


def _profile(subcarriers: int, delays: Any, powers_db: Any) -> tuple[np.ndarray, np.ndarray]:
    delays, powers_db = np.atleast_1d(delays), np.atleast_1d(powers_db)
    if not 1 <= subcarriers <= MOST_SUBCARRIERS:
        raise JaxwirError(f"subcarriers must be from 1 to {MOST_SUBCARRIERS:,}, not {subcarriers}")
    numeric = all(values.dtype.kind in "if" and values.ndim == 1 for values in (delays, powers_db))
    if not (numeric and 0 < len(delays) == len(powers_db) <= MOST_TAPS):
        raise JaxwirError(f"delays and powers_db must be two lists of equally many numbers, from 1 to {MOST_TAPS}")
    if not ((delays >= 0) & (delays < subcarriers) & (np.abs(powers_db) <= 100)).all():
        raise JaxwirError(f"delays must be from 0 to under subcarriers={subcarriers}, and powers_db within ±100")
    powers = 10 ** (powers_db / 10)
    return delays, powers / powers.sum()


def layout(subcarriers: int, delays: Any, powers_db: Any, symbols: int, pilots: int) -> Layout:
    delays, powers = _profile(subcarriers, delays, powers_db)
    response, of_pilots = (
        np.sqrt(powers)[:, None] * np.exp(-2j * np.pi * np.outer(delays, carriers) / subcarriers)
        for carriers in places(subcarriers, symbols, pilots)
    )
    energies, to_modes = np.linalg.eigh(of_pilots @ of_pilots.conj().T)
    return Layout(response, to_modes, np.sqrt(np.where(energies > 1e-12 * energies.max(), energies, 0)))
