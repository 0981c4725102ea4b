"""The shell text that runs on each node: set-up commands, the container and the Python."""

import glob
import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from hpc_session.protocol import signals
from hpc_session.protocol.request import Request
from hpc_session.schedulers import containers
from hpc_session.schedulers.plan import Commands, Plan
from hpc_session.storage.records import TICKET, VARIABLES
from hpc_session.util.templates import render

AGENT = "hpc_session.node"
ARRIVED = "HPC_DDP_ARRIVED"  # set for the submit command, so a job that has it has got the other variables too


def _names(names: Iterable[str]) -> str:
    return " ".join(name.removeprefix("SIG") for name in names)


# For a job's script: its end would end the job, while the ranks still have time to save. The agents end by themselves.
OUTLAST_SIGNALS = f"trap '' {_names(signals.ALL)}\n"


def await_child(pass_signal_on: str, meanwhile: str = "") -> str:
    names = {"signals": _names(signals.ALL), "time_is_up": _names([signals.TIME_IS_UP])}
    return render("await-child.sh", meanwhile=meanwhile, pass_on=pass_signal_on, **names)


def prepare(request: Request, cwd: str) -> str:
    text = f"cd {shlex.quote(cwd)} 2>/dev/null\n" + render("load-modules.sh") * bool(request.setup)
    text += "".join(f"{line}\n" for line in containers.shield(request))
    for command in request.setup:
        complaint = shlex.quote(f"This --setup command failed: {command}")
        text += render("setup-command.sh", command=shlex.quote(command), complaint=complaint)
    return text


def python(request: Request, cwd: str) -> str:
    """The command that starts Python, inside Apptainer if that is asked for."""
    command = containers.quote_path(request.python or ("python3" if request.container else sys.executable))
    return f"{containers.apptainer(request, cwd)} {command}" if containers.uses_apptainer(request) else command


def run_script(request: Request, script: Path, cwd: str) -> str:
    """What follows the launcher to run a script: pyxis is a set of the launcher's options."""
    options = containers.pyxis_options(request, str(script.parent), cwd) if containers.uses_pyxis(request) else []
    return shlex.join([*options, "/bin/bash", str(script)])


def read_variables(folder: Path) -> str:
    return f"source {shlex.quote(str(folder / VARIABLES))} 2>/dev/null\n"


def variables(env: Mapping[str, str]) -> str:
    """For the file `VARIABLES`."""
    exports = (
        render("variable.sh", name=name, value=shlex.quote(env[name])) for name in env.keys() - {"PATH", ARRIVED}
    )
    return render("variables.sh", exports="".join(exports), path=shlex.quote(env.get("PATH") or os.defpath))


def agent(plan: Plan) -> str:
    request, text = plan.request, prepare(plan.request, plan.cwd)
    if request.setup and not request.python and not request.container:
        text = render("notice-activated-python.sh", prepare=text)
    return render("start-agent.sh", prepare=text, python=python(request, plan.cwd), module=plan.module).rstrip()


def run_here(plan: Plan) -> None:
    plan.launch, plan.here = Commands({"": ["bash"]}, agent(plan)), True


def agent_file(plan: Plan, folder: Path, node_name_variable: str, first: str = "") -> str:
    node = f"${{{node_name_variable}:-$(uname -n)}}" if node_name_variable else "$(uname -n)"
    return render(
        "agent.sh",
        log=f'{shlex.quote(str(folder))}/node-"{node}"',
        first=first,
        warnings=_names(signals.WARNINGS),
        start=agent(plan),
        ticket=shlex.quote(str(folder / TICKET)),
        wait=await_child("kill -s $name $child"),
    )


def await_nodes(folder: Path, seconds: int) -> str:
    running = shlex.quote(f"{glob.escape(str(folder))}/node-*.running")
    return render("await-nodes.sh", tries=5 * seconds, running=running)


def agent_input(block: str, ticket: bytes, alias: str | None) -> bytes:
    """For bash's standard input, where no folder is shared."""
    name = f"export HPC_DDP_NODE={shlex.quote(alias)}\n" if alias else ""
    return os.fsencode(f"{name}{block} 3<<'TICKET'\n") + ticket + b"\nTICKET\n"
