"""Every system's training steps and sweep lower for TPUs and for CUDA, over 8 devices. That is all that it proves."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType
from support import ROOT, patterns

import jaxwir
from jaxwir import backends, config
from jaxwir.data.batches import Window
from jaxwir.evaluation import inference
from jaxwir.runtime import devices, pure
from jaxwir.systems.e2e.assembly import Assembly
from jaxwir.systems.e2e.together import Group
from jaxwir.training.steps import Stepper

MESH, BATCH = AbstractMesh((8,), ("batch",), (AxisType.Auto,)), 16
SYSTEMS = pytest.mark.parametrize("stored", ["1", "2", "3"], ids=["e2e", "uav", "mec"])


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with backends.using("accelerator"):
        yield


def abstract(tree, sharding):
    shapes = jax.eval_shape(lambda x: x, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding(MESH)), shapes)


def lowered(function, *args):
    with jax.sharding.use_abstract_mesh(MESH):
        exported = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*args)
    assert (exported.nr_devices, exported.platforms) == (8, ("tpu", "cuda"))
    return exported


def zeros(shapes):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def lower_step(blueprint, weights, stage, parts):
    side = parts.settings.data.image_size
    stepper = Stepper(blueprint, weights, stage, 100, parts.classes, parts.augment(), MESH)
    window = Window(np.zeros((64, side, side, 3), np.uint8), np.zeros(64, np.int32), np.zeros((4, BATCH), np.int32))
    rates = np.zeros(4, np.float32)
    args = abstract((stepper.state, stepper._fixed, window, jax.random.key(0), rates, 0, 1), devices.replicated)
    text = lowered(stepper._steps, *args).mlir_module()
    assert "sharding_constraint" in text
    return text


@SYSTEMS
def test_every_training_step_lowers(stored):
    run = jaxwir.open_run(ROOT / "tests" / "formats" / stored, precision="bfloat16")
    (blueprint, _), weights = run._outline, run.weights()
    texts = [lower_step(blueprint, weights, stage, run._assembly) for stage in run._stages]
    assert "stablehlo.convolution" in texts[-1]
    assert "bf16" in texts[-1]


def test_a_studys_shared_step_lowers_with_the_rivals_over_ofdm():
    fields = {"backbone.name": "ResNet50", "backbone.units": [1, 1], "backbone.width": 4, "cut": 1}
    fields |= {"channel.name": "ofdm", "channel.pilots": 4, "stages.codec.optimizer": "sgd"}
    kinds = [{"codec.name": name} for name in ("dense", "bottlenet", "deepjscc")] + [{"train_snr_db": 3}, {}]
    members = [Assembly(config.check(jaxwir.load_config("e2e", fields | kind)), 5) for kind in kinds]
    blueprint, shapes = pure.outline(members[0].builder())
    lower_step(blueprint, zeros(shapes), members[0].stages()[0], members[0])

    group = Group(members, members[0].check_backbone())
    backbone = zeros({name: x for name, x in shapes.items() if name.startswith(("pixels", "backbone"))})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pure, "initialise", lambda build: zeros(pure.outline(build)[1]))
        lower_step(group.blueprint(), group.first_weights(backbone), group.stage(), members[0])


@SYSTEMS
def test_every_program_of_a_sweep_lowers(stored, monkeypatch):
    names = set()

    def collect(self, function, inputs, *shared, static=(), **_):
        """Lower the program in place of running it, and answer with zeros."""
        names.add(function.__name__)
        rows = np.zeros(BATCH, int)
        batch = abstract((rows, *(array[rows] for array in inputs)), devices.batched)
        weights, shared = abstract((self._weights, shared), devices.replicated)
        program = functools.partial(inference._apply, function, self.blueprint, static)
        exported, count = lowered(program, weights, *batch, *shared), len(inputs[0])
        outputs = [np.zeros((count, *x.shape[1:]), x.dtype) for x in exported.out_avals]
        yield np.arange(count), jax.tree.unflatten(exported.out_tree, outputs)

    monkeypatch.setattr(inference.Frozen, "map", collect)
    run = jaxwir.open_run(ROOT / "tests" / "formats" / stored, precision="bfloat16")
    assert run.sweep(data=patterns(), save=False)
    assert len(names) >= 2
