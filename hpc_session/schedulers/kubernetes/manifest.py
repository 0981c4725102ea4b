"""From a request and the notebook's own pod to a Job's manifest. Pure."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from hpc_session.errors import HpcSessionError
from hpc_session.protocol import timeouts
from hpc_session.protocol.request import END_MARGIN, Request, flag

Json = dict[str, Any]
CONTAINER = "worker"
JOB_LABEL = "job-name"  # which Kubernetes gives to a Job's pods
SECRET_FOLDER = "/run/hpc-session"
_LABELS = {"app.kubernetes.io/name": "hpc-session"}
_KEPT_AFTER_END = round(timeouts.long(60))  # longer than the coordinator takes to read why
# NVIDIA's operator, GKE, and Karpenter on AWS
_GPU_TYPE_LABELS = ("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name")
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_SWITCHED_OFF = {"automountServiceAccountToken": False, "enableServiceLinks": False}
_SIDECARS = ("istio-proxy", "linkerd-proxy")
_NOTEBOOKS_OWN = re.compile(r"(JUPYTER|JPY|NB_|MEM_|CPU_|EXTRA_RESOURCE_).*|\w+_VISIBLE_DEVICES")
_ON_ANY_NODE = {"nfs", "cephfs", "glusterfs", "azureFile", "configMap", "secret", "projected", "downwardAPI", "image"}
# GKE mounts it there, and leaves the path to the image.
_FIND_DRIVER = """driver=/usr/local/nvidia/lib64
[ ! -d $driver ] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$driver
"""
_UNSUPPORTED = ("account", "qos", "reservation", "extra", "directives", "launch", "whole_nodes")


@dataclass
class NotebookPod:
    """What workers take over. Outside a pod there is nothing."""

    pod: Json = field(default_factory=dict)
    shared_claims: set[str] = field(default_factory=set)  # those that several nodes can mount
    user: tuple[int, int] | None = None  # of this process, since an image may begin as root
    user_name: str = ""
    home: str = "/"
    is_in_namespace: bool = True  # the workers'. Nothing in another can be referred to

    @property
    def spec(self) -> Json:
        spec: Json = self.pod.get("spec", {})
        return spec

    @property
    def container(self) -> Json:
        named = self.pod.get("metadata", {}).get("annotations", {}).get("kubectl.kubernetes.io/default-container")
        own = [each for each in self.spec.get("containers", []) if each["name"] not in _SIDECARS]
        return next((each for each in own if each["name"] == named), own[0] if own else {})

    def claim_for(self, path: str) -> str | None:
        """The one that this path lies on."""
        claim = volume_for(path, self.container, self.spec).get("persistentVolumeClaim")
        return str(claim["claimName"]) if claim else None

    def is_shareable(self, volume: Json) -> bool:
        if claim := volume.get("persistentVolumeClaim"):
            return self.is_in_namespace and claim["claimName"] in self.shared_claims
        is_token = any("serviceAccountToken" in each for each in volume.get("projected", {}).get("sources", []))
        return bool(volume.keys() & (_ON_ANY_NODE if self.is_in_namespace else {"nfs"})) and not is_token


def volume_for(path: str, container: Json, spec: Json) -> Json:
    """Empty for the container's own files."""
    above = [
        each for each in container.get("volumeMounts", []) if PurePosixPath(path).is_relative_to(each["mountPath"])
    ]
    name = max(above, key=lambda mount: len(mount["mountPath"]))["name"] if above else None
    return next((volume for volume in spec.get("volumes", []) if volume["name"] == name), {})


def per_pod(request: Request) -> int:
    """GPUs, or CPU ranks. A Job's pods are all alike."""
    return -(-(request.devices or 1) // (request.nodes or 1))


def gpu_resource(request: Request) -> str:
    return request.gpu_resource or "nvidia.com/gpu"


def require_supported(request: Request) -> None:
    if given := [key for key in _UNSUPPORTED if getattr(request, key)]:
        raise HpcSessionError(
            f"Kubernetes has nothing like {flag(given[0])}. Drop it. `pod_template` in the configuration can set any "
            "field of the pods.",
            "unsupported",
        )


def job(request: Request, notebook: NotebookPod, name: str, cwd: str, script: str) -> Json:
    """Before the site's templates are applied."""
    pods, (volumes, mounts) = request.nodes or 1, _volumes(request, notebook, cwd)
    command = ["bash", "-c", (_FIND_DRIVER + script).replace("$", "$$")]  # Kubernetes would expand $(NAME)
    container = _container(request, notebook, mounts) | {"command": command, "volumeMounts": mounts}
    other_pods = {"labelSelector": {"matchLabels": {JOB_LABEL: name}}, "topologyKey": "kubernetes.io/hostname"}
    spec = {key: notebook.spec[key] for key in ("imagePullSecrets", "securityContext") if key in notebook.spec} | {
        "restartPolicy": "Never",
        "shareProcessNamespace": True,  # as the first process, a set-up command would ignore SIGTERM
        "terminationGracePeriodSeconds": request.end_margin or END_MARGIN,
        "tolerations": _tolerations(request, notebook),
        "affinity": pods > 1 and {"podAntiAffinity": {_REQUIRED: [other_pods]}},
        "containers": [container],
        "volumes": volumes,
    }
    annotations = {
        "linkerd.io/inject": "disabled",
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    queue = {"kueue.x-k8s.io/queue-name": request.partition} if request.partition else {}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": _LABELS | queue},
        "spec": {
            "completionMode": "Indexed",
            "completions": pods,
            "parallelism": pods,
            "backoffLimit": 0,
            "template": {
                "metadata": {"labels": _LABELS | {"sidecar.istio.io/inject": "false"}, "annotations": annotations},
                "spec": {key: value for key, value in spec.items() if value} | _SWITCHED_OFF,
            },
        },
    }


def for_session(manifest: Json, notebook: NotebookPod) -> Json:
    """It gets its Secret, and goes by itself: after its end, and with the notebook's pod."""
    name = manifest["metadata"]["name"]
    mount = {"name": "hpc-session", "mountPath": SECRET_FOLDER, "readOnly": True}
    spec = {
        "volumes": [{"name": "hpc-session", "secret": {"secretName": name}}],
        "containers": [{"name": CONTAINER, "volumeMounts": [mount]}],
    }
    owners = [_as_owner("v1", "Pod", notebook.pod)] if notebook.pod and notebook.is_in_namespace else None
    patch = {"ttlSecondsAfterFinished": _KEPT_AFTER_END, "template": {"spec": spec}}
    return dict(patched(manifest, {"metadata": {"ownerReferences": owners}, "spec": patch}))


def secret(made_job: Json, files: dict[str, str]) -> Json:
    """`files` are in base64."""
    owners = [_as_owner("batch/v1", "Job", made_job)]
    metadata = {"name": made_job["metadata"]["name"], "labels": _LABELS, "ownerReferences": owners}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "immutable": True, "data": files}


def _as_owner(version: str, kind: str, owner: Json) -> Json:
    """Not as its controller, since Kueue would then look for the queue on the owner."""
    return {"apiVersion": version, "kind": kind, "name": owner["metadata"]["name"], "uid": owner["metadata"]["uid"]}


def _container(request: Request, notebook: NotebookPod, mounts: list[Json]) -> Json:
    own = notebook.container
    if not (image := (request.container or own.get("image", "")).removeprefix("docker://")):
        raise HpcSessionError(
            "The notebook's own pod is not known, so name the workers' image with --container.", "usage"
        )
    # A privileged container would see all of its node's GPUs.
    security = {key: value for key, value in own.get("securityContext", {}).items() if key != "privileged"}
    security |= {"runAsUser": notebook.user[0], "runAsGroup": notebook.user[1]} if notebook.user else {}
    fields = {
        "name": CONTAINER,
        "image": image,
        "imagePullPolicy": None if request.container else own.get("imagePullPolicy"),
        "resources": {"requests": {"cpu": str(per_pod(request))}},
        "securityContext": security,
        "env": _variables(request, notebook, [mount["mountPath"] for mount in mounts]),
        "envFrom": request.inherit_variables and notebook.is_in_namespace and own.get("envFrom"),
    }
    return {key: value for key, value in fields.items() if value}


def _variables(request: Request, notebook: NotebookPod, mounted: list[str]) -> list[Json]:
    own = notebook.container
    referred_to = {name for name in re.findall(r"\$\((\w+)\)", str(own)) if "TOKEN" not in name}
    missing = tuple(path for each in own.get("volumeMounts", []) if (path := each["mountPath"]) not in mounted)

    def is_passed_on(variable: Json) -> bool:
        is_of_a_token = variable["name"].endswith("TOKEN_FILE") and variable.get("value", "").startswith(missing)
        is_own = _NOTEBOOKS_OWN.fullmatch(variable["name"]) or is_of_a_token or not request.inherit_variables
        return (notebook.is_in_namespace or "value" in variable) and (variable["name"] in referred_to or not is_own)

    # A start-up script of the image may have set these, and another image may not know the user at all.
    has_home = not request.container or any(map(PurePosixPath(notebook.home).is_relative_to, mounted))
    values = {"HOME": notebook.home if has_home else "/tmp", "USER": notebook.user_name} if notebook.user else {}
    values |= {} if request.gpus else {"NVIDIA_VISIBLE_DEVICES": "void"}  # CUDA's images ask for all GPUs there
    passed_on = [each for each in own.get("env", []) if is_passed_on(each) and each["name"] not in values]
    return [*({"name": name, "value": value.replace("$", "$$")} for name, value in values.items()), *passed_on]


def _volumes(request: Request, notebook: NotebookPod, cwd: str) -> tuple[list[Json], list[Json]]:
    """Where the notebook's folder or its home is on a volume that can't come along, an empty one takes its place."""
    known = {volume["name"]: volume for volume in notebook.spec.get("volumes", [])}
    volumes: dict[str, Json] = {}
    mounts: dict[str, Json] = {}

    def add(path: str, source: Json) -> None:
        name = f"hpc-session-{len(volumes)}"
        volumes[name], mounts[path] = {"name": name, **source}, {"name": name, "mountPath": path}

    for mount in notebook.container.get("volumeMounts", []):
        path = mount["mountPath"].rstrip("/")
        if notebook.is_shareable(volume := known[mount["name"]]) and not path.startswith("/var/run/secrets/"):
            volumes[volume["name"]], mounts[path] = volume, mount
        elif "emptyDir" in volume or any(PurePosixPath(folder).is_relative_to(path) for folder in (cwd, notebook.home)):
            add(path, {"emptyDir": {}})
    if request.container and cwd != "/" and not any(map(PurePosixPath(cwd).is_relative_to, mounts)):
        add(cwd, {"emptyDir": {}})
    add("/dev/shm", {"emptyDir": {"medium": "Memory"}})
    for pair in request.mount:
        source, target, *options = pair.split(":") if ":" in pair else (pair, pair)
        add(target, {"hostPath": {"path": source}})
        mounts[target] |= {"readOnly": True} if "ro" in options else {}
    used = {mount["name"] for mount in mounts.values()}
    return [volume for name, volume in volumes.items() if name in used], list(mounts.values())


def ephemeral_folders(manifest: Json, folders: Iterable[str]) -> list[str]:
    """Of these, the ones whose files go with the pod; each as the top of its volume, if it has one."""
    spec = manifest["spec"]["template"]["spec"]
    container, found = spec["containers"][0], []
    for folder in folders:
        if not (volume := volume_for(folder, container, spec)):
            found.append(folder)
        elif "emptyDir" in volume:
            found += [each["mountPath"] for each in container["volumeMounts"] if each["name"] == volume["name"]]
    return [folder for folder in dict.fromkeys(found) if folder != "/"]


def _tolerations(request: Request, notebook: NotebookPod) -> list[Json]:
    own = [each for each in notebook.spec.get("tolerations", []) if not each.get("key", "").startswith("node.kube")]
    return own + ([{"key": gpu_resource(request), "operator": "Exists"}] if request.gpus else [])


def _node_selector(constraint: str | None) -> Json:
    pairs = [pair.strip().partition("=") for pair in constraint.split(",")] if constraint else []
    if not all(label and equals for label, equals, _ in pairs):
        raise HpcSessionError("On Kubernetes, --constraint takes nodes' labels, as in zone=a,disk=ssd.", "usage")
    return {label: value for label, _, value in pairs}


def with_options(manifest: Json, request: Request) -> Json:
    """After the templates, since what the user has asked for must hold."""
    each = per_pod(request)
    limits = {gpu_resource(request): str(each)} if request.gpus else {}
    limits |= {"memory": f"{request.mem}Mi"} if request.mem else {}
    limits |= {"cpu": str(each * request.cpus_per_gpu)} if request.cpus_per_gpu else {}
    spec: Json = {
        "containers": limits and [{"name": CONTAINER, "resources": {"requests": limits, "limits": limits}}],
        "activeDeadlineSeconds": request.time,  # the Job's own would also count the time in the queue
        "nodeSelector": _node_selector(request.constraint),
    }
    if request.gpu_type:  # one term must match, with all of its expressions
        required = manifest["spec"]["template"]["spec"].get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {})
        kinds = [{"key": label, "operator": "In", "values": [request.gpu_type]} for label in _GPU_TYPE_LABELS]
        terms = [
            term | {"matchExpressions": [*term.get("matchExpressions", []), kind]}
            for term in required.get("nodeSelectorTerms") or [{}]
            for kind in kinds
        ]
        spec["affinity"] = {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": terms}}}
    return with_templates(manifest, [{"spec": {key: value for key, value in spec.items() if value}}])


def without_values(manifest: Json) -> Json:
    """For showing it. A hub may put a user's token into any variable."""
    env = manifest["spec"]["template"]["spec"]["containers"][0].get("env", [])
    hidden = [{"name": each["name"], "value": "(left out)"} for each in env if "value" in each]
    return with_templates(manifest, [{"spec": {"containers": [{"env": hidden}]}}])


def with_templates(manifest: Json, templates: Sequence[Json]) -> Json:
    for template in templates:
        spec = template.get("spec")
        containers = spec.get("containers") if isinstance(spec, dict) else None
        for container in containers if isinstance(containers, list) else ():
            if isinstance(container, dict):
                container.setdefault("name", CONTAINER)
        manifest = patched(manifest, {"spec": {"template": template}})
    return manifest


def patched(original: Any, patch: Any, key: str = "") -> Any:
    """As `kubectl patch` does it: null removes a field, and the items of most lists are matched by their names."""
    if isinstance(patch, dict):
        before = original if isinstance(original, dict) else {}
        merged = before | {name: patched(before.get(name), value, name) for name, value in patch.items()}
        return {name: value for name, value in merged.items() if value is not None}
    by = "mountPath" if key == "volumeMounts" else "name"
    if not (isinstance(original, list) and isinstance(patch, list)):
        return patch
    if not all(isinstance(item, dict) and isinstance(item.get(by), str) for item in (*original, *patch)):
        return original + patch if key == "tolerations" else patch
    items = {item[by]: item for item in original}
    # A volume, a mount or a variable has one source, so it is replaced whole.
    items |= {item[by]: patched(items.get(item[by]) if key == "containers" else None, item) for item in patch}
    return list(items.values())
