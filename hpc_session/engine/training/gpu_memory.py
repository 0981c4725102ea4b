"""A rank's GPU memory in training: what is only cached, and what can be given back once it has run out."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from hpc_session.engine.groups.group_memory import Cache
from hpc_session.engine.training.objects.variables import is_module
from hpc_session.engine.training.steps import Listener
from hpc_session.util.units import format_bytes

_OUT_OF_MEMORY = ("out of memory", "_ALLOC_FAILED", "GPU memory for NCCL")
_WORTH_NAMING = 16 << 20


class CacheSampler(Listener):
    """In training, collectives are always pending, so the control thread may never ask."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def after_step(self, optimizer: Any) -> None:
        self._cache.sample()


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
