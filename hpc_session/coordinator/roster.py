"""What the coordinator knows of each rank, with running summaries of its readings."""

from collections import deque
from dataclasses import dataclass, field

from hpc_session.protocol import messages
from hpc_session.snapshot import GpuStatus

STALE_AFTER = 5.0
HISTORY_STEP = 2.0
GPU_ACTIVE = 5  # percent


def _blend(mean: float | None, value: float, weight: float) -> float:
    return value if mean is None else mean + (value - mean) * weight


@dataclass
class Rank:
    rank: int
    local_rank: int
    host: str
    agent: bytes
    identity: str
    cpu_share: float  # its part of the node's CPUs, in percent of one
    has_gpu: bool  # whether readings of a GPU are expected
    uuid: str | None = None
    on_nccl: bool = False
    pid: int | None = None
    stage: str = "spawn"
    lost: str = ""  # why it can run no more cells
    is_dead: bool = False
    stuck_in: int | None = None  # a cell that has ended without it
    trace: messages.Trace | None = None
    traced_at: float = 0
    reading: messages.Reading | None = None
    read_at: float = 0
    active_at: float = float("-inf")
    mean_load: float | None = None  # these three follow the last few seconds
    mean_cpu: float | None = None
    mean_pending: float | None = None  # how often it is found inside a collective
    history: deque[int | None] = field(default_factory=lambda: deque(maxlen=30))
    cell_loads: tuple[float, int] = (0, 0)  # sum and count
    cell_peak: int | None = None
    _step: list[float] = field(default_factory=list)
    _step_began: float = 0

    @property
    def label(self) -> str:
        return f"rank {self.rank} ({self.host})"

    def is_stale(self, now: float) -> bool:
        return self.pid is not None and now - self.read_at > STALE_AFTER

    def gpu(self, now: float) -> GpuStatus | None:
        if not self.has_gpu:
            return None
        latest = self.reading and self.reading.gpu
        if latest and not self.is_stale(now) and not self.is_dead:
            return latest
        return GpuStatus(uuid=self.uuid, name=latest.name if latest else None)

    def load(self, now: float) -> float | None:
        if gpu := self.gpu(now):
            return gpu.utilization
        return None if not self.reading or self.is_stale(now) or self.is_dead else self.reading.cpu_percent

    def begin_cell(self) -> None:
        self.cell_loads, self.cell_peak, self.mean_pending = (0, 0), None, None

    def note_trace(self, trace: messages.Trace, now: float) -> None:
        self.trace, self.traced_at = trace, now
        self.mean_pending = _blend(self.mean_pending or 0, trace.in_collective, 0.05)

    def note_reading(self, reading: messages.Reading, now: float) -> None:
        self.reading, self.read_at = reading, now
        if reading.cpu_percent is not None:
            self.mean_cpu = _blend(self.mean_cpu, reading.cpu_percent, 0.2)
        if reading.gpu and reading.gpu.memory_used is not None:
            self.cell_peak = max(self.cell_peak or 0, reading.gpu.memory_used)
        if (load := self.load(now)) is not None:
            self.mean_load = _blend(self.mean_load, load, 0.2)
            self.cell_loads = self.cell_loads[0] + load, self.cell_loads[1] + 1
            self._step.append(load)
            # CPU time comes in ticks of 2%, so one tick in a quiet rank is not work.
            if load >= GPU_ACTIVE if self.has_gpu else min(load, self.mean_load) >= min(5, self.cpu_share / 3):
                self.active_at = now
        if now - self._step_began >= HISTORY_STEP:
            self.history.append(round(sum(self._step) / len(self._step)) if self._step else None)
            self._step, self._step_began = [], now - (now - self._step_began) % HISTORY_STEP
