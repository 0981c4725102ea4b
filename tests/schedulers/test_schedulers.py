"""One contract for every scheduler, on the lab's hosts. Slurm, Grid Engine and ssh are real, and no other is.

How jobs fail is in `test_job_ends.py`, and on the real Slurm in `test_slurm.py`.
"""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from harness import LAB, SGE_ROOT, install_standin, lab, until, use_grid_engine

pytestmark = pytest.mark.cluster
NAMES = {"slurm": "slurm", "pbs": "pbs", "torque": "torque", "lsf": "lsf", "csm": "lsf", "sge": "sge", "flux": "flux"}
WHERE = "[__import__('socket').gethostname(), local_rank]"
HIDE_SLURM = ("env", "SLURM_CONF=/dev/null")


def like_another(*values):
    return pytest.param(*values, marks=pytest.mark.repeats("gloo"))


@dataclass
class Site:
    dialect: str
    folder: Path

    def kernel(self, place):
        return place.kernel("login", () if self.dialect == "slurm" else HIDE_SLURM)

    def run(self, *argv):
        if self.dialect == "sge":
            return lab("env", f"SGE_ROOT={SGE_ROOT}", f"{SGE_ROOT}/bin/lx-amd64/{argv[0]}", *argv[1:])
        return lab(*argv) if self.dialect == "slurm" else lab(str(self.folder / "bin" / argv[0]), *argv[1:])

    def live_jobs(self):
        if self.dialect == "slurm":
            return lab("squeue", "-h", "-o", "%i").split()
        if self.dialect == "sge":
            return [line.split()[0] for line in self.run("qstat", "-u", "*").splitlines()[2:]]
        jobs = [json.loads(path.read_text()) for path in self.folder.glob("[0-9]*.json")]
        return ["f" * (self.dialect == "flux") + job["id"] for job in jobs if job["state"] != "ended"]


@pytest.fixture
def site(request, place):
    if request.param in ("pbs", "sge"):  # which hide no GPU
        gpus = request.getfixturevalue("gpus")
        for host in ("gpu01", "gpu02"):
            gpus.set({"used": 9000}, 0, 0, 0, host=host)  # the first is another job's
    if request.param == "sge":
        use_grid_engine(place)
    elif request.param != "slurm":
        install_standin(place, request.param, 4, ["gpu01", "gpu02"])
    return Site(request.param, place.folder / "site")


def submit_and_sum(place, site, nb, shape):
    """Returns each rank's host."""
    options = "--device cpu --time 90m --setup 'export FROM_SETUP=1' --env 'TEXT=a b;$(c)'"
    nb.ok(f"%hpc_ddp start {shape} {options}")
    status = nb.status()
    assert (status["scheduler"], [status["job_id"]]) == (NAMES[site.dialect], site.live_jobs())
    until(lambda: 3600 < (nb.status()["seconds_left"] or 0) <= 5400)  # an hour is the default
    nb.ok("%%ddp\nimport os")
    seen = nb.each("[os.environ['FROM_SETUP'], os.environ['TEXT'], os.getcwd()]")
    assert seen == [["1", "a b;$(c)", str(place.folder)]] * status["world_size"]
    nb.assert_sums()
    return [host for host, _ in nb.each(WHERE)]


def give_back(place, site, nb):
    nb.ok("%hpc_ddp stop")
    assert place.end_kind() == "stopped"
    until(lambda: not site.live_jobs())


@pytest.mark.parametrize("site", [like_another("slurm"), "torque", "lsf", like_another("csm"), "flux"], indirect=True)
def test_detects_submits_sums_and_gives_the_job_back(place, site):
    nb = site.kernel(place)
    hosts = submit_and_sum(place, site, nb, "--gpus 6" + " --gpus-per-node 4" * (site.dialect in ("csm", "torque")))
    assert sorted(Counter(hosts).values()) == [2, 4]
    give_back(place, site, nb)


@pytest.mark.parametrize("site", ["pbs", "sge"], indirect=True)
def test_where_all_gpus_are_visible_it_does_so_with_only_the_granted_ones(place, site, gpus):
    nb = site.kernel(place)
    hosts = submit_and_sum(place, site, nb, "--gpus 3 --nodes 2")
    assert sorted(Counter(hosts).values()) == [1, 2]
    assert nb.each("torch.get_num_threads()") == [1] * 3
    ranks = until(lambda: (found := nb.status()["ranks"]) and all(rank["gpu"] for rank in found) and found)
    free = sorted(gpus.uuid(1 + index, host) for host in set(hosts) for index in range(hosts.count(host)))
    assert sorted(rank["gpu"]["uuid"] for rank in ranks) == free
    give_back(place, site, nb)


def export(place, code, name, *options):
    (place.folder / "a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": f"%%ddp\n{code}"}]}))
    place.shell("export", "a.ipynb", name, *options, host="login")


@pytest.mark.parametrize("site", [like_another("pbs"), "sge"], indirect=True)
def test_an_exported_job_takes_only_the_granted_gpus_where_all_are_visible(place, site, gpus):
    code = "import os; open(f'took{rank}', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'].split(',')[local_rank])"
    options = f"--scheduler {site.dialect} --gpus 3 --nodes 2 --device cpu"
    export(place, code, "1st.py", *options.split(), "--env", f"LD_LIBRARY_PATH={gpus.env['LD_LIBRARY_PATH']}")
    subprocess.run([LAB, "run", "qsub", "1st.sh"], cwd=place.folder, env=place.env, check=True, timeout=60)
    until(lambda: not site.live_jobs(), 150)
    numbers = sorted(path.read_text() for path in place.folder.glob("took*"))
    assert numbers == ["1", "1", "2"], (place.folder / "1st.log").read_text()


@pytest.mark.parametrize("site", ["pbs"], indirect=True)
@pytest.mark.repeats("gloo")
def test_pbs_suspends_the_ranks_with_their_job_and_lets_them_save_although_its_launcher_exits(place, site):
    nb = site.kernel(place)
    nb.ok("%hpc_ddp start --gpus 2 --nodes 2 --device cpu")
    forked = place.processes("engine.forkserver")
    site.run("qsig", "-s", "suspend", job := nb.status()["job_id"])
    try:
        until(lambda: len(forked) >= 4 and {process.status() for process in forked} == {psutil.STATUS_STOPPED})
    finally:
        site.run("qsig", "-s", "resume", job)
    nb.assert_sums()
    nb.ok("%%ddp --before-end\n__import__('time').sleep(1); open(f'saved{rank}', 'w').close()")
    site.run("qdel", job)
    assert place.end_kind() == "removed"
    assert len(list(place.folder.glob("saved?"))) == 2


@pytest.mark.repeats("gloo")
@pytest.mark.parametrize("site", ["sge"], indirect=True)
def test_grid_engine_refuses_holds_and_kills_at_once(place, site):
    nb, start = site.kernel(place), "%hpc_ddp start --gpus 1 --device cpu"
    assert "nope" in nb.fails(f"{start} --queue nope", kind="start_failed")
    nb.ok(f"{start} --extra=-h --no-wait")
    until(lambda: nb.status()["reason"])
    site.run("qalter", "-h", "U", job := nb.status()["job_id"])
    nb.ok("%%ddp --before-end\nopen('saved', 'w').close()")
    site.run("qdel", job)
    assert place.end_kind() in ("cancelled", "removed")  # it shows a deleted job only for a moment
    assert not (place.folder / "saved").exists()


@pytest.mark.parametrize(
    ("site", "host", "shape", "expected"),
    [
        ("pbs", "gpu01", "-l select=2:ngpus=1:mpiprocs=3 -l place=scatter", [["gpu01", 0], ["gpu02", 0]]),
        like_another("torque", "gpu01", "-l nodes=1:ppn=2:gpus=2", [["gpu01", 0], ["gpu01", 1]]),
        like_another("lsf", "gpu01", "-n 2 -R span[ptile=1] -gpu num=1/task", [["gpu01", 0], ["gpu02", 0]]),
        ("flux", "gpu01", "--nodes=2 --nslots=2 --gpus-per-slot=1", [["gpu01", 0], ["gpu02", 0]]),
        ("csm", "login", "-nnodes 2", [["gpu01", 0], ["gpu02", 0]]),
    ],
    indirect=["site"],
)
def test_a_notebook_inside_a_job_uses_it_and_never_cancels_it(place, site, host, shape, expected):
    if site.dialect == "pbs":
        place.configure('[defaults]\nlaunch = "pbs_tmrsh"')
    nb = place.kernel(host, [*HIDE_SLURM, "interactive", *shape.split(), "--"])
    nb.ok(f"%hpc_ddp start --gpus 2 --device cpu --slurm-variables {'--nodes 2' * (site.dialect == 'csm')}")
    assert [nb.status()["job_id"]] == site.live_jobs()
    assert nb.each(WHERE) == expected
    variables = "[__import__('os').environ.get(k) for k in ('SLURM_PROCID', 'SLURM_NTASKS', 'JSM_NAMESPACE_RANK')]"
    assert nb.each(variables) == [["0", "2", None], ["1", "2", None]]
    nb.assert_sums()
    nb.ok("%hpc_ddp stop")
    assert len(site.live_jobs()) == 1


INSIDE = """import hpc_session, os
try:
    session = hpc_session.start(device="cpu")
except hpc_session.HpcSessionError as error:
    print("refused", error.kind)
else:
    print("ranks", session.status()["world_size"], session.status()["job_id"] == os.environ["JOB_ID"])
    session.stop()
"""


@pytest.mark.parametrize("site", ["sge"], indirect=True)
@pytest.mark.repeats("gloo")
def test_a_notebook_inside_a_grid_engine_job_uses_its_grant_and_never_guesses_it(place, site):
    restored = " ".join(f"{name}={place.env[name]}" for name in ("PATH", "LD_LIBRARY_PATH"))  # the job loses both
    (place.folder / "inside.py").write_text(INSIDE)
    (place.folder / "inside.sh").write_text(f"{sys.executable} inside.py\n{restored} {sys.executable} inside.py\n")
    site.kernel(place).ok("!qsub -cwd -V -j y -o inside.log -pe spread 3 -l gpu=1 inside.sh")
    until(lambda: not site.live_jobs(), 150)
    said = (place.folder / "inside.log").read_text()
    assert "refused scheduler" in said
    assert "ranks 3 True" in said


def test_plain_hosts_need_no_shared_folder(place):
    private = f"/dev/shm/{place.folder.name}"  # each of the lab's hosts has its own /dev/shm
    nb = place.kernel("login", HPC_DDP_HOME=private)
    try:
        nb.ok("%hpc_ddp start --hosts gpu01,gpu02 --gpus 3 --device cpu --env CUDA_VISIBLE_DEVICES=0,1")
        assert nb.each(WHERE) == [["gpu01", 0], ["gpu01", 1], ["gpu02", 0]]
        nb.assert_sums()
        nb.ok("import numpy; big = numpy.arange(3_000_000)\n%hpc_ddp push big")
        nb.ok("%%ddp\nback = big + rank; print('logged', rank)\n%hpc_ddp pull back --rank 2")
        assert nb.value("bool((back == big + 2).all())")
        until(lambda: "logged 2" in nb.ok("%hpc_ddp logs --rank 2").text)
        nb.ok("%%ddp\nmodel = DDP(torch.nn.Linear(900, 900))\n%hpc_ddp save")
        total = nb.each("model.module.weight[::99, -1].tolist()")
        nb.fails("%%ddp\nif rank == 2: __import__('os').kill(__import__('os').getpid(), 9)", kind="died")
        nb.ok("%hpc_ddp restart --keep")
        assert nb.each("model.module.weight[::99, -1].tolist(), int(back[-1])") == [
            [total[0], 2_999_999 + n] for n in range(3)
        ]
        assert not lab("ls", private, host="gpu01")
    finally:
        nb.ok("%hpc_ddp stop")
    assert "nohost" in nb.fails("%hpc_ddp start --hosts gpu01,nohost --cpu-ranks 2", kind="start_failed")
    lab("rm", "-r", private)


def test_a_profile_can_replace_ssh(place):
    launcher = place.folder / "kubectl"
    launcher.write_text('#!/bin/sh\n[ "$1 $2 $4" = "exec -i --" ] && exec ssh "gpu0${3#pod-}" "$5"\n')
    launcher.chmod(0o755)
    place.configure(f'[profiles.pods]\nhosts = "pod-1,pod-2"\nlaunch = "{launcher} exec -i {{host}} --"')
    nb = place.kernel("login")
    nb.ok("%hpc_ddp start --profile pods --gpus 2 --device cpu --env CUDA_VISIBLE_DEVICES=0")
    assert nb.each(WHERE) == [["gpu01", 0], ["gpu02", 0]]


@pytest.mark.parametrize("dialect", ["slurm", "pbs", like_another("lsf"), "ssh"])
def test_a_failure_on_one_node_fails_an_exported_job_at_once(place, dialect):
    code = "assert rank == 0, 'on the second node'\n__import__('time').sleep(600)"
    where = ["--hosts", "gpu01,gpu02"] if dialect == "ssh" else ["--scheduler", dialect, "--nodes", "2"]
    export(place, code, "a.py", "--cpu-ranks", "2", *where)
    if dialect in ("pbs", "lsf"):
        install_standin(place, dialect, 4, ["gpu01", "gpu02"])
    inside = {
        "pbs": "interactive -l select=2:ngpus=1 -l place=scatter --",
        "lsf": "interactive -n 2 -R span[ptile=1] --",
    }
    submit = "sbatch --wait" if dialect == "slurm" else f"{inside.get(dialect, '')} bash"
    argv = [LAB, "run", *submit.split(), "a.sh"]
    done = subprocess.run(argv, cwd=place.folder, env=place.env, capture_output=True, text=True, timeout=150)
    said = done.stderr + "".join(path.read_text() for path in place.folder.glob("a.log"))
    assert (done.returncode != 0, "on the second node" in said) == (True, True), said
    until(lambda: str(place.folder / "a.py") not in lab("ps", "-eww", "-o", "args", host="gpu01"))
    assert not list(place.folder.glob(".a.failed*"))
