"""Time jaxwir beside its PyTorch twin on the paper-size model, in one process on one device.

    python benchmarks/run.py [--only=PREFIX] [--json=FILE]

docs/benchmarks.md gives the method and the results.
"""

import argparse
import dataclasses
import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave GPU memory for the peer
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import numpy as np
import torch

from benchmarks import peer
from benchmarks.peer import Form
from benchmarks.twin import Twin
from jaxwir import assembly, config, devices, progress, pure, sweep, train
from jaxwir.data.batches import Augment, Feed
from jaxwir.data.dataset import Split
from jaxwir.nn.layers import BatchNorm
from jaxwir.steps import Stepper

CLASSES = 100
SNR_DB, DRAWS = np.arange(26.0), 10
Work = Callable[[], object]
Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Size:
    """How much work a case is, and which batch sizes the peer may choose from."""

    infer_images: int
    sweep_images: int
    train_batches: tuple[int, ...]
    train_steps: int
    peer_batches: tuple[int, ...]
    rounds: int = 5
    compile_peer: bool = True
    overrides: Mapping[str, int] = dataclasses.field(default_factory=dict)


SIZES = {
    "cpu": Size(512, 64, (32,), 5, (8, 16, 32, 64)),
    "accelerator": Size(8192, 2048, (64, 512), 20, (512, 1024, 2048)),
    "tiny": Size(8, 4, (4,), 2, (4,), 1, False, {"backbone.depth": 3, "backbone.widen": 6, "cut": 2, "symbols": 4}),
}


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _calibrated(blueprint: pure.Blueprint, weights: pure.Weights, images: np.ndarray) -> pure.Weights:
    """The weights with one batch's statistics. Under the initial ones, the activations grow without bound."""

    def observe(weights: pure.Weights) -> pure.Weights:
        model = blueprint(weights)
        model.receive(model.transmit(images))
        return jax.tree.map(lambda new, old: old + (new - old) / BatchNorm.MOMENTUM, pure.split(model)[1], weights)

    return jax.device_get(jax.jit(observe)(weights))


class Bench:
    """One model with the same weights on both sides, and random images: no timing depends on their content."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.settings = config.check(config.load_config("e2e:paper", size.overrides))
        random, count = np.random.default_rng(0), max(size.infer_images, *size.train_batches)
        self.images = random.integers(0, 256, (count, 32, 32, 3), np.uint8)
        self.labels = random.integers(0, CLASSES, count, np.int32)
        self.blueprint = pure.outline(self._builder())[0]
        self.weights = _calibrated(self.blueprint, assembly.initialise(self._builder()), self.images[:32])
        self.model = train.frozen(self.blueprint, self.weights)
        shape = {name: self.settings["backbone"][name] for name in ("depth", "base", "widen")}
        self.twin = Twin(CLASSES, self.settings["cut"], self.settings["symbols"], **shape).load(self.weights)

    def _builder(self, **changes: str) -> Callable:
        return assembly.Assembly(self.settings | changes, CLASSES).builder((128,) * 3, (74,) * 3)

    def errors(self) -> dict[str, float]:
        """Relative errors of the logits, from the float32 twin's. The float32 one proves that the work is the same."""
        images = self.images[:8]
        exact, rounded = (peer.Inference(self.twin, Form(False, flag, 8))("forward", images) for flag in (False, True))
        in_float32 = train.frozen(pure.outline(self._builder(precision="float32"))[0], self.weights)
        found = {
            "ours_float32_error": in_float32.collect(_classify, (images,)),
            "ours_error": self.model.collect(_classify, (images,)),
            "peer_bfloat16_error": rounded.cpu().numpy(),
        }
        errors = {name: float((torch.tensor(x) - exact.cpu()).norm() / exact.norm()) for name, x in found.items()}
        if not errors["ours_float32_error"] < (1e-3 if peer.DEVICE.type == "cpu" else 5e-2):  # GPUs use TF32
            raise SystemExit(f"the twin's logits differ from ours, so the two do not do the same work: {errors}")
        return errors

    def race(self, case: str, ours: Work, peers: Mapping[str, Work], rounds: int = 0, **notes: float) -> list[Result]:
        """Median times of warmed-up work, taken in turns so that a noisy spell slows both sides."""
        times: dict[str, list[float]] = {name: [] for name in ("ours", *peers)}
        for _ in range(rounds or self.size.rounds):
            for name, work in {"ours": ours, **peers}.items():
                times[name].append(seconds(work))
        ours_s = statistics.median(times.pop("ours"))
        name, peer_s = min(((name, statistics.median(taken)) for name, taken in times.items()), key=lambda x: x[1])
        others = {name: statistics.median(taken) for name, taken in times.items()}
        return [{"case": case, "peer": name, "ours_s": ours_s, "peer_s": peer_s, "forms_s": others, **notes}]

    @functools.cache  # noqa: B019 - there is one Bench, and it lives as long as the process
    def finalists(self, method: str) -> list[peer.Inference]:
        """The twin's fastest eager form for this method, and the two fastest compiled, warmed up."""
        count = 2 * max(self.size.peer_batches)
        inputs = self.images[:count] if method != "receive" else torch.randn(count, 2 * self.settings["symbols"])

        def warm_time(model: peer.Inference) -> float:
            taken = min(seconds(lambda: model(method, inputs).cpu()) for _ in range(3))
            progress.say(f"  {method}: {model.form}: {count / taken:,.0f} images/s")
            return taken

        forms = [Form(False, bfloat16, batch) for bfloat16 in (False, True) for batch in self.size.peer_batches]
        eager = sorted((peer.Inference(self.twin, form) for form in forms), key=warm_time)
        compiled = [
            peer.Inference(self.twin, m.form._replace(compiled=True)) for m in eager[:2] if self.size.compile_peer
        ]
        return sorted([eager[0], *compiled], key=warm_time)

    def infer(self) -> Iterator[Result]:
        images = self.images[: self.size.infer_images]

        def ours() -> np.ndarray:
            return self.model.collect(_classify, (images,))

        first_s = seconds(ours)
        notes = self.errors() | {"ours_first_s": first_s}
        peers = {str(m.form): lambda m=m: m("forward", images).cpu() for m in self.finalists("forward")}
        yield from self.race(f"infer_{len(images)}", ours, peers, **notes)  # type: ignore[arg-type]

    def sweep(self) -> Iterator[Result]:
        images, labels = self.images[: self.size.sweep_images], self.labels[: self.size.sweep_images]
        link = assembly.link(self.settings["channel"])

        def ours() -> sweep.Curve:
            return sweep.sweep(self.model, *sweep.plan(link, SNR_DB, DRAWS), images, labels)

        first_s = seconds(ours)
        device, server = self.finalists("transmit")[0], self.finalists("receive")[0]
        name = f"device half {device.form}; server half {server.form}"
        for case, function, rounds in (("sweep_once", peer.sweep_encoding_once, 0), ("sweep_loop", peer.sweep_loop, 1)):
            work = functools.partial(function, device, server, images, labels, SNR_DB, DRAWS)
            yield from self.race(f"{case}_{len(images)}", ours, {name: work}, rounds, ours_first_s=first_s)

    def _training(self, batch: int) -> tuple[Work, float]:
        """The trainer's own steps, shuffling and augmentation included, and the time that compiling them took."""
        stage, mesh = assembly.stages(self.settings)[0], devices.mesh_for(batch)
        stage = dataclasses.replace(stage, recipe=dataclasses.replace(stage.recipe, batch_size=batch))
        feed = Feed(Split(self.images, self.labels, self.labels), batch, (0,), mesh)
        key = jax.device_put(jax.random.key(0), devices.replicated(mesh))
        start = time.perf_counter()
        stepper = Stepper(
            self.blueprint, self.weights, stage, 10**6, CLASSES, Augment(**self.settings["augment"]), mesh
        )
        stepper.compile(feed.window(0), key)

        def work() -> None:
            jax.block_until_ready(stepper.advance(feed.window(0), key, 0, self.size.train_steps))

        return work, time.perf_counter() - start

    def train(self) -> Iterator[Result]:
        steps = self.size.train_steps
        for batch in self.size.train_batches:
            ours, compile_s = self._training(batch)
            forms = [Form(False, False, batch), Form(False, True, batch)]
            peers = {str(f): peer.training(self.twin, f, self.images, self.labels, steps) for f in forms}
            warm = [min(seconds(work), seconds(work)) for work in peers.values()]
            notes = {"ours_compile_s": compile_s}
            if self.size.compile_peer:
                form = forms[int(np.argmin(warm))]._replace(compiled=True)
                peers[str(form)] = peer.training(self.twin, form, self.images, self.labels, steps)
                notes["peer_first_s"] = seconds(peers[str(form)])
            ours()
            yield from self.race(f"train_{steps}x{batch}", ours, peers, **notes)  # type: ignore[arg-type]


def _classify(model: Any, _rows: jax.Array, images: jax.Array) -> jax.Array:
    return model.classify(images)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases that start with this: infer, sweep or train")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--size", choices=SIZES, help="default: by the device; tiny only checks that it runs")
    args = parser.parse_args()
    cases = [name for name in ("infer", "sweep", "train") if name.startswith(args.only) or args.only.startswith(name)]
    if not cases:
        parser.error(f"no case starts with {args.only!r}")

    devices.prepare()
    jax.config.update("jax_enable_compilation_cache", False)  # so that our compile times are cold ones
    if jax.default_backend() != {"cuda": "gpu", "cpu": "cpu"}[peer.DEVICE.type]:
        parser.error(f"JAX runs on {jax.default_backend()} but PyTorch on {peer.DEVICE}, which is no fair race")
    if jax.default_backend() != "cpu" and jax.device_count() > 1:
        parser.error("the peer uses one GPU; set CUDA_VISIBLE_DEVICES to one")
    torch._dynamo.config.recompile_limit = 64
    print(f"jax {jax.__version__}, torch {torch.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}")
    bench, results = Bench(SIZES[args.size or ("cpu" if peer.DEVICE.type == "cpu" else "accelerator")]), []
    for case in cases:
        for result in getattr(bench, case)():
            results.append(result)
            ours_s, peer_s = result["ours_s"], result["peer_s"]
            print(f"{result['case']}: {ours_s:.3f} s against {peer_s:.3f} s, {peer_s / ours_s:.2f}x ({result['peer']})")
            if args.json:
                args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
