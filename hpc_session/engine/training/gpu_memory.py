"""A rank's GPU memory: what is only cached, and what can be given back once it has run out."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hpc_session.engine.training.objects.variables import is_module
from hpc_session.engine.training.steps import Listener
from hpc_session.util.units import format_bytes

_LEAST_FOR_GROUP, _FOR_NVLS = 128 << 20, 256 << 20
_MOST_FOR_GROUP = 1 << 30  # more was taken by another process
_PLENTY = 4 << 30
_SAMPLE_EVERY = 2.0
_OUT_OF_MEMORY = ("out of memory", "_ALLOC_FAILED", "GPU memory for NCCL")
_WORTH_NAMING = 16 << 20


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


class Cache(Listener):
    """How much of torch's cache is not needed. The driver counts it as used."""

    def __init__(self, device: torch.device) -> None:
        self.spare = 0
        self._device, self._sampled, self._peak_before = device, 0.0, 0

    def after_step(self, optimizer: Any) -> None:
        """In training, collectives are always pending, so the side thread may never ask."""
        if self._device.type == "cuda":
            self.sample()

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


def ran_out(error: BaseException | None, depth: int = 5) -> bool:
    """Also where a library has wrapped the error in one of its own."""
    if error is None or not depth:
        return False
    is_memory = isinstance(error, RuntimeError) and any(words in repr(error.args) for words in _OUT_OF_MEMORY)
    return is_memory or ran_out(error.__cause__, depth - 1)


def drop_graphs(variables: dict[str, Any], identities_before: Mapping[str, int]) -> None:
    """A `loss` or an output that the failed cell assigned keeps all of its batch's activations alive. Values stay."""
    for name, value in list(variables.items()):
        if identities_before.get(name) == id(value):
            continue
        for tensor in _tensors(value):
            if tensor.grad_fn is not None:
                with contextlib.suppress(RuntimeError):  # a view
                    tensor.detach_()
            if tensor.grad_fn is not None and tensor is value:
                variables[name] = tensor.detach()


def advice(variables: Mapping[str, Any], device: torch.device) -> str:
    sizes, seen = Counter[str](), set[int]()
    for name, value in list(variables.items()):
        for tensor in _tensors(value):
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cuda and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                sizes[name] += 0 if storage.data_ptr() in seen else storage.nbytes()
                seen.add(storage.data_ptr())
    largest = [f"{name} ({format_bytes(size)})" for name, size in sizes.most_common(3) if size >= _WORTH_NAMING]
    text = (
        "The GPU ran out of memory. The cell's temporary tensors have been freed, so `%hpc_ddp debug` can't show them. "
        f"{format_bytes(torch.cuda.memory_allocated(device))} is still in use. Try again with a smaller batch"
    )
    if not largest:
        return f"{text}."
    return f"{text}, or `del` what you don't need. The largest variables: {', '.join(largest)}."


def _tensors(value: Any, depth: int = 3) -> Iterator[torch.Tensor]:
    """Goes by `type`, since `isinstance` would wake a lazy object."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield value
    elif issubclass(kind, torch.nn.Module):
        yield from value.parameters() if is_module(value) else ()
    elif depth and issubclass(kind, torch.optim.Optimizer):
        yield from _tensors(vars(value).get("state"), depth)
    elif depth and issubclass(kind, dict | list | tuple):
        for item in list(dict.values(value) if issubclass(kind, dict) else value):
            yield from _tensors(item, depth - 1)
