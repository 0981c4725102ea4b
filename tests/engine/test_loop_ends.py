"""A stop, and a save in a running loop, come where the body ends: going on from there equals a run without either."""

import pytest
from training import PATIENT_STOP, repeats_nccl

RANKS = 2
pytestmark = pytest.mark.both(needs=2)
SET_UP = """%%ddp
import itertools, os, time
torch.manual_seed(0)
layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 4)
model, other = DDP(torch.nn.Sequential(*layers).to(device)), DDP(torch.nn.Linear(4, 4).to(device))
optimizer, second = torch.optim.Adam(model.parameters(), 0.01), torch.optim.Adam(other.parameters(), 0.01)
by_hand = DDP(torch.nn.Linear(4, 4).to(device))
torch.manual_seed(rank)
rows, count, notes, waits = torch.randn(4 * 60, 4, device=device), 0, [], False
loader, batches = iter(torch.utils.data.DataLoader(rows, 4, shuffle=True)), iter(rows.split(4))
def backward(x, net=model):
    global waits
    net(x).square().mean().backward()
    if waits and count >= 3:  # until the button is pressed
        print("begun", flush=True); waits = False
        while not os.path.exists("pressed"): time.sleep(0.01)
def learn(x, net=model, opt=optimizer):
    opt.zero_grad(); backward(x, net); opt.step()
def state():
    return count, notes, [each.tolist() for net in (model, other, by_hand) for each in net.state_dict().values()]
"""
LOOPS = {
    "a counter at the top, and a metric": """
for x in loader:
    count += 1
    learn(x)
    notes.append(model.module(x).sum().item())""",
    "a fetch in the condition": """
while (x := next(batches, None)) is not None:
    learn(x)
    count += 1""",
    "several steps on a batch": """
for x in batches:
    count += 1
    for _ in range(3):
        learn(x)
    notes.append(count)""",
    "epochs, and two optimizers in a loop": """
for epoch in range(1):
    for x in loader:
        for net, opt in ((model, optimizer), (other, second)):
            learn(x, net, opt)
        count += 1""",
    "epochs without a loader, and accumulation": """
for epoch in range(1):
    for x in batches:
        backward(x)
        count += 1
        if count % 2:
            continue
        optimizer.step(); optimizer.zero_grad()""",
    "epochs without a loader, and several steps on a batch": """
for epoch in range(1):
    for x in batches:
        for _ in range(3):
            learn(x)
        count += 1""",
    "updates by hand": """
for x in loader:
    backward(x, by_hand)
    with torch.no_grad():
        for p in by_hand.parameters():
            p -= 0.1 * p.grad; p.grad = None
    count += 1""",
    "one line, inside an except block": """
try:
    open("no checkpoint")
except FileNotFoundError:
    for x in loader: count += 1; learn(x); notes.append(count)""",
    "a try after the step": """
for x in loader:
    learn(x)
    try:
        count += 1
    except KeyboardInterrupt:
        break""",
    "a handler in the body": """
def train():
    global count
    while count < 40:
        try:
            learn(rows[count : count + 4]); count += 1
        except KeyboardInterrupt:
            globals()["handled"] = True
            raise
train()""",
}
QUICK = ("a counter at the top, and a metric", "updates by hand")


def stop_in(nb, place, loop):
    (place.folder / "pressed").unlink(missing_ok=True)
    nb.send(f"%%ddp\n{PATIENT_STOP}\nwaits = True\n{loop}")
    nb.wait(lambda result: "begun" in result.text)
    nb.interrupt()
    nb.wait(lambda result: "finishing_step" in result.notices)
    (place.folder / "pressed").touch()
    return nb.wait()


@pytest.mark.parametrize("name", [pytest.param(name, marks=[repeats_nccl] * (name not in QUICK)) for name in LOOPS])
def test_going_on_after_a_stop_equals_a_run_without_one(nb, shared_place, name):
    nb.ok(SET_UP + LOOPS[name])
    expected = nb.each("state()")
    nb.ok(SET_UP)
    assert stop_in(nb, shared_place, LOOPS[name]).remarks.keys() == {"stopped_on_step"}
    assert nb.each("3 <= count < 40, globals().pop('handled', False)") == [[True, "handler" in name]] * 2
    nb.ok(f"%%ddp{LOOPS[name]}")
    assert nb.each("state()") == expected


@repeats_nccl
def test_going_on_from_a_save_in_a_loop_equals_a_run_without_one(nb, shared_place):
    loop = "while count < last or goes_on():\n count += 1; learn(torch.randn(4, 4, device=device)); time.sleep(0.01)"
    nb.ok(f"""{SET_UP}{PATIENT_STOP}
def goes_on():
    dist.broadcast(flag := torch.tensor(int(not os.path.exists("saved")), device=device), 0)
    return flag.item()
last = 0""")
    nb.ok(f"%%ddp --background\n{loop}")
    nb.ok("%hpc_ddp save in-loop")
    (shared_place.folder / "saved").touch()
    nb.ok("%hpc_ddp wait")
    nb.ok(f"%%ddp\nlast = count + 3\n{loop}")
    expected = nb.each("state()")
    assert "saved_in_a_cell" in nb.ok("%hpc_ddp restore in-loop").remarks
    nb.ok(f"%%ddp\nlast = {expected[0][0]}\n{loop}")
    assert nb.each("state()") == expected


@repeats_nccl
def test_a_first_press_never_cuts_a_checkpoint(nb, shared_place):
    nb.ok(f"""{SET_UP}
from hpc_session.engine.training import step_boundary as _stop
_stop._TO_BEGIN = _stop._TO_GIVE_UP = 0.5
class Slow:
    def __reduce__(self):
        print("begun", flush=True)
        while not os.path.exists("enough"): time.sleep(0.01)
        return int, ()""")
    nb.send(
        "%%ddp\nfor x in loader:\n learn(x)\n if rank == 0: torch.save(Slow(), 'slow.pt')\n dist.barrier(); count += 1"
    )
    nb.wait(lambda result: "begun" in result.text)
    nb.interrupt()
    nb.wait(lambda result: "finishing_step" in result.notices)  # by now, a rank that waits for no save has given up
    (shared_place.folder / "enough").touch()
    nb.wait()
    assert nb.each("torch.load('slow.pt', weights_only=False)") == [0, 0]


@pytest.mark.gpu(needs=2)
def test_a_loop_of_graph_replays_stops_in_step(nb, shared_place):
    nb.ok(f"""%%ddp
{PATIENT_STOP}
stream, x = torch.cuda.Stream(), torch.full((2, 4), rank + 1.0, device=device)
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    model = DDP(torch.nn.Linear(4, 4).to(device)); optimizer = torch.optim.SGD(model.parameters(), 0.001)
    for _ in range(11):
        optimizer.zero_grad(); model(x).square().mean().backward(); optimizer.step()
torch.cuda.synchronize(); optimizer.zero_grad()
graph, count = torch.cuda.CUDAGraph(), 0
with torch.cuda.graph(graph):
    loss = model(x).square().mean(); loss.backward(); optimizer.step()""")
    result = nb.stop("%%ddp\nwhile True:\n graph.replay(); loss.item(); count += 1\n if count == 5: print('begun')")
    first, second = nb.each("count, model.module.weight.tolist()")
    assert first == second and result.remarks["stopped_on_step"]["step"] == first[0]
    nb.ok("%%ddp\ndel graph")
