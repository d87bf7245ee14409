"""Clocks and races, with each side prepared in this process or in one of its own."""

import contextlib
import dataclasses
import fcntl
import functools
import multiprocessing
import os
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax

from jaxwir.io import progress
from jaxwir.runtime import devices

Work = Callable[[], Any]
"""Returns only when the device has finished."""

Result = dict[str, Any]
Cases = dict[str, Callable[[], Result]]


@dataclasses.dataclass(frozen=True)
class Options:
    """The flags of `run.py`, and a folder that lasts as long as it runs."""

    size: str
    parallel: bool
    scratch: Path
    runs: Mapping[str, str]  # a trained run for each system that has one
    images: str | None
    trace: Path | None


class Side(NamedTuple):
    prepare: Callable[[], Work]
    check: Callable[[Any], dict[str, float]] | None = None  # what to note about the work's result


@functools.cache
def _lock() -> IO | None:
    return open(path, "a") if (path := os.environ.get("BENCHMARK_LOCK")) else None


def hold_device(*, alone: bool) -> None:
    """Benchmarks that share a BENCHMARK_LOCK file prepare side by side, and each waits to be alone for its timing."""
    if lock := _lock():
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)


def seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(ours: Work, peers: Mapping[str, Work], rounds: int, *, in_a_row: bool = False, **notes: Any) -> Result:
    """Median times of warmed-up work, taken in turns so that a noisy spell slows both sides.

    With `in_a_row`, each timed call directly follows an untimed one, as the calls of a training run follow each other.
    """
    hold_device(alone=True)
    sides = {"ours": ours, **peers}
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, work in sides.items():
            if in_a_row:
                work()
            times[name].append(seconds(work))
    forms = {name: statistics.median(times[name]) for name in peers}
    best = min(forms, key=forms.__getitem__, default=None)
    found = {"peer": best, "ours_s": statistics.median(times["ours"]), "peer_s": forms[best] if best else None}
    return {**found, "forms_s": forms, "rounds_s": times, **notes}


def _warmed(side: Side) -> tuple[Work, float, dict[str, float]]:
    """The work, the time from nothing to its first result, and the notes on that result."""
    start = time.perf_counter()
    work = side.prepare()
    result, first_s = work(), time.perf_counter() - start
    for _ in range(0 if jax.default_backend() == "cpu" else 2):  # a CUDA graph is recorded on a later call
        work()
    return work, first_s, side.check(result) if side.check else {}


def _profile(work: Work, folder: Path) -> None:
    with jax.profiler.trace(folder):
        work()


def _serve(pipe: Connection) -> None:
    devices.prepare()
    work, *found = _warmed(pipe.recv())
    pipe.send(found)
    with contextlib.suppress(EOFError):
        while True:
            _profile(work, folder) if (folder := pipe.recv()) else work()
            pipe.send(True)


class _Worker:
    """Work that another process prepares, and then does each time that this is called."""

    def __init__(self, side: Side) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        # Sending a model blocks until the process has imported its libraries, so a thread does it.
        threading.Thread(target=self._pipe.send, args=(side,), daemon=True).start()

    def warmed(self) -> tuple[Work, float, dict[str, float]]:
        first_s, notes = self._pipe.recv()
        return self, first_s, notes

    def __call__(self, profile_into: Path | None = None) -> None:
        self._pipe.send(profile_into)
        self._pipe.recv()

    def close(self) -> None:
        """End the process, which frees its device memory."""
        self._process.kill()
        self._process.join()


def contest(ours: Side, peers: Mapping[str, Side], rounds: int, options: Options, **notes: Any) -> Result:
    """Prepare every side, and race them. In parallel they compile side by side, and are all idle before the race."""
    sides = {"ours": ours, **peers}
    progress.say(f"  preparing {'; '.join(sides)}")
    with contextlib.ExitStack() as stack:
        if options.parallel:
            workers = {name: stack.enter_context(contextlib.closing(_Worker(side))) for name, side in sides.items()}
            ready = {name: worker.warmed() for name, worker in workers.items()}
        else:
            ready = {name: _warmed(side) for name, side in sides.items()}
        works = {name: work for name, (work, _, _) in ready.items()}
        notes |= {"first_s": {name: first_s for name, (_, first_s, _) in ready.items()}, **ready["ours"][2]}
        result = race(own := works.pop("ours"), works, rounds, **notes)
        if options.trace:
            own(options.trace) if isinstance(own, _Worker) else _profile(own, options.trace)
        return result
