"""The verbs that put a model to use: index, search, classify, serve and export."""

import argparse
import contextlib
import gc
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any

import jaxwir
from jaxwir.cli import AddVerb
from jaxwir.errors import JaxwirError, suggest
from jaxwir.io import progress


def _pilot(args: argparse.Namespace) -> Any:
    if not args.pilot:
        if args.fields:
            raise JaxwirError(f"--pilot.{min(args.fields)} needs a resource, such as --pilot=local.localhost")
        return None
    kinds, options = {name: kind for name, kind in jaxwir.Pilot.__annotations__.items() if name != "resource"}, {}
    for name, text in args.fields.items():
        if name not in kinds:
            raise JaxwirError(f"a pilot has no option {name!r}; {suggest(name, kinds)}")
        try:
            options[name] = kinds[name](text)
        except ValueError:
            raise JaxwirError(f"--pilot.{name} must be of type {kinds[name].__name__}, not {text!r}") from None
    return jaxwir.Pilot(args.pilot, **options)


def _index(args: argparse.Namespace) -> None:
    jaxwir.tune()
    done = jaxwir.update_index(args.folder, args.index, run=args.run, weights=args.weights, pilot=_pilot(args))
    progress.say_skipped(done.skipped, done.path / "skipped.txt")
    changes = f"{done.embedded:,} embedded, {done.removed:,} removed, {len(done.skipped):,} skipped"
    print(f"{done.path}: {done.images:,} images indexed ({changes})")
    if done.unfinished:
        raise JaxwirError(f"the pilot did not finish {done.unfinished:,} files; the same command takes them up again")


def _search(args: argparse.Namespace) -> None:
    jaxwir.tune()
    (found,) = jaxwir.open_index(args.index, run=args.run, weights=args.weights).search(args.image, args.k)
    if args.json:
        print(json.dumps([neighbour._asdict() for neighbour in found], indent=2))
        return
    for path, score, label in found:
        print(f"{score:7.4f}  {progress.printable(path + f'  ({label})' * (label is not None))}")


def _classify(args: argparse.Namespace) -> None:
    from jaxwir.io import files, sheets
    from jaxwir.serving.pilot import Unfinished

    if args.out and Path(args.out).is_dir():
        raise JaxwirError(f"--out must be a file, but {args.out} is a folder")
    jaxwir.tune()
    labels = jaxwir.classify(args.run, args.images, pilot=_pilot(args))
    table, errors = sheets.to_csv(labels[0]._fields, labels), [label.error for label in labels if label.error]
    if args.out:
        files.write_whole(Path(args.out).expanduser(), table)
    else:
        sys.stdout.write(table)
    progress.say(f"{len(labels) - len(errors):,} files classified; {len(errors):,} have an error instead")
    if unfinished := [error for error in errors if isinstance(error, Unfinished)]:
        raise JaxwirError(f"the pilot did not finish {len(unfinished):,} files: {unfinished[0]}")
    if len(errors) == len(labels):
        raise JaxwirError(f"no file could be read: {labels[0].path}: {errors[0]}")


def _serve(args: argparse.Namespace) -> None:
    from jaxwir.runtime import devices

    devices.spare_a_core()
    jaxwir.tune()
    options = {name: getattr(args, name) for name in ("host", "port", "k", "run", "weights")}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        jaxwir.serve(args.path, token=os.environ.get("JAXWIR_TOKEN", ""), **options) as server,
        contextlib.suppress(KeyboardInterrupt),
    ):
        gc.freeze()  # or each full collection would stall the requests while it walks JAX's objects
        print(f"serving {args.path} at {server.url}", flush=True)
        server.wait()


def _export(args: argparse.Namespace) -> None:
    jaxwir.tune()
    bundle = jaxwir.export(args.run, args.out, data=args.data)
    about = bundle.manifest
    print(f"{bundle.path}: the model {about['model']}, within {about['largest_error']:.1e} of JAX")
    for form, name in (("float32", "float32"), ("packed", "8 bits")):
        top1 = (
            about["accuracy"]
            and f", top-1 {about['accuracy'][form]:.2%} of {about['accuracy']['images']:,} test images"
        )
        print(f"{about['sends']} at {name}: {about['bytes'][form]:,} bytes{top1 or ''}")


def add(verb: AddVerb) -> None:
    pilots = "--pilot.", "--pilot.OPTION=VALUE sets cores, task_cores, shard, timeout_s, queue or project."
    token = "", "With JAXWIR_TOKEN set, clients must send that token. A --host beyond loopback needs one."
    index = verb(_index, "embed a folder's images for searching; the same command updates the index", *pilots)
    search = verb(_search, "list the indexed images that are nearest to a picture")
    classify = verb(_classify, "label many images with an e2e or mec run, as CSV", *pilots)
    serve = verb(_serve, "answer pictures, features or symbols over HTTP, and show a page for phones", *token)
    export = verb(_export, "write an e2e or mec run's device and server halves as ONNX")

    index.add_argument("folder", help="flat or nested; the folder that an image is in is its label")
    index.add_argument("--index", help="the index's folder (default: indexes/NAME, from the folder's name)")
    index.add_argument("--run", help="embed with this e2e or mec run")
    index.add_argument("--weights", help="embed with this ResNet: hf:OWNER/NAME or a file (default: a ResNet-18)")
    search.add_argument("index", help="an index's folder")
    search.add_argument("image", help="an image file")
    search.add_argument("--json", action="store_true", help="print JSON")
    serve.add_argument("path", help="an index, or a run's workdir")
    serve.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    serve.add_argument("--port", type=int, default=8080, help="0 takes a free one (default: %(default)s)")
    for each in (search, serve):
        each.add_argument("--k", "-k", type=int, default=10, help="the number of neighbours (default: %(default)s)")
        each.add_argument("--run", help="where the index's run is now, if it has moved")
        each.add_argument("--weights", help="where the index's pretrained weights are now, if they have moved")
    for each in (classify, export):
        each.add_argument("run", help="a run's workdir")
    classify.add_argument("images", nargs="+", help="image files, or folders of them")
    classify.add_argument("--out", help="the CSV file (default: standard output)")
    for each in (index, classify):
        each.add_argument("--pilot", help="run as RADICAL-Pilot tasks on this resource, such as local.localhost")
    export.add_argument("--out", help="the bundle's folder (default: `bundle` in the workdir)")
    export.add_argument("--data", help="where the run's data is now, to measure the cost of 8 bits")
