"""A Job's manifest, and the states that the lab can't produce. Those follow Kubernetes' API reference."""

from pathlib import Path

import pytest

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers.catalog import FOR_PODS
from hpc_session.schedulers.choice import describe, make_plan
from hpc_session.schedulers.kubernetes import manifest, pod_states
from hpc_session.schedulers.site import Site
from hpc_session.schedulers.status import JobEnd
from hpc_session.settings import config
from hpc_session.util.devices import Gpu

pytestmark = pytest.mark.packages("lightkube")
VOLUMES = {
    "/home/jovyan": {"persistentVolumeClaim": {"claimName": "home"}},
    "/home/jovyan/shared": {"persistentVolumeClaim": {"claimName": "course"}},
    "/scratch": {"hostPath": {"path": "/scratch"}},
    "/etc/site": {"configMap": {"name": "site"}},
    "/var/run/secrets/kubernetes.io/serviceaccount": {"secret": {"secretName": "an-old-token"}},
    "/token": {"projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
}
VARIABLES = {
    "JUPYTERHUB_USER": "ada",
    "BUCKET": "s3://a-secret/$(JUPYTERHUB_USER)",
    "JPY_API_TOKEN": "1",
    "NVIDIA_VISIBLE_DEVICES": "none",
    "AWS_WEB_IDENTITY_TOKEN_FILE": "/token/token",
}
POD = {
    "metadata": {"name": "jupyter-a", "uid": "1"},
    "spec": {
        "containers": [
            {"name": "istio-proxy", "image": "proxy"},
            {
                "name": "notebook",
                "image": "course:1",
                "securityContext": {"privileged": True, "runAsUser": 0},
                "env": [{"name": name, "value": value} for name, value in VARIABLES.items()],
                "volumeMounts": [{"name": f"v{n}", "mountPath": path} for n, path in enumerate(VOLUMES)],
            },
        ],
        "volumes": [{"name": f"v{n}", **source} for n, source in enumerate(VOLUMES.values())],
    },
}


@pytest.fixture
def plan(monkeypatch, tmp_path):
    def notebook_pod(request, site):
        return manifest.NotebookPod(POD, {"course"}, (1000, 100), "ada", "/home/jovyan", not request.namespace)

    def plan(*files, cwd="/home/jovyan/work", gpus_here=0, **options):
        site = Site({"KUBERNETES_SERVICE_HOST": "", "PATH": ""})
        vars(site)["gpus"] = [Gpu(str(index)) for index in range(gpus_here)]
        request = config.resolve(options, [config.parse_file(text.encode(), "a") for text in files]).request
        return make_plan(request, site, tmp_path, cwd, "job")

    monkeypatch.setattr(FOR_PODS, "notebook_pod", notebook_pod)
    monkeypatch.setattr(FOR_PODS, "obstacle", lambda _: "")
    return plan


def worker(plan):
    spec = plan.launch.job["spec"]["template"]["spec"]
    return spec, spec["containers"][0]


def test_a_pod_with_enough_gpus_of_its_own_uses_them(plan):
    cases = [{}, {"gpus": 2}, {"cpu_ranks": 9}, {"gpus": 3}, {"gpus": 2, "nodes": 2}]
    chosen = [plan("[defaults]\nmax_gpus_per_pod = 1", gpus_here=2, **each).scheduler for each in cases]
    assert chosen == ["local"] * 3 + ["kubernetes"] * 2


def test_workers_take_what_another_node_can_have_and_no_token(plan):
    spec, container = worker(made := plan(gpus=8))
    mounted = {
        mount["mountPath"]: set(manifest.volume_for(mount["mountPath"], container, spec)) - {"name"}
        for mount in container["volumeMounts"]
    }
    assert mounted == {
        "/home/jovyan": {"emptyDir"},
        "/home/jovyan/shared": {"persistentVolumeClaim"},
        "/etc/site": {"configMap"},
        "/dev/shm": {"emptyDir"},
        manifest.SECRET_FOLDER: {"secret"},
    }
    assert (container["image"], [each["name"] for each in container["env"]]) == (
        "course:1",
        ["HOME", "USER", "JUPYTERHUB_USER", "BUCKET"],
    )
    assert "a-secret" not in describe(made, Path())
    assert container["securityContext"] == {"runAsUser": 1000, "runAsGroup": 100}
    assert (spec["automountServiceAccountToken"], made.ephemeral) == (False, ["/home/jovyan"])
    assert "/scratch" in made.notes[0]


def test_another_namespace_gets_no_owner_which_would_delete_the_job_at_once(plan):
    own, other = plan(gpus=1), plan('[defaults]\nnamespace = "gpus"', gpus=1)
    assert ["ownerReferences" in each.launch.job["metadata"] for each in (own, other)] == [True, False]
    assert "persistentVolumeClaim" not in str(worker(other)[0])


@pytest.mark.parametrize(("gpus", "pods", "each"), [(2, 1, 2), (6, 2, 3), (7, 2, 4), (8, 2, 4)])
def test_options_become_resources(plan, gpus, pods, each):
    made = plan("[defaults]\nmax_gpus_per_pod = 4", gpus=gpus, mem="2G", cpus_per_gpu=3, time="1h", queue="course")
    spec, container = worker(made)
    assert container["resources"]["limits"] == {"nvidia.com/gpu": str(each), "memory": "2048Mi", "cpu": str(3 * each)}
    assert (made.launch.job["spec"]["completions"], spec["activeDeadlineSeconds"]) == (pods, 3600)
    assert made.launch.job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "course"


def test_templates_are_applied_in_their_order_as_yaml_or_as_a_table(plan):
    site = """[defaults]
pod_template = '''
spec:
  priorityClassName: low
  tolerations: [{key: site, operator: Exists}]
  volumes: [{name: work, nfs: {server: a, path: /}}]
  containers:
    - volumeMounts: [{name: work, mountPath: /home/jovyan}]
      resources: {limits: {rdma/ib: "1", memory: 1Gi}}
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms: [{matchExpressions: [{key: pool, operator: Exists}]}]
'''"""
    own = '[defaults.pod_template.spec]\npriorityClassName = "high"'
    spec, container = worker(made := plan(site, own, gpus="a100:1", mem="2G"))
    assert container["resources"]["limits"] == {"nvidia.com/gpu": "1", "rdma/ib": "1", "memory": "2048Mi"}
    (required,) = spec["affinity"]["nodeAffinity"].values()
    assert all("pool" in str(term) and "a100" in str(term) for term in required["nodeSelectorTerms"])
    assert (spec["priorityClassName"], len(spec["tolerations"]), made.ephemeral) == ("high", 2, [])


@pytest.mark.parametrize(
    "text",
    ["spec: {toleration: []}", "[", "a", "spec: {containers: 3}", "spec: {containers: [{env: [1]}]}", "spec: null"],
)
def test_a_bad_template_is_refused(plan, text):
    with pytest.raises(HpcSessionError) as raised:
        plan(f"[defaults]\npod_template = '{text}'", gpus=1)
    assert raised.value.kind == "configuration"


def test_a_command_stays_text():
    job = manifest.job(Request(gpus=1), manifest.NotebookPod(POD), "job", "/", "echo $(BUCKET)")
    assert job["spec"]["template"]["spec"]["containers"][0]["command"][-1].endswith("echo $$(BUCKET)")


def state(**fields):
    return {"containerStatuses": [{"name": "worker", "state": fields}]}


def disrupted(reason):
    return {"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason}]}


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (state(terminated={"reason": "OOMKilled", "exitCode": 137}), JobEnd.OUT_OF_MEMORY),
        ({"reason": "Evicted", "message": "The node was low on resource: memory."}, JobEnd.OUT_OF_MEMORY),
        ({"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."}, JobEnd.EVICTED),
        ({"reason": "DeadlineExceeded"}, JobEnd.TIME_LIMIT),
        (disrupted("PreemptionByScheduler"), JobEnd.PREEMPTED),
        (disrupted("DeletionByTaintManager"), JobEnd.NODE_LOST),
        (state(waiting={"reason": "ErrImagePull", "message": "a:1: not found"}), None),
        (state(waiting={"reason": "ErrImagePull", "message": "pull QPS exceeded"}), "goes on"),
        ({"phase": "Failed", "reason": "UnexpectedAdmissionError"}, None),
    ],
)
def test_one_pods_end_explains_the_jobs(status, expected):
    def pod(status, **metadata):
        spec = {"containers": [{"image": "a:1"}]}
        return pod_states.Pod({"metadata": {"name": "p", **metadata}, "spec": spec, "status": status})

    found = pod_states.why_over({"metadata": {}, "spec": {}}, [pod({}), pod(status)], "", has_begun=True)
    assert (found.cause if found else "goes on") == expected


def test_a_job_waits_for_its_queue_or_for_room_in_the_quota():
    request, job = Request(gpus=2, partition="course"), {"spec": {"suspend": True}, "metadata": {}}
    assert pod_states.why_over(job, [], "", has_begun=False) is None
    assert "course" in pod_states.waiting(job, [], [], request).reason
    said = "exceeded quota: q, requested: {0}=2, used: {0}=3, limited: {0}=4".format("requests.nvidia.com/gpu")
    status = pod_states.waiting({"spec": {}}, [], [{"reason": "FailedCreate", "message": said}], request)
    assert (status.state, "quota" in status.reason) == ("queued", True)
