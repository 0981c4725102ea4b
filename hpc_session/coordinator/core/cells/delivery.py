"""Sees to it that a cell reaches its ranks. Pure.

The cell itself goes from the notebook through ipyparallel, which may drop it. Each trace names the rank's latest cell,
so the coordinator sees who lacks this one, and has the notebook send it again.
"""

from hpc_session.coordinator.core.cells import explain
from hpc_session.coordinator.core.notebook_peer import Notebook
from hpc_session.protocol import messages

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0
_ANNOUNCE = 30.0


class Delivery:
    def __init__(self, cell: int, notebook: Notebook, slack: float, now: float) -> None:
        self._cell, self._notebook, self._began = cell, notebook, now
        self._sender = notebook.peer
        self._pause = _FIRST_PAUSE + slack
        self._due, self._is_announced = now + self._pause, False

    def is_hopeless(self, lacking: list[int], stall_timeout: float | None, now: float) -> bool:
        """Asks for the cell again, or returns True if it is time to give up."""
        if not lacking or now < self._due:
            return False
        has_sender = self._notebook.peer == self._sender and self._notebook.is_connected
        if not has_sender or now - self._began > (stall_timeout or float("inf")):
            return True
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        self._due = now + self._pause
        self._notebook.tell(messages.Undelivered(self._cell, lacking))
        if now - self._began >= _ANNOUNCE and not self._is_announced:
            self._is_announced = True
            self._notebook.say(explain.undelivered(lacking), self._cell)
        return False
