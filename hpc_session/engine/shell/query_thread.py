"""The thread on which a rank asks CUDA, so that the thread which takes orders never waits for an answer."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE = 1.0


class QueryThread(threading.Thread):
    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__(name="hpc-cuda", daemon=True)
        self._prepare = prepare
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._overdue: Future[Any] | None = None
        self._asked_at = 0.0

    def run(self) -> None:
        while True:
            job, future = self._jobs.get()
            try:
                self._prepare()
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
            del job, future

    def ask(self, job: Callable[[], T], otherwise: Callable[[float], T]) -> T:
        """The job's result, or `otherwise(seconds)` while CUDA doesn't answer. An overdue job still ends."""
        if not self._overdue or self._overdue.done():
            self._asked_at = time.monotonic()
            self._jobs.put((job, future := Future[T]()))
            if wait([future], _PATIENCE).done:
                return future.result()
            self._overdue = future
        return otherwise(time.monotonic() - self._asked_at)
