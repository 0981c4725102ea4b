"""A hub's namespace on the Kubernetes lab, and an ordinary user's notebook pod with the manual's rights."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

from harness import BIN, ROOT, TESTS, Kernel, Place, until

K8S_LAB = str(TESTS / "lab" / "k8s-lab")
EXAMPLES = ROOT / "examples" / "kubernetes"
IMAGE = "lab.invalid/base:1"
USER, OWNER = 1000, 701000  # in a pod, and on the machine
# The lab's nodes count only the machine's cores.
FEW_CPUS = "spec: {containers: [{resources: {requests: {cpu: 10m}}}]}"


def in_lab(*argv, host="control", text=None, check=True):
    done = subprocess.run([K8S_LAB, "run", "-n", host, *argv], input=text, capture_output=True, text=True, timeout=120)
    assert not (check and done.returncode), done.stderr
    return done.stdout


def is_up():
    return in_lab("kubectl", "get", "--raw", "/readyz", check=False) == "ok"


def seen_by_nodes(path):
    return subprocess.run([K8S_LAB, "share", path], capture_output=True, text=True, check=True).stdout.strip()


class Namespace:
    """The lab's image holds only busybox, so the software comes on volumes that any node can mount."""

    def __init__(self):
        self.name = f"hub-{secrets.token_hex(3)}"
        in_lab("kubectl", "create", "namespace", self.name)
        self.kubectl("apply", "-f", "-", text=(EXAMPLES / "rights.yaml").read_text())
        folders = {"/usr", sys.base_prefix, os.path.realpath(sys.prefix), sys.prefix, str(ROOT)}
        tops = sorted(path for path in folders if not any(map(Path(path).resolve().is_relative_to, folders - {path})))
        self.software = {path: self.claim(seen_by_nodes(path), "ReadOnlyMany") for path in tops}

    def kubectl(self, *words, text=None, check=True):
        return in_lab("kubectl", "--namespace", self.name, *words, text=text, check=check)

    def apply(self, kind, name, api="v1", labels=None, **fields):
        manifest = {"apiVersion": api, "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}
        self.kubectl("apply", "-f", "-", text=json.dumps(manifest))

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "-o", "json"))["items"]

    def claim(self, path, mode):
        name, size = f"{self.name}-{secrets.token_hex(3)}", {"storage": "1Gi"}
        owner = {"namespace": self.name, "name": name}
        spec = {"accessModes": [mode], "capacity": size, "hostPath": {"path": str(path)}, "claimRef": owner}
        self.apply("PersistentVolume", name, labels={"hub": self.name}, spec=spec)
        spec = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": name}
        self.apply("PersistentVolumeClaim", name, spec=spec)
        return name

    def ours(self, kinds="jobs,pods,secrets"):
        return self.get(kinds, "-l", "app.kubernetes.io/name=hpc-session")

    def close(self):
        in_lab("kubectl", "delete", "namespace", self.name, "--wait=false")
        in_lab("kubectl", "delete", "pv", "-l", f"hub={self.name}", "--wait=false")


class PodPlace(Place):
    """`folder` is a home that only the notebook's node can mount, and `shared` a volume for all."""

    def __init__(self, top, namespace, backend):
        top.chmod(0o755)
        self.top, self.namespace, self.shared, self.pod = top, namespace, top / "shared", None
        for folder in (top / "jovyan", self.shared):
            folder.mkdir()
        super().__init__(top / "jovyan")
        self.sockets, self.become = self.folder / ".sockets", True
        self.home = self.folder / ".state"
        self.sockets.mkdir()
        self.variables = {
            "HPC_DDP_HOME": str(self.home),
            "PATH": f"{BIN}:/usr/bin:/busybox",
            "PYTHONPATH": str(ROOT),
            "JUPYTERHUB_API_TOKEN": "the hub's",
            "FROM_THE_HUB": "1",
        }
        self.site = {"pod_template": FEW_CPUS}
        self.gpus = backend.pretend_gpus(self.shared)
        if self.gpus:  # as a device plugin would, each pod gets those of its node
            self.variables |= self.gpus.env
            self.site["setup"] = 'ln -sf "$NODE" "$FAKEGPU_DIR/$(uname -n)"'
        for path in top.rglob("*"):
            os.chown(path, OWNER, -1)
        self._claims = {
            str(self.folder): namespace.claim(self.folder, "ReadWriteOnce"),
            str(self.shared): namespace.claim(self.shared, "ReadWriteMany"),
        }

    def configure(self, text=""):
        site = "".join(f"{key} = {json.dumps(value)}\n" for key, value in self.site.items())
        (path := self.folder / ".config/hpc-session/config.toml").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"[defaults]\n{site}")
        super().configure(text)

    def spawn(self, account="hpc-session", **variables):
        self.pod, claims = f"jupyter-{secrets.token_hex(3)}", self.namespace.software | self._claims
        env = [{"name": name, "value": value} for name, value in (self.variables | variables).items()]
        container = {
            "name": "notebook",
            "image": IMAGE,
            "env": [*env, {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}],
            "volumeMounts": [{"name": name, "mountPath": path} for path, name in claims.items()],
        }
        spec = {
            "serviceAccountName": account,
            "securityContext": {"runAsUser": USER, "runAsGroup": 100},
            "imagePullSecrets": [{"name": "registry"}],
            "terminationGracePeriodSeconds": 1,
            "nodeName": "gpu01",
            "containers": [container],
            "volumes": [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims.values()],
        }
        self.configure()
        self.namespace.apply("Pod", self.pod, spec=spec)
        self.namespace.kubectl("wait", "--for=condition=Ready", f"pod/{self.pod}", "--timeout=100s")

    def enter(self, host=None):
        words = [
            "--namespace",
            self.namespace.name,
            self.pod,
            "--",
            "env",
            "-C",
            str(self.folder),
            f"HOME={self.folder}",
        ]
        return [K8S_LAB, "run", "kubectl", "exec", *words]

    def kernel(self, **options):
        if not self.pod:
            self.spawn(**options)
        self.kernels.append(Kernel(self, self.enter(), self.env))
        self.kernels[-1].ok("%load_ext hpc_session")
        return self.kernels[-1]

    def workers(self):
        return sorted(self.namespace.ours("pods"), key=lambda pod: pod["metadata"]["name"])

    def assert_nothing_left(self, seconds=60):
        def names():
            return [f"{each['kind']} {each['metadata']['name']}" for each in self.namespace.ours()]

        until(lambda: not names(), seconds, names)

    def delete_pod(self):
        self.namespace.kubectl("delete", "pod", self.pod, "--wait=false", "--ignore-not-found")

    def close(self):
        try:
            for kernel in self.kernels:
                kernel.close()
        finally:
            if self.pod:
                self.delete_pod()
        self.assert_nothing_left()
        for path in self.home.glob("sessions/*/events.log"):
            assert "(unexpected)" not in path.read_text(), path.read_text()
