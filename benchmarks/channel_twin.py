"""The channels, built from Sionna's blocks. Each takes symbols and the noise's variance, and equalises by MMSE.

It is the benchmarks' peer and the tests' second opinion, so it imports nothing of jaxwir.
"""

from collections.abc import Callable

import numpy as np
import torch
from sionna.phy import channel, ofdm
from sionna.phy.utils import complex_normal
from torch import Tensor

Channel = Callable[[Tensor, Tensor], Tensor]

SUBCARRIERS = 64
DELAYS, POWERS_DB = (0, 1, 2, 3), (0, -3, -6, -9)


def _mmse(y: Tensor, gain: Tensor, disturbance: Tensor) -> Tensor:
    return y * (gain.conj() / (gain.real.square() + gain.imag.square() + disturbance))


def awgn() -> Channel:
    noisy = channel.AWGN()
    return lambda z, variance: noisy(z, variance) * (1 / (1 + variance))


def rayleigh() -> Channel:
    noisy, fading = channel.AWGN(), channel.RayleighBlockFading(1, 1, 1, 1)

    def send(z: Tensor, variance: Tensor) -> Tensor:
        gain = fading(len(z), 1)[0].reshape(-1, 1)
        return _mmse(noisy(gain * z, variance), gain, variance)

    return send


def _response() -> Tensor:
    """Of each tap, at its mean power, on each subcarrier."""
    powers = 10 ** (torch.tensor(POWERS_DB) / 10)
    taps = torch.diag((powers / powers.sum()).sqrt()).to(torch.complex64).reshape(len(DELAYS), 1, 1, 1, 1, -1, 1)
    delays = torch.tensor(DELAYS, dtype=torch.float32).expand(len(DELAYS), 1, 1, -1)
    frequencies = channel.subcarrier_frequencies(SUBCARRIERS, 1 / SUBCARRIERS)
    return channel.cir_to_ofdm_channel(frequencies, taps, delays).reshape(len(DELAYS), SUBCARRIERS)


def multipath(symbols: int, pilots: int, *, own_estimator: bool) -> Channel:
    """Symbols and pilots fill whole OFDM symbols, with the pilots evenly spread over the first.

    The estimator is Sionna's own, or else the same linear MMSE filter as one matrix, which is far faster.
    """
    times, noisy, response = (symbols + pilots) // SUBCARRIERS, channel.AWGN(), _response()
    mask = np.zeros((times, SUBCARRIERS), bool)
    mask[0, np.arange(pilots) * SUBCARRIERS // max(pilots, 1)] = True
    of_data, of_pilots = (torch.as_tensor(np.flatnonzero(where), device=response.device) for where in (~mask, mask))
    covariance, of_symbols = response.T @ response.conj(), response[:, of_data % SUBCARRIERS]

    def lean(z: Tensor, variance: Tensor) -> Tensor:
        taps = complex_normal((len(z), len(DELAYS)))
        y = noisy((gain := taps @ of_symbols) * z, variance)
        if not pilots:
            return _mmse(y, gain, variance)
        across = covariance[of_data % SUBCARRIERS][:, of_pilots]
        among = covariance[of_pilots][:, of_pilots] + variance * torch.eye(pilots, device=z.device)
        weights = torch.linalg.solve(among, across, left=False)
        estimate = noisy(taps @ response[:, of_pilots], variance) @ weights.T
        return _mmse(y, estimate, variance + 1 - (weights * across.conj()).sum(1).real)

    if not own_estimator:
        return lean
    pattern = ofdm.PilotPattern(mask[None, None], np.ones((1, 1, pilots), np.complex64))
    grid = ofdm.ResourceGrid(times, SUBCARRIERS, 1.0, pilot_pattern=pattern)
    mapper, through = ofdm.ResourceGridMapper(grid), channel.ApplyOFDMChannel()
    estimator = ofdm.LMMSEChannelEstimator(
        grid, torch.ones(times, times, dtype=torch.complex64), covariance, order="t-f"
    )

    def send(z: Tensor, variance: Tensor) -> Tensor:
        gains = (complex_normal((len(z), len(DELAYS))) @ response).reshape(len(z), 1, 1, 1, 1, 1, -1)
        y = through(mapper(z[:, None, None]), gains, variance)
        y, estimate, error = (x.reshape(len(x), -1)[:, of_data] for x in (y, *estimator(y, variance)))
        return _mmse(y, estimate, variance + error)

    return send
