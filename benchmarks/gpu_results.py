"""Every GPU figure, in pieces of under ten minutes each. The same command goes on where it stopped.

    python benchmarks/gpu_results.py [--out=FOLDER] [--pieces=N] [--jobs=N] [--only=PREFIX,...] [--data=SOURCE]

This process never opens the GPU. It ends by writing `results.md` in the folder.
"""

import argparse
import contextlib
import csv
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

PIECE_S = 570
_RUN = sys.executable, str(Path(__file__).with_name("run.py"))
_JAXWIR = sys.executable, "-m", "jaxwir.main"
_BENCHMARKS = "infer,sweep,train,uav,mec_train,mec_embed,mec_search,study,channel,breadth"
_ACCURACY = {"accuracy_fast": "e2e:fast", "accuracy_fast_warm": "e2e:fast", "accuracy_lean": "e2e:lean"}
_TARGETS = {  # in the order in which they are taken
    "train": "2x",
    "accuracy_fast": "80% and 95% at 0.6 GMAC; 150 s cold, 60 s warm",
    "infer": "2x",
    "sweep_test_set_paper": "1 s",
    "sweep_test_set_fast": "0.5 s",
    "uav_update_paper": "2x",
}
_TINY = {"data.image_size": 8, "backbone.widths": 8, "backbone.residuals": 1, "backbone.stem_width": 8}
_TINY |= {"cut": 2, "stages.backbone.epochs": 0, "stages.codec.epochs": 1, "stages.joint.epochs": 0}


def _finishes(words: Sequence[object], cache: Path, limit_s: float) -> bool:
    """Whether the command ended in time. What it compiled stays in the cache, so that the next try gets further."""
    caches = {"JAX_COMPILATION_CACHE_DIR": str(cache / "jax"), "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
    environment = os.environ | caches | {"JAX_ENABLE_COMPILATION_CACHE": "true"}
    with subprocess.Popen([*map(str, words)], env=environment, start_new_session=True) as process:
        try:
            if process.wait(limit_s):
                raise SystemExit(f"this failed: {' '.join(map(str, words))}")
        except subprocess.TimeoutExpired:
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
    return True


def _accuracy(run: Path) -> dict[str, Any]:
    with (run / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if row["scheme"] == "e2e" and float(row["snr_db"]) == 20)
    config = json.loads((run / "run.json").read_text())["config"]
    cuts = json.loads(subprocess.check_output([*_JAXWIR, "profile", run, "--json"]))
    found = {name: float(row[name]) for name in ("top1", "top5")}
    return found | {"symbols": config["symbols"], "device_gmac": cuts[config["cut"] - 1]["device_macs"] / 1e9}


def _advance(name: str, args: argparse.Namespace) -> None:
    """One try at a piece. Its folder holds each try's seconds, and the result once it is whole."""
    folder = args.out / name
    folder.mkdir(parents=True, exist_ok=True)
    if name in _ACCURACY:
        fields = {"data.source": args.data} | (_TINY if args.size == "tiny" else {})
        flags = [f"--config.{field}={value}" for field, value in fields.items()]
        words = [*_JAXWIR, f"--config={_ACCURACY[name]}", f"--workdir={folder / 'run'}", *flags]
    else:
        words = [*_RUN, f"--only={name}", f"--size={args.size}", f"--json={folder / 'race.json'}", f"--trace={folder}"]
    start = time.monotonic()
    finished = _finishes(words, args.out / name.removesuffix("_warm") / "cache", args.piece_s)
    with (folder / "tries.txt").open("a") as tries:
        print(round(time.monotonic() - start, 1), file=tries)
    if finished:
        found = _accuracy(folder / "run") if name in _ACCURACY else json.loads((folder / "race.json").read_text())[0]
        tries_s = [float(line) for line in (folder / "tries.txt").read_text().split()]
        (folder / "result.json").write_text(json.dumps(found | {"tries_s": tries_s}, indent=2) + "\n")


def _measured(result: dict[str, Any]) -> str:
    if "top1" in result:
        scores = f"{result['top1']:.1%} top-1 and {result['top5']:.1%} top-5 at 20 dB"
        return f"{scores}, B = {result['symbols']}, {result['device_gmac']:.3f} GMAC, {sum(result['tries_s']):.0f} s"
    peers = (f"{taken / result['ours_s']:.2f}x {form}" for form, taken in result["forms_s"].items())
    return "; ".join([f"{result['ours_s']:.3g} s", *peers])


def _table(names: Sequence[str], out: Path) -> Iterator[str]:
    yield from ("| Piece | Target | Measured | Tries |", "|---|---|---|---|")
    for name in names:
        target = next((target for prefix, target in _TARGETS.items() if name.startswith(prefix)), "")
        result = json.loads(path.read_text()) if (path := out / name / "result.json").exists() else None
        found = f"{_measured(result)} | {len(result['tries_s'])}" if result else "not measured | "
        yield f"| {name} | {target} | {found} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"), help="default: %(default)s")
    parser.add_argument("--pieces", type=int, help="stop after this many (default: one try at each that is left)")
    parser.add_argument("--jobs", type=int, default=1, help="benchmarks that compile at once; each is timed alone")
    parser.add_argument("--only", default="", help="the pieces whose names start with one of these")
    parser.add_argument("--data", default="tfds:cifar100", help="where CIFAR-100 is (default: %(default)s)")
    parser.add_argument("--piece_s", type=float, default=PIECE_S, help="a try's time limit (default: %(default)s)")
    parser.add_argument(
        "--size", choices=("accelerator", "tiny"), default="accelerator", help="tiny rehearses on a CPU"
    )
    args = parser.parse_args()
    args.out = args.out.absolute() / args.size if args.size == "tiny" else args.out.absolute()
    if args.size != "tiny":
        os.environ["JAXWIR_PLATFORM"] = "gpu"  # or a CPU's figures could pass for a GPU's
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    os.environ["BENCHMARK_LOCK"] = str(args.out / "lock")

    args.out.mkdir(parents=True, exist_ok=True)
    listed = subprocess.check_output([*_RUN, "--list", f"--only={_BENCHMARKS}", f"--size={args.size}"], text=True)
    names = sorted([*listed.split(), *_ACCURACY], key=lambda name: [not name.startswith(one) for one in _TARGETS])
    wanted = (name for name in names if name.startswith(tuple(args.only.split(","))))
    try:
        left = [name for name in wanted if not (args.out / name / "result.json").exists()][: args.pieces]
        for is_a_run, group in itertools.groupby(left, _ACCURACY.__contains__):  # a run's time includes its compiling
            with ThreadPoolExecutor(1 if is_a_run else args.jobs) as pool:
                list(pool.map(lambda name: _advance(name, args), group))
    finally:
        (args.out / "results.md").write_text(table := "\n".join(_table(names, args.out)) + "\n")
        print(table)


if __name__ == "__main__":
    main()
