"""The mec cases: training, embedding, search beside FAISS, and the commands `index` and `serve`."""

import contextlib
import dataclasses
import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import faiss
import numpy as np
import torch
from PIL import Image

import jaxwir
from benchmarks import load, mec_twin, peer
from benchmarks.timing import Result, race, seconds
from benchmarks.training import our_steps
from jaxwir import config, pure
from jaxwir.data import listing
from jaxwir.data.dataset import Split
from jaxwir.nearest import Nearest, unit
from jaxwir.systems.mec.assembly import Assembly

CASES = ("mec_train", "mec_embed", "mec_search", "mec_index", "mec_serve")
CLASSES = 43
CLIENTS = 16

_ROOT = Path(__file__).resolve().parents[1]
_JAXWIR = sys.executable, "-m", "jaxwir.main"
# A child starts from its parent's peak memory, so a small process stands between.
_MEASURED = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


@dataclasses.dataclass(frozen=True)
class Size:
    steps: int = 50
    embedded: int = 4096
    vectors: int = 1_000_000
    indexed: int = 39_209
    requests: int = 10_000
    rounds: int = 3
    is_full: bool = True


SIZES = {"cpu": Size(), "accelerator": Size(), "tiny": Size(1, 8, 5000, 40, 32, 1, False)}


def _train(size: Size) -> Iterator[Result]:
    settings, random = config.with_defaults(config.check(jaxwir.load_config("mec:paper"))), np.random.default_rng(0)
    parts = Assembly(settings, CLASSES)
    (stage,), weights = parts.stages(), pure.initialise(parts.builder((128,) * 3, (64,) * 3))
    batch, labels = stage.recipe.batch_size, random.integers(0, CLASSES, 1000, np.int32)
    examples = Split(random.integers(0, 256, (1000, 48, 48, 3), np.uint8), labels, labels)
    blueprint = pure.outline(parts.builder())[0]
    ours, notes = our_steps(
        blueprint, weights, stage, parts.augment(), examples, classes=CLASSES, batch=batch, steps=size.steps
    )
    adam = functools.partial(torch.optim.Adam, lr=1e-3, weight_decay=5e-4, fused=True)
    read = np.ascontiguousarray(examples.images[:, :42, :42])  # the rest reaches no feature, so neither side reads it
    peers = {
        str(form): peer.training(mec_twin.Twin(weights), form, read, labels, size.steps, adam)
        for form in (peer.Form(compiled, True, batch) for compiled in {False, size.is_full})
    }
    for work in (ours, *peers.values()):
        work()
    yield race(f"mec_train_{size.steps}x{batch}", ours, peers, size.rounds, **notes)


def _search(size: Size) -> Iterator[Result]:
    random, width, k = np.random.default_rng(0), 128, 10
    vectors = unit(random.standard_normal((size.vectors, width), np.float32))
    flat, rows = faiss.IndexFlatIP(width), iter(vectors)
    flat.add(vectors)
    nearest = Nearest(len(vectors), width, lambda count: np.fromiter(rows, (np.float32, width), count))
    for count in (1, 256):
        queries = unit(random.standard_normal((count, width), np.float32))
        ours, theirs = (functools.partial(index.search, queries, k) for index in (nearest, flat))
        same = float(np.mean(ours()[1] == theirs()[1]))
        yield race(f"mec_search_{count}", ours, {"FAISS IndexFlatIP": theirs}, 5 * size.rounds, same_neighbours=same)


def _command(*words: object) -> float:
    """Run a command to its end, and give its peak memory in MB."""
    return int(subprocess.check_output([sys.executable, "-S", "-c", _MEASURED, *map(str, words)], cwd=_ROOT)) / 1024


@contextlib.contextmanager
def _serving(*words: object) -> Iterator[str]:
    with subprocess.Popen([*map(str, words)], cwd=_ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"{process.stdout.readline().split()[-1]}/v1/image"  # type: ignore[union-attr]
        finally:
            process.terminate()


class Bench:
    """A run and a folder of images: the given ones, or else a barely trained `fast` model and made-up pictures."""

    def __init__(self, size: Size, scratch: Path, run: str | None, images: str | None) -> None:
        self.size, self.scratch, self._run, self._images = size, scratch, run, images
        self.index = scratch / "index"

    @functools.cached_property
    def run(self) -> jaxwir.Run:
        if self._run:
            return jaxwir.open_run(self._run)
        data = {
            "x": np.random.default_rng(0).integers(0, 256, (430, 48, 48, 3), np.uint8),
            "y": np.arange(430) % CLASSES,
        }
        brief = {"stages.network.epochs": 2, "stages.network.optimizer": "adamw"}
        brief |= {} if self.size.is_full else {"network.widths": [8]}
        return jaxwir.run(jaxwir.load_config("mec:fast", brief), self.scratch / "run", data=data)

    @functools.cached_property
    def files(self) -> list[Path]:
        folder, random = Path(self._images or self.scratch / "images").absolute(), np.random.default_rng(0)
        for number in () if self._images else range(self.size.indexed):
            (folder / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).resize((50, 50))
            picture.save(folder / str(number % CLASSES) / f"{number}.png", compress_level=1)
        self.folder = folder
        return [folder / name for name in listing.walk(folder)]

    def embed(self) -> Iterator[Result]:
        side, halves = self.run.config["data"]["image_size"], self.run.halves()
        pixels = np.random.default_rng(0).integers(0, 256, (self.size.embedded, side, side, 3), np.uint8)
        twin, forms = mec_twin.Twin(self.run.weights()), [peer.Form(False, True, 64)]
        forms += [peer.Form(True, True, batch) for batch in (16, 64, 256) if self.size.is_full]
        peers = {str(form): functools.partial(peer.Inference(twin, form), "embed", pixels) for form in forms}
        ours = functools.partial(halves.embed, pixels)
        for work in (ours, *peers.values()):
            seconds(work)  # type: ignore[arg-type]
        yield race(f"mec_embed_{len(pixels)}", ours, peers, self.size.rounds)

    def _index(self, folder: Path, peaks_mb: list[float]) -> None:
        shutil.rmtree(self.index, ignore_errors=True)
        peaks_mb.append(_command(*_JAXWIR, "index", folder, f"--index={self.index}", f"--run={self.run.path}"))

    def indexing(self) -> Iterator[Result]:
        tenth, weights = self.scratch / "tenth", self.scratch / "weights.npz"
        tenth.mkdir()
        for number, file in enumerate(self.files[::10]):
            shutil.copy(file, tenth / f"{number}{file.suffix}")
        np.savez(weights, **self.run.weights())  # type: ignore[arg-type]
        script = sys.executable, "-m", "benchmarks.twin_index"
        for folder, count in ((tenth, len(self.files[::10])), (self.folder, len(self.files)))[not self.size.is_full :]:
            peaks_mb: list[float] = []
            rest = folder, weights, self.run.config["data"]["image_size"], self.scratch / "vectors.npz"
            ours, theirs = functools.partial(self._index, folder, peaks_mb), functools.partial(_command, *script, *rest)
            peers = {"PyTorch eager, bfloat16, DataLoader": theirs}
            yield race(f"mec_index_{count}", ours, peers, self.size.rounds, ours_peaks_mb=peaks_mb)

    def serving(self) -> Iterator[Result]:
        bodies = [file.read_bytes() for file in self.files[:: max(len(self.files) // 1000, 1)]]
        if not self.index.exists():
            self._index(self.folder, [])
        twin, size = (sys.executable, "-m", "benchmarks.twin_server", self.index), self.size
        forms = {"PyTorch eager, unbatched": ["--threads=1"]}
        for threads, search in ((1, "torch"), (1, "faiss"), (2, "torch")) if size.is_full else ():
            flags = ["--compiled", f"--threads={threads}", f"--search={search}"]
            for batching, more in (("batched", ["--batched"]), ("unbatched", [])):
                forms[f"PyTorch compiled, {batching}, {threads} threads, {search} search"] = flags + more
        with contextlib.ExitStack() as stack:
            urls = {"ours": stack.enter_context(_serving(*_JAXWIR, "serve", self.index, "--port=0"))}
            urls |= {name: stack.enter_context(_serving(*twin, *flags)) for name, flags in forms.items()}
            for clients, count in ((1, max(size.requests // 10, 1)), (CLIENTS, size.requests)):
                yield _race_servers(urls, bodies, count, clients, size.rounds)


def _race_servers(urls: dict[str, str], bodies: Sequence[bytes], count: int, clients: int, rounds: int) -> Result:
    seen: dict[str, list] = {name: [] for name in urls}

    def post(name: str) -> None:
        seen[name].append(load.post_all(urls[name], bodies, count, clients))

    for url in urls.values():
        load.post_all(url, bodies, max(count // 10, 1), clients)
    peers = {name: functools.partial(post, name) for name in urls}
    result = race(f"mec_serve_{clients}x{count}", peers.pop("ours"), peers, rounds)
    answers = {name: load.answers([one for round_, _ in seen[name] for one in round_]) for name in urls}
    labels = {name: np.array([answer and answer["label"] for answer in found]) for name, found in answers.items()}
    return result | {
        "errors": {name: found.count(None) for name, found in answers.items()},
        "p95_s": {name: float(np.percentile([times for _, times in seen[name]], 95)) for name in urls},
        "same_labels": float(np.mean(labels["ours"] == labels[result["peer"]])),
    }


def run(
    cases: Sequence[str], size: str, *, parallel: bool, trained: str | None = None, images: str | None = None
) -> Iterator[Result]:
    """These models compile quickly, so `parallel` is not used."""
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(SIZES[size], Path(scratch), trained, images)
        works = _train(bench.size), bench.embed(), _search(bench.size), bench.indexing(), bench.serving()
        for case, results in zip(CASES, works, strict=True):
            yield from results if case in cases else ()
