"""The OFDM channel against closed forms, a simulation in the time domain, and Sionna."""

import functools

import jax
import numpy as np
import pytest
from scipy import special

from jaxwir import JaxwirError, channels
from jaxwir.channels import multipath

KEY, IMAGES = jax.random.key(0), 20_000
POWERS = 10 ** (-0.3 * np.arange(4)) / np.sum(10 ** (-0.3 * np.arange(4)))


def qpsk(symbols, images=IMAGES):
    return np.exp(0.5j * np.pi * (np.random.default_rng(0).integers(0, 4, (images, symbols)) + 0.5)).astype(
        np.complex64
    )


def send(z, snr_db, **options):
    return np.asarray(jax.jit(functools.partial(channels.ofdm, **options))(KEY, z, snr_db))


def bit_errors(received, z):
    return np.mean(received.real * z.real < 0)


def test_each_subcarrier_is_rayleigh_and_they_fade_together_as_the_profile_says():
    z = qpsk(64)
    assert bit_errors(send(z, 10 + 10 * np.log10(2)), z) == pytest.approx(0.0233, rel=0.04)
    mmse, forced = send(z, 0.0, equalizer="mmse"), send(z, 0.0)
    ratio = np.abs(mmse / forced)
    power = ratio / (1 - ratio)
    expected = np.abs(np.exp(-2j * np.pi * np.outer(np.arange(64), np.arange(4)) / 64) @ POWERS) ** 2
    np.testing.assert_allclose(np.mean(power * power[:, :1], axis=0) - 1, expected, atol=0.1)


@pytest.mark.parametrize("equalizer", ["zf", "mmse"])
def test_estimation_costs_what_theory_says(equalizer):
    """With an estimate whose squared correlation with the gain is r, QPSK errs with chance (1 - √(q / (2 - q))) / 2."""
    z, pilots, variance = qpsk(120), 8, 0.1
    error = np.sum(POWERS * variance / (variance + pilots * POWERS))
    q = (1 / (1 + 4 * variance / pilots) if equalizer == "zf" else 1 - error) / (1 + variance)
    received = send(z, 10.0, pilots=pilots, equalizer=equalizer)
    assert bit_errors(received, z) == pytest.approx((1 - np.sqrt(q / (2 - q))) / 2, rel=0.03)
    if equalizer == "mmse":
        ratio = (variance + error) / (1 - error)
        assert np.mean(np.abs(received - z) ** 2) == pytest.approx(
            ratio * np.exp(ratio) * special.exp1(ratio), rel=0.02
        )


def test_it_is_a_convolution_in_time_behind_a_cyclic_prefix():
    random, delays, powers_db = np.random.default_rng(0), [0, 2, 5], [0, -2, -4]
    layout = multipath.layout(16, delays, powers_db, 16, 0)
    taps, z = random.normal(size=(3, 2)) @ [1, 1j], qpsk(16, 1)[0]
    impulse, powers = np.zeros(6, complex), 10 ** (np.array(powers_db) / 10)
    impulse[delays] = taps * np.sqrt(powers / powers.sum())
    samples = np.fft.ifft(z)
    received = np.fft.fft(np.convolve(np.concatenate([samples[-5:], samples]), impulse)[5:21])
    np.testing.assert_allclose(received, taps @ layout.response * z, atol=1e-6)


def test_symbols_and_pilots_never_share_a_place():
    for subcarriers, symbols, pilots in np.random.default_rng(0).integers([1, 1, 0], [40, 200, 90], (200, 3)):
        data, of_pilots = multipath.places(subcarriers, symbols, pilots)
        assert (len(data), len(of_pilots)) == (symbols, pilots)
        assert np.bincount([*data, *of_pilots]).max() <= -(-(symbols + pilots) // subcarriers)


@pytest.mark.parametrize(
    ("channel", "options"),
    [(channels.ofdm, {"pilots": 0}), (channels.rician, {"k_factor": 2.0}), (channels.rayleigh, {"per_symbol": True})],
)
def test_capacity_is_that_of_the_very_fades_that_a_call_draws(channel, options):
    keys, z, snr_db = jax.random.split(KEY, 50), qpsk(24, 50), np.full(50, 3.0, np.float32)
    mmse, forced = (channels.Link(channel, (("equalizer", name), *options.items())) for name in ("mmse", "zf"))
    ratio = np.abs(jax.jit(lambda: mmse(keys, z, snr_db) / forced(keys, z, snr_db))())  # γ / (1 + γ)
    np.testing.assert_allclose(
        jax.jit(lambda: mmse.capacity(keys, 24, snr_db))(), -np.log2(1 - ratio).sum(1), rtol=1e-3
    )


def test_the_capacity_of_128_symbols():
    bits = channels.Link(channels.awgn).capacity(jax.random.split(KEY, 3), 128, np.array([0.0, 10, 15]))
    np.testing.assert_allclose(bits, [128, 443, 644], atol=0.5)


@pytest.mark.parametrize(("pilots", "own_estimator"), [(0, False), (8, False), (8, True), (2, True)])
def test_sionna_gives_the_same_errors(pilots, own_estimator):
    sionna = pytest.importorskip("sionna.phy", reason="needs the peer extra")
    import torch

    from benchmarks import channel_twin

    sionna.config.seed = 0
    z = qpsk(64 - pilots, 4000)
    twin = channel_twin.multipath(64 - pilots, pilots, own_estimator=own_estimator)
    theirs, ours = twin(torch.tensor(z), torch.tensor(0.1)).numpy(), send(z, 10.0, pilots=pilots, equalizer="mmse")
    for measure in (lambda x: np.mean(np.abs(x - z) ** 2, axis=1), lambda x: np.mean(x.real * z.real < 0, axis=1)):
        assert abs(measure(ours).mean() - measure(theirs).mean()) < 4 * measure(ours).std() * np.sqrt(2 / len(z))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"pilots": 3}, "3 pilots cannot tell the taps apart"),
        ({"delays": (0, 1)}, "equally many numbers"),
        ({"delays": "short", "powers_db": 0}, "equally many numbers"),
        ({"subcarriers": 3}, "under subcarriers=3"),
    ],
)
def test_an_impossible_link_is_refused(options, words):
    with pytest.raises(JaxwirError, match=words):
        send(qpsk(8, 2), 0.0, **options)
