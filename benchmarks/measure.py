"""Stopwatches, memory and CPU meters, and tables."""

import contextlib
import math
import tempfile
import time
from pathlib import Path
from statistics import NormalDist, fmean, median, stdev

import psutil
from harness import Place

RUNS = 3


@contextlib.contextmanager
def new_place():
    with tempfile.TemporaryDirectory(prefix="hpc-bench-") as folder:
        place = Place(Path(folder))
        place.env["OMP_NUM_THREADS"] = "1"
        try:
            yield place
        finally:
            place.close()


def seconds(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def typical(action, *arguments, runs=RUNS):
    return median(seconds(action, *arguments) for _ in range(runs))


def paired(theirs, ours, pairs):
    """They take turns to go first, so that a drift hits both alike."""
    return compare([(ours(), theirs())[::-1] if turn % 2 else (theirs(), ours()) for turn in range(pairs)])


def compare(results):
    """Of pairs of figures, theirs first: both medians, and the ratio with its interval."""
    pairs = len(results)
    logs = [math.log(our / their) for their, our in results]
    z = NormalDist().inv_cdf(0.975)
    # Student's quantile, by the first terms of its series.
    student = z + (z**3 + z) / (4 * (pairs - 1)) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * (pairs - 1) ** 2)
    mean, margin = fmean(logs), student * stdev(logs) / math.sqrt(pairs)
    ratio = f"{math.exp(mean):.3f} ({math.exp(mean - margin):.3f} to {math.exp(mean + margin):.3f})"
    return *(f"{median(side):.3g}" for side in zip(*results, strict=True)), ratio


def family(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def everything(place, kernel):
    """A notebook's kernel, and all of its session."""
    roots = [kernel.manager.provisioner.pid, *(process.pid for process in place.processes())]
    return {process for pid in roots for process in family(pid)}


def megabytes(processes):
    """Proportional set size, which counts a shared page once."""
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def cpu_percent(processes, meanwhile):
    def spent():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before, elapsed = spent(), seconds(meanwhile)
    return 100 * (spent() - before) / elapsed


def growth_of(processes, action):
    """The seconds, and the most megabytes by which any process grew at its peak."""

    def read(process, field):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6

    for process in processes:
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # forgets the earlier peak
    before, elapsed = {process: read(process, "VmRSS") for process in processes}, seconds(action)
    return f"{elapsed:.1f}", f"{max(read(process, 'VmHWM') - size for process, size in before.items()):,.0f}"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def head(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")
