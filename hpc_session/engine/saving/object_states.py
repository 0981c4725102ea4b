"""The state of a model, an optimizer, a scheduler, a scaler or a trainer: taking it, and filling an object with it.

A state is plain data beside tensors with names. It needs no pickle of the object, so it also serves an object that
can't be pickled, and one that the user's set-up cells have made anew.
"""

import dataclasses
import re
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Protocol

import numpy
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from hpc_session.engine import sources
from hpc_session.engine.compat import rebuilding, trainers, zero
from hpc_session.engine.saving import discovery
from hpc_session.engine.training.objects.object_registry import parameters_of
from hpc_session.engine.training.objects.variables import attributes_of

State = dict[str, Any]
_SIMPLE = (bool, int, float, str, type(None), torch.Tensor, numpy.ndarray, numpy.float64)
_DEEPEST = 4
_OF_A_MODULE = set(vars(torch.nn.Module()))
_OF_ONE_RANK = re.compile("rank$|world_size|fsdp")


class StateStore(zero.Store, Protocol):
    def add(self, name: str, tensor: Any) -> None: ...


class StateSource(zero.Source, Protocol):
    def fill(self, name: str, target: Any) -> None: ...
    def new(self, name: str, on_gpu: bool) -> Any: ...


def local(tensor: Any) -> Any:
    """This rank's part of it, outside autograd."""
    detached = tensor.detach()
    return detached.to_local() if isinstance(tensor, DTensor) else detached


def is_plain(tensor: Any) -> bool:
    """Whether its bytes, with its dtype and shape, are all that it is."""
    if isinstance(tensor, DTensor):
        return is_plain(local(tensor))
    if torch.nn.parameter.is_lazy(tensor):
        return False
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    return is_dense and not rebuilding.has_own_dispatch(tensor)


# Models


def reshard(model: Any) -> None:
    """After a forward pass, FSDP2 may still show the gathered parameters."""
    for part in model.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def of_model(model: Any, store: StateStore, with_gradients: bool) -> State:
    parameters, buffers, others = discovery.parameters(model), discovery.buffers(model), {}
    if any("ds_id" in vars(each) for each in parameters.values()):
        raise TypeError("it is sharded by ZeRO stage 3. Use the engine's save_checkpoint")
    gradients = {
        f"{name}.grad": each.grad for name, each in parameters.items() if with_gradients and each.grad is not None
    }
    for name, tensor in (parameters | buffers | gradients).items():
        if is_plain(tensor):
            store.add(name, tensor)
        elif not torch.nn.parameter.is_lazy(tensor):
            others[name] = tensor.detach()
    parts = {id(each) for each in (*parameters.values(), *buffers.values())}
    return {
        "shapes": _shapes(parameters),
        "trained": [name for name, each in parameters.items() if each.requires_grad],
        "buffers": {name: each.is_cuda for name, each in buffers.items()},
        "others": others,
        "modules": {path: _of_module(part, parts) for path, part in discovery.submodules(model)},
        "is_distributed": _is_distributed(model),
        "on_gpu": any(each.is_cuda for each in parameters.values()),
    }


def _shapes(parameters: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: () if torch.nn.parameter.is_lazy(each) else tuple(each.shape) for name, each in parameters.items()}


def _is_distributed(model: Any) -> bool:
    is_wrapped = any(isinstance(part, DistributedDataParallel) for part in model.modules())
    return is_wrapped or any(isinstance(each, DTensor) for each in model.parameters())


def _of_module(module: Any, parts: set[int]) -> State:
    state: State = {"training": module.training}
    if isinstance(module, DistributedDataParallel):
        return state | {"buckets": rebuilding.buckets_of(module), "syncs": module.require_forward_param_sync}
    if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
        state["extra"] = module.get_extra_state()
    if isinstance(module, FSDPModule):
        state["fsdp"] = rebuilding.fsdp_settings(module)
    is_users = any(not _is_a_librarys(kind) for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
    own = {
        name: each for name, each in vars(module).items() if name not in _OF_A_MODULE and not _OF_ONE_RANK.search(name)
    }
    if is_users:
        return state | {"attributes": {name: each for name, each in own.items() if _is_data(each, parts, _DEEPEST)}}
    return state | {
        "attributes": {name: each for name, each in own.items() if name[0] != "_" and type(each) in (bool, float)}
    }


def _is_a_librarys(kind: type) -> bool:
    file = sources.file_of(sys.modules.get(kind.__module__))
    return kind.__module__ != "__main__" and (not file or sources.is_library(file))


def _is_data(value: Any, parts: set[int], depth: int) -> bool:
    """Such as a counter, a state that is carried from batch to batch, or a configuration."""
    kind = type(value)
    if kind in _SIMPLE or id(value) in parts or not depth:
        return kind in _SIMPLE and id(value) not in parts
    if kind in (list, tuple, dict, deque, OrderedDict, defaultdict):
        return all(_is_data(each, parts, depth - 1) for each in (value.values() if isinstance(value, dict) else value))
    is_record = kind in (SimpleNamespace, Namespace) or not (_is_a_librarys(kind) or callable(value))
    return is_record and _is_data(attributes_of(value), parts, depth - 1)


def fill_model(model: Any, state: State, source: StateSource, only: set[str] | None, has_graphs: bool) -> None:
    """`only` names the parameters that need it, in a model that has come from its pickle."""
    reshard(model)
    modules = dict(discovery.submodules(model))
    parameters, buffers = discovery.parameters(model), discovery.buffers(model)
    for name, on_gpu in state["buffers"].items():
        stored, (path, dot, last) = source.tensors.get(name), name.rpartition(".")
        if (
            stored
            and path + dot in modules
            and (name not in buffers or buffers[name].shape != (stored.whole or stored.shape))
        ):
            setattr(modules[path + dot], last, source.new(name, on_gpu))  # a cache, which has grown
            buffers.pop(name, None)
    with torch.no_grad():
        for name, tensor in (parameters | buffers).items():
            if only is not None and name not in only:
                continue
            if name in source.tensors:
                source.fill(name, tensor)
            elif name in state["others"]:
                tensor.copy_(state["others"][name])
    trained = set(state["trained"])
    for name, parameter in parameters.items():
        if not torch.nn.parameter.is_lazy(parameter):
            parameter.requires_grad_(name in trained)
        is_kept = has_graphs and parameter.grad is not None
        parameter.grad = parameter.grad.zero_() if is_kept else state["others"].get(f"{name}.grad")
        if f"{name}.grad" in source.tensors:
            source.fill(f"{name}.grad", gradient := parameter.grad if is_kept else torch.empty_like(parameter))
            parameter.grad = gradient
    for path, own in state["modules"].items():
        if path in modules:
            _fill_module(modules[path], own, only is not None)


def _fill_module(module: Any, state: State, is_made: bool) -> None:
    module.training = state["training"]
    if not is_made:
        vars(module).update(state.get("attributes", {}))
    if "extra" in state and not is_made:
        module.set_extra_state(state["extra"])
    if "fsdp" in state and isinstance(module, FSDPModule):
        rebuilding.set_fsdp_settings(module, state["fsdp"])
    if "buckets" in state:
        rebuilding.use_buckets(module, state["buckets"])
        module.require_forward_param_sync = state["syncs"]


# Optimizers


def _packed(parameters: list[Any], state: State, store: StateStore, prefix: str) -> State:
    """An optimizer's `state_dict`, without the tensors that the store has taken."""
    if not isinstance(state.get("state"), dict):
        return {"state_dict": state, "taken": {}}
    rest, taken = dict(state["state"]), {}
    for index, parameter in enumerate(parameters):
        if isinstance(own := rest.get(index), dict):
            rest[index] = dict(own)
            for key, value in own.items():
                if (
                    isinstance(value, torch.Tensor)
                    and is_plain(value)
                    and value.dim()
                    and value.shape == parameter.shape
                ):
                    store.add(name := f"{prefix}state.{index}.{key}", value)
                    rest[index][key], taken[name] = None, (index, key, value.device == parameter.device)
    return {"state_dict": state | {"state": rest}, "taken": taken}


def _unpacked(parameters: list[Any], packed: State, source: StateSource, present: Mapping[Any, State]) -> State:
    """Those tensors are sharded as their parameters are now. Any that are `present` are used again."""
    state: State = packed["state_dict"]
    for name, (index, key, is_beside) in packed["taken"].items():
        dtype = getattr(torch, source.tensors[name].dtype)
        tensor, device = present.get(parameters[index], {}).get(key), None if is_beside else "cpu"
        if not (torch.is_tensor(tensor) and (tensor.shape, tensor.dtype) == (parameters[index].shape, dtype)):
            tensor = torch.empty_like(parameters[index], dtype=dtype, device=device, requires_grad=False)
        source.fill(name, tensor)
        state["state"][index][key] = tensor
    return state


def of_optimizer(optimizer: Any, store: StateStore) -> State:
    if zero.is_engine(optimizer):
        state = zero.engine_state(optimizer, store)
        is_plain_one = optimizer.optimizer is not None and not zero.is_partitioned(optimizer)
        return state | ({"plain": of_optimizer(optimizer.optimizer, store)} if is_plain_one else {})
    parameters = parameters_of(optimizer)
    own = (
        zero.zero_state(optimizer, store)
        if zero.is_zero(optimizer)
        else _packed(parameters, optimizer.state_dict(), store, "")
    )
    return own | {"parameters": parameters, "group_sizes": _group_sizes(optimizer)}


def _group_sizes(optimizer: Any) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def fill_optimizer(optimizer: Any, state: State, source: StateSource) -> None:
    if zero.is_engine(optimizer):
        zero.fill_engine(optimizer, state, source)
        return fill_optimizer(optimizer.optimizer, state["plain"], source) if "plain" in state else None
    if "state_dict" not in state:
        return zero.fill_zero(optimizer, state, source)
    if type(optimizer).__module__.startswith("accelerate."):  # which needs its Accelerator, and that comes later
        optimizer = discovery.innermost(optimizer)
    parameters = parameters_of(optimizer)
    present, groups = dict(optimizer.state), list(optimizer.param_groups)
    optimizer.load_state_dict(loaded := _unpacked(parameters, state, source, present))
    # A CUDA graph or a variable may hold a step count, or a learning rate that is a tensor.
    pairs = [(own, optimizer.state.get(parameter, {})) for parameter, own in present.items()]
    for old, new in (*pairs, *zip(groups, optimizer.param_groups, strict=True)):
        for key in old.keys() & new.keys() if isinstance(old, dict) else ():
            if torch.is_tensor(old[key]) and torch.is_tensor(new[key]) and not old[key].dim() + new[key].dim():
                new[key] = old[key].copy_(new[key].detach())
    for index, key, _ in state["taken"].values():  # torch casts each to its parameter's dtype
        own, saved = optimizer.state.get(parameters[index], {}), loaded["state"][index][key]
        if key in own and own[key].dtype != saved.dtype:
            own[key] = saved


# The others


def of_helper(helper: Any) -> State:
    optimizer = getattr(helper, "optimizer", None)
    return {"optimizer": optimizer, "state_dict": helper.state_dict()}


def of_trainer(progress: trainers.TrainerProgress | None, store: StateStore) -> State:
    if not progress:
        return {}
    optimizers = [
        (own, _packed(own, state, store, f"optimizer.{index}."))
        for index, (own, state) in enumerate(progress.optimizers)
    ]
    return vars(dataclasses.replace(progress, optimizers=optimizers))


def progress_from(state: State, source: StateSource) -> trainers.TrainerProgress:
    optimizers = [(own, _unpacked(own, packed, source, {})) for own, packed in state["optimizers"]]
    return dataclasses.replace(trainers.TrainerProgress(**state), optimizers=optimizers)


def mismatch(value: Any, kind: str, type_name: str, state: State, can_be_made: bool) -> str:
    """Why an object that exists can't be filled with this state, or nothing."""
    if discovery.kind_of(value) != kind:
        return f"it was no {kind}"
    if kind == "model":
        reshard(value)
        if _shapes(discovery.parameters(value)) != state["shapes"]:
            return "it had other parameters"
        return (
            "it was not wrapped or sharded"
            if can_be_made and state["is_distributed"] and not _is_distributed(value)
            else ""
        )
    if name_of_type(value) != type_name:
        return f"it was a {name_of_type(value)}"
    if kind == "helper":
        return "" if getattr(value, "optimizer", None) is state["optimizer"] else "it had another optimizer"
    if kind == "trainer":
        model = trainers.model_of(value)[1]
        return "" if not state or model is None or model is state["model"] else "it had another model"
    if zero.is_engine(value):
        return "" if value.module is state["module"] else "it had another model"
    is_tied = list(map(id, parameters_of(value))) == list(map(id, state["parameters"]))
    return "" if is_tied and _group_sizes(value) == state["group_sizes"] else "it trained other parameters"


def name_of_type(value: Any) -> str:
    is_wrapped = discovery.kind_of(value) == "optimizer" and not zero.is_engine(value)
    inner = discovery.innermost(value) if is_wrapped else value
    return type(value).__name__ + ("" if inner is value else f" of {type(inner).__name__}")
