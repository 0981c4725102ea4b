"""The user's variables, as messages name them. A dotted name reaches one attribute, or one entry of a dict."""

import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hpc_session.engine.compat.names import COMPILED_MODULE
from hpc_session.errors import HpcSessionError, nearest

TRAINING_KINDS = (torch.nn.Module, Optimizer, LRScheduler, torch.amp.GradScaler)
PER_RANK = ("rank", "local_rank")
_NOT_LOOKED_INTO = (types.ModuleType, type, types.FunctionType, LRScheduler, Optimizer)
_LARGEST_HOLDER = 200


class Variables:
    """Goes by `type` and `__dict__`, since `isinstance` and `getattr` would run the user's code."""

    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.hidden: set[str] = set()  # IPython's own

    def top_level(self) -> list[tuple[str, Any]]:
        return [(name, value) for name, value in _public(self.namespace) if name not in self.hidden]

    def reachable(self, kinds: tuple[type, ...] = ()) -> Iterator[tuple[str, Any]]:
        top = self.top_level()
        yield from _public(dict(top), kinds) if kinds else top
        for name, value in top:
            if (
                not issubclass(type(value), _NOT_LOOKED_INTO)
                and len(inside := attributes_of(value, with_items=True)) <= _LARGEST_HOLDER
            ):
                yield from ((f"{name}.{key}", item) for key, item in _public(inside, kinds))

    def name_of(self, wanted: Any) -> str | None:
        """A DDP model also goes by the name of what it wraps, or of the compiled module that wraps it."""
        reachable = list(self.reachable()) if wanted is not None else []
        for candidate in (wanted, wanted.module) if isinstance(wanted, DistributedDataParallel) else (wanted,):
            for name, value in reachable:
                children = dict(torch.nn.Module.named_children(value)) if is_module(value) else {}
                if value is candidate or children.get(COMPILED_MODULE) is candidate:
                    return name
        return None

    def numbers(self, *kinds: type) -> dict[str, float]:
        return {name: value for name, value in self.reachable(kinds) if name not in PER_RANK}

    def look_up(self, name: str) -> Any:
        holder, last = self._holder(name)
        if isinstance(holder, dict) and last in holder:
            return holder[last]
        if holder is not self.namespace and hasattr(holder, last):
            return getattr(holder, last)
        raise HpcSessionError(f"There is no variable {name}.{nearest(name, dict(self.reachable()))}", "no_variable")

    def assign(self, name: str, value: Any) -> None:
        holder, last = self._holder(name)
        if isinstance(holder, dict):
            holder[last] = value
        else:
            setattr(holder, last, value)

    def _holder(self, name: str) -> tuple[Any, str]:
        path, _, last = name.rpartition(".")
        return self.look_up(path) if path else self.namespace, last


def is_module(value: Any) -> bool:
    """Not one whose constructor has failed. A compiled one has its mode as a property."""
    kind = type(value)
    return issubclass(kind, torch.nn.Module) and ("training" in vars(value) or "training" in vars(kind))


def attributes_of(value: Any, with_items: bool = False) -> dict[Any, Any]:
    if with_items and issubclass(type(value), dict):
        return dict(dict.items(value)) if dict.__len__(value) <= _LARGEST_HOLDER else {}
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def _public(entries: dict[Any, Any], kinds: tuple[type, ...] = ()) -> list[tuple[str, Any]]:
    items = [pair for pair in list(entries.items()) if not kinds or type(pair[1]) in kinds]
    return [(key, item) for key, item in items if type(key) is str and key.isidentifier() and key[0] != "_"]
