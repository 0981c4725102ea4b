"""What the ranks' latest traces say about a cell. Pure."""

from collections.abc import Set

from msgspec.structs import replace

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.coordinator.core.cells.deadlock import Wait
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import RankState
from hpc_session.protocol import messages

_ARRIVAL = 1.0  # seconds for what a rank sent last to reach its partner, and to show in that one's trace


class Evidence:
    """Of one moment. The trace of a running rank counts only while it is fresh."""

    def __init__(self, roster: Roster, began: float, last_success: float, now: float) -> None:
        self._roster = roster
        self.done: Set[int] = roster.within(RankState.IDLE) - roster.lost
        recent = max(began, now - 1.5 - roster.slack)
        self.traces = {r.rank: r.trace for r in roster if r.trace and (r.rank in self.done or r.traced_at > recent)}
        for rank, trace in self.traces.items():
            # A blocked call has no count to compare. A rank that has just finished may have ended that wait.
            if trace.peer_wait and roster[rank].traced_at < last_success + _ARRIVAL + roster.slack:
                self.traces[rank] = replace(trace, peer_wait=replace(trace.peer_wait, blocking=False, members=()))

    def waits(self, after: float) -> list[Wait]:
        return deadlock.find_waits(self.traces, len(self._roster), self.done, self._roster.lost, after)

    def may_wait(self) -> bool:
        """Whether any rank has stood still in a collective since its last trace."""
        return any(
            (trace.in_collective and trace.still > 0.5)
            or trace.peer_wait
            or any(group.pending for group in trace.groups or [])
            for trace in self.traces.values()
        )

    def is_draining(self, stall_timeout: float | None) -> bool:
        """Whether GPUs are getting through sound work."""
        if not self._roster.on_nccl:
            return False
        if stall_timeout and all(trace.still > stall_timeout for trace in self.traces.values()):
            return False  # the queue is stuck behind something that leaves no record
        return deadlock.is_draining(self.traces, len(self._roster), self._roster.lost)

    def failures(self) -> dict[int, messages.Failure]:
        return {rank: trace.failure for rank, trace in self.traces.items() if trace.failure}

    def computing(self) -> set[int]:
        return {rank for rank, trace in self.traces.items() if deadlock.has_queued_work(trace)}

    def without(self, cell: int) -> list[int]:
        """The ranks that should be running the cell, and say that they don't have it."""
        running = self._roster.within(RankState.RUNNING)
        return [rank for rank, trace in self.traces.items() if trace.cell < cell and rank in running]
