"""Follows one save, from the wish for it to its result.

Between cells, the ranks that are sound save at once. In a cell that trains, they first agree on a step. If the cell
doesn't train, or ends before that step, the save waits and tries again. So does one that a rank has died in.
Independent ranks each take their own next step, and those that have finished need none.
"""

from typing import Literal, Protocol

from msgspec.structs import replace

from hpc_session.coordinator.core.cells.cell import Cell
from hpc_session.coordinator.core.membership.roster import NODE_GONE, Roster
from hpc_session.coordinator.core.states import CellState, RankState
from hpc_session.protocol import client_link, save_link, timeouts
from hpc_session.util.units import format_duration

Purpose = Literal["typed", "restart", "start", "backup", "periodic", "end"]
_ASK_EVERY = 1.0  # for a step
_TO_OFFER = 2.0
_TO_FOLLOW = timeouts.long(60)  # from the first rank that reaches the step, to the last
_NO_RANK = "no rank is left that could save"


class OrderSource(Protocol):
    def order_for(self, run: "SaveRun", ranks: list[int], is_broken: bool) -> save_link.Save: ...


class SaveRun:
    def __init__(
        self,
        number: int,
        purpose: Purpose,
        location: save_link.Location,
        roster: Roster,
        orders: OrderSource,
    ) -> None:
        self.status = client_link.SaveStatus(number, "waiting", location.folder)
        self.purpose, self.location, self._roster = purpose, location, roster
        self.order: save_link.Save | None = None  # of the attempt that is under way
        self.began: float | None = None  # when the first rank did
        self.has_tried = False
        self.replaces: save_link.Replaced = "nothing"
        self._orders = orders
        self._cell: Cell | None = None  # in which it is made
        self._training: set[int] = set()  # the ranks that save on a step of it
        self._offers: dict[int, int | None] | None = None
        self._asked = self._moved = float("-inf")
        self._progress: dict[int, save_link.SaveProgress] = {}

    @property
    def is_over(self) -> bool:
        return self.status.state in ("done", "failed")

    @property
    def is_in_a_cell(self) -> bool:
        return self._cell is not None

    def handle(
        self, rank: int, event: save_link.SaveOffer | save_link.SaveProgress | save_link.SaveResult, now: float
    ) -> None:
        if not self.order or event.token != self.order.manifest.token or self.is_over:
            return
        match event:
            case save_link.SaveOffer(_, step) if self._offers is not None:
                self._offers[rank] = step
            case save_link.SaveProgress():
                self._progress[rank], self._moved = event, now
                self.began = now if self.began is None else self.began
                self.status.state, self.status.written = (
                    "working",
                    sum(each.written for each in self._progress.values()),
                )
            case save_link.SaveResult(_, manifest, problem, is_final):
                self.status.manifest, self._moved = manifest or self.status.manifest, now
                if problem:
                    self.give_up(problem)
                elif is_final:
                    self.status.state = "done"

    def give_up(self, problem: str) -> None:
        """What has been published stays."""
        self._withdraw()
        self.status.state, self.status.problem = "failed", problem

    def _withdraw(self) -> None:
        if self.order:
            self._roster.order(self.order.ranks, save_link.CancelSave(self.order.manifest.token))
        self.order = self._cell = self._offers = self.began = None
        self._progress, self.status.state = {}, "waiting"

    def tick(self, cell: Cell | None, is_recovering: bool, is_broken: bool, now: float) -> None:
        if self.is_over:
            return
        if self.order:
            self._watch(self.order, cell, now)
        if self.order or self.is_over or is_recovering:
            return
        if not cell:
            self._begin(is_broken, now)
        elif (
            self.purpose in ("typed", "periodic")
            and _trains_on_all(cell, self._roster)
            and now - self._asked >= _ASK_EVERY
        ):
            self._cell = cell
            self.order = self._orders.order_for(self, list(range(len(self._roster))), False)
            self._offers, self._asked = {}, now
            self._training = set(cell.running)
            self._roster.order(self._training, save_link.AskSaveOffer(self.order.manifest.token, cell.number))

    def _begin(self, is_broken: bool, now: float) -> None:
        if not (ranks := participants(self._roster)):
            self.status.kind = "no_save"
            return self.give_up(_NO_RANK)
        self.order, self._moved, self.has_tried = self._orders.order_for(self, ranks, is_broken), now, True
        self.status.state = "working"
        self._roster.order(ranks, self.order)

    def _watch(self, order: save_link.Save, cell: Cell | None, now: float) -> None:
        has_all_begun = len(self._progress) == len(order.ranks)
        can_go_on = (
            cell
            and cell is self._cell
            and not cell.is_troubled
            and (has_all_begun or (_trains_on_all(cell, self._roster) and self._training <= cell.running))
        )
        has_death = any(rank.is_dead for rank in self._roster.pick(order.ranks))
        if has_death and self.replaces != "nothing":  # the others' save would lack what only that rank had
            self.give_up("a rank died meanwhile. The folder still has a whole save. Save the rest into another one")
        elif has_death or (self._cell and not can_go_on):
            self._withdraw()
        elif self._offers is not None:
            self._agree(order, self._offers, now)
        elif self._cell and not has_all_begun:
            if self.began is not None and now - self.began > _TO_FOLLOW:  # the ranks don't train in step
                self._withdraw()
                self._asked = now + 10 * _TO_FOLLOW
        elif now - self._moved > timeouts.SAVE_STALL:
            self.give_up(
                f"it stood still for {format_duration(timeouts.SAVE_STALL)}. The disk, or an object's pickling, hangs"
            )

    def _agree(self, order: save_link.Save, offers: dict[int, int | None], now: float) -> None:
        steps = [step for step in offers.values() if step is not None]
        if len(steps) == len(self._training):
            self._offers, self.has_tried = None, True
            if self._cell and self._cell.is_independent:
                for rank in order.ranks:
                    self._roster.order([rank], replace(order, at_step=offers.get(rank)))
            else:
                order.at_step = max(steps)
                self._roster.order(None, order)
        elif len(steps) < len(offers) or now - self._asked > _TO_OFFER + self._roster.slack:
            self._withdraw()


def _trains_on_all(cell: Cell, roster: Roster) -> bool:
    ready = cell.running | roster.within(RankState.IDLE) - roster.lost if cell.is_independent else cell.running
    is_training = cell.state is CellState.RUNNING and bool(cell.running) and not (cell.pauses or cell.is_map)
    return is_training and len(ready) == len(roster)


def participants(roster: Roster) -> list[int]:
    """A rank whose CUDA context is broken still has the variables on its CPU."""
    ranks = sorted(roster.within(RankState.IDLE))
    if not set(ranks) - roster.lost:  # one that waits in a collective changes nothing meanwhile
        stuck = roster.pick(roster.within(RankState.STUCK))
        ranks = sorted([*ranks, *(rank.rank for rank in stuck if rank.trace and rank.trace.in_collective)])
    has_store = not roster or not roster[0].death or roster[0].death != NODE_GONE
    return ranks if has_store else ranks[:1]
