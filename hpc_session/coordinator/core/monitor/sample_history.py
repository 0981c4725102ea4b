"""A bounded record of the readings: when it is full, every second moment is dropped and the step doubles."""

from collections.abc import Sequence

from hpc_session.snapshot import RankStatus, Sample

MAX_SAMPLES = 50_000


class History:
    def __init__(self) -> None:
        self._moments: list[list[Sample]] = []
        self._step, self._last = 1.0, float("-inf")

    def is_due(self, now: float) -> bool:
        """By the monotonic clock, since the time of day can step back."""
        return now - self._last >= self._step

    def add(self, now: float, time: float, ranks: Sequence[RankStatus]) -> None:
        self._last = now
        self._moments.append([_sample(time, rank) for rank in ranks])
        if len(self._moments) * len(ranks) > MAX_SAMPLES:
            self._moments, self._step = self._moments[::2], self._step * 2

    def samples(self) -> list[Sample]:
        return [sample for moment in self._moments for sample in moment]


def _sample(time: float, rank: RankStatus) -> Sample:
    gpu = rank.gpu
    readings = (gpu.utilization, gpu.memory_used, gpu.power_watts) if gpu else (None, None, None)
    pace = rank.steps_per_second, rank.data_share, rank.compute_share, rank.wait_share
    return Sample(round(time, 2), rank.rank, rank.host, rank.activity, rank.cpu_percent, *readings, *pace)
