"""The states of a session, a cell, a rank and a shutdown, and the table that moves them.

Code never names a new state. It fires a trigger, which says what has happened, and the table says where that leads.

- A cell that goes well takes its ranks from IDLE to RUNNING and back. It is CHECKING while their collectives are
  compared, since a cell can end without an error and still leave the ranks out of step.
- A cell that fails, or is stopped, first waits for its ranks to finish, and frees those that never would. Then all
  ranks are RECOVERING, also those that didn't run it.
- A rank that can't be freed is STUCK, and the session is BROKEN until it comes back. A DEAD rank, a broken CUDA context
  or a failed recovery leaves it BROKEN until a restart. Cells on the sound ranks still run, for saving work.

A restart makes new ranks, so nothing leads out of DEAD. A trigger that a state has no entry for is a fault of ours.
It changes nothing, since ending a day's training would be worse, and the event log calls it unexpected.
"""

import enum
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

from hpc_session.coordinator.core.event_log import EventLog, Transition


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


class ShutdownState(enum.Enum):
    SIGNAL_HANDLERS = "waiting for the ranks' own signal handlers"
    STOPPING = "stopping the running cell"
    BEFORE_END = "running the before-end cell"
    SAVING = "saving the variables"
    EXITING = "the ranks are exiting"
    FETCHING = "fetching the files that the ranks wrote"


class Trigger(enum.Enum):
    ALLOCATED = enum.auto()  # the nodes are ours
    BEGIN = enum.auto()  # a cell
    DONE = enum.auto()  # the work of this state is finished
    FAULT = enum.auto()  # a cell shows trouble
    STOP = enum.auto()  # the stop button; in a shutdown, the end of the wait for signal handlers
    RECOVER = enum.auto()
    BREAK = enum.auto()  # some rank, or the process group, can't be used
    ABANDON = enum.auto()  # nobody waits for this rank any more
    RESTART = enum.auto()
    END = enum.auto()  # of a session, a cell, or a rank's process


_S, _C, _R, _D, _T = SessionState, CellState, RankState, ShutdownState, Trigger
_RESTART = {_T.RESTART: _S.RESTARTING, _T.END: _S.ENDED}
_SETTLE = {_T.DONE: _S.READY, _T.BREAK: _S.BROKEN}
TRANSITIONS: Mapping[Any, Mapping[Trigger, Any]] = {
    _S.QUEUED: {_T.ALLOCATED: _S.STARTING, _T.END: _S.ENDED},
    _S.STARTING: {_T.DONE: _S.READY, _T.RESTART: _S.STARTING, _T.END: _S.ENDED},
    _S.READY: {_T.BEGIN: _S.RUNNING, _T.BREAK: _S.BROKEN, **_RESTART},
    _S.RUNNING: {_T.FAULT: _S.RECOVERING, **_SETTLE, **_RESTART},
    _S.RECOVERING: {_T.FAULT: _S.RECOVERING, **_SETTLE, **_RESTART},
    _S.BROKEN: {_T.RECOVER: _S.RECOVERING, **dict.fromkeys((_T.BEGIN, _T.FAULT, _T.BREAK), _S.BROKEN), **_RESTART},
    _S.RESTARTING: {**_SETTLE, **_RESTART},
    _S.ENDED: {_T.END: _S.ENDED},
    #
    _C.RUNNING: {_T.DONE: _C.CHECKING, _T.FAULT: _C.FAILING, _T.STOP: _C.STOPPING, _T.END: _C.ENDED},
    _C.CHECKING: {
        _T.DONE: _C.CHECKING,
        _T.FAULT: _C.FAILING,
        _T.STOP: _C.STOPPING,
        _T.RECOVER: _C.RECOVERING,
        _T.END: _C.ENDED,
    },
    _C.FAILING: {
        _T.DONE: _C.FAILING,
        _T.FAULT: _C.FAILING,
        _T.STOP: _C.STOPPING,
        _T.RECOVER: _C.RECOVERING,
        _T.END: _C.ENDED,
    },
    _C.STOPPING: {_T.DONE: _C.STOPPING, _T.FAULT: _C.STOPPING, _T.RECOVER: _C.RECOVERING, _T.END: _C.ENDED},
    _C.RECOVERING: {_T.FAULT: _C.RECOVERING, _T.END: _C.ENDED},
    _C.ENDED: {},
    #
    _R.STARTING: {_T.DONE: _R.IDLE, _T.END: _R.DEAD},
    _R.IDLE: {_T.BEGIN: _R.RUNNING, _T.RECOVER: _R.RECOVERING, _T.END: _R.DEAD},
    _R.RUNNING: {_T.DONE: _R.IDLE, _T.ABANDON: _R.STUCK, _T.END: _R.DEAD},
    _R.RECOVERING: {_T.DONE: _R.IDLE, _T.ABANDON: _R.IDLE, _T.END: _R.DEAD},  # the abort that follows frees it
    _R.STUCK: {_T.DONE: _R.IDLE, _T.END: _R.DEAD},
    _R.DEAD: {},
    #
    _D.SIGNAL_HANDLERS: {_T.STOP: _D.STOPPING},
    _D.STOPPING: {_T.STOP: _D.STOPPING, _T.DONE: _D.BEFORE_END},
    _D.BEFORE_END: {_T.STOP: _D.BEFORE_END, _T.DONE: _D.SAVING},
    _D.SAVING: {_T.STOP: _D.SAVING, _T.DONE: _D.EXITING},
    _D.EXITING: {_T.STOP: _D.EXITING, _T.DONE: _D.FETCHING},
    _D.FETCHING: {_T.STOP: _D.FETCHING},
}
State = TypeVar("State", SessionState, CellState, RankState, ShutdownState)


def next_state(state: State, trigger: Trigger, log: EventLog, subject: str = "", ranks: Iterable[int] = ()) -> State:
    new: State | None = TRANSITIONS[state].get(trigger)
    if new is not state:
        log.add(Transition(subject, state, trigger, new), ranks)
    return new or state


class Machine(Generic[State]):
    def __init__(self, subject: str, state: State, log: EventLog) -> None:
        self._state: State = state
        self._subject, self._log = subject, log

    @property
    def state(self) -> State:
        return self._state

    def fire(self, trigger: Trigger) -> bool:
        """Returns whether the state has changed."""
        old, self._state = self._state, next_state(self._state, trigger, self._log, self._subject)
        return old is not self._state
