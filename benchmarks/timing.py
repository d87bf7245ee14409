"""Clocks and races, and work that is prepared in processes of its own."""

import contextlib
import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from jaxwir import progress

Work = Callable[..., object]
"""Returns only when the device has finished."""

Prepared = tuple[Work, dict[str, float]]
"""Compiled work, and what was measured on the way."""

Result = dict[str, Any]


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(case: str, ours: Work, peers: Mapping[str, Work], rounds: int, **notes: object) -> Result:
    """Median times of warmed-up work, taken in turns so that a noisy spell slows both sides."""
    sides = {"ours": ours, **peers}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            times[name].append(seconds(work))
    forms = {name: statistics.median(times[name]) for name in peers}
    best = min(forms, key=forms.__getitem__, default=None)
    found = {"peer": best, "ours_s": statistics.median(times["ours"]), "peer_s": forms[best] if best else None}
    return {"case": case, **found, "forms_s": forms, "rounds_s": times, **notes}


def _serve(name: str, pipe: Connection) -> None:
    prepare, start = pipe.recv(), time.perf_counter()
    work, notes = prepare()
    progress.say(f"  ready after {time.perf_counter() - start:.0f} s: {name} {notes}")
    pipe.send(notes)
    with contextlib.suppress(EOFError):
        while True:
            work(*pipe.recv())
            pipe.send(None)


class Worker:
    """Work that another process prepares, and then does each time that this is called.

    Workers compile side by side and are idle afterwards. Once every `wait` has returned, a race has the machine alone.
    """

    def __init__(self, name: str, prepare: Callable[[], Prepared]) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, self.failed = name, False
        self.notes: dict[str, float] = {}
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, theirs))
        self._process.start()
        theirs.close()
        progress.say(f"  preparing in process {self._process.pid}: {name}")
        # Sending a model blocks until the process has imported its libraries, so a thread does it.
        threading.Thread(target=self._pipe.send, args=(prepare,), daemon=True).start()

    def _survives(self, step: Work) -> bool:
        try:
            if not self.failed:
                step()
        except (EOFError, OSError):
            self.failed = True
            progress.say(f"  failed: {self.name}")
        return not self.failed

    def wait(self) -> bool:
        """Wait until the work is prepared. False if its process died."""
        return self._survives(lambda: self.notes.update(self._pipe.recv()))

    def warm(self) -> bool:
        """Do the work once, untimed. False if its process died."""
        return self._survives(self)

    def __call__(self, *args: object) -> None:
        self._pipe.send(args)
        self._pipe.recv()

    def close(self) -> None:
        """End the process, which frees its device memory."""
        self._process.kill()
        self._process.join()
