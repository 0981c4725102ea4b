"""Trainings with one known cause of slowness each. The tests and a benchmark share them.

Work takes a fixed time, so that a busy machine changes little. On a GPU it is queued, and the host runs ahead.
"""

import time

SETUP = """%%ddp
import itertools, time
def work(seconds, where=device):
    if where.type == 'cuda': return torch.cuda._sleep(int(seconds * 2e9))
    end = time.monotonic() + seconds
    while time.monotonic() < end: pass
class Samples(torch.utils.data.Dataset):
    def __init__(self, delay=0): self.delay = delay
    def __len__(self): return 10**5
    def __getitem__(self, index):
        time.sleep(self.delay)
        return {'x': torch.full([8], index % 7 / 7), 'labels': torch.tensor(index % 2)}
class Net(torch.nn.Module):
    def __init__(self, seconds, width=8):
        super().__init__(); self.seconds = seconds
        self.first, self.second = torch.nn.Linear(8, width), torch.nn.Linear(width, 2)
    def forward(self, x, labels):
        work(self.seconds, x.device)
        return {'loss': torch.nn.functional.cross_entropy(self.second(self.first(x)), labels)}
def train(seconds=0.15, delay=0, width=8, wrap=DDP, where=device, after=lambda: None, steps=None):
    model = wrap(Net(seconds, width).to(where)); optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in itertools.islice(torch.utils.data.DataLoader(Samples(delay)), steps):
        loss = model(**{name: value.to(where) for name, value in batch.items()})['loss']
        optimizer.zero_grad(); loss.backward(); optimizer.step(); after()
"""
# Each one's code, and the kind of finding with its ranks. None stands for all.
CAUSES = {
    "a slow loader on all ranks": ("train(0.04, delay=0.2)", "input", None),
    "a slow loader on one rank": ("train(0.04, delay=0.2 * (rank == 1))", "input", [1]),
    "a slow rank": ("train(0.25 if rank == 1 else 0.04)", "straggler", [1]),
    "communication that dominates": (
        "large = torch.zeros(4_000_000, device=device)\ntrain(0, after=lambda: dist.all_reduce(large))",
        "communication",
        None,
    ),
    "work on rank 0 alone": ("if rank == 0: train(wrap=lambda net: net)", "idle", "the others"),
    "a model left on the CPU": ("train(where=torch.device('cpu'))", "cpu", None),
    "memory that grows": (
        "kept = []\ntrain(after=lambda: rank != 1 or kept.append(torch.ones(1_000_000, device=device)))",
        "growth",
        [1],
    ),
}
NEEDS_GPUS = ("a model left on the CPU",)


def expected(name, size):
    _, kind, ranks = CAUSES[name]
    return kind, list(range(ranks is not None, size)) if ranks in (None, "the others") else ranks


def watch(nb, code, is_enough, seconds=40):
    """Runs the code in the background, and returns the snapshots until they are enough or the time is up."""
    nb.ok(f"%%ddp --background\n{code}")
    seen, deadline = [], time.monotonic() + seconds
    while time.monotonic() < deadline and not (seen and is_enough(seen)):
        time.sleep(0.5)
        seen.append(nb.status())
        assert seen[-1]["state"] == "running", nb.run("%hpc_ddp wait").text
    nb.run("%hpc_ddp interrupt\n%hpc_ddp wait")
    nb.ok("%%ddp\nkept = large = None")
    return seen


def findings(snapshots):
    return [(each["kind"], each["ranks"]) for snapshot in snapshots for each in snapshot["findings"]]
