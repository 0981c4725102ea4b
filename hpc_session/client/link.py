"""A connection to a session's coordinator."""

import itertools
import time
from collections import deque
from typing import TypeVar

import msgspec
import zmq

from hpc_session import records
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages, sockets
from hpc_session.snapshot import Snapshot

T = TypeVar("T", bound=messages.Message)
_decode = msgspec.json.Decoder(messages.ToClient).decode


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


# Users see one kind of error.
Ended.__name__ = Refusal.__name__ = NoAnswer.__name__ = HpcSessionError.__name__
GONE = "its coordinator process was killed"


class Link:
    """Use from one thread at a time."""

    def __init__(self, record: records.Record) -> None:
        self.record = record
        self.pushed: deque[messages.Notice | messages.Outcome] = deque(maxlen=1000)
        self._ids = itertools.count(1)
        self._checked = 0.0
        if not record.process.is_here and record.ended is None:
            raise HpcSessionError(
                f"Session {record.name} runs on {record.process.host}. Log in there to use it, or stop it from here."
            )
        self.require_alive()
        try:
            key = (records.folder(record.name) / "key").read_text()
            self.socket = sockets.client(zmq.Context.instance(), key)
            self.socket.connect(record.address or "")
        except (OSError, ValueError, zmq.ZMQError):
            if reason := self._why_ended():  # a coordinator notes that, removes its key, and only then exits
                raise Ended(record.name, reason) from None
            raise NoAnswer(f"Session {record.name} is starting or ending, or its key is damaged. Try again.") from None

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close()

    def require_alive(self) -> None:
        if time.monotonic() - self._checked < 0.04:
            return
        if not records.is_live(self.record):
            raise Ended(self.record.name, self._why_ended() or GONE)
        self._checked = time.monotonic()

    def _why_ended(self) -> str | None:
        try:
            return records.load(self.record.name).ended
        except HpcSessionError:
            return None if records.is_live(self.record) else "its record is gone"

    def send(self, message: messages.Message) -> bytes:
        request = str(next(self._ids)).encode()
        self.socket.send_multipart(sockets.frames(message, request))
        return request

    def collect(self, request: bytes | None = None) -> messages.Message | None:
        """Takes in what has arrived, up to the reply to `request`."""
        while self.socket.poll(0):
            version, replying_to, body = self.socket.recv_multipart()
            if version != messages.VERSION:
                raise HpcSessionError(f"Session {self.record.name} runs another version of hpc_session. Stop it.")
            message: messages.Message = _decode(body)
            if replying_to == request:
                return message
            if isinstance(message, messages.Notice | messages.Outcome):
                self.pushed.append(message)
        return None

    def ask(self, message: messages.Message, expected: type[T], timeout: float = 120) -> T:
        request, deadline = self.send(message), time.monotonic() + timeout
        while (reply := self.collect(request)) is None:
            if not self.socket.poll(50):
                self.require_alive()
            if time.monotonic() > deadline:
                raise NoAnswer(
                    f"Session {self.record.name} does not answer. `hpc-ddp stop {self.record.name}` ends it."
                )
        if isinstance(reply, messages.Refused):
            raise Refusal(reply)
        assert isinstance(reply, expected)
        return reply

    def snapshot(self, timeout: float = 120) -> Snapshot:
        return self.ask(messages.GetSnapshot(), messages.Status, timeout).snapshot
