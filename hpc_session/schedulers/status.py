"""What a scheduler says about a job and its nodes."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal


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
    EVICTED = "a pod was evicted from its node"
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
    gpus: Mapping[str, int] = field(default_factory=dict)  # by host; only a thorough look counts them
    has_vanished: bool = False  # the scheduler doesn't know the job, which one reply may say by mistake
    advice: str = ""  # where the reason explains the end, and has a next step of its own


VANISHED = JobStatus("ended", "the scheduler no longer knows the job", has_vanished=True)


@dataclass(frozen=True)
class NodeLog:
    """The end of what one agent has printed, or the job around the agents."""

    TERMINATED: ClassVar[int] = 128 + 15

    host: str  # empty for the job
    source: str  # where the user can read all of it
    text: str = ""
    exit_status: int | None = None  # negative for a signal

    @property
    def has_failed(self) -> bool:
        """A launcher ends the other agents with SIGTERM, when one has failed or the job is cancelled."""
        return self.exit_status not in (None, 0, self.TERMINATED)


@dataclass(frozen=True)
class EnclosingJob:
    """The job that the notebook itself runs in."""

    job_id: str
    gpus: dict[str, int]  # by host
    types: set[str] = field(default_factory=set)
    grants: Mapping[str, Grant] = field(default_factory=dict)
    is_counted: bool = True  # False where the job holds whole nodes, which are taken to be like this one


@dataclass(frozen=True)
class JobContext:
    """What a process can see of its own job without asking the scheduler."""

    env: Mapping[str, str]
    host_file: Sequence[str]  # the first word of each line in the scheduler's file of hosts
    gpus_here: int
    job_id: str = ""


@dataclass(frozen=True)
class NodeSurvey:
    """What a scheduler shows of its nodes. The defaults stand where it shows nothing."""

    counts_gpus: bool | None = None
    only_whole_nodes: bool = False
    gpus_each: int | None = None  # where the nodes with GPUs are alike
    grace: int | None = None
