"""Bulk work as RADICAL-Pilot tasks. They share a folder with this process, and each leaves one file of outcomes.

The pilot's client runs in a process of its own, `pilot_client`, since it takes over signals, writes into the
working folder, and may hang. So the time limit holds whatever becomes of it.
"""

import contextlib
import dataclasses
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgpack

from jaxwir.errors import JaxwirError
from jaxwir.io.files import cache_folder

CLIENT = "jaxwir.serving.pilot_client"
_POLL_S = 0.1
_CLOSING_S = 60


class Unfinished(str):
    """Why a file has no result, when the fault is a task's and not the file's."""


@dataclasses.dataclass(frozen=True)
class Pilot:
    """Where and how to run. Every node must see the images, the model, jaxwir's cache folder and this Python."""

    resource: str = "local.localhost"
    cores: int = os.cpu_count() or 1
    task_cores: int = 1
    shard: int = 0  # images in a task; 0 shares them evenly among the cores, up to 20,000
    timeout_s: float = 3600.0
    queue: str = ""
    project: str = ""

    def __post_init__(self) -> None:
        if not (1 <= self.task_cores <= self.cores and self.shard >= 0 and 0 < self.timeout_s < 10**7):
            raise JaxwirError("a pilot needs 1 <= task_cores <= cores, shard >= 0, and a timeout_s above 0")
        if not (importlib.util.find_spec("radical") and importlib.util.find_spec("radical.pilot")):
            raise JaxwirError('a pilot needs RADICAL-Pilot; install it with `pip install ".[pilot]"`')


def _end(client: subprocess.Popen) -> None:
    """Closing its input tells the client to cancel the pilot, as this process's death would."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        client.communicate(timeout=_CLOSING_S)
    with contextlib.suppress(ProcessLookupError, PermissionError):  # a local pilot that was still starting lives on
        os.killpg(client.pid, signal.SIGKILL)
    client.wait()


def run(pilot: Pilot, job: dict[str, str], files: Sequence[str]) -> Iterator[tuple[int, list]]:
    """As each task ends: the position of its first file, and its files' outcomes. `job` is for `pilot_task`."""
    size = pilot.shard or min(-(-len(files) // (pilot.cores // pilot.task_cores)), 20_000)
    waiting = {f"{first}": range(first, min(first + size, len(files))) for first in range(0, len(files), size)}
    (cache_folder() / "pilot").mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=cache_folder() / "pilot"))
    for name, rows in waiting.items():
        (folder / f"{name}.in").write_text(json.dumps(job | {"files": files[rows.start : rows.stop]}))
    (folder / "pilot.json").write_text(json.dumps(dataclasses.asdict(pilot) | {"working_folder": os.getcwd()}))

    deadline, is_whole = time.monotonic() + pilot.timeout_s, True
    with (folder / "client.log").open("wb") as log:
        client = subprocess.Popen(
            [sys.executable, "-m", CLIENT], cwd=folder, stdin=subprocess.PIPE, stdout=log, stderr=log, process_group=0
        )
    try:
        while waiting:
            ended, is_late = client.poll() is not None, time.monotonic() > deadline
            for name in list(waiting):
                done, failed, stopped = folder / f"{name}.out", folder / f"{name}.failed", folder / "pilot.failed"
                if done.exists():
                    yield waiting.pop(name).start, list(msgpack.unpackb(done.read_bytes(), use_list=False))
                elif failed.exists() or ended or is_late:
                    note = next((file.read_text() for file in (failed, stopped) if file.exists()), None)
                    reason = note or ("the pilot ended early" if ended else f"no result in {pilot.timeout_s:g} s")
                    rows, is_whole = waiting.pop(name), False
                    yield rows.start, [Unfinished(f"task {name}: {reason} (logs in {folder})")] * len(rows)
            time.sleep(_POLL_S * bool(waiting))
    finally:
        _end(client)
    if is_whole:
        shutil.rmtree(folder, ignore_errors=True)
