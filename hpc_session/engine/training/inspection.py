"""A rank's side of `compare` and `sync`."""

import functools
import types
from typing import Any

import numpy
import torch
from torch.distributed.tensor import DTensor

from hpc_session.engine.groups.group import Group
from hpc_session.engine.training.objects import checksums, copying, state_tree
from hpc_session.engine.training.objects.variables import PER_RANK, TRAINING_KINDS, Variables
from hpc_session.engine.training.steps import Steps
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import cell_link, messages

_MOST_PARTS = 5000  # of more, one checksum is sent, or for a model one of each kind
_SETTINGS = (bool, int, float, str, tuple, types.FunctionType)
_SHARDING = ("ZeroRedundancyOptimizer", "FullyShardedDataParallel")


def describe(names: list[str], variables: Variables) -> dict[str, cell_link.VariableSummary]:
    """Without names: the models, the optimizers with their helpers, and the integers."""
    usual = [
        name
        for name, value in variables.top_level()
        if issubclass(type(value), TRAINING_KINDS) or (type(value) is int and name not in (*PER_RANK, "world_size"))
    ]
    found = {}
    for name in names or usual:
        try:
            value = variables.look_up(name)
        except HpcSessionError:  # the client sees which ranks lack it
            continue
        found[name] = _summarize(value)
    return found


def _summarize(value: Any) -> cell_link.VariableSummary:
    # These keep their shards in plain tensors.
    is_zero = type(value).__name__ == "DeepSpeedEngine" and bool(value.zero_optimization())
    summary = cell_link.VariableSummary(is_sharded=is_zero or type(value).__name__ in _SHARDING)
    summary.kind = next((kind.__name__ for kind in TRAINING_KINDS if isinstance(value, kind)), "")
    summary.kind = summary.kind or (type(value).__name__ if state_tree.has_state_dict(value) else "")
    if type(value) is torch.nn.Parameter:
        summary.kind = f"Parameter {value.shape} {value.dtype}"
    if isinstance(value, int | float | str | None):
        summary.text = messages.printable(f"{value!r:.40}")
    if not summary.is_sharded:
        _add(summary, value, "", {})
    if len(summary.parts) > _MOST_PARTS:
        kinds = {
            path: path.partition(".")[0] + "." if isinstance(value, torch.nn.Module) else "" for path in summary.parts
        }
        summary.parts = {
            kind: checksums.of_text(repr(sorted(item for item in summary.parts.items() if kinds[item[0]] == kind)))
            for kind in set(kinds.values())
        }
    return summary


def _add(summary: cell_link.VariableSummary, value: Any, prefix: str, seen: dict[int, Any]) -> None:
    summary.hidden += map(messages.printable, state_tree.hidden_in(value))
    tree = state_tree.of_variable(value, lambda _: None).tree
    tree = tree | _settings(value) if isinstance(value, torch.nn.Module) else tree
    for inner, leaf in state_tree.leaves(tree).items():
        path = messages.printable(state_tree.name_path((prefix, *inner)))
        while path in summary.parts:  # keys such as 1 and "1"
            path += "'"
        if isinstance(leaf, TRAINING_KINDS) or (seen and isinstance(leaf, torch.nn.Parameter)):
            summary.holds = summary.holds or path
        if torch.nn.parameter.is_lazy(leaf):
            summary.parts[path] = 0  # it has no values yet
        elif isinstance(leaf, DTensor) and not all(placement.is_replicate() for placement in leaf.placements):
            summary.is_sharded = True
        elif isinstance(leaf, torch.Tensor):
            summary.parts[path] = checksums.of_tensor(leaf.to_local() if isinstance(leaf, DTensor) else leaf)
        elif isinstance(leaf, numpy.ndarray) and not leaf.dtype.hasobject:
            summary.parts[path] = checksums.of_text(repr((leaf.shape, leaf.dtype)).encode() + leaf.tobytes())
        elif isinstance(leaf, int | float | complex | str | bytes | None) or state_tree.is_empty(leaf):
            summary.parts[path] = checksums.of_text(repr(leaf))
        elif isinstance(leaf, type | types.BuiltinFunctionType | types.ModuleType):
            summary.parts[path] = checksums.of_text(f"{getattr(leaf, '__module__', '')} {leaf.__name__}")
        elif id(leaf) not in seen:
            seen[id(leaf)] = leaf
            try:
                _add(summary, _opened(leaf), path, seen)
            except Exception:  # whatever its own pickling raises
                summary.unchecked.append(path)


def _settings(model: torch.nn.Module) -> dict[str, Any]:
    """Each layer's class, mode and plain attributes, such as a dropout's rate."""
    found = {}
    for name, layer in state_tree.unwrapped(model).named_modules():
        plain = {key: part for key, part in vars(layer).items() if type(part) in _SETTINGS and key[0] != "_"}
        found[name] = plain | {"__class__": type(layer).__name__}
    return {"settings": found}


def _opened(leaf: Any) -> Any:
    """What pickle would store. The pickle itself differs by its tensors' addresses, and by the order of a set."""
    if isinstance(leaf, TRAINING_KINDS):
        return leaf
    if isinstance(leaf, types.FunctionType):
        closure = [cell.cell_contents for cell in leaf.__closure__ or ()]
        return {"code": leaf.__code__, "defaults": [leaf.__defaults__, leaf.__kwdefaults__], "closure": closure}
    if isinstance(leaf, types.CodeType):
        return [leaf.co_code, leaf.co_names, leaf.co_consts]
    if isinstance(leaf, set | frozenset):
        return sorted(leaf, key=repr)
    if isinstance(reduced := leaf.__reduce_ex__(4), str):
        return reduced
    _, arguments, attributes, items, entries = (*reduced, None, None, None)[:5]
    found = {"": attributes} if not isinstance(attributes, dict) else dict(attributes)
    return found | dict(entries or ()) | {"__class__": arguments, "items()": list(items or ())}


def sync(names: list[str], source: int, variables: Variables, steps: Steps, group: Group) -> None:
    """The client has checked that the source has them all, and that none is sharded."""
    states, optimizers = {}, []
    for name in names:
        try:
            value = variables.look_up(name)
        except HpcSessionError:
            value = None
        states[name] = state_tree.of_variable(value, functools.partial(variables.assign, name))
        optimizers += [value] if isinstance(value, torch.optim.Optimizer) else []
    try:
        copying.copy(states, source, group)
    except copying.CopyRefused as refusal:
        raise HpcSessionError(f"Nothing was copied: {refusal}.", "cannot_copy") from None
    for optimizer in optimizers:
        steps.totals[optimizer] = group.reduce(steps.totals.get(optimizer, 0) * (group.spec.rank == source), 0)[0]
