"""Agents in a batch scheduler's job: a new one, or the notebook's own. The nodes share the session's folder."""

import dataclasses
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.protocol import timeouts
from hpc_session.schedulers import job_variables, node_script
from hpc_session.schedulers.allocation import LOG_LINES, Allocation
from hpc_session.schedulers.batch.adapter import BatchScheduler
from hpc_session.schedulers.batch.end_cause import EndCause
from hpc_session.schedulers.command_allocation import CommandAllocation, Launched, terminate
from hpc_session.schedulers.plan import Commands, NewJob, NewPods, Plan
from hpc_session.schedulers.status import JobContext, JobEnd, JobStatus, NodeLog, NodeSurvey
from hpc_session.storage import records
from hpc_session.util import commands, processes, terminal_text
from hpc_session.util.commands import Reply

SUBMIT_PATIENCE = timeouts.long(120)
SUBMIT_PATIENCE_AT_THE_END = timeouts.long(20)  # whoever stops the session won't wait for a slow submission


def _ask(argv: Sequence[str], timeout: float = 30) -> Reply:
    return commands.run(argv, timeout, env=job_variables.outside_job(os.environ))


class BatchAllocation(Allocation):
    has_job = True

    def __init__(self, scheduler: BatchScheduler, plan: Plan, folder: Path) -> None:
        assert plan.launch and not isinstance(plan.launch, NewPods)
        self._scheduler, self._plan, self._launch, self._folder = scheduler, plan, plan.launch, folder
        self.job_name = plan.launch.name if isinstance(plan.launch, NewJob) else ""
        if not plan.here:
            self.if_no_logs = f"No log reached {folder}. If the nodes cannot see it, set HPC_DDP_HOME."
        # In the notebook's own job, one of these two starts the agents.
        self._here = CommandAllocation(plan.launch, folder) if isinstance(plan.launch, Commands) else None
        self._launcher: Launched | None = None
        self._end_cause = EndCause(scheduler)
        self._doubt = ""  # about a submission that got no answer
        self._starting, self._give_up_at = threading.Lock(), float("inf")

    def start(self, ticket: bytes) -> None:
        if isinstance(self._launch, Commands):
            assert self._here
            return self._here.start(ticket)
        with self._starting:
            if self._give_up_at < float("inf"):
                return
            records.write(self._folder / records.TICKET, ticket)
            records.write(self._folder / "agent.sh", os.fsencode(self._launch.agent_script))
            records.write(self._folder / "job.sh", os.fsencode(self._launch.script), 0o700)
            if isinstance(self._launch, NewJob):
                return self._submit(self._launch)
            scheduler = self._scheduler
            env = dict(os.environ) if scheduler.launcher_needs_job_variables else job_variables.outside_job(os.environ)
            if self._plan.request.launch:
                env[scheduler.job_id_variable] = self._plan.job_id or ""
            self._launcher = Launched(["bash", "job.sh"], self._folder / "job.log", env)

    def _submit(self, launch: NewJob) -> None:
        scheduler, request, env = self._scheduler, self._plan.request, job_variables.outside_job(os.environ)
        if launch.carries_variables:
            carried = {name: value for name, value in env.items() if job_variables.is_carried(name)}
            records.write(self._folder / records.VARIABLES, os.fsencode(node_script.variables(carried)))
        env[node_script.ARRIVED] = "1"
        reply = commands.run(
            launch.submit, SUBMIT_PATIENCE, self._folder, env, lambda: time.monotonic() > self._give_up_at
        )
        self.job_id = scheduler.job_id(reply)
        if not self.job_id:  # a busy scheduler may queue a job, and still fail or say nothing
            doubt = f"If a job named {launch.name} appears in the queue, cancel it. It exits within 2 min if it runs."
            self._doubt = doubt if reply.timed_out else ""
            found = _ask(scheduler.find(launch.name, processes.user_name(), request), 15)
            self.job_id = None if found.code else scheduler.found(found, request)
        if not self.job_id and reply.timed_out:
            raise HpcSessionError(f"{scheduler.title} did not answer. {reply}\nTry again later.", "scheduler")
        if not self.job_id:
            raise HpcSessionError(scheduler.refusal(reply), "scheduler")

    def status(self, thorough: bool = False) -> JobStatus:
        if not (job_id := self.job_id or self._plan.job_id):
            return JobStatus("ended")
        scheduler, request = self._scheduler, self._plan.request
        reply = _ask(scheduler.status(job_id))
        status = self._end_cause.add_to(scheduler.parse_status(reply), self.logs, time.monotonic())
        if status.state != "running":
            return status
        hosts = tuple(scheduler.compute_hosts(status.hosts, request))
        status = dataclasses.replace(status, hosts=hosts, grants=scheduler.grants(reply, request))
        if not thorough:
            return status
        described = _ask(scheduler.describe(job_id))
        found = scheduler.allocation(
            described, JobContext({}, hosts or self._plan.hosts, 0, job_id), request, NodeSurvey()
        )
        cause = JobEnd.PREEMPTED if scheduler.is_preempted(described) else None
        return dataclasses.replace(status, cause=cause, gpus=found.gpus if found and found.is_counted else {})

    def logs(self) -> list[NodeLog]:
        if self._here:
            return self._here.logs()
        failed = {path.stem: terminal_text.tail(path, 1) for path in self._folder.glob("node-*.failed")}
        logs = []
        for path in sorted(self._folder.glob("node-*.log")):
            status = int(text) if (text := failed.get(path.stem, "")).isdecimal() else None
            logs.append(
                NodeLog(path.stem.removeprefix("node-"), str(path), terminal_text.tail(path, LOG_LINES), status)
            )
        if self._launcher:
            logs.append(self._launcher.log(""))
        elif (path := self._folder / "job.log").exists():
            logs.append(NodeLog("", str(path), terminal_text.tail(path, LOG_LINES)))
        return logs

    def cancel(self) -> str:
        if self._here:
            return self._here.cancel()
        self._give_up_at = time.monotonic() + SUBMIT_PATIENCE_AT_THE_END
        with self._starting:  # a submission under way must be cancelled too
            terminate([self._launcher] if self._launcher else [])
        if not self.job_id:
            return self._doubt
        reply = _ask(self._scheduler.cancel(self.job_id, self.job_name))
        for pause in (0.1, 0.3, 0.6, 1, 2, 3, 3):
            time.sleep(pause)
            state = self._scheduler.parse_status(_ask(self._scheduler.status(self.job_id))).state
            if state in ("ended", "unknown") or reply.code:
                break
        return (
            f"Job {self.job_id} could not be cancelled. {reply}"
            if reply.code and state not in ("ended", "ending")
            else ""
        )
