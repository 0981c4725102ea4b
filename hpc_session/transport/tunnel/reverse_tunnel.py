"""Reaches the nodes that can't connect to the notebook's host: directly, or by ssh to the job's first node."""

import asyncio
import contextlib
import functools
import itertools
import shutil
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.schedulers import command_runner
from hpc_session.storage import records
from hpc_session.transport.tunnel import relay
from hpc_session.transport.tunnel.gateway import Gateway
from hpc_session.util import processes

Dial = Callable[[], Awaitable[relay.Link]]
_TO_CONNECT, _TO_LOG_IN = 4, 25
_SPARES = 4
_DOORS_PER_JUMP = 16  # sshd often has 1,024 descriptors, and a node of 8 ranks takes about 50
_QUIET = ("BatchMode=yes", "ConnectTimeout=10", "ForwardAgent=no", "ForwardX11=no", "ControlPersist=no")


def read(folder: Path) -> list[relay.Door]:
    """Those that nodes have announced in their logs."""
    return [door for path in folder.glob("node-*.log") for door in relay.announced(path, relay.NOTICE, relay.Door)]


class Login:
    """What a session's ssh connections share. They log in one at a time, since sshd drops a crowd."""

    def __init__(self) -> None:
        self.lock, self.failure, self.failed_at = asyncio.Lock(), "", float("-inf")


class Jump:
    """One ssh connection, which forwards a private socket to each of some doors."""

    def __init__(self, login: Login) -> None:
        self._login = login
        self._process: asyncio.subprocess.Process | None = None
        self._lock, self._numbers = asyncio.Lock(), itertools.count()
        self._forwards: dict[str, str] = {}
        self._folder = ""

    async def dial(self, host: str, address: str, port: int) -> relay.Link:
        async with self._lock:
            if not self._process or self._process.returncode is not None:
                async with self._login.lock:
                    await self._log_in(host)
            if (target := f"{address}:{port}") not in self._forwards:
                path = f"{self._folder}/{next(self._numbers)}"
                await _run("ssh", "-S", f"{self._folder}/ssh", "-O", "forward", "-L", f"{path}:{target}", "--", host)
                self._forwards[target] = path
        return await asyncio.open_unix_connection(self._forwards[target], limit=relay.BUFFER)

    async def _log_in(self, host: str) -> None:
        if time.monotonic() - self._login.failed_at < _TO_LOG_IN:  # sites ban those who insist
            raise ConnectionError(self._login.failure)
        self.close()
        self._folder, self._forwards = tempfile.mkdtemp(prefix="hpc-ddp-", dir="/tmp"), {}  # a socket's path is short
        options = list(_QUIET)
        if "stricthostkeychecking ask" in await _run("ssh", "-G", "--", host):  # nobody could be asked
            options.append("StrictHostKeyChecking=accept-new")
        # `cat` ends with its input, so ssh ends with this process.
        argv = [
            "ssh",
            "-T",
            "-M",
            "-S",
            f"{self._folder}/ssh",
            *(f"-o{option}" for option in options),
            "--",
            host,
            "cat",
        ]
        with open(f"{self._folder}/log", "wb") as log:
            self._process = process = await asyncio.create_subprocess_exec(
                *argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, start_new_session=True
            )
        assert process.stdin and process.stdout
        try:
            process.stdin.write(b"hpc-ddp\n")
            await asyncio.wait_for(process.stdout.readuntil(b"hpc-ddp\n"), _TO_LOG_IN)
        except (*relay.BROKEN, asyncio.LimitOverrunError) as error:
            self._login.failure, self._login.failed_at = self.complaint() or relay.why(error), time.monotonic()
            self.close()
            raise ConnectionError(self._login.failure) from None

    def complaint(self) -> str:
        return records.tail(Path(self._folder, "log"), 1).strip() if self._folder else ""

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            processes.signal_group(process.pid)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


async def _run(*argv: str) -> str:
    reply = await asyncio.to_thread(command_runner.run, argv, _TO_LOG_IN)
    if reply.code:
        raise ConnectionError(reply.err.strip())
    return reply.out


class Caller:
    def __init__(self, gateway: Gateway, key: str, first_host: Callable[[], str | None]) -> None:
        self._jumps: list[Jump] = []
        self._login, self._by_ssh = Login(), itertools.count()
        self._gateway, self._key, self._first_host = gateway, key, first_host

    async def _proven(self, door: relay.Door, connect: Dial, seconds: float) -> relay.Link:
        link = await asyncio.wait_for(connect(), seconds)
        try:
            await relay.prove(link, self._key + door.token, is_door=False)
        except BaseException:
            link[1].close()
            raise
        relay.keep_alive(link)
        return link

    def directly(self, door: relay.Door) -> dict[str, Dial]:
        """Each way, by its description."""
        connect = functools.partial(asyncio.open_connection, limit=relay.BUFFER)
        return {
            f"{address}:{door.port}": functools.partial(
                self._proven, door, functools.partial(connect, address, door.port), _TO_CONNECT
            )
            for address in door.addresses
        }

    def by_ssh(self, door: relay.Door) -> dict[str, Dial]:
        host = self._first_host() or door.host
        if (index := next(self._by_ssh) // _DOORS_PER_JUMP) >= len(self._jumps):
            self._jumps.append(Jump(self._login))
        jump = self._jumps[index]
        return {
            f"ssh {host}, then {address}:{door.port}": functools.partial(
                self._proven, door, functools.partial(jump.dial, host, address, door.port), 3 * _TO_LOG_IN
            )
            for address in door.addresses
        }

    async def reach(self, door: relay.Door) -> str:
        """Keeps connections waiting at the door from now on. Returns the way."""
        tried: list[str] = []
        for kind in (self.directly, self.by_ssh, self.directly):  # the network may only have paused
            ways = await asyncio.to_thread(kind, door)
            way, failures = await first_open(ways)
            if way:
                for _ in range(_SPARES):
                    self._gateway.background.start(self._keep_spare(ways[way]))
                return way
            tried += [failure for failure in failures if failure not in tried]
        tried += [f"ssh said: {said}" for jump in self._jumps[-1:] if (said := jump.complaint())]
        raise HpcSessionError(
            f"There is no way between {door.host} and the notebook's host. From the node: Tried {door.tried}. From "
            f"here: Tried {', '.join(tried)}. Make `ssh` to a job's nodes work without a prompt; or ask the site for "
            "open ports in either direction, and set port_range in the configuration; or run Jupyter inside a job."
        )

    def close(self) -> None:
        for jump in self._jumps:
            jump.close()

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
