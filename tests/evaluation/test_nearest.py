"""Exact search against NumPy, and 8-bit packets."""

import jax.numpy as jnp
import numpy as np
import pytest
from support import cosines

from jaxwir.evaluation import nearest
from jaxwir.io import packing


def held(vectors):
    rows = iter(vectors)
    return nearest.Nearest(*vectors.shape, lambda count: np.array([next(rows) for _ in range(count)]))


@pytest.mark.parametrize(("count", "queries", "k"), [(1, 1, 10), (45, 3, 100), (2049, 1, 70), (6000, 300, 10)])
@pytest.mark.parametrize("sharded", [False, True])
def test_the_neighbours_are_numpys(count, queries, k, sharded, monkeypatch):
    if sharded:
        monkeypatch.setattr(nearest, "_ONE_DEVICE_VALUES", 0)
    monkeypatch.setattr(nearest, "_CACHED_SCORES", 2**19)
    random = np.random.default_rng(count)
    # Every score is negative, so padding would win if it were not masked.
    vectors, asked = random.uniform(0, 9, (count, 6)), -random.uniform(0, 9, (queries, 6))
    scores, rows = held(vectors).search(asked, k)
    exact = cosines(asked, vectors)
    np.testing.assert_allclose(scores, -np.sort(-exact)[:, :k], atol=1e-6)
    np.testing.assert_allclose(np.take_along_axis(exact, rows, 1), scores, atol=1e-6)
    assert all(len(set(own)) == min(k, count) for own in rows)


def test_neighbours_that_crowd_one_group_and_zero_vectors():
    vectors = np.zeros((500, 2))
    vectors[64:84] = [[1, step / 100] for step in range(20)]
    scores, rows = held(vectors).search(np.array([[1.0, 0], [0, 0]]), 20)
    assert rows[0].tolist() == list(range(64, 84))
    assert (scores[1] == 0).all()


def test_a_packet_is_within_half_a_step_and_follows_the_documented_formula():
    random = np.random.default_rng(0)
    values = (random.standard_normal((200, 16)) * 10 ** random.uniform(-4, 4, (200, 1))).astype(np.float32)
    packets = packing.pack(values)
    documented = (packets[:, 1:] - 128.0) / 127 * 2 ** ((packets[:, :1] - 128.0) / 8)
    np.testing.assert_allclose(packing.unpack(packets), documented, rtol=1e-5)
    assert (np.abs(documented - values).max(1) <= np.abs(values).max(1) * 2 ** (1 / 8) / 254 * 1.001).all()
    assert np.abs(np.asarray(packing.pack(jnp.asarray(values)), int) - packets).max() <= 1
    assert not packing.unpack(packing.pack(np.zeros(3, np.float32))).any()
