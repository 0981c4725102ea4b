"""`pull --gather`: pickles sharded tensors and models as plain ones. All ranks do it together, in one order."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from hpc_session.errors import HpcSessionError
from hpc_session.util.units import format_bytes
from hpc_session.values import serialization

FSDP = ("torch.distributed.fsdp", "torch.distributed._composable")  # the modules that their hooks are from
SHARDING = (*FSDP, "torch.distributed.tensor")
_OF_SHARDING = ("__composable_api_", "_is_fsdp_", "_fsdp_")  # attributes of a module


def require_same_order(values: dict[str, Any]) -> None:
    """Otherwise one rank's shard of a tensor would be joined with another rank's shard of another."""
    found = list(_shards("", values, {}))
    digests: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(repr(found).encode()).digest())
    if len(set(digests)) > 1 or any("{set}" in path for path, _ in found):
        raise HpcSessionError(
            f"Cannot gather {', '.join(values)}: the ranks hold their sharded tensors in different orders, or in a "
            "set. Put them into a list or a dict, filled in the same order on all ranks. Nothing was copied.",
            "cannot_copy",
        )


def _shards(path: str, value: Any, seen: dict[int, str]) -> Iterator[tuple[str, str]]:
    """Each sharded tensor's place and shape, in the order in which its containers hold it."""
    kind = type(value)
    if id(value) in seen or issubclass(kind, str | int | float | type | ModuleType | FunctionType):
        return
    seen[id(value)] = path
    parts: Iterable[tuple[object, Any]] = ()
    if issubclass(kind, DTensor):
        yield path, f"{value.shape} {value.dtype} {value.placements}"
    elif issubclass(kind, dict):
        parts = [(key if isinstance(key, str | int) else seen.get(id(key)), part) for key, part in value.items()]
        parts += [("{key}", key) for key in value]
    elif issubclass(kind, list | tuple | deque):
        parts = enumerate(value)
    elif issubclass(kind, set | frozenset):
        parts = (("{set}", part) for part in value)
    elif not issubclass(kind, torch.Tensor):
        parts = [item for item in getattr(value, "__dict__", {}).items() if not item[0].startswith(_OF_SHARDING)]
    for name, part in parts:
        yield from _shards(f"{path}/{name}", part, seen)


class Gatherer:
    def __init__(self, keeps: bool) -> None:
        self._keeps, self._size = keeps, 0

    def reduce(self, value: Any) -> Any:
        """Pickle's recipe for a tensor or a module, or None for one that isn't sharded."""
        if isinstance(value, DTensor):
            return self._whole(value)
        if not isinstance(value, torch.nn.Module):
            return None
        if isinstance(value, FSDPModule):
            value.reshard()  # after a forward pass it may hold a copy of lower precision
        elif not has_hooks(value, SHARDING):
            return None
        state = attributes_without(value.__getstate__(), SHARDING)
        plain = next(kind for kind in type(value).__mro__ if not issubclass(kind, FSDPModule))
        return serialization.empty, (plain,), state

    def _whole(self, tensor: DTensor) -> Any:
        self._size += tensor.numel() * tensor.element_size()
        if self._size > serialization.LIMIT:  # which all ranks see alike
            raise ValueError(
                f"it is over the limit of {format_bytes(serialization.LIMIT)}. Save it with "
                "torch.distributed.checkpoint"
            )
        with torch.no_grad():
            whole = tensor.full_tensor()
        if not self._keeps:
            return int, ()
        whole = whole.detach().cpu()
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return serialization.same, (torch.nn.Parameter(whole, tensor.requires_grad) if is_parameter else whole,)


def has_hooks(module: Any, owners: tuple[str, ...]) -> bool:
    return any(_is_from(hook, owners) for hooks in _hooks(vars(module)).values() for hook in hooks.values())


def attributes_without(attributes: dict[str, Any], owners: tuple[str, ...]) -> dict[str, Any]:
    """A module's, without FSDP2's own, and without the hooks of these packages."""
    state = {name: part for name, part in attributes.items() if not name.startswith(_OF_SHARDING)}
    state = {name: part for name, part in state.items() if not _is_fsdps_method(part)}
    for name, hooks in _hooks(state).items():
        state[name] = type(hooks)((key, hook) for key, hook in hooks.items() if not _is_from(hook, owners))
    return state


def _hooks(attributes: dict[str, Any]) -> dict[str, dict[int, Any]]:
    return {name: part for name, part in attributes.items() if name.endswith("_hooks") and isinstance(part, dict)}


def _is_fsdps_method(part: Any) -> bool:
    """As `register_fsdp_forward_method` puts over the class's own."""
    return type(part) is MethodType and "distributed/fsdp/" in part.__func__.__code__.co_filename


def _is_from(hook: Any, owners: tuple[str, ...]) -> bool:
    for wrapped in ("hook", "func"):
        hook = getattr(hook, wrapped, hook)
    return str(getattr(hook, "__module__", "")).startswith(owners)
