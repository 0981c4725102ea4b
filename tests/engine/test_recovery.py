"""Each way in which a cell can fail, through a real kernel with real ranks."""

import re

import pytest
from harness import until
from training import assert_quiet, printed, recovers, repeats_gloo, repeats_nccl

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


def activities(status):
    return [rank["activity"] for rank in status["ranks"]]


def assert_stopped(nb, result):
    assert result.kind == "KeyboardInterrupt", result.text
    assert nb.status()["state"] == "ready", result.text


@two
def test_a_rank_that_raises_is_the_root_cause_and_the_next_sum_is_right(nb, backend):
    nb.ok("%%ddp\nkept = rank")
    error = nb.fails(
        "%%ddp\nx = torch.ones(1, device=device)\nif rank == 1: raise ValueError('boom')\ndist.all_reduce(x)"
    )
    assert (nb.result.kind, nb.result.culprits) == ("exception", [1])
    assert re.search("rank 1.*ValueError.*line 3.*boom", error)
    assert "if rank == 1: raise ValueError('boom')" in error
    assert "regrouped" in nb.result.remarks
    nb.assert_sums()
    assert nb.each("kept") == list(range(backend.size))


@repeats_gloo
def test_the_traceback_shows_at_once_while_a_busy_rank_finishes_its_own_work(nb, shared_place):
    nb.send("""%%ddp
import os, time
if rank == 1: raise KeyError('early')
if rank == 0:
    while not os.path.exists('go'): time.sleep(0.05)
    open('checkpoint', 'w').write('whole')
dist.barrier()""")
    nb.wait(lambda result: "failure" in result.notices and "KeyError: 'early'" in result.text)
    until(lambda: activities(shared_place.status()) == ["running", "idle", "idle", "idle"])
    (shared_place.folder / "go").touch()
    assert (nb.wait().kind, nb.result.culprits) == ("exception", [1])
    assert (shared_place.folder / "checkpoint").read_text() == "whole"
    nb.assert_sums()


def deadlock(name, code, culprits, named, *marks):
    """`named` matches the calls and lines in the error."""
    return pytest.param(code if code.startswith("%%") else f"%%ddp\n{code}", culprits, named, id=name, marks=marks)


# On NCCL a call returns once it is enqueued, so it takes `.item()` to keep a rank at its line.
@pytest.mark.parametrize(
    ("cell", "culprits", "named"),
    [
        deadlock("skipped", "if rank != 2:\n    dist.all_reduce(x); x.item()", [2], "0, 1, 3.*all_reduce.*line 3"),
        deadlock("some ranks", "%%ddp --ranks 0\ndist.barrier()", [0], "barrier.*line 2.*ranks 1-3", repeats_nccl),
        deadlock(
            "different",
            "dist.barrier() if rank else dist.all_reduce(x.repeat(2)); x.item()",
            [0, 1, 2, 3],
            "rank 0.*all_reduce.*line 2.*ranks 1-3.*barrier.*line 2",
        ),
        deadlock("recv", "if rank == 0: dist.recv(x, 1); x.item()", [1], "rank 0.*recv.*line 2"),
        deadlock("irecv", "if rank == 0: dist.irecv(x, 1).wait(); x.item()", None, r"rank 0.*(wait\(\)|recv).*line 2"),
        deadlock("new_group", "if rank == 0: dist.new_group([0, 1])", [1], "rank 0.*new_group.*line 2", repeats_nccl),
        deadlock(
            "local",
            "if rank == 0: dist.new_group([0, 1], use_local_synchronization=True)",
            [1],
            "rank 0.*new_group.*line 2",
            repeats_gloo,
        ),
        deadlock(
            "left pending",
            "if rank: work = dist.all_reduce(x, async_op=True)",
            [0],
            "ranks 1-3.*all_reduce",
            pytest.mark.torch("2.8", "gloo doesn't record a collective's name"),
            repeats_gloo,
        ),
        deadlock("cpu", "if rank: dist.all_reduce(torch.ones(1))", [0], "ranks 1-3.*all_reduce.*line 2", repeats_gloo),
        deadlock(
            "object",
            "dist.barrier() if rank else dist.all_gather_object([None] * 4, 0)",
            [0, 1, 2, 3],
            "rank 0.*all_gather.*line 2.*ranks 1-3.*barrier.*line 2",
            repeats_gloo,
        ),
        deadlock(
            "monitored",
            "if rank == 0: dist.monitored_barrier()",
            [1, 2, 3],
            "rank 0.*monitored_barrier.*line 2",
            repeats_nccl,
        ),
    ],
)
def test_a_deadlock_names_the_ranks_and_the_line(nb, cell, culprits, named):
    # Behind a kernel's first launch, a wait has no name. `test_gpu_failures` has that case.
    nb.ok("%%ddp\nx = torch.ones(1, device=device); x.repeat(2); dist.all_gather_object([None] * world_size, 0)")
    recovers(nb, cell, "left_out" if "--ranks" in cell else "deadlock")
    assert re.search(named, nb.result.error.splitlines()[0]), nb.result.text
    assert nb.result.culprits == culprits if culprits else 1 in nb.result.culprits  # gloo's wait() shows no peer
    assert not printed(nb.result)
    nb.assert_sums()


@two
@pytest.mark.parametrize(
    "call",
    [
        pytest.param("dist.new_group([0, 1])", marks=repeats_gloo),
        pytest.param("dist.new_group(backend='gloo')", marks=frees_connecting),
        pytest.param("init_device_mesh(device.type, (world_size // 2, 2))", marks=repeats_gloo),
        pytest.param("dist.init_process_group()", marks=frees_connecting),
        "DDP(torch.nn.Linear(200, 200).to(device))",
    ],
    ids=["new_group", "gloo", "mesh", "init", "DDP"],
)
def test_ranks_are_freed_from_setting_up_and_the_next_attempt_works(nb, call):
    nb.ok("%%ddp\nfrom torch.distributed.device_mesh import init_device_mesh")
    before = "dist.destroy_process_group()" if "init_process" in call else "pass"
    recovers(nb, f"%%ddp\n{before}\nassert rank != 1\n{call}", "exception")
    assert (nb.result.culprits, printed(nb.result)) == ([1], {})
    assert nb.result.remarks.keys() - ({"work_aborted"} if "DDP" in call else set()) == {"regrouped"}
    nb.ok(f"%%ddp\n{before}\n{call};\ndist.destroy_process_group()")  # or each later recovery makes its groups again
    nb.assert_sums()


@repeats_gloo
def test_a_slow_rank_is_named_and_never_killed(nb, shared_place):
    nb.ok("""%%ddp --background
import os, time
while rank == 3 and not os.path.exists('late'): time.sleep(0.05)
dist.barrier()""")
    status = until(lambda: activities(now := nb.status()) == ["waiting"] * 3 + ["running"] and now)
    assert re.search("rank 3.*barrier.*line 4", status["verdict"])
    stacks = shared_place.shell("stacks")
    assert re.search(r"ranks 0-2:\n.*line 4.*\n +dist.barrier\(\)", stacks), stacks
    assert re.search(r"rank 3:\n.*line 3", stacks)
    (shared_place.folder / "late").touch()
    nb.ok("%hpc_ddp wait")
    assert nb.status()["last_cell"] == "ok"


def test_healthy_patterns_raise_no_alarm(nb):
    result = nb.ok("""%%ddp
import time
from torch.distributed.algorithms.join import Join
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
x = torch.ones(1, device=device)
for _ in range(1 + 300 * (rank // 2)): dist.all_reduce(torch.ones(1, device=device), group=pairs[rank // 2])
if rank == 0: dist.send(x, 1)
if rank == 1: dist.recv(x, 0)
work = dist.all_reduce(x, async_op=True)
time.sleep(0.5 * (rank == 2))
work.wait()
uneven = DDP(torch.nn.Linear(1, 1).to(device))
with Join([uneven]):
    for _ in range(2 + rank): uneven(x).sum().backward()
del uneven
for _ in range(300): dist.barrier()
# Two long waits, while rank 3 has finished. Rank 0 ends one of them with its last line.
if rank < 2: time.sleep(2.8 * (rank == 0)); dist.all_reduce(x, group=pairs[0])
if rank == 0: dist.send(x, 2)
if rank == 2: dist.recv(x, 0); time.sleep(0.5)
""")
    assert_quiet(result)
    assert nb.each("x.item()") == [8, 8, 8, 4]
    nb.fails("%%ddp\nmisspelt", kind="exception")
    is_rebuilt = "regrouped" in nb.result.remarks
    # With no recorder, nothing shows that every send was matched.
    assert is_rebuilt == nb.each("torch.__version__ < '2.8' and device.type == 'cpu'")[0]
    nb.ok("%%ddp\ndist.barrier(pairs[rank // 2]); dist.destroy_process_group(pairs[rank // 2])")


@repeats_nccl
def test_a_monitored_barrier_that_all_call_leaves_them_in_step(nb):
    assert "regrouped" in nb.run("%%ddp\nassert rank\ndist.barrier()").remarks  # a new group has seen no sends
    assert_quiet(nb.ok("%%ddp\ndist.monitored_barrier(watched := dist.new_group(backend='gloo'))"))
    nb.ok("%%ddp\ndist.destroy_process_group(watched)")


@one
@pytest.mark.parametrize(
    "body",
    [
        pytest.param("time.sleep(600)", marks=repeats_nccl),
        "time.sleep(600) if rank == 0 else dist.barrier()",
        "time.sleep(600) if rank == 0 else step()",
        pytest.param("while True: step()", marks=repeats_gloo),
        pytest.param("import asyncio; await asyncio.sleep(600)", marks=repeats_nccl),
    ],
    ids=["sleep", "collective", "backward", "training", "await"],
)
def test_the_stop_button_ends_the_cell_and_training_goes_on(nb, body):
    nb.ok(MODEL)
    result = nb.stop(f"%%ddp\nprint('begun')\n{body}")
    assert (result.status, result.reply["ename"]) == ("error", "KeyboardInterrupt")
    assert_stopped(nb, result)
    assert_trains(nb)


@one
@pytest.mark.parametrize(
    ("iteration", "culprit"),
    [
        pytest.param(iteration, culprit, marks=repeats_gloo if (iteration + index) % 2 else repeats_nccl)
        for iteration in range(3)
        for index, culprit in enumerate(["0", "world_size - 1"])
    ],
)
def test_a_failure_in_any_early_iteration_leaves_the_model_trainable(nb, iteration, culprit):
    nb.ok(MODEL)
    nb.fails(f"%%ddp\nfor i in range(5):\n    assert (rank, i) != ({culprit}, {iteration})\n    step()")
    assert_trains(nb)


def test_replicas_that_differ_are_copied_from_one_rank(nb):
    nb.ok(MODEL)
    nb.fails("%%ddp\nstep(); backward()\nassert rank != 0\noptimizer.step()")
    assert nb.result.remarks["state_copied"]["step"] == 2
    assert nb.each("[int(state['step']) for state in optimizer.state.values()][0]") == [2] * 4
    assert_trains(nb)


@repeats_nccl
def test_an_unrelated_error_keeps_weights_that_one_rank_loaded(nb):
    nb.ok(MODEL)
    nb.ok("%%ddp --ranks 0\ntorch.nn.init.constant_(model.module[2].bias, 7);")
    nb.fails("%%ddp\ntypo")
    nb.fails("%%ddp\nassert rank\ndist.barrier()")
    assert nb.each("model.module[2].bias.item()")[0] == 7


@one
def test_one_press_of_stop_lets_the_users_clean_up_finish(nb, shared_place, backend):
    nb.ok(MODEL)
    nb.send("""%%ddp
import os
try:
    total = torch.ones(1, device=device); dist.barrier(); print('begun')
    time.sleep(600) if rank == 0 else dist.all_reduce(total); total.item(); time.sleep(600)
except KeyboardInterrupt:
    while rank == 0 and not os.path.exists('cleaned'): time.sleep(0.05)
    saved = True""")
    nb.wait(lambda result: len(printed(result)) == backend.size)
    # Once they wait in compiled code, only an abort can free the others.
    until(lambda: set(activities(shared_place.status())[1:]) == {"waiting"})
    nb.interrupt()
    nb.wait(lambda result: "cleaning_up" in result.notices)
    until(lambda: set(activities(shared_place.status())[1:]) == {"idle"}, what=lambda: shared_place.shell("stacks"))
    (shared_place.folder / "cleaned").touch()
    assert_stopped(nb, nb.wait())
    assert nb.each("globals().pop('saved', False)")[0]
    assert_trains(nb)


@one
@repeats_gloo
def test_collectives_work_in_the_clean_up_and_a_second_press_breaks_it_off(nb, backend):
    nb.send("""%%ddp
import time
try:
    dist.barrier(); print('begun'); time.sleep(600)
except KeyboardInterrupt:
    time.sleep(2.5 * (rank == 0))
    total = torch.ones(1, device=device); dist.all_reduce(total); print('total', total.item())
    time.sleep(600)""")
    nb.wait(lambda result: len(printed(result)) == backend.size)
    nb.interrupt()
    nb.wait(lambda result: f"total {backend.size}.0" in result.text)
    nb.interrupt()
    assert_stopped(nb, nb.wait())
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
        assert "group_replaced" in nb.ok(f"%%ddp\n{code}").remarks
        assert_trains(nb)


def test_a_send_left_by_a_failure_does_not_pair_with_a_later_receive(nb):
    nb.fails("%%ddp\nassert rank != 1\nif rank == 0: stale = dist.isend(torch.tensor([1.0], device=device), 1)")
    nb.ok("%%ddp\nx = torch.tensor([2.0 * (rank == 0)], device=device)")
    nb.ok("%%ddp\nif rank == 0: dist.send(x, 1)\nif rank == 1: dist.recv(x, 0)")
    assert nb.each("x.item()") == [2, 2, 0, 0]


@repeats_nccl
def test_a_rank_that_cannot_be_freed_is_named_and_recovers_when_it_returns(nb, shared_place):
    nb.send("""%%ddp
import ctypes, os, signal
if rank == 2:
    os.mkfifo('gate'); signal.signal(signal.SIGINT, signal.SIG_IGN); print('holding')
    ctypes.PyDLL(None).system(b'cat gate')  # with the GIL
dist.barrier()""")
    nb.wait(lambda result: "holding" in result.text or (shared_place.folder / "gate").exists())
    until(lambda: re.search(r"rank 2:\n.*line 5", shared_place.shell("stacks")))
    nb.interrupt()
    assert re.search("rank 2.*%hpc_ddp restart", nb.wait().remarks["stuck"]["text"])
    assert "rank 2" in nb.fails("%%ddp\n1", kind="broken")
    (shared_place.folder / "gate").write_text("")
    until(lambda: nb.status()["state"] == "ready")
    nb.assert_sums()


def test_a_dead_rank_is_named_and_the_survivors_can_still_save(nb, shared_place):
    nb.ok(MODEL)
    pids = nb.each("__import__('os').getpid()")
    error = nb.fails("%%ddp\nimport os\nif rank == 2: print('last words'); os.kill(os.getpid(), 9)\nstep()")
    assert (nb.result.kind, nb.result.culprits) == ("died", [2])
    assert "SIGKILL" in error and "last words" in error
    assert "survivors" in nb.result.remarks
    status = nb.status()
    assert (status["state"], status["ranks"][2]["activity"]) == ("broken", "dead")
    assert "%hpc_ddp restart --keep" in nb.fails("%%ddp\n1", kind="broken")
    nb.ok("%%ddp --ranks 0\ntorch.save(model.state_dict(), 'rescued.pt')")
    assert (shared_place.folder / "rescued.pt").stat().st_size > 10**6
    nb.ok("%hpc_ddp pull rank --rank 3")
    assert nb.value("rank") == 3
    nb.fails("%%ddp --ranks 0,1\ndist.barrier()", kind="broken")
    nb.ok("%hpc_ddp restart")
    assert not set(pids) & set(nb.each("__import__('os').getpid()"))
    assert nb.each("'model' in globals()") == [False] * 4
    nb.assert_sums()


@one
@repeats_nccl
def test_the_last_output_of_a_crash_is_its_cause(nb):
    message = nb.fails("%%ddp --ranks 0\nimport os\nos.write(2, b'the cause\\n'); os.abort()", kind="died")
    assert "SIGABRT" in message and "  the cause" in message
    # Python's own dump goes on with the frames below the cell's, and with a list of modules.
    assert f"line 3 in <module>\n{nb.result.remarks['survivors']['text']}" in message


@repeats_nccl
def test_a_rank_that_dies_between_cells_is_reported_by_the_next(nb):
    nb.ok("import os, hpc_session; os.kill(hpc_session.current().status()['ranks'][1]['pid'], 11)")
    until(lambda: nb.status()["state"] == "broken")
    assert re.search("rank 1.*SIGSEGV", nb.fails("%%ddp\n1", kind="broken"))


@one
@repeats_nccl
def test_the_shell_can_interrupt_and_restart_a_busy_notebook(nb, shared_place):
    for command, expected in (("interrupt", "KeyboardInterrupt"), ("restart", "restarted")):
        nb.send("%%ddp\nprint('begun'); __import__('time').sleep(600)")
        nb.wait(lambda result: "begun" in result.text)
        shared_place.shell(command)
        assert nb.wait().kind == expected
    nb.assert_sums()
