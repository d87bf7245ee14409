"""The three kinds of machine, as the commands that make, query and delete them."""

import abc
import getpass
import json
import math
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from jaxwir.errors import JaxwirError

from .job import Job

State = Literal["waiting", "running", "lost", "absent"]
Flags = dict[str, str | None]

SLURM = "slurm"
POLL_S = 20.0
GRACE_S = 300
"""Google's own cap comes this long after ours, so that the log and the status are saved first."""

_DELETIONS = 10
_LARGEST_HOST = 8  # a slice of up to this size has one host
_RUNTIMES = {"v5litepod": "v2-alpha-tpuv5-lite", "v5p": "v2-alpha-tpuv5", "v6e": "v2-alpha-tpuv6e"}
_OLDER_RUNTIME = "tpu-ubuntu2204-base"
_IMAGES = {"tpu": "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e", "gpu": "ubuntu-accelerator-2404-amd64-with-nvidia-580"}
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def call(command: Sequence[str]) -> str:
    """What a command prints. No shell sees its words."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise JaxwirError(f"{command[0]} is not installed, or not on PATH") from None
    if done.returncode:
        words = " ".join(word for word in command if not word.startswith("-"))
        raise JaxwirError(f"`{words}` failed: {' '.join(done.stderr.split())}")
    return done.stdout


def _words(flags: Flags) -> list[str]:
    return [f"--{name}" if value is None else f"--{name}={value}" for name, value in flags.items()]


class Machine(abc.ABC):
    template: ClassVar[str]
    requeues: ClassVar[bool] = False
    """Whether it comes back by itself after pre-emption."""

    def __init__(self, job: Job) -> None:
        self.job = job

    @property
    def batch_multiple(self) -> int:
        """Several hosts must all share a batch. One host leaves out the devices that do not divide it."""
        return 1

    @abc.abstractmethod
    def variables(self) -> Mapping[str, str | int | Sequence[str]]:
        """What the script needs besides the job's arguments and records."""

    @abc.abstractmethod
    def creation(self, script: str) -> list[str]: ...

    @abc.abstractmethod
    def deletion(self) -> list[str]: ...

    @abc.abstractmethod
    def state(self) -> State: ...

    def script(self) -> str:
        """The template, under assignments that keep every value one word of the shell."""
        values = {"records": self.job.records, "arguments": self.job.arguments, **self.variables()}
        lines = (
            f"{name}={shlex.quote(str(value))}" if isinstance(value, str | int) else f"{name}=({shlex.join(value)})"
            for name, value in values.items()
        )
        first, rest = Path(__file__).with_name(self.template).read_text().split("\n", 1)
        return "\n".join([first, *lines, rest])

    def _flags(self, usual: Flags, fixed: Flags) -> list[str]:
        """The user's flags replace the usual ones. The fixed ones, such as the time cap, are jaxwir's."""
        named = {flag.partition("=")[0].removeprefix("--") for flag in self.job.flags}
        if taken := named & fixed.keys():
            raise JaxwirError(f"--flag cannot change --{min(taken)}, which the launcher sets")
        kept = {name: value for name, value in usual.items() if name not in named}
        return [*_words(kept), *self.job.flags, *_words(fixed)]

    def create(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, self.template)).write_text(self.script())
            call(self.creation(str(script)))

    def delete(self) -> None:
        """It may be deleting itself at the same moment, and Google then refuses for a while."""
        for tries_left in reversed(range(_DELETIONS)):
            try:
                if self.state() != "absent":
                    call(self.deletion())
                return
            except JaxwirError as error:
                if not tries_left:
                    raise JaxwirError(f"{self.job.name} may still be running, so try `down`: {error}") from None
                time.sleep(POLL_S)


class _Google(Machine):
    template = "startup.sh"
    group: ClassVar[tuple[str, ...]]

    @property
    def platform(self) -> str:
        return "tpu" if self.job.machine.startswith(("v", "ct")) else "gpu"

    def _gcloud(self, *words: str) -> list[str]:
        return ["gcloud", "compute", *self.group, *words, f"--project={self.job.project}", "--quiet"]

    def variables(self) -> Mapping[str, str | int | Sequence[str]]:
        own = {"platform": self.platform, "coordinator": "", "python": self.job.python}
        return own | {"deadline": self.job.deadline, "deletion": self.deletion()}

    def _listed(self, *flags: str) -> dict:
        found = json.loads(call(self._gcloud("list", *flags, "--format=json")))
        return next((item for item in found if item["name"].rpartition("/")[2] == self.job.name), {})


class Instance(_Google):
    """A Compute Engine VM: with GPUs, or one host of v5p or v6e TPUs."""

    group = ("instances",)

    def creation(self, script: str) -> list[str]:
        usual: Flags = {
            "image-project": "ubuntu-os-accelerator-images",
            "image-family": _IMAGES[self.platform],
            "boot-disk-size": "100GB",
            "provisioning-model": "SPOT" if self.job.spot else "STANDARD",
            "scopes": _SCOPE,
        }
        fixed: Flags = {
            "zone": self.job.zone,
            "machine-type": self.job.machine,
            "maintenance-policy": "TERMINATE",
            "max-run-duration": f"{max(self.job.seconds_left, 0) + GRACE_S}s",
            "instance-termination-action": "DELETE",
            "metadata-from-file": f"startup-script={script}",
        }
        return self._gcloud("create", self.job.name, *self._flags(usual, fixed))

    def deletion(self) -> list[str]:
        return self._gcloud("delete", self.job.name, f"--zone={self.job.zone}")

    def state(self) -> State:
        status = self._listed(f"--zones={self.job.zone}", f"--filter=name={self.job.name}").get("status")
        if status in ("PENDING", "PROVISIONING", "STAGING", "REPAIRING"):
            return "waiting"
        return "running" if status == "RUNNING" else "lost" if status else "absent"


class Slice(_Google):
    """A queued resource of the Cloud TPU API: one host or many, each of which runs the script."""

    group = ("tpus", "queued-resources")

    @property
    def batch_multiple(self) -> int:
        version, size = self.job.machine.split("-")
        cores = 2 if version in ("v4", "v5p") else 1  # their names count cores, and JAX counts chips
        return int(size) // cores if int(size) > _LARGEST_HOST else 1

    def variables(self) -> Mapping[str, str | int | Sequence[str]]:
        return {**super().variables(), "coordinator": "auto"}

    def creation(self, script: str) -> list[str]:
        runtime = _RUNTIMES.get(self.job.machine.partition("-")[0], _OLDER_RUNTIME)
        usual: Flags = {"runtime-version": runtime, "scopes": _SCOPE} | ({"spot": None} if self.job.spot else {})
        fixed: Flags = {
            "zone": self.job.zone,
            "node-id": self.job.name,
            "accelerator-type": self.job.machine,
            "valid-until-duration": f"{max(self.job.seconds_left, 1)}s",
            "metadata-from-file": f"startup-script={script}",
        }
        return self._gcloud("create", self.job.name, *self._flags(usual, fixed))

    def deletion(self) -> list[str]:
        return self._gcloud("delete", self.job.name, f"--zone={self.job.zone}", "--force")

    def state(self) -> State:
        status = self._listed(f"--zone={self.job.zone}").get("state", {}).get("state")
        if status in ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING"):
            return "waiting"
        return "running" if status == "ACTIVE" else "lost" if status else "absent"


class Slurm(Machine):
    """One process on one node. On several, JAX wants one for each GPU."""

    template, requeues = "job.sbatch", True

    @property
    def batch_multiple(self) -> int:
        return self.job.nodes * max(self.job.gpus, 1) if self.job.nodes > 1 else 1

    @property
    def _own(self) -> list[str]:
        return [f"--name={self.job.name}", f"--user={getpass.getuser()}"]

    def variables(self) -> Mapping[str, str | int | Sequence[str]]:
        job = self.job
        return {"platform": "gpu" * (job.gpus > 0), "coordinator": "auto" * (job.nodes > 1), "python": job.python}

    def creation(self, script: str) -> list[str]:
        job, log = self.job, f"{self.job.records}/slurm.log"
        usual: Flags = {"cpus-per-task": "4", **({"gpus-per-node": str(job.gpus)} if job.gpus else {})}
        fixed: Flags = {
            "job-name": job.name,
            "nodes": str(job.nodes),
            "ntasks-per-node": str(max(job.gpus, 1) if job.nodes > 1 else 1),
            "time": str(math.ceil(job.most_s / 60)),
            "requeue": None,
            "chdir": job.folder,
            "output": log.replace("%", "%%"),
            "open-mode": "append",
        }
        return ["sbatch", *self._flags(usual, fixed), script]

    def deletion(self) -> list[str]:
        return ["scancel", *self._own]

    def state(self) -> State:
        status = call(["squeue", "--noheader", *self._own, "--format=%T"]).split()
        return "running" if "RUNNING" in status else "waiting" if status else "absent"


def of(job: Job) -> Machine:
    if job.machine == SLURM:
        return Slurm(job)
    if re.fullmatch(r"v\d\w*-\d+", job.machine):
        if job.machine.startswith("v5e-"):
            raise JaxwirError(f"Google's name for {job.machine} is {job.machine.replace('v5e', 'v5litepod')}")
        return Slice(job)
    if re.fullmatch(r"[a-uw-z][a-z\d]*(-[a-z\d]+)+", job.machine):
        return Instance(job)
    examples = "a TPU slice such as v5litepod-16, or a machine type such as ct6e-standard-4t or g2-standard-8"
    raise JaxwirError(f"--machine must be slurm, {examples}; not {job.machine!r}")
