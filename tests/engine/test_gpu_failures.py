"""The ways to fail that only NCCL has, where a call returns early and the GPU does the waiting."""

import re

import pytest
from harness import until
from training import MODEL, assert_trains, recovers

pytestmark = pytest.mark.gpu(needs=2)
one = pytest.mark.gpu(needs=1)
GRAPH = """%%ddp
total, graph = torch.ones(1, device=device), torch.cuda.CUDAGraph()
dist.all_reduce(total)
with torch.cuda.graph(graph):
    dist.all_reduce(total.fill_(1)); time.sleep(1.5)  # long enough for the side thread to look
graph.replay()"""


@pytest.fixture(autouse=True)
def model(nb):
    nb.ok(MODEL)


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
    nb.ok("%%ddp\nidle, pair, on_cpu = dist.new_group(), dist.new_group(), dist.new_group(backend='gloo')")
    nb.ok("%%ddp\ntorch.save(x, f'x{rank}.pt')\nfrom torch.distributed.tensor import DTensor, init_device_mesh")
    before = nb.each("weights()")
    shown = recovers(nb, f"%%ddp\nassert rank != 1\n{body}")
    assert "rank 1: AssertionError at line 2" in shown
    assert ("may be corrupt" in shown) == ("on_cpu" not in body)
    assert nb.each("weights()") == before
    assert_trains(nb)
    nb.ok("%%ddp\ndist.destroy_process_group()")  # or each later recovery makes the subgroups again


def test_an_aborted_cell_stops_before_it_uses_the_garbage_and_runs_no_handler_for_the_stop_button(nb):
    cell = """%%ddp
seen = []
assert rank != 1
try: dist.all_reduce(x); x.item(); seen.append('went on')
except (Exception, KeyboardInterrupt): seen.append('handled')"""
    assert "may be corrupt" in recovers(nb, cell)
    assert not any(nb.each("seen"))


@pytest.mark.gpu(needs=3)
def test_a_rank_that_was_not_cut_does_not_step_on_garbage_that_another_passes_on(nb):
    # Rank 1's groups are aborted a moment apart. The patch stretches that moment, and rank 0 arrives in it.
    nb.ok("""%%ddp
from pathlib import Path
from unittest.mock import patch
from hpc_session.engine.recovery.abort import Abort
first, second = dist.new_group([1, 2]), dist.new_group([0, 1])
weight = torch.ones(4, device=device, requires_grad=True)
weight.grad, descent = torch.ones(4, device=device), torch.optim.SGD([weight], lr=1)
def exchange():
    for group in [[second], [first, second], [first], []][min(rank, 3)]: dist.all_reduce(weight.grad, group=group)
def abort_in_turn(self, communicator, abort=Abort._abort):
    if rank == 1 and not Path('arrived').exists() and communicator is not first._get_backend(device):
        Path('aborted').touch()
        while not Path('arrived').exists(): time.sleep(0.01)
        time.sleep(1)
    abort(self, communicator)
exchange(); torch.cuda.synchronize()
slow = patch.object(Abort, '_abort', abort_in_turn); slow.start();""")
    cell = """%%ddp
assert rank < 2
while rank == 0 and not Path('aborted').exists(): time.sleep(0.01)
exchange()
if rank == 0: Path('arrived').touch()
descent.step()"""
    shown = recovers(nb, cell)
    weights = nb.each("weight.tolist()")
    nb.ok("%%ddp\nslow.stop(); del descent; dist.destroy_process_group()")
    assert weights == [[1] * 4] * len(weights), shown
    assert "No call of an optimizer's step() has used them" in shown
    assert "interrupted" not in shown.lower()


def test_the_step_guard_raises_once_and_without_it_the_message_asks_for_a_checkpoint(nb, place, backend):
    cell = """%%ddp
scaler, ended = torch.amp.GradScaler(), []
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
assert rank != 1
try: scaler.scale(model(x.expand(32)).sum()).backward(); scaler.step(optimizer)
finally: time.sleep(0.5); ended.append(rank)"""
    assert "No call of an optimizer's step() has used them" in recovers(nb, cell)
    assert nb.each("ended")[0] == [0]
    unguarded = place.kernel()
    unguarded.ok(f"{backend.start(2)} --step-guard off")
    unguarded.ok(MODEL)
    clean = unguarded.each("weights()")[1]
    shown = recovers(unguarded, "%%ddp\nassert rank != 1\nstep().item()")
    assert all(text in shown for text in ("The step guard is off", "Nothing was copied", "--from 1")), shown
    assert unguarded.each("weights()")[1] == clean


@one
@pytest.mark.parametrize("ending", ["stop", "error in the next cell", "new group"])
def test_sound_work_that_is_queued_finishes_as_in_a_run_without_faults(nb, ending):
    nb.ok("%%ddp\nfor _ in range(2): step()")
    expected = nb.each("weights()")
    nb.ok(MODEL)
    queue = "%%ddp\nfor _ in range(2): loss = step()\nkeep_gpu_busy(4); dist.all_reduce(x.fill_(1))"
    if ending == "stop":
        shown = nb.stop(f"{queue}\nprint('begun'); loss.item()").text
        assert "Press stop again to abort it" in str(nb.result.of("display_data", "update_display_data"))
    elif ending == "new group":
        shown = nb.ok(f"{queue}\ndist.destroy_process_group()").text
    else:
        nb.ok(queue)
        shown = recovers(nb, "%%ddp\nassert rank != world_size - 1\ndist.all_reduce(x.clone())")
    assert "could not" not in shown
    assert nb.each("weights()") == expected
    assert nb.each("x.item()")[0] == len(expected)
    assert_trains(nb)


@one
def test_stop_in_a_training_loop_lets_the_handler_write_its_whole_checkpoint(nb, shared_place, backend):
    cell = """%%ddp
print('begun')
try:
    while True: step()
except KeyboardInterrupt:
    time.sleep(2.5)
    torch.save(model.state_dict(), f'stopped{rank}.pt')"""
    assert "could not" not in nb.stop(cell).error
    assert nb.each("len(torch.load(f'stopped{rank}.pt'))") == [4] * backend.size
    assert_trains(nb)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if rank == 0: dist.recv(x, 1)", "rank 0 (waits in|called) recv; rank 1 finished the cell without it"),
        ("if rank == 0: dist.isend(x, 1)", "rank 0 (waits in|called) send; rank 1 finished the cell without it"),
        ("if rank == 0: dist.recv(x, 1)\nif rank == 1: dist.recv(x, 0)", "rank 0 waits in recv; rank 1 finished"),
        ("dist.all_reduce(x if rank else x.cpu()); x.item()", "is a `.to\\(device\\)` missing"),
        ("if rank == 0: exchange()", "rank 0 waits in batch_isend_irecv; rank 1 finished"),
        (
            "for _ in range(dist.group.WORLD._get_sequence_number_for_group() - 1): exchange()\n"
            "if rank == 0: dist.all_reduce(x); x.item()",
            "rank 0 waits in all_reduce at line 3",
        ),
        (
            "dist.broadcast(x, 0) if rank else dist.all_reduce(x)\nfor _ in range(300): dist.all_reduce(x)\nx.item()",
            "rank 0 waits in all_reduce at line .; ranks? [13-]+ waits? in broadcast",
        ),
        ("keep_gpu_busy(2)\nfor _ in range(3 + rank): dist.all_reduce(x); keep_gpu_busy(0.5)", "without it"),
    ],
    ids=["recv", "send", "two receives", "devices", "batch", "numbers coincide", "far ahead", "behind queued work"],
)
def test_what_a_cell_leaves_unmatched_fails_that_cell(nb, body, expected):
    nb.ok("""%%ddp
def exchange():
    if rank < 2: dist.batch_isend_irecv([dist.P2POp(op, x.clone(), 1 - rank) for op in (dist.isend, dist.irecv)])
exchange(); torch.cuda.synchronize()""")
    assert re.search(expected, shown := recovers(nb, f"%%ddp\n{body}")), shown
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
        assert ("results of later collectives are wrong" in recovers(nb, cell)) == ("suppress" in call)
    nb.ok("%%ddp\ndist.barrier(dist.new_group())")
    assert_trains(nb)


def test_a_rank_that_raises_inside_a_collective_leaves_no_partner_waiting(nb):
    shown = recovers(nb, "%%ddp\ndist.all_reduce(x.int(), dist.ReduceOp.BAND if rank == 1 else dist.ReduceOp.SUM)")
    assert "rank 1: ValueError" in shown
    assert_trains(nb)


@pytest.mark.pretend
@pytest.mark.parametrize("body", ["for _ in range(3): loss = step()\nloss.item()", "dist.barrier()", "while 1: step()"])
def test_a_network_error_fails_the_cell_as_one(nb, shared_place, body):
    nb.ok("%%ddp\ntorch.cuda.synchronize()")
    shared_place.gpus.network_error(2).touch()
    shown = recovers(nb, f"%%ddp\n{body}")
    assert re.search(r"Network error: NCCL lost a connection of rank 2 \(.*logs --rank 2", shown), shown
    assert "may be corrupt" in shown
    assert "or there was a network error" in "".join(
        path.read_text() for path in shared_place.home.glob("sessions/*/**/*.log")
    )
    assert_trains(nb)


@pytest.mark.pretend
def test_a_network_that_stays_down_breaks_the_session_until_a_restart(nb, shared_place):
    nb.ok("%%ddp\ntorch.cuda.synchronize()")
    (down := shared_place.gpus.network_down(2)).touch()
    try:
        error = nb.fails("%%ddp\ndist.barrier()", 60)
    finally:
        down.unlink()
    assert all(text in error for text in ("Network error", "could not be rebuilt", "%hpc_ddp restart")), error


@pytest.mark.pretend
def test_a_network_error_during_a_recovery_is_no_hang(nb, shared_place):
    nb.ok("%%ddp\ntorch.cuda.synchronize()")
    shared_place.gpus.network_error(2).touch()
    error = nb.fails("%%ddp\n1 / (rank - 1); dist.all_reduce(torch.ones(1))", 60)
    assert all(text in error for text in ("ZeroDivisionError", "network error", "%hpc_ddp restart")), error


def test_a_model_in_the_older_fsdp_is_said_to_be_lost(nb):
    nb.ok("%%ddp\nfrom torch.distributed.fsdp import FullyShardedDataParallel")
    nb.ok("%%ddp\nold = FullyShardedDataParallel(torch.nn.Linear(1, 2), device_id=device)")
    assert "build and wrap them again" in recovers(nb, "%%ddp\nassert rank\nold(x).sum().item()")
    nb.ok("%%ddp\ndel old")


def test_a_groups_own_timeout_fails_the_cell(nb):
    cell = """%%ddp
hasty = dist.new_group(timeout=__import__('datetime').timedelta(seconds=2))
keep_gpu_busy(4 * (rank == 1)); dist.all_reduce(x, group=hasty); x.item()"""
    assert "outlasted the timeout that its group was made with" in recovers(nb, cell)
    assert_trains(nb)


def test_a_graph_that_holds_a_collective_is_supervised_and_reset(nb, backend):
    assert nb.ok(GRAPH).text == ""
    assert nb.each("total.item()") == [backend.size] * backend.size
    shown = recovers(nb, "%%ddp\nif rank == 0: graph.replay(); total.item()")
    assert "rank 0 waits in the replay of a CUDA graph at line 2" in shown
    assert "capture them again" in shown
    assert "RuntimeError" in nb.fails("%%ddp\ngraph.replay()")
    nb.ok(GRAPH)
    assert "capture them again" in nb.ok("%%ddp\ndist.destroy_process_group()").text
    assert_trains(nb)


def test_a_graph_that_holds_only_sends_and_receives_does_not_block_a_recovery(nb):
    nb.ok("""%%ddp
def pass_on():
    if rank < 2: dist.recv(x, 0) if rank else dist.send(x, 1)
pass_on(); graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph): x.add_(1); pass_on()""")
    assert "capture them again" in recovers(nb, "%%ddp\nassert rank\ndist.barrier()")


def test_a_first_collective_that_connects_on_the_host_is_seen(nb):
    nb.ok("%%ddp\ndist.destroy_process_group()")
    for arguments in ("torch.ones(1 << 20, device=device)", "torch.ones(1, device=device), group=fresh"):
        shown = recovers(nb, f"%%ddp\nfresh = dist.new_group()\nif rank == 0: dist.all_reduce({arguments})")
        assert re.search(r"rank 0 waits in all_reduce( at line 3)?; ranks? [13-]+ finished the cell", shown), shown
    nb.assert_sums()


@pytest.mark.parametrize("first_line", ["assert rank == 0", "pass"], ids=["raised", "skipped"])
def test_a_rank_that_waits_with_the_gil_is_diagnosed_from_outside(nb, first_line):
    nb.send(f"%%ddp\n{first_line}\nif rank == 0: dist.all_reduce(x); x[x.long()[0] * 0]")
    if first_line == "pass":
        nb.wait(lambda result: "holds Python's lock" in result.text)
        nb.interrupt()
    shown = nb.wait().text
    assert re.search(r"rank 0 holds Python's lock.* left the cell.*\n +File .<cell \d+>., line 3", shown), shown
    assert "%hpc_ddp restart" in shown


@pytest.mark.pretend
def test_a_rank_is_freed_while_a_first_launch_holds_the_contexts_lock(nb):
    launch = "__import__('ctypes').CDLL(None).fakegpu_load(os.urandom(8).hex().encode())"
    before = nb.each("weights()")
    shown = recovers(
        nb, f"%%ddp\nloss = model(x.expand(32)).sum()\nassert rank != 1\nloss.backward(); {launch}; step()"
    )
    assert "rank 1: AssertionError at line 3" in shown
    assert nb.each("weights()") == before
    assert "rank 0" in recovers(nb, f"%%ddp\nif rank == 0: dist.all_reduce(x); {launch}")
    assert_trains(nb)


@pytest.mark.pretend
@pytest.mark.parametrize("launching", ["rank == 0", "True"], ids=["one", "all"])
def test_different_collectives_behind_a_first_launch_fail_the_cell(nb, launching):
    has_names = nb.each("torch.__version__ >= '2.15'")[0]
    nb.ok(f"%hpc_ddp set --stall-timeout {'10m' if has_names else '4s'}")
    launch = f"if {launching}: __import__('ctypes').CDLL(None).fakegpu_load(os.urandom(8).hex().encode())"
    shown = recovers(nb, f"%%ddp\ndist.broadcast(x, 0) if rank else dist.all_reduce(x)\n{launch}\nx.item()")
    nb.ok("%hpc_ddp set --stall-timeout 10m")
    assert ("all_reduce" in shown and "broadcast" in shown) or not has_names, shown
    assert_trains(nb)


def test_a_coalesced_receive_that_is_aborted_is_said_to_be_corrupt(nb):
    nb.ok("%%ddp\nif rank < 2: dist.recv(x, 1) if rank == 0 else dist.send(x, 0)")
    cell = "%%ddp\nassert rank == 0\nwith dist._coalescing_manager(device=device, async_ops=True): dist.irecv(x, 1)"
    assert "may be corrupt" in recovers(nb, cell)


def test_torchs_own_check_of_collectives_takes_no_capability_and_no_recovery(place, backend):
    nb = place.kernel()
    nb.ok(f"{backend.start(2)} --env TORCH_DISTRIBUTED_DEBUG=DETAIL")
    assert nb.status()["off"] == []
    nb.ok(MODEL)
    assert "rank 1: AssertionError" in nb.fails("%%ddp\nassert rank == 0\ndist.all_reduce(x)", 60)
    assert_trains(nb)


def test_survivors_of_a_death_are_warned_of_aborted_work(nb):
    error = nb.fails("%%ddp\nif rank == 1: time.sleep(1); os.kill(os.getpid(), 9)\nstep();")
    assert all(text in error for text in ("died (SIGKILL)", "save them", "may be corrupt"))
    nb.ok("%%ddp --ranks 0\ntorch.save(model.state_dict(), 'rescued.pt')")


@one
@pytest.mark.parametrize("rest", ["step().item()", "step();", "pass"], ids=["seen", "queued collective", "unseen"])
def test_a_broken_cuda_context_is_named_and_not_listed_as_a_survivor(nb, rest):
    cell = "%%ddp\nindex = torch.tensor([9], device=device); keep_gpu_busy(0.5)\nif rank == 0: x[index]\n"
    result = nb.run(cell + rest)
    if result.status == "ok":  # the GPU had not got that far
        result = nb.run("%%ddp\ntime.sleep(1)")
    assert re.search(r"rank 0.*device-side assert(.*\n)*.*CUDA context there is broken", result.error), result.text
    assert not re.search(r"--ranks 0|frame #|could not", result.text), result.text
    until(lambda: nb.status()["state"] == "broken")
