"""What the stop button means for the ranks that still run.

One press delivers one KeyboardInterrupt to each rank. Ranks that are training first finish a step that they agree on,
unless the button is pressed again. A rank that has received its interrupt is running the user's own clean-up, and is
left to finish, as in a plain kernel. One that hasn't is blocked in compiled code, and is freed by an abort, but not
while the GPUs are getting through sound work. One more press ends all patience.
"""

from collections.abc import Mapping, Sequence, Set

from hpc_session.coordinator.core.cells.deadlock import STILL, Wait
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.protocol import rank_link, traces

UNSTOPPABLE = 4.0
_TO_ANSWER = 0.5  # a rank that holds Python's lock can't
_IN_LOCKSTEP = 32  # steps; ranks that are further apart train on their own, unless they can catch up within
_TO_CATCH_UP = 2.0  # these seconds
_MOST_LOOKAHEAD, _TO_LOOK_AHEAD = 16, 4.0  # steps, and seconds


class StopAgreement:
    """Each rank offers the earliest step that it can end on. It gets the latest offer, or its own if it is alone."""

    def __init__(self, cell: int, roster: Roster, running: Set[int], is_independent: bool, now: float) -> None:
        self._cell, self._roster, self._is_independent, self._began = cell, roster, is_independent, now
        self._unheard = set(running)
        self._offers: dict[int, rank_link.StopOffer] = {}
        self._target: int | None = None
        self._lookahead = 0
        self.number: int | None = None  # what the user calls the target

    def handle(self, rank: int, answer: rank_link.StopOffer) -> None:
        self._unheard.discard(rank)
        if answer.step is None:
            self._offers.pop(rank, None)
            return
        self._offers[rank] = answer
        if self._is_independent:
            self._roster.order([rank], rank_link.StopAtStep(self._cell, answer.step, lookahead(answer.period)))
        elif self._target is not None:
            self._roster.order(
                [rank], rank_link.StopAtStep(self._cell, max(self._target, answer.step), self._lookahead)
            )

    def tick(self, running: Set[int], now: float) -> None:
        if self._is_independent or self._target is not None or not self._offers or self.is_asking(running, now):
            return
        latest = max(self._offers.values(), key=lambda offer: offer.step or 0)
        self._target, self.number = latest.step or 0, latest.number
        self._lookahead = lookahead(latest.period)
        alone = {rank for rank, offer in self._offers.items() if not _can_reach(offer, self._target)}
        self._roster.order(self._offers.keys() - alone, rank_link.StopAtStep(self._cell, self._target, self._lookahead))
        for rank in alone:
            self._roster.order([rank], rank_link.StopAtStep(self._cell, self._offers[rank].step, self._lookahead))

    def is_asking(self, running: Set[int], now: float) -> bool:
        return bool(self._unheard & running) and now - self._began < _TO_ANSWER + self._roster.slack

    def under_way(self, running: Set[int]) -> set[int]:
        return self._offers.keys() & running

    def give_up(self, running: Set[int]) -> None:
        self._roster.order(self.under_way(running), rank_link.StopAtStep(self._cell, None))
        self._offers.clear()


def lookahead(period: float) -> int:
    return max(2, min(_MOST_LOOKAHEAD, round(_TO_LOOK_AHEAD / (period or 1))))


def _can_reach(offer: rank_link.StopOffer, target: int) -> bool:
    gap = target - (offer.step or 0)
    return gap <= _IN_LOCKSTEP or gap * offer.period <= _TO_CATCH_UP


def last_step(finished: Mapping[int, rank_link.Finished]) -> int | None:
    """The last step that all of these ranks have finished in their cell, if it is the same."""
    trainings = [end.training or traces.Training() for end in finished.values()]
    return trainings[0].number if len({each.steps for each in trainings}) == 1 and trainings[0].steps else None


def common_step(finished: Mapping[int, rank_link.Finished]) -> int | None:
    """The step on which all of these ranks have stopped, if they have."""
    trainings = [end.training or traces.Training() for end in finished.values()]
    return last_step(finished) if all(each.has_stopped_on_step and not each.is_midway for each in trainings) else None


def own_steps(finished: Mapping[int, rank_link.Finished]) -> dict[int, int]:
    """The step that each rank has stopped on, where it has."""
    trainings = {rank: end.training for rank, end in sorted(finished.items()) if end.training}
    return {rank: each.number for rank, each in trainings.items() if each.has_stopped_on_step and not each.is_midway}


class StopButton:
    def __init__(self, cell: int, ranks: Roster, running: Set[int], is_independent: bool, now: float) -> None:
        self._cell, self._ranks = cell, ranks
        self.pressed_at = self._since = now
        self.is_insistent = False
        self.agreement = StopAgreement(cell, ranks, running, is_independent, now)

    def press_again(self, running: Set[int], now: float) -> None:
        if self.agreement.under_way(running):
            self.agreement.give_up(running)
            self.pressed_at = self._since = now
            return
        self._ranks.order(running, rank_link.Interrupt(self._cell))
        if not self.is_insistent:
            self.is_insistent, self.pressed_at, self._since = True, now, now

    def tick(self, running: Set[int], now: float) -> None:
        self.agreement.tick(running, now)
        if self.agreement.under_way(running):
            self._since = now

    def is_patient(self, running: Set[int], now: float) -> bool:
        """Whether waiting ranks may yet go on, to the step that they end on."""
        return bool(self.agreement.under_way(running)) or self.agreement.is_asking(running, now)

    def is_finishing_step(self, running: Set[int], now: float) -> bool:
        """Whether every rank that runs is on its way to that step, as far as is known."""
        under_way = self.agreement.under_way(running)
        return bool(under_way) and (under_way == running or self.agreement.is_asking(running, now))

    def wait_for_gpus(self, now: float) -> None:
        self._since = now

    def cleaning_up(self, running: Set[int]) -> set[int]:
        if self.is_insistent:
            return set()
        return {rank for rank in running if (trace := self._ranks[rank].trace) and trace.interrupted_in == self._cell}

    def blocked(self, running: Set[int], waits: Sequence[Wait], now: float) -> set[int]:
        """The ranks that only an abort can free."""
        unresponsive, elapsed = set(running - self.cleaning_up(running)), now - self._since
        still = all((trace := self._ranks[rank].trace) and trace.still >= STILL for rank in unresponsive)
        if elapsed > 2 or (still and elapsed > 1):  # also those in a wait that leaves no record
            return unresponsive
        return {rank for wait in waits for rank in wait.ranks} & unresponsive if still else set()

    def is_overdue(self, running: Set[int], now: float) -> bool:
        return now - self._since > UNSTOPPABLE + self._ranks.slack and not self.cleaning_up(running)
