"""Has the ranks agree on the step after which the stop button ends their training. Pure.

Each rank offers the earliest step that it can end on, and gets the latest of all offers. `engine.training.landing` has
the rank's side. A rank that is not training, or gives up, is interrupted as usual.
"""

from collections.abc import Mapping, Set

from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.protocol import messages

_TO_ANSWER = 0.5  # a rank that holds Python's lock can't
_IN_LOCKSTEP = 32  # steps; ranks that are further apart train on their own, unless they can catch up within
_TO_CATCH_UP = 2.0  # these seconds


class Landing:
    def __init__(self, cell: int, roster: Roster, running: Set[int], patience: float | None, now: float) -> None:
        """Without any `patience`, no rank waits for a step."""
        self._cell, self._roster, self._began = cell, roster, now
        self._unheard = set(running)
        self._offers: dict[int, messages.Landing] = {}
        self._target: int | None = None
        self.number: int | None = None  # what the user calls the target
        roster.order(running, messages.Interrupt(cell, on_step=patience is not None, patience=patience or 0))

    def hear(self, rank: int, answer: messages.Landing) -> None:
        self._unheard.discard(rank)
        if answer.step is None:
            self._offers.pop(rank, None)
            return
        self._offers[rank] = answer
        if self._target is not None:
            self._roster.order([rank], messages.Land(self._cell, max(self._target, answer.step)))

    def tick(self, running: Set[int], now: float) -> None:
        if self._target is not None or not self._offers or self.is_asking(running, now):
            return
        latest = max(self._offers.values(), key=lambda offer: offer.step or 0)
        self._target, self.number = latest.step or 0, latest.number
        alone = {rank for rank, offer in self._offers.items() if not _can_reach(offer, self._target)}
        self._roster.order(self._offers.keys() - alone, messages.Land(self._cell, self._target))
        for rank in alone:
            self._roster.order([rank], messages.Land(self._cell, self._offers[rank].step))

    def is_asking(self, running: Set[int], now: float) -> bool:
        return bool(self._unheard & running) and now - self._began < _TO_ANSWER + self._roster.slack

    def under_way(self, running: Set[int]) -> set[int]:
        return self._offers.keys() & running

    def give_up(self, running: Set[int]) -> None:
        self._roster.order(self.under_way(running), messages.Land(self._cell, None))
        self._offers.clear()


def _can_reach(offer: messages.Landing, target: int) -> bool:
    gap = target - (offer.step or 0)
    return gap <= _IN_LOCKSTEP or gap * offer.period <= _TO_CATCH_UP


def last_step(finished: Mapping[int, messages.Finished]) -> int | None:
    """The last step that all of these ranks have finished in their cell, if it is the same."""
    trainings = [end.training or messages.Training() for end in finished.values()]
    return trainings[0].number if len({each.steps for each in trainings}) == 1 and trainings[0].steps else None


def common_step(finished: Mapping[int, messages.Finished]) -> int | None:
    """The step on which all of these ranks have landed, if they have."""
    trainings = [end.training or messages.Training() for end in finished.values()]
    return last_step(finished) if all(each.has_landed and not each.is_midway for each in trainings) else None
