"""Brings a cell's ranks to wait behind one step of its loop. `protocol.pause_link` has the order of the messages."""

from dataclasses import dataclass

from hpc_session.coordinator.core.cells import stop_button
from hpc_session.coordinator.core.cells.cell import Cell
from hpc_session.coordinator.core.membership.roster import Roster
from hpc_session.coordinator.core.states import CellState
from hpc_session.protocol import client_link, pause_link, timeouts
from hpc_session.protocol.outcomes import Remark

_ASK_EVERY = 0.5
_TO_OFFER = 2.0
_TO_FOLLOW = timeouts.long(60)  # from the first rank that reaches the step, to the last
RESUMED = Remark("loop_resumed", "The loop goes on.")


@dataclass(frozen=True)
class PausedCell:
    number: int
    begin: client_link.BeginCell
    step: int

    @property
    def remark(self) -> Remark:
        text = f"The loop is paused after step {self.step}. Rank cells work meanwhile, and `%hpc_ddp resume` goes on."
        return Remark("paused", text, step=self.step)


class PauseAgreement:
    """It asks again and again, for as long as the cell makes no steps."""

    def __init__(self, cell: Cell, roster: Roster, number: int) -> None:
        self.cell, self._roster = cell, roster
        self._attempts = number << 32  # a late answer to an earlier agreement must match no attempt of this one
        self._attempt: int | None = None
        self._offers: dict[int, pause_link.PauseOffer] = {}
        self._reached: dict[int, int] = {}
        self._is_aimed = False
        self._asked = self._first_reached = float("-inf")

    def handle(self, rank: int, event: pause_link.PauseEvent, now: float) -> None:
        if event.attempt != self._attempt:
            return
        if isinstance(event, pause_link.PauseOffer):
            self._offers[rank] = event
        else:
            self._first_reached = self._first_reached if self._reached else now
            self._reached[rank] = event.number
            self._roster[rank].note_trace(event.trace, now)

    def withdraw(self) -> None:
        if self._attempt is not None:
            self._roster.order(self.cell.targets, pause_link.PauseAtStep(None))
        self._attempt, self._offers, self._reached, self._is_aimed = None, {}, {}, False

    def tick(self, now: float) -> PausedCell | None:
        """Returns the cell once it is set aside."""
        cell, size = self.cell, len(self.cell.targets)
        if cell.state is not CellState.RUNNING or len(cell.running) < size:
            self.withdraw()
        elif self._attempt is None and now - self._asked >= _ASK_EVERY:
            self._attempts += 1
            self._attempt, self._asked = self._attempts, now
            self._roster.order(cell.targets, pause_link.AskPauseOffer(cell.number, self._attempt))
        elif self._attempt is not None and not self._is_aimed:
            self._agree(now)
        elif len(self._reached) == size:
            self._roster.order(cell.targets, pause_link.SetCellAside())
            return PausedCell(cell.number, cell.begin, self._reached[min(self._reached)])
        elif self._reached and now - self._first_reached > (_TO_OFFER if cell.waits else _TO_FOLLOW):  # out of step
            self.withdraw()
        return None

    def _agree(self, now: float) -> None:
        steps = [offer.step for offer in self._offers.values() if offer.step is not None]
        if len(steps) == len(self.cell.targets):
            lookahead = stop_button.lookahead(max(offer.period for offer in self._offers.values()))
            self._is_aimed = True
            if self.cell.is_independent:
                for rank, offer in self._offers.items():
                    self._roster.order([rank], pause_link.PauseAtStep(offer.step, lookahead))
            else:
                self._roster.order(self.cell.targets, pause_link.PauseAtStep(max(steps), lookahead))
        elif len(steps) < len(self._offers) or now - self._asked > _TO_OFFER + self._roster.slack:
            self.withdraw()
