"""Chooses the scheduler for a request, has it make the plan, and opens the plan's allocation."""

import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import compress
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers import containers, job_variables, node_script
from hpc_session.schedulers.allocation import Allocation
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.batch_allocation import BatchAllocation
from hpc_session.schedulers.catalog import BATCH_SCHEDULERS, FALLBACK, FOR_PODS, SCHEDULERS
from hpc_session.schedulers.command_allocation import CommandAllocation
from hpc_session.schedulers.plan import Commands, NewJob, NewPods, Plan
from hpc_session.schedulers.site import Site
from hpc_session.util.devices import VISIBILITY_VARIABLES


def this_site() -> Site:
    return Site(dict(os.environ), job_variables.outside_job(os.environ))


def answering(site: Site) -> list[BatchScheduler]:
    candidates = BATCH_SCHEDULERS.values()
    with ThreadPoolExecutor() as pool:
        return list(compress(candidates, pool.map(lambda scheduler: scheduler.answers(site), candidates)))


def open_allocation(plan: Plan, folder: Path) -> Allocation:
    """`folder` is the session's, on this host. Nothing is started yet."""
    if isinstance(plan.launch, Commands) and not plan.job_id:
        return CommandAllocation(plan.launch, folder)
    if plan.scheduler == FOR_PODS.name:
        return FOR_PODS.open(plan, folder)
    return BatchAllocation(BATCH_SCHEDULERS[plan.scheduler], plan, folder)


def submitted_job(scheduler: str, request: Request, job_id: str, job_name: str, folder: Path) -> Allocation:
    """One that another process has started, as a record describes it."""
    plan = Plan(request=request, scheduler=scheduler, cwd="", launch=NewJob("", "", [], job_name))
    allocation = open_allocation(plan, folder)
    allocation.job_id = job_id
    return allocation


def make_plan(
    request: Request,
    site: Site,
    folder: Path,
    cwd: str,
    job_name: str,
    dry_run: bool = False,
    module: str = node_script.AGENT,
    taken: dict[str, str] | None = None,
) -> Plan:
    """`module` is what runs on each node."""
    site.require_open_files(request.world_size or 1)
    scheduler = choose(request, site, must_answer=not dry_run, taken=len(taken or ()))
    request = containers.resolve(scheduler.resolve_tools(request, site), cwd)
    draft = Plan(request=request, scheduler=scheduler.name, cwd=cwd, module=module, seconds_left=request.time)
    draft.taken = taken or {}
    draft.python, draft.rank_aliases = sys.version.split()[0], job_variables.aliases(request)
    plan = scheduler.plan(draft, site, folder, job_name)
    site.require_open_files(request.world_size or 1, not plan.here)
    return plan


def choose(request: Request, site: Site, must_answer: bool, taken: int = 0) -> Scheduler:
    """`taken` of the GPUs here are the notebook's other sessions'."""
    return _detect(request, site, taken) if request.scheduler == "auto" else _named(request, site, must_answer)


def _named(request: Request, site: Site, must_answer: bool) -> Scheduler:
    if (name := request.scheduler) == FOR_PODS.name and must_answer and (obstacle := FOR_PODS.obstacle(request)):
        raise HpcSessionError(f"No pods can be made. {obstacle}", "scheduler")
    if (batch := BATCH_SCHEDULERS.get(name)) and must_answer and not batch.answers(site):
        said = site.silent.get(batch.title, "Its commands are missing, or are another scheduler's.")
        raise HpcSessionError(
            f"{batch.title} does not answer here. {said}\nLoad its module, or drop --scheduler to detect one.",
            "scheduler",
        )
    return SCHEDULERS[name]


def _detect(request: Request, site: Site, taken: int) -> Scheduler:
    if request.cpu_ranks and not request.nodes:
        return FALLBACK
    candidates = answering(site)
    nearest = max((scheduler.nearness(site.env) for scheduler in candidates), default=0)
    found = [scheduler for scheduler in candidates if scheduler.nearness(site.env) == nearest]
    if len(found) > 1:
        raise HpcSessionError(
            f"Both {' and '.join(scheduler.title for scheduler in found)} answer here. "
            f"Choose with {' or '.join(f'--scheduler {scheduler.name}' for scheduler in found)}.",
            "scheduler",
        )
    if not found and not request.devices and not site.env.keys() & VISIBILITY_VARIABLES:
        for scheduler in BATCH_SCHEDULERS.values():
            if scheduler.job_id_variable in site.env and not scheduler.hides_other_gpus:
                raise HpcSessionError(
                    f"This notebook runs in a job of {scheduler.title}, whose commands don't answer here, so some of "
                    "the visible GPUs may be other jobs'. Load its module, or give your own number with --gpus N.",
                    "scheduler",
                )
    if not found and FOR_PODS.is_needed(request, site, taken):
        site.why_no_pods = FOR_PODS.obstacle(request)
        return FALLBACK if site.why_no_pods else FOR_PODS
    return found[0] if found else FALLBACK


def describe(plan: Plan, folder: Path) -> str:
    """What `--dry-run` prints."""
    parts = [plan.choice, *plan.notes]
    if isinstance(launch := plan.launch, Commands):
        parts.append("--- commands\n" + "\n".join(map(shlex.join, launch.by_host.values())))
        parts.append(f"--- their standard input, followed by the session's key\n{launch.agent}")
    elif isinstance(launch, NewPods):
        parts.append(f"--- the Job\n{FOR_PODS.shown(launch.job)}")
        parts.append(f"--- agent.sh, which a Secret holds together with the session's key\n{launch.agent_script}")
    elif launch:
        command = launch.submit if isinstance(launch, NewJob) else ["bash", "job.sh"]
        parts.append(f"--- {folder}/job.sh\n{launch.script}")
        parts.append(f"--- {folder}/agent.sh\n{launch.agent_script}")
        parts.append(f"--- command, in {folder}\n{shlex.join(command)}")
    return "\n".join([*parts, "This was a dry run: nothing was started."])
