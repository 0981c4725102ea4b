"""Asks this machine which schedulers answer, and which job it is in."""

import dataclasses
import os
import re
import resource
import shutil
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from pathlib import Path

import msgspec

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers import BATCH_SCHEDULERS
from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.command_runner import run
from hpc_session.schedulers.replies import Allocation, Inside, Reply, Survey
from hpc_session.util.devices import Gpu
from hpc_session.util.wording import count

PROBE_TIMEOUT = 15
_FILES_PER_RANK, _OWN_FILES = 4, 128  # in the controller
_RELAYED_FILES_PER_RANK = 10  # in the gateway, which holds both ends of each connection, and the nodes' own


@dataclass
class Site:
    """Each fact is fetched when it is first needed."""

    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    silent: dict[str, str] = field(default_factory=dict)  # installed but not answering, with the reply
    gpu_problem: str = ""  # why the GPUs could not be listed
    _surveys: dict[str, Survey] = field(default_factory=dict)

    @cached_property
    def answering(self) -> list[BatchScheduler]:
        candidates = BATCH_SCHEDULERS.values()
        with ThreadPoolExecutor() as pool:
            return list(compress(candidates, pool.map(self.answers, candidates)))

    def answers(self, scheduler: BatchScheduler) -> bool:
        for index, (argv, pattern) in enumerate(scheduler.probes):
            if not self.has_program(argv[0]):
                return False
            reply = self.ask(argv)
            if not re.search(pattern, f"{reply.out}\n{reply.err}", re.MULTILINE):
                if index == len(scheduler.probes) - 1:  # earlier probes only tell dialects apart
                    self.silent[scheduler.title] = str(reply)
                return False
        return True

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
                f"{_OWN_FILES + each * ranks}."
            )

    def allocation(self, scheduler: BatchScheduler, request: Request) -> Allocation | None:
        if not (job_id := scheduler.own_job(self)):
            return None
        try:
            lines = re.findall(r"(?m)^\S+", Path(self.env[scheduler.host_file_variable]).read_text())
        except (KeyError, OSError):
            lines = []
        reply, inside = run(scheduler.describe(job_id)), Inside(self.env, lines, len(self.gpus), job_id)
        found = scheduler.allocation(reply, inside, request, self.survey(scheduler, request))
        if not found or not found.is_counted:
            return found
        return dataclasses.replace(found, grants=scheduler.grants(reply, request))

    def survey(self, scheduler: BatchScheduler, request: Request) -> Survey:
        """Asked once, so for one request only."""
        if scheduler.name not in self._surveys:
            self._surveys[scheduler.name] = scheduler.survey(request, self.ask_if_installed)
        return self._surveys[scheduler.name]

    def seconds_left(self, scheduler: BatchScheduler, job_id: str) -> int | None:
        return scheduler.parse_status(run(scheduler.status(job_id))).seconds_left

    def ask(self, argv: Sequence[str]) -> Reply:
        return run(argv, PROBE_TIMEOUT)

    def ask_if_installed(self, argv: Sequence[str]) -> str:
        """Its output, or nothing. A dry run may have no scheduler to ask."""
        return reply.out if self.has_program(argv[0]) and not (reply := self.ask(argv)).code else ""

    def has_program(self, name: str) -> bool:
        return shutil.which(name, path=self.env.get("PATH", "")) is not None
