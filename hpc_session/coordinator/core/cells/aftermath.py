"""What state the ranks are in once a cell has ended on all of them. Pure."""

from collections.abc import Mapping

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.protocol import messages


def count_peer_ops(roster: Roster) -> int:
    return sum(rank.trace.peer_ops for rank in roster if rank.trace)


class Aftermath:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._traces = {rank.rank: rank.trace for rank in roster if rank.trace}
        self.is_intact = all(trace.intact for trace in self._traces.values())
        self.difference = deadlock.out_of_step({rank: trace for rank, trace in self._traces.items() if trace.intact})

    def has_communicating_thread(self, finished: Mapping[int, messages.Finished]) -> bool:
        """A thread that outlives the cell explains a difference."""
        if not self._roster.on_nccl:
            return any(trace.still < 1 for trace in self._traces.values())
        # Queued work goes on completing after the cell, so here only a new call shows a thread.
        return any(_calls(self._traces.get(rank, end.trace)) != _calls(end.trace) for rank, end in finished.items())

    def may_have_leftovers(self, peer_ops_before: int, finished: Mapping[int, messages.Finished]) -> bool:
        """After a failure: a call that it left unmatched would pair with one of a later cell."""
        errors = {(end.kind, end.summary) for end in finished.values()}
        is_alike = len(finished) == len(self._roster) and [kind for kind, _ in errors] == ["error"]
        if is_alike and {"tracing", "recovery"} <= self._roster.off.keys():  # or each typo would cost the variables
            return False
        return count_peer_ops(self._roster) != peer_ops_before or any(
            trace.peer_wait or trace.unfinished or any(group.enqueued is None for group in trace.groups or [])
            for trace in self._traces.values()
        )


def _calls(trace: messages.Trace) -> list[object]:
    return [(group.enqueued, group.sent, group.received) for group in trace.groups or []]
