"""Plain hosts, reached by ssh or by the configuration's `launch` command."""

import shlex
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers import node_script
from hpc_session.schedulers.base import OR_MARK_FAILURE, Scheduler, exported_body
from hpc_session.schedulers.plan import Commands, Plan
from hpc_session.schedulers.site import Site
from hpc_session.util.wording import some

_SSH = "ssh -T -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=30 {host}"


class Ssh(Scheduler):
    name = "ssh"
    title = "ssh"

    def plan(self, draft: Plan, site: Site, folder: Path, job_name: str) -> Plan:
        template = draft.request.launch or _SSH
        try:
            words = shlex.split(template if "{host}" in template else f"{template} {{host}}")
        except ValueError as error:
            raise HpcSessionError(
                f"The configuration's launch command is not valid: {error}. Check its quotes.", "configuration"
            ) from None
        draft.hosts = list(draft.request.hosts)
        by_host = {host: [*(word.replace("{host}", host) for word in words), "bash"] for host in draft.hosts}
        draft.launch = Commands(by_host, node_script.agent(draft))
        draft.choice = f"Launching on {some(draft.hosts)} with {words[0]}."
        return draft

    def export(self, request: Request, site: Site, name: str, command: str, marker: str) -> str:
        first, nodes = request.hosts[0].rpartition("@")[2], len(request.hosts)
        lines = [
            f'ssh {shlex.quote(host)} {shlex.quote(command)} {nodes} "{first}:$port" {OR_MARK_FAILURE} &\n'
            for host in request.hosts
        ]
        return "#!/bin/bash\n" + exported_body("".join([*lines, "wait\n"]), marker)
