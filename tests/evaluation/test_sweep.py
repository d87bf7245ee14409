"""The sweep and its estimators, against closed forms and against each other."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import integrate, stats

from jaxwir import JaxwirError, channels
from jaxwir.channels import Link
from jaxwir.config import snr
from jaxwir.evaluation import estimators, sweep
from jaxwir.evaluation.inference import Frozen
from jaxwir.systems.e2e.model import LabelSender

RAYLEIGH = Link(channels.rayleigh)


class Bpsk(nnx.Module):
    def transmit(self, bits):
        return (1 - 2 * bits[:, None]).astype(jnp.complex64)

    def receive(self, symbols):
        return jnp.concatenate([symbols.real, -symbols.real], axis=1)


def measure(system, link, snr_db, labels, draws=10, weighted=True, seed=0):
    plan = sweep.plan(link, np.array(snr_db, float), draws, weighted=weighted)
    return sweep.sweep(Frozen(system), *plan, labels, labels, seed=seed)


def bits(count):
    return np.arange(count, dtype=np.int32) // 3 % 2


@pytest.mark.parametrize("weighted", [True, False])
def test_bpsk_under_rayleigh_matches_the_closed_form(weighted):
    snr_db = np.array([-10, 0, 7.3, 20])
    top1 = measure(Bpsk(), RAYLEIGH, snr_db, bits(4001), weighted=weighted).top1
    expected = (1 + np.sqrt(1 / (1 + 10 ** (-snr_db / 10)))) / 2
    np.testing.assert_array_less(np.abs(top1.mean - expected), top1.high - top1.low)
    assert (top1.high - top1.low).max() < 0.015


@pytest.mark.parametrize("k_factor", [0.0, 5.0, 100.0])
def test_weights_integrate_a_cliff_like_the_fading_law(k_factor):
    snr_db, cliff_db = np.linspace(-6, 12, 37), 1.234
    plan = estimators.weighted(snr_db, 10, k_factor)
    found = np.mean([w @ (levels > cliff_db) for w, levels in zip(plan.weights, plan.snr_db, strict=True)], axis=0)
    law = stats.rice(np.sqrt(2 * k_factor), scale=np.sqrt(0.5 / (k_factor + 1)))
    np.testing.assert_allclose(found, law.sf(10 ** ((cliff_db - snr_db) / 20)), atol=0.008)


def test_the_weighted_estimator_agrees_with_drawing_on_rician_mmse():
    link = Link(channels.rician, (("equalizer", "mmse"), ("k_factor", 3.0)))
    labels = np.arange(2000, dtype=np.int32) % 20
    weighted, drawn = (measure(LabelSender(20, 4), link, [-5, 0, 5], labels, 20, flag) for flag in (True, False))
    np.testing.assert_allclose(weighted, drawn, atol=0.012)


@pytest.mark.parametrize(("draws", "k_factor"), [(10, 0.0), (40, 0.0), (10, 8.0)])
def test_no_weighted_pass_counts_for_more_than_one_draw(draws, k_factor):
    plan = estimators.weighted(np.arange(26.0), draws, k_factor)
    assert max(weights.max() for weights in plan.weights) < 1.002 / draws
    assert min(weights.min() for weights in plan.weights) >= 0
    np.testing.assert_allclose([weights.sum(1) for weights in plan.weights], 1)
    assert plan.passes < 26 * draws / 3
    assert estimators.weighted(np.array([7.3]), draws, k_factor).passes <= 1.7 * draws


def test_weighted_passes_are_as_precise_as_ten_draws():
    snr_db, labels, sender = np.arange(26), np.arange(64, dtype=np.int32) % 10, LabelSender(10, 16)
    spread = [
        np.var([measure(sender, RAYLEIGH, snr_db, labels, 10, flag, seed).top1.mean for seed in range(30)], 0).mean()
        for flag in (True, False)
    ]
    assert spread[0] <= spread[1]


def test_only_block_fading_with_a_known_gain_is_weighted():
    assert RAYLEIGH.as_faded_awgn() == (Link(channels.awgn, (("equalizer", "zf"),)), 0)
    assert Link(channels.rician).as_faded_awgn()[1] == 4
    for options in ((("pilots", 2),), (("per_symbol", True),)):
        assert Link(channels.rayleigh, options).as_faded_awgn() is None
    assert Link(channels.awgn).as_faded_awgn() is None


def test_a_label_sent_as_an_orthogonal_codeword_fails_as_theory_says():
    def failure(snr_db):
        # Given the fade, the true codeword's correlation must beat 99 standard normals.
        gain, noise = np.geomspace(1e-9, 30, 2000)[:, None], np.linspace(-7, 7, 281)
        right = stats.norm.pdf(noise) * stats.norm.cdf(noise + np.sqrt(256 * gain * 10 ** (snr_db / 10))) ** 99
        return integrate.trapezoid((1 - integrate.trapezoid(right, noise)) * np.exp(-gain[:, 0]), gain[:, 0])

    assert failure(0) == pytest.approx(0.0285, abs=3e-4)
    top1 = measure(LabelSender(100, 128), RAYLEIGH, [0, 15], np.arange(3000, dtype=np.int32) % 100).top1
    np.testing.assert_allclose(1 - top1.mean, [failure(0), failure(15)], rtol=0.05, atol=3e-4)


@pytest.mark.parametrize("weighted", [True, False])
def test_a_result_depends_on_neither_the_other_snrs_nor_the_batching(monkeypatch, weighted):
    alone = measure(Bpsk(), RAYLEIGH, [3], bits(333), weighted=weighted)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    among = measure(Bpsk(), RAYLEIGH, [-20, 3, 40], bits(333), weighted=weighted)
    np.testing.assert_allclose(np.array(among)[..., 1:2], alone, atol=1e-12)


def test_other_snrs_reuse_the_compiled_pass_and_its_one_device_half():
    traces = []

    class Counting(Bpsk):
        def transmit(self, bits):
            traces.append(len(bits))
            return super().transmit(bits)

    few, many = (measure(Counting(), RAYLEIGH, snr_db, bits(50)) for snr_db in ([5], np.linspace(-10, 30, 1000)))
    assert len(traces) == 1
    assert (few.top1.mean.shape, many.top1.mean.shape) == ((1,), (1000,))


def test_memory_does_not_grow_with_the_model_times_the_snrs():
    def scratch_bytes(count):
        passes = sweep._Passes.of(estimators.drawn(np.zeros(1), count), 0, count)
        ranks = jax.jit(functools.partial(sweep._ranks, LabelSender(100, 512), RAYLEIGH))
        return ranks.lower(bits(64), bits(64), bits(64), passes).compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(16_384) < scratch_bytes(1024) + 2 * 64 * 16_384


def test_padding_is_never_counted():
    rows = Frozen(Bpsk()).collect(lambda _, rows, inputs: rows + inputs, (np.arange(1001),))
    np.testing.assert_array_equal(rows, 2 * np.arange(1001))


def test_ties_and_nan_earn_nothing():
    logits = jnp.array([[0.0] * 8, [0.0] * 8, [jnp.nan] * 8, [3, 1, 2, 0, 0, 0, 0, 0]])
    assert sweep.rank(logits, jnp.array([0, 7, 0, 1])).tolist() == [0, 5, 5, 2]


@pytest.mark.parametrize("hits", [0, 1, 37, 100])
def test_single_draws_get_wilsons_interval(hits):
    found = estimators.accuracy(np.array(hits), np.array(hits), 100)
    np.testing.assert_allclose(found[1:], stats.binomtest(hits, 100).proportion_ci(method="wilson"), atol=1e-9)


def test_intervals_of_averaged_scores_cover_95_per_cent():
    scores = np.random.default_rng(0).beta(0.7, 0.3, (4000, 400))
    found = estimators.accuracy(scores.sum(1), np.square(scores).sum(1), 400)
    assert 0.94 < np.mean((found.low < 0.7) & (found.high > 0.7)) < 0.965


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("-2:2:1", [-2, -1, 0, 1, 2]),
        ("0:0.3:0.1", [0, 0.1, 0.2, 0.3]),
        ("10:0:-5", [0, 5, 10]),
        ("(10, 0, 0)", [0, 10]),
        ("0:2,9", [0, 1, 2, 9]),
        (7, [7]),
        (np.arange(2), [0, 1]),
    ],
)
def test_snr_lists(spec, expected):
    assert snr.points(spec) == expected


@pytest.mark.parametrize("spec", ["", "ten", "0:5:0", "5:0:1", "0:1:2:3", "nan", "inf", "0:100:1e-12", []])
def test_bad_snr_lists(spec):
    with pytest.raises(JaxwirError, match="SNR"):
        snr.points(spec)
