"""Sessions from a notebook's pod, on a real cluster. What the lab can't make happen is in `test_pod_manifests.py`."""

import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pods
import pytest
from harness import until
from pods import EXAMPLES, USER, in_lab
from training import MODEL, assert_trains, recovers

from hpc_session.schedulers.kubernetes.pod_scheduler import RIGHTS

yaml = pytest.importorskip("yaml")
pytestmark = [pytest.mark.kubernetes, pytest.mark.timeout(400)]
ON_CPUS = "%hpc_ddp start --scheduler kubernetes --cpu-ranks"


@pytest.fixture(scope="module")
def namespace():
    # The pods' user can't write compiled files, so they must be there.
    warm = "import hpc_session.engine.main as m, hpc_session.node.agent, lightkube.resources.core_v1; m.preload()"
    subprocess.run([sys.executable, "-c", warm], env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, check=True)
    yield (namespace := pods.Namespace())
    namespace.close()


@pytest.fixture
def hub(namespace, backend):
    with tempfile.TemporaryDirectory() as top:
        yield (place := pods.PodPlace(Path(top), namespace, backend))
        place.close()


def evict(hub, pod):
    name = pod["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    path = f"/api/v1/namespaces/{hub.namespace.name}/pods/{name}/eviction"
    hub.namespace.kubectl("create", "--raw", path, "-f", "-", text=eviction)


def waits(nb, options, words):
    """Then the stop button is pressed."""
    nb.send(f"%hpc_ddp start {options}")
    nb.wait(lambda result: words in result.text)
    nb.interrupt()
    assert nb.wait().kind == "KeyboardInterrupt"


@pytest.mark.gpu
def test_eight_gpus_in_two_pods_train_recover_and_are_restored_after_an_eviction(hub):
    hub.site["max_gpus_per_pod"] = 4
    (hub.folder / "layers.py").write_text("import torch\nclass Mine(torch.nn.Linear): pass")
    nb = hub.kernel()
    assert nb.ok("%hpc_ddp start --gpus 8", 300).views("monitor")
    assert sorted(pod["spec"]["nodeName"] for pod in hub.workers()) == ["gpu01", "gpu02"]
    hub.gpus.set(11, 12, 13, 14, host="gpu01")
    hub.gpus.set(21, 22, 23, 24, host="gpu02")

    def loads():
        return sorted((rank["gpu"] or {}).get("utilization") or 0 for rank in nb.status()["ranks"])

    until(lambda: loads() == [11, 12, 13, 14, 21, 22, 23, 24], what=loads)
    status = nb.status()
    assert (status["scheduler"], status["backend"]) == ("kubernetes", "nccl")
    assert list(Counter(rank["host"] for rank in status["ranks"]).values()) == [4, 4]
    nb.ok(MODEL.replace("torch.nn.Linear(32, 4)", "__import__('layers').Mine(32, 4)"))
    recovers(nb, "%%ddp\nfor _ in range(3): 1 // (rank - 5); step()", "exception")
    assert_trains(nb)

    trained = nb.each("weights()")
    evict(hub, hub.workers()[1])
    assert hub.end_kind() == "evicted"
    hub.assert_nothing_left()
    nb.ok("%hpc_ddp start --gpus 2\n%hpc_ddp restore", 300)
    assert nb.each("weights()") == trained[:2]
    nb.ok("%hpc_ddp stop")
    hub.assert_nothing_left()


def test_it_meets_the_schedulers_contract_and_files_travel_both_ways(hub):
    (hub.folder / "helper.py").write_text("def value(): return 1")
    (hub.folder / "empty").mkdir()
    (hub.folder / "runs").symlink_to(hub.shared)
    nb = hub.kernel()
    options = "--time 90m --mem 3G --setup 'export FROM_SETUP=$(echo 1)' --env 'TEXT=a b;$(c)'"
    nb.ok(f"%load_ext autoreload\n%autoreload 2\n%hpc_ddp start --cpu-ranks 3 --nodes 2 {options}")
    status, (job,) = nb.status(), hub.namespace.ours("jobs")
    assert (status["scheduler"], status["job_id"]) == ("kubernetes", job["metadata"]["name"])
    until(lambda: 3600 < (nb.status()["seconds_left"] or 0) <= 5400)
    nb.assert_sums()
    nb.ok("%%ddp\nimport os, shutil, helper")
    variables = "[os.environ.get(name) for name in ('FROM_SETUP', 'TEXT', 'FROM_THE_HUB', 'JUPYTERHUB_API_TOKEN')]"
    facts = "os.getcwd(), os.getuid(), os.path.exists('/var/run/secrets'), shutil.disk_usage('/dev/shm').total >> 30"
    assert nb.each(f"[{variables}, {facts}]") == [[["1", "a b;$(c)", "1", None], str(hub.folder), USER, False, 3]] * 3
    assert sorted(Counter(rank["host"] for rank in status["ranks"]).values()) == [1, 2]
    spec = hub.workers()[0]["spec"]
    assert (spec["imagePullSecrets"], spec["containers"][0]["image"]) == ([{"name": "registry"}], pods.IMAGE)
    key = next(hub.home.glob("sessions/*/key")).read_text()
    assert not any(secret in json.dumps(hub.namespace.ours("jobs,pods")) for secret in (key, "FROM_SETUP", "$(c)"))

    (hub.folder / "helper.py").write_text("def value(): return 2")
    (hub.folder / "train.py").write_text("import os, helper; open(f'ran{os.environ[\"RANK\"]}.pt', 'w').write('x')")
    assert nb.each("helper.value()") == [2] * 3
    nb.ok("%%ddp\nprint('logged', rank); open('runs/kept', 'w').close()\n%hpc_ddp run train.py")
    until(lambda: "logged 2" in nb.ok("%hpc_ddp logs --rank 2").text)
    assert (hub.shared / "kept").exists() and not list(hub.folder.glob("ran*"))
    until(lambda: "only on" in hub.shell("logs"))
    nb.ok("%hpc_ddp fetch 'ran*' --rank 2")
    assert [path.name for path in hub.folder.glob("ran*")] == ["ran2.pt"]
    nb.ok("%%ddp --before-end\nopen('empty/.last.pt', 'w').write(str(rank // 2))")
    nb.ok("%%ddp --ranks 2\nopen('sparse', 'w').truncate(1 << 42)")
    nb.fails("%hpc_ddp stop", kind="limit")
    nb.ok("%%ddp --ranks 2\nos.remove('sparse')")
    nb.ok("%hpc_ddp stop")
    (rescued,) = hub.folder.glob("fetched-*")
    found = {str(path.relative_to(rescued)): path.read_text() for path in rescued.rglob("*.pt")}
    assert found == {"ran0.pt": "x", "ran1.pt": "x", "empty/.last.pt": "0", "node-1/empty/.last.pt": "1"}
    assert hub.end_kind() == "stopped"
    hub.assert_nothing_left()


def test_the_cell_says_why_it_waits_or_cannot_start(hub):
    nb = hub.kernel()
    printed = nb.ok("%hpc_ddp start --gpus 6 --gpus-per-node 4 --queue course --gpu-type a100 --dry-run").raw
    manifest = printed.partition("--- the Job\n")[2].partition("--- agent.sh")[0]
    hub.namespace.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=manifest)
    assert (yaml.safe_load(manifest)["spec"]["completions"], hub.namespace.ours()) == (2, [])

    waits(nb, "--gpus 8", "8 free GPUs")
    waits(nb, "--gpus 1 --mem 9999G", "enough free memory")
    assert "can't be pulled" in nb.fails("%hpc_ddp start --gpus 1 --container Not:an:image", kind="start_failed")
    bare = f"{sys.base_prefix}/bin/python3 --setup 'unset PYTHONPATH'"
    assert "lacks hpc_session" in nb.fails(f"%hpc_ddp start --gpus 1 --python {bare}")
    assert "lacks the ranks' Python" in nb.fails("%hpc_ddp start --gpus 1 --python /opt/python")
    assert "2 of 3 pods" in nb.fails("%hpc_ddp start --gpus 3 --nodes 3 --start-timeout 4s", kind="start_failed")
    assert "no other pod of this job" in nb.result.text
    hub.assert_nothing_left()

    hub.namespace.apply("ResourceQuota", "gpus", spec={"hard": {"requests.nvidia.com/gpu": "2"}})
    try:
        until(lambda: hub.namespace.get("quota")[0].get("status"))
        assert "quota is 2 GPUs" in nb.fails("%hpc_ddp start --gpus 4", kind="start_failed")
    finally:
        hub.namespace.kubectl("delete", "quota", "gpus")
    hub.assert_nothing_left()


def test_it_waits_for_an_image_or_a_queue_and_gives_up_or_goes_on(hub):
    nb = hub.kernel()
    said = nb.fails("%hpc_ddp start --gpus 1 --container lab.invalid/other:1 --start-timeout 8s", kind="start_failed")
    assert "can't be pulled" in said
    nb.ok(f"{ON_CPUS} 1")
    nb.ok("%%ddp\nkept = 7")
    hub.namespace.kubectl("patch", "job", nb.status()["job_id"], "-p", '{"spec": {"suspend": true}}')
    assert hub.end_kind() == "preempted"
    hub.assert_nothing_left()
    nb.ok(f"{ON_CPUS} 1 --time 40s\n%hpc_ddp restore")
    assert nb.each("kept") == [7]
    assert hub.end_kind() == "time_limit"
    nb.ok(f"{ON_CPUS} 1")
    hub.namespace.kubectl("delete", "job", nb.status()["job_id"], "--wait=false")
    assert hub.end_kind() == "cancelled"


def test_the_manuals_rights_are_the_least_and_a_missing_one_is_named(hub):
    role = next(each for each in yaml.safe_load_all((EXAMPLES / "rights.yaml").read_text()) if each["kind"] == "Role")
    assert {f"{verb} {rule['resources'][0]}" for rule in role["rules"] for verb in rule["verbs"]} == set(RIGHTS)
    values = yaml.safe_load((EXAMPLES / "z2jh-values.yaml").read_text())["singleuser"]
    policy = {"podSelector": {}, **values["networkPolicy"]}
    of_chart = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "a"},
        "spec": policy,
    }
    for text in ((EXAMPLES / "network-policy.yaml").read_text(), json.dumps(of_chart)):
        hub.namespace.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", text=text)

    nb = hub.kernel(account="default")
    hub.configure(values["extraFiles"]["hpc-session"]["stringData"])
    assert "create jobs" in nb.fails("%hpc_ddp start --gpus 4 --scheduler kubernetes", kind="scheduler")
    assert "create jobs" in nb.fails("%hpc_ddp start --gpus 8 --nodes 2")


@pytest.mark.repeats("gloo")
def test_doctor_checks_the_rights_and_the_probe_the_network(hub):
    hub.spawn()
    assert "all the rights" in hub.shell("doctor")
    said = hub.shell("doctor", "--probe", "--cpu-ranks", "2", "--nodes", "2")
    assert (said.count(": open ("), "Nothing is in the way" in said) == (4, True), said
    hub.assert_nothing_left()


def test_a_blocked_network_is_named_and_one_open_direction_is_enough(hub):
    nb = hub.kernel()
    hub.configure('[defaults]\nadvertise_address = "10.78.1.254"\nconstraint = "kubernetes.io/hostname=gpu02"')
    address = hub.namespace.kubectl("get", "pod", hub.pod, "-o", "jsonpath={.status.podIP}")
    in_lab("ip", "route", "add", "prohibit", address, host="gpu02")
    try:
        assert "NetworkPolicy" in nb.fails(f"{ON_CPUS} 1", kind="start_failed")
    finally:
        in_lab("ip", "route", "del", "prohibit", address, host="gpu02")
    hub.assert_nothing_left(30)
    nb.ok(f"{ON_CPUS} 1 --idle-timeout 1s")
    assert hub.end_kind() == "idle"
    assert "is reached by" in hub.shell("logs")
    hub.assert_nothing_left()


def test_a_killed_coordinator_and_a_deleted_notebook_pod_leave_nothing(hub):
    nb = hub.kernel(HPC_DDP_TESTS_TIMEOUT_FACTOR="0.2")
    nb.ok(f"{ON_CPUS} 1")
    nb.ok("%%ddp\nunsaved = 1")
    nb.ok(f"%%local\nimport os; os.kill({hub.records()[0]['process']['pid']}, 9)")
    hub.assert_nothing_left(90)
    nb.ok(f"{ON_CPUS} 1 --setup 'unset HPC_DDP_TESTS_TIMEOUT_FACTOR'")
    nb.ok("%%ddp\nunsaved = 1")
    assert {each["kind"] for each in hub.namespace.ours()} == {"Job", "Pod", "Secret"}
    hub.delete_pod()
    hub.assert_nothing_left()


def test_an_exported_job_runs_on_two_pods_and_a_failure_on_one_fails_it(hub):
    code = (
        "%%ddp\nimport os; total = torch.ones(1); dist.all_reduce(total); assert not (rank and os.path.exists('bad'))"
    )
    cells = [f"{code}\nopen(f'sum{{rank}}', 'w').write(str(total.item())); dist.barrier()"]
    (hub.folder / "a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": c} for c in cells]}))
    nb, shape = hub.kernel(), "--scheduler kubernetes --cpu-ranks 2 --nodes 2"
    nb.fails(f"%hpc_ddp export a.ipynb a.py {shape}", kind="file")
    nb.ok(f"%hpc_ddp export a.ipynb {hub.shared}/a.py {shape}")

    def outcome():
        hub.namespace.kubectl("create", "-f", "-", text=(hub.shared / "a.yaml").read_text())
        try:
            return until(
                lambda: (hub.namespace.ours("jobs")[0]["status"].get("conditions") or [{}])[0].get("type"), 150
            )
        finally:
            print(hub.namespace.kubectl("logs", "-l", "app.kubernetes.io/name=hpc-session", check=False))
            hub.namespace.kubectl("delete", "jobs", "--all", "--cascade=foreground")

    assert outcome() == "SuccessCriteriaMet"
    assert [(hub.shared / f"sum{rank}").read_text() for rank in range(2)] == ["2.0"] * 2
    (hub.shared / "bad").touch()
    assert outcome() == "FailureTarget"
