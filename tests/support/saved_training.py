"""A training with all that makes a resumed run differ: dropout, BatchNorm, a shuffling loader, and a schedule."""

import json
from pathlib import Path

SET_UP = """%%ddp
import hashlib, random, time
import numpy as np
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.ReLU(), nn.Linear(32, 1))
    def forward(self, x):
        self.calls += 1
        return self.layers(x * (1 + 1 / self.calls))
data = TensorDataset(torch.randn(96, 8), torch.randn(96, 1))
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler)
shuffled = DataLoader(data, 32, shuffle=True)
model = DDP(Net().to(device), bucket_cap_mb=0.0005)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.95**n)
torch.manual_seed(rank); random.seed(rank); np.random.seed(rank)
epoch, step, losses = 0, 0, []
def train(epochs):
    global epoch, step
    for _ in range(epochs):
        sampler.set_epoch(epoch)
        for x, y in [*loader, *shuffled]:
            noise = random.random() * np.random.rand()
            loss = (model(x.to(device) + noise) - y.to(device)).square().mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step(); scheduler.step()
            step += 1; losses.append(loss.item())
        epoch += 1
def bits(*values):
    return hashlib.sha1(repr([each.tolist() for each in values]).encode()).hexdigest()
def weights():
    return bits(*model.parameters(), *(each for state in optimizer.state.values() for each in state.values()))
def everything():
    return [weights(), bits(*model.buffers()), step, losses, scheduler.get_last_lr()]
"""
# It runs until it is stopped, and writes down the weights after each step.
ENDLESS = """%%ddp
import json
while True:
    loss = model(torch.randn(8, 8, device=device)).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step(); scheduler.step()
    step += 1
    if rank == 0:
        with open("trail.txt", "a") as trail: print(json.dumps([step, weights()]), file=trail)
    if step == 3: print("begun", flush=True)
    time.sleep(0.02)
"""


def trail(folder):
    return dict(json.loads(line) for line in (folder / "trail.txt").read_text().splitlines())


def manifests(place):
    """By folder, oldest first."""
    found = {path.parent: json.loads(path.read_text()) for path in place.home.glob("saves/*/manifest.json")}
    return dict(sorted(found.items(), key=lambda item: item[1]["created"]))


def save(nb, folder=""):
    """Returns the manifest."""
    nb.ok(f"%%local\n_folder = __import__('hpc_session').current().save({str(folder) or None!r})")
    return json.loads(Path(nb.value("str(_folder)"), "manifest.json").read_text())
