"""What an adapter provides."""

import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from hpc_session.errors import HpcSessionError
from hpc_session.placement import spread
from hpc_session.schedulers.runner import Reply
from hpc_session.settings.options import Request, flag

DEFAULT_CPUS_PER_GPU = 4
TIME_LIMIT = "the job reached its time limit"
CANCELLED = "the job was cancelled"
PREEMPTED = "the job was preempted"
NODE_LOST = "a node was lost"
OUT_OF_MEMORY = "the job ran out of memory (ask for more with --mem)"
VANISHED = "the scheduler no longer knows the job"


@dataclass(frozen=True)
class JobStatus:
    state: Literal["queued", "never", "running", "ending", "ended", "unknown"]
    reason: str = ""  # why it waits or ended; for "unknown", the reply
    seconds_left: int | None = None
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Allocation:
    """The job that the notebook itself runs in."""

    job_id: str
    gpus: dict[str, int]  # by host
    types: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Inside:
    """What a process can see of its own job without asking the scheduler."""

    env: Mapping[str, str]
    host_file: Sequence[str]  # the lines of the scheduler's file of hosts
    gpus_here: int


class Scheduler(ABC):
    name: ClassVar[str]
    title: ClassVar[str]
    prefix: ClassVar[str]  # of its directives
    job_variable: ClassVar[str]
    host_file_variable: ClassVar[str] = ""
    probes: ClassVar[Sequence[tuple[Sequence[str], str]]]  # commands, and a pattern that each one's output must hold

    @abstractmethod
    def directives(self, request: Request, job_name: str, log: str) -> list[list[str]]:
        """The arguments of each directive."""

    @abstractmethod
    def submit(self, request: Request, job_name: str, log: str, script: str) -> list[str]: ...

    @abstractmethod
    def job_id(self, reply: Reply) -> str | None: ...

    @abstractmethod
    def status(self, job_id: str) -> list[str]: ...

    @abstractmethod
    def parse_status(self, reply: Reply) -> JobStatus: ...

    @abstractmethod
    def cancel(self, job_id: str, job_name: str) -> list[str]: ...

    def describe(self, job_id: str) -> list[str]:
        return self.status(job_id)

    @abstractmethod
    def allocation(self, reply: Reply, inside: Inside, request: Request) -> Allocation | None:
        """Reads the reply to `describe`."""

    @abstractmethod
    def list_hosts(self, request: Request) -> str:
        """A shell command that prints the job's compute hosts, once each."""

    @abstractmethod
    def launcher(self, request: Request) -> str:
        """Shell text that starts a command once on each node. See `launch` for its placeholders."""

    def launch(self, request: Request, command: str, allocation: Allocation | None = None) -> str:
        """Shell text that runs `command` on each node and waits.

        In a launcher, {nodes} is the number of hosts and {hosts} their names; with {host} it runs once for each.
        """
        hosts = f"printf '%s\\n' {shlex.join(allocation.gpus)}" if allocation else self.list_hosts(request)
        line = f"{self.launcher(request)} {command}"
        text = f"hosts=($({hosts}))\n"
        for name, value in (("{nodes}", '"${#hosts[@]}"'), ("{hosts}", '"${hosts[*]}"')):
            line = line.replace(name, value)
        if "{host}" not in line:
            return f"{text}{line}\n"
        line = line.replace("{host}", '"$host"')
        return f'{text}for host in "${{hosts[@]}}"; do\n  {line} &\ndone\nwait\n'

    def script(self, request: Request, job_name: str, log: str, body: str) -> str:
        """Directives come first, and each starts with the prefix: no setting can put a command above one."""
        lines = [shlex.join(arguments) for arguments in self.directives(request, job_name, log)]
        lines += [text.removeprefix(self.prefix).strip() for text in request.directives]
        return "#!/bin/bash\n" + "".join(f"{self.prefix} {line}\n" for line in lines) + f"\n{body}"

    def refuse(self, request: Request, *keys: str) -> None:
        for key in keys:
            if getattr(request, key):
                raise HpcSessionError(f"{self.title} has no equivalent of {flag(key)}. Pass the site's own by --extra.")


def extra_arguments(request: Request) -> list[str]:
    """`--extra "-l a=b"` is two arguments, and `--extra "--comment=a b"` is one."""
    arguments: list[str] = []
    for text in request.extra:
        try:
            words = [text] if re.match(r"--[\w-]+=(?!.*\s-)[^'\"]", text) else shlex.split(text)
        except ValueError as error:
            raise HpcSessionError(f"--extra {text}: {error}. Check its quotes.") from None
        arguments += words
    if arguments and not arguments[0].startswith("-"):
        raise HpcSessionError(f"--extra {arguments[0]} is not an option. Write it as in --extra=--exclusive.")
    return arguments


def layout(request: Request) -> list[int] | None:
    """Ranks on each node, or None where the scheduler may choose."""
    total = request.world_size or 1
    if each := request.gpus_per_node:
        return [min(each, total - first) for first in range(0, total, each)]
    if request.nodes or request.cpu_ranks:
        return spread(total, [total] * (request.nodes or 1))
    return None


def cpus_per_rank(request: Request) -> int:
    return request.cpus_per_gpu or (1 if request.cpu_ranks else DEFAULT_CPUS_PER_GPU)


def clock_seconds(text: str) -> int | None:
    """Seconds in `[days-][[hours:]minutes:]seconds`."""
    match = re.fullmatch(r"(?:(\d{1,9})-)?(?:(?:(\d{1,9}):)?(\d{1,9}):)?(\d{1,9})", text.strip())
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
