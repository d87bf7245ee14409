"""The e2e cases: the paper-size model beside its PyTorch twin."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import peer
from benchmarks.peer import Form
from benchmarks.timing import Prepared, Result, Work, Worker, race, seconds
from benchmarks.training import our_steps
from benchmarks.twin import Twin
from jaxwir import config, progress, pure, sweep, train
from jaxwir.data.dataset import Split
from jaxwir.nn.layers import BatchNorm
from jaxwir.systems.e2e import assembly

CASES = ("infer", "sweep", "train")
CLASSES = 100
SNR_DB, DRAWS = np.arange(26.0), 10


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
    test_images: int = 8  # for a sweep with no peer, in parallel runs


SIZES = {
    "cpu": Size(512, 64, (32,), 5, (8, 16, 32, 64)),
    "accelerator": Size(8192, 1024, (64, 512), 10, (1024,), test_images=10_000),
    "tiny": Size(8, 4, (4,), 2, (4,), 1, False, {"backbone.depth": 3, "backbone.widen": 6, "cut": 2, "symbols": 4}),
}


def _calibrated(blueprint: pure.Blueprint, weights: pure.Weights, images: np.ndarray) -> pure.Weights:
    """The weights with one batch's statistics. Under the initial ones, the activations grow without bound."""

    def observe(weights: pure.Weights) -> pure.Weights:
        model = blueprint(weights)
        model.receive(model.transmit(images))
        return jax.tree.map(lambda new, old: old + (new - old) / BatchNorm.MOMENTUM, pure.split(model)[1], weights)

    return jax.device_get(jax.jit(observe)(weights))


def _classify(model: Any, _rows: jax.Array, images: jax.Array) -> jax.Array:
    return model.classify(images)


class Bench:
    """One model with the same weights on both sides, and random images: no timing depends on their content."""

    def __init__(self, size: Size) -> None:
        self.size = size
        self.settings = config.check(config.load_config("e2e:paper", size.overrides))
        random, count = np.random.default_rng(0), max(size.infer_images, size.test_images, *size.train_batches)
        self.images = random.integers(0, 256, (count, 32, 32, 3), np.uint8)
        self.labels = random.integers(0, CLASSES, count, np.int32)
        self.weights: pure.Weights = {}

    def initialise(self) -> None:
        self.weights = _calibrated(self.blueprint(), pure.initialise(self._builder()), self.images[:32])

    def _builder(self, **changes: str) -> Callable:
        return assembly.Assembly(self.settings | changes, CLASSES).builder((128,) * 3, (74,) * 3)

    def blueprint(self, **changes: str) -> pure.Blueprint:
        return pure.outline(self._builder(**changes))[0]

    def twin(self) -> Twin:
        """The twin with our weights, or with PyTorch's own first ones before `initialise`."""
        shape = {name: self.settings["backbone"][name] for name in ("depth", "base", "widen")}
        twin = Twin(CLASSES, self.settings["cut"], self.settings["symbols"], **shape)
        return twin.load(self.weights) if self.weights else twin.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def errors(self) -> dict[str, float]:
        """Relative errors of the logits, from the float32 twin's. The float32 one proves that the work is the same."""
        images, twin = self.images[:8], self.twin()
        exact, rounded = (peer.Inference(twin, Form(False, flag, 8))("forward", images) for flag in (False, True))
        in_float32 = train.frozen(self.blueprint(precision="float32"), self.weights)
        found = {
            "ours_float32_error": in_float32.collect(_classify, (images,)),
            "ours_error": train.frozen(self.blueprint(), self.weights).collect(_classify, (images,)),
            "peer_bfloat16_error": rounded.cpu().numpy(),
        }
        errors = {name: float((torch.tensor(x) - exact.cpu()).norm() / exact.norm()) for name, x in found.items()}
        if not errors["ours_float32_error"] < (1e-3 if peer.DEVICE.type == "cpu" else 5e-2):  # GPUs use TF32
            raise SystemExit(f"the twin's logits differ from ours, so the two do not do the same work: {errors}")
        return errors

    def our_infer(self) -> Prepared:
        model, images = train.frozen(self.blueprint(), self.weights), self.images[: self.size.infer_images]
        work = functools.partial(model.collect, _classify, (images,))
        return work, {"ours_first_s": seconds(work)}

    def our_sweep(self) -> Prepared:
        model, link = train.frozen(self.blueprint(), self.weights), assembly.link(self.settings["channel"])

        def work(count: int = self.size.sweep_images) -> sweep.Curve:
            return sweep.sweep(model, *sweep.plan(link, SNR_DB, DRAWS), self.images[:count], self.labels[:count])

        return work, {"ours_first_s": seconds(work)}

    def our_train(self, batch: int) -> Prepared:
        parts, examples = assembly.Assembly(self.settings, CLASSES), Split(self.images, self.labels, self.labels)
        sizes = {"classes": CLASSES, "batch": batch, "steps": self.size.train_steps}
        return our_steps(self.blueprint(), self.weights, parts.stages()[0], parts.augment(), examples, **sizes)

    def peer_infer(self, model: peer.Inference) -> Work:
        return lambda: model("forward", self.images[: self.size.infer_images]).cpu()

    def peer_sweep(self, function: Callable, device: peer.Inference, server: peer.Inference) -> Work:
        count = self.size.sweep_images
        return functools.partial(function, device, server, self.images[:count], self.labels[:count], SNR_DB, DRAWS)

    def peer_train(self, form: Form) -> Work:
        return peer.training(self.twin(), form, self.images, self.labels, self.size.train_steps)


class _Serial:
    """All in one process, with the peer's form chosen by timing."""

    def __init__(self, bench: Bench) -> None:
        bench.initialise()
        self.bench, self.size = bench, bench.size

    def finalists(self, method: str) -> list[peer.Inference]:
        """The twin's fastest eager form for this method, and the two fastest compiled, warmed up."""
        bench, twin, count = self.bench, self.bench.twin(), 2 * max(self.size.peer_batches)
        inputs = bench.images[:count] if method != "receive" else torch.randn(count, 2 * bench.settings["symbols"])

        def warm_time(model: peer.Inference) -> float:
            taken = min(seconds(lambda: model(method, inputs).cpu()) for _ in range(3))
            progress.say(f"  {method}: {model.form}: {count / taken:,.0f} images/s")
            return taken

        forms = [Form(False, bfloat16, batch) for bfloat16 in (False, True) for batch in self.size.peer_batches]
        eager = sorted((peer.Inference(twin, form) for form in forms), key=warm_time)
        compiled = [peer.Inference(twin, m.form._replace(compiled=True)) for m in eager[:2] if self.size.compile_peer]
        return sorted([eager[0], *compiled], key=warm_time)

    def infer(self) -> Iterator[Result]:
        ours, notes = self.bench.our_infer()
        notes |= self.bench.errors()
        peers = {str(model.form): self.bench.peer_infer(model) for model in self.finalists("forward")}
        yield race(f"infer_{self.size.infer_images}", ours, peers, self.size.rounds, **notes)

    def sweep(self) -> Iterator[Result]:
        ours, notes = self.bench.our_sweep()
        device, server = self.finalists("transmit")[0], self.finalists("receive")[0]
        name = f"device half {device.form}; server half {server.form}"
        for case, function, rounds in (
            ("sweep_once", peer.sweep_encoding_once, self.size.rounds),
            ("sweep_loop", peer.sweep_loop, 1),
        ):
            work = self.bench.peer_sweep(function, device, server)
            yield race(f"{case}_{self.size.sweep_images}", ours, {name: work}, rounds, **notes)

    def train(self) -> Iterator[Result]:
        for batch in self.size.train_batches:
            ours, notes = self.bench.our_train(batch)
            forms = [Form(False, False, batch), Form(False, True, batch)]
            peers = {str(form): self.bench.peer_train(form) for form in forms}
            warm = [min(seconds(work), seconds(work)) for work in peers.values()]
            if self.size.compile_peer:
                form = forms[int(np.argmin(warm))]._replace(compiled=True)
                peers[str(form)] = self.bench.peer_train(form)
                notes["peer_first_s"] = seconds(peers[str(form)])
            ours()
            yield race(f"train_{self.size.train_steps}x{batch}", ours, peers, self.size.rounds, **notes)


def _peer(bench: Bench, case: str, form: Form) -> Prepared:
    if case == "train":
        work = bench.peer_train(form)
    else:
        model = peer.Inference(bench.twin(), form)
        work = bench.peer_infer(model) if case == "infer" else bench.peer_sweep(peer.sweep_encoding_once, model, model)
    first_s = seconds(work)
    work()  # a CUDA graph is recorded on its second call
    torch.cuda.empty_cache()  # the other workers need the memory
    return work, {f"peer_{'compiled' if form.compiled else 'eager'}_first_s": first_s}


def _errors(bench: Bench) -> Prepared:
    return lambda: None, bench.errors()


def _parallel(bench: Bench, cases: Sequence[str]) -> Iterator[Result]:
    """Every side of every case in a process of its own, with the peer in bfloat16 at its largest batch."""
    size, sides = bench.size, dict[str, dict[str, Worker]]()
    infer, once = f"infer_{size.infer_images}", f"sweep_once_{size.sweep_images}"
    batches = {f"train_{size.train_steps}x{batch}": batch for batch in size.train_batches if "train" in cases}

    with contextlib.ExitStack() as stack:

        def start(name: str, side: str, prepare: Callable[..., Prepared], *args: object) -> None:
            worker = Worker(f"{name}, {side}", functools.partial(prepare, *args))
            stack.callback(worker.close)
            sides.setdefault(name, {})[side] = worker

        def start_peers(name: str, bench: Bench, case: str, batch: int) -> None:
            for compiled in (True, False) if size.compile_peer else (False,):
                form = Form(compiled, True, batch)
                start(name, str(form), _peer, bench, case, form)

        for name, batch in batches.items():  # the slowest to compile, so they do not wait for our weights
            start_peers(name, Bench(size), "train", batch)
        bench.initialise()
        if "infer" in cases:
            start(infer, "ours", bench.our_infer)
            start(infer, "errors", _errors, bench)
            start_peers(infer, bench, "infer", max(size.peer_batches))
        if "sweep" in cases:
            start(once, "ours", bench.our_sweep)
            start_peers(once, bench, "sweep", max(size.peer_batches))
        for name, batch in batches.items():
            start(name, "ours", bench.our_train, batch)

        workers = [worker for group in sides.values() for worker in group.values()]
        for worker in workers:
            worker.wait()
        progress.say("racing")
        for name in (name for name in (infer, once, *batches) if name in sides):  # the most memory last
            notes = {key: value for worker in sides[name].values() for key, value in worker.notes.items()}
            if (ours := sides[name]["ours"]).warm():
                peers = {side: w for side, w in sides[name].items() if side not in ("ours", "errors") and w.warm()}
                failed = [side for side, worker in sides[name].items() if worker.failed]
                yield race(name, ours, peers, size.rounds, **notes, failed=failed)
                if name == once:
                    yield race(f"sweep_{size.test_images}", functools.partial(ours, size.test_images), {}, size.rounds)
            for worker in sides[name].values():
                worker.close()
        if failed := [worker.name for worker in workers if worker.failed]:
            raise SystemExit(f"the results are incomplete, because these failed: {'; '.join(failed)}")


def run(cases: Sequence[str], size: str, *, parallel: bool) -> Iterator[Result]:
    bench = Bench(SIZES[size])
    if parallel:
        yield from _parallel(bench, cases)
    else:
        serial = _Serial(bench)
        for case in cases:
            yield from getattr(serial, case)()
