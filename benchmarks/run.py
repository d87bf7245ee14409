"""Time jaxwir beside PyTorch on one device.

    python benchmarks/run.py [--only=PREFIX] [--json=FILE]

docs/benchmarks.md gives the method and the results.
"""

import argparse
import functools
import json
import os
import sys
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leave GPU memory for the peer
os.environ.update(JAX_ENABLE_COMPILATION_CACHE="false")  # so that our compile times are cold ones, in workers too
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import jax
import torch

from benchmarks import channel, e2e, mec, peer, study, uav
from benchmarks.timing import Result
from jaxwir import devices
from jaxwir.workdir import Workdir


def _line(result: Result) -> str:
    ours_s, peer_s = result["ours_s"], result["peer_s"]
    against = f" against {peer_s:.3f} s, {peer_s / ours_s:.2f}x ({result['peer']})" if peer_s else ""
    return f"{result['case']}: {ours_s:.3f} s{against}"


def main() -> None:
    names = [*e2e.CASES, *uav.CASES, *mec.CASES, *study.CASES, *channel.CASES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help=f"run the cases that start with this: {', '.join(names)}")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    parser.add_argument(
        "--size", choices=("cpu", "accelerator", "tiny"), help="default: by the device; tiny only checks that it runs"
    )
    parser.add_argument(
        "--parallel",
        action=argparse.BooleanOptionalAction,
        default=peer.DEVICE.type != "cpu",
        help="compile every side at once, each in its own process, and then race (default: on a GPU)",
    )
    parser.add_argument("--run", help="a uav or mec workdir, whose weights replace random ones in its system's cases")
    parser.add_argument("--images", help="a folder that mec's cases index and post, in place of made-up pictures")
    args = parser.parse_args()
    chosen = [name for name in names if name.startswith(args.only) or args.only.startswith(name)]
    if not chosen:
        parser.error(f"no case starts with {args.only!r}")

    devices.prepare()
    if jax.default_backend() != {"cuda": "gpu", "cpu": "cpu"}[peer.DEVICE.type]:
        parser.error(f"JAX runs on {jax.default_backend()} but PyTorch on {peer.DEVICE}, which is no fair race")
    if jax.default_backend() != "cpu" and jax.device_count() > 1:
        parser.error("the peer uses one GPU; set CUDA_VISIBLE_DEVICES to one")
    print(f"jax {jax.__version__}, torch {torch.__version__}, {jax.device_count()} x {jax.devices()[0].device_kind}")
    size, results = args.size or ("cpu" if peer.DEVICE.type == "cpu" else "accelerator"), []
    trained = {Workdir(args.run).read()["config"]["system"]: args.run} if args.run else {}
    for own, run in (
        (e2e.CASES, e2e.run),
        (uav.CASES, functools.partial(uav.run, trained=trained.get("uav"))),
        (mec.CASES, functools.partial(mec.run, trained=trained.get("mec"), images=args.images)),
        (study.CASES, study.run),
        (channel.CASES, channel.run),
    ):
        cases = [name for name in own if name in chosen]
        for result in run(cases, size, parallel=args.parallel) if cases else ():
            results.append(result)
            print(_line(result), flush=True)
            if args.json:
                args.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
