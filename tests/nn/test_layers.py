"""Layers and products against NumPy and XLA's own convolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxwir
from jaxwir import backends, config
from jaxwir.nn import codecs, ops
from jaxwir.nn.backbones import PyramidNet
from jaxwir.nn.layers import GDN, Conv, InverseGDN
from jaxwir.runtime import devices
from jaxwir.systems.e2e import profiling
from jaxwir.systems.e2e.assembly import Assembly


@pytest.mark.parametrize("seed", range(16))
def test_conv_and_its_gradients_match_xlas_on_random_shapes(seed):
    random = np.random.default_rng(seed)
    batch, height, width = random.choice([1, 3, 4, 8]), *random.choice([1, 2, 5, 8, 33], 2)
    inputs, outputs = random.choice([1, 3, 8, 9, 40], 2)
    size, stride = [(3, 1), (3, 1), (3, 2), (2, 2), (1, 1), (5, 2)][seed % 6]
    dtype, tolerance = (jnp.bfloat16, 0.03) if seed % 4 else (jnp.float32, 1e-5)
    backends.convert(layer := Conv(int(inputs), int(outputs), size, stride=stride, dtype=dtype, rngs=nnx.Rngs(seed)))
    graph, state = nnx.split(layer)
    x = random.normal(size=(batch, height, width, inputs)).astype(np.float32)

    def reference(state, x):
        padding, layout = [((size - 1) // 2, size // 2)] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, state["kernel"][...], (stride,) * 2, padding, dimension_numbers=layout)

    def with_gradients(function):
        y, pull_back = jax.vjp(function, state, x)
        return jax.tree.leaves((y, pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))))

    with jax.set_mesh(devices.mesh_for(batch)):
        ours = jax.jit(lambda: with_gradients(lambda state, x: nnx.merge(graph, state)(x)))()
    for found, expected in zip(ours, jax.jit(lambda: with_gradients(reference))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


def test_gdn_starts_as_published():
    layer = GDN(4)
    np.testing.assert_allclose(layer.beta, 1, rtol=1e-6)
    np.testing.assert_allclose(layer.gamma, 0.1 * np.eye(4), atol=1e-7)


@pytest.mark.parametrize(("kind", "exponent"), [(GDN, -0.5), (InverseGDN, 0.5)])
def test_gdn_follows_its_equation_after_any_update(kind, exponent):
    random, layer = np.random.default_rng(0), kind(5)
    layer.beta_root[...] = jnp.array([0.0, -1.0, 2.0, -0.1, 0.3])
    layer.gamma_root[...] = jnp.asarray(random.normal(size=(5, 5)), jnp.float32)
    x = jnp.asarray(random.normal(size=(2, 3, 3, 5)), jnp.bfloat16)
    assert (layer.beta > 0).all()
    assert (layer.gamma >= 0).all()
    exact = np.asarray(x, np.float64)
    energy = np.asarray(layer.beta) + np.einsum("ij,...j->...i", layer.gamma, exact**2)
    np.testing.assert_allclose(layer(x), exact * energy**exponent, rtol=1e-5)


@pytest.mark.parametrize(("side", "symbols"), [(1, 1), (7, 3), (8, 128), (32, 1000)])
def test_the_codec_gives_two_values_a_symbol_and_restores_the_shape(side, symbols):
    def round_trip():
        encoder, decoder = codecs.gdn(shape=(side, side, 12), symbols=symbols, adaptive=True, rngs=nnx.Rngs(0))
        values = encoder(jnp.zeros((2, side, side, 12)))
        return values, decoder(values)

    values, features = jax.eval_shape(round_trip)
    assert (values.shape, features.shape) == ((2, 2 * symbols), (2, side, side, 12))


def test_the_paper_backbone_has_the_derived_sizes():
    backbone = nnx.eval_shape(lambda: PyramidNet(classes=100, rngs=nnx.Rngs(0)))
    assert [backbone.units[k - 1].spatial.kernel.shape[-1] for k in (1, 45, 54)] == [18, 115, 135]
    assert [k + 1 for k, unit in enumerate(backbone.units) if unit.spatial.stride == 2] == [19, 37]
    ((shape, front, _),) = profiling.backbone_costs(Assembly(config.check(jaxwir.load_config("e2e:paper")), 100), [45])
    assert (shape, front.parameters, round(front.macs / 1e9, 3)) == ((8, 8, 460), 4_520_814, 1.044)


def test_equal_values_in_a_pooling_window_share_one_gradient():
    grad = jax.grad(lambda x: ops.max_pool(x).sum())(jnp.ones((1, 4, 4, 2)))
    np.testing.assert_array_equal(grad[0, :, :, 0], np.kron(np.ones((2, 2)), [[1, 0], [0, 0]]))


def test_every_cut_gives_the_same_classifier():
    backbone = nnx.jit(lambda: PyramidNet(classes=3, depth=6, base=4, widen=6, rngs=nnx.Rngs(0)))()
    backends.convert(backbone := jax.device_get(backbone), frozen=[backbone])
    images = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    logits = jax.jit(lambda b: [b.back(b.front(images, cut), cut) for cut in range(1, 7)])(backbone)
    assert np.ptp(logits[0]) > 0.01
    np.testing.assert_allclose(logits, [logits[-1]] * 6, atol=1e-4)
