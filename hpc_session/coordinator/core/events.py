"""What goes into the coordinator's core, and what comes out."""

from dataclasses import dataclass

from hpc_session.coordinator.core.event_log import EventLog
from hpc_session.coordinator.core.exit_reasons import Ending
from hpc_session.protocol import agent_link, client_link, messages, rank_link, save_link
from hpc_session.protocol.outcomes import Remark
from hpc_session.protocol.request import Owner
from hpc_session.schedulers.status import JobStatus, NodeLog


@dataclass
class AgentPacket:
    peer: bytes
    packet: messages.Packet[agent_link.FromAgent]


@dataclass
class NotebookPacket:
    peer: bytes
    packet: messages.Packet[client_link.FromNotebook]


@dataclass
class Requested:
    peer: bytes
    request: bytes  # its id, for the reply
    message: client_link.FromClient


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
class AgentsExited:
    logs: list[NodeLog]  # those that have an exit status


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
class FileAnswered:
    rank: int
    reply: save_link.FileReply


@dataclass
class FreeSpace:
    """Where saves go."""

    size: int


@dataclass
class FilesCopied:
    remarks: list[Remark]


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
    | AgentsExited
    | ControllerStarted
    | rank_link.Fault
    | agent_link.Signalled
    | Ending
    | Crashed
    | Slept
    | CheckNotebook
    | FileAnswered
    | FreeSpace
    | FilesCopied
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
class SaveRecording:
    """Something has failed, so keep the events that led to it."""


@dataclass
class SaveOwner:
    owner: Owner


@dataclass
class CallFiles:
    """For a rank that doesn't see the folder. It is answered by `FileAnswered`."""

    rank: int
    call: save_link.FileCall


@dataclass
class MeasureSpace:
    """It is answered by `FreeSpace`."""


@dataclass
class TidySaves:
    """A save into this folder has ended, well or not."""

    folder: str


@dataclass
class NoteRestored:
    folder: str


@dataclass
class CopyFiles:
    """Those that would go with these nodes. It is answered by `FilesCopied`."""

    job_id: str
    hosts: list[str]  # of all nodes
    nodes: list[int]


@dataclass
class Release:
    ending: Ending


SaveEffect = CallFiles | MeasureSpace | TidySaves | NoteRestored
Effect = Send | WriteLog | NodeAppeared | PollJob | SaveRecording | SaveOwner | SaveEffect | CopyFiles | Release


class Outbox:
    """Collects the effects of one event."""

    def __init__(self, now: float) -> None:
        self.events = EventLog(now)
        self._effects: list[Effect] = []

    def add(self, effect: Effect) -> None:
        self._effects.append(effect)

    def send(self, peer: bytes, message: messages.Message, request: bytes = b"") -> None:
        self.add(Send(peer, message, request))

    def log(self, text: str) -> None:
        self.add(WriteLog(None, text))

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
