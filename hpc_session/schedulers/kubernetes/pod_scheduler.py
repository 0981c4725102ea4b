"""Kubernetes as a scheduler: when it is chosen, what it needs, and a session's plan."""

import base64
import os
import shlex
import socket
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import MAX_RANKS, Request
from hpc_session.schedulers import node_script
from hpc_session.schedulers.allocation import Allocation
from hpc_session.schedulers.base import Scheduler
from hpc_session.schedulers.batch.adapter import cpus_per_rank
from hpc_session.schedulers.kubernetes import manifest
from hpc_session.schedulers.kubernetes.manifest import Json, NotebookPod
from hpc_session.schedulers.plan import NewPods, Plan
from hpc_session.schedulers.site import Site
from hpc_session.schedulers.status import Grant
from hpc_session.util import processes
from hpc_session.util.templates import render
from hpc_session.util.wording import count, join, some

RIGHTS = (
    "create jobs", "get jobs", "delete jobs", "get pods", "list pods", "get pods/log", "list events", "create secrets",
    "get persistentvolumeclaims",
)  # fmt: skip
ASK_ADMINISTRATOR = "The hub's administrator can allow it: see the manual's page on Kubernetes."
_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
_WITH_DATA = {"persistentVolumeClaim", "hostPath", "csi", "ephemeral"}
_AGENT = f"exec bash {manifest.SECRET_FOLDER}/agent.sh 3<{manifest.SECRET_FOLDER}/ticket"


class Kubernetes(Scheduler):
    name = "kubernetes"
    title = "Kubernetes"
    submit_command = "kubectl create -f"
    job_suffix = ".yaml"
    job_holds_variables, job_sees_notebooks_folder = True, False

    def is_around(self, site: Site) -> bool:
        """Whether this is a pod."""
        return "KUBERNETES_SERVICE_HOST" in site.env

    def is_needed(self, request: Request, site: Site, taken: int) -> bool:
        return self.is_around(site) and ((request.nodes or 1) > 1 or len(site.gpus) - taken < (request.gpus or 1))

    def obstacle(self, request: Request) -> str:
        """Why no pods can be made, with the remedy, or nothing."""
        try:
            cluster = _client().Cluster(request.namespace)
            lacking = cluster.lacking(RIGHTS)
        except HpcSessionError as error:
            return f"{error} {ASK_ADMINISTRATOR}" if error.kind != "unsupported" else str(error)
        problem = f"In the namespace {cluster.namespace}, you may not {join(lacking or [''])}. {ASK_ADMINISTRATOR}"
        return problem if lacking else ""

    def resolve_tools(self, request: Request, site: Site) -> Request:
        manifest.require_supported(request)
        if not request.devices:
            raise HpcSessionError(
                "Say how many GPUs Kubernetes should allocate, as in --gpus 2. To run without GPUs, use --cpu-ranks 2.",
                "usage",
            )
        # A namespace's user may not list the nodes, so only the configuration can tell how large they are.
        nodes = request.nodes or -(-(request.gpus or 1) // (request.max_gpus_per_pod or MAX_RANKS))
        request = replace(request, nodes=nodes, container_runtime=self.name)
        return replace(request, gpus_per_node=request.gpus_per_node and manifest.per_pod(request))

    def plan(self, draft: Plan, site: Site, folder: Path, job_name: str) -> Plan:
        request, notebook = draft.request, self.notebook_pod(draft.request, site)
        job = manifest.job(request, notebook, job_name, draft.cwd, _AGENT)
        job = _finish(manifest.for_session(job, notebook), request)
        pods, each = request.nodes or 1, manifest.per_pod(request)
        draft.launch = NewPods(job, node_script.agent(draft) + "\n")
        draft.hosts = [f"{job_name}-{index}" for index in range(pods)]
        draft.grants = dict.fromkeys(draft.hosts, Grant(each if request.gpus else None, each * cpus_per_rank(request)))
        draft.seconds_left, draft.taken = None, {}
        draft.grace = job["spec"]["template"]["spec"].get("terminationGracePeriodSeconds", draft.grace)
        draft.ephemeral = manifest.ephemeral_folders(job, [draft.cwd, notebook.home])
        unit = count(each, "GPU" if request.gpus else "CPU rank")
        draft.choice = f"Asking Kubernetes for {count(pods, 'pod')} with {unit}{' each' * (pods > 1)}."
        if request.gpus and (idle := pods * each - request.gpus):
            draft.notes.append(f"A Job's pods are all alike, so {count(idle, 'GPU')} more will be held, and not used.")
        if left := _left_behind(notebook, job):
            draft.notes.append(
                f"The pods can't have the notebook's volumes at {some(left)}. `pod_template` can add them."
            )
        return draft

    def export(self, request: Request, site: Site, name: str, command: str, marker: str) -> str:
        """It has no owner, so it outlives the notebook. Its folder must be on a volume, or its results would not."""
        folder, notebook, pods = os.path.dirname(marker), self.notebook_pod(request, site), request.nodes or 1
        if pods == 1 and (claim := notebook.claim_for(folder)):
            notebook.shared_claims.add(claim)
        script = render("export-pod.sh", marker=shlex.quote(marker), command=command, nodes=pods)
        job_name = f"{name.lower().encode('ascii', 'ignore').decode()[:40].strip('-') or 'job'}-{os.urandom(3).hex()}"
        job = manifest.job(request, notebook, job_name, folder, script)
        fields = {"HPC_DDP_POD_IP": "status.podIP", "HPC_DDP_JOB": "metadata.labels['controller-uid']"}
        env = [{"name": key, "valueFrom": {"fieldRef": {"fieldPath": path}}} for key, path in fields.items()]
        job = _finish(manifest.with_templates(job, [{"spec": {"containers": [{"env": env}]}}]), request)
        if manifest.ephemeral_folders(job, [folder]):
            raise HpcSessionError(
                f"The Job's {count(pods, 'pod')} could neither read {folder} nor leave results there. Export into a "
                f"folder on a volume claim{' that is ReadWriteMany' * (pods > 1)}.",
                "file",
            )
        return str(_client().as_yaml(job))

    def shown(self, job: Json) -> str:
        return str(_client().as_yaml(manifest.without_values(job)))

    def open(self, plan: Plan, folder: Path) -> Allocation:
        _client()
        from hpc_session.schedulers.kubernetes.pod_allocation import PodAllocation

        return PodAllocation(plan, folder)

    def notebook_pod(self, request: Request, site: Site) -> NotebookPod:
        cluster = _client().Cluster(request.namespace) if self.is_around(site) else None
        try:
            pod = cluster and cluster.get("Pod", _own_name(), cluster.own_namespace)
        except HpcSessionError as error:
            if not request.container or error.kind == "no_answer":
                raise HpcSessionError(f"{error} {ASK_ADMINISTRATOR}", error.kind) from None
            pod = None  # as with rights in another namespace only
        if not (cluster and pod):
            return NotebookPod()
        notebook = NotebookPod(pod, set(), (os.getuid(), os.getgid()), processes.user_name(), str(Path.home()))
        notebook.is_in_namespace = cluster.namespace == cluster.own_namespace
        for volume in notebook.spec.get("volumes", []) if notebook.is_in_namespace else ():
            if name := volume.get("persistentVolumeClaim", {}).get("claimName"):
                modes = (cluster.get("PersistentVolumeClaim", name) or {}).get("spec", {}).get("accessModes", [])
                notebook.shared_claims |= {name} if {"ReadWriteMany", "ReadOnlyMany"} & {*modes} else set()
        return notebook


def _client() -> Any:
    """The module, which only a session with pods needs."""
    try:
        from hpc_session.schedulers.kubernetes import cluster
    except ModuleNotFoundError as error:
        raise HpcSessionError(
            f"Making pods needs the package {error.name}. Run `pip install 'hpc-session[kubernetes]'`.", "unsupported"
        ) from None
    return cluster


def _own_name() -> str:
    """A pod's token has its name. Its host name is usually the same."""
    try:
        claims = msgspec.json.decode(base64.urlsafe_b64decode(_TOKEN.read_text().split(".")[1] + "=="))
        return str(claims["kubernetes.io"]["pod"]["name"])
    except (OSError, LookupError, ValueError):
        return socket.gethostname()


def _finish(job: Json, request: Request) -> Json:
    job = manifest.with_templates(job, [*map(_client().read_template, request.pod_template)])
    job["metadata"] |= {"namespace": request.namespace} if request.namespace else {}
    _client().require_valid(job)
    return manifest.with_options(job, request)


def _left_behind(notebook: NotebookPod, job: Json) -> list[str]:
    """Where the notebook has a volume with data, and a worker has nothing."""
    taken = {mount["mountPath"] for mount in job["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]}
    return [
        path
        for mount in notebook.container.get("volumeMounts", [])
        if (path := mount["mountPath"].rstrip("/")) not in taken
        and manifest.volume_for(path, notebook.container, notebook.spec).keys() & _WITH_DATA
    ]
