"""Compressed sensing, its bill, and the measures of its quality."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import ndimage
from skimage import metrics

from jaxwir import JaxwirError, backends
from jaxwir.evaluation import quality
from jaxwir.nn import ops, sensing
from jaxwir.systems.uav import messages
from jaxwir.systems.uav.model import Layout


def smooth(count=16, side=16):
    noise = np.random.default_rng(0).normal(size=(count, side, side, 3))
    return (4 * ndimage.gaussian_filter(noise, (0, 1, 1, 0.5))).astype(np.float32)


def trained_looking(rate=0.3, bits=8):
    """Pre-trained, with every convolution in play."""
    model = sensing.Sensing(rate=rate, cell=4, bits=bits, stages=2, width=4, dtype=jnp.float32, rngs=nnx.Rngs(0))
    model.sampler.pretrain(sensing.principal_directions(smooth(), 4))
    for correction in (*model.reconstructor.denoisers, *model.reconstructor.refiners):
        kernel = correction.convs[-1].kernel
        kernel[...] = jax.random.normal(jax.random.key(1), kernel.shape) / 3
    return model


@pytest.mark.parametrize(
    ("cell", "rate", "count"), [(16, 0.3, 231), (10, 0.1, 30), (10, 0.07, 21), (2, 0.001, 1), (4, 1, 48)]
)
def test_the_number_of_measurements(cell, rate, count):
    assert sensing.measurements(cell, rate) == count


def test_sampling_is_a_strided_convolution_with_a_right_inverse():
    sampler, x = trained_looking().sampler, smooth()
    expected = jax.lax.conv_general_dilated(
        x, sampler.kernel[...], (4, 4), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    np.testing.assert_allclose(sampler(x), expected, atol=1e-5)
    np.testing.assert_allclose(sampler(sampler.invert(expected)), expected, atol=1e-5)


def test_the_closed_form_is_what_gradient_descent_on_the_auxiliary_layer_approaches():
    x, sampler = smooth(), trained_looking(rate=0.1).sampler
    cells, optimizer = ops.to_cells(x, 4).reshape(-1, 48), optax.adam(optax.linear_schedule(0.02, 0, 2000))

    def error(pair):
        return jnp.square(cells @ pair[0] @ pair[1] - cells).mean()

    def step(_, carry):
        updates, state = optimizer.update(jax.grad(error)(carry[0]), carry[1])
        return optax.apply_updates(carry[0], updates), state

    start = tuple(0.1 * jax.random.normal(jax.random.key(i), shape) for i, shape in enumerate([(48, 5), (5, 48)]))
    learned = error(jax.lax.fori_loop(0, 2000, step, (start, optimizer.init(start)))[0])
    closed = np.square(sampler.invert(sampler(x)) - x).mean()
    assert closed * 0.9999 <= learned <= closed * 1.01


@pytest.mark.parametrize("bits", [1, 3, 8, 12])
def test_the_quantiser_is_even_and_has_its_number_of_levels(bits):
    y = (
        np.random.default_rng(0).uniform(-5, 5, (2, 20, 20, 300)).astype(np.float32)
        * np.float32([1, 7])[:, None, None, None]
    )
    code = sensing.quantise(y, np.ones(y.shape[:3], bool), bits)
    assert np.unique(code.indices).tolist() == list(range(2**bits))
    error = np.square(sensing.dequantise(code, bits) - y).mean((1, 2, 3))
    np.testing.assert_allclose(error, (np.array([10, 70]) / 2**bits) ** 2 / 12, rtol=0.02)


@pytest.mark.parametrize("tile", [0, 1, 2])
def test_unsent_pixels_change_nothing_and_there_is_no_bias(tile):
    model, x, random = trained_looking(), smooth(4), np.random.default_rng(1)
    sent = random.random((4, 4, 4)) < np.array([0, 0.2, 0.5, 1])[:, None, None]
    backends.convert(model, frozen=[model])
    live = sent.repeat(4, 1).repeat(4, 2)[..., None]
    rebuild = jax.jit(lambda x: model.decode(model.encode(x, sent), tile))
    seen = np.asarray(rebuild(x))
    np.testing.assert_array_equal(rebuild(np.where(live, x, 100 * random.normal(size=x.shape))), seen)
    np.testing.assert_array_equal(seen != 0, np.broadcast_to(live, x.shape))
    np.testing.assert_allclose(rebuild(4 * x), 4 * seen, atol=1e-4)
    np.testing.assert_allclose(seen, model.decode(model.encode(x, sent)), atol=1e-5)


def test_an_untrained_reconstruction_is_the_linear_one_and_rate_one_is_lossless():
    model = sensing.Sensing(rate=1, cell=3, bits=16, stages=2, width=4, dtype=jnp.float32, rngs=nnx.Rngs(0))
    model.sampler.pretrain(sensing.principal_directions(x := smooth(2, 15), 3))
    np.testing.assert_allclose(model.decode(model.encode(x)), model.decode_linearly(model.encode(x)), atol=1e-5)
    np.testing.assert_allclose(model.decode(model.encode(x)), x, atol=1e-3)


def test_the_papers_blocks_are_billed_for_every_cell_that_they_touch():
    layout, masks = Layout(224, 4, 16, 231 * 8), np.tri(16, dtype=bool)
    assert layout.bits(np.eye(16, dtype=bool)).tolist() == [16 + 32 + 16 * 231 * 8] * 16
    assert layout.cells(masks).sum((1, 2))[[1, 3, 15]].tolist() == [4 * 7, 4 * 14, 14 * 14]
    assert Layout(224, 4, 14, 177 * 8).bits(masks).tolist() == [48 + n * 16 * 177 * 8 for n in range(1, 17)]


@pytest.mark.parametrize(("grid", "bits"), [(2, 8), (4, 5), (8, 16), (3, 1)])
def test_a_message_is_as_long_as_its_bill_and_loses_nothing(grid, bits):
    random, layout = np.random.default_rng(grid), Layout(24, grid, 4, 7 * bits)
    mask = random.permutation(grid**2) < 3
    code = sensing.quantise(random.normal(size=(1, 6, 6, 7)), layout.cells(mask)[None], bits)
    code = sensing.Code(*(np.asarray(field[0]) for field in code))
    message = messages.pack(mask, code, bits)
    assert 0 <= 8 * len(message) - layout.bits(mask) < 8
    for found, expected in zip(messages.unpack(message, layout, 7, bits), code, strict=True):
        np.testing.assert_array_equal(found, expected)
    for damaged in (b"", message[:-1], message + b"\0", messages.pack(mask, code._replace(peak=np.nan), bits)):
        with pytest.raises(JaxwirError, match="message"):
            messages.unpack(damaged, layout, 7, bits)


def test_psnr_and_ssim_are_scikit_images():
    a = (128 + 50 * smooth(3, 24)).clip(0, 255).round()
    b = (a + np.random.default_rng(1).normal(size=a.shape) * np.array([2, 10, 40])[:, None, None, None]).astype(
        np.float32
    )
    options = {"data_range": 255, "channel_axis": 2, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = list(zip(a, b, strict=True))
    np.testing.assert_allclose(
        quality.ssim(a, b), [metrics.structural_similarity(*p, **options) for p in pairs], atol=1e-4
    )
    np.testing.assert_allclose(
        quality.psnr_db(a, b), [metrics.peak_signal_noise_ratio(*p, data_range=255) for p in pairs], atol=1e-3
    )
    assert quality.psnr_db(a, a).tolist() == [100] * 3
