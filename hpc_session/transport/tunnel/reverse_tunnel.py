"""Reaches the nodes that can't connect to the notebook's host: directly, or by ssh to the job's first node."""

import asyncio
import contextlib
import functools
import itertools
from collections.abc import Awaitable, Callable

from hpc_session.errors import HpcSessionError
from hpc_session.transport.tunnel import relay
from hpc_session.transport.tunnel.gateway import Gateway
from hpc_session.transport.tunnel.ssh_forward import TO_LOG_IN, SshForward, SshLogin

Dial = Callable[[], Awaitable[relay.StreamPair]]
_TO_CONNECT = 4
_SPARES = 4
_ENDPOINTS_PER_FORWARD = 16  # sshd often has 1,024 descriptors, and a node of 8 ranks takes about 50
_ADVICE = (
    "Make `ssh` to a job's nodes work without a prompt; or ask the site for open ports in either direction, and set "
    "port_range in the configuration; or run Jupyter inside a job."
)


class ReverseDialer:
    def __init__(self, gateway: Gateway, key: str, first_host: Callable[[], str | None], advice: str = "") -> None:
        """With `advice` for the user of its own, an allocation has no ssh."""
        self.advice = advice
        self._forwarders: list[SshForward] = []
        self._login, self._by_ssh = SshLogin(), itertools.count()
        self._gateway, self._key, self._first_host = gateway, key, first_host

    async def _proven(self, endpoint: relay.Endpoint, connect: Dial, seconds: float) -> relay.StreamPair:
        link = await asyncio.wait_for(connect(), seconds)
        try:
            await relay.prove(link, self._key + endpoint.token, is_listener=False)
        except BaseException:
            link[1].close()
            raise
        relay.keep_alive(link)
        return link

    def directly(self, endpoint: relay.Endpoint) -> dict[str, Dial]:
        """Each way, by its description."""
        connect = functools.partial(asyncio.open_connection, limit=relay.BUFFER)
        return {
            f"{address}:{endpoint.port}": functools.partial(
                self._proven, endpoint, functools.partial(connect, address, endpoint.port), _TO_CONNECT
            )
            for address in endpoint.addresses
        }

    def by_ssh(self, endpoint: relay.Endpoint) -> dict[str, Dial]:
        if self.advice:
            return {}
        host = self._first_host() or endpoint.host
        if (index := next(self._by_ssh) // _ENDPOINTS_PER_FORWARD) >= len(self._forwarders):
            self._forwarders.append(SshForward(self._login))
        forwarder = self._forwarders[index]
        return {
            f"ssh {host}, then {address}:{endpoint.port}": functools.partial(
                self._proven, endpoint, functools.partial(forwarder.dial, host, address, endpoint.port), 3 * TO_LOG_IN
            )
            for address in endpoint.addresses
        }

    async def reach(self, endpoint: relay.Endpoint) -> str:
        """Keeps connections waiting at that node from now on. Returns the way."""
        tried: list[str] = []
        for kind in (self.directly, self.by_ssh, self.directly):  # the network may only have paused
            ways = await asyncio.to_thread(kind, endpoint)
            way, failures = await first_open(ways)
            if way:
                for _ in range(_SPARES):
                    self._gateway.background.start(self._keep_spare(ways[way]))
                return way
            tried += [failure for failure in failures if failure not in tried]
        tried += [f"ssh said: {said}" for forwarder in self._forwarders[-1:] if (said := forwarder.complaint())]
        raise HpcSessionError(
            f"There is no way between {endpoint.host} and the notebook's host. From the node: Tried {endpoint.tried}. "
            f"From here: Tried {', '.join(tried)}. {self.advice or _ADVICE}",
            "start_failed",
        )

    def close(self) -> None:
        for forwarder in self._forwarders:
            forwarder.close()

    async def _keep_spare(self, dial: Dial) -> None:
        while True:
            try:
                link = await dial()
                with contextlib.ExitStack() as unused:
                    unused.callback(link[1].close)
                    header = await link[0].readexactly(relay.HEADER.size)
                    unused.pop_all()
                self._gateway.background.start(self._gateway.lead(link, header))
            except relay.BROKEN:  # the coordinator judges a node by its silence
                await asyncio.sleep(1)


async def first_open(ways: dict[str, Dial]) -> tuple[str | None, list[str]]:
    """The way that works first, and how those before it failed."""

    async def attempt(name: str) -> tuple[str, str]:
        try:
            (await ways[name]())[1].close()
        except relay.BROKEN as error:
            return name, relay.why(error)
        return name, ""

    attempts, failures = [asyncio.create_task(attempt(name)) for name in ways], list[str]()
    try:
        for finished in asyncio.as_completed(attempts):
            name, failure = await finished
            if not failure:
                return name, failures
            failures.append(f"{name} ({failure})")
        return None, failures
    finally:
        for task in attempts:
            task.cancel()
