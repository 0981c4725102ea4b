"""What this machine has: its variables, its GPUs, its limits, and its schedulers' commands."""

import resource
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Protocol

import msgspec

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers.status import NodeSurvey
from hpc_session.util.commands import Reply, run
from hpc_session.util.devices import Gpu
from hpc_session.util.wording import count

PROBE_TIMEOUT = 15
_FILES_PER_RANK, _OWN_FILES = 4, 128  # in the controller
_RELAYED_FILES_PER_RANK = 10  # in the gateway, which holds both ends of each connection, and the nodes' own


class Surveyor(Protocol):
    name: ClassVar[str]

    def survey(self, request: Request, ask: Callable[[list[str]], str]) -> NodeSurvey: ...


@dataclass
class Site:
    """Each fact is fetched when it is first needed."""

    env: Mapping[str, str]
    command_env: Mapping[str, str] | None = None  # for a scheduler's commands: without the enclosing job's variables
    silent: dict[str, str] = field(default_factory=dict)  # installed but not answering, with the reply
    gpu_problem: str = ""  # why the GPUs could not be listed
    why_no_pods: str = ""  # where this is a pod with too few GPUs
    _surveys: dict[str, NodeSurvey] = field(default_factory=dict)

    @cached_property
    def gpus(self) -> list[Gpu]:
        """In another process, so that the driver is never loaded into the notebook."""
        reply = run([sys.executable, "-P", "-m", "hpc_session.node.gpus"], env=self.env)
        self.gpu_problem = reply.err.strip().rpartition("\n")[2] or str(reply) if reply.code else ""
        return [] if reply.code else msgspec.json.decode(reply.out.splitlines()[-1], type=list[Gpu])

    @cached_property
    def open_files(self) -> int:
        """The most that a process here may allow itself."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        return sys.maxsize if hard == resource.RLIM_INFINITY else hard

    def require_open_files(self, ranks: int, is_relayed: bool = False) -> None:
        each = _RELAYED_FILES_PER_RANK if is_relayed else _FILES_PER_RANK
        if (most := (self.open_files - _OWN_FILES) // each) < ranks:
            raise HpcSessionError(
                f"This host allows a process {self.open_files} open files (`ulimit -Hn`), which is enough for "
                f"{count(max(0, most), 'rank')}, not {ranks}. Ask for fewer, or have the limit raised to "
                f"{_OWN_FILES + each * ranks}.",
                "limit",
            )

    def survey(self, scheduler: Surveyor, request: Request) -> NodeSurvey:
        """Asked once, so for one request only."""
        if scheduler.name not in self._surveys:
            self._surveys[scheduler.name] = scheduler.survey(request, self.ask_if_installed)
        return self._surveys[scheduler.name]

    def ask(self, argv: Sequence[str], timeout: float = PROBE_TIMEOUT) -> Reply:
        return run(argv, timeout, env=self.command_env)

    def ask_if_installed(self, argv: Sequence[str]) -> str:
        """Its output, or nothing. A dry run may have no scheduler to ask."""
        return reply.out if self.has_program(argv[0]) and not (reply := self.ask(argv)).code else ""

    def read_file(self, variable: str) -> str:
        """The one that this variable names, or nothing."""
        try:
            return Path(self.env[variable]).read_text()
        except (KeyError, OSError):
            return ""

    def has_program(self, name: str) -> bool:
        return shutil.which(name, path=self.env.get("PATH", "")) is not None
