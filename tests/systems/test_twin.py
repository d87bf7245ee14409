"""The e2e model against its PyTorch twin."""

import jax
import numpy as np
import pytest

import jaxwir
from jaxwir import backends, channels, config
from jaxwir.runs import train
from jaxwir.runtime import devices, pure
from jaxwir.systems.e2e import assembly

torch = pytest.importorskip("torch", reason="needs the peer extra")

from benchmarks.twin import Twin  # noqa: E402

SHAPE = {"depth": 9, "base": 5, "widen": 11}
WIDE = {"depth": 6, "base": 60, "widen": 24}  # past the width at which padding doubles


def both(side, cut, precision="float32", shape=SHAPE):
    """Our blueprint and weights, with every weight and statistic disturbed, and the twin with the same."""
    fields = {f"backbone.{name}": value for name, value in shape.items()}
    fields |= {"cut": cut, "symbols": 6, "precision": precision, "data.image_size": side}
    build = assembly.Assembly(config.check(jaxwir.load_config("e2e:paper", fields)), 7).builder((120,) * 3, (60,) * 3)
    weights, random = pure.initialise(build), np.random.default_rng(0)
    for name, array in sorted(weights.items()):
        weights[name] = (array + random.uniform(-0.1, 0.1, array.shape)).astype(np.float32)
    images = random.integers(0, 256, (8, side, side, 3), np.uint8)
    return pure.outline(build)[0], weights, Twin(7, cut, 6, side, **shape).load(weights), images


def assert_close(ours, theirs, tolerance):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours, theirs, atol=tolerance * max(np.abs(theirs).max(), 1e-2), rtol=0)


def halves(model, _rows, images):
    symbols = model.transmit(images)
    return model.classify(images), channels.to_values(symbols), model.receive(5 * symbols)


@pytest.mark.parametrize(
    ("side", "cut", "precision", "shape"),
    [(32, 2, "float32", SHAPE), (14, 4, "float32", WIDE), (16, 9, "float32", SHAPE), (32, 8, "bfloat16", SHAPE)],
)
def test_inference_gives_the_twins_logits_and_symbols(side, cut, precision, shape):
    blueprint, weights, twin, images = both(side, cut, precision, shape)
    ours = train.frozen(blueprint, weights).collect(halves, (images,))

    pixels = torch.tensor(images)
    symbols = twin.eval().transmit(pixels)
    for found, expected in zip(ours, (twin(pixels), symbols, twin.receive(5 * symbols)), strict=True):
        assert_close(found, expected, 1e-4 if precision == "float32" else 0.04)


@pytest.mark.parametrize(("side", "backend"), [(48, "cpu"), (14, "accelerator")])
def test_training_gives_the_twins_gradients_and_statistics(side, backend):
    blueprint, weights, twin, images = both(side, cut=2)
    target = np.random.default_rng(1).normal(size=(8, 7)).astype(np.float32)

    def loss(weights):
        backends.convert(model := blueprint(weights))
        return (model.receive(model.transmit(images)) * target).sum(), pure.split(model)[1]

    with backends.using(backend), jax.set_mesh(devices.mesh_for(4)):
        grads, after = jax.device_get(jax.jit(jax.grad(loss, has_aux=True))(weights))
    twin = twin.double().train()
    (twin.receive(twin.transmit(torch.tensor(images))) * torch.tensor(target)).sum().backward()

    scale = max(p.grad.abs().max().item() for p in twin.parameters())
    for (tensor, grad), (_, value) in zip(twin.counterparts(grads), twin.counterparts(after), strict=True):
        assert_close(value, tensor, 1e-4)
        if tensor.requires_grad:
            np.testing.assert_allclose(grad, tensor.grad, atol=0.02 * tensor.grad.abs().max().item() + 1e-4 * scale)


def test_profile_counts_what_pytorch_counts():
    from torch.utils.flop_counter import FlopCounterMode

    cuts = jaxwir.profile(jaxwir.load_config("e2e:paper"))
    for cut in (1, 19, 45, 54):
        twin, macs = Twin(100, cut, 128).eval(), []
        for half, one in ((twin.transmit, torch.zeros(1, 32, 32, 3)), (twin.receive, torch.ones(1, 256))):
            with FlopCounterMode(display=False) as counter:
                half(one)
            macs.append(counter.get_total_flops() // 2)
        device = [twin.stem, twin.stem_norm, twin.units[:cut], twin.encode, twin.gdn]
        on_device = sum(p.numel() for module in device for p in module.parameters())
        on_server = sum(p.numel() for p in twin.parameters()) - on_device
        assert cuts[cut - 1][2:] == (macs[0], on_device, macs[1], on_server)
