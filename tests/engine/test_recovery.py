"""Each way in which a cell can fail, through a real kernel with real ranks."""

import re

import pytest
from harness import until

pytestmark = pytest.mark.both(needs=4)
one, two = pytest.mark.both(needs=1), pytest.mark.both(needs=2)
frees_connecting = pytest.mark.torch("2.8", "a rank that waits for gloo to connect can't be freed")
MODEL = """%%ddp
import time
torch.manual_seed(0)
layers = torch.nn.Linear(8, 600), torch.nn.Linear(600, 600), torch.nn.Linear(600, 1)
model = DDP(torch.nn.Sequential(*layers).to(device))
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
torch.manual_seed(rank)
def backward():
    optimizer.zero_grad()
    model(torch.randn(4, 8, device=device)).pow(2).mean().backward()
def step():
    backward()
    optimizer.step()
def fingerprint():
    return [p.double().sum().item() for p in model.parameters()]
"""


def assert_trains(nb):
    before = nb.each("fingerprint()")
    nb.ok("%%ddp\nfor _ in range(3): step()")
    after = nb.each("fingerprint()")
    assert after == [after[0]] * len(after)
    assert after != before


@two
def test_a_rank_that_raises_is_the_root_cause_and_the_next_sum_is_right(nb, backend):
    nb.ok("%%ddp\nkept = rank")
    error = nb.fails(
        "%%ddp\nx = torch.ones(1, device=device)\nif rank == 1: raise ValueError('boom')\ndist.all_reduce(x)"
    )
    assert "rank 1: ValueError at line 3: boom" in error
    assert "if rank == 1: raise ValueError('boom')" in error
    assert "Connection" not in error
    assert "Your variables are kept" in error
    nb.assert_sums()
    assert nb.each("kept") == list(range(backend.size))


def test_the_traceback_shows_at_once_while_a_busy_rank_finishes_its_own_work(nb, shared_place):
    nb.send("""%%ddp
import os, time
if rank == 1: raise KeyError('early')
if rank == 0:
    while not os.path.exists('go'): time.sleep(0.05)
    open('checkpoint', 'w').write('whole')
dist.barrier()""")
    nb.wait(lambda result: "KeyError: 'early'" in result.text)
    until(lambda: [rank["activity"] for rank in shared_place.status()["ranks"]] == ["running", "idle", "idle", "idle"])
    (shared_place.folder / "go").touch()
    assert "rank 1: KeyError" in nb.wait().error
    assert (shared_place.folder / "checkpoint").read_text() == "whole"
    nb.assert_sums()


# On NCCL a call returns once it is enqueued, so it takes `.item()` to keep a rank at its line.
@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (
            "%%ddp\nif rank != 2:\n    dist.all_reduce(x); x.item()",
            "ranks 0, 1, 3 wait in all_reduce at line 3; rank 2 finished the cell without it",
        ),
        ("%%ddp --ranks 0\ndist.barrier()", "rank 0 waits in barrier at line 2, which needs ranks 1-3 too"),
        (
            "%%ddp\ndist.barrier() if rank else dist.all_reduce(x.repeat(2)); x.item()",
            "rank 0 waits in all_reduce at line 2; ranks 1-3 wait in barrier at line 2",
        ),
        ("%%ddp\nif rank == 0: dist.recv(x, 1); x.item()", "rank 0 waits in recv at line 2; rank 1 finished"),
        ("%%ddp\nif rank == 0: dist.irecv(x, 1).wait(); x.item()", r"rank 0 waits in (wait\(\)|recv) at line 2"),
        ("%%ddp\nif rank == 0: dist.new_group([0, 1])", "rank 0 waits in new_group at line 2; rank 1 finished"),
        (
            "%%ddp\nif rank == 0: dist.new_group([0, 1], use_local_synchronization=True)",
            "rank 0 waits in new_group at line 2; rank 1 finished",
        ),
        pytest.param(
            "%%ddp\nif rank: work = dist.all_reduce(x, async_op=True)",
            "ranks 1-3 wait in all_reduce; rank 0 finished the cell without it",
            marks=pytest.mark.torch("2.8", "gloo doesn't record a collective's name"),
        ),
        (
            "%%ddp\nif rank: dist.all_reduce(torch.ones(1))",
            "ranks 1-3 wait in all_reduce at line 2; rank 0 finished the cell without it",
        ),
        (
            "%%ddp\ndist.barrier() if rank else dist.all_gather_object([None] * 4, 0)",
            "rank 0 waits in all_gather at line 2; ranks 1-3 wait in barrier at line 2",
        ),
        ("%%ddp\nif rank == 0: dist.monitored_barrier()", "rank 0 waits in monitored_barrier at line 2; ranks 1-3 fin"),
    ],
    ids=[
        "skipped",
        "some ranks",
        "different",
        "recv",
        "irecv",
        "new_group",
        "local",
        "left pending",
        "cpu",
        "object",
        "monitored",
    ],
)
def test_a_deadlock_names_the_ranks_and_the_line(nb, cell, expected):
    # Behind a kernel's first launch, a wait has no name. `test_gpu_failures` has that case.
    nb.ok("%%ddp\nx = torch.ones(1, device=device); x.repeat(2); dist.all_gather_object([None] * world_size, 0)")
    result = nb.run(cell)
    assert re.search(expected, result.error), result.text
    assert not re.search(r"\.cpp|Traceback|could not", result.text), result.text
    nb.assert_sums()


@two
@pytest.mark.parametrize(
    "call",
    [
        "dist.new_group([0, 1])",
        pytest.param("dist.new_group(backend='gloo')", marks=frees_connecting),
        "init_device_mesh(device.type, (world_size // 2, 2))",
        pytest.param("dist.init_process_group()", marks=frees_connecting),
        "DDP(torch.nn.Linear(200, 200).to(device))",
    ],
    ids=["new_group", "gloo", "mesh", "init", "DDP"],
)
def test_ranks_are_freed_from_setting_up_and_the_next_attempt_works(nb, call):
    nb.ok("%%ddp\nfrom torch.distributed.device_mesh import init_device_mesh")
    before = "dist.destroy_process_group()" if "init_process" in call else "pass"
    result = nb.run(f"%%ddp\n{before}\nassert rank != 1\n{call}")
    assert "rank 1: AssertionError at line 3" in result.error
    assert "Your variables are kept" in result.error
    assert not re.search(r"\.cpp|could not be freed", result.text), result.text
    assert "corrupt" not in result.text or "DDP" in call
    nb.ok(f"%%ddp\n{before}\n{call};\ndist.destroy_process_group()")  # or each later recovery makes its groups again
    nb.assert_sums()


def test_a_slow_rank_is_named_and_never_killed(nb, shared_place):
    nb.send("%%ddp\nimport os, time\nwhile rank == 3 and not os.path.exists('late'): time.sleep(0.05)\ndist.barrier()")
    nb.wait(lambda result: "ranks 0-2 wait for rank 3 in barrier at line 4" in result.text)
    status = shared_place.status()
    assert status["verdict"] == "3 ranks wait for rank 3 in barrier, line 4"
    assert [rank["activity"] for rank in status["ranks"]] == ["waiting"] * 3 + ["running"]
    stacks = shared_place.shell("stacks")
    assert re.search(r"ranks 0-2:\n.*line 4.*\n +dist.barrier\(\)", stacks), stacks
    assert re.search(r"rank 3:\n.*line 3", stacks)
    (shared_place.folder / "late").touch()
    assert nb.wait().status == "ok"


def test_healthy_patterns_raise_no_alarm(nb):
    result = nb.ok("""%%ddp
import time
from torch.distributed.algorithms.join import Join
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
x = torch.ones(1, device=device)
for _ in range(1 + 300 * (rank // 2)): dist.all_reduce(torch.ones(1, device=device), group=pairs[rank // 2])
if rank == 0: time.sleep(2.5); dist.send(x, 1)
if rank == 1: dist.recv(x, 0)
work = dist.all_reduce(x, async_op=True)
time.sleep(0.5 * (rank == 2))
work.wait()
uneven = DDP(torch.nn.Linear(1, 1).to(device))
with Join([uneven]):
    for _ in range(2 + rank): uneven(x).sum().backward()
del uneven
for _ in range(300): dist.barrier()
if rank < 2: time.sleep(2.5 * rank); dist.all_reduce(x, group=pairs[0])
""")
    assert result.text == ""
    assert nb.each("x.item()") == [8, 8, 4, 4]
    is_rebuilt = "connected again" in nb.fails("%%ddp\nmisspelt")
    # With no recorder, nothing shows that every send was matched.
    assert is_rebuilt == nb.each("torch.__version__ < '2.8' and device.type == 'cpu'")[0]
    nb.ok("%%ddp\ndist.barrier(pairs[rank // 2]); dist.destroy_process_group(pairs[rank // 2])")


@two
def test_a_long_wait_that_a_rank_ends_with_its_last_line_is_no_deadlock(nb):
    result = nb.ok("""%%ddp
import time
x = torch.full([1], float(rank), device=device)
if rank == 0: time.sleep(2.8); dist.send(x, 1)
if rank == 1: dist.recv(x, 0); time.sleep(0.5)
""")
    assert result.text == ""
    assert nb.each("x.item()")[:2] == [0, 0]


def test_a_monitored_barrier_that_all_call_leaves_them_in_step(nb):
    assert "connected again" in nb.fails("%%ddp\nassert rank\ndist.barrier()")  # a new group has seen no sends
    assert nb.ok("%%ddp\ndist.monitored_barrier(watched := dist.new_group(backend='gloo'))").text == ""
    nb.ok("%%ddp\ndist.destroy_process_group(watched)")


@one
@pytest.mark.parametrize(
    "body",
    [
        "time.sleep(600)",
        "time.sleep(600) if rank == 0 else dist.barrier()",
        "time.sleep(600) if rank == 0 else step()",
        "while True: step()",
        "import asyncio; await asyncio.sleep(600)",
    ],
    ids=["sleep", "collective", "backward", "training", "await"],
)
def test_the_stop_button_ends_the_cell_and_training_goes_on(nb, body):
    nb.ok(MODEL)
    result = nb.stop(f"%%ddp\nprint('begun')\n{body}")
    assert (result.status, result.reply["ename"]) == ("error", "KeyboardInterrupt")
    assert "could not" not in result.error
    assert_trains(nb)


@one
@pytest.mark.parametrize("iteration", [0, 1, 2])
@pytest.mark.parametrize("culprit", ["0", "world_size - 1"], ids=["first", "last"])
def test_a_failure_in_any_early_iteration_leaves_the_model_trainable(nb, iteration, culprit):
    nb.ok(MODEL)
    nb.fails(f"%%ddp\nfor i in range(5):\n    assert (rank, i) != ({culprit}, {iteration})\n    step()")
    assert_trains(nb)


def test_replicas_that_differ_are_copied_from_one_rank(nb):
    nb.ok(MODEL)
    error = nb.fails("%%ddp\nstep(); backward()\nassert rank != 0\noptimizer.step()")
    assert "model and optimizer were copied from rank 1, which had finished step 2, to rank 0" in error
    assert nb.each("[int(state['step']) for state in optimizer.state.values()][0]") == [2] * 4
    assert_trains(nb)


def test_an_unrelated_error_keeps_weights_that_one_rank_loaded(nb):
    nb.ok(MODEL)
    nb.ok("%%ddp --ranks 0\ntorch.nn.init.constant_(model.module[2].bias, 7);")
    nb.fails("%%ddp\ntypo")
    nb.fails("%%ddp\nassert rank\ndist.barrier()")
    assert nb.each("model.module[2].bias.item()")[0] == 7


@one
def test_one_press_of_stop_lets_the_users_clean_up_finish(nb):
    nb.ok(MODEL)
    result = nb.stop("""%%ddp
try:
    print('begun')
    time.sleep(600) if rank == 0 else step(); torch.ones(1, device=device).item(); time.sleep(600)
except KeyboardInterrupt:
    time.sleep(5.5)  # longer than a rank gets that doesn't react
    saved = True""")
    assert "handling the interrupt" in str(result.of("display_data", "update_display_data"))
    assert "could not" not in result.error
    assert nb.each("globals().pop('saved', False)")[0]
    assert_trains(nb)


@one
def test_collectives_work_in_the_clean_up_and_a_second_press_breaks_it_off(nb, backend):
    nb.send("""%%ddp
import time
try:
    dist.barrier(); print('begun'); time.sleep(600)
except KeyboardInterrupt:
    time.sleep(2.5 * (rank == 0))
    total = torch.ones(1, device=device); dist.all_reduce(total); print('total', total.item())
    time.sleep(600)""")
    nb.wait(lambda result: "begun" in result.text)
    nb.interrupt()
    nb.wait(lambda result: f"total {backend.size}.0" in result.text)
    nb.interrupt()
    assert "could not" not in nb.wait().error
    nb.assert_sums()


@two
def test_a_late_rank_that_destroys_the_group_has_skipped_nothing(nb):
    nb.ok("%%ddp\n__import__('time').sleep(2.6 * (rank == 0)); dist.barrier(); dist.destroy_process_group()")


@one
def test_a_destroyed_group_is_replaced_before_the_next_cell(nb):
    nb.ok(MODEL)
    for code in (
        "if rank != 1: dist.destroy_process_group()",
        "dist.destroy_process_group(); dist.init_process_group()",
    ):
        assert "made a new one" in nb.ok(f"%%ddp\n{code}").text
        assert_trains(nb)


def test_a_send_left_by_a_failure_does_not_pair_with_a_later_receive(nb):
    nb.fails("%%ddp\nassert rank != 1\nif rank == 0: stale = dist.isend(torch.tensor([1.0], device=device), 1)")
    nb.ok("%%ddp\nx = torch.tensor([2.0 * (rank == 0)], device=device)")
    nb.ok("%%ddp\nif rank == 0: dist.send(x, 1)\nif rank == 1: dist.recv(x, 0)")
    assert nb.each("x.item()") == [2, 2, 0, 0]


def test_a_rank_that_cannot_be_freed_is_named_and_recovers_when_it_returns(nb, shared_place):
    nb.send("""%%ddp
import ctypes, os, signal
if rank == 2:
    os.mkfifo('gate'); signal.signal(signal.SIGINT, signal.SIG_IGN); print('holding')
    ctypes.PyDLL(None).system(b'cat gate')  # with the GIL
dist.barrier()""")
    nb.wait(lambda result: "holding" in result.text or (shared_place.folder / "gate").exists())
    assert re.search(r"rank 2:\n.*line 5.*\n.*holds Python's lock", shared_place.shell("stacks"))
    nb.interrupt()
    error = nb.wait().error
    assert re.search(r"rank 2 \(\S+\) could not be freed", error)
    assert "%hpc_ddp restart" in error
    assert "could not be freed" in nb.fails("%%ddp\n1")
    (shared_place.folder / "gate").write_text("")
    until(lambda: nb.status()["state"] == "ready")
    nb.assert_sums()


def test_a_dead_rank_is_named_and_the_survivors_can_still_save(nb, shared_place):
    nb.ok(MODEL)
    pids = nb.each("__import__('os').getpid()")
    error = nb.fails("%%ddp\nimport os\nif rank == 2: print('last words'); os.kill(os.getpid(), 9)\nstep()")
    assert re.search(r"rank 2 \(\S+\) died \(SIGKILL\).*\n(.*\n)* +last words", error)
    assert "Connection" not in error
    status = nb.status()
    assert (status["state"], status["ranks"][2]["activity"]) == ("broken", "dead")
    assert "--ranks 0-1,3" in nb.fails("%%ddp\n1")
    nb.ok("%%ddp --ranks 0\ntorch.save(model.state_dict(), 'rescued.pt')")
    assert (shared_place.folder / "rescued.pt").stat().st_size > 10**6
    nb.ok("%hpc_ddp pull rank --rank 3")
    assert nb.value("rank") == 3
    assert "broken" in nb.fails("%%ddp --ranks 0,1\ndist.barrier()")
    nb.ok("%hpc_ddp restart")
    assert not set(pids) & set(nb.each("__import__('os').getpid()"))
    assert nb.each("'model' in globals()") == [False] * 4
    nb.assert_sums()


@one
def test_the_last_output_of_a_crash_is_its_cause(nb):
    message = nb.fails("%%ddp --ranks 0\nimport os\nos.write(2, b'the cause\\n'); os.abort()")
    assert "died (SIGABRT)" in message and "  the cause" in message
    assert "line 3 in <module>" in message
    assert "Extension modules" not in message and "IPython" not in message


def test_a_rank_that_dies_between_cells_is_reported_by_the_next(nb):
    nb.ok("import os, hpc_session; os.kill(hpc_session.current().status()['ranks'][1]['pid'], 11)")
    until(lambda: nb.status()["state"] == "broken")
    assert re.search(r"rank 1 \(\S+\) died \(SIGSEGV\)", nb.fails("%%ddp\n1"))


@one
def test_the_shell_can_interrupt_and_restart_a_busy_notebook(nb, shared_place):
    for command, expected in (("interrupt", "interrupted"), ("restart", "restarted")):
        nb.send("%%ddp\nprint('begun'); __import__('time').sleep(600)")
        nb.wait(lambda result: "begun" in result.text)
        shared_place.shell(command)
        assert expected in nb.wait().error
    nb.assert_sums()
