"""Decides where a request runs, and builds everything that the coordinator will execute."""

import shlex
import sys
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from hpc_session.errors import HpcSessionError
from hpc_session.schedulers import ADAPTERS, base, node_script
from hpc_session.schedulers.base import Allocation, Scheduler
from hpc_session.schedulers.site import Site
from hpc_session.settings.options import Request
from hpc_session.units import format_duration
from hpc_session.wording import count, some

_SSH = "ssh -T -o BatchMode=yes -o ConnectTimeout=20 -o ServerAliveInterval=30 {host}"
_FILES_PER_RANK, _OWN_FILES = 4, 128  # in the controller


class Plan(Struct, kw_only=True):
    request: Request
    scheduler: str
    choice: str  # one sentence that says where it runs
    cwd: str
    agent: str  # the shell block that starts an agent
    python: str = sys.version.split()[0]  # the notebook's
    hosts: list[str] = []  # where known in advance
    seconds_left: int | None = None
    notes: list[str] = []
    job_id: str | None = None  # of the notebook's own job, which is never cancelled
    job_name: str | None = None
    script: str | None = None  # job.sh: submitted if `submit` is set, else run here
    submit: list[str] | None = None
    commands: dict[str, list[str]] = {}  # by host: each gets the agent's block on standard input
    here: bool = False  # the only agent is on this host, so everything listens on loopback


def make_plan(request: Request, site: Site, folder: Path, cwd: str, job_name: str, dry_run: bool = False) -> Plan:
    _require_open_files(request.world_size or 1, site)
    name = _scheduler(request, site, dry_run)
    request = resolve_tools(request, name, site)
    agent = node_script.agent(request, cwd, sys.executable)
    plan = Plan(request=request, scheduler=name, choice="", cwd=cwd, agent=agent, seconds_left=request.time)
    if name == "ssh":
        return _over_ssh(plan)
    if name == "local":
        return _locally(plan, site)
    scheduler = ADAPTERS[name]
    command = node_script.run_script(request, folder / "agent.sh", cwd)
    allocation = site.allocation(scheduler, request)
    left = site.seconds_left(scheduler, allocation.job_id) if allocation else None
    if allocation and left is not None and (request.time or 0) > left:
        plan.notes = [
            f"This notebook's own job ends in {format_duration(left)}, before --time is up, and takes the session "
            "with it. Save your work before then, or start Jupyter with a longer limit."
        ]
    if allocation and _suffices(allocation, request):
        plan.seconds_left = min((limit for limit in (left, request.time) if limit is not None), default=None)
        return _in_own_job(plan, scheduler, allocation, command, site)
    if not request.world_size:
        if request.nodes or not site.gpus:
            raise HpcSessionError(
                f"No GPU is visible here, so say how many {scheduler.title} should allocate, as in --gpus 2. "
                "To run without GPUs, use --cpu-ranks 2."
            )
        plan.request = request = replace(request, gpus=len(site.gpus))
    because = f" (this notebook's own has {count(sum(allocation.gpus.values()), 'GPU')})" if allocation else ""
    plan.choice = f"Asking {scheduler.title} for a new job{because}."
    plan.job_name, plan.seconds_left = job_name, None
    plan.script = scheduler.script(request, job_name, "job.log", scheduler.launch(request, command))
    plan.submit = scheduler.submit(request, job_name, "job.log", "job.sh")
    return plan


def _require_open_files(ranks: int, site: Site) -> None:
    if (most := (site.open_files - _OWN_FILES) // _FILES_PER_RANK) < ranks:
        raise HpcSessionError(
            f"This host allows a process {site.open_files} open files (`ulimit -Hn`), which is enough for "
            f"{count(max(0, most), 'rank')}, not {ranks}. Ask for fewer, or have the limit raised to "
            f"{_OWN_FILES + _FILES_PER_RANK * ranks}."
        )


def _scheduler(request: Request, site: Site, dry_run: bool) -> str:
    if request.scheduler in ADAPTERS and not dry_run and not site.answers(adapter := ADAPTERS[request.scheduler]):
        said = site.silent.get(adapter.title, "Its commands are missing, or are another scheduler's.")
        raise HpcSessionError(
            f"{adapter.title} does not answer here. {said}\nLoad its module, or drop --scheduler to detect one."
        )
    if request.scheduler != "auto":
        return request.scheduler
    if request.cpu_ranks and not request.nodes:
        return "local"
    names = [name for name in site.answering if ADAPTERS[name].job_variable in site.env] or site.answering
    if len(names) > 1:
        raise HpcSessionError(
            f"Both {' and '.join(ADAPTERS[name].title for name in names)} answer here. "
            f"Choose with {' or '.join(f'--scheduler {name}' for name in names)}."
        )
    return names[0] if names else "local"


def resolve_tools(request: Request, scheduler: str, site: Site) -> Request:
    if scheduler == "lsf" and not request.launch and site.has_jsrun():
        request = replace(request, launch="jsrun")
    if request.container and request.container_runtime == "auto":
        pyxis = scheduler == "slurm" and not request.container.endswith(".sif") and site.has_pyxis()
        request = replace(request, container_runtime="pyxis" if pyxis else "apptainer")
    if request.container and request.container_runtime == "pyxis" and scheduler != "slurm":
        raise HpcSessionError('pyxis needs Slurm. Set container_runtime = "apptainer" in the configuration.')
    return request


def _over_ssh(plan: Plan) -> Plan:
    template = plan.request.launch or _SSH
    try:
        words = shlex.split(template if "{host}" in template else f"{template} {{host}}")
    except ValueError as error:
        raise HpcSessionError(f"The configuration's launch command is not valid: {error}. Check its quotes.") from None
    plan.hosts = list(plan.request.hosts)
    plan.commands = {host: [*(word.replace("{host}", host) for word in words), "bash"] for host in plan.hosts}
    plan.choice = f"Launching on {some(plan.hosts)} with {words[0]}."
    return plan


def _locally(plan: Plan, site: Site) -> Plan:
    request = plan.request
    if (request.nodes or 1) > 1:
        raise HpcSessionError(
            f"{request.nodes} nodes were asked for, but there is only this machine. Name others with --hosts a,b, "
            "or drop --nodes and --gpus-per-node."
        )
    plan.commands, plan.here = {"": ["bash"]}, True
    detected = request.scheduler == "auto" and not request.cpu_ranks
    plan.choice = "Running on this machine" + (", since no scheduler answers." if detected else ".")
    plan.notes = [f"{title} is installed, but does not answer: {reply}" for title, reply in site.silent.items()]
    if request.rehearse:
        plan.notes = [f"REHEARSAL: {count(request.cpu_ranks or 0, 'CPU rank')} stand in for GPUs. No GPU is used."]
    return plan


def _suffices(allocation: Allocation, request: Request) -> bool:
    counts = sorted(allocation.gpus.values(), reverse=True)
    if (request.nodes or 1) > len(counts):
        return False
    if request.cpu_ranks:
        return True
    if request.gpu_type and allocation.types and request.gpu_type not in allocation.types:
        return False
    if request.gpus_per_node:
        return all(has >= needs for has, needs in zip(counts, base.layout(request) or [], strict=False))
    return sum(counts[: request.nodes]) >= (request.gpus or 1) and counts[(request.nodes or 1) - 1] > 0


def _in_own_job(plan: Plan, scheduler: Scheduler, allocation: Allocation, command: str, site: Site) -> Plan:
    request = plan.request
    _require_open_files(request.world_size or sum(allocation.gpus.values()), site)
    plan.job_id = allocation.job_id
    plan.choice = f"Using this notebook's own {scheduler.title} job {allocation.job_id}."
    needs_launcher = request.launch or (request.container and request.container_runtime == "pyxis")
    sees_all = len(allocation.gpus) == 1 and len(site.gpus) >= sum(allocation.gpus.values())
    if sees_all and not needs_launcher:
        plan.commands, plan.here = {"": ["bash"]}, True
    else:
        plan.hosts = list(allocation.gpus)
        plan.script = f"#!/bin/bash\n{scheduler.launch(request, command, allocation)}"
    return plan


def describe(plan: Plan, folder: Path) -> str:
    """What `--dry-run` prints."""
    parts = [plan.choice, *plan.notes]
    if plan.script:
        parts.append(f"--- {folder}/job.sh\n{plan.script}")
        parts.append(f"--- {folder}/agent.sh\n{node_script.agent_file(plan.agent, folder)}")
        parts.append(f"--- command, in {folder}\n{shlex.join(plan.submit or ['bash', 'job.sh'])}")
    else:
        parts.append("--- commands\n" + "\n".join(map(shlex.join, plan.commands.values())))
        parts.append(f"--- their standard input, followed by the session's key\n{plan.agent}")
    return "\n".join([*parts, "This was a dry run: nothing was started."])
