"""A rank's step metrics over the last seconds, from the running totals that it reports."""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from hpc_session.protocol.traces import StepMetrics

WINDOW = 10.0
_EVERY = 0.5
_WARM = 3  # waits. Before these, a cell is importing, building its model and starting its loader
_LEAST_GROWTH = {"gpu_memory": 48 << 20, "host_memory": 96 << 20}
_GROWTH_SPANS = (8, 12, 18, 30, 50, 80, 120)  # samples, a second or a step apart


@dataclass(frozen=True)
class Shares:
    seconds: float  # that they are taken over
    data: float
    wait: float

    @property
    def compute(self) -> float:
        return 1 - self.data - self.wait

    @classmethod
    def between(cls, first: StepMetrics, last: StepMetrics) -> "Shares | None":
        if (seconds := last.seconds - first.seconds) <= 0:
            return None
        data, wait = max(0, last.data - first.data), max(0, last.peers - first.peers)
        whole = max(seconds, data + wait)  # on a GPU, waits are sampled, and counted late
        return cls(seconds, data / whole, wait / whole)


@dataclass(frozen=True)
class Growth:
    is_on_gpu: bool
    per_step: float  # bytes


class MetricsWindow:
    def __init__(self) -> None:
        self.latest: StepMetrics | None = None
        self._kept: deque[StepMetrics] = deque()
        self._steps: deque[StepMetrics] = deque()
        self._memory: deque[StepMetrics] = deque(maxlen=max(_GROWTH_SPANS))
        self._first_step: StepMetrics | None = None

    def add(self, metrics: StepMetrics) -> None:
        self.latest = metrics
        if (metrics.waits < _WARM and not metrics.steps) or (
            metrics.steps and not self._first_step
        ):  # training is a new phase
            self._kept.clear()
        if not self._kept or metrics.seconds - self._kept[-1].seconds >= _EVERY:
            self._kept.append(metrics)
        while metrics.seconds - self._kept[0].seconds > WINDOW:
            self._kept.popleft()
        if metrics.steps and (not self._steps or metrics.steps > self._steps[-1].steps):
            self._first_step = self._first_step or metrics
            self._steps.append(metrics)
            while len(self._steps) > 2 and metrics.stepped_at - self._steps[1].stepped_at > WINDOW / 2:
                self._steps.popleft()
        if metrics.measured_step > (self._memory[-1].measured_step if self._memory else 1):
            self._memory.append(metrics)

    def begin_anew(self) -> None:
        """After a pause or one long wait, which says nothing of the steps that follow."""
        self._kept.clear()

    def shares(self) -> Shares | None:
        return Shares.between(self._kept[0], self.latest) if self._kept and self.latest else None

    @property
    def is_stepping(self) -> bool:
        return bool(self.steps_per_second())

    def steps_per_second(self) -> float | None:
        """0 once steps have ceased."""
        if len(self._steps) < 2 or not self.latest:
            return None
        rate = _rate(self._steps[0], self._steps[-1])
        return rate if rate and self.latest.seconds - self.latest.stepped_at < 2 + 3 / rate else 0.0

    def mean_steps_per_second(self) -> float | None:
        return _rate(self._first_step, self._steps[-1]) if self._first_step else None

    def growth(self) -> Growth | None:
        """Memory that has risen at an even rate, measured at the same point of each step."""
        for kind, least in _LEAST_GROWTH.items():
            for length in (span for span in _GROWTH_SPANS if span <= len(self._memory)):
                samples = list(self._memory)[-length:]
                sizes = [getattr(sample, kind) for sample in samples]
                quarters = [sizes[(length - 1) * n // 4] for n in range(5)]
                total = sizes[-1] - sizes[0]
                if total >= least and all(after - before >= total / 10 for before, after in pairwise(quarters)):
                    return Growth(kind == "gpu_memory", total / (samples[-1].measured_step - samples[0].measured_step))
        return None


def _rate(first: StepMetrics, last: StepMetrics) -> float | None:
    seconds = last.stepped_at - first.stepped_at
    return (last.steps - first.steps) / seconds if seconds > 0 else None
