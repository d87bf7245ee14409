"""Plug-ins in the CPU's layout, against the same Flax code as XLA runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxwir import backends
from jaxwir.backends import relaid
from jaxwir.runtime import devices, pure

WIDTH = 20


@jax.custom_jvp
def relu(x):
    """A user's own, under the name of JAX's, with a straight-through gradient."""
    return jnp.maximum(x, 0)


relu.defjvp(lambda xs, tangents: (relu(*xs), tangents[0]))


class Network(nnx.Module):
    def __init__(self, forward, first=None, second=None):
        rngs, self.forward = nnx.Rngs(0), forward
        self.first, self.second = (
            nnx.Conv(WIDTH, WIDTH, **{"kernel_size": (3, 3), **(own or {})}, bias_init=jax.random.normal, rngs=rngs)
            for own in (first, second)
        )
        self.norm, self.dropout = nnx.BatchNorm(WIDTH, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        with backends.using("cpu"):
            backends.convert(self)


def plain(net, x):
    return net.second(nnx.relu(net.norm(net.first(x))))


def residual(net, x):
    x = nnx.leaky_relu(x + net.first(x))
    for activation in (nnx.gelu, nnx.relu6):
        x = activation(x - net.second(x) * nnx.sigmoid(x.mean((1, 2), keepdims=True)))
    return x.mean((1, 2))


def pooled(net, x):
    x = nnx.max_pool(nnx.silu(net.first(x)), (2, 2), (2, 2))
    return nnx.avg_pool(jnp.where(x > 0.5, x, 0), (2, 2), (2, 2)).sum((1, 2))


def foreign(net, x):
    """A root's slope is infinite at the zeros that the layout pads with."""
    x = relu(net.first(x)) + x[..., :1]
    return jnp.sqrt(nnx.sigmoid(net.second(net.dropout(x))) * jnp.exp(x)) + x[:, ::-1]


def looped(net, x):
    return jax.lax.scan(lambda x, _: (jax.checkpoint(lambda x: jnp.tanh(net.first(x)))(x), None), x, length=2)[0]


def unaligned(net, x):
    return net.first(x) * x[:, 1:-1, 1:-1]


DEPTHWISE = {"feature_group_count": WIDTH}
CASES = {
    "strided": (Network(plain, second={"strides": 2}), (7, 5), 0),
    "bfloat16": (Network(plain, {"dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16, "kernel_size": (1, 1)}), (6, 8), 0),
    "valid": (
        Network(plain, {"padding": "VALID"}, {"kernel_size": (2, 2), "strides": 2, "padding": "VALID"}),
        (8, 7),
        0,
    ),
    "depthwise": (Network(plain, DEPTHWISE, DEPTHWISE | {"strides": 2}), (7, 5), 0),
    "wide depthwise": (Network(unaligned, DEPTHWISE | {"kernel_size": (5, 5), "padding": 1}), (5, 8), 0),
    "residual": (Network(residual), (5, 4), 0),
    "pooled": (Network(pooled), (36, 20), 0),
    "odd pooled": (Network(pooled, {"padding": "CIRCULAR"}), (6, 9), 0),
    "foreign": (Network(foreign), (5, 5), 0),
    "looped": (Network(looped), (4, 4), 0),
    "overgrown and oblong": (Network(plain, {"padding": 2}, {"kernel_size": (1, 3)}), (4, 4), 2),
    "dilated and grouped": (Network(plain, {"kernel_dilation": 2}, {"feature_group_count": 4}), (4, 4), 2),
}


@pytest.mark.parametrize("case", CASES)
def test_values_gradients_and_statistics_stay_as_they_were(case):
    network, sides, left_to_xla = CASES[case]
    blueprint, weights = pure.split(network)
    params = {name: weights[name] for name in blueprint.parameters}
    x = np.random.default_rng(0).standard_normal((6, *sides, WIDTH), np.float32)

    def loss(params, x):
        net = blueprint(weights | params)
        y = net.forward(net, x).astype(jnp.float32)
        return (y * jnp.cos(jnp.arange(y.size)).reshape(y.shape)).sum(), (y, net.norm.mean[...], net.norm.var[...])

    with jax.set_mesh(devices.mesh_for(len(x))):
        traced = jax.jit(jax.grad(relaid(loss, network), (0, 1), has_aux=True)).trace(params, x)
        found = traced.lower().compile()(params, x)
    expected = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, x)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        # A bias before a batch norm has no gradient but rounding.
        assert np.linalg.norm(ours - theirs) < (0.1 if case == "bfloat16" else 1e-4) * (np.linalg.norm(theirs) + 5)
    convs = sum(each.primitive.name == "conv_general_dilated" for each, _ in pure.equations(traced.jaxpr.jaxpr))
    assert convs == 3 * left_to_xla


def test_the_layout_changes_only_on_the_way_in():
    network = Network(residual)
    traced = jax.make_jaxpr(relaid(lambda x: residual(network, x), network))(jnp.zeros((2, 4, 4, WIDTH)))
    assert sum(each.primitive.name == "gather" for each, _ in pure.equations(traced.jaxpr)) <= 2
