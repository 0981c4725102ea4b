"""Pauses a training loop without leaving it: the main thread waits where the body ends, and takes other cells there."""

import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from hpc_session.engine import faults, frames
from hpc_session.engine.pausing.paused_state import PausedState
from hpc_session.engine.threads import callers
from hpc_session.engine.training.observer import Observer
from hpc_session.protocol import messages, pause_link, rank_link, traces

_TO_SWITCH = 10.0
_PART, _CONSEQUENCE = "record of the paused loop's state", "Cells that ran during the pause may have changed that."
Decision = pause_link.PauseAtStep | pause_link.SetCellAside | pause_link.TakeCellUp


class Pauser:
    def __init__(
        self,
        observer: Observer,
        state: PausedState,
        send: Callable[[messages.Message], None],
        trace: Callable[[], traces.Trace],
    ) -> None:
        # Each part of the rank that knows of the running cell adds what sets that aside, and takes it up again.
        self.contexts: list[Callable[[], AbstractContextManager[None]]] = []
        self.serve: Callable[[], None] = lambda: None  # other cells, for a moment
        self._boundary, self._state, self._send, self._trace = observer.boundary, state, send, trace
        self._boundary.pause.action = self._at_boundary
        self._decisions: queue.SimpleQueue[Decision] = queue.SimpleQueue()
        self._has_switched = threading.Event()
        self._attempt = 0

    def handle(self, order: pause_link.PauseOrder, running: int | None) -> None:
        """On the control thread. `running` is the cell that does."""
        appointment = self._boundary.pause
        match order:
            case pause_link.AskPauseOffer(cell, attempt):
                self._attempt, self._decisions = attempt, queue.SimpleQueue()
                step = appointment.offer(cell, 0).step if cell == running else None
                self._send(pause_link.PauseOffer(attempt, step, self._boundary.period))
            case pause_link.PauseAtStep(int(step), lookahead):
                appointment.aim(step, lookahead)
            case pause_link.PauseAtStep():
                appointment.cancel()
                self._decisions.put(order)
            case _:
                self._has_switched.clear()
                self._decisions.put(order)
                self._has_switched.wait(_TO_SWITCH)  # later orders are meant for the new state

    def _at_boundary(self) -> None:
        decisions = self._decisions
        self._send(pause_link.PauseReached(self._attempt, self._boundary.number, self._trace()))
        if isinstance(decisions.get(), pause_link.SetCellAside):
            # This is inside a trace function, where Python would otherwise trace nothing for a debugger.
            stops = sys.call_tracing(self._pause, (decisions,))
            if stops:
                self._boundary.stop_now()

    def _pause(self, decisions: "queue.SimpleQueue[Decision]") -> bool:
        """Returns whether the loop is to stop."""
        stack_of_loop = list(frames.of_this_cell(callers(sys._getframe(1))))
        with contextlib.ExitStack() as stack:
            stack.callback(self._has_switched.set)
            stack.enter_context(frames.set_aside(sys._getframe()))
            for context in self.contexts:
                stack.enter_context(context())
            stack.enter_context(self._state.plain_modes())
            with faults.guard(_PART, _CONSEQUENCE):
                self._state.record(stack_of_loop)
            self._has_switched.set()
            while decisions.empty():
                self.serve()
            order = decisions.get()
            stops = isinstance(order, pause_link.TakeCellUp) and order.stops
            with faults.guard(_PART, _CONSEQUENCE):
                for remark in self._state.put_back(goes_on=not stops):
                    self._send(rank_link.Said(remark))
        return stops
