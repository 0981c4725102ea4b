"""The calls to Kubernetes' API server. Objects go in and come out as plain dicts. It needs the `kubernetes` extra."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
import lightkube
import msgspec
import yaml
from lightkube.resources import authorization_v1, batch_v1, core_v1
from lightkube.types import CascadeType

from hpc_session.errors import HpcSessionError
from hpc_session.schedulers.kubernetes.manifest import CONTAINER, Json

_KINDS: dict[str, Any] = {
    "Job": batch_v1.Job,
    "Pod": core_v1.Pod,
    "Secret": core_v1.Secret,
    "Event": core_v1.Event,
    "PersistentVolumeClaim": core_v1.PersistentVolumeClaim,
}
_TIMEOUT = httpx2.Timeout(30, connect=5)


class ApiRefusal(HpcSessionError):
    def __init__(self, code: int, message: str) -> None:
        super().__init__(f"Kubernetes refused: {message.rstrip('.')}.", "scheduler")
        self.code = code


ApiRefusal.__name__ = HpcSessionError.__name__


class Cluster:
    """With the pod's service account, or else the user's kubeconfig."""

    def __init__(self, namespace: str | None) -> None:
        try:
            self._client = lightkube.Client(namespace=namespace, timeout=_TIMEOUT)
        except (lightkube.ConfigError, OSError, yaml.YAMLError) as error:
            raise HpcSessionError(
                f"There is neither a service account's token here, nor a usable kubeconfig ({error}).", "scheduler"
            ) from None
        self.namespace: str = self._client.namespace
        self.own_namespace: str = self._client.config.namespace

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except lightkube.ApiError as error:
            raise ApiRefusal(error.status.code or 0, error.status.message or "") from None
        except (httpx2.HTTPError, lightkube.ConfigError, msgspec.MsgspecError) as error:
            server, is_of_tls = self._client.config.cluster.server, "SSL" in str(error)
            cause = "Python does not accept its certificate." if is_of_tls else "A NetworkPolicy may block it."
            raise HpcSessionError(
                f"Kubernetes' API server, {server}, can't be reached ({error!r:.200}). {cause}",
                "no_answer",
            ) from None

    def get(self, kind: str, name: str, namespace: str | None = None) -> Json | None:
        try:
            with self._calling():
                found: Json = self._client.get(_KINDS[kind], name, namespace=namespace).to_dict()
                return found
        except ApiRefusal as refusal:
            if refusal.code != 404:
                raise
            return None

    def find(self, kind: str, **selectors: Any) -> list[Json]:
        with self._calling():
            return [item.to_dict() for item in self._client.list(_KINDS[kind], **selectors)]

    def create(self, manifest: Json) -> Json:
        with self._calling():
            made: Json = self._client.create(_KINDS[manifest["kind"]].from_dict(manifest)).to_dict()
            return made

    def delete_job(self, name: str) -> None:
        with self._calling():  # without a policy, its pods would run on
            self._client.delete(batch_v1.Job, name, cascade=CascadeType.BACKGROUND)

    def follow_log(self, pod: str) -> Iterator[str]:
        with self._calling():
            yield from self._client.log(pod, container=CONTAINER, follow=True)

    def lacking(self, rights: Iterable[str]) -> list[str]:
        """Each is a verb and a resource, as in "get pods/log"."""

        def is_lacking(right: str) -> bool:
            verb, _, path = right.partition(" ")
            resource, _, part = path.partition("/")
            asked = {"verb": verb, "resource": resource, "subresource": part, "namespace": self.namespace}
            asked["group"] = "batch" if resource == "jobs" else ""
            review: Any = authorization_v1.SelfSubjectAccessReview.from_dict({"spec": {"resourceAttributes": asked}})
            with self._calling():
                return not self._client.create(review).status.allowed

        listed = list(rights)
        with ThreadPoolExecutor(len(listed)) as pool:
            return [right for right, lacks in zip(listed, pool.map(is_lacking, listed), strict=True) if lacks]


def read_template(text: str) -> Json:
    """The configuration's `pod_template`."""
    try:
        template = yaml.safe_load(text)
        if not isinstance(template, dict):
            raise ValueError("it must have a spec or metadata")
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        problem = getattr(error, "problem", None) or error
        raise HpcSessionError(f"pod_template is not valid YAML: {problem}. Correct it.", "configuration") from None
    return template


def require_valid(job: Json) -> None:
    """The API server would drop a misspelt field without a word."""
    try:
        problem = next(_dropped(job, batch_v1.Job.from_dict(job).to_dict(), ""), "")
        containers = job["spec"]["template"].get("spec", {}).get("containers") or [{}]
        problem = problem if containers[0].get("volumeMounts") else "it removes the worker, or its mounts"
    except msgspec.ValidationError as error:
        problem = str(error).replace("$.spec.template.", "")
    if problem:
        raise HpcSessionError(f"pod_template: {problem}. Correct it in the configuration.", "configuration")


def _dropped(given: Any, kept: Any, path: str) -> Iterator[str]:
    if isinstance(given, list):
        for pair in zip(given, kept, strict=True):
            yield from _dropped(*pair, path)
    for key, value in given.items() if isinstance(given, dict) else ():
        if key in kept:
            yield from _dropped(value, kept[key], f"{path}{key}.")
        elif value is not None and path:
            yield f"Kubernetes has no field {path.removeprefix('spec.template.')}{key}"


def as_yaml(manifest: Json) -> str:
    return yaml.safe_dump(msgspec.json.decode(msgspec.json.encode(manifest)), sort_keys=False, width=200)
