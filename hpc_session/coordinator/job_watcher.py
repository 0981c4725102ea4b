"""Polls an allocation, and makes events of what it finds. It blocks, so the server gives it threads of its own."""

import threading
import time
from collections.abc import Callable, Iterator

from hpc_session.coordinator.core import events
from hpc_session.schedulers.allocation import Allocation
from hpc_session.schedulers.status import JobStatus

RUNNING_POLL = 30.0
QUEUED_POLL = 15.0


class JobWatcher:
    def __init__(self, allocation: Allocation, post: Callable[[events.Event], None]) -> None:
        self._allocation, self._post = allocation, post
        self._wants_status, self._wants_exits = threading.Event(), threading.Event()
        self._is_stopped = False

    def poll_now(self) -> None:
        self._wants_status.set()

    def look_for_exits(self) -> None:
        self._wants_exits.set()

    def stop(self) -> None:
        self._is_stopped = True
        self.poll_now()

    def poll_once(self, thorough: bool) -> None:
        self._post(self._allocation.status(thorough))

    def watch_job(self) -> None:
        pause, has_run = 0.5, False
        while not self._is_stopped:
            self._wants_status.clear()
            status = self._allocation.status()
            # The first reason can be a passing, vague one, and no node can contradict an empty reply yet.
            is_doubted = status.state == "never" or (status.has_vanished and not has_run)
            if is_doubted and not self._wants_status.wait(2.5):
                status = self._allocation.status()
            self._post(status)
            has_run |= status.state == "running"
            has_begun = status.state == "running" and any(log.host for log in self._allocation.logs())
            pause = RUNNING_POLL if has_begun else min(QUEUED_POLL, pause * 1.5)  # until then it may fail to start
            self._wants_status.wait(pause)

    def watch_exits(self) -> None:
        while self._wants_exits.wait() and not self._is_stopped:
            self._wants_exits.clear()
            if exited := [log for log in self._allocation.logs() if log.exit_status is not None]:
                self._post(events.AgentsExited(exited))

    def statuses(self) -> Iterator[JobStatus]:
        """One each second, for a few seconds. A session without a job has none."""
        for _ in range(8 if self._allocation.has_job else 0):
            yield self._allocation.status()
            time.sleep(1)
