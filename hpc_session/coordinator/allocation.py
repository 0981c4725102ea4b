"""Owns what a session has started: the submitted job, or the commands that launch its agents."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hpc_session.coordinator.core import exit_reasons
from hpc_session.coordinator.core.events import Ending
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import timeouts
from hpc_session.schedulers import BATCH_SCHEDULERS, command_runner, job_variables, node_script
from hpc_session.schedulers.cancel import cancel
from hpc_session.schedulers.plan import Commands, NewJob, Plan
from hpc_session.schedulers.replies import VANISHED, Inside, JobEnd, JobStatus, Survey
from hpc_session.settings import env_sync
from hpc_session.storage import records
from hpc_session.util import processes
from hpc_session.util.wording import some

RUNNING_POLL = 30.0
QUEUED_POLL = 15.0
_STALE_USAGE = 150  # PBS updates a job's used time every two minutes
_LIMIT_SLACK = 5
_ALSO_GONE = "The job is gone too, and the scheduler doesn't say whether the job was cancelled."
_TERMINATED = str(128 + signal.SIGTERM)
SUBMIT_PATIENCE = timeouts.long(120)
SUBMIT_PATIENCE_AT_THE_END = timeouts.long(20)


class Job:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self.id: str | None = None  # only of a job that we submitted
        self.name = plan.launch.name if isinstance(plan.launch, NewJob) else ""
        self.children: dict[str, subprocess.Popen[bytes]] = {}  # by host
        self.poll_now = threading.Event()
        self._doubt = ""  # about a submission that got no answer
        self._give_up_at = float("inf")
        self._released = False
        self._limit_at: float | None = None  # when its time is up
        self._has_run = False
        self._hosts: tuple[str, ...] = ()

    def start(self, ticket: bytes) -> None:
        plan, launch = self.plan, self.plan.launch
        if isinstance(launch, Commands):
            for host, argv in launch.by_host.items():
                self._launch(host, argv, node_script.agent_input(plan.agent, ticket, host or None), dict(os.environ))
            return
        assert launch
        records.write(self.folder / "ticket.json", ticket)
        records.write(self.folder / "agent.sh", os.fsencode(launch.agent_script))
        records.write(self.folder / "job.sh", os.fsencode(launch.script), 0o700)
        if isinstance(launch, NewJob):
            return self._submit(launch)
        scheduler = BATCH_SCHEDULERS[plan.scheduler]
        env = dict(os.environ) if scheduler.launcher_needs_job_variables else job_variables.outside_job(os.environ)
        if plan.request.launch:
            env[scheduler.job_id_variable] = plan.job_id or ""
        self._launch("", ["bash", "job.sh"], b"", env)

    def _submit(self, launch: NewJob) -> None:
        scheduler = BATCH_SCHEDULERS[self.plan.scheduler]
        env = job_variables.outside_job(os.environ)
        if launch.carries_variables:
            carried = {name: value for name, value in env.items() if env_sync.is_carried(name)}
            records.write(self.folder / records.VARIABLES, os.fsencode(node_script.variables(carried)))
        env[node_script.ARRIVED] = "1"
        reply = command_runner.run(
            launch.submit, SUBMIT_PATIENCE, self.folder, env, lambda: time.monotonic() > self._give_up_at
        )
        self.id = scheduler.job_id(reply)
        if not self.id:  # a busy scheduler may queue a job, and still fail or say nothing
            doubt = f"If a job named {launch.name} appears in the queue, cancel it. It exits within 2 min if it runs."
            self._doubt = doubt if reply.timed_out else ""
            found = command_runner.run(scheduler.find(launch.name, processes.user_name(), self.plan.request), 15)
            self.id = None if found.code else scheduler.found(found, self.plan.request)
        if not self.id and reply.timed_out:
            raise HpcSessionError(f"{scheduler.title} did not answer. {reply}\nTry again later.")
        if not self.id:
            raise HpcSessionError(scheduler.refusal(reply))

    def hurry(self) -> None:
        """The session is ending, and whoever stops it won't wait for a slow submission."""
        self._give_up_at = time.monotonic() + SUBMIT_PATIENCE_AT_THE_END

    def _launch(self, host: str, argv: list[str], text: bytes, env: dict[str, str]) -> None:
        try:
            with (self.folder / (f"node-{host}.log" if host else "job.log")).open("ab") as log:
                child = subprocess.Popen(
                    argv, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=self.folder, env=env, process_group=0
                )
        except OSError as error:
            raise HpcSessionError(f"Cannot run {argv[0]}: {error.strerror}. Check that it is installed.") from None
        self.children[host] = child

        def feed() -> None:
            assert child.stdin
            with contextlib.suppress(OSError), child.stdin:
                child.stdin.write(text)

        threading.Thread(target=feed, daemon=True).start()

    def status(self) -> JobStatus:
        if not (job_id := self.id or self.plan.job_id):
            return JobStatus("ended")
        scheduler = BATCH_SCHEDULERS[self.plan.scheduler]
        reply, request = command_runner.run(scheduler.status(job_id)), self.plan.request
        status = self._with_cause(scheduler.parse_status(reply), time.monotonic())
        if status.state != "running":
            return status
        self._hosts = tuple(scheduler.compute_hosts(status.hosts, request))
        return dataclasses.replace(status, hosts=self._hosts, grants=scheduler.grants(reply, request))

    def _with_cause(self, status: JobStatus, now: float) -> JobStatus:
        """Many schedulers keep no history, so a job's end is explained by what was seen of it before."""
        self._has_run |= status.state == "running"
        if status.seconds_left is not None:
            is_extended = now + status.seconds_left > (self._limit_at or 0) + _STALE_USAGE
            self._limit_at = min(now + status.seconds_left, float("inf") if is_extended else self._limit_at or 0)
        elif status.state == "running":
            self._limit_at = None
        scheduler = BATCH_SCHEDULERS[self.plan.scheduler]
        is_vague = status.state == "ending" and (not status.cause or scheduler.cancels_at_the_limit)
        if not is_vague and status.reason != VANISHED:
            return status
        if cause := scheduler.cause_in_log(records.tail(self.folder / "job.log", 50)):
            return dataclasses.replace(status, cause=cause)
        if self._limit_at and now > self._limit_at - _LIMIT_SLACK:
            return dataclasses.replace(status, cause=JobEnd.TIME_LIMIT)
        if status.reason != VANISHED or not set(self._failed_nodes().values()) <= {_TERMINATED}:
            return status
        has_logs = any(self.folder.glob("node-*.log"))
        if self._has_run and has_logs:
            return dataclasses.replace(status, cause=JobEnd.REMOVED)
        if self._has_run or has_logs or (self.folder / "job.log").exists():
            return status
        return dataclasses.replace(status, cause=JobEnd.WITHDRAWN)

    def granted_gpus(self) -> dict[str, int]:
        """By host, as far as the scheduler says."""
        if not (job_id := self.id or self.plan.job_id):
            return {}
        scheduler = BATCH_SCHEDULERS[self.plan.scheduler]
        reply, inside = (
            command_runner.run(scheduler.describe(job_id)),
            Inside({}, self._hosts or self.plan.hosts, 0, job_id),
        )
        found = scheduler.allocation(reply, inside, self.plan.request, Survey())
        return {_short(host): gpus for host, gpus in found.gpus.items() if gpus} if found and found.is_counted else {}

    def first_host(self) -> str | None:
        return next(iter(self.plan.hosts or self._hosts or self.status().hosts), None)

    def status_after_signal(self) -> JobStatus:
        status, job_id = self.status(), self.id or self.plan.job_id or ""
        if status.state == "running" and BATCH_SCHEDULERS[self.plan.scheduler].is_preempted(job_id, command_runner.run):
            return dataclasses.replace(status, cause=JobEnd.PREEMPTED)
        return status

    def watch(self, report: Callable[[JobStatus], None]) -> None:
        """Polls with back-off until the job is released."""
        pause = 0.5
        while not self._released:
            self.poll_now.clear()
            status = self.status()
            # The first reason can be a passing, vague one, and no node can contradict an empty reply yet.
            is_doubted = status.state == "never" or (status.reason == VANISHED and not self._has_run)
            if is_doubted and not self.poll_now.wait(2.5):
                status = self.status()
            report(status)
            has_begun = status.state == "running" and any(self.folder.glob("node-*.log"))  # it may still fail to start
            pause = RUNNING_POLL if has_begun else min(QUEUED_POLL, pause * 1.5)
            self.poll_now.wait(pause)

    def _exited(self) -> dict[str, str]:
        """The launch commands that have ended, by host, with their status."""
        return {host: str(child.returncode) for host, child in self.children.items() if child.poll() is not None}

    def failure(self, starting: bool, has_silent_node: bool = False) -> Ending | None:
        """Set if something that should be running has ended."""
        nodes = self._failed_nodes() if starting or has_silent_node else {}
        failed = {host: code for host, code in nodes.items() if starting or code != _TERMINATED} or self._exited()
        if not failed:
            return None
        if not any(failed) and not isinstance(self.plan.launch, Commands):
            return Ending(exit_reasons.launcher_ended(failed[""]), True)
        by_host = {host or socket.gethostname(): status for host, status in failed.items()}
        return Ending(exit_reasons.agents_ended(by_host), True, list(by_host))

    def _failed_nodes(self) -> dict[str, str]:
        return {path.stem.removeprefix("node-"): records.tail(path, 1) for path in self.folder.glob("node-*.failed")}

    def explain(self, ending: Ending) -> str:
        """Prefers the scheduler's cause to the symptom that we saw, and otherwise adds the end of the logs."""
        for attempt in range(8):
            status = self.status()
            if status.cause is JobEnd.REMOVED and ending.kind == "signal":
                ending = dataclasses.replace(ending, reason=status.cause.value)
            elif status.cause is JobEnd.REMOVED and not ending.cause:
                # The agents have been dismissed, which also ends a job, so the symptom is the better evidence.
                cause, _, advice = ending.reason.partition("\n")
                ending = dataclasses.replace(ending, reason=f"{cause.rstrip('.')}. {_ALSO_GONE}\n{advice}".rstrip())
            elif status.cause and status.cause is not ending.cause:
                return status.cause.value
            # A scheduler may show a job as running for some seconds after it has signalled it.
            if status.state != "ending" and (status.state != "running" or (attempt and ending.kind != "signal")):
                break
            time.sleep(1)
        if ending.cause and ending.cause is not JobEnd.REMOVED:
            return ending.reason
        reason, hosts = ending.reason, [*ending.blamed, *ending.unreported]
        # When one agent dies, the launcher ends the others and the job, and they may be heard first.
        first = {host: code for host, code in self._failed_nodes().items() if code != _TERMINATED}
        if first and not {*map(_short, first)} & {*map(_short, ending.blamed)}:
            reason, hosts = exit_reasons.agents_ended(first), []
        logs = {path.stem.removeprefix("node-"): path for path in sorted(self.folder.glob("node-*.log"))}
        suspects = [_short(host) for host in [*self._failed_nodes(), *hosts]]
        chosen = [path for host, path in logs.items() if _short(host) in suspects][:2]
        tails = [(path, records.tail(path, 12)) for path in (*chosen, self.folder / "job.log")]
        text = "".join(f"\nThe end of {path}:\n{tail}" for path, tail in tails if tail)
        if not text and not isinstance(self.plan.launch, Commands):
            text = f"\nNo log reached {self.folder}. If {some(hosts) or 'the nodes'} cannot see it, set HPC_DDP_HOME."
        return reason + text

    def release(self) -> str:
        """Returns a complaint if the job could not be cancelled."""
        self._released = True
        self.poll_now.set()
        self._end_children()
        return cancel(self.plan.scheduler, self.id, self.name) if self.id else self._doubt

    def _end_children(self) -> None:
        for number, patience in ((0, 1.0), (signal.SIGTERM, 3.0), (signal.SIGKILL, 1.0)):
            deadline = time.monotonic() + patience
            for child in self.children.values():
                if number and child.poll() is None:
                    processes.signal_group(child.pid, number)
            while time.monotonic() < deadline and len(self._exited()) < len(self.children):
                time.sleep(0.01)


def _short(host: str) -> str:
    return host.partition(".")[0]
