"""Reaches a node's port through ssh to the job's first node."""

import asyncio
import itertools
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from hpc_session.transport.tunnel import relay
from hpc_session.util import commands, processes, terminal_text

TO_LOG_IN = 25
_QUIET = ("BatchMode=yes", "ConnectTimeout=10", "ForwardAgent=no", "ForwardX11=no", "ControlPersist=no")


class SshLogin:
    """What a session's ssh connections share. They log in one at a time, since sshd drops a crowd."""

    def __init__(self) -> None:
        self.lock, self.failure, self.failed_at = asyncio.Lock(), "", float("-inf")


class SshForward:
    """One ssh connection, which forwards a private socket to each of some nodes."""

    def __init__(self, login: SshLogin) -> None:
        self._login = login
        self._process: asyncio.subprocess.Process | None = None
        self._lock, self._numbers = asyncio.Lock(), itertools.count()
        self._forwards: dict[str, str] = {}
        self._folder = ""

    async def dial(self, host: str, address: str, port: int) -> relay.StreamPair:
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
        if time.monotonic() - self._login.failed_at < TO_LOG_IN:  # sites ban those who insist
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
            await asyncio.wait_for(process.stdout.readuntil(b"hpc-ddp\n"), TO_LOG_IN)
        except (*relay.BROKEN, asyncio.LimitOverrunError) as error:
            self._login.failure, self._login.failed_at = self.complaint() or relay.why(error), time.monotonic()
            self.close()
            raise ConnectionError(self._login.failure) from None

    def complaint(self) -> str:
        return terminal_text.tail(Path(self._folder, "log"), 1).strip() if self._folder else ""

    def close(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            processes.signal_group(process.pid)
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


async def _run(*argv: str) -> str:
    reply = await asyncio.to_thread(commands.run, argv, TO_LOG_IN)
    if reply.code:
        raise ConnectionError(reply.err.strip())
    return reply.out
