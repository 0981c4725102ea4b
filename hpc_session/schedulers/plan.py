"""A session's plan: all that the coordinator will execute, decided before anything starts. Pure."""

from typing import Any

from msgspec import Struct

from hpc_session.protocol.request import Request
from hpc_session.protocol.save_link import SaveSettings
from hpc_session.schedulers.status import Grant


class Commands(Struct):
    """One command for each host, which gets the agent's shell text and its ticket on standard input."""

    by_host: dict[str, list[str]]
    agent: str  # that shell text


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


class NewPods(Struct):
    """A Kubernetes Job, which is deleted at the end."""

    job: dict[str, Any]
    agent_script: str  # what each pod runs


class Plan(Struct, kw_only=True):
    request: Request
    scheduler: str
    choice: str = ""  # one sentence that says where it runs
    cwd: str
    module: str = "hpc_session.node"  # what runs on each node
    launch: Commands | OwnJob | NewJob | NewPods | None = None  # None only in a draft
    python: str = ""  # the notebook's version
    rank_aliases: dict[str, str] = {}  # more variables for each rank, each with torchrun's name for it
    hosts: list[str] = []  # where known in advance
    grants: dict[str, Grant] = {}  # of the notebook's own job
    taken: dict[str, str] = {}  # the GPUs of the notebook's other sessions, by UUID, each with its session's name
    awaits_grant: bool = False  # a new job's agents may see GPUs that aren't the job's
    seconds_left: int | None = None
    grace: int = 30  # seconds between the scheduler's signal and its kill
    ephemeral: list[str] = []  # the folders whose files go with a node
    notes: list[str] = []
    inherited: list[str] = []  # the variables that the notebook's cells have set
    job_id: str | None = None  # of the notebook's own job, which is never cancelled
    saves: SaveSettings | None = None  # None only in a draft
    here: bool = False  # the only agent is on this host, so everything listens on loopback

    @property
    def submits(self) -> bool:
        return isinstance(self.launch, NewJob | NewPods)

    @property
    def is_in_a_job(self) -> bool:
        return self.submits or bool(self.job_id)
