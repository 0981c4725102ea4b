"""`hpc-ddp demo`: DDP on handwritten digits, on whatever this machine has."""

import threading
from typing import Any

from rich.console import Console
from rich.live import Live

from hpc_session.client import api, registry
from hpc_session.client.session import Session
from hpc_session.errors import HpcSessionError
from hpc_session.schedulers.choice import this_site
from hpc_session.ui import terminal

_SET_UP = """
from torch import nn
from hpc_session import load_digits

images, labels = (torch.from_numpy(array).to(device) for array in load_digits())
images = images.view(-1, 1, 8, 8)
train, test = torch.arange(1500)[rank::world_size], slice(1500, None)
layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 10)]
model = DDP(nn.Sequential(*layers).to(device))
optimizer = torch.optim.Adam(model.parameters(), 0.002)
"""
# By the clock, so that fast GPUs work long enough to show on the monitor. Rank 0's clock decides for all.
_TRAIN = """
import time

began, step = time.monotonic(), 0
for second in range(1, 7):
    while True:
        batch = train[torch.randint(len(train), (64,))]
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        shared = torch.tensor([loss.item(), rank == 0 and time.monotonic() > began + second], device=device)
        dist.all_reduce(shared)
        if shared[1]:
            break
    print(f"step {step:5}: loss {shared[0] / world_size:.4f}")
accuracy = (model.module(images[test]).argmax(1) == labels[test]).float().mean().item()
weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
"""


def demo(options: dict[str, Any]) -> None:
    if not options.keys() & {"scheduler", "hosts"}:
        options["scheduler"] = "local"
        if not options.keys() & {"gpus", "gpus_per_node", "cpu_ranks"} and not this_site().gpus:
            print("This machine has no GPU, so the demo takes 2 CPU ranks.")
            options["cpu_ranks"] = 2
    session = api.start(**options)
    if options.get("dry_run"):
        return
    with session:
        session.run(_SET_UP)
        _train_with_monitor(session)
        replicas, accuracies = session.pull("weights", "accuracy", rank="all")
    if any((replica != replicas[0]).any() for replica in replicas):
        raise HpcSessionError("The replicas differ, which DDP must never allow. Run `hpc-ddp doctor`.", "failed")
    print(
        f"All {len(replicas)} replicas agree. Accuracy on held-out digits: {accuracies[0]:.1%}. The session is stopped."
    )


def _train_with_monitor(session: Session) -> None:
    record, console, finished = registry.find(session.name), Console(), threading.Event()

    def watch(live: Live) -> None:
        while not finished.wait(0.5):
            if (snapshot := registry.snapshot(record)).state == "running":
                live.update(terminal.coloured(snapshot), refresh=True)

    with Live(console=console, auto_refresh=False) as live:  # into a pipe, it prints its last frame only
        watcher = threading.Thread(target=watch, args=[live], daemon=True)
        watcher.start()
        try:
            session.run(_TRAIN)
        finally:
            finished.set()
            watcher.join()
    if not console.is_terminal:
        print()
