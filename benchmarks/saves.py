"""What a save costs, against `torch.save` on rank 0, and whether a kill in the middle of one can harm the latest."""

import contextlib
import os
import random
import shutil
import subprocess
import sys
import time
from statistics import median

import psutil

from benchmarks.measure import growth_of, head, new_place, row, seconds

# A DDP model and Adam's two moments, of {} layers. Each layer makes 48 MiB of them.
STATE = """%%ddp
model = DDP(torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range({}))), gradient_as_bucket_view=True)
optimizer = torch.optim.Adam(model.parameters(), foreach=False)
def train():
    model(torch.randn(2, 2048)).sum().backward(); optimizer.step(); optimizer.zero_grad()
train()
for state in optimizer.state.values():  # or deep layers would have equal moments of zero, which are stored once
    for moment in (state["exp_avg"], state["exp_avg_sq"]):
        moment.uniform_(); dist.broadcast(moment, 0)
"""
TORCH_SAVE = "%%ddp --ranks 0\ntorch.save([model.module.state_dict(), optimizer.state_dict()], 'plain.pt')"
SYNCED = f"{TORCH_SAVE}\nwith open('plain.pt') as file: __import__('os').fsync(file.fileno())"


def _timed(place, kernel, code):
    """Into a fresh file, with nothing left for the disk to write."""
    shutil.rmtree(place.folder / "save", ignore_errors=True)
    (place.folder / "plain.pt").unlink(missing_ok=True)
    os.sync()
    return seconds(kernel.ok, code, 900)


def cost():
    head(
        "state",
        "size, to `torch.save`'s",
        "save, s",
        "`torch.save`, s",
        "with fsync, s",
        "a rank's growth, MB",
        "restore, s",
    )
    for layers in (4, 13, 40):
        with new_place() as place:
            kernel = place.kernel()
            kernel.ok("%hpc_ddp start --cpu-ranks 4")
            kernel.ok(STATE.format(layers), 900)
            codes = ("%hpc_ddp save save", TORCH_SAVE, SYNCED)
            times = zip(*([_timed(place, kernel, code) for code in codes] for _ in range(5)), strict=True)
            times = [f"{median(each):.2f}" for each in times]
            plain = (place.folder / "plain.pt").stat().st_size
            ranks = [psutil.Process(rank["pid"]) for rank in kernel.status()["ranks"]]
            _, growth = growth_of(ranks, lambda kernel=kernel: kernel.ok("%hpc_ddp save save", 900))
            size = sum(path.stat().st_size for path in (place.folder / "save").iterdir())
            kernel.ok("%hpc_ddp restart")
            row(
                f"{plain / 1e9:.2f} GB",
                f"{size / plain:.3f}",
                *times,
                growth,
                f"{seconds(kernel.ok, '%hpc_ddp restore save', 900):.1f}",
            )


def unshared():
    """Needs the Slurm lab, whose hosts each have a /dev/shm of their own."""
    with new_place() as place:
        kernel = place.kernel("login")
        kernel.ok(f"%hpc_ddp start --hosts gpu01,gpu02 --cpu-ranks 2 --save-dir /dev/shm/{place.folder.name}")
        kernel.ok(STATE.format(4))
        head("0.2 GB on 2 hosts that share no folder", "s")
        row("save", f"{seconds(kernel.ok, '%hpc_ddp save', 900):.1f}")
        row("restore", f"{seconds(kernel.ok, '%hpc_ddp restore', 900):.1f}")
        kernel.ok(f"%hpc_ddp stop\n!rm -r /dev/shm/{place.folder.name}")


KILLED = """%%ddp
model = DDP(torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))))
def set_version(number):
    global version, data
    version, data = number, torch.full((1 << 21,), float(number + rank))
    for index, parameter in enumerate(model.parameters()):
        parameter.data.fill_(number + index)
"""
CHECK = """
import hpc_session, sys
for line in sys.stdin:
    try:
        found = hpc_session.load(line.strip(), rank=1)
        weights = [set(each.unique().tolist()) for each in found["model"].parameters()]
        assert weights == [{found["version"] + index} for index in range(8)]
        assert (found["data"] == found["version"] + 1).all()
        print(found["version"], flush=True)
    except Exception as error:
        print(repr(error), flush=True)
"""


def kills():
    """Each save replaces the one before in the same folder, which is the most that a save ever risks."""
    chance, outcomes = random.Random(0), {victim: [0, 0, 0] for victim in ("one rank", "all ranks", "every process")}
    checker = subprocess.Popen([sys.executable, "-c", CHECK], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with new_place() as place, checker:
        kernel, latest = place.kernel(), 0
        for number in range(1, 1 + int(os.environ.get("SAVE_KILLS", "200"))):
            if not kernel.value("bool(__import__('hpc_session').current())"):
                kernel.ok("%hpc_ddp start --cpu-ranks 2 --autosave off")
            kernel.ok(f"%hpc_ddp restart\nget_ipython().run_cell_magic('ddp', '', {KILLED.partition(chr(10))[2]!r})")
            kernel.ok(f"%%ddp\nset_version({2 * number})")
            took, latest = seconds(kernel.ok, "%hpc_ddp save kept"), 2 * number
            kernel.ok(f"%%ddp\nset_version({latest + 1})")
            ranks = [psutil.Process(rank["pid"]) for rank in kernel.status()["ranks"]]
            victim = chance.choices(list(outcomes), (4, 4, 1))[0]
            victims = {"one rank": [chance.choice(ranks)], "all ranks": ranks, "every process": place.processes()}[
                victim
            ]
            kernel.send("%hpc_ddp save kept")
            time.sleep(chance.uniform(0, took))
            for process in victims:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            kernel.wait()
            print(place.folder / "kept", file=checker.stdin, flush=True)
            found = checker.stdout.readline().strip()
            outcomes[victim][{str(latest): 0, str(latest + 1): 1}.get(found, 2)] += 1
            if not found.isdecimal():
                print(f"kill {number}, of {victim}: {found}", file=sys.stderr)
    head("killed", "the earlier save is whole", "the new save is whole", "neither")
    for victim, counts in outcomes.items():
        row(victim, *counts)
