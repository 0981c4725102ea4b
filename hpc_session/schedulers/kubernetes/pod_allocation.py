"""Agents in the pods of a Job. Each pod's log is copied into the session's folder, since it goes with the pod."""

import base64
import dataclasses
import os
import threading
import time
from pathlib import Path

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers.allocation import LOG_LINES, Allocation
from hpc_session.schedulers.kubernetes import manifest, pod_states
from hpc_session.schedulers.kubernetes.cluster import ApiRefusal, Cluster
from hpc_session.schedulers.kubernetes.pod_states import Pod
from hpc_session.schedulers.plan import NewPods, Plan
from hpc_session.schedulers.status import JobStatus, NodeLog
from hpc_session.util import terminal_text

_FOR_LAST_WORDS = 2.0
_LONGEST_LOG = 16 << 20
_NETWORK_ADVICE = (
    "A NetworkPolicy probably blocks it. The hub's administrator must allow connections between the notebook's pod and "
    "its workers: see the manual's page on Kubernetes."
)


class _PodLog(threading.Thread):
    def __init__(self, cluster: Cluster, pod: Pod, folder: Path) -> None:
        super().__init__(daemon=True)
        self.pod, self.path, self._cluster = pod, folder / f"node-{pod.host}.log", cluster
        self.has_last_words = False

    def run(self) -> None:
        """From the log's beginning."""
        had_exited = self.pod.exit_status is not None
        try:
            with self.path.open("wb", buffering=0) as file:
                for line in self._cluster.follow_log(self.pod.name):
                    if file.tell() > _LONGEST_LOG:
                        file.truncate(file.seek(0))
                    file.write(line.encode())
        except (HpcSessionError, OSError) as error:
            print(f"The log of {self.pod.name} was cut off: {error}", flush=True)
        self.has_last_words = had_exited


class PodAllocation(Allocation):
    has_job = needs_cancel_after_end = True
    network_advice = _NETWORK_ADVICE

    def __init__(self, plan: Plan, folder: Path) -> None:
        self._plan, self._folder, self._cluster = plan, folder, Cluster(plan.request.namespace)
        self._logs: dict[str, _PodLog] = {}  # by the pod's name
        self._over: JobStatus | None = None
        self._placed_at: float | None = None
        self._starting, self._asking, self._is_cancelled = threading.Lock(), threading.Lock(), False

    def start(self, ticket: bytes) -> None:
        launch = self._plan.launch
        assert isinstance(launch, NewPods)
        files = {"agent.sh": os.fsencode(launch.agent_script), "ticket": ticket}
        with self._starting:
            if self._is_cancelled:
                return
            self.job_id = self.job_name = launch.job["metadata"]["name"]  # also if no answer comes
            try:
                job = self._cluster.create(launch.job)
            except ApiRefusal as refusal:
                self.job_id = self.job_id if refusal.code >= 500 else None
                raise HpcSessionError(f"{refusal} `--dry-run` shows the manifest.", "scheduler") from None
            data = {name: base64.b64encode(content).decode() for name, content in files.items()}
            self._cluster.create(manifest.secret(job, data))

    def status(self, thorough: bool = False) -> JobStatus:
        if not self.job_id:
            return JobStatus("ended")
        try:
            with self._asking:
                return self._look(self.job_id, self._plan.request)
        except HpcSessionError as error:
            return JobStatus("unknown", str(error))

    def _pods(self) -> list[Pod]:
        found = self._cluster.find("Pod", labels={manifest.JOB_LABEL: self.job_id})
        return sorted(map(Pod, found), key=lambda pod: (len(pod.host), pod.host))

    def _look(self, name: str, request: Request) -> JobStatus:
        job, pods = self._cluster.get("Job", name), self._pods()
        if self._plan.cwd:  # and so this is not a later process, which only clears up
            self._follow_logs(pods)
        failed = "\n".join(log.text for log in self.logs() if log.has_failed)
        self._over = self._over or pod_states.why_over(job, pods, failed, bool(self._logs))
        if self._over:
            return dataclasses.replace(self._over, state="ending" if any(pod.is_running for pod in pods) else "ended")
        assert job
        if status := pod_states.running(pods, request, time.time()):
            return dataclasses.replace(status, grants=self._plan.grants)
        fields = {"involvedObject.uid": pod_states.subject(job, pods, request), "type": "Warning"}
        status = pod_states.waiting(job, pods, self._cluster.find("Event", fields=fields), request)
        now, patience = time.monotonic(), request.start_timeout or Request().start_timeout or 0
        self._placed_at = (self._placed_at or now) if any(pod.is_placed for pod in pods) else None
        if self._placed_at and now - self._placed_at > patience:
            return pod_states.given_up(status, pods, request, patience)
        return status

    def _follow_logs(self, pods: list[Pod]) -> None:
        for pod in pods:
            log = self._logs.get(pod.name)
            if pod.has_begun and not (log and (log.is_alive() or log.has_last_words)):
                self._logs[pod.name] = log = _PodLog(self._cluster, pod, self._folder)
                log.start()
            if log and pod.exit_status is not None:
                log.join(_FOR_LAST_WORDS)
                log.pod = pod

    def logs(self) -> list[NodeLog]:
        return [
            NodeLog(log.pod.host, str(log.path), terminal_text.tail(log.path, LOG_LINES), log.pod.exit_status)
            for log in list(self._logs.values())
        ]

    def cancel(self) -> str:
        with self._starting:
            self._is_cancelled = True
        if not self.job_id:
            return ""
        try:
            self._cluster.delete_job(self.job_id)
        except HpcSessionError as error:
            is_gone = isinstance(error, ApiRefusal) and error.code == 404
            return "" if is_gone else f"Job {self.job_id} could not be deleted. {error}"
        return ""
