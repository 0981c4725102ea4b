"""A torch that has changed costs a part of the supervision, and never the start or a right result."""

import json
import re
import subprocess
import sys
from collections import defaultdict

import pytest
import renaming
from harness import SUPPORT
from training import MODEL, assert_trains

from hpc_session.protocol.capabilities import CAPABILITIES

pytestmark = pytest.mark.both(needs=2)
TRAINING = """import json, os, torch, torch.distributed as dist
on_gpu = torch.cuda.is_available()
device = torch.device('cuda', int(os.environ['LOCAL_RANK'])) if on_gpu else torch.device('cpu')
if not dist.is_initialized(): dist.init_process_group('nccl' if on_gpu else 'gloo')
torch.manual_seed(0); torch.set_num_threads(1)  # threads change the rounding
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
    r"|_CHECKPOINT|_save_process|_async_process|_workspace|_symmetric|_dump_|_distributed_c10d|_coalescing|_in_backward"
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


LEAN = {"gloo": {"groups", "recovery", "ddp", "tracing", "default_group"}, "nccl": set()}


@pytest.fixture(scope="module")
def changed(shared_place, backend):
    """Restarts a session's two ranks with these changes, and returns the kernel."""
    (shared_place.folder / "sitecustomize.py").write_text("import renaming; renaming.install()")
    nb = shared_place.kernel(PYTHONPATH=f"{shared_place.folder}:{SUPPORT}")
    nb.ok(backend.start(2))

    def restart(*changes):
        (shared_place.folder / "change").write_text("\n".join(changes))
        nb.ok("%hpc_ddp restart")
        return nb

    return restart


@pytest.fixture(scope="module")
def failed_proofs(shared_place, backend, pytestconfig):
    """For each change that is tried on this backend."""
    modules = ON_GPUS if backend.on_gpu else renaming.modules()
    modules = [each for each in modules if each in LEAN[backend.name] or not pytestconfig.getoption("lean")]
    changes = [change for module in modules for change in renaming.changes(module)]
    argv = [sys.executable, SUPPORT / "renaming.py", backend.name, *changes]
    lines = subprocess.check_output(argv, cwd=shared_place.folder, env=shared_place.env, timeout=300).splitlines()
    return dict(zip(changes, (tuple(json.loads(line)) for line in lines), strict=True))


def case(module):
    return pytest.param(module, marks=[pytest.mark.repeats(name) for name, kept in LEAN.items() if module not in kept])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("module", [case(module) for module in renaming.modules() if renaming.changes(module)])
def test_without_any_private_name_ddp_gives_torchruns_weights(changed, torchruns, failed_proofs, backend, module):
    if backend.on_gpu and module not in ON_GPUS:
        pytest.skip("it runs on gloo")
    unnoticed = re.compile(UNNOTICED + ("" if backend.on_gpu else f"|{OF_GPUS}"))
    # Changes that fail the same proofs leave the same code running, so one training tries them all.
    lots = defaultdict(list)
    for change in renaming.changes(module):
        is_harmless = change.startswith("gone") and unnoticed.search(change)
        lots[failed_proofs[change] or (() if is_harmless else change)].append(change)
    for lot in lots.values():
        nb = changed(*lot)
        nb.ok(f"%%ddp\n{TRAINING}")
        assert nb.each("weights") == torchruns, lot
        failed, status = nb.run(FAILING), nb.status()
        assert (failed.kind, failed.culprits) == ("exception", [1]), (lot, failed.text)
        assert status["state"] == "ready" or "%hpc_ddp restart" in failed.error, (lot, failed.text)
        assert set(failed_proofs[lot[0]]) <= set(status["off"]), lot
        assert status["off"] or lot[0].startswith("signature") or unnoticed.search(lot[0]), lot


@pytest.mark.repeats("nccl")
def test_ranks_that_cant_be_freed_end_the_cell_and_a_better_torch_brings_recovery_back(changed):
    nb = changed("gone group_count")
    assert CAPABILITIES["recovery"].cost in nb.result.text
    assert "recovery" in nb.status()["off"]
    nb.ok(f"%%ddp\n{TRAINING}")
    nb.fails("%%ddp\ntypo", kind="exception")
    assert nb.status()["state"] == "ready"  # no rank was waiting
    assert "%hpc_ddp restart" in nb.fails(FAILING, kind="exception")
    assert nb.status()["state"] == "broken"
    assert changed().status()["off"] == []


@pytest.mark.repeats("nccl")
@pytest.mark.cluster
def test_nodes_that_differ_in_their_capabilities_are_refused_at_once(place, backend):
    (place.folder / "change").write_text("gone _world")
    (place.folder / "sitecustomize.py").write_text(
        "import os, renaming; os.uname()[1] == 'gpu02' and renaming.install()"
    )
    nb = place.kernel("login", PYTHONPATH=f"{place.folder}:{SUPPORT}")
    error = nb.fails(f"{backend.start_on_cluster} --gpus 2 --nodes 2", kind="start_failed")
    assert all(name in error for name in ("groups", "--python")), error


@pytest.mark.repeats("nccl")
@pytest.mark.repeats("gloo")
def test_doctor_says_what_is_off_and_what_that_costs(place):
    (place.folder / "sitecustomize.py").write_text(
        "import sys\nif 'hpc_session.engine.proofs' in sys.orig_argv:\n"
        "    import torch; del torch.nn.parallel.DistributedDataParallel._check_reducer_finalized"
    )
    said = " ".join(place.shell("doctor", PYTHONPATH=str(place.folder)).split())
    assert [name for name, each in CAPABILITIES.items() if each.cost in said] == ["ddp", "training", "timers"], said


@pytest.mark.repeats("nccl")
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
    nb.fails("%%ddp\nif rank == 0: typo", kind="exception")
    assert "step_dropped" not in nb.result.remarks
    nb.ok("%%ddp\nloss.backward(); optimizer.step()")
    assert nb.each("weights()") == expected
    nb.fails("%%ddp\nloss = model(x.expand(32)).sum(); assert rank != 1\nloss.backward()", kind="exception")
    assert (nb.result.culprits, "unchecked" in nb.result.remarks) == ([1], True)
    assert_trains(nb)
