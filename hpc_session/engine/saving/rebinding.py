"""Points what a restore has kept at the variables that it has replaced.

A set-up cell's function may have `history` as a default, and its model a hook that holds `masks`. They would otherwise
go on with the old ones. Other variables that hold those are the user's own business, and are left alone.
"""

import gc
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from hpc_session.engine.compat import rebuilding
from hpc_session.engine.groups import handles
from hpc_session.engine.saving.pickling import has_identity

_DEEPEST, _MOST, _LARGEST = 6, 500_000, 1000


def rebind(kept: Iterable[Any], replaced: Iterable[tuple[Any, Any]]) -> None:
    pairs = [pair for old, new in replaced for pair in _with_items(old, new)]
    if pairs := [
        (old, new)
        for old, new in pairs
        if old is not new and has_identity(old) and type(old).__name__ == type(new).__name__
    ]:
        handles.replace_within(_reachable(kept, {id(old) for old, _ in pairs}), pairs)


def _with_items(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    yield old, new
    if type(old) is type(new) is dict and len(old) <= _LARGEST:
        yield from ((old[key], new[key]) for key in old if type(key) in (str, int) and key in new)
    elif type(old) is type(new) is list and len(old) == len(new) <= _LARGEST:
        yield from zip(old, new, strict=True)


def _reachable(kept: Iterable[Any], seen: set[int]) -> list[Any]:
    found: list[Any] = []
    latest = [part for each in kept for part in (each.modules() if isinstance(each, torch.nn.Module) else [each])]
    for _ in range(_DEEPEST):
        latest = list({id(each): each for each in latest if id(each) not in seen}.values())[: _MOST - len(found)]
        seen.update(map(id, latest))
        found += latest
        latest = [inner for each in latest for inner in _inside(each)]
    return found


def _inside(value: Any) -> list[Any]:
    """Never a module's globals."""
    kind = type(value)
    if kind is types.FunctionType:
        return [value.__defaults__, value.__kwdefaults__, *(value.__closure__ or ())]
    if issubclass(kind, torch.Tensor):
        return [hook for hooks in rebuilding.tensor_hooks(value) for hook in hooks]
    if issubclass(kind, type):
        return list(vars(value).values()) if value.__module__ == "__main__" else []
    return [] if issubclass(kind, types.ModuleType | types.FrameType) else gc.get_referents(value)
