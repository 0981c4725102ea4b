"""Chooses the scheduler for a request, and has it make the plan."""

import sys
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers import BATCH_SCHEDULERS, FALLBACK, SCHEDULERS, containers, node_script
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.plan import Plan
from hpc_session.schedulers.site import Site
from hpc_session.util.devices import VISIBILITY_VARIABLES


def make_plan(
    request: Request,
    site: Site,
    folder: Path,
    cwd: str,
    job_name: str,
    dry_run: bool = False,
    module: str = node_script.AGENT,
) -> Plan:
    """`module` is what runs on each node."""
    site.require_open_files(request.world_size or 1)
    scheduler = choose(request, site, must_answer=not dry_run)
    request = containers.resolve(scheduler.resolve_tools(request, site), cwd)
    agent = node_script.agent(request, cwd, sys.executable, module)
    draft = Plan(request=request, scheduler=scheduler.name, cwd=cwd, agent=agent, seconds_left=request.time)
    plan = scheduler.plan(draft, site, folder, job_name)
    site.require_open_files(request.world_size or 1, not plan.here)
    return plan


def choose(request: Request, site: Site, must_answer: bool) -> Scheduler:
    return _detect(request, site) if request.scheduler == "auto" else _named(request.scheduler, site, must_answer)


def _named(name: str, site: Site, must_answer: bool) -> Scheduler:
    if (batch := BATCH_SCHEDULERS.get(name)) and must_answer and not site.answers(batch):
        said = site.silent.get(batch.title, "Its commands are missing, or are another scheduler's.")
        raise HpcSessionError(
            f"{batch.title} does not answer here. {said}\nLoad its module, or drop --scheduler to detect one."
        )
    return SCHEDULERS[name]


def _detect(request: Request, site: Site) -> Scheduler:
    if request.cpu_ranks and not request.nodes:
        return FALLBACK
    nearest = max((scheduler.nearness(site.env) for scheduler in site.answering), default=0)
    found = [scheduler for scheduler in site.answering if scheduler.nearness(site.env) == nearest]
    if len(found) > 1:
        raise HpcSessionError(
            f"Both {' and '.join(scheduler.title for scheduler in found)} answer here. "
            f"Choose with {' or '.join(f'--scheduler {scheduler.name}' for scheduler in found)}."
        )
    if not found and not request.devices and not site.env.keys() & VISIBILITY_VARIABLES:
        for scheduler in BATCH_SCHEDULERS.values():
            if scheduler.job_id_variable in site.env and not scheduler.hides_other_gpus:
                raise HpcSessionError(
                    f"This notebook runs in a job of {scheduler.title}, whose commands don't answer here, so some of "
                    "the visible GPUs may be other jobs'. Load its module, or give your own number with --gpus N."
                )
    return found[0] if found else FALLBACK
