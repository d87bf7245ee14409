"""Channels against closed forms."""

import functools

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxwir import JaxwirError, channels
from jaxwir.channels import noise

KEY, TRIALS = jax.random.key(0), 200_000
ONES = np.ones((TRIALS, 1), np.complex64)


def assert_rate(outcomes, expected):
    assert abs(np.mean(outcomes) - expected) < 4 * np.sqrt(expected * (1 - expected) / TRIALS)


def fades(channel, z):
    """|h|², recovered from the ratio of the MMSE and zero-forced outputs at 0 dB: |h|² / (|h|² + 1)."""
    ratio = np.abs(channel(KEY, z, 0.0, equalizer="mmse") / channel(KEY, z, 0.0))
    return ratio / (1 - ratio)


def test_the_generator_is_jaxs_threefry():
    key, counts = np.split(np.random.default_rng(0).integers(0, 2**32, 1002, np.uint32), [2])
    ours = jax.jit(noise.threefry)(key, *np.split(counts, 2))
    np.testing.assert_array_equal(np.concatenate(ours), jax.extend.random.threefry_2x32(key, counts))


def test_noise_is_circular_gaussian_to_its_tails_and_its_streams_are_independent():
    z, other = np.asarray(jax.jit(lambda: jnp.stack([noise.complex_normal(KEY, s, (2_000_000,)) for s in (0, 1)]))())
    power = np.abs(z) ** 2
    for values, law in ((z.real * 2**0.5, "norm"), (power, "expon"), (np.angle(z) / (2 * np.pi) + 0.5, "uniform")):
        assert stats.kstest(values[:TRIALS].astype(float), law).pvalue > 1e-3
    for outcomes in (power < 1e-4, power > np.log(1e4)):
        assert np.sum(outcomes) == pytest.approx(200, abs=50)
    for first, second in ((z, other), (z[1:], z[:-1]), (z.real, z.imag), (power - 1, np.abs(other) ** 2 - 1)):
        assert abs(np.mean(first * np.conj(second))) < 4 / np.sqrt(len(z))


def test_noise_at_10_db_has_variance_a_twentieth_in_each_part():
    added = np.asarray(channels.awgn(KEY, ONES, 10.0)) - 1
    np.testing.assert_allclose([added.real.var(), added.imag.var()], 0.05, rtol=0.015)


@pytest.mark.parametrize(
    ("channel", "bit_snr_db", "expected"), [(channels.awgn, 0, 0.0786), (channels.rayleigh, 10, 0.0233)]
)
def test_qpsk_bit_errors(channel, bit_snr_db, expected):
    received = channel(KEY, ONES * np.complex64((1 + 1j) / np.sqrt(2)), bit_snr_db + 10 * np.log10(2))
    assert_rate(received.real < 0, expected)


def test_mmse_error_under_rayleigh_with_the_snr_traced():
    send = jax.jit(jax.vmap(functools.partial(channels.rayleigh, equalizer="mmse"), (None, None, 0)))
    errors = np.mean(np.abs(send(KEY, ONES, jnp.array([0.0, 10.0, 20.0])) - 1) ** 2, axis=(1, 2))
    np.testing.assert_allclose(errors, [0.596, 0.2015, 0.0408], rtol=0.03)


@pytest.mark.parametrize("k_factor", [0.0, 1.0, 10.0])
def test_fades_have_unit_mean_and_the_rician_fourth_moment(k_factor):
    power = fades(functools.partial(channels.rician, k_factor=k_factor), ONES)
    assert power.mean() == pytest.approx(1, abs=0.01)
    assert np.square(power).mean() == pytest.approx(1 + (2 * k_factor + 1) / (k_factor + 1) ** 2, rel=0.02)


def test_a_block_shares_one_fade_and_per_symbol_fading_does_not():
    z = np.ones((TRIALS, 2), np.complex64)
    block, each = (fades(functools.partial(channels.rayleigh, per_symbol=flag), z) for flag in (False, True))
    np.testing.assert_allclose(block[:, 0], block[:, 1], rtol=1e-3)
    assert abs(np.corrcoef(each.T)[0, 1]) < 0.01
    assert_rate(block[:, 0] < 0.1, 0.0952)
    assert_rate(each[:, 0] < 0.1, 0.0952)


@pytest.mark.parametrize("pilots", [1, 4])
def test_pilot_estimation_matches_theory(pilots):
    variance = 0.1
    correlation = 1 / np.sqrt((1 + variance) * (1 + variance / pilots))
    assert_rate(channels.rayleigh(KEY, ONES, 10.0, pilots=pilots).real < 0, (1 - correlation) / 2)

    missed = variance / (pilots + variance)
    inverse_snr = (variance + missed) / (1 - missed)
    error = np.mean(np.abs(channels.rayleigh(KEY, ONES, 10.0, pilots=pilots, equalizer="mmse") - 1) ** 2)
    assert error == pytest.approx(inverse_snr * np.exp(inverse_snr) * special.exp1(inverse_snr), rel=0.02)


@pytest.mark.parametrize("seed", range(3))
def test_each_image_has_unit_power_whatever_its_batch(seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(5, 12)) * 10 ** random.uniform(-3, 3, (5, 1))
    z = channels.to_symbols(values)
    np.testing.assert_allclose(np.mean(np.abs(z) ** 2, axis=1), 1, rtol=1e-4)
    np.testing.assert_allclose(channels.to_symbols(values[2:3]), z[2:3], rtol=1e-6)


def test_zero_features_and_a_zero_gain_stay_finite():
    def loss(values, gain):
        z = channels.fading._equalise(channels.to_symbols(values) + 0.1, gain, 0.1, "zf")
        return channels.limit_power(channels.to_values(z), 10).sum()

    for values, gain in ((jnp.zeros((2, 4)), 1 + 0j), (jnp.ones((2, 4)), 0j)):
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(jax.value_and_grad(loss, (0, 1))(values, gain)))


@pytest.mark.parametrize("pilots", [0, 8])
@pytest.mark.parametrize("channel", [channels.rayleigh, channels.ofdm])
def test_one_images_symbols_need_no_batch_axis(channel, pilots):
    z = np.exp(1j * np.arange(16)).astype(np.complex64)
    send = jax.jit(lambda z: channel(jax.random.key(0), z, 10.0, pilots=pilots))
    np.testing.assert_allclose(send(z), send(z[None])[0], atol=1e-4, strict=True)


def test_impossible_options_are_refused():
    with pytest.raises(JaxwirError, match="per_symbol"):
        channels.rayleigh(KEY, ONES, 0.0, pilots=1, per_symbol=True)
    with pytest.raises(JaxwirError, match="did you mean 'mmse'"):
        channels.awgn(KEY, ONES, 0.0, equalizer="mse")
