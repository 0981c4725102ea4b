"""A small DDP model for the tests on GPUs."""

import re

MODEL = """%%ddp
import os, time
torch.manual_seed(0)
model = DDP(torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 4)).to(device))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
def step():
    optimizer.zero_grad()
    loss = model(torch.full([8, 32], rank + 1.0, device=device)).pow(2).mean()
    loss.backward(); optimizer.step()
    return loss
def weights(): return [p.double().sum().item() for p in model.parameters()]
def keep_gpu_busy(seconds): torch.cuda._sleep(int(seconds * 2e9))  # at about 2 GHz
for _ in range(11): step()  # in its first ten, DDP waits for the GPU to time itself
x = torch.ones(1, device=device)
"""


def assert_trains(nb):
    before = nb.each("weights()")
    nb.ok("%%ddp\nfor _ in range(3): step()")
    after = nb.each("weights()")
    assert after == [after[0]] * len(after) != before
    nb.assert_sums()


def recovers(nb, cell):
    """Runs a cell that must fail without noise, and leave the session ready. Returns all that it showed."""
    result = nb.run(cell)
    assert result.status == "error", result.text
    assert not re.search(r"frame #|\.cpp:\d+\] (?!memory)|Exception in thread|hpc_session/", result.text), result.text
    assert nb.status()["state"] == "ready", result.text
    return result.text
