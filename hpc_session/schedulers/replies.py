"""What a scheduler's commands answer, and what that says about a job."""

import enum
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

VANISHED = "the scheduler no longer knows the job"


@dataclass(frozen=True)
class Reply:
    code: int
    out: str = ""
    err: str = ""
    argv: Sequence[str] = ()
    timed_out: bool = False

    def __str__(self) -> str:
        said = "\n".join(part.strip() for part in (self.err, self.out) if part.strip())[-2000:] or "(nothing)"
        return f"`{shlex.join(self.argv)}` ended with status {self.code} and said:\n{said}"


class JobEnd(enum.Enum):
    """The causes of a job's end that explain all other symptoms, each with its words."""

    TIME_LIMIT = "the job reached its time limit"
    CANCELLED = "the job was cancelled"
    REMOVED = "the job was cancelled, or killed for exceeding a limit (the scheduler keeps no record)"
    WITHDRAWN = (
        "the job left no log, so it was deleted while queued, or else (`hpc-ddp doctor --probe` tells) failed for want "
        "of a shared folder"
    )
    PREEMPTED = "the job was preempted"
    NODE_LOST = "a node was lost"
    OUT_OF_MEMORY = "the job ran out of memory (ask for more with --mem)"


@dataclass(frozen=True)
class Grant:
    """What a job holds on one host. None is all that it can see there."""

    gpus: int | None = None
    cpus: int | None = None


@dataclass(frozen=True)
class JobStatus:
    state: Literal["queued", "never", "running", "suspended", "ending", "ended", "unknown"]
    reason: str = ""  # why it waits or ended, where no `cause` says so; for "unknown", the reply
    seconds_left: int | None = None
    hosts: tuple[str, ...] = ()
    cause: JobEnd | None = None
    estimated_start: str = ""
    grants: Mapping[str, Grant] = field(default_factory=dict)  # by host, where the scheduler may not enforce them


@dataclass(frozen=True)
class Allocation:
    """The job that the notebook itself runs in."""

    job_id: str
    gpus: dict[str, int]  # by host
    types: set[str] = field(default_factory=set)
    grants: Mapping[str, Grant] = field(default_factory=dict)
    is_counted: bool = True  # False where the job holds whole nodes, which are taken to be like this one


@dataclass(frozen=True)
class Inside:
    """What a process can see of its own job without asking the scheduler."""

    env: Mapping[str, str]
    host_file: Sequence[str]  # the first word of each line in the scheduler's file of hosts
    gpus_here: int
    job_id: str = ""


@dataclass(frozen=True)
class Survey:
    """What a scheduler shows of its nodes. The defaults stand where it shows nothing."""

    counts_gpus: bool | None = None
    only_whole_nodes: bool = False
    gpus_each: int | None = None  # where the nodes with GPUs are alike
    grace: int | None = None
