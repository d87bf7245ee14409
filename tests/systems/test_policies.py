"""The uplink, REINFORCE, and the policies and codecs that the learned policy is compared with."""

import dataclasses
import io
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats

import jaxwir
from jaxwir import config
from jaxwir.data.batches import Augment, Batch
from jaxwir.evaluation import estimators
from jaxwir.systems.uav import orders, rewards, trials, whole
from jaxwir.systems.uav.assembly import Assembly
from jaxwir.training import reinforce

LINK = Assembly(config.check(jaxwir.load_config("uav:paper")), 30).link


def test_the_seven_published_rates_and_their_latencies():
    gains_db = np.array(LINK.gains_db)
    assert (LINK.rate_bps(gains_db) // 1000).tolist() == [105, 355, 675, 1006, 1338, 1670, 2003]
    np.testing.assert_allclose(
        LINK.latency_s(16 * 22_579, gains_db), [3.44, 1.02, 0.535, 0.359, 0.270, 0.216, 0.180], rtol=0.01
    )
    np.testing.assert_allclose(
        LINK.rate_bps(np.array([-200, 200])), 1e5 * np.log1p(10 ** np.array([-16.97, 23.03])) / np.log(2), rtol=1e-4
    )


def test_drawn_gains_follow_path_loss_and_rayleigh_fading():
    gains_db = dataclasses.replace(LINK, nearest=2, farthest=2, train_on="fading").draw(jax.random.key(0), (50_000,))
    assert stats.kstest(10 ** (np.asarray(gains_db, float) / 10) * 2**3, "expon").pvalue > 0.01
    expected_db = -10 * np.euler_gamma / np.log(10) - 30 * np.log10([LINK.nearest, LINK.farthest]).mean()
    assert LINK.fade(jax.random.key(1), (200_000,)).mean() == pytest.approx(expected_db, abs=0.1)
    assert np.unique(LINK.draw(jax.random.key(2), (500,))).tolist() == list(LINK.gains_db)


def test_both_rewards():
    right, latency_s = np.array([1.0, 0.0]), np.array([0.5, 0.5])
    np.testing.assert_allclose(rewards.reciprocal(right, latency_s), [0.5, 0.15])
    np.testing.assert_allclose(rewards.exponential(right, latency_s), [np.exp(-1), -0.02], rtol=1e-6)


@pytest.mark.parametrize(("seed", "samples"), [(0, 1), (1, 1), (2, 3)])
def test_the_gradient_is_that_of_exact_enumeration_on_a_2x2_grid(seed, samples):
    random, draws = np.random.default_rng(seed), 100_000
    logits, table = jnp.asarray(random.normal(size=4)), jnp.asarray(random.uniform(5, 6, 16))
    every = np.array(list(itertools.product([0, 1], repeat=4)))

    def expected_reward(logits):
        return jnp.where(every, jax.nn.sigmoid(logits), jax.nn.sigmoid(-logits)).prod(1) @ table

    def loss(many):
        return reinforce.estimate(
            jax.random.key(seed), many, lambda a: (table[a @ 2 ** np.arange(3, -1, -1)], None), samples
        ).loss.sum()

    estimates = -np.asarray(jax.grad(loss)(jnp.tile(logits, (draws, 1))))
    error = np.abs(estimates.mean(0) - jax.grad(expected_reward)(logits))
    np.testing.assert_array_less(error, 4 * estimates.std(0) / draws**0.5)
    assert estimates.std(0).max() < 0.4  # without the baseline, rewards near 5.5 would make it over 2


def test_greedy_never_sends_nothing_and_entropy_is_bernoullis():
    logits = jnp.array([[-3.0, -1.0, -2.0], [0.5, -1.0, 2.0], [-80.0, 80.0, 0.0]])
    assert reinforce.greedy(logits).astype(int).tolist() == [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
    np.testing.assert_allclose(
        reinforce.entropy(logits), stats.bernoulli(jax.nn.sigmoid(logits)).entropy().sum(1), atol=1e-5
    )


def test_the_six_policies():
    images = np.random.default_rng(0).normal(0, 0.02, (400, 32, 32, 3)).astype(np.float32)
    images[:, 18:22, 26:30] += 1
    ranks = dict(
        zip(
            orders.NAMES,
            np.swapaxes(orders.ranks(jax.random.split(jax.random.key(0), 400), images, 4), 0, 1),
            strict=True,
        )
    )
    assert all((np.sort(each) == np.arange(16)).all() for each in ranks.values())
    first = {name: np.argsort(each[0]).tolist() for name, each in ranks.items()}
    assert first["rows"][:6] == [0, 1, 2, 3, 4, 5]
    assert first["columns"][:6] == [0, 4, 8, 12, 1, 5]
    assert first["clockwise"] == [5, 6, 10, 9, 8, 4, 0, 1, 2, 3, 7, 11, 15, 14, 13, 12]
    assert first["counterclockwise"] == [5, 9, 10, 6, 2, 1, 0, 4, 8, 12, 13, 14, 15, 11, 7, 3]
    assert (ranks["saliency"].argmin(1) == 11).all()
    assert stats.chisquare(np.bincount(ranks["random"].argmin(1))).pvalue > 0.01


def test_saliency_is_the_spectral_residual():
    images = np.random.default_rng(0).normal(size=(3, 24, 24, 3)).astype(np.float32)
    spectrum = np.fft.fft2(images.mean(-1))
    amplitude = np.log(np.abs(spectrum))
    residual = amplitude - ndimage.uniform_filter(amplitude, (1, 3, 3), mode="wrap")
    energy = np.abs(np.fft.ifft2(np.exp(residual + 1j * np.angle(spectrum)), norm="forward")) ** 2
    inner = np.arange(24).clip(1, 22)
    energy = energy[:, inner][:, :, inner]
    np.testing.assert_allclose(
        orders.saliency(images, 4), energy.reshape(3, 4, 6, 4, 6).mean((2, 4)).reshape(3, 16), rtol=2e-3
    )


@pytest.mark.parametrize("grid", [2, 3, 5, 8])
def test_a_spiral_visits_every_block_by_single_steps(grid):
    ranks = orders.ranks(jax.random.split(jax.random.key(0), 1), np.ones((1, 120, 120, 3), np.float32), grid)[0, 2]
    assert sorted(ranks.tolist()) == list(range(grid**2))
    assert (np.abs(np.diff(np.divmod(np.argsort(ranks), grid))).sum(0) == 1).all()


def test_equal_keys_of_one_image_are_worked_on_once():
    keys = np.random.default_rng(0).choice(np.array([3, 7, 2**64 - 1, 2**64 - 2], np.uint64), (50, 2, 3))
    owners, values, places = trials.distinct(keys)
    assert len(owners) == sum(len(set(own.ravel().tolist())) for own in keys)
    np.testing.assert_array_equal(values[places], keys)
    assert (owners[places] == np.arange(50)[:, None, None]).all()


def test_the_paired_interval_covers_95_per_cent():
    random, covered = np.random.default_rng(0), []
    for _ in range(2000):
        outcome = random.choice(4, 300, p=[0.7, 0.08, 0.03, 0.19])  # both right, the first, the second, neither
        found = estimators.paired_difference(outcome < 2, outcome % 2 == 0)
        covered.append(found.low <= 0.05 <= found.high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.015)


def picture():
    return (
        (128 + 200 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(48, 48, 3)), (2, 2, 0)))
        .clip(0, 255)
        .astype(np.uint8)
    )


def test_a_jpeg_decodes_from_the_billed_bytes_and_another_pictures_header():
    pixels, blank, rung = picture(), io.BytesIO(), whole.LADDER.index((1, 85))
    Image.new("RGB", (48, 48)).save(blank, "JPEG", quality=85)
    Image.fromarray(pixels).save(own := io.BytesIO(), "JPEG", quality=85)
    header = blank.getvalue()[: blank.getvalue().index(b"\xff\xda") + 14]
    scan = own.getvalue()[-2 - (whole.jpeg_bits(pixels)[rung] // 8 - 1) : -2]
    np.testing.assert_array_equal(Image.open(io.BytesIO(header + scan + b"\xff\xd9")), whole.jpeg(pixels, rung))


def test_training_blurs_as_a_thumbnail_does():
    pixels, budgets = picture(), np.array([24 * 100 - 1, 24 * 100, 10**6])
    assert whole.thumbnail_side(budgets, 48).tolist() == [9, 10, 48]
    for blur, side in zip(whole.blurs(budgets, 48), (9, 10, 48), strict=True):
        np.testing.assert_allclose(
            np.einsum("ih,hwc,jw->ijc", blur, pixels, blur), whole.thumbnail(pixels, side), atol=2
        )


def test_turns_and_mirrors_give_all_eight_views():
    image = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)
    batch = Augment(flip=True, rotate=True)(jax.random.key(0), Batch(np.stack([image] * 100), np.ones((100, 1))))
    views = {np.rot90(view, turns).tobytes() for view in (image, image[:, ::-1]) for turns in range(4)}
    assert {np.asarray(view).tobytes() for view in batch.images} == views
