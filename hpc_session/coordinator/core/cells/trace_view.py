"""What the ranks' latest traces say about a cell."""

from collections.abc import Iterable, Mapping, Set

from msgspec.structs import replace

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.coordinator.core.cells.deadlock import Wait
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import RankState
from hpc_session.protocol import rank_link, traces

_ARRIVAL = 1.0  # seconds for what a rank sent last to reach its partner, and to show in that one's trace
SILENT_AFTER = 4.0
_BUSY = 50  # percent


class GilWatch:
    """Finds ranks that wait for their GPU while they hold Python's lock, as in indexing with a tensor on the GPU.

    Behind a stuck collective, such a rank can neither report nor abort. All that shows is that it doesn't answer while
    its GPU is busy, and its stack, which its agent gets through a signal.
    """

    def __init__(self, ranks: Roster, began: float) -> None:
        self._ranks, self._began = ranks, began
        self.stacks: dict[int, str] = {}  # of the ranks that are silent now
        self._asked: set[int] = set()

    def seconds(self, rank: int, now: float) -> float:
        return now - max(self._ranks[rank].traced_at, self._began)

    def update(self, running: Iterable[int], now: float) -> list[int]:
        """Returns the ranks to ask for their stacks."""
        limit = SILENT_AFTER + self._ranks.slack
        silent = {rank for rank in running if self.seconds(rank, now) > limit and self._spins(rank, now)}
        self.stacks = {rank: stack for rank, stack in self.stacks.items() if rank in silent}
        new, self._asked = silent - self._asked, silent
        return sorted(new)

    def handle(self, rank: int, stack: str) -> None:
        if rank in self._asked:
            self.stacks[rank] = stack

    def _spins(self, number: int, now: float) -> bool:
        rank = self._ranks[number]
        if not rank.on_nccl or len(self._ranks) == 1 or rank.is_stale(now):
            return False
        return (load := rank.load(now)) is None or load >= _BUSY


def count_peer_ops(roster: Roster) -> int:
    return sum(rank.trace.peer_ops for rank in roster if rank.trace)


class ConsistencyCheck:
    """Whether the ranks are in step, once a cell has ended on all of them."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._traces = {rank.rank: rank.trace for rank in roster if rank.trace}
        self.is_intact = all(trace.intact for trace in self._traces.values())
        self.difference = deadlock.out_of_step({rank: trace for rank, trace in self._traces.items() if trace.intact})

    def has_communicating_thread(self, finished: Mapping[int, rank_link.Finished]) -> bool:
        """A thread that outlives the cell explains a difference."""
        if not self._roster.on_nccl:
            return any(trace.still < 1 for trace in self._traces.values())
        # Queued work goes on completing after the cell, so here only a new call shows a thread.
        return any(_calls(self._traces.get(rank, end.trace)) != _calls(end.trace) for rank, end in finished.items())

    def may_have_leftovers(self, peer_ops_before: int, finished: Mapping[int, rank_link.Finished]) -> bool:
        """After a failure: a call that it left unmatched would pair with one of a later cell."""
        errors = {(end.kind, end.summary) for end in finished.values()}
        is_alike = len(finished) == len(self._roster) and [kind for kind, _ in errors] == ["error"]
        if is_alike and {"tracing", "recovery"} <= self._roster.off.keys():  # or each typo would cost the variables
            return False
        return count_peer_ops(self._roster) != peer_ops_before or any(
            trace.peer_wait or trace.unfinished or any(group.enqueued is None for group in trace.groups or [])
            for trace in self._traces.values()
        )


def _calls(trace: traces.Trace) -> list[object]:
    return [(group.enqueued, group.sent, group.received) for group in trace.groups or []]


class TraceView:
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

    def failures(self) -> dict[int, traces.Failure]:
        return {rank: trace.failure for rank, trace in self.traces.items() if trace.failure}

    def computing(self) -> set[int]:
        return {rank for rank, trace in self.traces.items() if deadlock.has_queued_work(trace)}

    def without(self, cell: int) -> list[int]:
        """The ranks that should be running the cell, and say that they don't have it."""
        running = self._roster.within(RankState.RUNNING)
        return [rank for rank, trace in self.traces.items() if trace.cell < cell and rank in running]
