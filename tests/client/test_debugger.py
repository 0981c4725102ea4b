"""`input`, breakpoints and the post-mortem debugger, through a real kernel's input requests."""

import time

import pytest
from harness import until

pytestmark = pytest.mark.both(needs=2)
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


@pytest.fixture(scope="module")
def nb(shared_place, backend):
    kernel = shared_place.kernel()
    kernel.ok(f"{backend.start(2)} --stall-timeout 2s")
    kernel.ok(TRAINING)
    return kernel


def test_the_others_wait_without_alarm_and_training_goes_on_unharmed(nb, shared_place):
    nb.send("%%ddp\nweights = train(lambda step: (rank, step) == (1, 2))")
    request, printed = nb.prompt()
    assert request["prompt"] == "[rank 1] ipdb> "
    assert "Rank 1 is at a breakpoint" in printed
    assert "if look(step): breakpoint()" in printed
    paused = time.monotonic()
    assert nb.type("p step, batch[0, 0].item()")[1] == "(2, 1.25)\n"
    assert "Call model.module instead" in nb.type("model(batch)")[1]
    for command in ("", "p ", "whatis "):
        assert "calls a collective" in nb.type(f"{command}dist.all_reduce(loss)")[1]
    assert "torch.Size([2, 1])" in nb.type("model.module(batch).shape")[1]
    stack = nb.type("where")[1]
    assert "weights = train(" in stack
    assert "hpc_session" not in stack
    assert "IPython" not in stack
    until(lambda: time.monotonic() - paused > 7)  # beyond the stall timeout, and the notice of a wait
    status = shared_place.status()
    assert status["verdict"].startswith("Paused: rank 1 is at a breakpoint, line 8")
    assert status["findings"] == []
    result = nb.finish("c")
    assert (result.status, "waits" in result.text) == ("ok", False)
    assert nb.each("weights == expected") == [True, True]


def test_the_lowest_rank_gets_the_prompt_and_all_step_together(nb):
    nb.send("%%ddp\nweights = train(lambda step: step == 1)")
    assert nb.prompt()[0]["prompt"] == "[rank 0] ipdb> "
    assert nb.type("rank 1")[0] == "[rank 1] ipdb> "
    assert nb.type("rank")[1] == "1\n"
    assert "Choose among ranks 0, 1" in nb.type("rank 7")[1]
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
    assert "doesn't work on a rank" in nb.type("debug print(1)")[1]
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
    error = nb.wait().error
    assert error.startswith("KeyboardInterrupt")
    assert "The last step that every rank finished is 2" in error
    assert "could not be freed" not in error
    assert not nb.client.stdin_channel.msg_ready()
    assert nb.each("train(lambda step: False) == expected") == [True, True]


def test_one_answer_reaches_every_rank_that_asks(nb):
    nb.send("""%%ddp
import getpass, time
print('Hello'); name = input('Name? '); time.sleep(rank); word = getpass.getpass()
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
        assert "no keyboard" in nb.wait().error
    nb.ok("%%ddp --background\nbreakpoint()")
    assert "no keyboard" in nb.fails("%hpc_ddp wait")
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
    assert "There are frames on rank 1" in nb.fails("%hpc_ddp debug --rank 0")
    assert nb.each("probe() is None") == [True, True]
    assert "until the next rank cell" in nb.fails("%hpc_ddp debug")
    nb.fails("%%ddp\ndef greedy():\n    raise torch.OutOfMemoryError('CUDA out of memory')\ngreedy()")
    assert "released at once" in nb.fails("%hpc_ddp debug")
    nb.fails("def local(): 1 / 0\nlocal()")
    nb.send("%debug")
    assert nb.prompt()[0]["prompt"] == "ipdb> "
    nb.finish("q")


def test_the_kernels_death_frees_everyone(nb, shared_place):
    nb.send("%%ddp\ntrain(lambda step: (rank, step) == (1, 2))")
    nb.prompt()
    nb.restart()
    until(lambda: shared_place.status()["state"] == "ready")
    nb.ok("%hpc_ddp attach")
    assert "the notebook has gone" in nb.fails("%hpc_ddp wait")
    assert nb.each("train(lambda step: False) == expected") == [True, True]
