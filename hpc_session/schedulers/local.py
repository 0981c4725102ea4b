"""This machine, with no scheduler."""

from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers import node_script
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.site import Site
from hpc_session.util.wording import count


class Local(Scheduler):
    name = "local"
    title = "This machine"

    def plan(self, draft: Plan, site: Site, folder: Path, job_name: str) -> Plan:
        request = draft.request
        no_pods = site.why_no_pods and f"This pod has too few GPUs, and no others can be made. {site.why_no_pods}"
        if (request.nodes or 1) > 1:
            raise HpcSessionError(
                f"{request.nodes} nodes were asked for, but there is only this machine. Name others with "
                f"--hosts a,b, or drop --nodes and --gpus-per-node. {no_pods}".rstrip(),
                "usage",
            )
        node_script.run_here(draft)
        detected = request.scheduler == "auto" and not request.cpu_ranks
        draft.choice = "Running on this machine" + (", since no scheduler answers." if detected else ".")
        draft.notes = [f"{title} is installed, but does not answer: {reply}" for title, reply in site.silent.items()]
        draft.notes += [no_pods] if no_pods else []
        if request.rehearse:
            draft.notes = [f"REHEARSAL: {count(request.cpu_ranks or 0, 'CPU rank')} stand in for GPUs. No GPU is used."]
        return draft

    def export(self, request: Request, site: Site, name: str, command: str, marker: str) -> str:
        return f"#!/bin/bash\n{command} 1 127.0.0.1:0\n"
