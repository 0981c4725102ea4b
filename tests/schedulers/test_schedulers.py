"""One contract for every scheduler, on the lab's hosts. Slurm, Grid Engine and ssh are real, and no other is."""

import json
import re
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


@pytest.fixture(params=NAMES)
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


def test_detects_submits_sums_and_gives_the_job_back(place, site):
    nb = site.kernel(place)
    shape = "--gpus 6 --gpus-per-node 4" if site.dialect in ("csm", "torque") else "--gpus 6"
    options = "--time 90m --signal USR1@5m --setup 'export FROM_SETUP=1' --env 'TEXT=a b;$(c)'"
    nb.ok(f"%hpc_ddp start {shape} --device cpu {options}")
    status = nb.status()
    assert (status["scheduler"], [status["job_id"]]) == (NAMES[site.dialect], site.live_jobs())
    until(lambda: 5000 < (nb.status()["seconds_left"] or 0) <= 5400)
    assert sorted(Counter(host for host, _ in nb.each(WHERE)).values()) == [2, 4]
    assert nb.each("[__import__('os').environ[k] for k in ('FROM_SETUP', 'TEXT')]") == [["1", "a b;$(c)"]] * 6
    assert nb.each("__import__('os').getcwd()") == [str(place.folder)] * 6
    nb.assert_sums()
    nb.ok("%%ddp\n_ = __import__('signal').signal(10, lambda *_: open(f'warned{rank}', 'w'))")
    nb.ok("%%ddp --before-end\nassert __import__('os').path.exists(f'warned{rank}'); print('saved')")
    nb.ok(f"%hpc_ddp set --end-margin {nb.status()['seconds_left'] - 3}s")
    until(lambda: place.records()[0]["ended"])
    assert all(text in nb.ok("%hpc_ddp wait").text for text in ("reached its time limit", "[0-5] saved"))
    assert site.live_jobs() == []


def test_refusals_waits_and_failed_agents_are_explained(place, site):
    nb, start = site.kernel(place), "%hpc_ddp start --gpus 5 --nodes 2 --device cpu"
    error = nb.fails(f"{start} --queue nope")
    assert "did not accept the job" in error
    assert "queue" in error or "invalid partition" in error
    if site.dialect == "slurm":
        nb.send(f"{start} --extra=--begin=now+1hour")
    elif site.dialect == "sge":
        nb.send(f"{start} --extra=-h")
    else:
        (site.folder / "hold").touch()
        nb.send(start)
    nb.wait(lambda result: re.search("Insufficient amount|BeginTime; estimated start|held|eta:", result.text))
    nb.interrupt()
    assert "cancelled" in nb.wait().error
    assert site.live_jobs() == []
    (site.folder / "hold").unlink(missing_ok=True)
    error = nb.fails(f"{start} --setup '[ $(hostname) = gpu01 ] || {{ echo no such module; false; }}'")
    assert "gpu02" in error.splitlines()[0]
    assert "no such module" in error
    assert site.live_jobs() == []


@pytest.mark.parametrize("site", ["slurm", "pbs", "lsf", "sge", "flux"], indirect=True)
def test_a_cancelled_job_saves_if_it_is_given_time_and_the_next_cell_says_so(place, site):
    nb = site.kernel(place)
    nb.ok("%hpc_ddp start --gpus 1 --device cpu")
    nb.ok("%%ddp --before-end\n__import__('time').sleep(1); open('saved', 'w').close()")
    site.run(
        *{"slurm": "scancel", "lsf": "bkill", "flux": "flux cancel"}.get(site.dialect, "qdel").split(),
        nb.status()["job_id"],
    )
    until(lambda: place.records()[0]["ended"])
    assert "the job was cancelled" in nb.fails("%%ddp\n1")
    assert (place.folder / "saved").exists() == (site.dialect != "sge")  # which kills at once


@pytest.mark.parametrize("site", ["pbs"], indirect=True)
def test_pbs_suspends_the_ranks_with_their_job(place, site):
    nb = site.kernel(place)
    nb.ok("%hpc_ddp start --gpus 2 --nodes 2 --device cpu")
    forked = place.processes("engine.forkserver")
    site.run("qsig", "-s", "suspend", job := nb.status()["job_id"])
    try:
        until(lambda: len(forked) >= 4 and {process.status() for process in forked} == {psutil.STATUS_STOPPED})
    finally:
        site.run("qsig", "-s", "resume", job)
    nb.assert_sums()


@pytest.mark.parametrize(
    ("site", "host", "shape", "expected"),
    [
        ("pbs", "gpu01", "-l select=2:ngpus=1:mpiprocs=3 -l place=scatter", [["gpu01", 0], ["gpu02", 0]]),
        ("torque", "gpu01", "-l nodes=1:ppn=2:gpus=2", [["gpu01", 0], ["gpu01", 1]]),
        ("lsf", "gpu01", "-n 2 -R span[ptile=1] -gpu num=1/task", [["gpu01", 0], ["gpu02", 0]]),
        ("flux", "gpu01", "--nodes=2 --nslots=2 --gpus-per-slot=1", [["gpu01", 0], ["gpu02", 0]]),
        ("csm", "login", "-nnodes 2", [["gpu01", 0], ["gpu02", 0]]),
    ],
    indirect=["site"],
)
def test_a_notebook_inside_a_job_uses_it_and_never_cancels_it(place, site, host, shape, expected):
    if site.dialect == "pbs":
        place.configure('[defaults]\nlaunch = "pbs_tmrsh"')
    nb = place.kernel(host, [*HIDE_SLURM, "interactive", *shape.split(), "--"])
    result = nb.ok(f"%hpc_ddp start --gpus 2 --device cpu --slurm-variables {'--nodes 2' * (site.dialect == 'csm')}")
    assert "this notebook's own" in result.text
    assert nb.each(WHERE) == expected
    variables = "[__import__('os').environ.get(k) for k in ('SLURM_PROCID', 'SLURM_NTASKS', 'JSM_NAMESPACE_RANK')]"
    assert nb.each(variables) == [["0", "2", None], ["1", "2", None]]
    nb.assert_sums()
    nb.ok("%hpc_ddp stop")
    assert len(site.live_jobs()) == 1


@pytest.mark.parametrize("site", ["pbs", "sge"], indirect=True)
def test_ranks_and_exported_jobs_take_only_the_granted_gpus_where_all_are_visible(place, site, gpus):
    nb = site.kernel(place)
    options = f"--gpus 3 --nodes 2 --device cpu --env LD_LIBRARY_PATH={gpus.env['LD_LIBRARY_PATH']}"  # for the export
    assert "doesn't hide other jobs' GPUs" in nb.ok(f"%hpc_ddp start {options}").text
    hosts = [host for host, _ in nb.each(WHERE)]
    assert sorted(Counter(hosts).values()) == [1, 2]
    assert nb.each("torch.get_num_threads()") == [1] * 3
    taken = [
        rank["gpu"]["uuid"]
        for rank in until(lambda: all(r["gpu"] for r in nb.status()["ranks"]) and nb.status()["ranks"])
    ]
    free = sorted(gpus.uuid(1 + index, host) for host in set(hosts) for index in range(hosts.count(host)))
    assert sorted(taken) == free
    nb.ok("%%ddp\nimport os; open(f'took{rank}', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'].split(',')[local_rank])")
    nb.ok("%hpc_ddp export 1st.py\n%hpc_ddp stop")
    for path in place.folder.glob("took*"):
        path.unlink()
    nb.ok("!qsub 1st.sh")
    until(
        lambda: len(list(place.folder.glob("took*"))) >= 3 and not site.live_jobs(),
        90,
        (place.folder / "1st.log").read_text,
    )
    numbers = sorted(path.read_text() for path in place.folder.glob("took*"))
    assert numbers == ["1", "1", "2"]


@pytest.mark.parametrize("site", ["sge"], indirect=True)
def test_a_notebook_inside_a_grid_engine_job_uses_its_grant(place, site):
    code = "import hpc_session; s = hpc_session.start(device='cpu'); print('ranks', s.status()['world_size']); s.stop()"
    restored = " ".join(f"{name}={place.env[name]}" for name in ("PATH", "LD_LIBRARY_PATH"))  # the job loses both
    (place.folder / "inside.sh").write_text(f'{sys.executable} -c "{code}"\n{restored} {sys.executable} -c "{code}"\n')
    site.kernel(place).ok("!qsub -sync y -cwd -V -j y -o inside.log -pe spread 3 -l gpu=1 inside.sh", 120)
    said = (place.folder / "inside.log").read_text()
    assert "may be other jobs'" in said
    assert "own Grid Engine job" in said
    assert "ranks 3" in said


@pytest.mark.parametrize("site", ["lsf"], indirect=True)
def test_detection_goes_by_replies_and_asks_when_two_answer(place, site):
    nb = place.kernel("login")
    assert "--scheduler slurm or --scheduler lsf" in nb.fails("%hpc_ddp start --gpus 2")
    (site.folder / "bin" / "lsid").write_text("#!/bin/sh\necho 'LSF is down. Please wait' >&2; exit 255")
    assert "Asking Slurm" in nb.ok("%hpc_ddp start --gpus 2 --dry-run").text


@pytest.mark.parametrize("site", ["pbs"], indirect=True)
def test_a_pbs_job_that_can_never_run_is_withdrawn(place, site):
    assert "Can Never Run" in site.kernel(place).fails("%hpc_ddp start --gpus 9")
    assert site.live_jobs() == []


@pytest.mark.parametrize("site", ["torque"], indirect=True)
def test_nodes_that_torque_packs_onto_one_host_still_give_every_gpu(place, site):
    nb = site.kernel(place)
    assert "on 1 host instead of 2" in nb.ok("%hpc_ddp start --gpus 2 --nodes 2 --device cpu").text
    assert nb.each(WHERE) == [["gpu01", 0], ["gpu01", 1]]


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
        assert not lab("ls", private, host="gpu01")
    finally:
        nb.ok("%hpc_ddp stop")
    assert "nohost" in nb.fails("%hpc_ddp start --hosts gpu01,nohost --cpu-ranks 2")
    lab("rm", "-r", private)


def test_a_profile_can_replace_ssh(place):
    launcher = place.folder / "kubectl"
    launcher.write_text('#!/bin/sh\n[ "$1 $2 $4" = "exec -i --" ] && exec ssh "gpu0${3#pod-}" "$5"\n')
    launcher.chmod(0o755)
    place.configure(f'[profiles.pods]\nhosts = "pod-1,pod-2"\nlaunch = "{launcher} exec -i {{host}} --"')
    nb = place.kernel("login")
    nb.ok("%hpc_ddp start --profile pods --gpus 2 --device cpu --env CUDA_VISIBLE_DEVICES=0")
    assert nb.each(WHERE) == [["gpu01", 0], ["gpu02", 0]]


@pytest.mark.parametrize("dialect", ["slurm", "pbs", "lsf", "ssh"])
def test_a_failure_on_one_node_fails_an_exported_job_at_once(place, dialect):
    code = "%%ddp\nassert rank == 0, 'on the second node'\n__import__('time').sleep(600)"
    (place.folder / "a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": code}]}))
    where = ["--hosts", "gpu01,gpu02"] if dialect == "ssh" else ["--scheduler", dialect, "--nodes", "2"]
    place.shell("export", "a.ipynb", "a.py", "--cpu-ranks", "2", *where, host="login")
    if dialect in ("pbs", "lsf"):
        install_standin(place, dialect, 4, ["gpu01", "gpu02"])
    inside = {
        "pbs": "interactive -l select=2:ngpus=1 -l place=scatter --",
        "lsf": "interactive -n 2 -R span[ptile=1] --",
    }
    submit = "sbatch --wait" if dialect == "slurm" else f"{inside.get(dialect, '')} bash"
    argv = [LAB, "run", *submit.split(), "a.sh"]
    done = subprocess.run(argv, cwd=place.folder, env=place.env, capture_output=True, text=True, timeout=100)
    said = done.stderr + "".join(path.read_text() for path in place.folder.glob("a.log"))
    assert (done.returncode != 0, "on the second node" in said) == (True, True), said
    until(lambda: str(place.folder / "a.py") not in lab("ps", "-eww", "-o", "args", host="gpu01"))
    assert not list(place.folder.glob(".a.failed*"))
