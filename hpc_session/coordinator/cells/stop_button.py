"""What the stop button means for the ranks that still run. Pure.

One press delivers one KeyboardInterrupt to each rank. A rank that has received it is running the user's own clean-up,
and is left to finish, as in a plain kernel. One that hasn't is blocked in compiled code, and is cut free, but not while
the GPUs are getting through sound work. A second press ends all patience.
"""

from collections.abc import Sequence, Set

from hpc_session.coordinator.cells.deadlock import STILL, Wait
from hpc_session.coordinator.roster import Roster

UNSTOPPABLE = 4.0


class StopButton:
    def __init__(self, cell: int, ranks: Roster, now: float) -> None:
        self._cell, self._ranks = cell, ranks
        self.pressed_at = self._since = now
        self.is_insistent = False

    def press_again(self, now: float) -> None:
        if not self.is_insistent:
            self.is_insistent, self.pressed_at, self._since = True, now, now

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
