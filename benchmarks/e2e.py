"""The e2e cases: a model beside its PyTorch twin, and the work that the paper-size one is timed on."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import forms, limits, peer
from benchmarks.peer import Form
from benchmarks.timing import Cases, Options, Result, Side, Work, contest
from benchmarks.training import our_steps
from benchmarks.twin import Twin
from jaxwir import config
from jaxwir.data.dataset import Split
from jaxwir.evaluation import sweep
from jaxwir.runs import train
from jaxwir.runtime import pure
from jaxwir.systems.e2e import assembly

CLASSES = 100
DRAWS = 10
TINY = {"backbone.depth": 3, "backbone.widen": 6, "cut": 2, "symbols": 4}


def _classify(model: Any, _rows: jax.Array, images: jax.Array) -> jax.Array:
    return model.classify(images)


@dataclasses.dataclass
class Bench:
    """A preset with some fields changed, and the same weights on both sides.

    The images are random, since no timing depends on their content. `finalists` is how many forms the peer compiles.
    """

    options: Options
    overrides: Mapping[str, Any]
    finalists: int = 1
    rounds: int = 5
    preset: str = "paper"

    @functools.cached_property
    def settings(self) -> config.Settings:
        return config.check(config.load_config(f"e2e:{self.preset}", self.overrides))

    @property
    def parts(self) -> assembly.Assembly:
        return assembly.Assembly(self.settings, CLASSES)

    def examples(self, count: int) -> Split:
        random, side = np.random.default_rng(0), self.settings["data"]["image_size"]
        labels = random.integers(0, CLASSES, count, np.int32)
        return Split(random.integers(0, 256, (count, side, side, 3), np.uint8), labels, labels)

    def blueprint(self) -> pure.Blueprint:
        return pure.outline(self.parts.builder())[0]

    def _twin(self, weights: Mapping[str, Any]) -> Any:
        shape = {name: self.settings["backbone"][name] for name in ("depth", "base", "widen")}
        sizes = self.settings["cut"], self.settings["symbols"], self.settings["data"]["image_size"]
        return Twin(CLASSES, *sizes, **shape).load(weights)

    @functools.cached_property
    def weights(self) -> dict[str, Any]:
        """With one batch's statistics. Under the initial ones, the activations grow without bound."""
        weights = jax.tree.map(np.array, pure.initialise(self.parts.builder((128,) * 3, (74,) * 3)))
        if self.preset == "paper":
            self._twin(weights).calibrate(weights, torch.tensor(self.examples(8).images))
        return weights

    def twin(self) -> Any:
        return self._twin(self.weights)

    def _contest(self, ours: Side, peers: Mapping[Form, Callable[[], Work]], rounds: int = 0, **notes: Any) -> Result:
        sides = {str(form): Side(prepare) for form, prepare in peers.items()}
        return contest(ours, sides, 1 if self.options.size == "tiny" else rounds or self.rounds, self.options, **notes)

    def _forms(self, method: str, inputs: np.ndarray) -> list[Form]:
        return forms.for_inference(self.twin(), method, inputs, self.options.size, self.finalists)

    def _our_infer(self, images: int, calls: int) -> Work:
        model, pixels = train.frozen(self.blueprint(), self.weights), self.examples(images).images
        return lambda: [model.collect(_classify, (pixels,)) for _ in range(calls)][-1]

    def _peer_infer(self, form: Form, images: int, calls: int) -> Work:
        model, pixels = peer.Inference(self.twin(), form), self.examples(images).images
        return lambda: [model("forward", pixels).cpu() for _ in range(calls)]

    def _errors(self, logits: np.ndarray) -> dict[str, float]:
        """Relative errors from the float32 twin's logits, which show that both sides do the same work."""
        pixels = self.examples(len(logits)).images[:8]
        twins = (peer.Inference(self.twin(), Form(False, bfloat16, 8)) for bfloat16 in (False, True))
        exact, rounded = (twin("forward", pixels).cpu().numpy() for twin in twins)
        ours, theirs = (float(np.linalg.norm(x - exact) / np.linalg.norm(exact)) for x in (logits[:8], rounded))
        if not ours < 2 * theirs:
            raise SystemExit(f"our logits are {ours:.1%} from the twin's, and its own in bfloat16 only {theirs:.1%}")
        return {"ours_error": ours, "peer_bfloat16_error": theirs}

    def infer(self, images: int, calls: int = 1) -> Result:
        """The unsplit network."""
        pixels = self.examples(images).images
        peers = {
            form: functools.partial(self._peer_infer, form, images, calls) for form in self._forms("forward", pixels)
        }
        ours = Side(functools.partial(self._our_infer, images, calls), self._errors)
        return self._contest(ours, peers, **limits.of_network(self.twin(), pixels[0], images * calls, calls))

    def _our_sweep(self, images: int, snr_db: np.ndarray) -> Work:
        model, link = train.frozen(self.blueprint(), self.weights), assembly.link(self.settings["channel"])
        examples = self.examples(images)
        return lambda: sweep.sweep(model, *sweep.plan(link, snr_db, DRAWS), examples.images, examples.labels)

    def _peer_sweep(self, function: Callable, form: Form, images: int, snr_db: np.ndarray) -> Work:
        examples = self.examples(images)
        return functools.partial(
            function, peer.Inference(self.twin(), form), examples.images, examples.labels, snr_db, DRAWS
        )

    def sweep_alone(self, images: int) -> Result:
        return self._contest(Side(functools.partial(self._our_sweep, images, np.arange(26.0))), {})

    def sweep(self, function: Callable, images: int, snrs: int = 26) -> Result:
        """From 0 to 25 dB, beside one of `peer`'s sweeps."""
        snr_db, pixels, twin = np.linspace(0, 25, snrs), self.examples(images).images, self.twin().eval()
        values = np.ones((images, 2 * self.settings["symbols"]), np.float32)
        if is_slow := function is peer.sweep_loop:
            chosen = self._forms("transmit", pixels)[-1:]
        else:
            chosen = self._forms("receive", values.repeat(DRAWS, 0))
        peers = {form: functools.partial(self._peer_sweep, function, form, images, snr_db) for form in chosen}
        passes = sweep.plan(assembly.link(self.settings["channel"]), snr_db, DRAWS)[1].passes
        flop = images * (limits.flop(twin.transmit, pixels[0]) + passes * limits.flop(twin.receive, values[0]))
        ours = Side(functools.partial(self._our_sweep, images, snr_db))
        return self._contest(ours, peers, int(is_slow), flop=flop, bytes=pixels.nbytes, passes=passes)

    def _our_train(self, batch: int, steps: int) -> Work:
        model = self.blueprint(), self.weights, self.parts.stages()[0], self.parts.augment()
        return our_steps(*model, self.examples(4 * batch), classes=CLASSES, batch=batch, steps=steps)

    def _peer_train(self, form: Form, steps: int) -> Work:
        examples = self.examples(form.batch)
        return peer.training(self.twin(), form, examples.images, examples.labels, steps)

    def train(self, batch: int, steps: int) -> Result:
        """SGD steps of the first stage."""
        chosen = forms.for_training(batch, self.options.size)
        peers = {form: functools.partial(self._peer_train, form, steps) for form in chosen}
        work = limits.of_network(self.twin(), self.examples(1).images[0], batch * steps, steps, trained=True)
        return self._contest(Side(functools.partial(self._our_train, batch, steps)), peers, 3, in_a_row=True, **work)


def cases(options: Options) -> Cases:
    inferred, swept, batches, steps = {
        "cpu": (512, 64, (32,), 5),
        "accelerator": (8192, 1024, (64, 512), 10),
        "tiny": (8, 4, (4,), 2),
    }[options.size]
    bench = Bench(options, TINY if options.size == "tiny" else {}, finalists=2)
    found: Cases = {
        "infer": lambda: bench.infer(inferred),
        "sweep_once": lambda: bench.sweep(peer.sweep_encoding_once, swept),
        "sweep_loop": lambda: bench.sweep(peer.sweep_loop, swept // 2 if options.size == "cpu" else swept),
        **{f"train_{batch}": functools.partial(bench.train, batch, steps) for batch in batches},
    }
    if options.size == "accelerator":
        found["sweep_test_set_paper"] = lambda: bench.sweep_alone(10_000)
        found["sweep_test_set_fast"] = lambda: Bench(options, {}, preset="fast").sweep_alone(10_000)
    return found
