"""The GPU memory that a communicator needs, and how much of torch's cache could make room."""

import os
import time

import torch

from hpc_session.util.units import format_bytes

_LEAST_FOR_GROUP, _FOR_NVLS = 128 << 20, 256 << 20
_MOST_FOR_GROUP = 1 << 30  # more was taken by another process
_PLENTY = 4 << 30
_SAMPLE_EVERY = 2.0


class CommunicatorMemory:
    """NCCL can't use torch's cache, and a rank that runs out inside its start leaves the others beyond help."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._free_before, self._needed = device, 0, 0

    def _free(self) -> int:
        return torch.cuda.mem_get_info(self._device)[0]

    def begin_measuring(self) -> None:
        self._free_before = self._free_before or self._free()

    def end_measuring(self, ranks_per_gpu: int) -> None:
        """Of the first default group. It has connected two algorithms by now, and a group may use twice as many."""
        if not self._needed:
            took = (self._free_before - self._free()) // ranks_per_gpu
            has_nvls = (
                os.environ.get("NCCL_NVLS_ENABLE") != "0" and torch.cuda.get_device_capability(self._device)[0] > 8
            )
            self._needed = min(max(2 * took, _LEAST_FOR_GROUP) + _FOR_NVLS * has_nvls, _MOST_FOR_GROUP)

    def make_room(self) -> None:
        if self._free() < _PLENTY:
            torch.cuda.synchronize(self._device)
            torch.cuda.empty_cache()
        if (free := self._free()) < self._needed:
            raise torch.OutOfMemoryError(
                f"A new group needs {format_bytes(self._needed)} of GPU memory for NCCL, and only {format_bytes(free)} "
                "is free. Make groups before the large tensors, or free some of those."
            )


class Cache:
    """How much of torch's cache is not needed. The driver counts it as used."""

    def __init__(self, device: torch.device) -> None:
        self.spare = 0
        self._device, self._sampled, self._peak_before = device, 0.0, 0

    def sample(self, at_rest: bool = False) -> None:
        """Takes the allocator's lock, which a thread that waits behind a stuck collective may hold."""
        if not at_rest and time.monotonic() - self._sampled < _SAMPLE_EVERY:
            return
        self._sampled, stats = time.monotonic(), torch.cuda.memory_stats_as_nested_dict(self._device)
        allocated = stats["allocated_bytes"]["all"]
        if at_rest:
            self._peak_before = allocated["peak"]
        # A peak from an earlier cell says nothing of this one.
        needed = allocated["current" if allocated["peak"] == self._peak_before else "peak"]
        self.spare = max(0, stats["reserved_bytes"]["all"]["current"] - needed)
