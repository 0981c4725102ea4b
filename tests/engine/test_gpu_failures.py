"""The ways to fail that only NCCL has, where a call returns early and the GPU does the waiting."""

import re

import pytest
from harness import until
from training import MODEL, assert_trains, recovered

from hpc_session.coordinator.core.cells import explain

pytestmark = pytest.mark.gpu(needs=2)
one = pytest.mark.gpu(needs=1)
GRAPH = """%%ddp
total, graph = torch.ones(1, device=device), torch.cuda.CUDAGraph()
dist.all_reduce(total)
with torch.cuda.graph(graph):
    dist.all_reduce(total.fill_(1)); time.sleep({})
graph.replay()"""
# With these, torch would end a rank at a timeout, a network error or a CUDA error. The ranks must override them.
SITES_SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    "TORCH_NCCL_ENABLE_MONITORING": "1",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "1",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "600000",
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "1",
}


@pytest.fixture(scope="module")
def shared_ranks(shared_place, backend):
    """Two for a fault, and one that has no part in it."""
    kernel = shared_place.kernel(**SITES_SETTINGS)
    kernel.ok(backend.start(3))
    return kernel


@pytest.fixture(autouse=True)
def model(nb):
    nb.ok(f"{MODEL}from pathlib import Path\ndef wait_for(file):\n    while not os.path.exists(file): time.sleep(0.02)")


@pytest.mark.parametrize(
    "body",
    [
        "step(); torch.save(model.state_dict(), f'weights{rank}.pt')",
        "step(); __import__('pickle').dumps(model.module.state_dict())",
        "step(); torch.load(f'x{rank}.pt', map_location=device)",
        "step(); dist.destroy_process_group()",
        "try: step().item()\nfinally: dist.destroy_process_group()",
        "dist.all_reduce(x, group=pair); dist.all_reduce(x); x.item()",
        "dist.all_reduce(torch.ones(1), group=on_cpu)",
        "while True: step()",
        "step(); DTensor.from_local(x, init_device_mesh('cuda', (world_size,))).sum().item()",
    ],
    ids=["save", "pickle", "load", "destroy", "finally", "subgroups", "gloo subgroup", "full queue", "DTensor"],
)
def test_ranks_are_freed_wherever_they_wait_for_one_that_raised(nb, body):
    needs = {
        "pair": "idle, pair = dist.new_group(), dist.new_group()",
        "on_cpu": "idle, on_cpu = dist.new_group(), dist.new_group(backend='gloo')",
        "load": "torch.save(x, f'x{rank}.pt')",
        "DTensor": "from torch.distributed.tensor import DTensor, init_device_mesh",
    }
    nb.ok("\n".join(["%%ddp\npass", *(code for name, code in needs.items() if name in body)]))
    before = nb.each("weights()")
    result = recovered(nb, f"%%ddp\nassert rank != 1\n{body}", "exception")
    assert result.culprits == [1]
    assert ("work_aborted" in result.remarks) == ("on_cpu" not in body)
    assert nb.each("weights()") == before
    assert_trains(nb)
    if "group=" in body:
        nb.ok("%%ddp\ndist.destroy_process_group()")  # or each later recovery makes the subgroups again


def test_an_aborted_cell_stops_before_it_uses_the_garbage_and_runs_no_handler_for_the_stop_button(nb):
    cell = """%%ddp
seen = []
assert rank != 1
try: dist.all_reduce(x); x.item(); seen.append('went on')
except (Exception, KeyboardInterrupt): seen.append('handled')"""
    assert "work_aborted" in recovered(nb, cell, "exception").remarks
    assert not any(nb.each("seen"))


@pytest.mark.gpu(needs=3)
def test_a_rank_that_was_not_cut_does_not_step_on_garbage_that_another_passes_on(nb):
    # Rank 1's groups are aborted a moment apart. The patch stretches that moment, and rank 0 arrives in it.
    nb.ok("""%%ddp
from unittest.mock import patch
from hpc_session.engine.groups.abort import NcclAbort
first, second = dist.new_group([1, 2]), dist.new_group([0, 1])
weight = torch.ones(4, device=device, requires_grad=True)
weight.grad, descent = torch.ones(4, device=device), torch.optim.SGD([weight], lr=1)
def exchange():
    for group in [[second], [first, second], [first], []][min(rank, 3)]: dist.all_reduce(weight.grad, group=group)
def abort_in_turn(self, communicator, abort=NcclAbort._abort):
    if rank == 1 and not Path('arrived').exists() and communicator is not first._get_backend(device):
        Path('aborted').touch()
        wait_for('arrived')
        time.sleep(1)
    abort(self, communicator)
exchange(); torch.cuda.synchronize()
slow = patch.object(NcclAbort, '_abort', abort_in_turn); slow.start();""")
    cell = """%%ddp
assert rank < 2
if rank == 0: wait_for('aborted')
exchange()
if rank == 0: Path('arrived').touch()
descent.step()"""
    result = recovered(nb, cell, "exception")
    weights = nb.each("weight.tolist()")
    nb.ok("%%ddp\nslow.stop(); del descent; dist.destroy_process_group()")
    assert weights == [[1] * 4] * len(weights), result.text
    assert (result.culprits, "work_aborted" in result.remarks) == ([2], True)


def test_the_step_guard_raises_once_and_without_it_the_cleanest_rank_is_named(nb, place, backend):
    cell = """%%ddp
scaler, ended = torch.amp.GradScaler(), []
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
assert rank != 1
try: scaler.scale(model(x.expand(32)).sum()).backward(); scaler.step(optimizer)
finally: time.sleep(0.5); ended.append(rank)"""
    assert "work_aborted" in recovered(nb, cell, "exception").remarks
    assert nb.each("ended")[0] == [0]
    unguarded = place.kernel()
    unguarded.ok(f"{backend.start(2)} --step-guard off")
    unguarded.ok(MODEL)
    clean = unguarded.each("weights()")[1]
    remarks = recovered(unguarded, "%%ddp\nassert rank != 1\nstep().item()", "exception").remarks
    assert ("work_aborted_unguarded" in remarks, "state_copied" in remarks) == (True, False)
    assert remarks["state_differs"]["command"].endswith("--from 1")
    assert unguarded.each("weights()")[1] == clean


@one
@pytest.mark.parametrize("ending", ["stop", "error in the next cell", "new group"])
def test_sound_work_that_is_queued_finishes_as_in_a_run_without_faults(nb, ending):
    nb.ok("%%ddp\nfor _ in range(2): step()")
    expected = nb.each("weights()")
    all_have_queued = "dist.all_reduce(torch.ones(1))"  # on the CPU, so it waits for no GPU
    for seconds in (2, 6, 18):  # longer, if the GPUs were done before a busy machine got to the ending
        nb.ok(MODEL)
        queue = f"%%ddp\nfor _ in range(2): loss = step()\nkeep_gpu_busy({seconds}); dist.all_reduce(x.fill_(1))"
        if ending == "stop":
            result = nb.stop(f"{queue}\n{all_have_queued}\nprint('begun'); loss.item(); time.sleep(99)")
        elif ending == "new group":
            result = nb.ok(f"{queue}\ndist.destroy_process_group()")
        else:
            nb.ok(queue)
            result = recovered(nb, "%%ddp\nassert rank != world_size - 1\ndist.all_reduce(x.clone())", "exception")
        if ending != "stop" or "draining" in result.notices:
            break
    assert ("draining" in result.notices) == (ending == "stop")
    assert nb.status()["state"] == "ready", result.text
    assert not {"stuck", "recovery_failed"} & result.remarks.keys()
    assert nb.each("weights()") == expected
    assert nb.each("x.item()")[0] == len(expected)
    assert_trains(nb)


@one
def test_stop_in_a_training_loop_lets_the_handler_write_its_whole_checkpoint(nb):
    cell = """%%ddp
try:
    step(); step(); print('begun')
    while True: step()
except KeyboardInterrupt:
    time.sleep(2.5)  # longer than a rank is given that has not taken the interrupt
    torch.save(model.state_dict(), f'stopped{rank}.pt')"""
    result = nb.stop(cell)
    assert (result.kind, result.cause, "stuck" in result.remarks) == ("KeyboardInterrupt", None, False)
    assert set(nb.each("len(torch.load(f'stopped{rank}.pt'))")) == {4}
    assert_trains(nb)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ("if rank == 0: dist.recv(x, 1)", "recv"),
        ("if rank == 0: dist.isend(x, 1)", "send"),
        ("if rank == 0: dist.recv(x, 1)\nif rank == 1: dist.recv(x, 0)", "recv"),
        ("dist.all_reduce(x if rank else x.cpu()); x.item()", r"\.to\(device\)"),
        ("if rank == 0: exchange()", "batch_isend_irecv"),
        (
            "for _ in range(dist.group.WORLD._get_sequence_number_for_group() - 1): exchange()\n"
            "if rank == 0: dist.all_reduce(x); x.item()",
            "all_reduce.*line 3",
        ),
        (
            "dist.broadcast(x, 0) if rank else dist.all_reduce(x)\nfor _ in range(300): dist.all_reduce(x)\nx.item()",
            "all_reduce.*broadcast",
        ),
        ("keep_gpu_busy(2)\nfor _ in range(3 + rank): dist.all_reduce(x); keep_gpu_busy(0.2)", "all_reduce"),
    ],
    ids=["recv", "send", "two receives", "devices", "batch", "numbers coincide", "far ahead", "behind queued work"],
)
def test_what_a_cell_leaves_unmatched_fails_that_cell(nb, body, named):
    nb.ok("""%%ddp
def exchange():
    if rank < 2: dist.batch_isend_irecv([dist.P2POp(op, x.clone(), 1 - rank) for op in (dist.isend, dist.irecv)])
exchange(); torch.cuda.synchronize()""")
    result = recovered(nb, f"%%ddp\n{body}")
    assert result.kind in ("deadlock", "out_of_step"), result.text  # by whether a rank's wait is seen first
    assert re.search(named, result.error), result.text
    assert_trains(nb)


@pytest.mark.parametrize(
    "call",
    [
        "dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1)])",
        "dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, 1), dist.P2POp(dist.isend, x.expand(2, 2), 1)])",
        "dist.all_gather([x.repeat(n + 1) for n in range(world_size)], x.repeat(9))",
        "with suppress(Exception): dist.all_gather([x.repeat(n + 1) for n in range(world_size)], x.repeat(9))",
    ],
    ids=["while it connects", "half made", "uneven all_gather", "caught"],
)
def test_a_batch_that_fails_is_closed(nb, call):
    cell = f"%%ddp\nfrom contextlib import suppress\nif rank == 0:\n    {call}"
    if "suppress" in call and nb.each("dist.group.WORLD._get_backend(device).name()")[0] == "nccl2":
        nb.ok(cell)  # it checks the sizes before it opens a batch
    else:
        result = recovered(nb, cell)
        caught = "suppress" in call  # then the cell itself has raised nothing
        assert result.kind in (["failed"] if caught else ["exception", "deadlock", "out_of_step"]), result.text
    nb.ok("%%ddp\ndist.barrier(dist.new_group())")
    assert_trains(nb)


def test_a_rank_that_raises_inside_a_collective_leaves_no_partner_waiting(nb):
    cell = "%%ddp\ndist.all_reduce(x.int(), dist.ReduceOp.BAND if rank == 1 else dist.ReduceOp.SUM)"
    result = recovered(nb, cell, "exception")
    assert (result.culprits, "ValueError" in result.error) == ([1], True)
    assert_trains(nb)


@pytest.mark.pretend
@pytest.mark.parametrize("body", ["for _ in range(3): loss = step()\nloss.item()", "dist.barrier()", "while 1: step()"])
def test_a_network_error_fails_the_cell_as_one(nb, shared_place, body):
    nb.ok("%%ddp\ntorch.cuda.synchronize()")
    shared_place.gpus.network_error(2).touch()
    result = recovered(nb, f"%%ddp\n{body}", "network")
    assert (result.culprits, "work_aborted" in result.remarks) == ([2], True)
    assert "logs --rank 2" in result.error
    logs = "".join(path.read_text() for path in shared_place.home.glob("sessions/*/**/*.log"))
    assert "or there was a network error" in logs  # NCCL's own text
    assert_trains(nb)


@pytest.mark.pretend
def test_a_network_that_stays_down_breaks_the_session_until_a_restart(nb, shared_place):
    nb.ok("%%ddp\ntorch.cuda.synchronize()")
    (down := shared_place.gpus.network_down(2)).touch()
    try:
        nb.fails("%%ddp\ndist.barrier()", kind="network")
    finally:
        down.unlink()
    assert "%hpc_ddp restart" in nb.result.remarks["recovery_failed"]["text"]
    assert nb.status()["state"] == "broken"


@pytest.mark.pretend
def test_a_network_error_during_a_recovery_is_no_hang(nb, shared_place):
    nb.ok("%%ddp\ntorch.cuda.synchronize()")
    shared_place.gpus.network_error(2).touch()
    assert "ZeroDivisionError" in nb.fails("%%ddp\n1 / (rank - 1); dist.all_reduce(torch.ones(1))", kind="exception")
    assert "recovery_failed" in nb.result.remarks
    assert nb.status()["state"] == "broken"


def test_a_model_in_the_older_fsdp_is_said_to_be_lost(nb):
    nb.ok("%%ddp\nfrom torch.distributed.fsdp import FullyShardedDataParallel")
    nb.ok("%%ddp\nold = FullyShardedDataParallel(torch.nn.Linear(1, 2), device_id=device)")
    assert "cannot_reset" in recovered(nb, "%%ddp\nassert rank\nold(x).sum().item()", "exception").remarks
    nb.ok("%%ddp\ndel old")


def test_a_groups_own_timeout_fails_the_cell_and_ends_no_rank(nb, shared_place):
    nb.ok("""%%ddp
from datetime import timedelta
hasty = dist.new_group(); dist.all_reduce(x, group=hasty); x.item()
dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), hasty)  # only now, since connecting may take longer""")
    nb.send("%%ddp\nif rank == 1: wait_for('late')\ndist.all_reduce(x, group=hasty); x.item()")
    nb.wait(lambda result: "failure" in result.notices)
    (shared_place.folder / "late").touch()
    assert nb.wait().kind == "timeout", nb.result.text
    assert_trains(nb)
    nb.ok("%%ddp\ndist.destroy_process_group()")


def test_a_graph_that_holds_a_collective_is_supervised_and_reset(nb):
    assert nb.ok(GRAPH.format(1)).remarks == {}  # long enough for the control thread to look during the capture
    assert all(nb.each("total.item() == world_size"))
    result = recovered(nb, "%%ddp\nif rank == 0: graph.replay(); total.item()", "deadlock")
    assert ("graphs_released" in result.remarks, "line 2" in result.error) == (True, True)
    assert "RuntimeError" in nb.fails("%%ddp\ngraph.replay()", kind="exception")
    nb.ok(GRAPH.format(0))
    assert "graphs_released" in nb.ok("%%ddp\ndist.destroy_process_group()").remarks
    assert_trains(nb)


def test_a_graph_that_holds_only_sends_and_receives_does_not_block_a_recovery(nb):
    nb.ok("""%%ddp
def pass_on():
    if rank < 2: dist.recv(x, 0) if rank else dist.send(x, 1)
pass_on(); graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): x.add_(1); pass_on()""")
    assert "graphs_released" in recovered(nb, "%%ddp\nassert rank\ndist.barrier()", "exception").remarks


def test_a_first_collective_that_connects_on_the_host_is_seen(nb):
    nb.ok("%%ddp\ndist.destroy_process_group()")
    for arguments in ("torch.ones(1 << 20, device=device)", "torch.ones(1, device=device), group=fresh"):
        result = recovered(
            nb, f"%%ddp\nfresh = dist.new_group()\nif rank == 0: dist.all_reduce({arguments})", "deadlock"
        )
        assert (result.culprits[0], "all_reduce" in result.error) == (1, True)
    nb.assert_sums()


@pytest.mark.parametrize("first_line", ["assert rank == 0", "pass"], ids=["raised", "skipped"])
def test_a_rank_that_waits_with_the_gil_is_diagnosed_from_outside(nb, first_line):
    nb.send(f"%%ddp\n{first_line}\nif rank == 0: dist.all_reduce(x); x[x.long()[0] * 0]")
    if first_line == "pass":
        nb.wait(lambda result: "gil_held" in result.notices)
        nb.interrupt()
    remarks = nb.wait().remarks
    assert re.search(r"File .<cell \d+>., line 3", remarks["gil_held"]["text"]), remarks
    assert "%hpc_ddp restart" in remarks["stuck"]["text"]


@pytest.mark.pretend
def test_a_rank_is_freed_while_a_first_launch_holds_the_contexts_lock(nb):
    launch = "__import__('ctypes').CDLL(None).fakegpu_load(os.urandom(8).hex().encode())"
    before = nb.each("weights()")
    cell = f"%%ddp\nloss = model(x.expand(32)).sum()\nassert rank != 1\nloss.backward(); {launch}; step()"
    assert recovered(nb, cell, "exception").culprits == [1]
    assert nb.each("weights()") == before
    recovered(nb, f"%%ddp\nif rank == 0: dist.all_reduce(x); {launch}", "deadlock")
    assert_trains(nb)


@pytest.mark.pretend
@pytest.mark.parametrize("launching", ["rank == 0", "True"], ids=["one", "all"])
def test_different_collectives_behind_a_first_launch_fail_the_cell(nb, launching):
    has_names = nb.each("torch.__version__ >= '2.15'")[0]
    nb.ok(f"%hpc_ddp set --stall-timeout {'10m' if has_names else '4s'}")
    launch = f"if {launching}: __import__('ctypes').CDLL(None).fakegpu_load(os.urandom(8).hex().encode())"
    result = recovered(nb, f"%%ddp\ndist.broadcast(x, 0) if rank else dist.all_reduce(x)\n{launch}\nx.item()")
    nb.ok("%hpc_ddp set --stall-timeout 10m")
    if has_names:
        assert (result.kind, "all_reduce" in result.error, "broadcast" in result.error) == ("deadlock", True, True)
    else:
        assert result.kind in ("deadlock", "stalled"), result.text
    assert_trains(nb)


def test_a_coalesced_receive_that_is_aborted_is_said_to_be_corrupt(nb):
    nb.ok("%%ddp\nif rank < 2: dist.recv(x, 1) if rank == 0 else dist.send(x, 0)")
    cell = "%%ddp\nassert rank == 0\nwith dist._coalescing_manager(device=device, async_ops=True): dist.irecv(x, 1)"
    assert "work_aborted" in recovered(nb, cell, "exception").remarks


def test_torchs_own_check_of_collectives_takes_no_capability_and_no_recovery(place, backend):
    nb = place.kernel()
    nb.ok(f"{backend.start(2)} --env TORCH_DISTRIBUTED_DEBUG=DETAIL")
    assert nb.status()["off"] == []
    nb.ok(MODEL)
    nb.fails("%%ddp\nassert rank == 0\ndist.all_reduce(x)", kind="exception")
    assert nb.result.culprits == [1]
    assert_trains(nb)


def test_survivors_of_a_death_are_warned_of_aborted_work(nb):
    cell = """%%ddp
if rank == 1: wait_for('enqueued'); os.kill(os.getpid(), 9)
model(x.expand(32)).sum().backward(); Path('enqueued').touch(); optimizer.step()"""
    assert "SIGKILL" in nb.fails(cell, kind="died")
    assert nb.result.culprits == [1]
    assert explain.aborted(is_guarded=True).text in nb.result.remarks["survivors"]["text"]
    nb.ok("%%ddp --ranks 0\ntorch.save(model.state_dict(), 'rescued.pt')")


@one
@pytest.mark.parametrize("rest", ["step().item()", "step();", "pass"], ids=["seen", "queued collective", "unseen"])
def test_a_broken_cuda_context_is_named_and_not_listed_as_a_survivor(nb, rest):
    cell = "%%ddp\nindex = torch.tensor([9], device=device); keep_gpu_busy(0.3)\nif rank == 0: x[index]\n"
    result = nb.run(cell + rest)
    while result.status == "ok":  # the GPU had not got that far
        result = nb.run("%%ddp\ntime.sleep(0.5)")
    assert (result.kind, result.culprits) == ("cuda_error", [0]), result.text
    assert "device-side assert" in result.error  # CUDA's own text
    assert re.match(r"ranks? 1\b", result.remarks["survivors"]["text"])
    assert "frame #" not in result.text  # of a C++ stack
    until(lambda: nb.status()["state"] == "broken")
