"""A connection to a session's coordinator."""

import itertools
import shlex
import time
from typing import TypeVar

import msgspec
import zmq

from hpc_session.errors import ErrorKind, HpcSessionError
from hpc_session.protocol import client_link, messages
from hpc_session.snapshot import Snapshot
from hpc_session.storage import records, saves
from hpc_session.transport import sockets
from hpc_session.transport.stream import HEARTBEAT, Stream
from hpc_session.util.wording import for_session
from hpc_session.views import save_text

T = TypeVar("T", bound=messages.Message)
_decode = msgspec.json.Decoder(messages.Packet[client_link.ToClient]).decode


class Ended(HpcSessionError):
    def __init__(self, name: str, reason: str) -> None:
        first, _, rest = reason.partition("\n")
        super().__init__(f"Session {name} has ended: {first.rstrip('.')}.\n{rest}".rstrip(), "ended")
        self.reason = reason


class Refusal(HpcSessionError):
    def __init__(self, refused: client_link.Refused) -> None:
        super().__init__(refused.reason, refused.kind)


class NoAnswer(HpcSessionError):
    def __init__(self, message: str) -> None:
        super().__init__(message, "no_answer")


# Users see one class of error.
Ended.__name__ = Refusal.__name__ = NoAnswer.__name__ = HpcSessionError.__name__
GONE = (
    "the process that looked after it (its coordinator) was killed.\n"
    "Some sites end all of a user's processes at logout, or those that run for long on a login node. If this recurs, "
    "run Jupyter inside a job."
)


def no_answer(record: records.Record) -> NoAnswer:
    return NoAnswer(f"Session {record.name} does not answer. `hpc-ddp stop {record.name}` ends it.")


def is_of_another_release(record: records.Record) -> bool:
    return record.protocol != messages.VERSION.decode()


def require_alive(record: records.Record) -> None:
    if not records.is_live(record):
        raise ended(record)


def ended(record: records.Record) -> Ended:
    return Ended(record.name, f"{_why_ended(record) or GONE}\n{saved(record)}")


def saved(record: records.Record) -> str:
    """What `restore` would bring back of a session that has ended, or nothing. It is read from the disk."""
    record = records.reload(record) or record
    if not (save := saves.best(saves.of_session(record))):
        return ""
    latest = saves.best(saves.of_notebook(record.owner, save.manifest.cwd, slot := record.request.slot))
    folder = "" if latest and latest.folder == save.folder else f" {shlex.quote(str(save.folder))}"
    return for_session(save_text.news(str(save.folder), save.manifest, f"%hpc_ddp restore{folder}"), slot)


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
                f"Session {record.name} runs on {record.process.host}. Log in there to use it, or stop it from here.",
                "other_host",
            )
        require_alive(record)
        if is_of_another_release(record):
            raise HpcSessionError(
                f"Session {record.name} runs another version of hpc_session, so this one can only list and stop it. "
                f"Run `hpc-ddp stop {record.name}`, and start a new one.",
                "other_version",
            )
        try:
            key = (records.folder(record.name) / "key").read_text()
            self.socket = sockets.lasting_client(zmq.Context.instance(), key, role)
            self.socket.connect(record.address or "")
        except (OSError, ValueError, zmq.ZMQError):
            if _why_ended(record):  # a coordinator notes that, removes its key, and only then exits
                raise ended(record) from None
            raise NoAnswer(f"Session {record.name} is starting or ending, or its key is damaged. Try again.") from None

    def __enter__(self) -> "Link":
        return self

    def __exit__(self, *_: object) -> None:
        self.socket.close(linger=200)  # for the last acknowledgement

    def ask(self, message: client_link.FromClient, expected: type[T], timeout: float = 120) -> T:
        request, began = str(next(self._ids)).encode(), time.monotonic()
        stream: Stream[client_link.FromClient, client_link.ToClient] = Stream()
        reply, due, beat_at = None, [stream.send(message)], began
        while reply is None:
            for packet in due:
                self.socket.send_multipart(sockets.frames(packet, request))
            if self.socket.poll(50):
                _, replying_to, body = self.socket.recv_multipart()
                # A packet that is skipped here is sent again by its own stream.
                reply, due = stream.receive(_decode(body), time.monotonic()) if replying_to == request else (None, [])
                continue
            require_alive(self.record)
            if (now := time.monotonic()) - began > timeout:
                raise no_answer(self.record)
            due, beat_at = ([stream.heartbeat()], now) if now - beat_at > HEARTBEAT else ([], beat_at)
        self.socket.send_multipart(sockets.frames(stream.heartbeat(), request))
        if isinstance(reply, client_link.Refused):
            raise Refusal(reply)
        assert isinstance(reply, expected)
        return reply

    def snapshot(self, timeout: float = 120) -> Snapshot:
        return self.ask(client_link.GetSnapshot(), client_link.Status, timeout).snapshot


def ask(record: records.Record, message: client_link.FromClient, expected: type[T], timeout: float = 120) -> T:
    with Link(record) as link:
        return link.ask(message, expected, timeout)


def start_failure(record: records.Record | None, ended: Ended) -> HpcSessionError:
    stored = record and records.reload(record)
    kind: ErrorKind = "no_gpus" if stored and stored.end_kind == "no_gpus" else "start_failed"
    return HpcSessionError(f"The session could not start: {ended.reason}", kind)
