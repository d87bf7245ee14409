"""One launch, and what it leaves in its workdir's `launch` folder: its settings, logs and exit statuses."""

import dataclasses
import hashlib
import json
import time
from pathlib import Path

from jaxwir.errors import JaxwirError, require_format
from jaxwir.io import files

FORMAT = 1
STOPPED = "stopped"
_TIMED_OUT = 124  # what `timeout` exits with


@dataclasses.dataclass(frozen=True)
class Job:
    workdir: str
    machine: str
    arguments: list[str]  # of `jaxwir train`
    python: str  # a version in the cloud, and a path on Slurm
    started: int  # Unix time
    most_s: int
    flags: list[str]  # the user's own, for gcloud or sbatch
    project: str = ""
    zone: str = ""
    spot: bool = False
    nodes: int = 1
    gpus: int = 1
    folder: str = ""  # Slurm's working folder

    @property
    def name(self) -> str:
        """It follows from the workdir, so the cloud itself refuses a second machine for one run."""
        return f"jaxwir-{hashlib.sha256(self.workdir.encode()).hexdigest()[:12]}"

    @property
    def records(self) -> str:
        return f"{self.workdir}/launch/{self.started}"

    @property
    def deadline(self) -> int:
        return self.started + self.most_s

    @property
    def seconds_left(self) -> int:
        return self.deadline - int(time.time())

    def save(self) -> None:
        files.write_whole(_file(self.workdir), json.dumps({"format": FORMAT} | dataclasses.asdict(self), indent=2))

    def logs(self) -> dict[str, str]:
        """By name, oldest first: one for each host of each machine that has started."""
        found = sorted(files.place(self.records).glob("*.log"))
        return {path.name: path.read_bytes().decode(errors="replace") for path in found}

    def stop(self) -> None:
        files.write_whole(files.place(self.records) / STOPPED, "")

    def outcome(self) -> str:
        """How it ended, or nothing if it has not."""
        records = files.place(self.records)
        statuses = {text for path in records.glob("*.exit") if (text := path.read_bytes().decode().strip())}
        if statuses == {"0"}:
            return "finished"
        if (records / STOPPED).exists():
            return STOPPED
        if str(_TIMED_OUT) in statuses:
            return "reached its time cap"
        return f"failed with exit status {max(statuses)}" if statuses else ""


def _file(workdir: str) -> Path:
    return files.place(workdir) / "launch" / "job.json"


def read(file: Path) -> Job:
    try:
        fields = json.loads(file.read_bytes())
        require_format(file, fields.pop("format"), FORMAT)
        return Job(**fields)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise JaxwirError(f"{file} is damaged, or is not jaxwir's") from None


def latest(workdir: str) -> Job | None:
    """The workdir's last launch. That of a copied workdir belongs to the original."""
    job = read(file) if (file := _file(workdir)).exists() else None
    return job if job and job.workdir == str(files.place(workdir)) else None
