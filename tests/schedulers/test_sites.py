"""What sites differ in, on the lab: firewalls, nodes without a GPU resource, containers, and ordinary users."""

import contextlib
import os
import pwd
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import test_schedulers as contract
from harness import ROOT, Place, lab, on, until

pytestmark = pytest.mark.cluster
START = "%hpc_ddp start --device cpu"
HOSTS = ("login", "gpu01", "gpu02")
SLURM_PORTS = "tcp dport { 6817, 6818 } accept"
NODES = "ip saddr { 10.77.0.1, 10.77.0.2 }"


@contextlib.contextmanager
def firewall(**rules):
    """For each host, what is done with a new connection. Slurm's own stay open."""
    try:
        for host, rule in rules.items():
            table = f"""table ip test {{ chain input {{ type filter hook input priority 0
                iif lo accept; ct state established,related accept; {SLURM_PORTS}; {rule}; }}; }}"""
            subprocess.run([*on(host), "nft", "-f", "-"], input=table, text=True, check=True, timeout=60)
        yield
    finally:
        for host in rules:
            lab("nft", "delete", "table", "ip", "test", host=host)


NOT_FROM_LOGIN = "ip saddr 10.77.0.254 reject"
WAYS = {
    "from the notebook's host": {"login": f"{NODES} drop"},
    "by ssh": {"login": f"{NODES} reject", "gpu01": f"tcp dport 22 accept; {NOT_FROM_LOGIN}", "gpu02": NOT_FROM_LOGIN},
}


@pytest.mark.both
@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=pytest.mark.repeats(on)) for way, on in zip(WAYS, ("nccl", "gloo"), strict=True)]
)
def test_a_session_works_where_nodes_cannot_connect_to_the_notebooks_host(place, backend, way):
    with firewall(**WAYS[way]):
        nb = place.kernel("login")
        nb.ok(f"{backend.start_on_cluster} --gpus 2 --nodes 2 --name walled")
        assert ("ssh gpu01" in nb.ok("%hpc_ddp logs").text) == (way == "by ssh")
        nb.ok("import numpy; big = numpy.arange(3_000_000)\n%hpc_ddp push big\n")
        nb.fails("%%ddp\nassert rank == 0\ndist.barrier()", kind="exception")
        assert nb.result.culprits == [1]
        nb.assert_sums()
        until(lambda: all(rank["cpu_percent"] is not None for rank in nb.status()["ranks"]))
        nb.kill()
        nb = place.kernel("login")
        nb.ok("%hpc_ddp attach walled")
        assert nb.each("int(big[-1])") == [2_999_999] * 2
        nb.ok("%hpc_ddp stop")
        place.assert_nothing_left()
        until(lambda: "hpc-ddp-" not in lab("ps", "-eww", "-o", "args"))  # ssh's


def test_where_no_way_is_open_the_error_lists_what_was_tried_and_the_probes_words_agree(place):
    with firewall(login=f"{NODES} reject", gpu01=NOT_FROM_LOGIN):
        nb = place.kernel("login")
        error = nb.fails(f"{START} --gpus 1 --extra=--nodelist=gpu01", kind="start_failed")
        assert re.search(r"10.77.0.254:\d+.*10.77.0.1:\d+.*ssh gpu01.*port 22", error), error
        said = nb.ok("%hpc_ddp doctor --probe --extra=--nodelist=gpu01").text
    assert len(re.findall(r"▲ gpu01: network .*closed", said)) == 3, said
    assert lab("squeue", "-h") == ""


def test_the_probes_words_tell_what_the_site_does_and_no_secret(place):
    said = place.shell("doctor", "--probe", "--env", "A=hunter2-2", "--setup", "export B=hunter2-3", host="login")
    expected = ["1 visible, 1 granted", "torch 2.", "the nodes can read and write it", "Nothing is in the way"]
    assert all(text in said for text in expected), said
    assert len(re.findall(r"✓ gpu0.: network .*open", said)) == 3
    setup = "export B=hunter2-3; echo $B $A_TOKEN; false"
    said = place.shell("doctor", "--probe", "--setup", setup, host="login", A_TOKEN="hunter2-4")
    assert "This --setup command failed" in said
    assert "hunter2" not in said
    assert (lab("squeue", "-h"), list(place.home.glob("probes/*"))) == ("", [])


SUBMITS = """from hpc_session.client.launch import plan_session
from hpc_session.protocol.request import Request
print(plan_session(Request(gpus=2, partition='uncounted'), dry_run=True)[1].submits)"""


def test_a_site_without_a_gpu_resource_gives_whole_nodes_and_a_cancelled_job_saves(place, gpus):
    def submits_inside(*options):
        argv = [*on("login"), "salloc", "--partition=uncounted", *options, sys.executable, "-c", SUBMITS]
        return subprocess.check_output(argv, env=place.env, text=True, timeout=120).strip()

    gpus.set(0, 0, host="login")
    assert (submits_inside("--exclusive"), submits_inside()) == ("False", "True")
    nb = place.kernel("login")
    nb.ok(f"{START} --gpus 2 --partition uncounted")
    job = nb.status()["job_id"]
    assert "NumCPUs=16" in lab("scontrol", "show", "job", job)
    nb.ok("%%ddp --before-end\nopen(f'saved{rank}', 'w').close()")
    lab("scancel", job)
    assert place.end_kind() == "cancelled"
    assert sorted(path.name for path in place.folder.glob("saved?")) == ["saved0", "saved1"]
    nb.fails("%%ddp\n1", kind="ended")


@pytest.fixture
def readable_python():
    """If Python or the checkout is in root's home, the lab's hosts see a copy of that path which others can enter."""
    mounted = []
    for path in {Path(sys.base_prefix), Path(sys.prefix), ROOT}:
        if closed := [parent for parent in path.resolve().parents if not parent.stat().st_mode & 0o001]:
            mounted += [(closed[-1], path.resolve().relative_to(closed[-1]))]
    views = {top: Path(f"/run/view{index}") for index, top in enumerate({top for top, _ in mounted})}
    for host in HOSTS:
        for top, rest in sorted(mounted):
            lab("mount", "--mkdir", "--bind", top / rest, views[top] / rest, host=host)
        for top, view in views.items():
            lab("mount", "--rbind", view, top, host=host)
    yield
    for host in HOSTS:
        lab("umount", "--lazy", *views, *(views[top] / rest for top, rest in sorted(mounted, reverse=True)), host=host)


@pytest.fixture
def users_place(readable_python):
    """With a name that schedulers and container runtimes could take apart."""
    user = pwd.getpwnam("lab-user")
    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o755)
        (folder := Path(parent, "a,b:c %j\\d")).mkdir()
        place = Place(folder)
        place.env |= {"HOME": str(folder), "USER": user.pw_name, "LOGNAME": user.pw_name}
        place.become = ["setpriv", f"--reuid={user.pw_uid}", f"--regid={user.pw_gid}", "--init-groups"]
        os.chown(folder, user.pw_uid, user.pw_gid)
        yield place
        place.close()


def test_an_ordinary_user_submits_sums_and_keeps_variables_and_options_where_the_site_exports_nothing(users_place):
    site = contract.Site("slurm", users_place.folder)
    nb = users_place.kernel("login", SBATCH_EXPORT="NONE", SLURM_EXPORT_ENV="NONE", HF_HOME="/a b")
    nb.ok("import os; os.environ['PATH'] += ':/mine'")
    contract.submit_and_sum(users_place, site, nb, "--gpus 2 --extra=--gpus-per-task=1 --extra '-n 2 -c 2'")
    seen = nb.each("[os.getuid() > 0, os.environ['HF_HOME'], ':/mine' in os.environ['PATH']]")
    assert seen == [[True, "/a b", True]] * 2
    contract.give_back(users_place, site, nb)
    until(lambda: not list(users_place.home.glob("sessions/*/variables.sh")))


def test_an_ordinary_user_learns_why_a_job_is_refused_waits_or_fails(users_place):
    nb, start = users_place.kernel("login"), f"{START} --gpus 2 --nodes 2"
    assert "invalid partition" in nb.fails(f"{start} --queue nope", kind="start_failed")
    nb.send(f"{start} --extra=--begin=now+1hour")
    nb.wait(lambda result: "BeginTime" in result.text)
    nb.interrupt()
    assert (nb.wait().kind, users_place.end_kind()) == ("KeyboardInterrupt", "start_cancelled")
    assert lab("squeue", "-h") == ""
    setup = "[ $(hostname) = gpu02 ] || sleep 600; echo no such $((6 * 7)); false"
    error = nb.fails(f"{start} --setup '{setup}'", kind="start_failed")
    assert users_place.end_kind() == "agent_exited"
    assert ("gpu02" in error.splitlines()[0], "no such 42" in error) == (True, True), error
    users_place.assert_nothing_left()


@pytest.mark.apptainer
def test_an_ordinary_user_runs_ranks_in_real_apptainer(users_place):
    folder, root = users_place.folder, users_place.folder.parent / "root"
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp"):
        (root / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    for name in ("in-the-image", "etc/passwd", "etc/group"):
        (root / name).touch()
    (folder / "image").symlink_to(root)
    (shadow := folder.parent / "shadow").mkdir()
    (shadow / "torch.py").write_text("raise ImportError('the host has shadowed the image')")
    nb = users_place.kernel("login", PYTHONPATH=os.pathsep.join([str(shadow), str(ROOT)]))
    assert "missing.sif" in nb.fails(f"{START} --gpus 2 --container ~/missing.sif", kind="file")
    mounts = " ".join(f"--mount {path}" for path in ("/usr", sys.base_prefix, Path(sys.prefix), ROOT, folder.parent))
    nb.ok(f"{START} --gpus 2 --nodes 2 --container ~/image --python {sys.executable} {mounts} --setup 'export X=1'")
    nb.ok("%%ddp\nimport os")
    assert nb.each("[os.path.exists('/in-the-image'), os.getuid() > 0, os.getcwd()]") == [[True, True, str(folder)]] * 2
    nb.ok("%hpc_ddp restart")
    nb.assert_sums()
