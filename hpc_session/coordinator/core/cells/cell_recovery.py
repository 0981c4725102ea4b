"""Brings all ranks back into step. A cell that has failed starts one, and so does a stuck rank that returns.

It has two steps, which each rank reports:

1. *Regroup*: the old process groups are aborted and destroyed, and a new default group is made and proved. This is left
   out where the old ones are sound.
2. *Repair*: the subgroups are made again. After a failure, a half-done iteration is dropped, and replicas that have
   got unequally far are levelled or named. `engine.training.repair` has the rules.

Both are collective, so one rank that dies or raises ends the recovery for all, and the session is broken.
"""

from collections.abc import Iterable

from hpc_session.coordinator.core.cells import causes, explain
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import RankState, Trigger
from hpc_session.protocol import rank_link, timeouts
from hpc_session.protocol.outcomes import Remark

REGROUP_DEADLINE = 30.0  # on gloo
REPAIR_DEADLINE = 600.0  # it may copy a large model


def remarks_in(event: rank_link.RankEvent) -> list[Remark]:
    if isinstance(event, rank_link.Regrouped):
        return [explain.aborted(event.is_guarded)] if event.aborted_work else []
    return event.remarks if isinstance(event, rank_link.Recovered) else []


class Recovery:
    def __init__(
        self,
        roster: Roster,
        regroup: bool,
        failed_cell: int | None,
        may_copy: bool,
        now: float,
        world: int | None = None,
    ) -> None:
        self.is_over = False
        self.breakage: causes.Breakage | None = None
        self._roster, self._began = roster, now
        self._success = (explain.REPLACED if failed_cell is None else explain.RENEWED) if regroup else None
        self._remarks: dict[Remark, None] = {}
        self._regrouping = set(range(len(roster)))
        roster.order(None, rank_link.Recover(roster.begin_recovery(regroup), failed_cell, may_copy, world))

    @property
    def remarks(self) -> list[Remark]:
        if self.breakage:
            return [
                *self._remarks,
                Remark("recovery_failed", f"Then {explain.breakage(self.breakage)}. {explain.RESTART}"),
            ]
        has_succeeded = self.is_over and not self._roster.lost
        return [self._success, *self._remarks] if self._success and has_succeeded else list(self._remarks)

    def handle(self, rank: int, event: rank_link.RankEvent) -> None:
        self._remarks |= dict.fromkeys(remarks_in(event))
        if self.is_over:
            return
        match event:
            case rank_link.Regrouped():
                self._regrouping.discard(rank)
            case rank_link.Recovered() if rank in self._busy:
                self._roster.fire([rank], Trigger.DONE)
                self.is_over = not self._roster.within(RankState.RECOVERING)
            case rank_link.Failed(text):
                self._give_up(causes.RecoveryRaised(self._roster[rank], text))
            case rank_link.Died():
                self._give_up(None)

    def tick(self, now: float) -> None:
        if self.is_over:
            return
        if late := self._regrouping.intersection(self._busy):
            if now - self._began > self._regroup_deadline:
                self._give_up(causes.RegroupTimedOut(self._roster.pick(late)))
        elif now - self._began > REPAIR_DEADLINE:
            self._give_up(causes.RepairTimedOut())

    @property
    def _busy(self) -> Iterable[int]:
        return self._roster.within(RankState.RECOVERING)

    @property
    def _regroup_deadline(self) -> float:
        if self._roster.on_nccl:
            return timeouts.TO_ABORT + timeouts.to_connect(len(self._roster))
        return REGROUP_DEADLINE + 10 * self._roster.slack

    def _give_up(self, breakage: causes.Breakage | None) -> None:
        self.is_over, self.breakage = True, breakage
        self._roster.fire(self._busy, Trigger.ABANDON)
