"""Owns what a session has started: the submitted job, or the commands that launch its agents."""

import contextlib
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from pathlib import Path

from hpc_session import processes, records
from hpc_session.coordinator.cells.explain import agents_ended
from hpc_session.errors import HpcSessionError
from hpc_session.schedulers import ADAPTERS, base, node_script, runner
from hpc_session.schedulers.base import JobStatus
from hpc_session.schedulers.cancel import cancel
from hpc_session.schedulers.plan import Plan
from hpc_session.wording import some

RUNNING_POLL = 30.0
QUEUED_POLL = 15.0
_CAUSES = (base.TIME_LIMIT, base.CANCELLED, base.PREEMPTED, base.NODE_LOST, base.OUT_OF_MEMORY)


class Job:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.folder = plan, folder
        self.id: str | None = None  # only of a job that we submitted
        self.children: dict[str, subprocess.Popen[bytes]] = {}  # by host
        self.poll_now = threading.Event()
        self._released = False

    def start(self, ticket: bytes) -> None:
        plan = self.plan
        for host, argv in plan.commands.items():
            text = node_script.agent_input(plan.agent, ticket, host or None)
            self._launch(host, argv, text, dict(os.environ))
        if not plan.script:
            return
        records.write(self.folder / "ticket.json", ticket)
        records.write(self.folder / "agent.sh", node_script.agent_file(plan.agent, self.folder).encode())
        records.write(self.folder / "job.sh", plan.script.encode(), 0o700)
        if not plan.submit:
            # srun is told the job by a flag; the other launchers find it in their variables.
            env = runner.outside_job(os.environ) if plan.scheduler == "slurm" else dict(os.environ)
            if plan.request.launch:
                env[ADAPTERS[plan.scheduler].job_variable] = plan.job_id or ""
            return self._launch("", ["bash", "job.sh"], b"", env)
        scheduler = ADAPTERS[plan.scheduler]
        reply = runner.run(plan.submit, 120, self.folder)
        self.id = scheduler.job_id(reply)
        if not self.id:
            raise HpcSessionError(
                f"{scheduler.title} did not accept the job. {reply}\n"
                "Change the request to fit; `--dry-run` shows the script that was submitted."
            )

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
        scheduler, job_id = ADAPTERS.get(self.plan.scheduler), self.id or self.plan.job_id
        return (
            scheduler.parse_status(runner.run(scheduler.status(job_id))) if scheduler and job_id else JobStatus("ended")
        )

    def watch(self, report: Callable[[JobStatus], None]) -> None:
        """Polls with back-off until the job is released."""
        pause = 0.5
        while not self._released:
            self.poll_now.clear()
            status = self.status()
            if status.state == "never" and not self.poll_now.wait(2.5):  # the first reason can be a passing, vague one
                status = self.status()
            report(status)
            pause = RUNNING_POLL if status.state == "running" else min(QUEUED_POLL, pause * 1.5)
            self.poll_now.wait(pause)

    def _exited(self) -> dict[str, str]:
        """The launch commands that have ended, by host, with their status."""
        return {host: str(child.returncode) for host, child in self.children.items() if child.poll() is not None}

    def failure(self, starting: bool) -> tuple[str, list[str]] | None:
        """Why, and on which hosts, if something that should be running has ended."""
        failed = (self._failed_nodes() if starting else {}) or self._exited()
        if not failed:
            return None
        hosts = list(filter(None, failed))
        if not hosts and not self.plan.commands:
            return f"the command that launches the agents ended with status {failed['']}", []
        return agents_ended({host or socket.gethostname(): status for host, status in failed.items()}), hosts

    def _failed_nodes(self) -> dict[str, str]:
        return {path.stem.removeprefix("node-"): records.tail(path, 1) for path in self.folder.glob("node-*.failed")}

    def explain(self, reason: str, hosts: list[str]) -> str:
        """Prefers the scheduler's cause to the symptom that we saw, and otherwise adds the end of the logs."""
        for attempt in range(8):
            status = self.status()
            if status.reason in _CAUSES and not reason.startswith(status.reason):
                return status.reason
            if status.state != "ending" and (attempt or status.state != "running"):
                break
            time.sleep(1)
        if reason.startswith(_CAUSES):
            return reason
        # When one agent dies, the launcher ends the others and the job, and they may be heard first.
        first = {host: code for host, code in self._failed_nodes().items() if code != str(128 + signal.SIGTERM)}
        if first and not any(host in reason for host in first):
            reason, hosts = agents_ended(first), []
        logs = {path.stem.removeprefix("node-"): path for path in sorted(self.folder.glob("node-*.log"))}
        suspects = [host.partition(".")[0] for host in [*self._failed_nodes(), *hosts]]
        chosen = [path for host, path in logs.items() if host.partition(".")[0] in suspects][:2]
        tails = [(path, records.tail(path, 12)) for path in (*chosen, self.folder / "job.log")]
        text = "".join(f"\nThe end of {path}:\n{tail}" for path, tail in tails if tail)
        if not text and self.plan.script:
            text = f"\nNo log reached {self.folder}. If {some(hosts) or 'the nodes'} cannot see it, set HPC_DDP_HOME."
        return reason + text

    def release(self) -> str:
        """Returns a complaint if the job could not be cancelled."""
        self._released = True
        self.poll_now.set()
        self._end_children()
        return cancel(self.plan.scheduler, self.id, self.plan.job_name or "") if self.id else ""

    def _end_children(self) -> None:
        for number, patience in ((0, 1.0), (signal.SIGTERM, 3.0), (signal.SIGKILL, 1.0)):
            deadline = time.monotonic() + patience
            for child in self.children.values():
                if number and child.poll() is None:
                    processes.signal_group(child.pid, number)
            while time.monotonic() < deadline and len(self._exited()) < len(self.children):
                time.sleep(0.01)
