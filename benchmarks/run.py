"""Time jaxwir beside PyTorch on one device.

    python benchmarks/run.py [--only=PREFIX,...] [--json=FILE]

docs/benchmarks.md gives the method and the results.
"""

import argparse
import dataclasses
import json
import os
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave GPU memory for the peer
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")  # so that first calls are cold ones, in workers too
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from jaxwir.runtime import allocator

if __name__ == "__main__":
    allocator.restart_with_huge_pages()  # as the command line does; the peer shares them

import jax
import torch

from benchmarks import breadth, channel, commands, e2e, limits, mec, peer, study, uav
from benchmarks.timing import Cases, Options, Result, hold_device
from jaxwir.runs.workdir import Workdir
from jaxwir.runtime import devices


def _cases(options: Options) -> Cases:
    modules = e2e, uav, mec, study, channel, breadth, commands
    return {name: case for module in modules for name, case in module.cases(options).items()}


def _line(result: Result) -> str:
    ours_s, peer_s = result["ours_s"], result["peer_s"]
    against = f" against {peer_s:.3g} s, {peer_s / ours_s:.2f}x ({result['peer']})" if peer_s else ""
    limit = f"; limit {result['limit_s']:.3g} s" if "limit_s" in result else ""
    first = f"; cold {result['first_s']['ours']:.3g} s" if "first_s" in result else ""
    return f"{result['case']}: {ours_s:.3g} s{against}{limit}{first}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="run the cases whose names start with one of these")
    parser.add_argument("--list", action="store_true", help="print the cases' names, and run none")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument("--trace", type=Path, help="write a profile of jaxwir's side of each case under this folder")
    parser.add_argument(
        "--size",
        choices=("cpu", "accelerator", "tiny"),
        default="cpu" if peer.DEVICE.type == "cpu" else "accelerator",
        help="default: by the device; tiny only checks that it runs",
    )
    parser.add_argument(
        "--parallel",
        action=argparse.BooleanOptionalAction,
        default=peer.DEVICE.type != "cpu",
        help="compile a case's sides at once, each in its own process (default: on a GPU)",
    )
    parser.add_argument("--run", help="a uav or mec workdir, whose weights replace random ones in its system's cases")
    parser.add_argument("--images", help="a folder that mec's cases index and post, in place of made-up pictures")
    return parser.parse_args()


def main(scratch: Path) -> None:
    args = _arguments()
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "inductor"))  # the peer starts cold too
    runs = {Workdir(args.run).read()["config"]["system"]: args.run} if args.run else {}
    options = Options(args.size, args.parallel, scratch, runs, args.images, None)
    cases = _cases(options)
    if not (chosen := [name for name in cases if name.startswith(tuple(args.only.split(",")))]):
        raise SystemExit(f"no case starts with {args.only!r}; --list prints them")
    if args.list:
        print(*chosen, sep="\n")
        return

    devices.prepare()
    if jax.default_backend() != {"cuda": "gpu", "cpu": "cpu"}[peer.DEVICE.type]:
        raise SystemExit(f"JAX runs on {jax.default_backend()} but PyTorch on {peer.DEVICE}, which is no fair race")
    if jax.default_backend() != "cpu" and jax.device_count() > 1:
        raise SystemExit("the peer uses one GPU; set CUDA_VISIBLE_DEVICES to one")
    machine = f"jax {jax.__version__}, torch {torch.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}"
    hold_device(alone=False)
    results: list[Result] = []
    for name in chosen:
        own = _cases(dataclasses.replace(options, trace=args.trace / name)) if args.trace else cases
        result = {"case": name, **own[name](), "machine": machine, **(rates := limits.rates(args.size))}
        if not results:
            print(f"{machine}; {rates['flop_per_s'] / 1e9:,.0f} GFLOP/s, {rates['bytes_per_s'] / 1e9:,.0f} GB/s")
        if "flop" in result:
            result["limit_s"] = limits.least_s(result["flop"], result["bytes"], args.size)
        results.append(result)
        print(_line(result), flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=2) + "\n")
        jax.clear_caches()
        torch.compiler.reset()
        hold_device(alone=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
