"""From a Job, its pods and its events to the job's state, in the user's words. Pure."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from hpc_session import __version__
from hpc_session.protocol.request import Request
from hpc_session.schedulers.kubernetes import manifest
from hpc_session.schedulers.kubernetes.manifest import Json
from hpc_session.schedulers.status import JobEnd, JobStatus
from hpc_session.util.units import format_duration
from hpc_session.util.wording import count

_DISRUPTIONS = {
    "PreemptionByScheduler": JobEnd.PREEMPTED,
    "DeletionByTaintManager": JobEnd.NODE_LOST,
    "DeletionByPodGC": JobEnd.NODE_LOST,
}
_OBSTACLES = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
_NO_SUCH_IMAGE = re.compile("not found|unauthorized|denied|manifest unknown|forbidden|invalid", re.IGNORECASE)
_CHECK_IMAGE = "Check --container, and that the notebook's pod has a pull secret for that registry."
_CHECK_TEMPLATE = "Check pod_template in the configuration, or show this to the hub's administrator."
_INSTALL = (
    "Workers have only what is in the image, and not what was installed in the notebook's pod. Name an image that has "
    f"it with --container, or add --setup 'pip install hpc-session=={__version__}'."
)


@dataclass(frozen=True)
class Pod:
    data: Json

    @property
    def name(self) -> str:
        return str(self.data["metadata"]["name"])

    @property
    def host(self) -> str:
        return str(self.data["spec"].get("hostname") or self.name)

    @property
    def status(self) -> Json:
        status: Json = self.data.get("status", {})
        return status

    def state(self, name: str) -> Json | None:
        """Its container's, if that is "waiting", "running" or "terminated"."""
        own = [each for each in self.status.get("containerStatuses", []) if each["name"] == manifest.CONTAINER]
        return own[0].get("state", {}).get(name) if own else None

    def condition(self, kind: str, value: str) -> Json | None:
        return next((c for c in self.status.get("conditions", []) if (c["type"], c["status"]) == (kind, value)), None)

    @property
    def is_placed(self) -> bool:
        return bool(self.data["spec"].get("nodeName"))

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.data["metadata"]

    @property
    def is_running(self) -> bool:
        return self.state("running") is not None

    @property
    def exit_status(self) -> int | None:
        return (self.state("terminated") or {}).get("exitCode")

    @property
    def has_begun(self) -> bool:
        return self.is_running or self.exit_status is not None


def why_over(job: Json | None, pods: Sequence[Pod], logs: str, has_begun: bool) -> JobStatus | None:
    """`logs` are those of the pods that have failed. Evicted pods vanish, so the first answer is the one to keep."""
    for pod in pods:
        if found := _ended_by_cluster(pod):
            return found
    if not job or job["metadata"].get("deletionTimestamp"):
        return JobStatus("ended", cause=JobEnd.CANCELLED)
    if job["spec"].get("suspend"):  # as Kueue preempts. Resuming would make new pods
        advice = "Its queue needed the GPUs. Start again."
        return JobStatus("ended", cause=JobEnd.PREEMPTED, advice=advice) if has_begun else None
    for pod in pods:
        if not pod.is_deleted and (found := _failure(pod, logs)):
            return found
    for condition in job.get("status", {}).get("conditions", []):
        if condition["type"] in ("Complete", "Failed", "FailureTarget") and condition["status"] == "True":
            is_deleted = condition.get("reason") == "BackoffLimitExceeded"  # since no pod shows a failure
            return JobStatus("ended", "its pods have ended", cause=JobEnd.CANCELLED if is_deleted else None)
    return JobStatus("ended", cause=JobEnd.CANCELLED) if has_begun and any(pod.is_deleted for pod in pods) else None


def _ended_by_cluster(pod: Pod) -> JobStatus | None:
    reason, disruption = pod.status.get("reason"), pod.condition("DisruptionTarget", "True") or {}
    said = pod.status.get("message") or disruption.get("message", "")
    if (pod.state("terminated") or {}).get("reason") == "OOMKilled" or (reason == "Evicted" and "memory" in said):
        return JobStatus("ended", cause=JobEnd.OUT_OF_MEMORY)
    if reason == "DeadlineExceeded":
        return JobStatus("ended", cause=JobEnd.TIME_LIMIT)
    if disruption or reason == "Evicted":
        cause = _DISRUPTIONS.get(disruption.get("reason", ""), JobEnd.EVICTED)
        return JobStatus("ended", cause=cause, advice=f"Kubernetes said: {said.rstrip('. ')}. Start again.")
    return None


def _failure(pod: Pod, logs: str) -> JobStatus | None:
    image, waiting = pod.data["spec"]["containers"][0]["image"], pod.state("waiting") or {}
    said = waiting.get("message", "")
    if waiting.get("reason") in ("InvalidImageName", "ErrImageNeverPull") or (
        "ImagePull" in waiting.get("reason", "") and _NO_SUCH_IMAGE.search(said.replace(image.partition("/")[0], ""))
    ):
        return JobStatus("ended", f"the image {image} can't be pulled ({said:.300})", advice=_CHECK_IMAGE)
    if (ended := pod.state("terminated") or {}).get("reason") in ("StartError", "ContainerCannotRun"):
        reason = f"the pod's command can't be started ({ended.get('message', ''):.300})"
        return JobStatus("ended", reason, advice=f"The image {image} needs bash.")
    if pod.exit_status and (lacking := re.search(r"No module named '(\w+)'|cannot import (torch)", logs)):
        return JobStatus("ended", f"the image {image} lacks {lacking[1] or lacking[2]}", advice=_INSTALL)
    if pod.exit_status == 127 and re.search(r"agent.sh: line \d+: .*(: not found|No such file)", logs):
        return JobStatus("ended", f"the image {image} lacks the ranks' Python", advice="Name its own with --python.")
    if pod.exit_status:
        return JobStatus("ended", f"the pod {pod.name} failed (status {pod.exit_status})")
    if pod.status.get("phase") == "Failed":
        said = pod.status.get("message") or pod.status.get("reason")
        return JobStatus("ended", f"the node refused the pod {pod.name} ({said})", advice="Start again.")
    return None


def running(pods: Sequence[Pod], request: Request, now: float) -> JobStatus | None:
    if sum(pod.has_begun for pod in pods) < (request.nodes or 1):
        return None
    began = min(datetime.fromisoformat(pod.status["startTime"]).timestamp() for pod in pods)
    limit = pods[0].data["spec"].get("activeDeadlineSeconds")
    hosts = tuple(pod.host for pod in pods)
    left = limit and max(0, min(limit, round(began + limit - now)))
    return JobStatus("running", seconds_left=left, hosts=hosts, gpus=dict.fromkeys(hosts, _gpus_each(request)))


def _gpus_each(request: Request) -> int:
    return manifest.per_pod(request) if request.gpus else 0


def subject(job: Json, pods: Sequence[Pod], request: Request) -> str:
    """The id of the object whose warnings may say why the job waits."""
    late = [pod.data for pod in pods if not pod.has_begun]
    return str((late[0] if len(pods) >= (request.nodes or 1) else job)["metadata"]["uid"])


def waiting(job: Json, pods: Sequence[Pod], warnings: Sequence[Json], request: Request) -> JobStatus:
    warnings = [event for event in warnings if event.get("reason") in _OBSTACLES]
    latest = max(warnings, key=lambda event: event.get("lastTimestamp") or "", default={}).get("message", "")
    if job["spec"].get("suspend"):
        queue = f"the queue {request.partition}" if request.partition else "a queue (--queue)"
        return JobStatus("queued", f"it waits to be admitted by {queue}. That needs a queue with enough quota")
    if len(pods) < (request.nodes or 1):
        return _not_created(latest, request) if latest else JobStatus("queued", "its pods are being made")
    late = [pod for pod in pods if not pod.has_begun]
    if unplaced := [pod for pod in late if not pod.is_placed]:
        said = (unplaced[0].condition("PodScheduled", "False") or {}).get("message", "")
        return _not_placed(said.partition(" preemption:")[0].partition(" no new claims")[0], request)
    state = late[0].state("waiting") or {}
    if "ImagePull" in state.get("reason", ""):
        reason = f"the image can't be pulled so far ({state.get('message', ''):.300})"
        return JobStatus("queued", reason, advice=_CHECK_IMAGE)
    said = state.get("message") or latest
    if said and '"hpc-session"' not in said:  # that Secret follows at once
        return JobStatus("queued", f"a pod can't start so far ({said:.300})", advice=_CHECK_TEMPLATE)
    advice = "If the image is large, raise --start-timeout."
    return JobStatus("queued", "the pods are starting, which is slow if a node must fetch the image", advice=advice)


def _not_created(said: str, request: Request) -> JobStatus:
    said = said.partition(" is forbidden: ")[2] or said
    if "exceeded quota" in said:
        limit = re.search(rf"limited: .*{re.escape(manifest.gpu_resource(request))}=(\d+)", said)
        if limit and int(limit[1]) < (asked := _gpus_each(request) * (request.nodes or 1)):
            reason = f"The namespace's quota is {count(int(limit[1]), 'GPU')}, and the job needs {asked}"
            return JobStatus("never", reason, advice="Ask for fewer.")
        advice = "Ask for less, or end other sessions."
        return JobStatus("queued", f"the namespace's quota has no room for it ({said:.300})", advice=advice)
    if "must specify" in said:
        advice = "Give --mem and --cpus-per-gpu."
        return JobStatus("never", f"The namespace's quota needs limits ({said:.300})", advice=advice)
    is_final = re.search("violates|denied|maximum|minimum|is invalid|not found", said)
    return JobStatus("never" if is_final else "queued", f"Its pods are refused ({said:.400})", advice=_CHECK_TEMPLATE)


def _not_placed(said: str, request: Request) -> JobStatus:
    each = manifest.per_pod(request)
    smaller = " (if nodes have fewer, add --gpus-per-node)" * (
        each > 1 and not (request.gpus_per_node or request.max_gpus_per_pod)
    )
    causes = {
        f"Insufficient {manifest.gpu_resource(request)}": f"{count(each, 'free GPU')}{smaller}",
        "Insufficient memory": "enough free memory (--mem)",
        "Insufficient cpu": "enough free CPUs (--cpus-per-gpu)",
        "node affinity/selector": "the labels for --gpu-type or --constraint",
        "anti-affinity": "no other pod of this job",
    }
    if not said:
        return JobStatus("queued", "its pods are being placed")
    needs = " and ".join(words for pattern, words in causes.items() if pattern in said) or "room"
    reason = f"it waits for a node with {needs}. Kubernetes says: {said.rstrip('., '):.300}"
    return JobStatus("queued", reason, advice="Ask for less, or start again later.")


def given_up(waiting: JobStatus, pods: Sequence[Pod], request: Request, seconds: float) -> JobStatus:
    """Pods that have a node hold its GPUs, so they may not wait for ever."""
    begun = f"{sum(pod.has_begun for pod in pods)} of {count(request.nodes or 1, 'pod')}"
    reason = f"Only {begun} had started after {format_duration(seconds)}, so the GPUs are given back: {waiting.reason}"
    return JobStatus("never", reason, advice=waiting.advice)
