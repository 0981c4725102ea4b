"""What becomes of training after a stop or a failure, where the soak's recipes don't go."""

import re

import pytest
from harness import needs_fsdp2

pytestmark = pytest.mark.both(needs=2)
MODEL = """%%ddp
import copy, os, threading, time
from torch import nn
torch.manual_seed(0)
def net(): return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
model = DDP(net())
optimizer = torch.optim.Adam(model.parameters(), 0.01)
torch.manual_seed(rank)
def loss(): return model(torch.randn(2, 4, device=device)).pow(2).mean()
def step():
    optimizer.zero_grad(); loss().backward(); optimizer.step()
def weights(of=None): return [p.double().pow(2).sum().item() for p in (of or model).parameters()]
def steps(of=None): return int(next(iter((of or optimizer).state.values()))["step"])
step(); step()
"""


@pytest.fixture(scope="module")
def shared_ranks(shared_place, backend):
    kernel = shared_place.kernel()
    kernel.ok(backend.start(2))
    return kernel


@pytest.fixture(autouse=True)
def model(nb):
    nb.ok("%%ddp\nfor name in [n for n, v in globals().items() if isinstance(v, torch.nn.Module)]: del globals()[name]")
    nb.ok(MODEL)


def same(nb, expression):
    first, second = nb.each(expression)
    return first == second


def notices(result):
    return str(result.of("display_data", "update_display_data"))


# The stop button


def test_a_long_step_is_announced_and_finished_with_the_rest_of_its_loop(nb):
    result = nb.stop("""%%ddp
done = 0
while True:
    optimizer.zero_grad(); loss().backward()
    if done == 2: print('begun')
    time.sleep(0.8 if done < 2 else 1.8); optimizer.step(); done += 1""")
    assert "Finishing step 5; press again to stop now." in notices(result)
    assert result.error.splitlines()[1:] == ["Training stopped after step 5 on every rank, and can go on from there."]
    assert nb.each("(done, steps())") == [[3, 5]] * 2


def test_a_second_press_stops_at_once_and_still_lets_the_clean_up_finish(nb):
    nb.send("""%%ddp
try:
    for pause in (1.5, 1.5, 600):
        step(); print('begun' * (pause > 2)); time.sleep(pause)
except KeyboardInterrupt:
    time.sleep(4.5); saved = steps()""")
    nb.wait(lambda result: "begun" in result.text)
    nb.interrupt()
    nb.wait(lambda result: "Finishing step 6" in result.text)
    nb.interrupt()
    assert "could not" not in nb.wait().error
    assert nb.each("saved") == [5, 5]


def test_two_optimizers_land_at_the_end_of_their_round_also_when_compiled(nb):
    nb.ok("""%%ddp
critic = DDP(net()); second = torch.optim.Adam(critic.parameters())
compiled = torch.compile(model, backend="eager")
counts = torch._dynamo.utils.counters["frames"]
def both():
    optimizer.zero_grad(); compiled(torch.ones(2, 4, device=device)).sum().backward(); optimizer.step()
    time.sleep(0.1)
    second.zero_grad(); critic(torch.ones(2, 4, device=device)).sum().backward(); second.step()
both(); frames = counts["total"]""")
    result = nb.stop("%%ddp\nboth(); print('begun')\nwhile True: both()")
    assert "Training stopped after" in result.error
    assert result.lines == ["[0-1] begun"]
    assert nb.each("(steps() - steps(second), counts['total'] - frames)") == [[2, 0]] * 2


@pytest.mark.packages("accelerate")
def test_a_stop_waits_for_the_scheduler_and_keeps_accelerates_batches_whole(nb):
    nb.ok("%%ddp\nscheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1000)")
    nb.stop("%%ddp\nwhile True: step(); loss().item(); scheduler.step(); steps() == 5 and print('begun')")
    assert nb.each("steps() - scheduler.last_epoch") == [2, 2]
    nb.ok("""%%ddp
accelerator = __import__("accelerate").Accelerator(gradient_accumulation_steps=3)
model = net()
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
def batch():
    with accelerator.accumulate(model): accelerator.backward(loss()); optimizer.step(); optimizer.zero_grad()""")
    nb.stop("%%ddp\nbatch(); print('begun')\nwhile True: batch()")
    assert nb.each("accelerator.step - 3 * steps()") == [0, 0]
    nb.fails("%%ddp\nbatch(); assert rank; batch(); batch()")
    assert nb.each("accelerator.step % 3") == [0, 0]


def test_watching_the_steps_keeps_no_tensor_alive(nb):
    nb.ok("""%%ddp
import gc, weakref
def step_with_output():
    output = model(torch.ones(2, 4, device=device)); output.sum().backward(); optimizer.step()
    time.sleep(1.5 * (len(outputs) == 1))  # long enough for the side thread to look closely
    return weakref.ref(output)
gc.disable(); outputs = []
for _ in range(3): outputs.append(step_with_output())
alive = [output() is not None for output in outputs]; gc.enable()""")
    assert nb.each("alive") == [[False] * 3] * 2


# Repair


def test_a_forward_pass_waits_for_its_backward_pass_through_any_unrelated_failure(nb):
    nb.ok("%%ddp\noptimizer.zero_grad(); waiting = loss()")
    nb.fails("%%ddp\nprnt(waiting)")
    assert "connected again" in nb.fails("%%ddp\nassert rank\ndist.barrier()")
    nb.ok("%%ddp\nwaiting.backward()")
    assert same(nb, "model.module[0].weight.grad.tolist()")


def test_a_repair_leaves_what_differs_on_purpose(nb):
    nb.ok("""%%ddp
module = net()
module.mask = nn.Parameter(torch.full([4], float("-inf") * (1 - 2 * rank), device=device), requires_grad=False)
module.tiny = nn.Parameter(torch.full([4], rank).to(device, torch.float8_e4m3fn), requires_grad=False)
module.register_buffer("seen", torch.full([1], rank, device=device))
DDP._set_params_and_buffers_to_ignore_for_model(module, ["mask", "tiny", "seen"])
model, head = DDP(module), nn.Linear(1, 3).to(device)
optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()], 0.01)
def loss(): return head(model(torch.randn(2, 4, device=device))).pow(2).mean()
def own(): return str([weights(head), optimizer.state[head.bias], module.mask, module.tiny, module.seen])
step()""")
    error = nb.fails(
        "%%ddp\noptimizer.zero_grad(); loss().backward()\nif rank == 1: before = own(); 1 / 0\noptimizer.step()"
    )
    assert "were copied from rank 0" in error
    assert "also trains parameters outside DDP. Those were left alone, so on rank 1 they have missed step 2" in error
    assert nb.each("rank == 0 or own() == before") == [True, True]
    assert same(nb, "module[0].weight.tolist(), optimizer.state[module[0].weight]['exp_avg'].tolist()")


@pytest.mark.parametrize(
    ("cell", "reason", "source"),
    [
        ("with model.no_sync(): step(); loss().backward()\nassert rank != 1\noptimizer.step()", "differ on purpose", 0),
        ("with model.no_sync(): loss().backward()\nassert rank != 1\noptimizer.step()", "no rank is known", 0),
        ("(loss() * float('nan') if rank else loss()).backward()\nassert rank != 1\noptimizer.step()", "NaN", 1),
        ("loss().backward()\nassert rank != 1\noptimizer.step(); model.module[0].bias.data += 1", "no rank is", 0),
        ("loss().backward()\nif rank == 0: model.module[0].weight.data.zero_(); 1 / 0\noptimizer.step()", "purpose", 1),
    ],
    ids=["local steps", "unreduced", "only the failed rank is finite", "changed since", "updated by hand"],
)
def test_nothing_is_copied_from_a_rank_that_is_not_known_to_be_right(nb, cell, reason, source):
    error = nb.fails(f"%%ddp\ntry:\n    {cell.replace(chr(10), chr(10) + '    ')}\nfinally: left = weights()")
    assert re.search(f"model and optimizer differ among the ranks.*Nothing was copied, since .*{reason}", error), error
    assert nb.each("str(left) == str(weights())") == [True, True]
    nb.ok(command := re.search("`(.*sync.*)`", error)[1])
    assert command == f"%hpc_ddp sync model optimizer --from {source}"
    nb.ok("%%ddp\nstep()")
    assert same(nb, "weights()")


def test_a_first_step_is_copied_with_its_layout_past_an_average_of_one_rank_and_a_lazy_module(nb):
    nb.ok("""%%ddp
model, lazy = DDP(nn.Conv2d(3, 2, 3).to(device, memory_format=torch.channels_last)), nn.LazyLinear(3)
optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
average = torch.optim.swa_utils.AveragedModel(model.module)
for _ in range(5 * (rank == 0)): average.update_parameters(model.module)
def loss(): return model(torch.randn(2, 3, 4, 4, device=device)).pow(2).mean()""")
    error = nb.fails("%%ddp\nloss().backward()\nassert rank\noptimizer.step()")
    assert "model and optimizer were copied from rank 1" in error
    assert "could not" not in error
    assert nb.each("int(average.n_averaged)") == [5, 0]
    nb.ok("%%ddp\nstep(); step()")
    assert same(nb, "weights(), optimizer.state[model.module.weight]['exp_avg'].stride()")


def test_weights_that_are_updated_by_hand_never_take_in_an_aborted_gradient(nb):
    nb.ok("%%ddp\nmodel = DDP(net())\nfor _ in range(12): loss().backward()\nbefore = weights()")
    nb.fails("%%ddp\nwaiting = loss(); assert rank; waiting.backward()\nfor p in model.parameters(): p.data -= p.grad")
    assert nb.each("weights() == before") == [True, True]


def test_counters_and_a_hand_made_average_are_named_and_left(nb):
    error = nb.fails("""%%ddp
seed, done, progress, average = rank, 0, {"tokens": 0}, copy.deepcopy(model.module)
while True:
    optimizer.zero_grad(); loss().backward()
    assert (rank, done) != (1, 2)
    optimizer.step(); done += 1; progress["tokens"] += 8
    for mean, weight in zip(average.parameters(), model.parameters()): mean.data.lerp_(weight, 0.5)""")
    assert "done (3 on rank 0, but 2 on rank 1); progress.tokens (24 on rank 0, but 16 on rank 1); average." in error
    assert nb.each("done") == [3, 2]
    nb.ok(re.search("`(.*sync.*)`", error)[1])
    assert same(nb, "done, progress, weights(average), weights()")


@pytest.mark.parametrize(("wait", "source"), [("pass", "1"), ("dist.barrier()", "RANK")])
def test_a_counter_is_not_taken_from_a_rank_that_left_the_loop_before_it_counted(nb, wait, source):
    nb.ok("%%ddp\ndone = 2 + rank")  # as if the cell had failed like this before
    error = nb.fails(f"""%%ddp
done = 0
while True:
    step()
    if (rank, done) == (0, 2): break
    done += 1
    {wait}""")
    assert "done (2 on rank 0, but 3 on rank 1)" in error
    assert re.findall("sync done --from (.*)`", error) == [source]


def test_a_rate_a_teacher_and_an_average_in_a_dict_are_named_but_no_loss_or_idle_model(nb):
    error = nb.fails("""%%ddp
student, teacher, idle, rate, total = net(), net().requires_grad_(False), net(), 0.5, 0.0
student[1].teacher = teacher
model = DDP(student); optimizer = torch.optim.SGD(model.parameters(), 0.1)
average = {name: weight.clone() for name, weight in student.state_dict().items()}
del student, teacher
for turn in "abcd":
    (last := loss()).backward(); total += last.item()
    assert (rank, turn) != (1, "c")
    optimizer.step(); rate /= 2
    for mean in (*average.values(), *model.module[1].teacher.parameters()): mean.data += 1""")
    assert sorted(re.search("`%hpc_ddp sync (.*) --from 0`", error)[1].split()) == ["average", "model", "rate"]


@pytest.mark.parametrize(
    ("wrap", "last", "expected"),
    [
        ("DDP", 9, "were copied from rank 0"),
        ("DDP", 2, "rank 0 finished step 3; rank 1 finished step 2.*\n.*sync model --from 0"),
        pytest.param("shard", 9, "not on the same step", marks=needs_fsdp2),
        pytest.param("shard", 2, "not on the same step", marks=needs_fsdp2),
    ],
)
def test_an_optimizer_inside_a_function_is_repaired_or_named(nb, wrap, last, expected):
    error = nb.fails(f"""%%ddp
def shard(module):
    from torch.distributed.fsdp import fully_shard
    return fully_shard(module, mesh=torch.distributed.init_device_mesh(device.type, (2,)))
model = {wrap}(net())
def train():
    own = torch.optim.Adam(model.parameters())
    for turn in range({last} + 1): loss().backward(); assert (rank, turn) != (1, 2); own.step()
train()""")
    assert re.search(expected, error), error


def test_state_that_a_copy_would_miss_is_named(nb):
    nb.ok("""%%ddp
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
model = DDP(net())
model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=50), power.powerSGD_hook)
optimizer = torch.optim.Adam(model.parameters())
optimizer.slow = [weight.detach().clone() for weight in model.parameters()]""")
    error = nb.fails("%%ddp\nstep(); loss().backward(); assert rank != 1; optimizer.step(); step()")
    assert "Nothing was copied, since the optimizer keeps state of its own kind. Load a checkpoint." in error
    assert "hook of the DDP model around Sequential has seen more iterations" in error
    assert "which sync can't copy" in nb.fails("%hpc_ddp sync optimizer")


def test_a_scheduler_that_all_ranks_have_left_behind_is_named(nb):
    nb.ok("%%ddp\nscheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)")
    error = nb.fails("%%ddp\nfor i in range(9): step(); assert i != 3; scheduler.step()")
    assert "scheduler has not yet followed step 6" in error


@pytest.mark.parametrize("iteration", [0, 1, 2])
def test_a_static_graph_and_its_hook_survive_a_failure_in_an_early_iteration(nb, iteration):
    nb.ok("""%%ddp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
model, calls = DDP(net(), static_graph=True), []
model.register_comm_hook(dist.group.WORLD, lambda group, bucket: calls.append(1) or allreduce_hook(group, bucket))
optimizer = torch.optim.Adam(model.parameters(), 0.01)""")
    nb.fails(
        f"%%ddp\nfor i in range(5):\n    waiting = loss(); assert (rank, i) != (1, {iteration}); waiting.backward()"
    )
    assert nb.ok("%%ddp\ncalls.clear()\nfor _ in range(4): step()").text == ""
    assert same(nb, "weights()")
    assert nb.each("len(calls)") == [4, 4]


def test_every_kind_of_handle_works_after_a_new_group(nb):
    nb.ok("""%%ddp
import collections, dataclasses, functools
world, pair = dist.group.WORLD, dist.new_group([0, 1], use_local_synchronization=True)
alone, dropped = dist.new_group([1]), dist.new_group()
dist.destroy_process_group(dropped)
@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    group: object
    shared = pair
def enclosed(group): return lambda: group
def by_default(group=pair): return group
Slotted.shared
held = Slotted(pair), {"a": (1, (pair,))}, {pair: 1}, {pair}, enclosed(world), functools.partial(lambda g: g, pair)
named = collections.namedtuple("Named", "group")(pair)
def total(group):
    x = torch.ones(1, device=device); dist.all_reduce(x, group=group); return x.item()""")
    for _ in range(2):
        assert "connected again" in nb.fails("%%ddp\nassert rank\ntotal(pair)")
    handles = "world, held[0].group, Slotted.shared, held[1]['a'][1][0], *held[2], *held[3], held[4](), held[5]()"
    assert nb.each(f"[total(each) for each in ({handles}, by_default(), named.group)]") == [[2] * 10] * 2
    assert nb.each("(rank and total(alone), total(dist.new_group()))") == [[0, 2], [1, 2]]
    nb.ok("%%ddp\ndist.destroy_process_group()")


# Background threads


@pytest.mark.torch("2.8", "gloo doesn't record which thread made a call")
def test_a_slow_async_save_is_no_deadlock_and_outlives_a_typo(nb, shared_place):
    result = nb.ok("""%%ddp
import torch.distributed.checkpoint as dcp
class Slow(dcp.FileSystemWriter):
    def write_data(self, *arguments):
        while rank == 1 and not os.path.exists("written"): time.sleep(0.05)
        return super().write_data(*arguments)
saving = dcp.async_save({f"w{rank}": torch.ones(9)}, storage_writer=Slow("saved"))
time.sleep(3 * (rank == 0))""")
    assert result.text == ""
    assert "connected again" not in nb.fails("%%ddp\nprnt(1)")
    (shared_place.folder / "written").touch()
    assert nb.ok("%%ddp\nsaving.result();").text == ""
    assert (shared_place.folder / "saved/.metadata").exists()


def test_a_new_group_says_that_it_has_cut_a_thread_off(nb):
    nb.ok("""%%ddp
end = threading.Event()
def later():
    end.wait()
    if rank < 0: dist.barrier()
threading.Thread(target=later).start()""")
    assert (
        "A background thread was using"
        in nb.stop("%%ddp\nprint('begun'); dist.barrier() if rank else time.sleep(99)").error
    )
    nb.ok("%%ddp\nend.set()")


def test_a_thread_may_answer_a_collective_but_an_unrelated_one_hides_no_deadlock(nb):
    nb.ok("""%%ddp
def later(): time.sleep(3); dist.all_reduce(torch.ones(1))
threading.Thread(target=later).start() if rank else dist.all_reduce(torch.ones(1))""")
    nb.ok("%%ddp\nend = threading.Event(); threading.Thread(target=lambda: end.wait() or end.recv()).start()")
    assert "rank 1 finished the cell without it" in nb.fails("%%ddp\nif rank == 0: dist.barrier()")
    nb.ok("%%ddp\nend.set()")


# The drift watch


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("model.module(torch.randn(2, 4, device=device)).sum().backward(); optimizer.step()", "never reduced"),
        ("optimizer.param_groups[0]['lr'] = 0.01 * (1 + rank); step()", "the learning rate differs by rank"),
        ("model.module[0].bias.data += rank; step()", "before the cell's first step"),
        ("loss().backward(); model.module[2].bias.grad += rank; optimizer.step()", "their gradients were reduced"),
        ("loss().backward(); model.module[2].bias.data -= torch.rand(1, device=device)", "their gradients were"),
    ],
    ids=["module", "rate", "loaded", "noise", "no optimizer"],
)
def test_drift_is_told_once_with_its_cause(nb, cell, cause):
    shown = "".join(nb.ok(f"%%ddp\n{code}").text for code in (cell, "time.sleep(0.3); step()", "step()"))
    assert shown.count("The replicas of model have drifted apart") == 1
    assert cause in shown


def test_a_sweep_and_a_join_are_no_drift_and_the_watch_goes_on_afterwards(nb):
    result = nb.ok("""%%ddp
for trial in range(4):
    model = DDP(net())
    for rate in (0.1, 0.01):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(3): step(); time.sleep(0.02)
with model.join():
    for _ in range(2 + 2 * rank): step()""")
    assert result.text + nb.ok("%%ddp\ntime.sleep(0.3); step()").text == ""
    assert "drifted" in nb.ok("%%ddp\nmodel.module[0].bias.data += rank; step(); time.sleep(0.3)").text


def test_drift_is_told_while_the_cell_runs_unless_it_is_silenced(nb):
    loop = "%%ddp\noptimizer.param_groups[0]['lr'] = 0.01 * (1 + rank)\n"
    assert nb.ok(f"{loop}model.hpc_ddp_watch = False\nfor _ in range(20): step()").text == ""
    nb.send(f"{loop}model.hpc_ddp_watch = True\nwhile True: step()")
    nb.wait(lambda result: "drifted apart" in result.text)
    nb.interrupt()
    nb.wait()


# compare and sync


def test_compare_says_where_variables_differ(nb):
    nb.ok("""%%ddp
import collections, types, numpy
epoch, swapped, normed = rank, torch.tensor([1.0, 2.0], device=device).roll(rank), nn.BatchNorm1d(1)
normed.running_mean += rank
model.module[2].bias.data += rank
nested = types.SimpleNamespace(a={"b", "c"}, d=collections.OrderedDict(e=numpy.ones(3), f=torch.ones(2, device=device)))
odd, lock = copy.deepcopy(nested), threading.Lock()
odd.d["f"][1] = rank
keys, empty = {1: rank, "1": 0}, {"a": []} if rank else {}
if rank == 0: lonely = 1""")
    usual = nb.ok("%hpc_ddp compare").lines
    assert {
        "model differs on every rank, in 2.bias.",
        "optimizer is equal on all ranks.",
        "epoch differs: 0 on rank 0, 1 on rank 1.",
        "lonely differs: rank 1 has no such variable.",
        "normed has equal parameters. Its buffers differ on every rank, in running_mean, as running statistics "
        "usually do.",
    } <= set(usual), usual
    assert not any(line.startswith("rank ") for line in usual)
    nb.ok("import hpc_session; found = hpc_session.current().compare('swapped', 'nested', 'odd', 'lock', 'odd.a')")
    assert "odd differs on every rank, in d.f." in nb.result.lines
    assert nb.value("found") == {"swapped": False, "nested": True, "odd": False, "lock": None, "odd.a": True}
    assert all("differs" in line for line in nb.ok("%hpc_ddp compare keys empty").lines)
    assert "No rank has a variable modle" in nb.fails("%hpc_ddp compare modle")


def test_sync_copies_in_place_or_changes_nothing(nb):
    nb.ok("""%%ddp
model.hpc_ddp_watch = False
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
for _ in range(rank * 2):
    model.module(torch.ones(4, device=device)).sum().backward(); optimizer.step(); scheduler.step()
table = alias = torch.full([2, 3], float(rank), device=device).t()
nets, spread = {"a": model}, torch.full([1], 1.0 + rank, device=device).expand(40)
history, wide, lock = [rank] * (1 + rank), nn.Linear(1, 1 + rank), threading.Lock()
if rank == 1: only, best = {"x": torch.ones(40, device=device)}, net()""")
    expected = nb.each("weights(), steps(), optimizer.param_groups[0]['lr'], scheduler.last_epoch")[1]
    for words, problem in [
        ("history wide --from 1", "Nothing was copied: on rank 0, wide is built differently"),
        ("history lock --from 1", "Nothing was copied: on rank 1, it can't be pickled"),
        ("best --from 1", "best is missing, or of another kind, on rank 0"),
        ("nets", "nets holds a model, an optimizer or the like, at a"),
        ("only", "Rank 0 has no variable only"),
        ("rank", "Each rank has its own rank"),
        ("table --from 0-1", "takes one rank"),
    ]:
        assert problem in nb.fails(f"%hpc_ddp sync {words}")
    assert nb.each("history") == [[0], [1, 1]]
    nb.ok("%hpc_ddp sync model optimizer scheduler table history only spread --from 1")
    assert nb.each("spread.sum().item()") == [80, 80]
    assert nb.each("weights(), steps(), optimizer.param_groups[0]['lr'], scheduler.last_epoch") == [expected] * 2
    assert (
        nb.each("alias.sum().item(), history, only['x'].sum().item(), only['x'].device == device")
        == [[6, [1, 1], 40, True]] * 2
    )
    nb.ok("%%ddp\nstep()")
    assert same(nb, "weights()")


# A death


@needs_fsdp2
def test_survivors_are_told_which_state_is_whole_and_shards_are_never_synced(nb):
    nb.ok("""%%ddp
from torch.distributed.fsdp import fully_shard
sharded = fully_shard(net(), mesh=torch.distributed.init_device_mesh(device.type, (2,)))
partial = torch.optim.Adam(sharded.parameters())
sharded(torch.ones(4, device=device)).sum().backward(); partial.step()""")
    assert "sharded is sharded, and shards can't be compared" in nb.ok("%hpc_ddp compare sharded").text
    assert "partial is sharded, so no rank has a copy" in nb.fails("%hpc_ddp sync partial")
    error = nb.fails("%%ddp\nstep(); left = weights()\nif rank == 1: os.kill(os.getpid(), 9)\nstep()")
    assert "Of optimizer and its weights, each holds a whole replica: rank 0 finished step 3." in error
    assert re.search("Of partial and its weights, each rank holds only its own part.*earlier checkpoint", error)
    assert nb.ok("%%ddp --ranks 0\nprint(left == weights())").lines == ["[0] True"]
