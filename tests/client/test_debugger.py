"""`input`, breakpoints and the post-mortem debugger, through a real kernel's input requests."""

import re

import pytest
from harness import until
from simulation import Simulation

from hpc_session.protocol import client_link, traces
from hpc_session.protocol.request import Request

pytestmark = [pytest.mark.both(needs=2), pytest.mark.repeats("gloo")]
TRAINING = """%%ddp
def train(look):
    torch.manual_seed(0)
    model = DDP(torch.nn.Linear(4, 1).to(device)); optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        batch = torch.full([2, 4], rank + step / 8, device=device)
        loss = model(batch).pow(2).mean()
        if look(step): breakpoint()
        optimizer.zero_grad(); loss.backward()
        optimizer.step()
    return model.module.weight.tolist()
expected = train(lambda step: False)
"""
GREEDY = "%%ddp\ndef greedy():\n    raise torch.OutOfMemoryError('CUDA out of memory')\ngreedy()"


@pytest.fixture(scope="module")
def nb(shared_place, backend):
    kernel = shared_place.kernel()
    kernel.ok(backend.start(2))
    kernel.ok(TRAINING)
    return kernel


def test_training_goes_on_unharmed_after_a_look_around(nb, shared_place):
    nb.send("%%ddp\nweights = train(lambda step: (rank, step) == (1, 2))")
    request, printed = nb.prompt()
    assert request["prompt"] == "[rank 1] ipdb> "
    assert "if look(step): breakpoint()" in printed
    assert nb.type("p step, batch[0, 0].item()")[1] == "(2, 1.25)\n"
    assert "model.module" in nb.type("model(batch)")[1]
    for command in ("", "p ", "whatis "):  # each would pair up with rank 0's backward pass
        nb.type(f"{command}dist.all_reduce(loss)")
    assert "torch.Size([2, 1])" in nb.type("model.module(batch).shape")[1]
    stack = nb.type("where")[1]
    assert "weights = train(" in stack
    assert "hpc_session" not in stack
    assert "IPython" not in stack
    until(lambda: re.search("rank 1.*line 8", shared_place.status()["verdict"]))
    assert nb.finish("c").status == "ok"
    assert nb.each("weights == expected") == [True, True]


@pytest.mark.parametrize("pause", [traces.Pause("breakpoint", "line 8"), None])
def test_the_others_wait_without_alarm_only_while_a_rank_is_paused(pause):
    def trace(rank):
        waiting = traces.GroupTrace("0", enqueued=1, pending=traces.Op(1, "all_reduce"), pending_for=simulation.now)
        group = traces.GroupTrace("0") if rank else waiting
        return traces.Trace([group], still=simulation.now, pause=pause if rank else None)

    simulation = Simulation(1, 2, Request(stall_timeout=2)).register()
    simulation.begin()
    snapshot = simulation.run(30, trace=trace)
    notices = {notice.remark.kind for notice in simulation.sent(client_link.Notice)}
    assert snapshot.state == "running"
    assert notices == {finding.kind for finding in snapshot.findings} == (set() if pause else {"waiting"})


def test_the_lowest_rank_gets_the_prompt_and_all_step_together(nb):
    nb.send("%%ddp\nweights = train(lambda step: step == 1)")
    assert nb.prompt()[0]["prompt"] == "[rank 0] ipdb> "
    assert nb.type("rank 1")[0] == "[rank 1] ipdb> "
    assert nb.type("rank")[1] == "1\n"
    assert nb.type("rank 7")[0] == "[rank 1] ipdb> "
    nb.type("n")
    assert "-> 10" in nb.type("")[1]  # past the backward pass, which needs both
    assert nb.finish("c").status == "ok"
    assert nb.each("weights == expected") == [True, True]


def test_a_change_to_a_local_counts_and_stepping_leaves_the_cell_cleanly(nb):
    nb.send("%%ddp --ranks 1\ndef f():\n    x = 1\n    breakpoint()\n    return x\ny = f()\nbreakpoint()\nprint(y)")
    nb.prompt()
    nb.type("x = 5")
    assert "-> 7" in nb.type("c")[1]
    assert "-> 8" in nb.type("n")[1]
    assert nb.finish("n").lines[-1] == "[1] 5"
    assert nb.each("__import__('sys').gettrace()") == [None, None]


def test_nothing_of_a_stop_outlasts_its_cell(nb):
    nb.send("""%%ddp --ranks 0
import concurrent.futures, weakref
def look():
    global probe
    held = torch.ones(3); probe = weakref.ref(held); breakpoint()
look(); pool = concurrent.futures.ThreadPoolExecutor(1); pool.submit(lambda: breakpoint()).result()""")
    nb.prompt()
    assert nb.type("debug print(1)")[0] == "[rank 0] ipdb> "  # and no debugger within it
    nb.type("c")
    nb.type("s")
    assert nb.finish("s").status == "ok"
    assert nb.ok("%%ddp --ranks 0\npool.submit(lambda: probe()).result() is None").text == "[0] True"


def test_dist_breakpoint_holds_the_others(nb, shared_place):
    nb.send("%%ddp\nfor i in range(3): dist.breakpoint(1, skip=2)\nopen(f'past{rank}', 'w').close()")
    assert nb.prompt()[0]["prompt"] == "[rank 1] ipdb> "
    assert nb.type("i")[1] == "2\n"
    assert not list(shared_place.folder.glob("past*"))
    assert nb.finish("c").status == "ok"
    assert len(list(shared_place.folder.glob("past*"))) == 2


@pytest.mark.parametrize("how", ["q", "button", "shell"])
def test_a_stop_frees_everyone_before_the_step(nb, shared_place, how):
    nb.send("%%ddp\ntrain(lambda step: (rank, step) == (1, 2))")
    nb.prompt()
    {"q": lambda: nb.client.input("q"), "button": nb.interrupt, "shell": lambda: shared_place.shell("interrupt")}[how]()
    result = nb.wait()
    assert (result.kind, result.remarks["stopped_midway"]["step"]) == ("KeyboardInterrupt", 2)
    assert "stuck" not in result.remarks
    assert not nb.client.stdin_channel.msg_ready()
    assert nb.each("train(lambda step: False) == expected") == [True, True]


def test_one_answer_reaches_every_rank_that_asks(nb):
    nb.send("""%%ddp
import getpass, time
print('Hello'); name = input('Name? '); time.sleep(rank / 4); word = getpass.getpass()
if rank: own = input()""")
    request, printed = nb.prompt()
    assert (request["prompt"].endswith("] Name? "), "Hello" in printed) == (True, True)
    nb.client.input("Zoë")
    assert nb.prompt()[0]["password"]
    assert nb.type("hush")[0] == "[1] "
    assert "hush" not in nb.finish("").text
    assert nb.each("[name, word, globals().get('own')]") == [["Zoë", "hush", None], ["Zoë", "hush", ""]]


def test_without_a_keyboard_they_fail_at_once(nb):
    for call in ("input()", "breakpoint()", "dist.breakpoint(1)", "import pdb; pdb.set_trace()"):
        nb.send(f"%%ddp\n{call}", allow_stdin=False)
        assert "PYTHONBREAKPOINT=0" in nb.wait().error
    nb.ok("%%ddp --background\nbreakpoint()")
    assert "PYTHONBREAKPOINT=0" in nb.fails("%hpc_ddp wait", kind="exception")
    loader = "torch.utils.data.DataLoader([1], num_workers=1, collate_fn=lambda _: breakpoint())"
    assert "num_workers=0" in nb.run(f"%%ddp\nlist({loader})").error


def test_the_failed_frame_opens_on_its_rank_until_the_next_cell(nb):
    nb.ok("""%%ddp
import weakref
def work():
    global probe
    held = torch.ones(3, device=device) * rank; probe = weakref.ref(held)
    assert rank == 0, 'odd'
    dist.barrier(); torch.cuda.synchronize() if device.type == 'cuda' else None""")
    nb.fails("%%ddp\nwork()")
    for command in ("%debug", "%hpc_ddp pull rank\n%hpc_ddp debug"):
        nb.send(command)
        request, printed = nb.prompt()
        assert (request["prompt"], "assert rank == 0" in printed) == ("[rank 1] ipdb> ", True)
        assert nb.type("held.tolist()")[1] == "[1.0, 1.0, 1.0]\n"
        assert "work()" in nb.type("up")[1]
        assert nb.finish("q").status == "ok"
    assert "rank 1" in nb.fails("%hpc_ddp debug --rank 0", kind="no_cell")
    assert nb.each("probe() is None") == [True, True]
    nb.fails("%hpc_ddp debug", kind="no_cell")
    nb.fails(GREEDY)
    nb.fails("%hpc_ddp debug", kind="no_cell")
    nb.fails("def local(): 1 / 0\nlocal()")
    nb.send("%debug")
    assert nb.prompt()[0]["prompt"] == "ipdb> "
    nb.finish("q")


def test_the_debuggers_words(nb, shared_place):
    nb.send("%%ddp\nbreakpoint()")
    assert "at a breakpoint" in nb.prompt()[1]
    until(lambda: shared_place.status()["verdict"].startswith("Paused: ranks 0, 1 are at a breakpoint"))
    for line, words in {
        "p dist.barrier()": "calls a collective",
        "rank 7": "Choose among ranks 0, 1",
        "debug print(1)": "doesn't work on a rank",
    }.items():
        assert words in nb.type(line)[1]
    nb.finish("c")
    assert "until the next rank cell" in nb.fails("%hpc_ddp debug")
    nb.fails(GREEDY)
    assert "released at once" in nb.fails("%hpc_ddp debug")


def test_the_kernels_death_frees_everyone(nb, shared_place):
    nb.send("%%ddp\ntrain(lambda step: (rank, step) == (1, 2))")
    nb.prompt()
    nb.restart()
    until(lambda: shared_place.status()["state"] == "ready")
    nb.ok("%hpc_ddp attach")
    assert "PYTHONBREAKPOINT=0" in nb.fails("%hpc_ddp wait", kind="exception")
    assert nb.result.culprits == [1]
    assert nb.each("train(lambda step: False) == expected") == [True, True]
