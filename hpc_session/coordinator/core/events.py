"""What goes into the coordinator's core, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hpc_session.protocol import messages
from hpc_session.schedulers.replies import JobEnd, JobStatus


@dataclass
class AgentPacket:
    peer: bytes
    packet: messages.Packet[messages.FromAgent]


@dataclass
class NotebookPacket:
    peer: bytes
    packet: messages.Packet[messages.FromNotebook]


@dataclass
class Requested:
    peer: bytes
    request: bytes  # its id, for the reply
    message: messages.FromClient


@dataclass
class Unreachable:
    peer: bytes


@dataclass
class JobSubmitted:
    job_id: str


@dataclass
class ControllerStarted:
    connection: dict[str, object]


@dataclass
class Ending:
    reason: str
    is_failure: bool = False  # then the scheduler and the logs may explain it better
    blamed: Sequence[str] = ()  # the hosts that the reason names
    unreported: Sequence[str] = ()  # others whose logs may help
    cause: JobEnd | None = None
    kind: Literal["signal", "time limit", "other"] = "other"  # the first two are for the ranks' own handlers too
    epilogue: str = ""


@dataclass
class CheckNotebook:
    """Only a message to a kernel shows that it has died."""


@dataclass
class Slept:
    """The coordinator's own process was suspended."""

    seconds: float


@dataclass
class Crashed:
    """A fault of the coordinator's own."""

    ending: Ending


@dataclass
class Tick:
    """Follows each batch of events, and comes at least every `interval` seconds."""

    wall_time: float


Event = (
    AgentPacket
    | NotebookPacket
    | Requested
    | Unreachable
    | JobSubmitted
    | JobStatus
    | ControllerStarted
    | messages.Fault
    | messages.Signalled
    | Ending
    | Crashed
    | Slept
    | CheckNotebook
    | Tick
)


@dataclass
class Send:
    peer: bytes
    message: messages.Message
    request: bytes = b""


@dataclass
class WriteLog:
    rank: int | None  # None: the session's own log
    text: str


@dataclass
class NodeAppeared:
    """The first agent has connected: start the controller, and ask about the job."""


@dataclass
class PollJob:
    """Nodes are silent, or have got a signal: the scheduler may know why."""

    after_signal: bool = False


@dataclass
class SaveOwner:
    owner: messages.Owner


@dataclass
class Release:
    ending: Ending


Effect = Send | WriteLog | NodeAppeared | PollJob | SaveOwner | Release
