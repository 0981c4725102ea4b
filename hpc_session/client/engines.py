"""Speaks Jupyter's wire protocol to the engines, through the ipyparallel controller's queue and output relay.

ipyparallel's own Client keeps every cell's output, at quadratic cost, and waits on heartbeats that we don't need.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import msgspec
import zmq

from hpc_session.protocol import cell_link, messages
from hpc_session.transport import addresses, sockets

_DELIMITER = b"<IDS|MSG>"


@dataclass
class Event:
    rank: int
    kind: str
    content: dict[str, Any]
    metadata: dict[str, Any]
    buffers: list[bytes]
    parent: str | None
    own: cell_link.FromRank | None = None  # the content, where the message is one of ours

    @property
    def cell(self) -> int | None:
        return self.metadata.get("cell")


class Engines:
    def __init__(self, info: messages.EngineList) -> None:
        self.epoch, self.identities = info.epoch, info.identities
        self.greeted: set[int] = set()  # queues drop messages until both directions are connected
        self._ranks = {identity: rank for rank, identity in enumerate(info.identities)}
        self._ids = itertools.count()
        ports, key = cast(dict[str, Any], info.controller["client"]), str(info.controller["curve_serverkey"])
        self.requests = sockets.client(zmq.Context.instance(), key)
        self.output = sockets.client(zmq.Context.instance(), key, zmq.SUB)
        self.requests.sndhwm = self.output.rcvhwm = 0
        self.output.subscribe(b"")
        self.requests.connect(f"tcp://{addresses.LOOPBACK}:{ports['mux']}")
        self.output.connect(f"tcp://{addresses.LOOPBACK}:{ports['iopub']}")

    def send(
        self, rank: int, kind: str, content: dict[str, Any] | cell_link.ToRank, buffers: Sequence[Any] = ()
    ) -> str:
        name = f"hpc-{next(self._ids)}"
        if self.requests.closed:  # the ranks have been restarted
            return name
        header = {"msg_id": name, "msg_type": kind, "session": "hpc", "username": "", "version": "5.3"}
        # A front end's text may hold half a surrogate pair, which only json's escapes can carry.
        body = json.dumps(content).encode() if isinstance(content, dict) else messages.encode(content)
        parts = [messages.encode(header), b"{}", b"{}", body, *buffers]
        self.requests.send_multipart([(self.identities[rank] or "").encode(), _DELIMITER, b"", *parts])
        return name

    def receive(self, most: int = 500) -> Iterator[Event]:
        for socket in (self.output, self.requests):
            for _ in range(most):
                if not sockets.has_message(socket):
                    break
                frames = socket.recv_multipart()
                frames = frames[frames.index(_DELIMITER) + 2 :]
                header, parent, metadata, content = map(_parse, frames[:4])
                if (rank := self._ranks.get(metadata.get("engine", ""))) is not None:
                    kind = header["msg_type"]
                    own = msgspec.convert(content, cell_link.FromRank) if kind == cell_link.EVENT else None
                    yield Event(rank, kind, content, metadata, frames[4:], parent.get("msg_id"), own)

    def close(self) -> None:
        self.requests.close()
        self.output.close()


def _parse(frame: bytes) -> Any:
    """Jupyter passes on bytes that aren't UTF-8, such as a file's name in a repr."""
    return json.loads(frame.decode(errors="replace"))
