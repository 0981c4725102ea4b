"""The session's one port on the notebook's host. It leads to the coordinator and the controller, on loopback."""

import asyncio
import contextlib
import socket

from hpc_session.transport import addresses
from hpc_session.transport.tunnel import relay

_TO_SAY_WHERE = 30


class Gateway:
    def __init__(self, coordinator_port: int) -> None:
        self.background = relay.LoopThread()
        self.ports = {coordinator_port}  # nothing else on this host can be reached through it
        self._coordinator_port = coordinator_port

    def listen(self, listener: socket.socket) -> None:
        self._server = self.background.start(
            asyncio.start_server(self._accept, sock=listener, backlog=4096, limit=relay.BUFFER)
        ).result()

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*relay.BROKEN):  # as when a node only tries the address
            header = await asyncio.wait_for(reader.readexactly(relay.HEADER.size), _TO_SAY_WHERE)
            await self.lead((reader, writer), header)

    async def lead(self, link: relay.StreamPair, header: bytes) -> None:
        """What names no port is for the coordinator: an agent's own connection, in any version."""
        mark, port = relay.HEADER.unpack(header)
        port, begun = (port, b"") if mark == relay.MARK else (self._coordinator_port, header)
        with contextlib.closing(link[1]), contextlib.suppress(*relay.BROKEN):
            if port in self.ports:
                relay.keep_alive(link)
                inner = await asyncio.open_connection(addresses.LOOPBACK, port, limit=relay.BUFFER)
                inner[1].write(begun)
                await relay.splice(link, inner)
