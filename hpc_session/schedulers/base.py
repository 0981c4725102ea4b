"""What every scheduler provides. This machine and plain ssh hosts count as schedulers too."""

import shlex
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from msgspec.structs import replace

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.site import Site
from hpc_session.util.templates import render

# After a launcher's line in an exported job. It also catches a node that was lost, or never started.
OR_MARK_FAILURE = '|| { bad=1; : >"$failed"; false; }'


def exported_body(launch: str, marker: str) -> str:
    if launch.endswith("\nwait\n"):
        launch = launch.removesuffix("wait\n") + "for pid in $(jobs -p); do wait $pid || bad=1; done\n"
    return render("export-job.sh", marker=shlex.quote(marker), launch=launch)


class Scheduler(ABC):
    name: ClassVar[str]  # what follows --scheduler
    title: ClassVar[str]  # what messages call it
    submit_command: ClassVar[str] = "bash"  # what a user types before an exported job's file
    job_suffix: ClassVar[str] = ".sh"  # of that file
    job_holds_variables: ClassVar[bool] = False  # with their values, which may be secrets
    job_sees_notebooks_folder: ClassVar[bool] = True  # or else it works in the folder that it is exported into

    @abstractmethod
    def plan(self, draft: Plan, site: Site, folder: Path, job_name: str) -> Plan:
        """Completes the draft with where the session runs, and how its agents are launched. It starts nothing.

        `folder` will be the session's. A request that can't be met raises `HpcSessionError`.
        """

    @abstractmethod
    def export(self, request: Request, site: Site, name: str, command: str, marker: str) -> str:
        """A job script that runs `command` once on each node.

        The command gets more arguments: the number of nodes, the HOST:PORT where they meet, and perhaps the grant,
        as in a=4,b=2. A node that fails makes the file `marker`-PORT, and the job must then end with an error.
        """

    def resolve_tools(self, request: Request, site: Site) -> Request:
        """Decides what the request leaves to the site, such as the container runtime."""
        if request.container and request.container_runtime == "pyxis":
            raise HpcSessionError(
                f'{self.title} has no pyxis. Set container_runtime = "apptainer" in the configuration.', "unsupported"
            )
        if request.container and request.container_runtime == "auto":
            return replace(request, container_runtime="apptainer")
        return request
