"""Submit a pilot and one task for each shard in the working folder, and keep it until standard input closes."""

import json
import math
import multiprocessing
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

from jaxwir.io.files import cache_folder, write_whole

_FORKING = 'import multiprocessing\nmultiprocessing.set_start_method("fork")\n'


def _set_up(folder: Path) -> None:
    """Give RADICAL what it expects of this process, and of those that it starts."""
    # Without these, it writes profiles and asks a public time server.
    os.environ.setdefault("RADICAL_PROFILE", "FALSE")
    os.environ.setdefault("RADICAL_UTILS_NTPHOST", "127.0.0.1")
    os.environ.setdefault("RADICAL_BASE", str(folder))
    os.environ["PWD"] = str(folder)  # where it keeps its logs
    # It looks for its own scripts on the path, whether or not the environment is activated.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"
    if sys.prefix != sys.base_prefix:
        os.environ["VIRTUAL_ENV"] = sys.prefix
    # Its processes cannot be pickled, so they must be forked: here, and in the agent's Python on the nodes.
    multiprocessing.set_start_method("fork")
    write_whole(folder / "site" / "sitecustomize.py", _FORKING)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder / "site"), os.environ.get("PYTHONPATH")]))


def _last_line(text: object) -> str:
    return ["", *str(text or "").strip().splitlines()][-1]


def _task(options: dict[str, Any], shard: Path) -> dict[str, Any]:
    inherited = {name: os.environ[name] for name in ("PYTHONPATH", "HF_HOME", "HF_HUB_CACHE") if name in os.environ}
    own = {"PJRT_NPROC": str(options["task_cores"]), "XDG_CACHE_HOME": str(cache_folder().parent)}
    return {
        "name": shard.stem,
        "executable": sys.executable,
        "arguments": ["-m", "jaxwir.serving.pilot_task", str(shard), options["working_folder"]],
        "cores_per_rank": options["task_cores"],
        "environment": inherited | own,
    }


def _supervise(folder: Path, options: dict[str, Any]) -> None:
    import radical.pilot as rp

    with rp.Session() as session:
        description = {
            "resource": options["resource"],
            "cores": options["cores"],
            "runtime": math.ceil(options["timeout_s"] / 60),
            "sandbox": str(folder / "sandbox"),
            "exit_on_error": False,
            **{name: options[name] for name in ("queue", "project") if options[name]},
        }
        pilot = rp.PilotManager(session=session).submit_pilots(rp.PilotDescription(description))
        manager = rp.TaskManager(session=session)
        manager.add_pilots(pilot)
        shards = sorted(folder.glob("*.in"), key=lambda shard: int(shard.stem))
        tasks = manager.submit_tasks([rp.TaskDescription(_task(options, shard)) for shard in shards])
        while not select.select([sys.stdin], [], [], 0.2)[0]:
            if pilot.state in rp.FINAL:
                raise RuntimeError(f"the pilot's state is {pilot.state}")
            for task in [task for task in tasks if task.state in (rp.FAILED, rp.CANCELED)]:
                tasks.remove(task)
                write_whole(folder / f"{task.name}.failed", _last_line(task.stderr) or f"exit status {task.exit_code}")


def main() -> None:
    folder = Path.cwd()
    try:
        _set_up(folder)
        _supervise(folder, json.loads((folder / "pilot.json").read_text()))
    except Exception as error:
        write_whole(folder / "pilot.failed", _last_line(error) or type(error).__name__)
        traceback.print_exc()
    if os.getpgrp() == os.getpid():  # what is left of the pilot ends too, even if jaxwir itself was killed
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
