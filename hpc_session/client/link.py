"""A connection to a session's coordinator."""

import itertools
import time
from typing import TypeVar

import msgspec
import zmq

from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.snapshot import Snapshot
from hpc_session.storage import records
from hpc_session.transport import sockets

T = TypeVar("T", bound=messages.Message)
decode = msgspec.json.Decoder(messages.ToClient | messages.Packet[messages.ToNotebook]).decode


class Ended(HpcSessionError):
    def __init__(self, name: str, reason: str) -> None:
        first, _, rest = reason.partition("\n")
        super().__init__(f"Session {name} has ended: {first.rstrip('.')}.\n{rest}".rstrip())
        self.reason = reason


class Refusal(HpcSessionError):
    def __init__(self, refused: messages.Refused) -> None:
        super().__init__(refused.reason)
        self.kind = refused.kind


class NoAnswer(HpcSessionError):
    pass


class OtherVersion(HpcSessionError):
    pass


# Users see one kind of error.
Ended.__name__ = Refusal.__name__ = NoAnswer.__name__ = OtherVersion.__name__ = HpcSessionError.__name__
_REPEAT_AFTER = 4.0
GONE = (
    "the process that looked after it (its coordinator) was killed.\n"
    "Some sites end all of a user's processes at logout, or those that run for long on a login node. If this recurs, "
    "run Jupyter inside a job."
)


def no_answer(record: records.Record) -> NoAnswer:
    return NoAnswer(f"Session {record.name} does not answer. `hpc-ddp stop {record.name}` ends it.")


def require_alive(record: records.Record) -> None:
    if not records.is_live(record):
        raise ended(record)


def ended(record: records.Record) -> Ended:
    return Ended(record.name, _why_ended(record) or GONE)


def _why_ended(record: records.Record) -> str | None:
    if current := records.reload(record):
        return current.ended and f"{current.ended}\n{current.epilogue}".rstrip()
    return None if records.is_live(record) else "its record is gone"


class Link:
    """Makes requests, and waits for their replies. Use it from one thread at a time."""

    def __init__(self, record: records.Record, role: bytes = b"client-") -> None:
        self.record = record
        self._ids = itertools.count(1)
        if not record.process.is_here and record.ended is None:
            raise HpcSessionError(
                f"Session {record.name} runs on {record.process.host}. Log in there to use it, or stop it from here."
            )
        require_alive(record)
        try:
            key = (records.folder(record.name) / "key").read_text()
            self.socket = sockets.lasting_client(zmq.Context.instance(), key, role)
            self.socket.connect(record.address or "")
        except (OSError, ValueError, zmq.ZMQError):
            if reason := _why_ended(record):  # a coordinator notes that, removes its key, and only then exits
                raise Ended(record.name, reason) from None
            raise NoAnswer(f"Session {record.name} is starting or ending, or its key is damaged. Try again.") from None

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def send(self, message: messages.FromClient) -> bytes:
        request = str(next(self._ids)).encode()
        self.socket.send_multipart(sockets.frames(message, request))
        return request

    def ask(self, message: messages.FromClient, expected: type[T], timeout: float = 120) -> T:
        request, began, repeats = self.send(message), time.monotonic(), 0
        while (reply := self._reply_to(request)) is None:
            require_alive(self.record)
            if (waited := time.monotonic() - began) > timeout:
                raise no_answer(self.record)
            if waited > _REPEAT_AFTER * 2**repeats and not isinstance(
                message, messages.Restart | messages.InterruptCell | messages.Ask | messages.BeforeEnd
            ):
                self.socket.send_multipart(sockets.frames(message, request))  # a reconnection may have lost it
                repeats += 1
        if isinstance(reply, messages.Refused):
            raise Refusal(reply)
        assert isinstance(reply, expected)
        return reply

    def _reply_to(self, request: bytes) -> messages.Message | None:
        """A packet that is skipped here is sent again by its stream."""
        while self.socket.poll(50):
            version, replying_to, body = self.socket.recv_multipart()
            is_known = version in (messages.VERSION, messages.BASIC_VERSION)
            if not is_known or (version == messages.BASIC_VERSION and not replying_to):  # as 0.1 refuses
                raise OtherVersion(
                    f"Session {self.record.name} runs another version of hpc_session, so this one can only watch "
                    f"and stop it. Run `hpc-ddp stop {self.record.name}`, and start a new one."
                )
            if replying_to == request:
                message: messages.Message = decode(body)
                return message
        return None

    def snapshot(self, timeout: float = 120) -> Snapshot:
        return self.ask(messages.GetSnapshot(), messages.Status, timeout).snapshot


def ask(record: records.Record, message: messages.FromClient, expected: type[T], timeout: float = 120) -> T:
    with Link(record) as link:
        return link.ask(message, expected, timeout)
