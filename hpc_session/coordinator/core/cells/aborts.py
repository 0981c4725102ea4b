"""Frees ranks from collectives that can never finish.

An abort on NCCL lets that rank's queued work run on garbage, and a collective among that work can still complete on
its partners. So no rank aborts until all that run have been told, and their step guards trust no further result.
"""

from collections.abc import Mapping, Set

from hpc_session.coordinator.core.cells import deadlock
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import RankState
from hpc_session.protocol import rank_link, traces

UNFREEABLE = 10.0  # a rank that comes free later still recovers
_TO_PREPARE = 3.0  # a rank that is frozen, or holds Python's lock, can't answer
_TO_GET_FREE = 2.0
_AGAIN_AFTER = 2.0  # a rank may have entered another group since


class Aborts:
    def __init__(self, cell: int, roster: Roster) -> None:
        self._cell, self._roster = cell, roster
        self._first: dict[int, float] = {}
        self._due: set[int] = set()  # once the others are prepared
        self._unprepared: set[int] = set()
        self._prepare_deadline = 0.0
        self._first_sent: float | None = None
        self.latest: float | None = None
        self.has_mispaired = self.has_background_work = False  # when the group was given up

    def __bool__(self) -> bool:
        return self.latest is not None

    def look(self, traces: Mapping[int, traces.Trace]) -> None:
        """Only before the first abort. Afterwards, what has failed looks completed."""
        if not self:
            self.has_mispaired = deadlock.has_mispaired(traces)
            self.has_background_work = any(trace.threads == "communicating" for trace in traces.values())

    def abort(self, blocked: Set[int], traces: Mapping[int, traces.Trace], now: float) -> None:
        is_due_again = self.latest is None or now - self.latest > _AGAIN_AFTER
        if blocked and (is_due_again or blocked - self._first.keys()):
            self.look(traces)
            if not self and self._roster.on_nccl:
                self._unprepared = set(self._roster.within(RankState.RUNNING))
                self._prepare_deadline = now + _TO_PREPARE + self._roster.slack
                self._roster.order(self._unprepared, rank_link.PrepareAbort(self._cell))
            # NCCL's abort needs the idle members too. Ranks at their own work are left alone.
            targets = blocked | (set(range(len(self._roster))) - self._roster.within(RankState.RUNNING))
            self._due |= targets if is_due_again else targets - self._first.keys()
            self._first, self.latest = dict.fromkeys(targets, now) | self._first, now
        self._send_if_prepared(now)

    def on_prepared(self, rank: int, now: float) -> None:
        self._unprepared.discard(rank)
        self._send_if_prepared(now)

    def _send_if_prepared(self, now: float) -> None:
        if now >= self._prepare_deadline or self._unprepared.isdisjoint(self._roster.within(RankState.RUNNING)):
            self.send(now)

    def send(self, now: float) -> None:
        if self._due:
            self._roster.order(self._due, rank_link.Abort(self._cell))
            self._due, self._first_sent = set(), self._first_sent or now

    def need_time(self, now: float) -> bool:
        """Whether the first abort is held back, or too fresh to have freed its ranks."""
        return bool(self._due) if self._first_sent is None else now - self._first_sent < _TO_GET_FREE

    def have_failed(self, blocked: Set[int], now: float) -> bool:
        limit = _TO_GET_FREE if "recovery" in self._roster.off else UNFREEABLE + 10 * self._roster.slack
        return any(now - self._first[rank] > limit for rank in blocked & self._roster.within(RankState.RUNNING))
