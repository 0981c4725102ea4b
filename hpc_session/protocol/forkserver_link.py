"""The messages between an agent and its fork server, the process that has imported torch."""

from hpc_session.protocol.agent_link import EngineSpec, Reloading, Signalled
from hpc_session.protocol.messages import Message
from hpc_session.protocol.rank_link import Failed


class Imported(Message):
    versions: dict[str, str]
    gpu_build: bool


class Refresh(Message):
    """Before a restart. Answered by `Imported`, or by `Failed`."""

    env: dict[bytes, bytes]
    version: str


class Fork(Message):
    """Comes with descriptors: a listening socket for the store, or a rank's link, output and stack file."""

    spec: EngineSpec | None  # None: the store
    controller: dict[str, object] = {}
    defaults: dict[str, str] = {}  # the fork server has the node's variables itself
    followed: list[str] = []  # those among them that have the notebook's value
    problems: dict[str, str] = {}  # the fork server adds why each capability that has failed its proof did so


class Forked(Message):
    identity: str
    pid: int


class Reaped(Message):
    pid: int
    code: int  # negative: the signal


ToForkserver = Refresh | Fork
FromForkserver = Imported | Failed | Reloading | Forked | Reaped | Signalled
