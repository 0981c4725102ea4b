"""What the stop button means for the ranks that still run. Pure.

One press delivers one KeyboardInterrupt to each rank. Ranks that are training first finish a step that they agree on,
unless the button is pressed again. A rank that has received its interrupt is running the user's own clean-up, and is
left to finish, as in a plain kernel. One that hasn't is blocked in compiled code, and is cut free, but not while the
GPUs are getting through sound work. One more press ends all patience.
"""

from collections.abc import Sequence, Set

from hpc_session.coordinator.core.cells.deadlock import STILL, Wait
from hpc_session.coordinator.core.cells.landing import Landing
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.protocol import messages

UNSTOPPABLE = 4.0


class StopButton:
    def __init__(self, cell: int, ranks: Roster, running: Set[int], patience: float | None, now: float) -> None:
        self._cell, self._ranks = cell, ranks
        self.pressed_at = self._since = now
        self.is_insistent = False
        self.landing = Landing(cell, ranks, running, patience, now)

    def press_again(self, running: Set[int], now: float) -> None:
        if self.landing.under_way(running):
            self.landing.give_up(running)
            self.pressed_at = self._since = now
            return
        self._ranks.order(running, messages.Interrupt(self._cell))
        if not self.is_insistent:
            self.is_insistent, self.pressed_at, self._since = True, now, now

    def tick(self, running: Set[int], now: float) -> None:
        self.landing.tick(running, now)
        if self.landing.under_way(running):
            self._since = now

    def is_patient(self, running: Set[int], now: float) -> bool:
        """Whether waiting ranks may yet go on, to the step that they end on."""
        return bool(self.landing.under_way(running)) or self.landing.is_asking(running, now)

    def is_landing(self, running: Set[int], now: float) -> bool:
        """Whether every rank that runs is on its way to that step, as far as is known."""
        under_way = self.landing.under_way(running)
        return bool(under_way) and (under_way == running or self.landing.is_asking(running, now))

    def wait_for_gpus(self, now: float) -> None:
        self._since = now

    def cleaning_up(self, running: Set[int]) -> set[int]:
        if self.is_insistent:
            return set()
        return {rank for rank in running if (trace := self._ranks[rank].trace) and trace.interrupted_in == self._cell}

    def blocked(self, running: Set[int], waits: Sequence[Wait], now: float) -> set[int]:
        """The ranks to cut."""
        deaf, elapsed = set(running - self.cleaning_up(running)), now - self._since
        still = all((trace := self._ranks[rank].trace) and trace.still >= STILL for rank in deaf)
        if elapsed > 2 or (still and elapsed > 1):  # also those in a wait that leaves no record
            return deaf
        return {rank for wait in waits for rank in wait.ranks} & deaf if still else set()

    def is_overdue(self, running: Set[int], now: float) -> bool:
        return now - self._since > UNSTOPPABLE + self._ranks.slack and not self.cleaning_up(running)
