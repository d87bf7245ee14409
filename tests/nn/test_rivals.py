"""The rivals' backbones and codecs, against plain PyTorch on the same weights, and Table I against sums by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxwir
from jaxwir.nn import backbones, codecs
from jaxwir.runtime import pure

torch = pytest.importorskip("torch", reason="needs the peer extra")
F = torch.nn.functional


class Twin:
    """Layers that read jaxwir's weights by name."""

    def __init__(self, weights, training):
        self.w = {name: torch.tensor(x, dtype=torch.float64) for name, x in weights.items()}
        self.training = training

    def conv(self, name, x, stride=1):
        kernel = self.w[f"{name}.kernel"].permute(3, 2, 0, 1)
        return F.conv2d(x, kernel, None, stride, (kernel.shape[-1] - 1) // 2)

    def norm(self, name, x):
        mean, var, scale, bias = (self.w[f"{name}.{field}"] for field in ("mean", "var", "scale", "bias"))
        return F.batch_norm(x, mean.clone(), var.clone(), scale, bias, self.training)

    def layer(self, name, x, stride=1):
        return self.norm(f"{name}.norm", self.conv(f"{name}.conv", x, stride))

    def gdn(self, name, x, exponent):
        gamma, beta = self.w[f"{name}.gamma_root"] ** 2, self.w[f"{name}.beta_root"] ** 2
        return x * F.conv2d(x * x, gamma[..., None, None], beta + 1e-6) ** exponent

    def head(self, x):
        return x.mean((2, 3)) @ self.w["head.linear.kernel"] + self.w["head.linear.bias"]

    def resnet(self, x):
        x = self.layer("stem.layers.0", x).relu()
        for index, (stride, projects) in enumerate([(1, True), (1, False), (2, True)]):
            name = f"units.{index}.layers"
            y = self.layer(f"{name}.2", self.layer(f"{name}.1", self.layer(f"{name}.0", x).relu(), stride).relu())
            x = (y + (self.layer(f"{name}.3", x, stride) if projects else x)).relu()
        return self.head(x)

    def vgg(self, x):
        for index, count in enumerate([2, 1]):
            for number in range(count):
                x = self.layer(f"units.{index}.layers.{number}", x).relu()
            x = F.max_pool2d(x, 2)
        return self.head(x)

    def wide(self, x):
        x = F.max_pool2d(self.layer("units.0.layers.0", self.layer("stem.layers.0", x, 2).relu()).relu(), 2)
        return self.head((x + self.layer("units.1.second", self.layer("units.1.first", x).relu())).relu())

    def linear(self, x):
        z = self.norm("0.norms.0", self.conv("0.layers.0", x.mean((2, 3), keepdim=True)))
        return self.norm("1.dense.norms.0", self.conv("1.dense.layers.0", z)).expand(x.shape)

    def dense(self, x):
        def stack(name, x):
            x = F.leaky_relu(self.norm(f"{name}.norms.0", self.conv(f"{name}.layers.0", x)))
            return self.norm(f"{name}.norms.1", self.conv(f"{name}.layers.1", x))

        return stack("1.dense", stack("0", x.mean((2, 3), keepdim=True))).expand(x.shape)

    def bottlenet(self, x):
        z = self.norm("0.norm", F.avg_pool2d(self.conv("0.conv", x, 2), 2)).sigmoid() - 0.5
        kernel = self.w["1.spread.kernel"].reshape(16, 2, 2, -1).permute(0, 3, 1, 2)
        return F.interpolate(self.norm("1.norm", F.conv_transpose2d(z, kernel, stride=2)).relu(), x.shape[2:])

    def deepjscc(self, x):
        z = F.avg_pool2d(F.prelu(self.gdn("0.gdn", self.conv("0.conv", x, 2), -0.5), self.w["0.activation.slope"]), 2)
        z = F.prelu(self.gdn("1.gdn", self.conv("1.mix", z), 0.5), self.w["1.rectify.slope"])
        return F.prelu(self.layer("1", F.interpolate(z, x.shape[2:])), self.w["1.activation.slope"])


def random_weights(build):
    blueprint, shapes = pure.outline(build)
    random = np.random.default_rng(0)
    ranges = {name: (-0.4, 0.4) if name.endswith(("kernel", "bias", "mean")) else (0.5, 1) for name in shapes}
    return blueprint, {name: random.uniform(*ranges[name], x.shape).astype(np.float32) for name, x in shapes.items()}


def through_a_backbone(model, x):
    return model.back(model.front(x, 1), 1)


def through_a_codec(pair, x):
    return pair[1](pair[0](x))


def codec(function, **options):
    return lambda: nnx.List(function(shape=(8, 8, 3), symbols=32, rngs=nnx.Rngs(0), **options))


@pytest.mark.parametrize(
    ("name", "build", "apply"),
    [
        ("resnet", lambda: backbones.ResNet50(classes=5, units=[2, 1], width=4, rngs=nnx.Rngs(0)), through_a_backbone),
        ("vgg", lambda: backbones.VGG16(classes=5, convs=[2, 1], width=8, rngs=nnx.Rngs(0)), through_a_backbone),
        (
            "wide",
            lambda: backbones.WideNet(classes=5, widths=6, residuals=1, stem_width=4, stem_stride=2, rngs=nnx.Rngs(0)),
            through_a_backbone,
        ),
        ("linear", codec(codecs.linear), through_a_codec),
        ("dense", codec(codecs.dense, hidden=6), through_a_codec),
        ("bottlenet", codec(codecs.bottlenet), through_a_codec),
        ("deepjscc", codec(codecs.deepjscc), through_a_codec),
    ],
)
def test_a_rival_is_its_twin_in_training_and_frozen(name, build, apply):
    blueprint, weights = random_weights(build)
    x = np.random.default_rng(1).normal(size=(6, 8, 8, 3)).astype(np.float32)
    frozen = blueprint(weights)
    frozen.eval()
    in_training, at_rest = jax.jit(lambda w, x: (apply(blueprint(w), x), apply(frozen, x)))(weights, x)
    for training, ours in ((True, in_training), (False, at_rest)):
        theirs = getattr(Twin(weights, training), name)(torch.tensor(x, dtype=torch.float64).permute(0, 3, 1, 2))
        theirs = (theirs.permute(0, 2, 3, 1) if theirs.ndim == 4 else theirs).numpy()
        np.testing.assert_allclose(ours, theirs, atol=2e-4 * np.abs(theirs).max())


def test_the_plain_pyramid_is_the_gated_one_with_open_gates():
    def builder(excite):
        return lambda: backbones.PyramidNet(classes=5, depth=3, base=8, widen=0, excite=excite, rngs=nnx.Rngs(0))

    gated, weights = random_weights(builder(True))
    weights |= {name: x + 1e4 for name, x in weights.items() if name.endswith("excite.bias")}
    plain, x = pure.outline(builder(False))[0], np.random.default_rng(1).normal(size=(4, 4, 4, 3)).astype(np.float32)
    assert not any("excite" in name or "squeeze" in name for name in plain.names)
    for prepare in (lambda model: None, lambda model: model.eval()):

        def logits(x, blueprint, prepare=prepare):
            prepare(model := blueprint(jax.tree.map(jnp.asarray, weights)))
            return through_a_backbone(model, x)

        ours, expected = jax.jit(lambda x: (logits(x, plain), logits(x, gated)))(x)
        np.testing.assert_allclose(ours, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", ["linear", "dense", "bottlenet", "deepjscc"])
def test_a_codec_fits_any_features_and_symbols(name):
    random = np.random.default_rng(0)
    for side, symbols in [(1, 1), (1, 300), *zip(random.integers(2, 20, 4), random.integers(1, 700, 4), strict=True)]:
        shape = int(side), int(side), 5

        def shapes(shape=shape, symbols=int(symbols)):
            encoder, decoder = getattr(codecs, name)(shape=shape, symbols=symbols, rngs=nnx.Rngs(0))
            return (values := encoder(jnp.zeros((2, *shape)))), decoder(values)

        assert [x.shape for x in jax.eval_shape(shapes)] == [(2, 2 * symbols), (2, *shape)]


def test_table_one_at_the_papers_size():
    # CIFAR's ResNet-50 has 23,500,352 parameters before its head, and 4,462,592 in its last unit.
    resnet, last_unit = (1_297_809_408, 23_500_352), (16 * 512 * (2 * 2048 + 9 * 512), 4_462_592)
    dense = 2048 * 2048 + 2048 * 512 + 512 * 256
    widths, sides = [3, 64, 64, 128, 128, 256, 256, 256, 512, 512, 512], [32, 32, 16, 16, 8, 8, 8, 4, 4, 4]
    kernels, strided = 9 * np.multiply(widths[:-1], widths[1:]), 9 * 512 * 256 + 256 * 256
    vgg = kernels @ np.square(sides) + strided, kernels.sum() + 2 * sum(widths[1:]) + strided + 2 * 256

    found = {row.title: row[-2:] for row in jaxwir.profile(jaxwir.load_config("study:paper"))}
    assert found["JSCC AE"] == (resnet[0] + dense, resnet[1] + dense + 2 * (2048 + 512 + 256))
    encoder = 4 * 2048 * 64
    assert found["BottleNet++"] == (resnet[0] - last_unit[0] + 4 * encoder, resnet[1] - last_unit[1] + encoder + 2 * 64)
    assert found["DeepJSCC-VGG16"] == vgg
    assert np.round(np.divide(found["E2E-WIR-P"], [1e9, 1e6]), 3).tolist() == [1.053, 5.058]


def test_the_lean_preset_keeps_to_its_budget():
    settings = jaxwir.load_config("e2e:lean")
    assert settings.symbols == 32
    assert jaxwir.profile(settings)[settings.cut - 1].device_macs <= 0.6e9
