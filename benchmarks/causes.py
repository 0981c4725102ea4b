"""How reliably the monitor names planted causes of slowness, how near its figures are, and what its timing costs.

These need a quiet machine, so no test asserts them. CAUSES_RUNS changes the number of runs.
"""

import os

import planted

from benchmarks.measure import head, new_place, row
from benchmarks.workloads import machine

RUNS = int(os.environ.get("CAUSES_RUNS", "20"))
HEALTHY = {
    "DDP": "train()",
    "FSDP2": """from torch.distributed.fsdp import fully_shard
train(0.3, wrap=lambda net: [fully_shard(part) for part in (net.first, net.second, net)][-1])""",
    "Lightning": """import lightning
class Lit(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = Net(0.15)
    def training_step(self, batch): return self.net(**batch)['loss']
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.01)
trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Lit(), torch.utils.data.DataLoader(Samples()))""",
    "Trainer": """import transformers
arguments = transformers.TrainingArguments('out', save_strategy='no', report_to='none')
transformers.Trainer(Net(0.15), arguments, train_dataset=Samples()).train()""",
}
HEALTHY_ON_GPUS = {
    "loader that the GPU hides": """ahead = []
def keep_two_ahead():
    ahead.append(torch.cuda.current_stream().record_event())
    while len(ahead) > 2: ahead.pop(0).synchronize()
for batch in torch.utils.data.DataLoader(Samples(0.15)): work(0.2); keep_two_ahead()"""
}
# The seconds of work and of waiting for data in a step. On a GPU, the second has too many waits to time them all.
PACES = [(0.15, 0.05), (0.004, 0.012)]
# A whole step varies by far more than 1%, so the meter's own calls are timed.
COST = """%%ddp
import gc, statistics, time
from hpc_session.engine.training.timing.step_meter import StepMeter
(meter,) = [each for each in gc.get_objects() if type(each) is StepMeter]
model = DDP(torch.nn.Linear(8, 2).to(device)); optimizer = torch.optim.SGD(model.parameters(), 0.01)
batches = iter(torch.utils.data.DataLoader(range(10**6)))
x = torch.ones(8, device=device); loss = model(x).sum(); loss.backward(); optimizer.step()
def own_work():
    # All that the meter does for one step: a batch, a backward pass, one more collective, and the step.
    meter._loading(lambda _: None, batches)
    meter._steps.root = loss; meter.before_backward(); hooked.append(bool(meter._hook))
    if meter._hook: meter._mark()
    meter.leave_backward()
    meter._communicating(lambda: None); meter.after_step(optimizer)
def timed(action, times):
    began = time.perf_counter(); [action() for _ in range(times)]
    return (time.perf_counter() - began) / times
def with_hook():
    y = (leaf * 2).sum(); hook = y.grad_fn.register_prehook(meter._queue_mark); y.backward(); hook.remove()
leaf, spans, hooked = torch.ones(1, requires_grad=True, device=device), [], []
for _ in range(600):
    time.sleep(0.02)  # a step of 20 ms, after which the caches are cold
    spans.append(timed(own_work, 1))
meter._is_on = False
hooks = [timed(with_hook, 20) - timed(lambda: (leaf * 2).sum().backward(), 20) for _ in range(100)]
meter._is_on = True
per_step = statistics.mean(sorted(spans)[:-6]) + statistics.mean(hooked) * statistics.median(hooks)
per_read = statistics.median(timed(meter.read, 1) for _ in range(100))
"""


def _session(place):
    kernel, backend = place.kernel(USE_HUB_KERNELS="NO"), machine().backend
    kernel.ok(f"%hpc_ddp start {'--scheduler local --gpus' if backend == 'nccl' else '--cpu-ranks'} 2")
    return kernel, backend


def main():
    with new_place() as place:
        kernel, backend = _session(place)
        kernel.ok(planted.SETUP)
        head(f"2 ranks over {backend}", "right", "otherwise")
        for name, (code, *_) in planted.CAUSES.items():
            if backend == "nccl" or name not in planted.NEEDS_GPUS:
                named = [set(map(str, planted.findings(planted.watch(kernel, code, _has_lasted)))) for _ in range(RUNS)]
                _report(name, named, {str(planted.expected(name, 2))})
        for name, code in HEALTHY.items():
            runs = (planted.watch(kernel, code, _has_trained_for(10), 150) for _ in range(-(-RUNS // 4)))
            training = ([snapshot for snapshot in seen if snapshot["steps_per_second"]] for seen in runs)
            _report(f"healthy {name}", [set(map(str, planted.findings(seen))) for seen in training], set())
        for name, code in HEALTHY_ON_GPUS.items() if backend == "nccl" else ():
            runs = (planted.watch(kernel, code, lambda seen: len(seen) > 20) for _ in range(-(-RUNS // 4)))
            _report(f"healthy {name}", [set(map(str, planted.findings(seen))) for seen in runs], set())
        print()
        _report_paces(kernel)


def _has_lasted(snapshots):
    return sum(bool(snapshot["findings"]) for snapshot in snapshots) >= 4


def _has_trained_for(seconds):
    return lambda snapshots: sum(bool(snapshot["steps_per_second"]) for snapshot in snapshots) >= 2 * seconds


def _report_paces(kernel):
    head("planted", "steps a second, at most", "measured", "waiting for data, at most", "measured")
    for work, delay in PACES:
        code = f"train({work}, {delay}, after=lambda: torch.ones(1, device=device).item())"
        rank = planted.watch(kernel, code, _has_trained_for(8))[-1]["ranks"][0]
        step = work + delay
        figures = f"{1 / step:.3g}", rank["steps_per_second"], f"{delay / step:.2f}", rank["data_share"]
        row(f"{work} s of work, {delay} s of loading", *figures)


def _report(name, named, expected):
    """A run is right if it has shown that finding, and never another."""
    row(
        name,
        f"{named.count(expected)} of {len(named)}",
        "; ".join(", ".join(each) or "nothing" for each in named if each != expected),
    )


def cost():
    with new_place() as place:
        kernel, backend = _session(place)
        kernel.ok(COST)
        step, read = (max(kernel.each(name)) for name in ("per_step", "per_read"))
        head(f"the always-on timing, over {backend}", "measured")
        row("for each step, µs", f"{step * 1e6:.0f}")
        row("for each of four readings a second, µs", f"{read * 1e6:.0f}")
        row("together, % of a step of 20 ms", f"{100 * (step / 0.02 + 4 * read):.2f}")
