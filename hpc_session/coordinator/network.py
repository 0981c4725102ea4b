"""How a session's nodes and the notebook's host find each other."""

import asyncio
import functools
import os
import re
from collections.abc import Callable

from hpc_session.protocol import agent_link
from hpc_session.schedulers.allocation import Allocation
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.status import NodeLog
from hpc_session.transport import addresses
from hpc_session.transport.tunnel import relay, reverse_tunnel
from hpc_session.transport.tunnel.gateway import Gateway

Joined = Callable[[], list[str] | None]  # the hosts that are connected, or None once no more will come
ReadLogs = Callable[[], list[NodeLog]]
_INHERITED = re.compile(r"(NCCL|RCCL|GLOO|FI|UCX)_\w*", re.ASCII)


def endpoints(logs: list[NodeLog]) -> list[relay.Endpoint]:
    return [each for log in logs if log.host for each in relay.announced(log.text, relay.NOTICE, relay.Endpoint)]


class Network:
    def __init__(self, plan: Plan, key: str, coordinator_port: int, allocation: Allocation) -> None:
        @functools.cache
        def first_host() -> str | None:
            return next(iter(plan.hosts or allocation.status().hosts), None)

        self._plan, self._key, self._port = plan, key, coordinator_port
        self.gateway = None if plan.here else Gateway(coordinator_port)
        self.dialer = self.gateway and reverse_tunnel.ReverseDialer(
            self.gateway, key, first_host, allocation.network_advice
        )
        if self.gateway:
            listener = addresses.reserve("0.0.0.0", plan.request.port_range)
            self._port = listener.getsockname()[1]
            self.gateway.listen(listener)

    def ticket(self) -> agent_link.Ticket:
        plan, request = self._plan, self._plan.request
        own = [addresses.LOOPBACK] if plan.here else [item.address for item in addresses.interfaces()]
        own = [address for address in own if not address.startswith("127.")] or own
        inherited = [name for name in os.environ if _INHERITED.fullmatch(name) or name in plan.inherited]
        return agent_link.Ticket(
            key=self._key,
            addresses=[request.advertise_address] if request.advertise_address and not plan.here else own,
            port=self._port,
            cwd=os.fsencode(plan.cwd),
            env=dict(pair.split("=", 1) for pair in request.env),
            inherited={name: os.fsencode(os.environ[name]) for name in inherited},
            ranks_per_node=request.world_size if plan.here else None,
            port_range=request.port_range,
            is_relayed=not plan.here,
            ephemeral=[*map(os.fsencode, plan.ephemeral)] if plan.is_in_a_job else None,
        )

    def open_to(self, controller: dict[str, int]) -> None:
        if self.gateway:
            self.gateway.ports |= {controller[name] for name in relay.ENGINE_PORTS}

    def dial_nodes(self, logs: ReadLogs, joined: Joined, log: Callable[[str], None]) -> None:
        """Blocks while nodes may still announce where they listen. Raises if one can't be reached."""
        if self.gateway:
            self.gateway.background.start(self._dial_nodes(logs, joined, log)).result()

    async def _dial_nodes(self, logs: ReadLogs, joined: Joined, log: Callable[[str], None]) -> None:
        assert self.dialer
        calls: dict[str, asyncio.Task[str] | None] = {}
        while (hosts := joined()) is not None:
            for endpoint in endpoints(await asyncio.to_thread(logs)):
                if endpoint.token not in calls:
                    calls[endpoint.token] = asyncio.create_task(self.dialer.reach(endpoint))
                elif (call := calls[endpoint.token]) and call.done():
                    calls[endpoint.token] = None
                    if not call.exception() or endpoint.host not in hosts:
                        log(f"{endpoint.host} can't connect to this host, and is reached by {call.result()}")
            await asyncio.sleep(0.5)

    def close(self) -> None:
        if self.dialer:
            self.dialer.close()
