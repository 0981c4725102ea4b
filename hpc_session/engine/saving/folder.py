"""A save's folder, as a rank reaches it: directly, or through the coordinator if it isn't shared."""

import itertools
import os
import queue
from collections.abc import Callable
from typing import Any

from hpc_session.errors import HpcSessionError
from hpc_session.protocol import timeouts
from hpc_session.protocol.save_link import FileCall, FileReply, Location
from hpc_session.storage import save_files

_IN_ONE_MESSAGE = 1 << 20


class RemoteFiles:
    """Has the coordinator do each operation, one at a time."""

    def __init__(self, send: Callable[[FileCall], None]) -> None:
        self._send, self._numbers = send, itertools.count(1)
        self.is_reachable = True
        self._waiting: dict[int, queue.SimpleQueue[FileReply]] = {}

    def handle(self, reply: FileReply) -> None:
        if waiting := self._waiting.get(reply.number):
            waiting.put(reply)

    def perform(self, call: FileCall) -> FileReply:
        call.number = next(self._numbers)
        replies = self._waiting[call.number] = queue.SimpleQueue()
        try:
            self._send(call)
            return replies.get(timeout=timeouts.SAVE_STALL * self.is_reachable)
        except queue.Empty:
            return FileReply(error="this node doesn't share that folder, and the coordinator does not answer")
        finally:
            del self._waiting[call.number]


class Folder:
    def __init__(
        self, location: Location, remote: RemoteFiles | None = None, on_work: Callable[[int], None] = lambda _: None
    ) -> None:
        """`on_work` gets the bytes that each operation has written, and may raise."""
        self.path, self._on_work = location.folder, on_work
        self._remote = None if os.path.exists(location.marker) else remote

    def call(self, action: Any, name: str = "", offset: int = 0, size: int = 0, data: Any = b"") -> FileReply:
        perform = self._remote.perform if self._remote else save_files.perform
        reply = perform(FileCall(action, self.path, name, offset, size, data))
        if reply.error:
            verb = "read" if action == "read" else "write into"
            raise HpcSessionError(f"Cannot {verb} {self.path}: {reply.error}.", "file")
        self._on_work(len(data))
        return reply

    def read(self, name: str, offset: int, size: int) -> bytes:
        """Less, if the file ends before."""
        step = _IN_ONE_MESSAGE if self._remote else max(1, size)
        parts = []
        for start in range(0, size, step):
            parts.append(self.call("read", name, offset + start, min(step, size - start)).data)
            if len(parts[-1]) < step:
                break
        return b"".join(parts)

    def write(self, name: str, offset: int, data: memoryview) -> None:
        step = _IN_ONE_MESSAGE if self._remote else max(1, len(data))
        for start in range(0, len(data), step):
            self.call("write", name, offset + start, data=data[start : start + step])
