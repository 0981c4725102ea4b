"""How a session's nodes and the notebook's host find each other."""

import asyncio
import os
import re
from collections.abc import Callable
from pathlib import Path

from hpc_session.protocol import messages
from hpc_session.schedulers.plan import Plan
from hpc_session.transport import addresses
from hpc_session.transport.tunnel import relay, reverse_tunnel
from hpc_session.transport.tunnel.gateway import Gateway

Joined = Callable[[], list[str] | None]  # the hosts that are connected, or None once no more will come
_INHERITED = re.compile(r"(NCCL|RCCL|GLOO|FI|UCX)_\w*", re.ASCII)


class Network:
    def __init__(self, plan: Plan, key: str, coordinator_port: int, first_host: Callable[[], str | None]) -> None:
        self._plan, self._key, self._port = plan, key, coordinator_port
        self.gateway = None if plan.here else Gateway(coordinator_port)
        self.caller = reverse_tunnel.Caller(self.gateway, key, first_host) if self.gateway else None
        if self.gateway:
            listener = addresses.reserve("0.0.0.0", plan.request.port_range)
            self._port = listener.getsockname()[1]
            self.gateway.listen(listener)

    def ticket(self) -> messages.Ticket:
        plan, request = self._plan, self._plan.request
        own = [addresses.LOOPBACK] if plan.here else [item.address for item in addresses.interfaces()]
        own = [address for address in own if not address.startswith("127.")] or own
        inherited = [name for name in os.environ if _INHERITED.fullmatch(name) or name in plan.inherited]
        return messages.Ticket(
            key=self._key,
            addresses=[request.advertise_address] if request.advertise_address and not plan.here else own,
            port=self._port,
            cwd=os.fsencode(plan.cwd),
            env=dict(pair.split("=", 1) for pair in request.env),
            inherited={name: os.fsencode(os.environ[name]) for name in inherited},
            ranks_per_node=request.world_size if plan.here else None,
            port_range=request.port_range,
            is_relayed=not plan.here,
        )

    def open_to(self, controller: dict[str, int]) -> None:
        if self.gateway:
            self.gateway.ports |= {controller[name] for name in relay.ENGINE_PORTS}

    def answer_doors(self, folder: Path, joined: Joined, log: Callable[[str], None]) -> None:
        """Blocks while nodes may still announce doors. Raises if one can't be reached."""
        if self.gateway:
            self.gateway.background.start(self._answer_doors(folder, joined, log)).result()

    async def _answer_doors(self, folder: Path, joined: Joined, log: Callable[[str], None]) -> None:
        assert self.caller
        calls: dict[str, asyncio.Task[str] | None] = {}
        while (hosts := joined()) is not None:
            for door in await asyncio.to_thread(reverse_tunnel.read, folder):
                if door.token not in calls:
                    calls[door.token] = asyncio.create_task(self.caller.reach(door))
                elif (call := calls[door.token]) and call.done():
                    calls[door.token] = None
                    if not call.exception() or door.host not in hosts:
                        log(f"{door.host} can't connect to this host, and is reached by {call.result()}")
            await asyncio.sleep(0.5)

    def close(self) -> None:
        if self.caller:
            self.caller.close()
