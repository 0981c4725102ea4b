"""Small DDP models, and what the tests of training assert alike."""

import re

import pytest

from hpc_session.util.units import parse_ranks

# With --lean, such a test runs on the other backend only.
repeats_gloo, repeats_nccl = pytest.mark.repeats("gloo"), pytest.mark.repeats("nccl")
# For a cell. A stop then waits for its step, however slow the machine is.
PATIENT_STOP = """from hpc_session.engine.training import step_boundary as _stop
_stop._TO_BEGIN = _stop._TO_GIVE_UP = 600.0
"""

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


def printed(result):
    """Each rank's own lines. Whether equal ones are shown as one depends on when they arrive."""
    found = {}
    for label, text in re.findall(r"(?m)^\[([\d, -]+)\] (.*)", "\n".join(result.lines)):
        for rank in parse_ranks(label.replace(" ", ""), 64):
            found.setdefault(rank, []).append(text)
    return found


def assert_quiet(result):
    """On a busy machine, any wait may be long enough to be announced."""
    assert not (printed(result) or result.remarks or set(result.notices) - {"waiting"}), result.text


def recovers(nb, cell, kind=None):
    """Runs a cell that must fail without noise, and leave the session ready.

    Returns all that it showed. `nb.result` has the rest.
    """
    result = nb.run(cell)
    assert result.status == "error" and kind in (None, result.kind), result.text
    assert not re.search(r"frame #|\.cpp:\d+\] (?!memory)|Exception in thread|hpc_session/", result.text), result.text
    assert nb.status()["state"] == "ready", result.text
    nb.result = result
    return result.text


def recovered(nb, cell, kind=None):
    recovers(nb, cell, kind)
    return nb.result


# Training whose every step is determined by its number, so that a run that resumes can be held against a whole one.
RESUMABLE = """import time
def make():
    torch.manual_seed(0)
    model = DDP(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
model, optimizer, scheduler = make()
step, losses = 0, []
def train(last, pause=0.05):
    global step
    while step < last:
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * world_size + rank)).to(device)
        optimizer.zero_grad()
        loss = (model(x) - x[:, :1]).square().mean()
        loss.backward(); optimizer.step(); scheduler.step()
        step += 1
        losses.append(loss.detach()); time.sleep(pause)
def resumes_exactly():
    global model, optimizer, scheduler, step
    saved = torch.load('checkpoint.pt')
    train(saved['step'] + 5, 0)
    whole, (model, optimizer, scheduler), step = model, make(), saved['step']
    for part, state in zip((model, optimizer, scheduler), saved['states']): part.load_state_dict(state)
    train(step + 5, 0)
    return all(map(torch.equal, whole.parameters(), model.parameters())) and saved['step']"""
SAVE = """if rank == 0:
    torch.save({'step': step, 'states': [part.state_dict() for part in (model, optimizer, scheduler)]}, 'checkpoint.pt')
dist.barrier()
print('saved step', step)"""
