"""A session's plan: all that the coordinator will execute, decided before anything starts."""

import shlex
import sys
from pathlib import Path

from msgspec import Struct

from hpc_session.protocol.request import Request
from hpc_session.schedulers.replies import Grant


class Commands(Struct):
    """One command for each host, which gets the agent's shell text and its ticket on standard input."""

    by_host: dict[str, list[str]]


class OwnJob(Struct):
    """A script that runs here, and launches the agents in the job that the notebook is in."""

    script: str
    agent_script: str  # what it runs on each node


class NewJob(Struct):
    """A script that is submitted, and whose job is cancelled at the end."""

    script: str
    agent_script: str  # what it runs on each node
    submit: list[str]
    name: str
    carries_variables: bool = False  # its scripts read the notebook's from a file


class Plan(Struct, kw_only=True):
    request: Request
    scheduler: str
    choice: str = ""  # one sentence that says where it runs
    cwd: str
    agent: str  # the shell block that starts an agent
    launch: Commands | OwnJob | NewJob | None = None  # None only in a draft
    python: str = sys.version.split()[0]  # the notebook's
    hosts: list[str] = []  # where known in advance
    grants: dict[str, Grant] = {}  # of the notebook's own job
    awaits_grant: bool = False  # a new job's agents may see GPUs that aren't the job's
    seconds_left: int | None = None
    grace: int = 30  # seconds between the scheduler's signal and its kill
    notes: list[str] = []
    inherited: list[str] = []  # the variables that the notebook's cells have set
    job_id: str | None = None  # of the notebook's own job, which is never cancelled
    here: bool = False  # the only agent is on this host, so everything listens on loopback

    @property
    def submits(self) -> bool:
        return isinstance(self.launch, NewJob)

    @property
    def is_in_a_job(self) -> bool:
        return self.submits or bool(self.job_id)

    def run_here(self) -> None:
        self.launch, self.here = Commands({"": ["bash"]}), True


def describe(plan: Plan, folder: Path) -> str:
    """What `--dry-run` prints."""
    parts = [plan.choice, *plan.notes]
    if isinstance(launch := plan.launch, Commands):
        parts.append("--- commands\n" + "\n".join(map(shlex.join, launch.by_host.values())))
        parts.append(f"--- their standard input, followed by the session's key\n{plan.agent}")
    elif launch:
        command = launch.submit if isinstance(launch, NewJob) else ["bash", "job.sh"]
        parts.append(f"--- {folder}/job.sh\n{launch.script}")
        parts.append(f"--- {folder}/agent.sh\n{launch.agent_script}")
        parts.append(f"--- command, in {folder}\n{shlex.join(command)}")
    return "\n".join([*parts, "This was a dry run: nothing was started."])
