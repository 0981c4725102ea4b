"""Planted causes of slowness are named with their ranks, and times agree with what was planted."""

import json
import re

import planted
import pytest
from harness import needs_fsdp2, until

from hpc_session.client.commands import profiling

pytestmark = pytest.mark.both(needs=2)


@pytest.fixture(scope="module")
def nb(shared_place, backend):
    kernel = shared_place.kernel()
    kernel.ok(backend.start(2))
    kernel.ok(planted.SETUP)
    return kernel


@pytest.mark.parametrize("name", planted.CAUSES)
def test_a_planted_cause_is_named_live_and_in_the_summary(nb, backend, name):
    if name in planted.NEEDS_GPUS and not backend.on_gpu:
        pytest.skip("CPU ranks belong on the CPU")
    seen, ended = planted.watch(nb, planted.CAUSES[name][0], planted.has_lasted, 60)
    assert planted.findings(seen[-1:]) == [planted.expected(name, 2)], seen[-1]
    (finding,) = seen[-1]["findings"]
    assert seen[-1]["level"] == "warning"
    assert ("if rank == 0" in finding["hint"]) == (name == "work on rank 0 alone")
    assert ("waits for a disk" in finding["hint"]) == ("loader" in name)
    assert ("holds the others up" in finding["text"]) == (name == "a slow loader on one rank")
    assert finding["text"][:12] in ended.views("line")[-1]["text/plain"]
    assert nb.status()["findings"] == []


@pytest.mark.parametrize("name", [pytest.param(n, marks=[needs_fsdp2] * (n == "FSDP2")) for n in planted.HEALTHY])
@pytest.mark.packages("lightning", "transformers")
def test_healthy_training_raises_nothing(nb, name):
    seen, _ = planted.watch(nb, planted.HEALTHY[name], planted.has_trained_for(7), 150)
    training = [snapshot for snapshot in seen if snapshot["steps_per_second"]]
    assert (len(training) >= 14, planted.findings(training[2:])) == (True, [])


def test_cpu_ranks_that_take_steps_are_active_however_little_cpu_they_get(nb, backend):
    if backend.on_gpu:
        pytest.skip("a GPU is judged by its own load")
    seen, _ = planted.watch(nb, "train(0, after=lambda: time.sleep(0.6))", planted.has_trained_for(5))
    assert seen[-1]["verdict"] == "All 2 CPU ranks active"


def test_the_saved_monitor_shows_the_ranks_at_work_and_not_just_after(nb):
    nb.ok("%hpc_ddp monitor")
    cell = nb.ok("%%ddp\nwork(4); torch.ones(1, device=device).item(); time.sleep(4)")
    saved = cell.views("monitor")[-1]["text/plain"]
    rows = re.findall(r"(?m)^[01] .* (\d+)% .* (\w+)$", saved)
    assert [(int(load) > 0, activity) for load, activity in rows] == [(True, "working")] * 2, saved


def test_a_long_cell_has_a_live_line_and_then_a_summary_and_a_short_one_has_none(nb):
    assert nb.ok("%%ddp\npass").views("line") == []
    result = nb.ok("%%ddp\nfrom IPython.display import clear_output\ntrain(0.15, delay=0.05, steps=25)")
    first, *_, last = result.views("line")
    assert re.search(r"active · [\d.]+ steps/s", first["text/plain"])
    assert (first["text/html"].count("<i "), "Not live" in first["text/html"]) == (4, True)
    rate = re.fullmatch(r"✓ Finished in \d+ s, with all 2 .* active · ([\d.]+) steps/s", last["text/plain"])[1]
    assert 2.5 < float(rate) <= 5.1
    assert "Not live" not in last["text/html"]
    rows = [row for row in nb.value("__import__('hpc_session').current().history()") if row["steps_per_second"]]
    # Only the latest cover enough steps that a pause of the machine doesn't decide them.
    assert [0.1 < row["data_share"] < row["compute_share"] for row in rows[-2:]] == [True, True], rows
    cleared = nb.ok("%%ddp\ntrain(0.2, steps=25, after=lambda: (clear_output(wait=True), print('step')))").messages
    kinds = [m["msg_type"] for m in cleared if m["msg_type"] in ("clear_output", "stream", "display_data")]
    assert kinds[-3:] == ["clear_output", "stream", "display_data"]


@pytest.mark.gpu(needs=2)
def test_a_loader_whose_wait_the_gpu_hides_is_no_finding_and_nothing_waits_for_the_gpu(nb):
    hidden = """ahead = []
for batch in torch.utils.data.DataLoader(Samples(0.15)):
    work(0.2); ahead.append(torch.cuda.current_stream().record_event())
    while len(ahead) > 2: ahead.pop(0).synchronize()"""
    seen, _ = planted.watch(nb, hidden, lambda seen: len(seen) > 14)
    assert (planted.findings(seen), seen[-1]["ranks"][0]["data_share"] < 0.15) == ([], True)
    nb.ok("""%%ddp
model, x = DDP(torch.nn.Linear(8, 1).to(device)), torch.ones(8, device=device)
for _ in range(12): model(x).sum().backward()  # DDP itself synchronizes in its first ten
optimizer = torch.optim.SGD(model.parameters(), 0.1); torch.cuda.synchronize()""")
    nb.ok("""%%ddp
work(5); busy = torch.cuda.current_stream().record_event()
for _ in torch.utils.data.DataLoader(range(3)): model(x).sum().backward(); dist.all_reduce(x)
assert not busy.query()""")
    nb.ok("%%ddp\ntorch.cuda.synchronize()")


def test_a_profile_names_the_rank_and_the_line_and_its_trace_is_aligned(nb, shared_place, backend):
    cell = "%%ddp --profile --trace all.json\ntrain(0.02, delay=0.2 * rank, steps=10)"
    result = nb.ok(cell)
    text = result.displays[-1]["text/plain"]
    assert re.match(r"▲ Rank 1 waits for data \d+% of the time, and holds the others up", text), text
    assert re.search(r"% +rank 1 +cell \d+, line 11 +time.sleep\(self.delay\)", text), text
    assert "USDT" not in result.raw
    events = json.loads((shared_place.folder / "all.json").read_text())["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    steps = [
        sorted(
            e["ts"] + e["dur"]
            for e in events
            if e["name"].startswith("Optimizer.step") and f"rank {n} " in names[e["pid"]]
        )[-10:]
        for n in range(2)
    ]
    assert sorted(abs(first - second) for first, second in zip(*steps, strict=True))[5] < 60_000  # microseconds
    assert len(steps[0]) == 10
    assert "name a .json" in nb.fails("%%ddp --trace nowhere/a.json\nnever = 1")
    assert "Computing" in nb.run("%%ddp --profile\nwork(0.1); 1 / 0").displays[-1]["text/html"]


def test_profile_samples_a_running_cell_from_the_shell(nb, shared_place):
    assert "No cell is running" in nb.fails("%hpc_ddp profile")
    nb.ok("%%ddp --background\ntrain(0.2 if rank else 0.02)")
    until(lambda: nb.status()["steps_per_second"])
    said = shared_place.shell("profile", "--seconds", "2", "--trace", "part.json.gz")
    assert "expected a number of seconds" in nb.fails("%hpc_ddp profile --seconds soon")
    nb.run("%hpc_ddp interrupt\n%hpc_ddp wait")
    assert said.startswith("▲ Rank 1 is slow"), said
    assert "a trace of ranks 0, 1" in said


@pytest.mark.packages("matplotlib")
def test_plot_draws_the_history(nb):
    nb.ok("%%ddp\ntrain(steps=12)")
    result = nb.ok("import hpc_session; axes = hpc_session.current().plot()")
    assert "image/png" in result.displays[0]
    drawn = nb.value("[[a.get_ylabel(), len(a.lines)] for a in axes]")
    assert ["steps a second", 2] in drawn


def test_a_trace_is_moved_by_the_difference_between_the_hosts_clocks(nb):
    nb.ok("""%%ddp
import types; from hpc_session.engine.training.timing import cell_profiler as clocks
clocks.time = types.SimpleNamespace(**vars(time) | {"time_ns": lambda: time.time_ns() + 7 * 10**9 * rank})""")
    nb.ok("""import hpc_session; from hpc_session.client.commands import profiling
from hpc_session.protocol import rank_link
record = hpc_session.current()._attachment.record
ahead = profiling._ask(record, rank_link.CompareClocks([0, 1], 'once'), [0, 1], int)""")
    assert nb.value("list(ahead.values())") == [0, pytest.approx(7e9, abs=2e7)]
    event = {"ph": "X", "name": "step", "pid": 5, "tid": 5, "ts": 7_000_010.0}
    first, second = (list(profiling.relabelled([event], rank, "node", -7e6 * rank))[-1] for rank in range(2))
    assert (first["pid"] != second["pid"], first["tid"] != second["tid"], second["ts"]) == (True, True, 10)


@pytest.mark.gpu(needs=2)
def test_waits_that_are_too_many_to_time_are_estimated(nb):
    loop = "for _ in torch.utils.data.DataLoader(Samples(0.012)): work(0.004); torch.cuda.synchronize()"
    seen, _ = planted.watch(nb, loop, lambda seen: len(seen) > 12)
    assert all(0.5 < rank["data_share"] < 0.85 for rank in seen[-1]["ranks"]), seen[-1]


@pytest.mark.both(needs=2)
def test_a_wait_inside_reentrant_checkpointing_is_a_wait(nb):
    loop = """from torch.utils.checkpoint import checkpoint
class Adapted(torch.nn.Linear):
    def forward(self, x): return checkpoint(super().forward, x.requires_grad_(), use_reentrant=True)
adapted = DDP(Adapted(4, 4).to(device)); stepper = torch.optim.SGD(adapted.parameters(), 0.1)
while True:
    __import__('time').sleep(0.1 * (rank == 1))
    adapted(torch.ones(4, device=device)).sum().backward(); stepper.step(); adapted.module.bias[0].item()"""
    seen, _ = planted.watch(nb, loop, lambda seen: (seen[-1]["ranks"][0]["wait_share"] or 0) > 0.6)
    assert seen[-1]["ranks"][0]["wait_share"] > 0.6


def test_a_trace_makes_way_for_the_cells_own_profiler(nb):
    own = "with torch.profiler.profile() as own: torch.ones(3, device=device).sum()"
    assert "a torch profiler of its own" in nb.fails(f"%%ddp --profile --trace own.json\n{own}")
    assert all(nb.each("any(event.name == 'aten::sum' for event in own.events())"))


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ("pause(2 * (rank == 0)); dist.barrier()", "", "The others wait for rank 0 before the first step"),
        ("", "pause(2 * (rank == 0))", "The cell goes on with rank 0 alone"),
    ],
)
def test_what_one_rank_does_before_or_after_training_is_not_blamed_on_the_loop(nb, before, after, verdict):
    nb.ok("%%ddp\nfrom time import sleep as pause\nsmall = DDP(torch.nn.Linear(4, 4).to(device))")
    nb.ok("%%ddp\nstepper = torch.optim.SGD(small.parameters(), 0.1)")
    loop = "for _ in range(10): pause(0.02); small(torch.ones(4, device=device)).cpu().sum().backward(); stepper.step()"
    assert verdict in nb.ok(f"%%ddp --profile\n{before}\n{loop}\n{after}").text
