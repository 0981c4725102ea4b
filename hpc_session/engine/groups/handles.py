"""Replaces old process groups by new ones, wherever Python holds them.

A group can't be revived, and meshes, FSDP2, DeepSpeed, pipeline stages and the user's own variables all keep the one
that they were given. The garbage collector knows who refers to what, so no list of such libraries is needed. A holder
that is missed, such as a paused generator, raises when it next uses its group.
"""

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable
from itertools import compress, filterfalse
from typing import Any

Replacements = dict[int, Any]  # by the id of the old object, which the caller keeps alive
_DEEPEST = 4  # tuples within tuples


def replace_everywhere(pairs: list[tuple[Any, Any]]) -> None:
    """Each pair is an old object and its replacement."""
    unlisted = _unlisted() if pairs else []
    _replace(pairs, lambda olds, new: gc.get_referrers(*olds) + _holders(unlisted, new))


def replace_within(holders: list[Any], pairs: list[tuple[Any, Any]]) -> None:
    _replace(pairs, lambda _, new: _holders(holders, new))


def _replace(pairs: list[tuple[Any, Any]], find: Callable[[tuple[Any, ...], Replacements], list[Any]]) -> None:
    for _ in range(_DEEPEST):
        if not pairs:
            return
        new, olds = {id(old): replacement for old, replacement in pairs}, tuple(old for old, _ in pairs)
        own = {id(pairs), id(olds), *map(id, pairs)}
        holders = [item for item in find(olds, new) if id(item) not in own]
        # A tuple can't be changed, so it is itself replaced in the next round.
        pairs = [(item, _tuple_with(item, new)) for item in holders if issubclass(type(item), tuple)]
        for holder in holders:
            _replace_in_class(holder, new)
            _replace_in(holder, new)
        holders.clear()


def _unlisted() -> list[Any]:
    """The collector lists neither what existed before the fork, nor dicts and tuples that hold only simple things."""
    found = [vars(module) for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    latest = gc.get_objects() + found
    for _ in range(_DEEPEST):
        # Without a loop in Python, since a large library brings millions of references.
        untracked = list(filterfalse(gc.is_tracked, gc.get_referents(*latest)))
        latest = list(compress(untracked, map({dict, tuple}.__contains__, map(type, untracked))))
        found += latest
    return found


def _holders(candidates: list[Any], new: Replacements) -> list[Any]:
    """Divides the list wherever it refers to any of them."""
    if new.keys().isdisjoint(map(id, gc.get_referents(*candidates))):
        return []
    if len(candidates) == 1:
        return candidates
    size = max(1, len(candidates) // 256)
    parts = (candidates[start : start + size] for start in range(0, len(candidates), size))
    return [holder for part in parts for holder in _holders(part, new)]


def _replace_in_class(holder: Any, new: Replacements) -> None:
    """A class caches its attributes, so it must hear of a change to its dict."""
    if type(holder) is dict and "__module__" in holder:
        for kind in [item for item in gc.get_referrers(holder) if issubclass(type(item), type)]:
            for name, value in list(vars(kind).items()):
                if id(value) in new:
                    type.__setattr__(kind, name, new[id(value)])


def _tuple_with(old: Any, new: Replacements) -> Any:
    return tuple.__new__(type(old), [new.get(id(item), item) for item in old])


def _replace_in(holder: Any, new: Replacements) -> None:
    kind = type(holder)
    if issubclass(kind, dict):
        for key, value in list(dict.items(holder)):
            if id(key) in new:
                del holder[key]
            if id(key) in new or id(value) in new:
                holder[new.get(id(key), key)] = new.get(id(value), value)
    elif issubclass(kind, list):
        holder[:] = [new.get(id(item), item) for item in holder]
    elif issubclass(kind, set):
        holder ^= {each for item in holder if id(item) in new for each in (item, new[id(item)])}
    elif kind is types.CellType:
        holder.cell_contents = new[id(holder.cell_contents)]
    elif kind is functools.partial:
        holder.__setstate__((holder.func, new.get(id(holder.args), holder.args), holder.keywords, vars(holder)))
    elif kind is types.FunctionType:
        holder.__defaults__ = new.get(id(holder.__defaults__), holder.__defaults__)
    if not issubclass(kind, type | tuple):
        _replace_attributes(holder, new)


def _replace_attributes(holder: Any, new: Replacements) -> None:
    with contextlib.suppress(AttributeError):  # it has none
        if type(attributes := object.__getattribute__(holder, "__dict__")) is dict:
            _replace_in(attributes, new)
    for base in type(holder).__mro__:
        for slot in [item for item in vars(base).values() if type(item) is types.MemberDescriptorType]:
            with contextlib.suppress(AttributeError):  # empty, or read-only
                if id(value := slot.__get__(holder)) in new:
                    slot.__set__(holder, new[id(value)])
