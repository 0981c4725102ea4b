"""Finds what a rank has to save: its variables, the training's objects inside them, and the parts of those."""

import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hpc_session.engine.compat import rebuilding, trainers, zero
from hpc_session.engine.training.objects.object_registry import parameters_of
from hpc_session.engine.training.objects.variables import attributes_of, is_module
from hpc_session.protocol.save_format import TRAINING_KINDS, Step, VariableKind

_DEEPEST, _LARGEST_HOLDER = 3, 200
_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
WRAPPER = "#"  # in a part's path, before the kind of wrapper


@dataclass
class Found:
    name: str
    value: Any
    kind: VariableKind
    holder: str = ""
    path: list[Step] = field(default_factory=list)
    is_local: bool = False


def kind_of(value: Any, name: str = "") -> VariableKind:
    """It runs none of the value's code."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return "import"
    if issubclass(kind, _CODE):
        if getattr(value, "__module__", "") == "__main__":
            return "definition" if value.__qualname__ == name else "value"
        return "value" if "<" in value.__qualname__ or hasattr(value, "__wrapped__") else "import"
    if zero.is_engine(value) or (issubclass(kind, Optimizer) and attributes_of(value)):
        return "optimizer"
    if is_module(value):
        return "model"
    if issubclass(kind, LRScheduler | torch.amp.GradScaler):
        return "helper"
    return "trainer" if trainers.is_trainer(value) else "value"


def submodules(model: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By paths that are the same with and without wrappers."""
    if wrapped := rebuilding.wrapped_by(model):
        yield prefix + WRAPPER + wrapped[0], model
        yield from submodules(wrapped[1], prefix)
        return
    yield prefix, model
    for name, child in model.named_children():
        yield from submodules(child, f"{prefix}{name}.")


def parameters(model: Any) -> dict[str, Any]:
    return {
        path + name: each for path, part in submodules(model) for name, each in part.named_parameters(recurse=False)
    }


def buffers(model: Any) -> dict[str, Any]:
    return {path + name: each for path, part in submodules(model) for name, each in part.named_buffers(recurse=False)}


def innermost(optimizer: Any) -> Any:
    """The one that makes the steps."""
    while isinstance(inner := attributes_of(optimizer).get("optimizer"), Optimizer) or (
        zero.is_engine(optimizer) and inner
    ):
        optimizer = inner
    return optimizer


def parts(value: Any) -> dict[str, Any]:
    """What other variables may refer to inside it, by paths that hold whether it is made or filled in place."""
    kind = kind_of(value)
    if kind == "model":
        held = {
            f"{path}@{name}": each
            for path, part in submodules(value)
            for name, each in vars(part).items()
            if kind_of(each) in ("optimizer", "helper")
        }
        return dict(submodules(value)) | parameters(value) | buffers(value) | held
    if zero.is_engine(value):
        return zero.engine_parts(value)
    if kind == "optimizer":
        groups = {f"groups.{index}": group for index, group in enumerate(value.param_groups)}
        own = {f"parameters.{index}": each for index, each in enumerate(parameters_of(value))}
        return {"groups": value.param_groups, "innermost": innermost(value)} | groups | own
    return {}


def follow(value: Any, path: Iterable[Step]) -> Any:
    for step, key in path:
        value = value[key] if step == "item" else getattr(value, str(key))
    return value


def find(variables: Mapping[str, Any], local: Iterable[tuple[str, Mapping[str, Any]]]) -> list[Found]:
    """In the order of saving. `local` has the names and variables of functions that run, or that an error has left."""
    found = [Found(name, value, kind_of(value, name)) for name, value in variables.items()]
    seen = {id(each.value) for each in found}
    for each in list(found):
        found += _inside(each, seen, _DEEPEST)
    seen.update(id(part) for each in found if each.kind == "trainer" for part in trainers.parts_of(each.value))
    for function, values in local:
        for name, value in values.items():
            taken = name in variables or any(each.name == name for each in found if each.is_local)
            outer = Found(f"{function}_{name}" if taken else name, value, kind_of(value), is_local=True)
            if id(value) not in seen and name.isidentifier() and name[0] != "_":
                seen.add(id(value))
                inner = _inside(outer, seen, 1)
                found += [outer, *inner] if outer.kind in TRAINING_KINDS else inner
    order = get_args(VariableKind)
    # What wraps or holds another comes first, so that the other is a part of it.
    return sorted(found, key=lambda each: (order.index(each.kind), not zero.is_engine(each.value), -_extent(each)))


def _extent(found: Found) -> int:
    if found.kind == "model":
        return sum(1 for _ in submodules(found.value))
    return int(found.kind == "optimizer" and innermost(found.value) is not found.value)


def _inside(outer: Found, seen: set[int], depth: int) -> list[Found]:
    found = []
    for suffix, step, value in _children(outer) if depth else ():
        if id(value) not in seen and type(value) not in (int, float, str):
            seen.add(id(value))
            path = [*outer.path, step] if step else []
            inner = Found(outer.name + suffix, value, kind_of(value), outer.holder or outer.name, path, outer.is_local)
            is_training = inner.kind in TRAINING_KINDS
            found += [inner] * is_training + _inside(inner, seen, max(depth - 1, is_training))
    return found


def _children(outer: Found) -> list[tuple[str, Step | None, Any]]:
    value, kind = outer.value, type(outer.value)
    if outer.kind == "model":
        held = {path.partition("@")[::2]: part for path, part in parts(value).items() if "@" in path}
        return [(f".{path.partition(WRAPPER)[0]}{name}", None, part) for (path, name), part in held.items()]
    if outer.kind == "trainer" or zero.is_engine(value):
        name, model = trainers.model_of(value) if outer.kind == "trainer" else ("module", value.module)
        return [(f".{name}", ("attribute", name), model)]
    if outer.kind != "value" or issubclass(kind, _CODE) or kind.__module__.startswith("accelerate.accelerator"):
        return []
    if issubclass(kind, dict | list | tuple):
        base: Any = next(each for each in (dict, list, tuple) if issubclass(kind, each))
        items = dict.items(value) if base is dict else enumerate(base.__iter__(value))
        is_small = base.__len__(value) <= _LARGEST_HOLDER
        return [
            (f"[{key!r}]", ("item", key), each) for key, each in (items if is_small else ()) if type(key) in (str, int)
        ]
    attributes = attributes_of(value)
    named = list(attributes.items()) if len(attributes) <= _LARGEST_HOLDER else []
    return [(f".{name}", ("attribute", name), each) for name, each in named if type(name) is str]
