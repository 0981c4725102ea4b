"""The schedulers' scripts and parsers, without a scheduler."""

import ast
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from harness import ROOT, TESTS
from hypothesis import example, given
from hypothesis import strategies as st

from hpc_session.errors import HpcSessionError
from hpc_session.protocol.request import Request
from hpc_session.schedulers.batch.hostlist import expand_hosts
from hpc_session.schedulers.catalog import BATCH_SCHEDULERS, SCHEDULERS
from hpc_session.schedulers.choice import make_plan
from hpc_session.schedulers.containers import image
from hpc_session.schedulers.site import Site
from hpc_session.schedulers.status import VANISHED, JobContext, JobEnd, JobStatus, NodeSurvey
from hpc_session.settings import config
from hpc_session.ui.doctor import traps
from hpc_session.util import commands
from hpc_session.util.commands import Reply

SLURM, PBS, TORQUE, LSF, SGE, FLUX = BATCH_SCHEDULERS.values()


def plan(scheduler, **options):
    request = config.resolve(options | {"scheduler": scheduler}, []).request
    return make_plan(request, Site(env={}), Path("/sessions/a"), "/work", "hpc-ddp-1", dry_run=True)


@pytest.mark.parametrize("name", BATCH_SCHEDULERS)
def test_the_job_script_is_the_recorded_one(name):
    more = {"sge": {}, "flux": {"gpu_type": "a100"}}.get(name, {"gpu_type": "a100", "mem": "64G"})
    made = plan(name, gpus=6, gpus_per_node=4, time="90m", queue="gpu", account="p1", extra="-x 1", **more)
    assert (
        f"{made.launch.script}# {shlex.join(made.launch.submit)}\n" == (TESTS / "data" / f"job-{name}.sh").read_text()
    )


@given(st.sampled_from(sorted(BATCH_SCHEDULERS)), st.sampled_from(["directives", "setup", "account"]), st.text())
@example("slurm", "setup", "a\nb")
@example("slurm", "directives", "--x\nrm y")
def test_no_setting_puts_a_command_above_a_directive(name, key, value):
    value = f"--comment=x{value}" if key == "directives" else f"x{value}"
    try:
        script = plan(name, gpus=2, **{key: value}).launch.script
    except HpcSessionError:
        assert not (value.isascii() and value.removeprefix("--comment=").isalnum()), "a plain value was refused"
        return
    head, _, body = script.partition("\n\n")
    assert all(line.startswith(BATCH_SCHEDULERS[name].prefix) for line in head.splitlines()[1:])
    assert body == plan(name, gpus=2).launch.script.partition("\n\n")[2]


@pytest.mark.parametrize(
    ("name", "pyxis", "apptainer"),
    [
        ("nvcr.io/nvidia/pytorch:25.01", "nvcr.io#nvidia/pytorch:25.01", "docker://nvcr.io/nvidia/pytorch:25.01"),
        ("docker://docker.io/pytorch/pytorch", "pytorch/pytorch", "docker://docker.io/pytorch/pytorch"),
        ("images.d/torch.sif",) * 3,
        ("/images/torch",) * 3,
    ],
)
def test_each_runtime_gets_its_own_spelling_of_an_image(name, pyxis, apptainer):
    spelt = [image(Request(container=name, container_runtime=runtime)) for runtime in ("pyxis", "apptainer")]
    assert spelt == [pyxis, apptainer]


@pytest.mark.parametrize("name", ["pbs", "torque"])
def test_memory_for_each_node_is_never_multiplied_by_the_gpus(name):
    with pytest.raises(HpcSessionError, match="--nodes") as refused:
        plan(name, gpus=4, mem="200G")
    assert refused.value.kind == "usage"


def test_lsf_asks_for_an_even_layouts_gpus_by_host_and_for_affinity_only_when_told():
    assert "-n 48 -R 'span[ptile=24]' -gpu num=6/host:" in shlex.join(plan("lsf", gpus=12, nodes=2).launch.submit)
    assert "-n 3 -R 'affinity[core(2)]' -gpu num=1/task:" in shlex.join(
        plan("lsf", gpus=3, cpus_per_gpu=2).launch.submit
    )


def test_pyxis_gets_the_image_and_every_mount():
    request = Request(gpus=2, scheduler="slurm", container="nvcr.io#a:1", container_runtime="pyxis", mount=("/d:/in",))
    script = make_plan(request, Site(env={}), Path("/s"), "/w", "n", dry_run=True).launch.script
    assert "'--container-image=nvcr.io#a:1' --container-mounts=/s:/s,/w:/w,/d:/in /bin/bash /s/agent.sh" in script


def test_a_dry_run_needs_no_scheduler_and_starts_nothing(place):
    text = place.kernel(PATH="/nowhere").ok("%hpc_ddp start --scheduler lsf --gpus 8 --dry-run").text
    assert "bsub -J hpc-ddp-" in text
    assert not place.home.exists()


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("gpu[1,2]", ["gpu1", "gpu2"]),
        ("my-site-a[810-811]", ["my-site-a810", "my-site-a811"]),
        ("a1g[0010,0011],b2g0005", ["a1g0010", "a1g0011", "b2g0005"]),
        ("r[1-2]n[09-10].ib", ["r1n09.ib", "r1n10.ib", "r2n09.ib", "r2n10.ib"]),
    ],
)
def test_node_lists(text, hosts):
    assert expand_hosts(text) == hosts


def bjobs(**record):
    return Reply(0, "banner\n" + json.dumps({"RECORDS": [record]}))


@pytest.mark.parametrize(
    ("scheduler", "reply", "expected"),
    [
        (SLURM, Reply(0, "PENDING|N/A|1:00:00||None\n"), JobStatus("queued")),
        (SLURM, Reply(0, "RUNNING|x|1-00:00:05|g[1-2]|None\n"), JobStatus("running", "", 86405, ("g1", "g2"))),
        (SLURM, Reply(0, "RUNNING|x|UNLIMITED|g1|None\n"), JobStatus("running", "", None, ("g1",))),
        (SLURM, Reply(0, "PREEMPTED|x|0:00|g1|None\n"), JobStatus("ended", cause=JobEnd.PREEMPTED)),
        (SLURM, Reply(1, err="slurm_load_jobs error: Invalid job id specified"), VANISHED),
        (PBS, Reply(0, 'Job Id: 1\n    Variable_List = "foo":005\n    job_state = Q\n'), JobStatus("queued")),
        (PBS, Reply(0, "    job_state = F\n    Exit_status = -29\n"), JobStatus("ended", cause=JobEnd.TIME_LIMIT)),
        (PBS, Reply(0, "qstat: 1.desched1 Job has finished, use -x or -H\n"), VANISHED),
        (SLURM, Reply(0, "CLUSTER: other\n"), VANISHED),
        (FLUX, Reply(0, "SCHED|SCHED||0.0|eta:1.313m||\n"), JobStatus("queued", "eta:1.313m")),
        (FLUX, Reply(0, "RUN|RUN|g[1-2]|78.7636079788208|g[1-2]||\n"), JobStatus("running", "", 78, ("g1", "g2"))),
        (FLUX, Reply(0, "RUN|RUN|g1|0.0|g1||\n"), JobStatus("running", "", None, ("g1",))),
        (FLUX, Reply(0, "CLEANUP|CLEANUP|g1|0.0|g1||\n"), JobStatus("ending")),
        (
            FLUX,
            Reply(0, "INACTIVE|TIMEOUT|g1|0.0|g1|timeout|resource allocation expired\n"),
            JobStatus("ended", cause=JobEnd.TIME_LIMIT),
        ),
        (FLUX, Reply(1, err="JobID 12345 unknown"), VANISHED),
        (TORQUE, Reply(0, "    job_state = C\n    exit_status = -11\n"), JobStatus("ended", cause=JobEnd.TIME_LIMIT)),
        (TORQUE, Reply(153, err="qstat: Unknown Job Id Error 1"), VANISHED),
        (LSF, bjobs(STAT="RUN", EXEC_HOST="c01:c01:c01", TIME_LEFT="1:30 L"), JobStatus("running", "", 5400, ("c01",))),
        (LSF, bjobs(STAT="RUN", EXEC_HOST="4*a:2*b"), JobStatus("running", "", None, ("a", "b"))),
        (LSF, bjobs(STAT="EXIT", EXIT_REASON="TERM_RUNLIMIT: job killed"), JobStatus("ended", cause=JobEnd.TIME_LIMIT)),
    ],
)
def test_replies(scheduler, reply, expected):
    assert scheduler.parse_status(reply) == expected


@given(st.sampled_from(list(BATCH_SCHEDULERS.values())), st.text(max_size=200), st.integers(1, 255))
def test_an_unknown_reply_is_shown_not_guessed_at(scheduler, noise, code):
    status = scheduler.parse_status(Reply(code, noise, "Unable to contact the server", ["ask"]))
    assert status.state == "unknown"
    assert all(value in status.reason for value in ("`ask`", str(code), "Unable to contact the server"))


@given(st.lists(st.from_regex(r"[A-Z][a-z <>0-9]{0,30}\.", fullmatch=True)), st.integers(1, 10**9))
def test_the_job_id_is_found_behind_any_banner(banner, number):
    noise = "".join(f"{line}\n" for line in banner)
    assert SLURM.job_id(Reply(0, f"{noise}{number};cluster\n")) == f"{number};cluster"
    assert PBS.job_id(Reply(0, f"{noise}{number}.pbs.example\n")) == f"{number}.pbs.example"
    assert LSF.job_id(Reply(0, f"{noise}Job <{number}> is submitted to queue <9>.\n")) == str(number)


@pytest.mark.parametrize(
    ("launch", "slots", "hosts"),
    [
        ("jsrun", "launch1 1 c01 42 c02 42", ["c01", "c02"]),
        (None, "c01 4 c02 4", ["c01", "c02"]),
        ("jsrun", "launch1 1 " + " ".join(f"c{n} 42" for n in range(14)), [f"c{n}" for n in range(14)]),
    ],
)
def test_lsf_hosts_without_lsb_hosts(launch, slots, hosts):
    request, env = Request(launch=launch, gpus_per_node=6), {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": slots}
    assert LSF.allocation(bjobs(STAT="RUN"), JobContext(env, [], 6, "1"), request, NodeSurvey()).gpus == dict.fromkeys(
        hosts, 6
    )
    listed = subprocess.check_output(["bash", "-c", LSF.list_hosts(request)], env=env, text=True, timeout=60)
    assert listed.split() == hosts


def test_a_command_that_hangs_is_ended_and_named():
    reply = commands.run(["sleep", "60"], timeout=0.1)
    assert (reply.code, reply.timed_out, "sleep 60" in str(reply)) == (124, True, True)


EIGHT, TWO = (f"#SBATCH -N 2 --ntasks-per-node={tasks} --gpus-per-node=4" for tasks in (4, 1))


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["#SBATCH -N2 --ntasks-per-node=4 --gres=gpu:a100:4", "srun python a.py"], []),
        (
            [
                "#SBATCH --nodes 2 --gpus-per-node=4",
                "srun torchrun --nnodes=2 --nproc-per-node=gpu --rdzv-backend=c10d a.py",
            ],
            [],
        ),
        (["#SBATCH -G 1", "module load x", "#SBATCH -t 5", "python a.py"], ["Line 4: this directive comes after"]),
        (["#SBATCH --ntasks-per-node=4 --gpus=4", "srun python a.py"], ["--ntasks-per-node stands without"]),
        (["#SBATCH -n 4 --gpus=4", "python a.py"], ["Without srun"]),
        (["#SBATCH -n 1 --gpus=8", "srun python a.py"], ["1 task(s) do not match 8"]),
        (["#SBATCH -n 4 --gpus=4", "srun torchrun --nproc-per-node=4 a.py"], ["4 tasks each start a launcher"]),
        ([EIGHT, "a=$(srun -N1 -n1 hostname -i)", "srun torchrun \\", " --nproc_per_node=4 a.py"], ["8 tasks each"]),
        ([EIGHT, "srun -n $SLURM_NNODES torchrun --nnodes 2 --nproc-per-node 4 --rdzv-backend c10d a.py -n 3"], []),
        ([EIGHT, "srun torchrun --nnodes 8 --nproc-per-node 1 a.py"], []),
        ([EIGHT, "pip install deepspeed  # it's slow", "srun python a.py --deepspeed"], []),
        ([EIGHT, "python prepare.py", "srun apptainer exec --nv a.sif python -u a.py"], []),
        ([EIGHT, 'export L="accelerate launch"', 'srun bash -c "$L a.py" 2>&1 | tee log'], ["8 tasks each"]),
        ([EIGHT, "srun ./train.sh"], ["Can't tell"]),
        ([TWO, "srun hostname", "python -m torch.distributed.run a.py"], ["Without srun"]),
        ([TWO, "srun torchrun --standalone --nproc_per_node=gpu a.py"], ["torchrun is told of 1"]),
        (
            [TWO, "srun torchrun --nnodes=2 --nproc_per_node=8 a.py"],
            ["torchrun starts 8", "torchrun has no --node-rank"],
        ),
        ([TWO, "deepspeed --hostfile hosts a.py"], []),
        (["#SBATCH -N XXX -G 4", "srun python a.py"], ["Can't tell"]),
        ([TWO, "srun torchrun --nnodes 2 --nproc-per-node 4 --node-rank 0 a.py"], ["Every node gets the same"]),
        ([TWO, "srun torchrun --nnodes 2 --nproc-per-node 4 --node-rank $SLURM_NODEID a.py"], ["Every node gets"]),
        ([TWO, "srun sh -c 'cd x;torchrun --nnodes 2 --nproc-per-node 4 --node-rank $SLURM_NODEID a.py'"], []),
        ([TWO, "srun torchrun --nnodes 2 --nproc-per-node 4 --node-rank 0 --rdzv-backend c10d a.py"], []),
        ([TWO, "cd x && srun -n1 torchrun --nnodes $SLURM_NNODES --nproc-per-node 4 a.py"], ["torchrun waits for 2"]),
        ([TWO, "for r in 0 1; do srun -n1 torchrun --nnodes 2 --nproc-per-node 4 --node-rank $r a.py & done"], []),
        (["#SBATCH -G 4", "torchrun --nproc-per-node 2 a.py &", "torchrun --nproc-per-node 2 b.py"], ["Can't tell"]),
        (["#SBATCH -G 4", "torchrun --nproc-per-node 4 a.py --nnodes 2 --nproc-per-node 2"], []),
        (["#SBATCH -G 4", "deepspeed --num_gpus 2 a.py"], ["deepspeed starts 2"]),
        (["#SBATCH -G 4", "accelerate launch --num_processes 8 a.py"], ["accelerate launch starts 8"]),
        ([TWO, "srun torchrun $OPTIONS a.py"], ["Can't tell"]),
    ],
)
def test_the_words_for_traps_in_a_batch_script(lines, expected):
    found = [problem for problem, _ in traps("\n".join(["#!/bin/bash", *lines]))]
    assert len(found) == len(expected), found
    assert all(map(str.startswith, found, expected))


def test_doctors_words_name_what_it_found_and_where_each_value_came_from(place):
    place.configure('[defaults]\ntime = "1h"\nenv = {TOKEN = "hunter2"}\nsetup = ["A=hunter2", "login hunter2"]')
    said = place.shell("doctor", WORLD_SIZE="1")
    expected = ("scheduler: none answers", "WORLD_SIZE=1", "torch: 2.", "/dev/shm", "lo 127.0.0.1", "time = 3600, from")
    assert all(text in said for text in expected), said
    assert "hunter2" not in said
    (place.folder / "job.sh").write_bytes(b"#!/bin/bash\r\n#SBATCH -G 1\r\n")
    assert "Windows line ends" in place.shell("doctor", "--job", "job.sh")


def test_no_shared_code_knows_a_scheduler():
    """Comments may name one, and so may the option --slurm-variables."""
    own = {*SCHEDULERS, "slurm_traps", "catalog"}
    known = re.compile(r"^(slurm|pbs|torque|lsf|sge|flux|sbatch|srun|qsub|bsub)$|\b(SLURMD?|PBS|LSB|SGE|FLUX)_")
    for path in (ROOT / "hpc_session").rglob("*.py"):
        if path.parent.name not in ("schedulers", "batch") or path.stem not in own:
            nodes = list(ast.walk(ast.parse(path.read_text())))
            words = [getattr(node, field, None) for node in nodes for field in ("value", "id", "name", "attr")]
            assert [word for word in words if isinstance(word, str) and known.search(word)] == [], path
