"""Many schedulers keep no history, so a job's end is explained by what was seen of it before. Pure."""

import dataclasses
from collections.abc import Callable

from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.status import JobEnd, JobStatus, NodeLog

_STALE_USAGE = 150  # PBS updates a job's used time every two minutes
_LIMIT_SLACK = 5


class EndCause:
    def __init__(self, scheduler: BatchScheduler) -> None:
        self._scheduler = scheduler
        self._limit_at: float | None = None  # when the job's time is up
        self._has_run = False

    def add_to(self, status: JobStatus, read_logs: Callable[[], list[NodeLog]], now: float) -> JobStatus:
        """It must see every status of the job."""
        self._has_run |= status.state == "running"
        if status.seconds_left is not None:
            is_extended = now + status.seconds_left > (self._limit_at or 0) + _STALE_USAGE
            self._limit_at = min(now + status.seconds_left, float("inf") if is_extended else self._limit_at or 0)
        elif status.state == "running":
            self._limit_at = None
        is_vague = status.state == "ending" and (not status.cause or self._scheduler.cancels_at_the_limit)
        if (is_vague or status.has_vanished) and (cause := self._infer(status, read_logs(), now)):
            return dataclasses.replace(status, cause=cause)
        return status

    def _infer(self, status: JobStatus, logs: list[NodeLog], now: float) -> JobEnd | None:
        if cause := self._scheduler.cause_in_log("".join(log.text for log in logs if not log.host)):
            return cause
        if self._limit_at and now > self._limit_at - _LIMIT_SLACK:
            return JobEnd.TIME_LIMIT
        if not status.has_vanished or any(log.has_failed for log in logs if log.host):
            return None
        if self._has_run and any(log.host for log in logs):
            return JobEnd.REMOVED
        return None if self._has_run or logs else JobEnd.WITHDRAWN
