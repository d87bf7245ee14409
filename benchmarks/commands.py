"""The verbs, from the start of the process to its end: cold, with an empty compilation cache, and then warm."""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

import jaxwir
from benchmarks.timing import Cases, Options, Result, race, seconds

ROOT = Path(__file__).resolve().parents[1]
JAXWIR = sys.executable, "-m", "jaxwir.main"

Words = Callable[[int], Sequence[object]]
"""A command's words at its n-th run."""


def environment(cache: Path) -> dict[str, str]:
    """A user's, with this folder for what jaxwir caches."""
    own = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    return own | {"XDG_CACHE_HOME": str(cache)}


def _run(words: Sequence[object], cache: Path, status: int = 0) -> None:
    done = subprocess.run([*map(str, words)], cwd=ROOT, env=environment(cache), capture_output=True, text=True)
    if done.returncode != status:
        raise SystemExit(f"{words} ended with status {done.returncode}: {done.stderr}")


class Bench:
    def __init__(self, options: Options) -> None:
        self.options, self.picture = options, options.scratch / "picture.png"
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), np.uint8)).save(self.picture)

    def timed(self, words: Words, theirs: Sequence[object] = (), *, rounds: int = 3, status: int = 0) -> Result:
        """`recompiled` counts the programs that the warm runs had to compile."""
        cache, numbers = Path(tempfile.mkdtemp(dir=self.options.scratch)), itertools.count()

        def ours() -> None:
            _run([*JAXWIR, *words(next(numbers))], cache, status)

        def programs() -> int:
            return len(list(cache.glob("jaxwir/compiled/*-cache")))

        cold_s, cold = seconds(ours), programs()
        peers = {"PyTorch eager, bfloat16": functools.partial(_run, theirs, cache)} if theirs else {}
        result = race(ours, peers, 1 if self.options.size == "tiny" else rounds, first_s={"ours": cold_s})
        return result | {"compiled": cold, "recompiled": programs() - cold}

    def _train(self, system: str, number: int) -> list[object]:
        other_snr = [f"--config.train_snr_db=-5:{20 - number}"] * (system == "e2e")
        return [f"--config={system}", f"--workdir={self.options.scratch / f'{system}-{number}'}", *other_snr]

    def train(self, system: str) -> Result:
        """The quick preset, and then a second run of it."""
        return self.timed(functools.partial(self._train, system), rounds=1)

    def on_quick(self, system: str, verb: str, flags: Words = lambda _: ()) -> Result:
        if not (run := self.options.scratch / f"{system}-0").exists():
            _run([*JAXWIR, *self._train(system, 0)], self.options.scratch)
        return self.timed(lambda number: [verb, run, *flags(number)], rounds=1 if verb in ("sweep", "export") else 3)

    @functools.cached_property
    def _paper(self) -> tuple[Path, list[object]]:
        """A paper-size run that was hardly trained, and the start of its twin's command."""
        folder = self.options.scratch / "paper"
        brief: dict[str, object] = {"stages.joint.epochs": 0, "stages.codec.epochs": 0.01, "sweep.snr_db": "10"}
        # Only the statistics are learned, since the first ones would let the deep network's values overflow.
        brief |= {"stages.backbone.epochs": 6, "stages.backbone.learning_rate": 0}
        images = np.random.default_rng(0).integers(0, 256, (264, 32, 32, 3), np.uint8)
        labels, data = np.arange(len(images)) % 10, folder.with_suffix(".npz")
        np.savez(data, x_train=images[64:], y_train=labels[64:], x_test=images[:64], y_test=labels[:64])
        run = jaxwir.run(jaxwir.load_config("e2e:paper", brief), folder, data=data)
        np.savez(weights := folder / "weights.npz", **run.weights())
        sizes = {"classes": 10, **{name: run.config[name] for name in ("cut", "symbols")}}
        sizes |= {name: run.config["backbone"][name] for name in ("depth", "base", "widen")}
        return folder, [sys.executable, "-m", "benchmarks.twin_command", weights, json.dumps(sizes)]

    def paper_predict(self) -> Result:
        folder, script = self._paper
        return self.timed(lambda _: ["predict", folder, self.picture], [*script, self.picture])

    def paper_sweep(self) -> Result:
        folder, script = self._paper
        words = "sweep", folder, "--snr_db=0:25:1", f"--out={folder / 'swept.csv'}"
        return self.timed(lambda _: words, [*script, folder.with_suffix(".npz")], rounds=1)


def cases(options: Options) -> Cases:
    bench = Bench(options)
    found: Cases = {
        "command_help": lambda: bench.timed(lambda _: ["--help"]),
        "command_mistake": lambda: bench.timed(lambda _: ["--config=e2e", "--config.symbls=8"], status=1),
    }
    if options.size == "tiny":
        return found
    verbs: dict[str, dict[str, Words]] = {
        "e2e": {"sweep": lambda number: [f"--snr_db={number / 2}:25:1"], "profile": lambda _: ()},
        "uav": {"sweep": lambda number: [f"--gain_db={number - 30}:30:10"]},
        "mec": {"sweep": lambda _: (), "classify": lambda _: [bench.picture]},
    }
    for system, own in verbs.items():
        own |= {"predict": lambda _: [bench.picture], "report": lambda _: ()}
        own |= {} if system == "uav" else {"export": lambda _: ()}
        found[f"command_{system}_train"] = functools.partial(bench.train, system)
        found |= {
            f"command_{system}_{verb}": functools.partial(bench.on_quick, system, verb, own[verb]) for verb in own
        }
    return found | {"command_paper_predict": bench.paper_predict, "command_paper_sweep": bench.paper_sweep}
