"""The states of a session, a cell and a rank, and the moves between them.

A session holds ranks, and runs one cell at a time on some or all of them. The three move together:

- A cell that goes well takes its ranks from IDLE to RUNNING and back. It is CHECKING while their collectives are
  compared, since a cell can end without an error and still leave the ranks out of step.
- A cell that fails, or is stopped, first waits for its ranks to finish, and cuts free those that never would. Then all
  ranks are RECOVERING, also those that didn't run it.
- A rank that can't be freed is STUCK, and the session is BROKEN until it comes back. A DEAD rank, a broken CUDA context
  or a failed recovery leaves it BROKEN until a restart. Cells on the sound ranks still run, for saving work.

A restart makes new ranks, so nothing leads out of DEAD. A move that no table allows is a fault of ours. It is made all
the same, since ending a day's training would be worse, and the event log calls it unexpected.
"""

import enum
from collections.abc import Mapping, Set
from typing import Any, Generic, TypeVar

from hpc_session.coordinator.core.event_log import EventLog


class SessionState(enum.Enum):
    QUEUED = enum.auto()
    STARTING = enum.auto()
    READY = enum.auto()
    RUNNING = enum.auto()
    RECOVERING = enum.auto()  # from a cell's first sign of trouble
    BROKEN = enum.auto()
    RESTARTING = enum.auto()  # unlike STARTING, it keeps the allocation if it fails
    ENDED = enum.auto()


class CellState(enum.Enum):
    RUNNING = enum.auto()
    CHECKING = enum.auto()
    FAILING = enum.auto()
    STOPPING = enum.auto()
    RECOVERING = enum.auto()
    ENDED = enum.auto()


class RankState(enum.Enum):
    STARTING = enum.auto()
    IDLE = enum.auto()
    RUNNING = enum.auto()
    RECOVERING = enum.auto()
    STUCK = enum.auto()
    DEAD = enum.auto()


_S, _C, _R = SessionState, CellState, RankState
TRANSITIONS: Mapping[Any, Set[Any]] = {
    _S.QUEUED: {_S.STARTING, _S.ENDED},
    _S.STARTING: {_S.READY, _S.ENDED},
    _S.READY: {_S.RUNNING, _S.BROKEN, _S.RESTARTING, _S.ENDED},
    _S.RUNNING: {_S.READY, _S.RECOVERING, _S.BROKEN, _S.RESTARTING, _S.ENDED},
    _S.RECOVERING: {_S.READY, _S.BROKEN, _S.RESTARTING, _S.ENDED},
    _S.BROKEN: {_S.RECOVERING, _S.RESTARTING, _S.ENDED},
    _S.RESTARTING: {_S.READY, _S.BROKEN, _S.ENDED},
    _S.ENDED: set(),
    #
    _C.RUNNING: {_C.CHECKING, _C.FAILING, _C.STOPPING, _C.ENDED},
    _C.CHECKING: {_C.FAILING, _C.STOPPING, _C.RECOVERING, _C.ENDED},
    _C.FAILING: {_C.STOPPING, _C.RECOVERING, _C.ENDED},
    _C.STOPPING: {_C.RECOVERING, _C.ENDED},
    _C.RECOVERING: {_C.ENDED},
    _C.ENDED: set(),
    #
    _R.STARTING: {_R.IDLE, _R.DEAD},
    _R.IDLE: {_R.RUNNING, _R.RECOVERING, _R.DEAD},
    _R.RUNNING: {_R.IDLE, _R.STUCK, _R.DEAD},
    _R.RECOVERING: {_R.IDLE, _R.DEAD},
    _R.STUCK: {_R.IDLE, _R.DEAD},
    _R.DEAD: set(),
}
State = TypeVar("State", SessionState, CellState, RankState)


def describe_move(old: State, new: State) -> str:
    return f"{old.name.lower()} -> {new.name.lower()}" + ("" if new in TRANSITIONS[old] else " (unexpected)")


class Machine(Generic[State]):
    def __init__(self, subject: str, state: State, events: EventLog) -> None:
        self.state: State = state
        self._subject, self._events = subject, events

    def move(self, new: State) -> None:
        if new is not self.state:
            self._events.add(f"{self._subject}: {describe_move(self.state, new)}")
            self.state = new
