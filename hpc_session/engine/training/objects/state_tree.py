"""An object's state, as a tree of dicts and lists with tensors and plain values for leaves.

Trees share their tensors with the object, so filling a tree's tensors changes the object. `write` does the rest.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.swa_utils import AveragedModel

from hpc_session.engine.compat.names import CHAINED_SCHEDULERS, COMPILED_MODULE, STATE_HOOKS
from hpc_session.engine.training.objects.object_registry import parameters_of

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.Tensor)
Path = tuple[Any, ...]


@dataclass
class State:
    tree: Any
    write: Callable[[Any], None] | None = None  # None: it has only tensors, and they can't be replaced


def transform(tree: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """The same tree, with `change(path, leaf)` for each leaf. It only opens containers that it can make again."""
    if type(tree) is dict and tree:
        return {key: transform(item, change, (*path, key)) for key, item in tree.items()}
    if type(tree) in (list, tuple) and tree:
        return type(tree)(transform(item, change, (*path, index)) for index, item in enumerate(tree))
    return change(path, tree)


def leaves(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    transform(tree, found.__setitem__)
    return found


def is_empty(leaf: Any) -> bool:
    return type(leaf) in (dict, list, tuple) and not leaf


def name_path(path: Path) -> str:
    return ".".join(filter(None, map(str, path)))


def hidden_in(value: Any) -> list[str]:
    """The parts of a model or an optimizer that hold state outside its tree, such as packed or slow weights."""
    if isinstance(value, torch.nn.Module):
        plain = torch.nn.Module
        return [
            name or type(module).__name__
            for name, module in value.named_modules()
            if any(getattr(type(module), method, None) is not getattr(plain, method, None) for method in STATE_HOOKS)
        ]
    if not isinstance(value, Optimizer):
        return []
    known = {id(value.state), id(value.param_groups), id(value.defaults), *map(id, parameters_of(value))}
    return [
        name
        for name, item in vars(value).items()
        if id(item) not in known and name not in ("grad_scale", "found_inf")
        for leaf in leaves(dict(item) if isinstance(item, dict) else item).values()
        if (isinstance(leaf, torch.Tensor) and id(leaf) not in known)
        or (isinstance(leaf, Optimizer) and leaf.state is not value.state)
    ][:1]


def unwrapped(module: Any) -> Any:
    while isinstance(module, DistributedDataParallel) or hasattr(module, COMPILED_MODULE):  # or compiled
        module = module.module if isinstance(module, DistributedDataParallel) else getattr(module, COMPILED_MODULE)
    return module


def of_module(module: Any) -> State:
    module = unwrapped(module)
    return State({"parameters": dict(module.named_parameters()), "buffers": dict(module.named_buffers())})


def of_average(average: AveragedModel) -> State:
    """Without the buffers, which each rank has from its own data."""
    return State([*average.module.parameters(), average.n_averaged])


def of_optimizer(optimizer: Any, parameters: list[Any] | None = None) -> State:
    """All of it, or only what concerns these parameters."""
    chosen = parameters_of(optimizer) if parameters is None else parameters
    wanted = set(map(id, chosen))
    groups = [group for group in optimizer.param_groups if wanted.intersection(map(id, group["params"]))]

    def write(tree: Any) -> None:
        for parameter, state in zip(chosen, tree["state"], strict=True):
            optimizer.state.pop(parameter, None)
            optimizer.state.update({parameter: state} if state else {})
        for group, options in zip(groups, tree["groups"], strict=True):
            group.update(options)
        vars(optimizer).update(tree["counters"])

    tree = {
        "state": [dict(optimizer.state.get(parameter, {})) for parameter in chosen],
        "groups": [{key: value for key, value in group.items() if key != "params"} for group in groups],
        "counters": {name: value for name, value in vars(optimizer).items() if type(value) in (int, float)},
    }
    return State(tree, write)


def of_scheduler(scheduler: Any) -> State:
    """With the schedulers that it chains. `state_dict` would leave out what a lambda or a subclass holds."""
    links = chain(scheduler)

    def write(tree: Any) -> None:
        for link, attributes in zip(links, tree, strict=True):
            vars(link).update(attributes)

    return State([_plain_attributes(link) for link in links], write)


def chain(scheduler: Any) -> list[Any]:
    return [scheduler, *(link for part in getattr(scheduler, CHAINED_SCHEDULERS, ()) for link in chain(part))]


def of_scheduler_with_rates(scheduler: Any) -> State:
    """Most schedulers compute the next rate from the optimizer's present one."""
    own, groups = of_scheduler(scheduler), scheduler.optimizer.param_groups

    def write(tree: Any) -> None:
        assert own.write
        own.write(tree["schedule"])
        for group, rate in zip(groups, tree["lr"], strict=True):
            group["lr"] = rate

    return State({"schedule": own.tree, "lr": [group["lr"] for group in groups]}, write)


def of_scaler(scaler: Any) -> State:
    return State(_plain_attributes(scaler), vars(scaler).update)


def _plain_attributes(item: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(item).items()
        if all(isinstance(leaf, _PLAIN) or is_empty(leaf) for leaf in leaves(value).values())
    }


def has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def of_variable(value: Any, assign: Callable[[Any], None]) -> State:
    """Whatever the user names. Others may hold the same object, so it is changed in place where it can be."""
    if isinstance(value, torch.nn.Module):
        return of_module(value)
    if isinstance(value, Optimizer):
        return of_optimizer(value)
    if isinstance(value, LRScheduler):
        return of_scheduler_with_rates(value)
    if isinstance(value, torch.amp.GradScaler):
        return of_scaler(value)
    if has_state_dict(value):
        return State(dict(value.state_dict()), value.load_state_dict)

    def write(new: Any) -> None:
        if type(new) is type(value) and type(value) is list:
            value[:] = new
        elif type(new) is type(value) and isinstance(value, dict | set):
            value.clear()
            value.update(new)
        else:
            assign(new)

    return State(value, write)
