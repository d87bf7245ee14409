"""Requests from many threads, answered in batches by one."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any


def sizes(most: int) -> list[int]:
    return [1 << power for power in range(most.bit_length())]


class Batcher:
    """A batch is whatever came while the last one ran, so a lone request never waits.

    Its size is a power of two, so that few programs are compiled and nothing is padded.
    """

    def __init__(self, answer: Callable[[list], Sequence], most: int) -> None:
        self._answer, self._most = answer, most
        self._waiting: queue.SimpleQueue = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def __call__(self, request: Any) -> Any:
        self._waiting.put((request, future := Future[Any]()))
        return future.result()

    def close(self) -> None:
        """Call it once no more requests can come."""
        self._waiting.put(None)
        self._thread.join()

    def _work(self) -> None:
        while first := self._waiting.get():
            size = sizes(min(1 + self._waiting.qsize(), self._most))[-1]
            batch = [first, *(self._waiting.get() for _ in range(size - 1))]
            if None in batch:
                self._waiting.put(batch.pop())
            try:
                answers = self._answer([request for request, _ in batch])
            except Exception as error:
                for _, future in batch:
                    future.set_exception(error)
            else:
                for (_, future), answer in zip(batch, answers, strict=True):
                    future.set_result(answer)
