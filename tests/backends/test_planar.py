"""The CPU's layout of feature maps, forward and backward, against XLA's own operations on random shapes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxwir.backends.cpu import blocks, layouts, ops
from jaxwir.runtime import devices


def assert_same_with_gradients(ours, reference, *args, tolerance=2e-5):
    def with_gradients(function):
        y, pull_back = jax.vjp(function, *args)
        return y, *pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape))

    with jax.set_mesh(devices.mesh_for(len(args[0]))):
        results = jax.jit(lambda: (with_gradients(ours), with_gradients(reference)))()
    for found, expected in zip(*results, strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("shape", "outputs", "size", "stride", "padding", "frozen"),
    [
        ((4, 8, 8, 20), 24, 3, 1, (1, 1), False),  # Winograd
        ((3, 7, 5, 21), 20, 3, 1, (1, 1), True),
        ((8, 9, 6, 24), 20, 3, 1, (0, 0), False),
        ((2, 7, 8, 16), 3, 3, 1, (0, 0), False),  # the products first
        ((1, 5, 5, 12), 2, 4, 1, (1, 2), True),
        ((6, 1, 2, 3), 5, 3, 1, (1, 1), False),  # im2col
        ((4, 33, 9, 3), 8, 7, 2, (3, 3), False),
        ((2, 10, 11, 2), 4, 7, 3, (3, 3), False),
        ((2, 16, 13, 2), 4, 9, 4, (4, 4), True),
        ((8, 5, 4, 9), 6, 1, 2, (0, 0), False),
        ((5, 3, 3, 4), 7, 2, 2, (0, 1), False),
    ],
)
def test_a_convolution(shape, outputs, size, stride, padding, frozen):
    random = np.random.default_rng(size)
    x, kernel = (random.standard_normal(s, np.float32) for s in (shape, (size, size, shape[-1], outputs)))
    dtype, tolerance = (jnp.bfloat16, 0.03) if outputs % 4 else (jnp.float32, 2e-5)

    def ours(x, kernel=kernel):
        packed = layouts.pack(kernel, dtype, pixels=None if frozen else x.size, stride=stride, padding=padding)
        # The shift fills the layout's padding with values, which the convolution must not read.
        return layouts.as_array(blocks.blockwise(lambda k, x: (layouts.laid_out(x - 1) + 1.0).conv(k), packed, x))

    def reference(x, kernel=kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, kernel, (stride, stride), (padding, padding), dimension_numbers=layout)

    assert_same_with_gradients(ours, reference, *([x] if frozen else [x, kernel]), tolerance=tolerance)


def windows(x, operation, size, padding):
    start = -np.inf if operation is lax.max else 0.0
    return lax.reduce_window(x, start, operation, (1, size, size, 1), (1, 2, 2, 1), [(0, 0), *[padding] * 2, (0, 0)])


POOLS = {
    "max_pool": lambda x: windows(x, lax.max, 2, (0, 0)),
    "rectified_pool": lambda x: windows(jax.nn.relu(x), lax.max, 3, (1, 1)),
    "average_pool": lambda x: windows(x, lax.add, 2, (0, 1)) / windows(jnp.ones_like(x), lax.add, 2, (0, 1)),
}


@pytest.mark.parametrize("name", POOLS)
def test_pooling(name):
    x = np.random.default_rng(0).standard_normal((8, 7, 10, 3), np.float32)

    def ours(x):
        return layouts.as_array(blocks.blockwise(lambda _, x: getattr(layouts.laid_out(x - 1) + 1.0, name)(), None, x))

    assert_same_with_gradients(ours, POOLS[name], x)


def test_equal_values_in_a_pooling_window_share_one_gradient():
    grad = jax.grad(lambda x: layouts.laid_out(x).max_pool().array().sum())(jnp.ones((1, 4, 4, 2)))
    assert grad.sum() == 8


@pytest.mark.parametrize("shape", [(12, 20, 20, 3), (4, 5, 3, 2)])
def test_sums_and_values_for_each_image(shape):
    random = np.random.default_rng(0)
    x, scale = (random.standard_normal(s, np.float32) for s in (shape, (shape[0], shape[-1])))

    def ours(x, scale):
        y, sums, _ = blocks.measured(lambda _, x: x.relu(), None, layouts.whole(x) * scale + scale[0])
        gram = blocks.blockwise(lambda _, y: y.gram(jnp.float32)[None], None, y).sum(0)
        return jnp.concatenate([y.means(), sums.sum(0) / y.pixels, gram / y.pixels])

    def reference(x, scale):
        y = jax.nn.relu(x * scale[:, None, None] + scale[0])
        rows = y.reshape(-1, shape[-1])
        return jnp.vstack([y.mean((1, 2)), rows.mean(0), (rows**2).mean(0), rows.T @ rows / len(rows)])

    assert_same_with_gradients(ours, reference, x, scale)


def test_quick_rounding_is_to_the_nearest_bfloat16():
    x = np.random.default_rng(0).standard_normal(10_000, np.float32) * np.float32(10) ** np.linspace(-30, 30, 10_000)
    x = np.append(x, [0, np.inf, -np.inf, np.nan]).astype(np.float32)
    is_tie = x.view(np.uint32) % 2**16 == 2**15
    found = np.asarray(ops.cast(jnp.asarray(x), jnp.bfloat16), np.float32)
    np.testing.assert_array_equal(found[~is_tie], x.astype(jnp.bfloat16).astype(np.float32)[~is_tie])
