"""The messages between the coordinator and a rank that pause a training loop, and let it go on.

The ranks first agree on a step, as for a stop. Each then waits behind that step. Only when all do is the cell set
aside, so a pause that some rank never reaches can still be withdrawn.
"""

from hpc_session.protocol.messages import Message
from hpc_session.protocol.traces import Trace


class AskPauseOffer(Message):
    cell: int
    attempt: int


class PauseOffer(Message):
    attempt: int
    step: int | None  # the earliest of the cell's steps that it can pause after; None: it isn't training
    period: float  # seconds for each step


class PauseAtStep(Message):
    step: int | None  # None withdraws the pause
    lookahead: int = 0


class PauseReached(Message):
    attempt: int
    number: int  # what the user calls the step
    trace: Trace


class SetCellAside(Message):
    """All have reached it. From now on the rank takes other cells."""


class TakeCellUp(Message):
    stops: bool  # the loop gets a KeyboardInterrupt, in place of its next iteration


PauseEvent = PauseOffer | PauseReached
PauseOrder = AskPauseOffer | PauseAtStep | SetCellAside | TakeCellUp
