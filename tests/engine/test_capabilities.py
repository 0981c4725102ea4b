"""A torch that has changed costs a part of the supervision, and never the start or a right result."""

import json
import re
import subprocess
import sys

import pytest
import renaming
from harness import SUPPORT
from training import MODEL, assert_trains

pytestmark = pytest.mark.both(needs=2)
TRAINING = """import json, os, torch, torch.distributed as dist
on_gpu = torch.cuda.is_available()
device = torch.device('cuda', int(os.environ['LOCAL_RANK'])) if on_gpu else torch.device('cpu')
if not dist.is_initialized(): dist.init_process_group('nccl' if on_gpu else 'gloo')
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1)).to(device)
model, scaler = torch.nn.parallel.DistributedDataParallel(net), torch.amp.GradScaler(device.type, 4)
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(torch.randn(2, 16, 4)[dist.get_rank()], 4):
    optimizer.zero_grad()
    scaler.scale(model(batch.to(device)).square().mean()).backward()
    scaler.step(optimizer); scaler.update()
weights = [p.tolist() for p in model.parameters()]
"""
FAILING = (
    "%%ddp\nassert rank != 1\nmodel(torch.ones(2, 4, device=device)).sum().backward(); weights = net[0].bias.tolist()"
)
# What only GPUs use. The rest is the same code on both backends.
ON_GPUS = ("batches", "cpu_side", "gil", "groups", "recovery")
# No proof misses these: only some versions use them, or they are of a part of torch that the user may never import.
UNNOTICED = (
    r"_ZN4|torch._dynamo$|_optim_utils|_all_gather_result|_fsdp_param_groups?$|_reset_iter_state|_to_sharded|_base$"
    r"|_CHECKPOINT|_save_process|_async_process|_workspace|_symmetric|_dump_|_distributed_c10d|_coalescing"
)
OF_GPUS = r"_device$|_file$"


@pytest.fixture(scope="module")
def torchruns(shared_place, backend):
    if backend.devices < 2:
        pytest.skip("torchrun needs a GPU for each rank")
    (shared_place.folder / "train.py").write_text(
        f"{TRAINING}json.dump(weights, open(f'{{dist.get_rank()}}.json', 'w'))"
    )
    argv = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*argv, "--nproc-per-node=2", "train.py"],
        cwd=shared_place.folder,
        env=shared_place.env,
        check=True,
        timeout=150,
    )
    return [json.loads((shared_place.folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.fixture(scope="module")
def changed(shared_place, backend):
    """Restarts a session's two ranks with a change, and returns the kernel and what the restart said."""
    (shared_place.folder / "sitecustomize.py").write_text("import renaming; renaming.install()")
    nb = shared_place.kernel(PYTHONPATH=f"{shared_place.folder}:{SUPPORT}")
    nb.ok(backend.start(2))

    def restart(change):
        (shared_place.folder / "change").write_text(change)
        return nb, nb.ok("%hpc_ddp restart").text

    return restart


@pytest.mark.timeout(400)
@pytest.mark.parametrize("module", renaming.modules())
def test_without_any_private_name_ddp_gives_torchruns_weights(changed, torchruns, backend, module):
    if backend.on_gpu and module not in ON_GPUS:
        pytest.skip("it runs on gloo")
    gone = [f"gone {name}" for name in renaming.private_names(module)]
    for change in (*gone, *(f"signature {name}" for name in renaming.patched_names(module))):
        nb, _ = changed(change)
        nb.ok(f"%%ddp\n{TRAINING}")
        assert nb.each("weights") == torchruns, change
        failed = nb.run(FAILING, 30)
        assert "rank 1: AssertionError at line 2" in failed.error, (change, failed.text)
        state = nb.status()["state"]
        assert state == "ready" or "%hpc_ddp restart" in failed.error, (change, failed.text)
        if change.startswith("gone") and not re.search(UNNOTICED + ("" if backend.on_gpu else f"|{OF_GPUS}"), change):
            assert nb.status()["off"], change


def test_ranks_that_cant_be_freed_end_the_cell_and_a_better_torch_brings_recovery_back(changed):
    nb, said = changed("gone group_count")
    assert "Freeing ranks that wait is off" in said
    nb.ok(f"%%ddp\n{TRAINING}")
    assert "NameError" in nb.fails("%%ddp\ntypo")
    assert nb.status()["state"] == "ready"  # no rank was waiting
    error = nb.fails(FAILING, 15)
    assert all(text in error for text in ("rank 1: AssertionError", "%hpc_ddp restart")), error
    nb, said = changed("gone nothing")
    assert ("is off" in said, nb.status()["off"]) == (False, [])


@pytest.mark.cluster
def test_nodes_that_differ_in_their_capabilities_are_refused_at_once(place, backend):
    (place.folder / "change").write_text("gone _world")
    (place.folder / "sitecustomize.py").write_text(
        "import os, renaming; os.uname()[1] == 'gpu02' and renaming.install()"
    )
    nb = place.kernel("login", PYTHONPATH=f"{place.folder}:{SUPPORT}")
    assert "same environment" in nb.fails(f"{backend.start_on_cluster} --gpus 2 --nodes 2", 60)


def test_doctor_says_what_is_off_and_what_that_costs(place):
    (place.folder / "sitecustomize.py").write_text(
        "import sys\nif 'hpc_session.engine.proofs' in sys.orig_argv:\n"
        "    import torch; del torch.nn.parallel.DistributedDataParallel._check_reducer_finalized"
    )
    said = place.shell("doctor", PYTHONPATH=str(place.folder))
    assert re.findall(r"(\w+) is off\n", said) == ["ddp", "training", "timers"], said
    assert "wrap the model in DDP again" in said


def test_without_training_hooks_nothing_watches_the_steps_and_a_failed_cell_still_recovers(place, backend, torchruns):
    nb = place.kernel()
    nb.ok(f"{backend.start(2)} --training-hooks off")
    nb.ok(f"%%ddp\n{TRAINING}")
    assert nb.each("weights") == torchruns
    hooks = "len(__import__('sys').modules['torch.optim.optimizer']._global_optimizer_pre_hooks)"
    assert nb.each(f"[{hooks}, hasattr(torch.autograd.backward, '__wrapped__')]") == [[0, False]] * 2
    nb.ok(MODEL)
    nb.ok("%%ddp\nfor _ in range(2): step()")
    expected = nb.each("weights()")
    forward = "loss = model(torch.full([8, 32], rank + 1.0, device=device)).pow(2).mean()"
    nb.ok(f"{MODEL}step(); optimizer.zero_grad(); {forward}")
    assert "is lost" not in nb.fails("%%ddp\nif rank == 0: typo")
    nb.ok("%%ddp\nloss.backward(); optimizer.step()")
    assert nb.each("weights()") == expected
    assert "rank 1: AssertionError" in nb.fails(
        "%%ddp\nloss = model(x.expand(32)).sum(); assert rank != 1\nloss.backward()"
    )
    assert_trains(nb)
