"""The drone system beside its PyTorch twin, in the CPU's form and in the accelerators'."""

import dataclasses

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import jaxwir
from jaxwir import backends, config
from jaxwir.data.batches import Batch
from jaxwir.nn import pretrained
from jaxwir.nn.resnet import ResNet
from jaxwir.runs import train
from jaxwir.runtime import pure
from jaxwir.systems.uav.assembly import Assembly
from jaxwir.training import reinforce

torch = pytest.importorskip("torch", reason="needs the peer extra")

from benchmarks import uav_twin  # noqa: E402
from benchmarks.uav import random_weights  # noqa: E402

FORMS = pytest.mark.parametrize("backend", ["cpu", "accelerator"])
SHARED = {"precision": "float32", "sensing.stages": 2, "sensing.other_rates": [], "policy.units": [1, 1]}
SHARED |= {"classifier.width": 8, "policy.width": 8, "sensing.bits": 4, "reinforce.samples": 2}
TILED = {"data.image_size": 24, "sensing.cell": 3, "policy.image_size": 20}
UNTILED = {"data.image_size": 28, "sensing.cell": 4, "policy.image_size": 14, "policy.per_block": False}
UNTILED |= {"reinforce.temperature": 0, "reinforce.guess_weight": 0}


def system(fields):
    settings, random = config.check(jaxwir.load_config("uav", SHARED | fields)), np.random.default_rng(0)
    parts, side = Assembly(settings, 3), settings["data"]["image_size"]
    images = random.integers(0, 256, (8, side // 4, side // 4, 3), np.uint8).repeat(4, 1).repeat(4, 2)
    return parts, pure.outline(parts.builder())[0], random_weights(parts, random), images


def assert_close(ours, theirs, tolerance=2e-4):
    theirs = theirs.detach().numpy()
    assert np.linalg.norm(np.asarray(ours) - theirs) <= tolerance * np.linalg.norm(theirs) + 1e-9


@FORMS
@pytest.mark.parametrize("fields", [TILED, UNTILED], ids=["tiled", "untiled"])
def test_the_server_sees_answers_and_bills_as_the_twin_does(fields, backend):
    parts, blueprint, weights, images = system(fields)
    masks = np.random.default_rng(1).random((8, 16)) < np.linspace(0, 1, 8)[:, None]

    def ours(model):
        code = model.transmit(images, masks)
        return model.sensing.decode(code), model.rebuild(code), model.receive(code)

    with backends.using(backend):
        model = blueprint(weights)
        backends.convert(model, frozen=model.parts().values())
        dense, sparse, logits = jax.jit(lambda: ours(model))()
    twin, x = uav_twin.Server(parts.config, weights).eval(), uav_twin.standardise(torch.tensor(images))
    seen, bits = twin.reconstruct(x, torch.tensor(masks))
    assert_close(dense, seen.permute(0, 2, 3, 1))
    assert_close(sparse, seen.permute(0, 2, 3, 1))
    assert_close(logits, twin(x, torch.tensor(masks))[0])
    np.testing.assert_array_equal(parts.layout.bits(masks), bits)


@pytest.mark.parametrize(("fields", "backend"), [(TILED, "cpu"), (UNTILED, "accelerator")])
def test_one_update_has_the_twins_gradient(fields, backend, monkeypatch):
    parts, blueprint, weights, images = system(fields)
    labels, estimate, found = np.arange(8) % 3, reinforce.estimate, []
    monkeypatch.setattr(reinforce, "estimate", lambda *args: found.append(estimate(*args)) or found[-1])
    objective = dataclasses.replace(parts.objective(), link=dataclasses.replace(parts.link, gains_db=(-25.0,)))

    def loss(params):
        model = blueprint(jax.device_put(weights) | params)
        backends.convert(model, frozen=[model.sensing, model.classifier])
        outputs = objective(model, jax.random.key(0), Batch(images, jax.nn.one_hot(labels, 3)))
        return outputs["loss"].mean(), found[-1]

    with backends.using(backend):
        params = {name: weights[name] for name in blueprint.parameters if name.startswith("policy.")}
        grads, played = jax.jit(jax.grad(loss, has_aux=True))(params)

    policy, server = uav_twin.Policy(parts.config, weights), uav_twin.Server(parts.config, weights).eval()
    pixels, gain_db, masks = (
        torch.tensor(images),
        torch.full((8, 1), -25.0),
        torch.tensor(np.array(played.actions[:, 0])),
    )
    choice = policy(uav_twin.standardise(pixels), gain_db)
    assert torch.equal(uav_twin.greedy(choice[0])[:, 0], masks[:, 0])
    rewards = uav_twin.rewards(parts.config, server, pixels, torch.tensor(labels), gain_db, masks).detach()
    assert_close(played.rewards[:, 0], rewards)
    assert rewards.diff().abs().max() > 0.01
    uav_twin.loss(parts.config["reinforce"], choice, torch.tensor(labels), masks, rewards).backward()
    names = policy.image.names()
    for name, tensor in policy.image.named_parameters():
        theirs = tensor.grad.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor.grad
        assert_close(grads[f"policy.image.{names[name]}"], theirs, 5e-3)
    assert_close(grads["policy.gain.first.kernel"], policy.gain[0].weight.grad.T, 5e-3)


def test_the_reconstruction_has_the_twins_gradient():
    parts, blueprint, weights, images = system(TILED | {"sensing.width": 16})
    params = {name: weights[name] for name in blueprint.parameters if name.startswith("sensing.")}
    x, masks = uav_twin.standardise(torch.tensor(images)), np.random.default_rng(1).random((8, 16)) < 0.5

    def loss(params):
        backends.convert(model := blueprint(weights | params))
        return (model.sensing.decode(model.transmit(images, masks)) ** 2).mean()

    grads, twin = jax.jit(jax.grad(loss))(params), uav_twin.Server(parts.config, weights)
    twin.reconstruct(x, torch.tensor(masks))[0].square().mean().backward()
    for name, layer in {
        "denoisers.0.convs.0": twin.denoisers[0][0],
        "denoisers.0.convs.1": twin.denoisers[0][2],
        "refiners.0.convs.1": twin.residuals[0][2],
    }.items():
        assert_close(grads[f"sensing.reconstructor.{name}.kernel"], layer.weight.grad.permute(2, 3, 1, 0), 2e-3)


def imagenet_like(units, width):
    """A state dictionary under torchvision's names, with a head and with statistics that fit its weights."""
    torch.manual_seed(0)
    trunk = uav_twin.Trunk(units, width)
    for _ in range(20):
        trunk(torch.randn(4, 3, 32, 32))
    return trunk.eval(), trunk.state_dict() | {"fc.weight": torch.zeros(1000, 8), "fc.bias": torch.zeros(1000)}


@pytest.mark.parametrize(("units", "width", "file"), [((3, 4, 6, 3), 64, "model.safetensors"), ((2, 1), 8, "net.pth")])
def test_a_resnet_loads_pytorchs_weights_and_gives_its_features(tmp_path, units, width, file):
    twin, state = imagenet_like(units, width)
    if file.endswith(".pth"):
        torch.save(state, tmp_path / file)
    else:
        safetensors.numpy.save_file({name: x.numpy() for name, x in state.items()}, tmp_path / file)
    blueprint, shapes = pure.outline(lambda: ResNet(classes=1000, units=units, width=width, rngs=nnx.Rngs(0)))
    model = blueprint({name: np.zeros(shape.shape, np.float32) for name, shape in shapes.items()})
    if units == (3, 4, 6, 3):
        assert sum(shapes[name].size for name in blueprint.parameters) == 21_797_672  # torchvision's count
    pretrained.load(model.trunk, pretrained.read(str(tmp_path / file)), file)
    backends.convert(model, frozen=[model])
    x = torch.randn(2, 3, 45, 45)
    found = train.Frozen(model).collect(lambda model, _, x: model.trunk(x)[-1], (x.permute(0, 2, 3, 1).numpy(),))
    assert_close(found, twin(x)[-1].permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("units", "width", "name"), [((1, 1), 8, "layer1.1"), ((2, 2), 8, "layer2.1"), ((2, 1), 16, "bn1")]
)
def test_weights_of_another_resnet_are_refused(units, width, name):
    arrays = {key: x.numpy() for key, x in imagenet_like((2, 1), 8)[1].items()}
    model = nnx.eval_shape(lambda: ResNet(classes=2, units=units, width=width, rngs=nnx.Rngs(0)))
    with pytest.raises(jaxwir.JaxwirError, match=f"mine is not a ResNet of units .*: {name}"):
        pretrained.load(model.trunk, arrays, "mine")
