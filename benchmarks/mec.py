"""The mec cases: training, embedding, search beside FAISS, and the commands `index` and `serve`."""

import contextlib
import dataclasses
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from unittest import mock

import faiss
import numpy as np
import safetensors.torch
import torch
from PIL import Image

import jaxwir
from benchmarks import forms, limits, load, mec_twin, peer, uav_twin
from benchmarks.commands import JAXWIR, ROOT, environment
from benchmarks.timing import Cases, Options, Result, Side, Work, contest, race
from benchmarks.training import our_steps
from benchmarks.twin_index import Folder
from jaxwir import config
from jaxwir.data import listing, sources
from jaxwir.data.dataset import Split
from jaxwir.evaluation.halves import Halves
from jaxwir.evaluation.nearest import Nearest, unit
from jaxwir.runtime import pure
from jaxwir.serving import embedders
from jaxwir.systems.mec.assembly import Assembly

CLASSES = 43
CLIENTS = 16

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


def _train(options: Options, preset: str) -> Result:
    """With the paper's Adam for either network, which the peer has fused."""
    size, random = SIZES[options.size], np.random.default_rng(0)
    recipe = {"stages.network.optimizer": "adam", "augment.warp": 0, "augment.blur": 0, "augment.light": 0}
    parts = Assembly(config.with_defaults(config.check(jaxwir.load_config(f"mec:{preset}", recipe))), CLASSES)
    (stage,), weights = parts.stages(), pure.initialise(parts.builder((128,) * 3, (64,) * 3))
    batch, labels = stage.recipe.batch_size, random.integers(0, CLASSES, 1000, np.int32)
    examples = Split(random.integers(0, 256, (1000, 48, 48, 3), np.uint8), labels, labels)
    model = pure.outline(parts.builder())[0], weights, stage, parts.augment(), examples
    ours = functools.partial(our_steps, *model, classes=CLASSES, batch=batch, steps=size.steps)

    adam = functools.partial(torch.optim.Adam, lr=1e-3, weight_decay=5e-4, fused=True)
    side = 42 if preset == "paper" else 48  # the rest reaches no feature, so neither side reads it
    twin, read = mec_twin.Twin(weights), np.ascontiguousarray(examples.images[:, :side, :side])
    peers = {
        str(form): Side(functools.partial(peer.training, twin, form, read, labels, size.steps, adam))
        for form in forms.for_training(batch, options.size)
    }
    work = limits.of_network(twin, read[0], batch * size.steps, size.steps, trained=True)
    return contest(Side(ours), peers, size.rounds, _in_process(options), **work)


def _in_process(options: Options) -> Options:
    """These models compile quickly."""
    return dataclasses.replace(options, parallel=False)


def _embed(options: Options, halves: Callable[[], Halves], twin: torch.nn.Module, shape: tuple, calls: int) -> Result:
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)

    def ours() -> Work:
        model = halves()
        return lambda: [model.embed(pixels) for _ in range(calls)]

    def theirs(form: peer.Form) -> Work:
        model = peer.Inference(twin, form)
        return lambda: [model("embed", pixels).cpu() for _ in range(calls)]

    chosen = forms.for_inference(twin, "embed", pixels, options.size, 2)
    peers = {str(form): Side(functools.partial(theirs, form)) for form in chosen}
    work = limits.of_network(twin, pixels[0], len(pixels) * calls, calls)
    return contest(Side(ours), peers, SIZES[options.size].rounds, _in_process(options), **work)


class _ResNet(uav_twin.Trunk):
    def embed(self, pixels: torch.Tensor) -> torch.Tensor:
        return super().forward(uav_twin.standardise(pixels).to(self.conv1.weight.dtype))[-1].mean((2, 3))

    forward = embed  # type: ignore[assignment]


def _embed_resnet(options: Options) -> Result:
    """The default embedder of `jaxwir index`, with random weights."""
    twin, file = _ResNet((2, 2, 2, 2), 64), options.scratch / "resnet.safetensors"
    safetensors.torch.save_file(twin.state_dict(), file)
    halves = functools.partial(embedders.load, embedders.Origin(weights=str(file)))
    twin.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return _embed(options, halves, twin, (SIZES[options.size].embedded // 32, 224, 224), 1)


def _search(size: Size, count: int) -> Result:
    random, width, k = np.random.default_rng(0), 128, 10
    vectors = unit(random.standard_normal((size.vectors, width), np.float32))
    flat, rows = faiss.IndexFlatIP(width), iter(vectors)
    flat.add(vectors)
    nearest = Nearest(len(vectors), width, lambda count: np.fromiter(rows, (np.float32, width), count))
    queries = unit(random.standard_normal((count, width), np.float32))
    ours, theirs = (functools.partial(index.search, queries, k) for index in (nearest, flat))
    same, flop = float(np.mean(ours()[1] == theirs()[1])), 2 * vectors.size * count
    return race(
        ours, {"FAISS IndexFlatIP": theirs}, 5 * size.rounds, same_neighbours=same, flop=flop, bytes=vectors.nbytes
    )


def _command(cache: Path, *words: object) -> float:
    """Run a command to its end, and give its peak memory in MB."""
    measured = [sys.executable, "-S", "-c", _MEASURED, *map(str, words)]
    return int(subprocess.check_output(measured, cwd=ROOT, env=environment(cache))) / 1024


@contextlib.contextmanager
def _serving(*words: object) -> Iterator[str]:
    with subprocess.Popen([*map(str, words)], cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"{process.stdout.readline().split()[-1]}/v1/image"  # type: ignore[union-attr]
        finally:
            process.terminate()


class Bench:
    """A run and a folder of images: the given ones, or else a barely trained `fast` model and made-up pictures."""

    def __init__(self, options: Options) -> None:
        self.options, self.size, self.scratch = options, SIZES[options.size], options.scratch
        self._run, self._images, self.index = options.runs.get("mec"), options.images, options.scratch / "index"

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

    def embed(self, images: int, calls: int) -> Result:
        side, path = self.run.config["data"]["image_size"], self.run.path
        twin = mec_twin.Twin(self.run.weights())
        return _embed(self.options, lambda: jaxwir.open_run(path).halves(), twin, (images, side, side), calls)

    def _share(self, step: int) -> tuple[Path, int]:
        """A folder with every `step`-th file, in its class's folder, and their count."""
        files = self.files[::step]
        folder = self.scratch / f"every-{step}" if step > 1 else self.folder
        for number, file in () if folder.exists() else enumerate(files):
            (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder / file.parent.name / f"{number}{file.suffix}")
        return folder, len(files)

    def _index(self, folder: Path) -> float:
        shutil.rmtree(self.index, ignore_errors=True)
        return _command(self.scratch, *JAXWIR, "index", folder, f"--index={self.index}", f"--run={self.run.path}")

    def indexing(self, step: int) -> Result:
        (folder, count), weights = self._share(step), self.scratch / "weights.npz"
        np.savez(weights, **self.run.weights())  # type: ignore[arg-type]
        script = sys.executable, "-m", "benchmarks.twin_index", folder, weights, self.run.config["data"]["image_size"]
        theirs = functools.partial(_command, self.scratch, *script, self.scratch / "vectors.npz")
        peak_mb = self._index(folder) if self.size.is_full else None  # it also warms the compilation cache
        ours, peers = functools.partial(self._index, folder), {"PyTorch eager, bfloat16, DataLoader": theirs}
        return race(ours, peers, self.size.rounds, images=count, ours_peak_mb=peak_mb)

    def reading(self, step: int) -> Result:
        """A data set of class folders, from its files to arrays. jaxwir also hashes the images and splits them."""
        (folder, count), side = self._share(step), 48

        def ours() -> None:
            with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, XDG_CACHE_HOME=cache):
                sources.load(str(folder), side)

        def theirs() -> None:
            torch.cat(
                list(torch.utils.data.DataLoader(Folder(str(folder), side), 128, num_workers=os.cpu_count() or 1))
            )

        return race(ours, {"PyTorch DataLoader": theirs}, self.size.rounds, images=count)

    def serving(self) -> Result:
        """From many clients, with one client's figures inside."""
        bodies, size = [file.read_bytes() for file in self.files[:: max(len(self.files) // 1000, 1)]], self.size
        if not (self.index.exists() and len(jaxwir.open_index(self.index)) == len(self.files)):
            self._index(self.folder)
        twin = sys.executable, "-m", "benchmarks.twin_server", self.index
        kinds = {"PyTorch eager, unbatched": ["--threads=1"]}
        for threads, search in ((1, "torch"), (1, "faiss"), (2, "torch")) if size.is_full else ():
            flags = ["--compiled", f"--threads={threads}", f"--search={search}"]
            for batching, more in (("batched", ["--batched"]), ("unbatched", [])):
                kinds[f"PyTorch compiled, {batching}, {threads} threads, {search} search"] = flags + more
        with contextlib.ExitStack() as stack:
            urls = {"ours": stack.enter_context(_serving(*JAXWIR, "serve", self.index, "--port=0"))}
            urls |= {name: stack.enter_context(_serving(*twin, *flags)) for name, flags in kinds.items()}
            alone = _race_servers(urls, bodies, max(size.requests // 10, 1), 1, size.rounds)
            return _race_servers(urls, bodies, size.requests, CLIENTS, size.rounds) | {"one_client": alone}


def _race_servers(urls: dict[str, str], bodies: Sequence[bytes], count: int, clients: int, rounds: int) -> Result:
    seen: dict[str, list] = {name: [] for name in urls}

    def post(name: str) -> None:
        seen[name].append(load.post_all(urls[name], bodies, count, clients))

    for url in urls.values():
        load.post_all(url, bodies, max(count // 10, 1), clients)
    peers = {name: functools.partial(post, name) for name in urls}
    result = race(peers.pop("ours"), peers, rounds)
    answers = {name: load.answers([one for round_, _ in seen[name] for one in round_]) for name in urls}
    labels = {name: np.array([answer and answer["label"] for answer in found]) for name, found in answers.items()}
    return result | {
        "requests": count,
        "errors": {name: found.count(None) for name, found in answers.items()},
        "p95_s": {name: float(np.percentile([times for _, times in seen[name]], 95)) for name in urls},
        "same_labels": float(np.mean(labels["ours"] == labels[result["peer"]])),
    }


def cases(options: Options) -> Cases:
    bench, size = Bench(options), SIZES[options.size]
    found: Cases = {
        "mec_train_paper": lambda: _train(options, "paper"),
        "mec_embed_many": lambda: bench.embed(size.embedded, 1),
        "mec_search_one": lambda: _search(size, 1),
        "mec_search_256": lambda: _search(size, 256),
        "mec_index_all": lambda: bench.indexing(1),
        "mec_serve": bench.serving,
    }
    more: Cases = {
        "mec_train_fast": lambda: _train(options, "fast"),
        "mec_embed_one": lambda: bench.embed(1, 500),
        "mec_embed_resnet": lambda: _embed_resnet(options),
        "mec_index_tenth": lambda: bench.indexing(10),
        "data_tenth": lambda: bench.reading(10),
        "data_all": lambda: bench.reading(1),
    }
    return found | more if size.is_full else found
