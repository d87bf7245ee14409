"""The optimisers against PyTorch's and Optax's, and what Muon takes for a layer's matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from support import tiny_config

from jaxwir import config
from jaxwir.data.batches import Augment, Feed
from jaxwir.data.dataset import Split
from jaxwir.nn.layers import Conv
from jaxwir.runtime import devices, pure
from jaxwir.systems.e2e.assembly import Assembly
from jaxwir.training import optimizers
from jaxwir.training.buffers import Buffers
from jaxwir.training.optimizers import Recipe
from jaxwir.training.steps import Stepper


def descend(recipe, weights, grads):
    moments, rates = (np.zeros_like(weights),) * 2, recipe.rates(np.arange(len(grads)), len(grads))
    for step, (rate, grad) in enumerate(zip(rates, grads, strict=True)):
        options = recipe.optimizer, rate, recipe.weight_decay, jnp.int32(step), jnp.float32
        weights, moments = optimizers.update(*options, weights, grad, moments)
    return weights


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [("sgd", "SGD", {"momentum": 0.9, "nesterov": True}), ("adam", "Adam", {}), ("adamw", "AdamW", {})],
)
def test_an_optimiser_is_pytorchs_with_the_papers_two_drops(name, kind, options):
    weights, *grads = np.random.default_rng(0).standard_normal((9, 3), np.float32)
    theirs = torch.tensor(weights, requires_grad=True)
    optimizer = getattr(torch.optim, kind)([theirs], 0.1, weight_decay=0.5, **options)
    for rate, grad in zip([0.1] * 4 + [0.01] * 2 + [0.001] * 2, grads, strict=True):
        theirs.grad, optimizer.param_groups[0]["lr"] = torch.tensor(grad), rate
        optimizer.step()
    np.testing.assert_allclose(
        descend(Recipe(1, 2, name, 0.1, 0.5, "step"), weights, grads), theirs.detach(), atol=1e-5
    )


@pytest.mark.parametrize("shape", [(2, 5, 9), (1, 9, 5), (7,)])
def test_muon_is_optaxs_on_each_matrix(shape):
    weights, grad = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    muon, expected = optax.contrib.muon(0.1, beta=0.9, weight_decay=0.5, consistent_rms=0.2), weights
    split = list if len(shape) == 3 else lambda x: [x]
    state = muon.init(split(weights))
    for _ in range(3):
        updates, state = muon.update(split(grad), state, split(expected))
        expected = expected + np.reshape(updates, shape)
    found = descend(Recipe(1, 2, "muon", 0.1, 0.5, "constant"), weights, [grad] * 3)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_muon_in_bfloat16_leaves_every_singular_value_near_one():
    x = np.random.default_rng(0).standard_normal((2, 64, 16), np.float32) * np.linspace(0.1, 3, 16, dtype=np.float32)
    values = np.linalg.svdvals(optimizers.orthogonalise(x, jnp.bfloat16))
    assert 0.6 < values.min() <= values.max() < 1.25


def test_muon_sees_each_layers_own_matrix():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Dict(
            attention=nnx.MultiHeadAttention(2, 6, 8, decode=False, rngs=rngs),
            line=nnx.Conv(4, 5, (3,), rngs=rngs),
            ours=Conv(2, 7, 3, rngs=rngs),
            stack=nnx.vmap(lambda key: nnx.Linear(3, 4, rngs=nnx.Rngs(key)))(jax.random.split(rngs.params(), 5)),
        )

    blueprint, shapes = pure.outline(build)
    expected = {f"attention.{name}": (6, 8) for name in ("query", "key", "value")}
    expected |= {"attention.out": (8, 6), "line": (12, 5), "ours": (18, 7), "stack": (3, 4)}
    matrices = optimizers.matrices(blueprint(shapes), shapes)
    assert matrices == {f"{name}.kernel": shape for name, shape in expected.items()}

    weights = {name: np.random.default_rng(0).random(x.shape, np.float32) for name, x in shapes.items()}
    buffers = Buffers.of(weights, matrices)
    assert (3, 6, 8) in [x.shape for x in buffers.join(weights)]
    np.testing.assert_equal(buffers.split(buffers.join(weights)), weights)


@pytest.mark.parametrize("count", [1, 2, 100])
def test_even_the_shortest_stage_learns_at_a_positive_rate(count):
    rates = Recipe(1, 2, "adamw", 0.5, 0, "linear").rates(np.arange(count), count)
    assert max(rates) == pytest.approx(0.5)
    assert min(rates) > 0


def test_another_rate_decay_schedule_or_length_is_the_same_program():
    def program(steps, **recipe):
        fields = {f"stages.codec.{name}": value for name, value in recipe.items()}
        assembly, mesh = Assembly(config.check(tiny_config(fields)), 2), devices.mesh_for(1)
        blueprint, shapes = pure.outline(assembly.builder())
        weights, labels = {name: np.ones(x.shape, x.dtype) for name, x in shapes.items()}, np.zeros(16, np.int32)
        window = Feed(Split(np.zeros((16, 8, 8, 3), np.uint8), labels, labels), 16, (0,), mesh).window(0)
        stepper = Stepper(blueprint, weights, assembly.stages()[1], steps, 2, Augment(), mesh)
        return stepper.trace(window, jax.random.key(0)).lower().as_text()

    assert program(10) == program(999, learning_rate=0.3, weight_decay=0.7, schedule="step")
