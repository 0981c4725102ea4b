"""Asks this machine which schedulers answer, and which job it is in."""

import os
import re
import resource
import shutil
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from hpc_session.devices import Gpu
from hpc_session.schedulers import ADAPTERS
from hpc_session.schedulers.base import Allocation, Inside, Scheduler
from hpc_session.schedulers.runner import run
from hpc_session.settings.options import Request

PROBE_TIMEOUT = 15


@dataclass
class Site:
    """Each fact is fetched when it is first needed."""

    env: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    silent: dict[str, str] = field(default_factory=dict)  # installed but not answering, with the reply

    @cached_property
    def answering(self) -> list[str]:
        with ThreadPoolExecutor() as pool:
            return [name for name, yes in zip(ADAPTERS, pool.map(self.answers, ADAPTERS.values()), strict=True) if yes]

    def answers(self, scheduler: Scheduler) -> bool:
        for index, (argv, pattern) in enumerate(scheduler.probes):
            if not shutil.which(argv[0]):
                return False
            reply = run(argv, PROBE_TIMEOUT)
            if not re.search(pattern, f"{reply.out}\n{reply.err}", re.MULTILINE):
                if index == len(scheduler.probes) - 1:  # earlier probes only tell dialects apart
                    self.silent[scheduler.title] = str(reply)
                return False
        return True

    @cached_property
    def gpus(self) -> list[Gpu]:
        """In another process, so that the driver is never loaded into the notebook."""
        reply = run([sys.executable, "-P", "-m", "hpc_session.node.gpus"], env=self.env)
        return [] if reply.code else msgspec.json.decode(reply.out.splitlines()[-1], type=list[Gpu])

    @cached_property
    def open_files(self) -> int:
        """The most that a process here may allow itself."""
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        return sys.maxsize if hard == resource.RLIM_INFINITY else hard

    def allocation(self, scheduler: Scheduler, request: Request) -> Allocation | None:
        if not (job_id := self.env.get(scheduler.job_variable)):
            return None
        try:
            lines = Path(self.env[scheduler.host_file_variable]).read_text().split()
        except (KeyError, OSError):
            lines = []
        return scheduler.allocation(run(scheduler.describe(job_id)), Inside(self.env, lines, len(self.gpus)), request)

    def seconds_left(self, scheduler: Scheduler, job_id: str) -> int | None:
        return scheduler.parse_status(run(scheduler.status(job_id))).seconds_left

    def has_pyxis(self) -> bool:
        reply = run(["srun", "--help"], PROBE_TIMEOUT)
        return reply.code == 127 or "--container-image" in reply.out  # a dry run may have no srun to ask

    def has_jsrun(self) -> bool:
        return shutil.which("jsrun") is not None
