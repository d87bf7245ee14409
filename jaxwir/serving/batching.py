"""One greenlet for each request, and threads for the work that would hold them all up.

A thread for each request would spend most of its time handing Python's lock to the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import gevent
from gevent.event import AsyncResult


def sizes(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


def in_thread(work: Callable, *args: Any) -> Any:
    """`work(*args)`, while other greenlets go on."""

    def caught() -> tuple[Any, Exception | None]:  # gevent would print what escapes a thread
        try:
            return work(*args), None
        except Exception as error:
            return None, error

    result, error = gevent.get_hub().threadpool.apply(caught)
    if error:
        raise error
    return result


class Batcher:
    """A batch is whatever came while the last one ran, so a lone request never waits.

    Its size is a power of two, so that few programs are compiled and nothing is padded.
    """

    def __init__(self, answer: Callable[[list], Sequence], most: int) -> None:
        self._answer, self._most = answer, most
        self._waiting: list[tuple[Any, AsyncResult]] = []
        self._worker: gevent.Greenlet | None = None

    def __call__(self, request: Any) -> Any:
        self._waiting.append((request, result := AsyncResult()))
        self._worker = self._worker or gevent.spawn(self._work)  # a greenlet that has ended is false
        return result.get()

    def _work(self) -> None:
        while self._waiting:
            size = sizes(min(len(self._waiting), self._most))[-1]
            (requests, results), self._waiting = zip(*self._waiting[:size], strict=True), self._waiting[size:]
            try:
                for result, answer in zip(results, in_thread(self._answer, list(requests)), strict=True):
                    result.set(answer)
            except Exception as error:
                for result in results:
                    result.set_exception(error)
