"""A real Slurm on two nodes with four GPUs each. Ranks compute on the CPU, or on pretend GPUs."""

import re
import subprocess
import time

import pytest
from harness import LAB, lab, until
from training import RESUMABLE, SAVE

pytestmark = pytest.mark.cluster
CORES = "len(__import__('os').sched_getaffinity(0))"
HOSTS = "__import__('socket').gethostname()"
START = "%hpc_ddp start --device cpu"


def queue(form="%i"):
    return lab("squeue", "-h", "-o", form).split()


def pid_on(host, pattern):
    lines = lab("ps", "-eo", "pid,args", host=host).splitlines()
    return next(line.split()[0] for line in lines if re.search(pattern, line))


@pytest.mark.gpu
def test_eight_gpus_on_two_nodes_train_over_nccl_and_survive_faults(place):
    (place.folder / "nccl.conf").write_text("# the site's\nNCCL_SOCKET_IFNAME=eth\n")
    nb = place.kernel("login", NCCL_CONF_FILE=str(place.folder / "nccl.conf"))
    assert "8 ranks on 8 GPUs, verified" in nb.ok("%hpc_ddp start --gpus 8").text
    assert nb.each(f"[{HOSTS}, str(device), dist.get_backend()]") == [
        [host, f"cuda:{index}", "nccl"] for host in ("gpu01", "gpu02") for index in range(4)
    ]
    assert nb.each("__import__('os').environ.get('NCCL_SOCKET_IFNAME')") == [None] * 8
    nb.send("""%%ddp
import os, hpc_session
x, y = (torch.from_numpy(array).to(device) for array in hpc_session.load_digits())
model = DDP(torch.nn.Linear(64, 10).to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
def step():
    optimizer.zero_grad(); torch.nn.functional.cross_entropy(model(x[rank::8]), y[rank::8]).backward(); optimizer.step()
for _ in range(30): step()
accuracy = (model(x).argmax(1) == y).float().mean().item()
while not os.path.exists('seen'): torch.cuda._sleep(10**8); torch.cuda.synchronize()""")
    until(lambda: place.status(host="login")["verdict"] == "All 8 GPUs active")
    shown = [rank["gpu"]["uuid"] for rank in place.status(host="login")["ranks"]]
    assert shown == [place.gpus.uuid(index, host) for host in ("gpu01", "gpu02") for index in range(4)]
    (place.folder / "seen").touch()
    assert nb.wait().status == "ok"
    (accuracy,) = set(nb.each("accuracy"))
    assert accuracy > 0.85

    # Across nodes an abort or a death also breaks connections, which must not be taken for the cause.
    result = nb.run("%%ddp\nassert rank != 5\nstep(); torch.cuda.synchronize()")
    assert "rank 5: AssertionError" in result.error
    assert not re.search(r"Network error|\.cpp|could not", result.text), result.text
    place.gpus.network_error(2, "gpu02").touch()
    assert "Network error: NCCL lost a connection of rank 6 (gpu02)" in nb.fails("%%ddp\ndist.barrier()")
    nb.assert_sums()
    result = nb.run("%%ddp\nif rank == 7: os.kill(os.getpid(), 9)\ndist.barrier()")
    assert "rank 7 (gpu02) died (SIGKILL)" in result.error
    assert not re.search(r"Network error|\.cpp", result.text), result.text


def test_eight_ranks_train_on_two_nodes_under_the_monitor_and_export_a_batch_job(place, gpus):
    for host, base in (("gpu01", 10), ("gpu02", 50)):
        gpus.set(*range(base, base + 4), host=host)
    nb = place.kernel("login")
    started = nb.ok(f"{START} --gpus a100:8 --time 1h30m --mem 8gb --cpus-per-gpu 2 --partition gpu  # eight")
    assert "nodes 2/2, ranks" in started.raw
    assert "8 ranks on 8 GPUs, verified" in started.text
    assert nb.each(HOSTS) == ["gpu01"] * 4 + ["gpu02"] * 4
    variables = "[__import__('os').environ[k] for k in 'SLURM_PROCID SLURM_LOCALID CUDA_VISIBLE_DEVICES'.split()]"
    assert nb.each(variables) == [[str(rank), str(rank % 4), "0,1,2,3"] for rank in range(8)]
    assert nb.each("torch.get_num_threads()") == [max(1, min(cores, 8) // 4) for cores in nb.each(CORES)]
    nb.send("""%%ddp
import os, hpc_session
x, y = map(torch.from_numpy, hpc_session.load_digits())
model = DDP(torch.nn.Linear(64, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
for _ in range(30):
    optimizer.zero_grad(); torch.nn.functional.cross_entropy(model(x[rank::8]), y[rank::8]).backward(); optimizer.step()
accuracy = (model(x).argmax(1) == y).float().mean().item()
while not os.path.exists('seen'): __import__('time').sleep(0.1)""")
    until(lambda: place.status(host="login")["verdict"] == "All 8 GPUs active")
    ranks = place.status(host="login")["ranks"]
    assert [rank["gpu"]["utilization"] for rank in ranks] == [10, 11, 12, 13, 50, 51, 52, 53]
    (place.folder / "seen").touch()
    assert nb.wait().status == "ok"
    (accuracy,) = set(nb.each("accuracy"))
    assert accuracy > 0.85
    job, key = nb.status()["job_id"], next(place.home.glob("sessions/*/key")).read_text()
    assert "TimeLimit=01:30:00" in lab("scontrol", "show", "job", job)
    exposed = [path.read_text() for pattern in ("*.sh", "*.log") for path in place.home.glob(f"sessions/*/{pattern}")]
    assert key not in "".join([*exposed, *(lab("ps", "-eww", "-o", "args", host=host) for host in ("login", "gpu01"))])
    nb.ok("%hpc_ddp restart")
    assert queue() == [job]
    nb.ok("offset = 1\n%hpc_ddp push offset")
    nb.ok("%%ddp\n%time total = torch.tensor([rank])\n!true\ndist.all_reduce(total)")
    nb.fails("%%ddp\nleft_out")
    nb.ok("%%ddp --ranks 7\nopen('total', 'w').write(f'''{total.item()}\n{world_size}''')")
    (place.folder / "total").unlink()
    said = nb.ok("%hpc_ddp export train.py").text
    assert "pushed variable offset" in said
    assert "!true" in said
    assert "overwrites nothing" in nb.fails("%hpc_ddp export train.py")
    nb.ok("%hpc_ddp stop")
    assert queue() == []
    done = subprocess.run([LAB, "run", "sbatch", "--wait", "train.sh"], cwd=place.folder, timeout=120)
    assert done.returncode == 0, (place.folder / "train.log").read_text()
    assert (place.folder / "total").read_text() == "28\n8"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--gpus 3 --nodes 3", "PartitionNodeLimit"),
        ("--gpus 1 --time 3h --partition debug", "PartitionTimeLimit"),
        ("--gpus 9", "Requested node configuration is not available"),
        ("--gpus 2 --nodes 2 --python /nowhere/python", "/nowhere/python: No such file"),
        ("--gpus 2 --nodes 2 --start-timeout 6s --setup '[ $(hostname) = gpu01 ] || { echo slow; sleep 99; }'", "slow"),
        ("--gpus 2 --nodes 2 --interface ib7", "gpu01 has no interface ib7"),
    ],
)
def test_a_job_that_cannot_work_says_why_and_leaves_the_queue(place, options, expected):
    error = place.kernel("login").fails(f"{START} {options}")
    assert expected in error
    assert "slow" not in options or "gpu02 did not report" in error
    assert queue() == []


def test_inside_a_one_task_step_all_nodes_of_the_job_are_used(place):
    job = ["salloc", "-N2", "--gres=gpu:a100:2", "--cpus-per-gpu=2", "-t", "20", "srun", "-N1", "-n1"]
    nb = place.kernel("login", job)
    result = nb.ok(f"{START} --time 2h")
    assert "own Slurm job" in result.text
    assert "before --time is up" in result.text
    assert nb.each(HOSTS) == ["gpu01"] * 2 + ["gpu02"] * 2
    assert nb.each("__import__('os').environ['SLURM_NTASKS']") == ["4"] * 4
    assert len(set(nb.each("__import__('os').environ['SLURM_STEP_ID']"))) == 1
    nb.assert_sums()
    nb.ok("%hpc_ddp stop")
    assert queue("%T") == ["RUNNING"]
    assert "inside job" in nb.ok("%hpc_ddp doctor").text


def test_inside_an_uneven_job_each_node_gives_all_of_its_gpus(place):
    nb = place.kernel("login", ["salloc", "--gpus=6", "--cpus-per-gpu=1"])
    nb.ok(f"{START} --gpus 6")
    assert nb.each(HOSTS) == ["gpu01"] * 4 + ["gpu02"] * 2


def test_inside_a_job_without_gpus_a_new_job_inherits_nothing(place):
    nb = place.kernel("login", ["salloc", "-n1", "--mem=500", "srun"])
    assert "own has 0 GPUs" in nb.ok(f"{START} --gpus 2 --nodes 2").text
    assert nb.each(HOSTS) == ["gpu01", "gpu02"]
    assert nb.each("__import__('os').environ['SLURM_JOB_ID']") == [nb.status()["job_id"]] * 2
    assert nb.each("'SLURM_MEM_PER_NODE' in __import__('os').environ") == [False] * 2
    nb.ok("%hpc_ddp stop")
    assert len(queue()) == 1


def test_a_queued_job_whose_coordinator_is_gone_is_listed_stoppable_and_exits_when_it_starts(place):
    nb = place.kernel("login", HPC_DDP_TESTS_TIMEOUT_FACTOR="0.1")
    for name in ("stopped", "released"):
        nb.ok(f"{START} --gpus 1 --extra=--hold --no-wait --name {name}")
        job = until(lambda: nb.status()["job_id"])
        record = until(lambda name=name: next((r for r in place.records() if r["name"] == name and r["job_id"]), None))
        lab("kill", "-9", str(record["process"]["pid"]))
        assert f"Job {job} may still be queued" in until(lambda: place.shell("list", host="login"))
        place.shell("stop", host="login") if name == "stopped" else lab("scontrol", "release", job)
        until(lambda: not queue())
    assert "No sessions" in place.shell("list", host="login")


def test_another_login_host_lists_a_session_and_can_only_cancel_its_job(place):
    nb = place.kernel("login")
    nb.ok(f"{START} --gpus 1")
    assert "another host, login" in place.shell("list", host="gpu02")
    assert "runs on login" in place.shell("stacks", host="gpu02", status=1)
    nb.assert_sums()
    place.shell("stop", host="gpu02")
    assert queue() == []
    place.assert_nothing_left()


def test_agents_try_each_address_and_need_one_port(place):
    # A second network on the login host, which comes first and which no node can reach.
    lab("ip", "address", "add", "10.78.0.1/24", "dev", "lo", "label", "lo:far")
    try:
        place.configure('[defaults]\nport_range = "41000-41099"')
        nb = place.kernel("login")
        nb.ok(f"{START} --gpus 2 --nodes 2")
        assert nb.each("__import__('os').environ['MASTER_ADDR']") == ["10.77.0.1"] * 2
        assert 41000 <= int(nb.each("__import__('os').environ['MASTER_PORT']")[0]) <= 41099
        ports = {int(port) for port in re.findall(r"0\.0\.0\.0:(\d+) .*python", lab("ss", "-ltnp"))}
        assert len(ports) == 1
        assert ports <= set(range(41000, 41100))
    finally:
        lab("ip", "address", "del", "10.78.0.1/24", "dev", "lo")


def test_a_session_survives_a_network_pause_and_a_silent_scheduler_then_reports_a_stall(place):
    nb = place.kernel("login")
    nb.ok(f"{START} --gpus 2 --nodes 2 --stall-timeout 6s")
    controller = pid_on("login", "slurmctld")
    lab("kill", "-STOP", controller)
    lab("ip", "link", "set", "gpu02", "nomaster")
    try:
        began = time.monotonic()
        until(lambda: nb.status()["ranks"][1]["stale"])
        assert nb.status()["ranks"][1]["cpu_percent"] is None
        time.sleep(20 - (time.monotonic() - began))  # the pause is the subject
    finally:
        lab("ip", "link", "set", "gpu02", "master", "eth0")
        until(lambda: not nb.status()["ranks"][1]["stale"])
        lab("kill", "-CONT", controller)
    nb.assert_sums()
    # Now only the two nodes cannot reach each other.
    for host in ("gpu01", "gpu02"):
        lab("bridge", "link", "set", "dev", host, "isolated", "on")
    try:
        nb.send("%%ddp\ndist.all_reduce(torch.ones(1))")
        result = nb.wait(lambda result: "No data is moving" in result.text)
        assert all(word in result.text for word in ("gpu01, gpu02", "--interface", "NCCL_P2P_DISABLE"))
        until(lambda: place.status(host="login")["state"] == "recovering")
    finally:
        for host in ("gpu01", "gpu02"):
            lab("bridge", "link", "set", "dev", host, "isolated", "off")
    assert "No data is moving" in nb.wait().error
    nb.assert_sums()


def test_a_killed_agent_ends_the_session_and_its_job(place):
    nb = place.kernel("login")
    nb.ok(f"{START} --gpus 2 --nodes 2")
    lab("kill", "-9", pid_on("gpu02", "hpc_session.node"), host="gpu02")
    place.assert_nothing_left(60)
    assert "hpc_session's process on gpu02" in nb.fails("%%ddp\n1")


def test_a_power_cut_ends_the_session(place):
    nb = place.kernel("login", HPC_DDP_TESTS_TIMEOUT_FACTOR="0.25")
    nb.ok(f"{START} --gpus 2 --nodes 2")
    lab("ip", "link", "set", "gpu02", "nomaster")  # a real power cut closes no connection
    subprocess.run([LAB, "down", "gpu02"], check=True, timeout=60)
    try:
        assert re.search("a node was lost.*\nStart again", nb.fails("%%ddp\ndist.barrier()", 60))
    finally:
        subprocess.run([LAB, "up"], check=True, timeout=120)
    place.assert_nothing_left(60)


def test_the_time_limit_is_announced_and_named_afterwards(place):
    nb = place.kernel("login")
    nb.ok(f"{START} --gpus 1 --time 2m")
    until(lambda: "The time limit ends this session in" in nb.status()["warning"])
    lab("scontrol", "update", f"JobId={nb.status()['job_id']}", "EndTime=now+2")
    assert "the job reached its time limit" in nb.fails("%%ddp\n__import__('time').sleep(600)", 90)


@pytest.mark.both
def test_training_that_meets_the_time_limit_leaves_a_checkpoint_that_a_new_session_resumes(place, backend):
    nb, start = place.kernel("login"), f"{backend.start_on_cluster} --gpus 2 --nodes 2"
    nb.ok(f"{start} --time 2m --signal USR2@70s")
    nb.ok(
        f"%%ddp\n{RESUMABLE}\nimport signal\n_ = signal.signal(signal.SIGUSR2, lambda *_: open(f'warned{{rank}}', 'w'))"
    )
    nb.ok(f"%%ddp --before-end\n{SAVE}")
    nb.ok("%%ddp --background\ntrain(10**9)")
    nb.ok(f"%hpc_ddp set --end-margin {nb.status()['seconds_left'] - 6}s")  # or the test would train for a minute more
    result = nb.run("%hpc_ddp wait")
    assert "since the session was ending: the job reached its time limit" in result.error
    step = int(re.search(r"\[0-1\] saved step (\d+)", result.text)[1])
    assert f"Training stopped after step {step} on every rank" in result.error
    assert len(list(place.folder.glob("warned?"))) == 2
    assert queue() == []
    nb.ok(start)
    nb.ok(f"%%ddp\n{RESUMABLE}")
    assert nb.each("resumes_exactly()") == [step] * 2


def test_a_job_outlasts_warnings_and_a_suspension_and_saves_when_it_is_preempted(place):
    nb = place.kernel("login", HPC_DDP_TESTS_TIMEOUT_FACTOR="0.25")
    nb.ok(f"{START} --gpus 2 --nodes 2 --partition scavenge --stall-timeout 8s")
    job, peek = nb.status()["job_id"], "__import__('hpc_session').current().peek({!r}, rank='all')".format
    nb.ok(
        f"%%ddp\n{RESUMABLE}\nimport signal\ngot = []\nfor n in (10, 12): signal.signal(n, lambda n, _: got.append(n))"
    )
    nb.ok(f"%%ddp --before-end\ntime.sleep(6)  # longer than KillWait, and within the partition's grace\n{SAVE}")
    nb.ok("%%ddp --background\ntrain(10**9)")
    lab("scancel", "--signal=USR1", job)
    until(lambda: nb.value(peek("got")) == [[10]] * 2)
    lab("scancel", "--batch", "--signal=USR2", job)
    until(lambda: nb.value(peek("got")) == [[10, 12]] * 2)

    lab("scontrol", "suspend", job)
    until(lambda: nb.status()["suspended"])
    assert "Suspended" in place.shell("list", host="login")
    assert "before-end cell can't run" in nb.fails("%hpc_ddp stop")
    time.sleep(9)  # longer than the session waits for a silent node, or a stalled cell
    lab("scontrol", "resume", job)
    until(lambda: not nb.status()["suspended"])
    step = nb.value(peek("step"))[0]
    until(lambda: nb.value(peek("step"))[0] > step + 5)

    lab("sbatch", "--nodes=2", "--gres=gpu:4", "--output=/dev/null", "--wrap=true")
    result = nb.run("%hpc_ddp wait")
    assert "has ended: the job was preempted.\nThe scheduler needed its nodes" in result.text
    assert "[0-1] saved step" in result.text
    assert "Training stopped after step" in result.error
    until(lambda: not queue())
