"""Agents that are started by commands on this host: bash, or ssh."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.schedulers import node_script
from hpc_session.schedulers.allocation import LOG_LINES, Allocation
from hpc_session.schedulers.plan import Commands
from hpc_session.schedulers.status import JobStatus, NodeLog
from hpc_session.util import processes, terminal_text


class Launched:
    """A command in a process group of its own, whose output goes into a file."""

    def __init__(self, argv: list[str], log: Path, env: Mapping[str, str], text: bytes = b"") -> None:
        self._log = log
        try:
            with log.open("ab") as file:
                self.process = subprocess.Popen(
                    argv, stdin=subprocess.PIPE, stdout=file, stderr=file, cwd=log.parent, env=env, process_group=0
                )
        except OSError as error:
            raise HpcSessionError(
                f"Cannot run {argv[0]}: {error.strerror}. Check that it is installed.", "start_failed"
            ) from None
        threading.Thread(target=self._feed, args=[text], daemon=True).start()

    def _feed(self, text: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin:  # its exit status tells of a failure
            self.process.stdin.write(text)

    def log(self, host: str) -> NodeLog:
        status = self.process.poll()  # first, so that the text has its last words
        return NodeLog(host, str(self._log), terminal_text.tail(self._log, LOG_LINES), status)


def terminate(commands: list[Launched]) -> None:
    for number, patience in ((0, 1.0), (signal.SIGTERM, 3.0), (signal.SIGKILL, 1.0)):
        deadline = time.monotonic() + patience
        for command in commands:
            if number and command.process.poll() is None:
                processes.signal_group(command.process.pid, number)
        while time.monotonic() < deadline and any(command.process.poll() is None for command in commands):
            time.sleep(0.01)


class CommandAllocation(Allocation):
    def __init__(self, launch: Commands, folder: Path) -> None:
        self._launch, self._folder = launch, folder
        self._by_host: dict[str, Launched] = {}
        self._starting, self._is_cancelled = threading.Lock(), False

    def start(self, ticket: bytes) -> None:
        with self._starting:
            for host, argv in () if self._is_cancelled else self._launch.by_host.items():
                log = self._folder / (f"node-{host}.log" if host else "job.log")
                text = node_script.agent_input(self._launch.agent, ticket, host or None)
                self._by_host[host or socket.gethostname()] = Launched(argv, log, os.environ, text)

    def status(self, thorough: bool = False) -> JobStatus:
        hosts = tuple(host for host, command in list(self._by_host.items()) if command.process.poll() is None)
        return JobStatus("running", hosts=hosts) if hosts else JobStatus("ended")

    def logs(self) -> list[NodeLog]:
        return [command.log(host) for host, command in list(self._by_host.items())]

    def cancel(self) -> str:
        with self._starting:
            self._is_cancelled = True
        terminate(list(self._by_host.values()))
        return ""
