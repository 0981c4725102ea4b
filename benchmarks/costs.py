"""What the product itself costs: its commands, its idling, and large data and output."""

import json
import time
from statistics import median

from harness import Kernel

from benchmarks import launchers
from benchmarks.measure import RUNS, cpu_percent, everything, growth_of, head, new_place, row, seconds, typical
from benchmarks.workloads import FIRST_STEP, machine


def _one_run():
    with new_place() as place:
        kernel = Kernel(place, [], place.env)
        place.kernels.append(kernel)
        figures = {"`%load_ext hpc_session`, s": seconds(kernel.ok, "%load_ext hpc_session")}
        kernel.ok(machine().start)
        figures["`hpc-ddp status`, s"] = typical(place.shell, "status")
        figures["an idle session, % of a core"] = cpu_percent(everything(place, kernel), lambda: time.sleep(20))
        own = place.processes("coordinator")
        figures["the coordinator and the controller, MB resident"] = sum(each.memory_info().rss for each in own) / 1e6
        figures["`check`, s"] = seconds(kernel.ok, "%hpc_ddp check")
        crash = "%%ddp\nif rank == 0: __import__('signal').raise_signal(9)\ndist.barrier()"
        figures["a killed rank is named, s"] = seconds(kernel.fails, crash)
        restart = seconds(kernel.ok, f"%hpc_ddp restart\nget_ipython().run_cell_magic('ddp', '', {FIRST_STEP!r})")
        figures["`restart` to the next DDP step, s"] = restart
        figures["`stop`, s"] = seconds(kernel.ok, "%hpc_ddp stop")
    began = time.perf_counter()
    with launchers.torchrun(FIRST_STEP):
        return figures | {"`restart`, to a new torchrun": restart / (time.perf_counter() - began)}


def main():
    runs = [_one_run() for _ in range(RUNS)]
    head("", "measured")
    for name in runs[0]:
        row(name, f"{median(run[name] for run in runs):.2f}")


def browser_rate(kernel, code):
    """Kilobytes a second that the kernel sends to the front end while a cell runs."""
    began, result = time.perf_counter(), kernel.ok(code, 600)
    return len(json.dumps(result.messages, default=str)) / 1000 / (time.perf_counter() - began)


def volume():
    with new_place() as place:
        kernel = place.kernel()
        kernel.ok("%hpc_ddp start --cpu-ranks 4\nimport torch\nbig = torch.rand(250_000_000)")
        processes = everything(place, kernel)
        head("4 local ranks", "s", "largest growth of a process, MB")
        for lines in (250_000, 1_000_000, 4_000_000):
            cell = f"%%ddp\nfor n in range({lines // 4}): print('line', n, 'of rank', rank)"
            row(f"{lines:,} lines", *growth_of(processes, lambda cell=cell: kernel.ok(cell)))
        row("`push` of 1 GB", *growth_of(processes, lambda: kernel.ok("%hpc_ddp push big")))
        assert kernel.each("big[-9:].tolist()") == [kernel.value("big[-9:].tolist()")] * 4
        row("`pull` of 1 GB", *growth_of(processes, lambda: kernel.ok("%hpc_ddp pull big")))
