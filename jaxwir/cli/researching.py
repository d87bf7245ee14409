"""The verbs that make and measure runs: train, sweep, predict, report and profile."""

import argparse
import json
from collections.abc import Callable
from inspect import signature
from typing import Any

import jaxwir
from jaxwir.cli import AddVerb
from jaxwir.errors import JaxwirError

_FEW_PICTURES = 32


def _config(args: argparse.Namespace) -> Any:
    from jaxwir import config

    return config.check(jaxwir.load_config(args.config, args.fields))  # fails before JAX is imported


def _print_once(*paragraphs: object) -> None:
    """On several hosts, only the first prints."""
    from jaxwir.runtime import hosts

    if hosts.is_first():
        print(*paragraphs, sep="\n\n")


def _train(args: argparse.Namespace) -> None:
    config = _config(args)
    jaxwir.tune()
    if args.dry_run:
        print(*jaxwir.dry_run(config, args.workdir), sep="\n")
        return
    from jaxwir.runs import page

    run = jaxwir.run(config, args.workdir)
    _print_once(*page.summaries(run.path), f"report: {run.path / 'report.html'}")


def _options(args: argparse.Namespace, run: Any, method: Callable, *names: str) -> dict[str, Any]:
    """The flags that were given, as arguments of a run's method. Those of another system are refused."""
    channel = args.fields | ({"name": args.channel} if args.channel else {})
    flags = {name: getattr(args, name) for name in ("snr_db", "gain_db", *names)} | {"channel": channel or None}
    given, known = {name: value for name, value in flags.items() if value is not None}, signature(method).parameters
    if foreign := sorted(given.keys() - known.keys()):
        own = ", ".join(f"--{name}" for name in flags if name in known) or "no such flag"
        raise JaxwirError(f"--{foreign[0]} does not apply to the {run.config['system']} system, which takes {own}")
    return given


def _sweep(args: argparse.Namespace) -> None:
    from jaxwir.io import files
    from jaxwir.report import results
    from jaxwir.runs import page
    from jaxwir.runtime import hosts

    jaxwir.tune()
    run = jaxwir.open_run(args.run)
    options = _options(args, run, run.sweep, "draws", "estimator", "budgets", "split", "data")
    rows = run.sweep(save=not args.out, **options)
    if args.out:
        hosts.lead(lambda: results.write(files.place(args.out), rows))
    _print_once(*page.summary(run.path, rows), f"results: {args.out or run.path / 'results.csv'}")


def _predict(args: argparse.Namespace) -> None:
    import numpy as np

    from jaxwir import backends
    from jaxwir.data import images

    jaxwir.tune()
    run = jaxwir.open_run(args.run)
    options = _options(args, run, run.predict, "seed")
    pixels, faults = images.load_all(args.images, run.config["data"]["image_size"])
    records: list[dict[str, Any]] = []
    if pixels:
        # The CPU's own layers take over twice as long to trace and compile, which a few pictures do not repay.
        with backends.using("accelerator" if len(pixels) <= _FEW_PICTURES else backends.current()):
            found = run.predict(np.stack(list(pixels.values())), **options)
        for row, index in enumerate(pixels):
            chances = found.probabilities[row]
            best = (-chances).argsort(kind="stable")[:5]
            top = [{"label": run.classes[i], "probability": round(float(chances[i]), 4)} for i in best]
            sent = {name: getattr(found, name)[row].tolist() for name in found._fields[2:]}
            records.append({"path": args.images[index], "label": top[0]["label"], "top": top, **sent})
    if args.json:
        print(json.dumps(records, indent=2))
    else:
        for record in records:
            print(f"{record['path']}:", ", ".join(f"{c['label']} ({c['probability']:.1%})" for c in record["top"]))
            if "mask" in record:
                grid = "/".join("".join(".#"[sent] for sent in line) for line in record["mask"])
                print("  blocks: {blocks} ({0}), bits: {bits:,}, latency: {latency_s:.4g} s".format(grid, **record))
    if faults:
        raise JaxwirError(f"cannot read {'; '.join(faults)}")


def _report(args: argparse.Namespace) -> None:
    from jaxwir.runs import page

    path = page.write_report(args.runs, args.out)
    print(*page.summaries(args.runs), f"report: {path}", sep="\n\n")


def _profile_on_target(config: Any, classes: int, target: str, *, as_json: bool) -> None:
    import jax

    from jaxwir.report.tables import Table
    from jaxwir.runtime import targets

    jax.config.update("jax_platforms", "cpu")  # or the CUDA plugin looks for a GPU, and complains
    costs = jaxwir.profile(config, classes, target=target)
    if as_json:
        print(json.dumps([{k: v for k, v in c._asdict().items() if k != "memory_bytes"} for c in costs], indent=2))
        return
    card = targets.TARGETS[target]
    room = targets.ALLOCATED_SHARE * card.memory_bytes
    header = ["program", "launches", "moved (GB)", "scratch (GB)", "memory (GB)", "fits", "compiling (CPU s)"]
    rows = [
        [
            c.program,
            f"{c.launches:,}",
            *(f"{size / 1e9:,.2f}" for size in (c.bytes, c.scratch_bytes, c.memory_bytes)),
            "yes" if c.memory_bytes <= 0.75 * room else "if the data is small" if c.memory_bytes <= room else "no",
            f"{c.compile_s:.0f}",
        ]
        for c in costs
    ]
    print(
        Table(f"{config['name']}: one step of each stage and one batch of the sweep, on an {card.title}", header, rows)
    )
    print(f"\nJAX takes {room / 1e9:.0f} GB of the card, and the training images may fill a quarter of that.")
    print("These are counts from the compiled programs, not times.")


def _profile(args: argparse.Namespace) -> None:
    from jaxwir.report.tables import Table
    from jaxwir.runs.workdir import Workdir

    if args.run and args.fields:
        raise JaxwirError("profile takes a run, or a config with --config.FIELD flags, but not both")
    manifest = Workdir(args.run).read() if args.run else None
    config = manifest["config"] if manifest else _config(args)
    classes = len(manifest["data"]["classes"]) if manifest else args.classes
    if args.target is not None:
        _profile_on_target(config, classes, args.target, as_json=args.json)
        return
    jaxwir.tune()
    cuts = jaxwir.profile(config, classes)
    if args.json:
        print(json.dumps([cut._asdict() for cut in cuts], indent=2))
        return
    if config["system"] == "study":
        from jaxwir.study.report.curves import cost_table

        print(cost_table(config["name"], cuts) if cuts else "table.schemes is empty")
        return
    header = ["cut", "features", "device MACs", "device parameters", "server MACs", "server parameters"]
    rows = [
        ["* " * (c.cut == config["cut"]) + str(c.cut), "x".join(map(str, c.features)), *(f"{n:,}" for n in c[2:])]
        for c in cuts
    ]
    title = f"{config['name']}: one image, B = {config['symbols']}, {classes} classes; * is the config's cut"
    print(Table(title, header, rows))


def add(verb: AddVerb) -> None:
    fields = "--config.", "--config.FIELD=VALUE changes a field, such as --config.data.source=tfds:cifar100."
    options = "--channel.", "--channel.OPTION=VALUE changes an option of the channel, such as --channel.k_factor=4."
    train = verb(_train, "train a system or a study, sweep it and report; the same command resumes", *fields)
    sweep = verb(_sweep, "measure a run's accuracy at a list of SNRs or gains, or its retrieval", *options)
    predict = verb(_predict, "send pictures through a run's device, channel and server", *options)
    report = verb(_report, "write the figures and report.html of one run, or compare several")
    profile = verb(_profile, "count MACs and parameters at every cut, or what a run costs a --target", *fields)

    for each in (train, profile):
        each.add_argument(
            "--config", default="configs/e2e.py", help="FILE, FILE:PRESET or WORKDIR/run.json (default: %(default)s)"
        )
    for each in (sweep, predict):
        each.add_argument("run", help="a run's workdir")
        each.add_argument("--channel", help="e2e: awgn, rayleigh, rician, ofdm or module:function (default: its own)")
    for each in (predict, profile):
        each.add_argument("--json", action="store_true", help="print JSON")
    train.add_argument("--workdir", help="the run's folder (default: runs/NAME, from the config's name)")
    train.add_argument("--dry_run", action="store_true", help="check the config, list the work, and write nothing")
    sweep.add_argument("--snr_db", help="e2e: such as 10, 0,5,10 or -5:25:1; a range includes both ends")
    sweep.add_argument("--draws", type=int, help="e2e: the precision, as channel draws for each image and SNR")
    sweep.add_argument("--estimator", help="e2e: auto, or draw to rule out the weighted-AWGN estimator")
    sweep.add_argument("--gain_db", help="uav: such as 0, -30,0,30 or -30:30:5")
    sweep.add_argument("--budgets", help="uav: fixed block counts to compare the policies at, such as 1,2,4")
    sweep.add_argument("--split", default="test", help="test or validation (default: %(default)s)")
    sweep.add_argument("--data", help="where the run's data is now, if it has moved")
    sweep.add_argument("--out", help="write the rows to this CSV file, and leave the run as it is")
    predict.add_argument("images", nargs="+", help="image files")
    predict.add_argument("--snr_db", help="e2e: the mean SNR (default: 20)")
    predict.add_argument("--gain_db", help="uav: the channel's gain (default: 0)")
    predict.add_argument("--seed", type=int, help="e2e: picks the fade and the noise (default: 0)")
    report.add_argument("runs", nargs="+", help="workdirs")
    report.add_argument("--out", help="a folder (default: the run's own, or `comparison` beside the first run)")
    profile.add_argument("run", nargs="?", help="a workdir, in place of --config")
    profile.add_argument("--classes", type=int, default=100, help="with --config (default: %(default)s)")
    profile.add_argument("--target", help="h100: compile each stage and the sweep for it, with no GPU, and count them")
