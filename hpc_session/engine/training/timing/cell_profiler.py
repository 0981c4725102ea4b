"""A rank's part in `profile`: its step metrics and its costly lines, and torch's own trace if that is asked for.

torch's profiler follows the thread that starts it. So for a cell that is already running, the trace begins and ends at
optimizer steps, which are on the main thread.
"""

import contextlib
import gzip
import os
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from msgspec.structs import replace

from hpc_session.engine import switches
from hpc_session.engine.compat import profiler as torch_profiler
from hpc_session.engine.groups import rendezvous
from hpc_session.engine.groups.group import Group
from hpc_session.engine.training.steps import Listener
from hpc_session.engine.training.timing.line_sampler import LineSampler
from hpc_session.engine.training.timing.step_meter import StepMeter
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import agent_link, messages, rank_link, traces
from hpc_session.protocol.timeouts import LONGEST_PROFILE, LONGEST_TRACE, MOST_TRACED_STEPS
from hpc_session.util.processes import descendants

_PART = 4 << 20
_RIVAL = "the cell runs a torch profiler of its own"
_ROUNDS = 12
_PATIENCE = timedelta(seconds=20)


def compare(spec: agent_link.EngineSpec, ranks: list[int], token: str) -> int:
    """Returns how many nanoseconds this rank's clock is ahead of the first of `ranks`. All of these must call it."""
    store = dist.PrefixStore(f"{spec.prefix}/clocks/{token}", rendezvous.connect(spec.store, _PATIENCE))
    if spec.rank == ranks[0]:
        for key in (f"{other}/{turn}" for other in ranks[1:] for turn in range(_ROUNDS)):
            store.get(f"asked/{key}")
            store.set(f"told/{key}", str(time.time_ns()))
        return 0
    trips = []
    for turn in range(_ROUNDS):
        left = time.time_ns()
        store.set(f"asked/{spec.rank}/{turn}", "")
        theirs = int(store.get(f"told/{spec.rank}/{turn}"))
        back = time.time_ns()
        trips.append((back - left, (left + back) // 2 - theirs))
    return min(trips)[1]


class Profiler(Listener):
    def __init__(self, group: Group, meter: StepMeter) -> None:
        self._group, self._meter = group, meter
        self._lock = threading.RLock()
        self._sampler: LineSampler | None = None
        self._profile = rank_link.Profile(0, traces.StepMetrics(), [])
        self._first = traces.StepMetrics()
        self._tracer: Any = None  # torch's, while it runs
        self._finished: Any = None
        self._traced_since, self._cpu_before, self._compressed = 0.0, 0.0, b""
        self._pid, self._steps_left = os.getpid(), 0
        self._has_rival = False  # a profiler of the cell's own. torch has room for one, and crashes with two
        switches.install("profiler", lambda: torch_profiler.before_any_starts(self._make_way))

    # On the main thread

    def begin_whole_cell(self, cell: int, with_trace: bool) -> None:
        self._begin(cell, with_trace)
        if with_trace:
            self._start_trace()

    def after_step(self, optimizer: Any) -> None:
        if self._group.on_gpu and self._group.graphs.is_capturing:  # the profiler would synchronize
            return
        if self._sampler and self._profile.early_wait is None:
            self._profile.early_wait = (self._meter.read() or self._first).peers - self._first.peers
        self._steps_left -= 1
        is_full = self._steps_left <= 0 or time.monotonic() - self._traced_since > LONGEST_TRACE
        if self._tracer and (is_full or not self._sampler):
            self._stop_trace(is_shortened=bool(self._sampler))
        elif self._sampler and self._profile.trace == "pending" and not self._tracer:
            self._start_trace()

    def end_cell(self, has_failed: bool) -> None:
        if os.getpid() == self._pid:
            self._end()
            if self._tracer:
                if has_failed:  # it must not wait for a collective that the others will never join
                    self._tracer.profiler.use_device = None
                self._stop_trace(is_shortened=False)
            self._has_rival = False

    def _make_way(self, profiler: Any) -> None:
        if not self._tracer or profiler is not self._tracer.profiler:
            self._has_rival = True
            if self._tracer:
                self._stop_trace(is_shortened=False)
                self._finished, self._profile.trace, self._profile.problem = None, "missed", _RIVAL

    def _start_trace(self) -> None:
        with self._lock:
            if not switches.is_on("profiler"):
                self._profile.trace, self._profile.problem = "missed", "taking one is off with this torch"
                return
            if self._has_rival or torch_profiler.is_running():
                self._profile.trace, self._profile.problem = "missed", _RIVAL
                return
            kinds = (
                torch.profiler.supported_activities() if self._group.on_gpu else [torch.profiler.ProfilerActivity.CPU]
            )
            self._tracer, self._traced_since = torch.profiler.profile(activities=kinds), time.monotonic()
            self._steps_left = MOST_TRACED_STEPS
        self._tracer.start()

    def _stop_trace(self, is_shortened: bool) -> None:
        try:
            if not torch_profiler.is_running():
                raise RuntimeError(_RIVAL)
            self._tracer.stop()
            self._finished, self._profile.trace = self._tracer, "shortened" if is_shortened else "ready"
        except RuntimeError as error:
            self._profile.trace, self._profile.problem = "missed", messages.printable(f"{error!s:.200}")
        self._tracer = None

    # On any thread

    def _begin(self, cell: int, with_trace: bool) -> None:
        if not switches.is_on("timers"):
            raise HpcSessionError(
                "A profile needs the training hooks and their timers, which are off in this session", "unsupported"
            )
        with self._lock:
            self._first = self._meter.read() or traces.StepMetrics()
            self._profile = rank_link.Profile(cell, traces.StepMetrics(), [], "pending" if with_trace else "none")
            self._finished, self._compressed, self._cpu_before = None, b"", _cpu_seconds()
            self._sampler = sampler = LineSampler()
            sampler.start()

    def _end(self) -> None:
        with self._lock:
            if not (sampler := self._sampler):
                return
            self._sampler, first, last = None, self._first, self._meter.read() or self._first
            since = {
                name: getattr(last, name) - getattr(first, name)
                for name in ("seconds", "data", "peers", "waits", "steps")
            }
            self._profile.metrics, self._profile.lines = replace(last, **since), sampler.finish()
            self._profile.cpu_percent = 100 * (_cpu_seconds() - self._cpu_before) / max(since["seconds"], 1e-3)
            if self._profile.trace == "pending" and not self._tracer:
                self._profile.trace, self._profile.problem = "missed", "no optimizer stepped in that time"

    def answer(self, question: rank_link.ProfileQuestion, running_cell: int | None) -> Any:
        """May take long."""
        match question:
            case rank_link.BeginProfile(with_trace) if running_cell is not None:
                if self._sampler or self._tracer:
                    raise HpcSessionError("another profile is being taken", "busy")
                self._begin(running_cell, with_trace)
                self._end_if_abandoned(self._sampler)
            case rank_link.BeginProfile():
                raise HpcSessionError("it has finished its cell", "no_cell")
            case rank_link.EndProfile():
                self._end()
                return self._profile
            case rank_link.ReadTrace(offset):
                return self._read_trace(offset)
            case rank_link.CompareClocks(ranks, token):
                return compare(self._group.spec, ranks, token)
        return None

    def _end_if_abandoned(self, sampler: LineSampler | None) -> None:
        timer = threading.Timer(LONGEST_PROFILE + 30, lambda: self._end() if self._sampler is sampler else None)
        timer.name, timer.daemon = "hpc-profile-alarm", True
        timer.start()

    def _read_trace(self, offset: int) -> bytes:
        finished, self._finished = self._finished, None
        if finished:
            with tempfile.TemporaryDirectory(prefix="hpc-ddp-") as folder:
                finished.export_chrome_trace(path := f"{folder}/trace.json")
                self._compressed = gzip.compress(Path(path).read_bytes(), 1)
        part = self._compressed[offset : offset + _PART]
        self._compressed = self._compressed if part else b""
        return part


def _cpu_seconds() -> float:
    """This process's, and its children's, living or not."""
    total = 0.0
    for pid in (os.getpid(), *descendants(os.getpid())):
        with contextlib.suppress(psutil.Error):  # it has just ended, and its parent counts it
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total
