"""The one interface between a session and whatever gives it nodes."""

from abc import ABC, abstractmethod

from hpc_session.schedulers.status import JobStatus, NodeLog

LOG_LINES = 1000  # a node says in its log where it listens, and torch may print much after that


class Allocation(ABC):
    """Runs one agent on each node. Its methods may block, and are called from several threads at once."""

    job_id: str | None = None  # these two are set only for a job that we have submitted, and so must cancel
    job_name = ""
    has_job = False  # whether a scheduler knows of it, and so may know why it has ended
    needs_cancel_after_end = False  # such a job may still hold its nodes
    if_no_logs = ""  # what to tell the user where a failure has left none
    network_advice = ""  # for nodes that can't be reached, where ssh is no way to them

    @abstractmethod
    def start(self, ticket: bytes) -> None:
        """Each agent must get the ticket on its standard input, and nobody else may see it.

        It returns once the request is accepted, and raises `HpcSessionError` if that is refused.
        """

    @abstractmethod
    def status(self, thorough: bool = False) -> JobStatus:
        """Asks the scheduler. A `thorough` look also counts the GPUs, and finds a preemption that has begun."""

    @abstractmethod
    def logs(self) -> list[NodeLog]:
        """The last `LOG_LINES` of each. It is called twice a second during a start, so it must not ask a scheduler."""

    @abstractmethod
    def cancel(self) -> str:
        """Ends all that `start` has begun, also if that has not returned yet. Returns what may be left, in words."""
