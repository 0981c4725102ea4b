"""The shell text that runs on each node: set-up commands, the container and the Python."""

import glob
import os
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path

from hpc_session.protocol import signals
from hpc_session.protocol.request import Request
from hpc_session.schedulers import containers
from hpc_session.storage.records import VARIABLES

AGENT = "hpc_session.node"
ARRIVED = "HPC_DDP_ARRIVED"  # set for the submit command, so a job that has it has got the other variables too
SHOW_ADDRESSES = "PATH=$PATH:/usr/sbin:/sbin ip -4 -o address show"
_FIND_PYTHON = "type -P python || type -P python3"


def _names(names: Iterable[str]) -> str:
    return " ".join(name.removeprefix("SIG") for name in names)


# For a job's script: its end would end the job, while the ranks still have time to save. The agents end by themselves.
OUTLAST_SIGNALS = f"trap '' {_names(signals.ALL)}\n"


def await_child(pass_signal_on: str, meanwhile: str = "") -> str:
    """Waits for the latest background command, and leaves its $status."""
    return (
        f"child=$!\n{meanwhile}"
        "# A scheduler may signal only this script. A signal also ends a wait early.\n"
        f'for name in {_names(signals.ALL)}; do trap "{pass_signal_on}; signalled=1" $name; done\n'
        f'name=TERM; trap "{pass_signal_on}; signalled=1" {_names([signals.TIME_IS_UP])}\n'
        'while signalled=; wait $child; status=$?; [ "$signalled" ]; do :; done\n'
    )


def prepare(request: Request, cwd: str) -> str:
    lines = [f"cd {shlex.quote(cwd)} 2>/dev/null"]
    if request.setup:  # some systems' profiles replace PATH
        lines.append("type module &>/dev/null || { kept=$PATH; source /etc/profile &>/dev/null; PATH=$kept:$PATH; }")
    lines += containers.shield(request)
    for command in request.setup:
        complaint = shlex.quote(f"This --setup command failed: {command}")
        lines.append(f"eval {shlex.quote(command)} || {{ echo {complaint} >&2; exit 1; }}")
    return "".join(f"{line}\n" for line in lines)


def python(request: Request, cwd: str, notebook_python: str) -> str:
    """The command that starts Python, inside Apptainer if that is asked for."""
    command = containers.quote_path(request.python or ("python3" if request.container else notebook_python))
    return f"{containers.apptainer(request, cwd)} {command}" if containers.uses_apptainer(request) else command


def run_script(request: Request, script: Path, cwd: str) -> str:
    """What follows the launcher to run a script: pyxis is a set of the launcher's options."""
    options = containers.pyxis_options(request, str(script.parent), cwd) if containers.uses_pyxis(request) else []
    return shlex.join([*options, "/bin/bash", str(script)])


def read_variables(folder: Path) -> str:
    return f"source {shlex.quote(str(folder / VARIABLES))} 2>/dev/null\n"


def variables(env: Mapping[str, str]) -> str:
    """For the file `VARIABLES`. Some sites export nothing, Grid Engine drops LD_*, and a login shell replaces PATH.

    If the others have arrived, a value that differs is the node's own, and stays.
    """
    lines = [
        f'[ "${{{ARRIVED}:+${{{name}+1}}}}" ] || export {name}={shlex.quote(env[name])}\n'
        for name in env.keys() - {"PATH", ARRIVED}
    ]
    path = shlex.quote(env.get("PATH") or os.defpath)
    return f"{''.join(lines)}export {ARRIVED}=1\ncase $PATH in *{path}*) ;; *) export PATH={path}:$PATH ;; esac\n"


def agent(request: Request, cwd: str, notebook_python: str, module: str) -> str:
    """One block, so that bash has read all of it before a set-up command runs. The ticket comes on descriptor 3."""
    start = f"exec {python(request, cwd, notebook_python)} -P -m {module} <&3 3<&-"
    before = after = ""
    if request.setup and not request.python and not request.container:  # the agent tells if they activate a Python
        before = f"found=$({_FIND_PYTHON})\n"
        after = f'[ "$found" = "$({_FIND_PYTHON})" ] || export HPC_DDP_ACTIVATED="$({_FIND_PYTHON})"\n'
    return f"{{\n{before}{prepare(request, cwd)}{after}{start}\n}} </dev/null"


def agent_file(block: str, folder: Path, node_name_variable: str, first: str = "") -> str:
    """For a shared folder. Some launchers hide a task's output and status, so it records both itself."""
    node = f"${{{node_name_variable}:-$(uname -n)}}" if node_name_variable else "$(uname -n)"
    log = f'{shlex.quote(str(folder))}/node-"{node}"'
    return (
        f"#!/bin/bash\nexec >>{log}.log 2>&1\n: >{log}.running\n{first}"
        f"( trap '' {_names(signals.WARNINGS)}; {block} 3<{shlex.quote(str(folder / 'ticket.json'))} ) &\n"
        f"{await_child('kill -s $name $child')}"
        f"[ $status = 0 ] || echo $status >{log}.failed\nrm -f {log}.running\nexit $status\n"
    )


def await_nodes(folder: Path, seconds: int) -> str:
    """For a job's script, whose end would have all nodes killed while they save. A lost node keeps its file."""
    running = shlex.quote(f"{glob.escape(str(folder))}/node-*.running")
    return f"for _ in $(seq {5 * seconds}); do compgen -G {running} >/dev/null || break; sleep 0.2; done\n"


def agent_input(block: str, ticket: bytes, alias: str | None) -> bytes:
    """For bash's standard input, where no folder is shared."""
    name = f"export HPC_DDP_NODE={shlex.quote(alias)}\n" if alias else ""
    return os.fsencode(f"{name}{block} 3<<'TICKET'\n") + ticket + b"\nTICKET\n"


def own_address(interface: str, list_hosts: str) -> str:
    """Sets $address, if this script runs on the job's first node."""
    return (
        f"first=$({list_hosts} | head -n 1) here=$(uname -n) address=\n"
        'if [ "${first%%.*}" = "${here%%.*}" ]; then\n'
        f"  address=$({SHOW_ADDRESSES} dev {shlex.quote(interface)} | awk -F'[ /]+' '{{print $4; exit}}')\nfi\n"
    )
