"""Healthy work on NCCL, and what the monitor says of it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness import TESTS, until
from training import MODEL, assert_trains

pytestmark = pytest.mark.gpu
two = pytest.mark.gpu(needs=2)


@pytest.fixture(scope="module")
def shared_ranks(shared_place, backend):
    kernel = shared_place.kernel()
    kernel.ok("import torch; values = torch.arange(6.0, device='cuda')")  # which would spoil ranks forked from it
    kernel.ok(backend.start())
    return kernel


def findings(status):
    return {finding["kind"]: finding for finding in status["findings"]}


def assert_quiet(result):
    """A busy machine may make ranks wait for long enough to be announced."""
    assert not result.remarks
    assert not result.text or set(result.notices) == {"waiting"}, result.text


def test_nccl_starts_with_one_forked_rank_on_each_gpu(nb, backend):
    status, size = nb.status(), backend.size
    assert (status["backend"], status["world_size"]) == ("nccl", size)
    assert nb.each("[torch.cuda.current_device(), dist.get_backend()]") == [
        [n % backend.devices, "nccl"] for n in range(size)
    ]
    uuids = nb.each("f'GPU-{torch.cuda.get_device_properties(device).uuid}'")
    assert uuids == [rank["gpu"]["uuid"] for rank in status["ranks"]]
    assert nb.each("'hpc_session.engine.forkserver' in __import__('sys').orig_argv") == [True] * size


def test_a_convolutional_network_learns_the_digits_while_the_monitor_shows_each_gpu(nb, shared_place, backend):
    nb.send("""%%ddp
import os, hpc_session
from torch import nn
images, labels = (torch.from_numpy(array).to(device) for array in hpc_session.load_digits())
images = images.view(-1, 1, 8, 8)
torch.manual_seed(0)
net = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)).to(device)
model = DDP(net); optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
steps, is_seen = 0, torch.zeros(1, device=device)
while steps < 60 or not is_seen.item():
    loss = nn.functional.cross_entropy(model(images[rank:1500:world_size]), labels[rank:1500:world_size])
    optimizer.zero_grad(); loss.backward(); optimizer.step(); steps += 1
    dist.all_reduce(is_seen.fill_(os.path.exists('seen')))""")
    nb.wait(lambda result: any('class="v good"' in view["text/html"] for view in result.views("monitor")))
    status = shared_place.status()
    (shared_place.folder / "seen").touch()
    assert nb.wait().status == "ok"
    assert len({rank["gpu"]["uuid"] for rank in status["ranks"]}) == backend.devices
    assert all(rank["gpu"]["memory_used"] > 100 << 20 for rank in status["ranks"])
    assert "stray" not in findings(status)
    nb.ok("%hpc_ddp pull model\nimport torch, hpc_session\nx, y = map(torch.from_numpy, hpc_session.load_digits())")
    assert nb.value("(model.eval()(x[1500:].view(-1, 1, 8, 8)).argmax(1) == y[1500:]).float().mean().item()") > 0.85
    contexts = nb.each("[n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]")
    assert contexts == [[rank % backend.devices] for rank in range(backend.size)]


def test_tensors_on_the_notebooks_own_gpu_can_be_pushed(nb):
    nb.ok("%hpc_ddp push values")
    assert set(nb.each("values.to(device).sum().item()")) == {15}


@pytest.mark.pretend
@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="needs a machine without a driver")
def test_gpus_that_cuda_cannot_use_fail_the_start(place, gpus):
    gpus.set(0)
    assert "hpc-ddp doctor" in place.kernel().fails("%hpc_ddp start --gpus 1", kind="start_failed")


def test_collectives_queued_behind_long_kernels_raise_no_alarm(nb):
    nb.ok(MODEL)
    result = nb.ok("%%ddp\ndist.barrier(); keep_gpu_busy(4)\nfor _ in range(3): loss = step()\nloss.item();")
    assert_quiet(result)
    assert not any('<i class="waiting"' in view["text/html"] for view in result.views("line"))
    assert_trains(nb)


@two
def test_a_slow_gpu_is_named_although_its_host_is_as_early_as_the_others(nb, backend):
    def look():
        status = nb.status()
        return ("waiting" in findings(status) or status["state"] == "ready") and status

    nb.ok("%%ddp\nx = torch.ones(1, device=device)")
    for seconds in (4, 12, 36):  # longer, if the GPU was done before a busy machine had looked
        nb.ok(
            f"%%ddp --background\ntorch.cuda._sleep({seconds} * 2 * 10**9 * (rank == 1))\ndist.all_reduce(x); x.item();"
        )
        waiting = findings(until(look)).get("waiting", {"ranks": []})
        nb.ok("%hpc_ddp wait")
        if waiting["ranks"]:
            break
    assert set() < set(waiting["ranks"]) <= set(range(backend.size)) - {1}
    assert re.search("rank 1 .*all_reduce.*line 3", waiting["text"]), waiting


@two
def test_a_gpu_that_is_always_a_little_late_is_a_straggler(nb):
    nb.ok("""%%ddp --background
x = torch.ones(1, device=device)
while True:
    for _ in range(3): torch.cuda._sleep(4 * 10**8 if rank == 1 else 10**7); dist.all_reduce(x.fill_(1))
    x.item()""")
    until(lambda: findings(nb.status()).get("straggler", {}).get("ranks") == [1], what=nb.status)
    nb.fails("%hpc_ddp interrupt\n%hpc_ddp wait", kind="KeyboardInterrupt")


@two
def test_batches_and_uneven_collectives_with_a_slow_rank_raise_no_alarm(nb, backend):
    result = nb.ok("""%%ddp
import time
time.sleep(2.5 * (rank == 1))
parts = [torch.empty(n + 1, device=device) for n in range(world_size)]
dist.all_gather(parts, torch.full([rank + 1], float(rank), device=device))
mine, left = torch.tensor([float(rank)], device=device), torch.empty(1, device=device)
ring = [dist.P2POp(dist.isend, mine, (rank + 1) % world_size), dist.P2POp(dist.irecv, left, (rank - 1) % world_size)]
for work in dist.batch_isend_irecv(ring): work.wait()
try: dist.all_reduce(mine.int(), dist.ReduceOp.BAND)
except (ValueError, RuntimeError): time.sleep(2.5)""")
    assert_quiet(result)
    ranks = range(backend.size)
    assert nb.each("[left.item(), parts[-1].tolist()]") == [[ranks[n - 1], [ranks[-1]] * len(ranks)] for n in ranks]


@pytest.mark.gpu(needs=4)
def test_every_way_to_make_a_subgroup_works_also_after_a_recovery(nb):
    nb.fails("%%ddp\nassert rank != 1\ndist.barrier()")
    result = nb.ok("""%%ddp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
mesh = init_device_mesh('cuda', (2, 2), mesh_dim_names=('data', 'tensor'))
groups = [mesh['data'].get_group(), mesh['tensor'].get_group(), dist.new_group([0, 3], backend='gloo')]
groups.append(dist.distributed_c10d.split_group(split_ranks=[[0, 1, 2]]))
DeviceMesh('cuda', [1, 2])
groups.append(dist.new_group([1, 2], use_local_synchronization=True))
sums = []
for group in groups:
    value = torch.tensor([10.0**rank], device=device)
    if group not in (None, dist.GroupMember.NON_GROUP_MEMBER): dist.all_reduce(value, group=group)
    sums.append(value.item())""")
    assert_quiet(result)
    assert nb.each("sums") == [
        [101, 11, 1001, 111, 1],
        [1010, 11, 10, 111, 110],
        [101, 1100, 100, 111, 110],
        [1010, 1100, 1001, 1000, 1000],
    ]
    nb.ok("%hpc_ddp restart")


@two
def test_a_collective_from_a_new_thread_makes_no_context_on_another_gpu(nb, backend):
    nb.ok("""%%ddp
import threading
x = torch.ones(1, device=device)
(thread := threading.Thread(target=dist.all_reduce, args=[x])).start(); thread.join()""")
    contexts = "[n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)]"
    assert nb.each(f"[x.item(), {contexts}]") == [[backend.size, [n % backend.devices]] for n in range(backend.size)]


def test_groups_that_pile_up_are_named_once(nb):
    said = nb.ok("%%ddp\nfor _ in range(33): dist.new_group([0])").text
    assert (said.count("destroy_process_group"), " 32 " in said) == (1, True), said
    nb.ok("%%ddp\ndist.destroy_process_group()")


def test_a_checkpoint_is_loaded_into_meta_tensors_on_the_gpu(nb, tmp_path):
    nb.ok(f"""%%ddp
import torch.distributed.checkpoint as dcp
dcp.save(dict(weight=torch.ones(2, device=device)), checkpoint_id='{tmp_path}')
state = dict(weight=torch.empty(2, device='meta')); dcp.load(state, checkpoint_id='{tmp_path}')""")
    assert all(nb.each("state['weight'].device == device and state['weight'].tolist() == [1, 1]"))


def test_check_reads_the_speed_of_the_fastest_active_port(nb, tmp_path):
    ports = {"mlx5_0": ("4: ACTIVE", "200 Gb/sec (4X HDR)"), "mlx5_1": ("1: DOWN", "400 Gb/sec (4X NDR)")}
    for name, (state, rate) in ports.items():
        (port := tmp_path / name / "ports" / "1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text(f"{rate}\n")
    nb.ok(f"""%%ddp
import pathlib, types, unittest.mock, hpc_session.engine.shell.measure as measure
with unittest.mock.patch.object(measure, '_FABRIC_DEVICES', pathlib.Path('{tmp_path}')):
    speed = measure.fabric(types.SimpleNamespace(on_gpu=True))""")
    assert nb.each("speed")[0] == 25e9


@pytest.mark.pretend
def test_the_stand_in_behaves_as_described_under_plain_torch(place):
    argv = [sys.executable, TESTS / "lab" / "fakegpu" / "selftest.py"]
    subprocess.run(argv, env=place.env | {"CUDA_VISIBLE_DEVICES": "0,1"}, check=True, timeout=120)
