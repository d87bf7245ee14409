"""Every form of every backend against the plain network: values, gradients and statistics, in both precisions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxwir import backends
from jaxwir.errors import JaxwirError
from jaxwir.nn import backbones, cnns, codecs, layers, resnet, sensing
from jaxwir.runtime import devices, pure

SENT = np.random.default_rng(0).random((4, 4, 4)) < 0.6


def halves(cut):
    return lambda net, x: net.back(net.front(x, cut), cut)


def round_trip(parts, x):
    return parts[1][1](parts[1][0](parts[0](x)))


def codec(**common):
    return nnx.List(
        [layers.Standardise((1, 0, -1), (1, 2, 3)), nnx.List(codecs.gdn(shape=(7, 7, 3), symbols=5, **common))]
    )


def rebuild(net, x, tile=0):
    return net.reconstructor(net.sampler, net.sampler(x) * SENT[..., None], SENT, tile)


def sized(kind, **options):
    return functools.partial(kind, classes=5, **options)


CASES = {  # the network, the side of its images, and how it is called
    "pyramid": (sized(backbones.PyramidNet, depth=7, base=3, widen=6, stem_width=5), 10, halves(4)),
    "ungated pyramid": (sized(backbones.PyramidNet, depth=3, base=8, widen=3, excite=False), 8, halves(3)),
    "resnet50": (sized(backbones.ResNet50, units=[2, 1], width=2), 7, halves(2)),
    "vgg": (sized(backbones.VGG16, convs=[2, 1], width=4, stem_stride=2), 10, halves(2)),
    "wide": (sized(backbones.WideNet, widths=[20], residuals=[1], stem_width=4), 6, halves(1)),
    "resnet": (sized(resnet.ResNet, units=[1, 1], width=4), 21, lambda net, x: net(x)),
    "paper cnn": (
        functools.partial(cnns.PaperCnn, shape=(28, 28, 3), features=6, widths=[4, 4, 4]),
        28,
        lambda net, x: net(x),
    ),
    "compact cnn": (
        functools.partial(cnns.CompactCnn, shape=(8, 8, 3), features=6, widths=[4]),
        8,
        lambda net, x: net(x),
    ),
    "codec": (codec, 7, round_trip),
    "sensing": (functools.partial(sensing.Sensing, rate=0.3, cell=3, bits=8, stages=2, width=4), 12, rebuild),
}


def random_weights(shapes):
    random, weights = np.random.default_rng(0), {}
    for name, x in shapes.items():
        values = random.standard_normal(x.shape, np.float32)
        if name.endswith(("kernel", "inverse")):
            weights[name] = values * np.float32(x.shape[-1] / x.size) ** 0.5
        else:
            weights[name] = np.exp(values / 5) if name.endswith(("scale", "var", "std", "beta_root")) else values / 5
    return weights


@functools.cache
def outcomes(case, backend, dtype):
    """In training, the result, the gradients and the statistics. Frozen, the result and the input's gradient."""
    build, side, call = CASES[case]
    blueprint, shapes = pure.outline(lambda: build(dtype=dtype, rngs=nnx.Rngs(0)))
    weights, x = random_weights(shapes), np.random.default_rng(1).standard_normal((4, side, side, 3), np.float32)
    params = {name: weights[name] for name in sorted(blueprint.parameters)}
    with backends.using(backend):
        backends.convert(training := blueprint(weights))
        backends.convert(frozen := blueprint(weights), frozen=[frozen])
    training, (frozen, fixed) = pure.split(training)[0], pure.split(frozen)

    def pulled_back(function, *args):
        y, pull_back, rest = jax.vjp(function, *args, has_aux=True)
        return y, pull_back(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype)), rest

    def train(params, x):
        y = call(net := training(jax.tree.map(jnp.asarray, weights) | params), x)
        return y, {name: value for name, value in pure.split(net)[1].items() if name not in params}

    def both(params, fixed, x):
        y, (grads, x_grad), statistics = pulled_back(train, params, x)
        found = {"y": y, "gradients": grads, "input's gradient": x_grad, "statistics": statistics}
        found["frozen"], found["frozen gradient"], _ = pulled_back(lambda x: (call(frozen(fixed), x), None), x)
        return found | ({"tiled": rebuild(frozen(fixed), x, 2)} if call is rebuild else {})

    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else None), jax.set_mesh(devices.mesh_for(1)):
        return jax.device_get(jax.jit(both)(params, fixed, x))


def flat(tree):
    return np.concatenate([np.zeros(0), *(np.ravel(x).astype(np.float32) for x in jax.tree.leaves(tree))])


@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
@pytest.mark.parametrize("case", [pytest.param(case, marks=pytest.mark.xdist_group(case)) for case in CASES])
class TestAForm:
    def test_is_the_plain_network_in_float32(self, case, backend):
        found, expected = (outcomes(case, name, jnp.float32) for name in (backend, "plain"))
        for name, tree in expected.items():
            floor = 1e-5 * np.linalg.norm(flat(tree))  # a shift before a batch norm has no gradient but rounding
            for (path, theirs), ours in zip(jax.tree.leaves_with_path(tree), jax.tree.leaves(found[name]), strict=True):
                assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs) + floor, (name, path)

    def test_rounds_no_worse_than_the_plain_network_in_bfloat16(self, case, backend):
        found, plain = (outcomes(case, name, jnp.bfloat16) for name in (backend, "plain"))
        for name, tree in outcomes(case, "plain", jnp.float32).items():
            if len(exact := flat(tree)):  # the median, since one ReLU that rounds the other way moves a few values far
                ours, theirs = (np.median(np.abs(flat(each[name]) - exact)) for each in (found, plain))
                assert ours <= 2 * theirs + 0.02 * np.abs(exact).mean(), name


@pytest.mark.parametrize("backend", ["cpu", "accelerator"])
def test_a_layer_put_into_a_built_in_network_is_kept(backend):
    def build():
        net = backbones.PyramidNet(classes=3, depth=3, base=2, widen=0, stem_width=4, rngs=nnx.Rngs(0))
        net.units[1] = nnx.Sequential(net.units[1], jnp.tanh)
        return net

    blueprint, shapes = pure.outline(build)
    weights, x = random_weights(shapes), np.random.default_rng(1).standard_normal((2, 4, 4, 3), np.float32)
    plain, form = blueprint(weights), blueprint(weights)
    plain.eval()
    with backends.using(backend):
        backends.convert(form, frozen=[form])
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(*jax.jit(lambda: [halves(1)(net, x) for net in (form, plain)])(), atol=1e-4)


def test_the_environment_chooses_a_backend_unless_the_code_does(monkeypatch):
    monkeypatch.setenv("JAXWIR_BACKEND", "plain")
    with backends.using("cpu"):
        assert backends.current() == "cpu"
    assert backends.current() == "plain"
    monkeypatch.setenv("JAXWIR_BACKEND", "gpu")
    with pytest.raises(JaxwirError, match="must be plain, accelerator or cpu"):
        backends.current()
