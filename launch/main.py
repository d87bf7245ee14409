"""The `jaxwir-launch` command."""

import argparse
import math
import shlex
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import jaxwir
from jaxwir.cli.program import Program
from jaxwir.errors import JaxwirError
from jaxwir.io import buckets, files, progress

from . import job as jobs
from . import machines
from .shipment import Shipment
from .watching import Watcher

MOST_HOURS = 720
CLOUD_PYTHON = "3.14"
_OF_SLURM, _OF_THE_CLOUD = ["nodes", "gpus"], ["project", "zone", "spot"]


def _place(args: argparse.Namespace) -> dict:
    """The job's fields that depend on the kind of machine, once the flags are known to fit it."""
    on_slurm = args.machine == machines.SLURM
    own, foreign = (_OF_SLURM, _OF_THE_CLOUD) if on_slurm else (_OF_THE_CLOUD, _OF_SLURM)
    if given := [name for name in foreign if getattr(args, name) is not None]:
        raise JaxwirError(f"--{given[0]} does not apply to --machine={args.machine}")
    fields = {name: value for name in own if (value := getattr(args, name)) is not None}
    if on_slurm:
        if fields.get("nodes", 1) < 1 or fields.get("gpus", 0) < 0:
            raise JaxwirError("--nodes must be 1 or more, and --gpus 0 or more")
        workdir = files.local(args.workdir, "a Slurm job's workdir")
        return fields | {"workdir": str(workdir), "python": sys.executable, "folder": str(Path.cwd())}
    if not (args.project and args.zone and buckets.is_bucket(args.workdir)):
        raise JaxwirError("a cloud machine needs --project, --zone, and a --workdir=gs://BUCKET/FOLDER")
    return fields | {"workdir": buckets.checked(args.workdir), "python": CLOUD_PYTHON}


def _arguments(args: argparse.Namespace, settings: dict, shipment: Shipment, snapshot: str) -> list[str]:
    """The training command's flags, with every local file that it names added to the shipment."""
    from jaxwir import config
    from jaxwir.data import sources

    (file, preset), fields = config.split_name(args.config), dict(args.fields)
    if Path(file).expanduser().is_file():
        file = snapshot + shipment.include(file)
    for name in args.include:
        shipment.include(name)
    if not snapshot:  # a cluster sees the user's own disk
        if sources.is_path(settings["data"]["source"]):
            fields["data.source"] = shipment.include_data(sources.absolute(settings["data"]["source"]))
        for name, weights in settings.get("pretrained", {}).items():
            if weights and not weights.startswith("hf:"):
                fields[f"pretrained.{name}"] = settings["pretrained"][name] = shipment.include(weights)
    return [f"--config={file}{f':{preset}' * bool(preset)}", *(f"--config.{k}={value}" for k, value in fields.items())]


def _rehearse(settings: dict, workdir: str) -> None:
    """Find on this machine's CPU, and for nothing, every mistake that shapes can show."""
    import jax

    jax.config.update("jax_platforms", "cpu")
    jaxwir.dry_run(settings, workdir)


def _require_shared_batches(settings: dict, devices: int) -> None:
    for name, stage in settings["stages"].items():
        if stage["epochs"] and (size := stage["batch_size"]) % devices:
            remedy = f"try --config.stages.{name}.batch_size={-(-size // devices) * devices}"
            raise JaxwirError(f"a batch of {size} cannot be shared by this machine's {devices} devices; {remedy}")


def _up(args: argparse.Namespace) -> None:
    from jaxwir import config

    if not 0 < args.max_hours <= MOST_HOURS:
        raise JaxwirError(f"--max_hours must be above 0 and at most {MOST_HOURS}, not {args.max_hours}")
    if odd := [flag for flag in args.flag if not flag.startswith("--")]:
        raise JaxwirError(f"--flag takes one long flag with its value, such as --flag=--partition=gpu, not {odd[0]!r}")
    arguments = list[str]()
    common = {"machine": args.machine, "started": int(time.time()), "most_s": math.ceil(3600 * args.max_hours)}
    job = jobs.Job(arguments=arguments, flags=args.flag, **common, **_place(args))
    machine, settings = machines.of(job), config.check(config.load_config(args.config, args.fields))
    _require_shared_batches(settings, machine.batch_multiple)
    creation, shipment = machine.creation(machine.template), Shipment()
    snapshot = f"{job.records}/work/" * machine.requeues
    arguments += [*_arguments(args, settings, shipment, snapshot), f"--workdir={job.workdir}"]
    own = [name for name in shipment.contents if not name.startswith("site/")]
    contents = f"jaxwir and your files ({len(own):,}), {shipment.size / 1e6:,.1f} MB in all, to {job.records}"

    if args.dry_run:
        with tempfile.TemporaryDirectory() as empty:
            _rehearse(settings, empty)
        listed = [f"#   {progress.printable(name)}" for name in own if not name.startswith("data/")]
        print(f"# sends {contents}", *listed, shlex.join(creation), "# and at the end:", sep="\n")
        print(shlex.join(machine.deletion()), f"# where {machine.template} is:", machine.script(), sep="\n")
        return
    if earlier := jobs.latest(job.workdir):
        if machines.of(earlier).state() in ("waiting", "running"):
            raise JaxwirError(f"{job.workdir} already has a machine; use `watch`, `status` or `down`")
        machines.of(earlier).delete()
    _rehearse(settings, job.workdir)
    progress.say(f"sending {contents}")
    if machine.requeues:
        shipment.copy(files.place(job.records))
    else:
        shipment.upload(files.place(job.records), str(machine.variables()["platform"]))
    job.save()
    machine.create()
    progress.say(f"{job.name} is asked for, with a cap of {args.max_hours:g} hours")
    if not (args.detach or machine.requeues):
        _follow(job)


def _job(args: argparse.Namespace) -> jobs.Job:
    if job := jobs.latest(args.workdir):
        return job
    raise JaxwirError(f"nothing was launched for {args.workdir}")


def _follow(job: jobs.Job) -> None:
    Watcher(machines.of(job)).watch()
    print(f"finished, and no machine is left; report: {job.workdir}/report.html")


def _watch(args: argparse.Namespace) -> None:
    _follow(_job(args))


def _status(args: argparse.Namespace) -> None:
    job = _job(args)
    machine = machines.of(job)
    state, outcome = machine.state(), job.outcome()
    is_alive = state in ("waiting", "running")
    if is_alive and (machine.requeues or not outcome):
        outcome = "under way" if job.logs() else "not started, or not yet logging"
    print(f"machine: {job.name} ({job.machine}) is {state}\njob: {outcome or 'cut short; `up` resumes it'}")
    if is_alive and not machine.requeues:
        print(f"time cap: {max(job.seconds_left, 0) / 3600:.1f} hours from now")


def _logs(args: argparse.Namespace) -> None:
    Watcher(machines.of(_job(args))).show_logs()


def _down(args: argparse.Namespace) -> None:
    machine = machines.of(job := _job(args))
    if args.dry_run:
        print(shlex.join(machine.deletion()))
        return
    if not job.outcome():
        job.stop()  # first, or a watcher would replace the machine
    machine.delete()
    print(f"{job.name} is deleted; {job.workdir} is kept")


def main(argv: Sequence[str] | None = None) -> int:
    program = Program(
        "jaxwir-launch",
        "Train any config on a Cloud TPU, a GPU VM or Slurm.",
        interrupted="a machine that was asked for goes on to its time cap; use `watch`, `status` or `down`",
        default_verb="",
    )
    fields = "--config.", "--config.FIELD=VALUE changes a field, as in training."
    up = program.verb(_up, "send the code, start a machine, and watch it; the same command resumes", *fields)
    up.add_argument("--machine", required=True, help="slurm, a TPU slice (v5litepod-16) or a VM (ct6e-standard-4t)")
    up.add_argument("--workdir", required=True, help="gs://BUCKET/FOLDER, or for Slurm a folder that all nodes see")
    up.add_argument("--config", default="configs/e2e.py", help="FILE or FILE:PRESET (default: %(default)s)")
    up.add_argument("--max_hours", type=float, default=4.0, help="the time cap (default: %(default)s)")
    up.add_argument("--project", help="cloud: the project that pays")
    up.add_argument("--zone", help="cloud: such as us-east5-b")
    up.add_argument("--spot", action="store_true", default=None, help="cloud: a cheaper machine that can be pre-empted")
    up.add_argument("--nodes", type=int, help="Slurm: the number of nodes (default: 1)")
    up.add_argument("--gpus", type=int, help="Slurm: GPUs on each node, or 0 to train on CPUs (default: 1)")
    up.add_argument("--flag", action="append", default=[], help="one more flag for gcloud or sbatch; may be repeated")
    up.add_argument("--include", action="append", default=[], help="one more file or folder to send; may be repeated")
    up.add_argument("--detach", action="store_true", help="cloud: return at once; only `watch` replaces a lost machine")
    down = program.verb(_down, "delete the machine, and keep the workdir")
    for each in (up, down):
        each.add_argument("--dry_run", action="store_true", help="print the commands, and run none")
    for each in (
        program.verb(_watch, "print the log, replace a lost machine, and delete the last one"),
        program.verb(_status, "say what the machine and the job are doing"),
        program.verb(_logs, "print the log so far"),
        down,
    ):
        each.add_argument("workdir", help="as given to `up`")
    return program.run(argv)
