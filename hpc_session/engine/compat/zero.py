"""The state of ZeroRedundancyOptimizer and of DeepSpeed's engine, for each parameter, so that it can be cut anew."""

import sys
from collections.abc import Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist

from hpc_session.protocol.save_format import StoredTensor

_COUNTERS = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
_MASTER = "master"  # DeepSpeed's copy of the weights in full precision


class Store(Protocol):
    def add_shard(self, name: str, local: Any, whole: tuple[int, ...], offset: tuple[int, ...]) -> None: ...


class Source(Protocol):
    tensors: dict[str, StoredTensor]

    def fill_shard(self, name: str, target: Any, offset: tuple[int, ...]) -> None: ...


def is_instance(value: Any, module: str, name: str) -> bool:
    """Without importing anything, or running any of the value's code."""
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return isinstance(kind, type) and issubclass(type(value), kind)


def is_zero(value: Any) -> bool:
    return is_instance(value, "torch.distributed.optim.zero_redundancy_optimizer", "ZeroRedundancyOptimizer")


def is_engine(value: Any) -> bool:
    return is_instance(value, "deepspeed.runtime.engine", "DeepSpeedEngine")


def _settings(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def _mark(store: Store, group: Any) -> None:
    """A shard for each rank, which shows if one is missing."""
    store.add_shard("ranks", torch.zeros(1, device="cpu"), (dist.get_world_size(group),), (dist.get_rank(group),))


# ZeroRedundancyOptimizer


def zero_arguments(zero: Any) -> tuple[Any, ...]:
    if zero._overlap_with_ddp:
        raise TypeError("it overlaps with DDP")
    options = {"process_group": zero.process_group, "parameters_as_bucket_view": zero.parameters_as_bucket_view}
    return (
        type(zero),
        [dict(group) for group in zero.param_groups],
        zero._optim_constructor,
        options,
        zero._optim_defaults,
    )


def zero_state(zero: Any, store: Store) -> dict[str, Any]:
    _mark(store, zero.process_group)
    for index, parameter in enumerate(p for group in zero.param_groups for p in group["params"]):
        for key, value in zero.optim.state.get(parameter, {}).items():
            if value is not None:
                tensor = torch.as_tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
                form = "tensor" if tensor is value else "number"
                store.add_shard(f"state/{index}/{form}/{key}", tensor, tuple(tensor.shape), (0,) * tensor.dim())
    return {"settings": _settings(zero)}


def fill_zero(zero: Any, state: dict[str, Any], source: Source) -> None:
    """Also a plain optimizer, which then gets all of the state."""
    local, parameters = getattr(zero, "optim", zero), [p for group in zero.param_groups for p in group["params"]]
    for optimizer in (zero, local):
        for group, settings in zip(optimizer.param_groups, state["settings"], strict=True):
            group.update(settings)
    groups = {id(p): group for group in local.param_groups for p in group["params"]}
    local.state.clear()
    for name, stored in source.tensors.items():
        if name.startswith("state/"):
            _, index, form, key = name.split("/", 3)
            if (group := groups.get(id(parameter := parameters[int(index)]))) is not None:
                is_beside = key != "step" or group.get("fused") or group.get("capturable")
                tensor = torch.empty(
                    stored.shape, dtype=getattr(torch, stored.dtype), device=parameter.device if is_beside else "cpu"
                )
                source.fill_shard(name, tensor, stored.offset)
                local.state[parameter][key] = tensor.item() if form == "number" else tensor


# DeepSpeed


def is_partitioned(engine: Any) -> bool:
    """False where it uses a plain optimizer, or none. Raises for the kinds that can't be saved."""
    if type(engine.optimizer).__name__ == "DeepSpeedZeroOptimizer":
        return True
    if engine.optimizer is None or engine.optimizer is engine.basic_optimizer:
        return False
    raise TypeError(
        "of DeepSpeed's optimizers, only ZeRO stages 1 and 2 can be saved. Use the engine's save_checkpoint"
    )


def engine_parts(engine: Any) -> dict[str, Any]:
    parts = {"optimizer": engine.optimizer, "basic_optimizer": engine.basic_optimizer, "scheduler": engine.lr_scheduler}
    return {name: part for name, part in parts.items() if part is not None}


def original_groups(engine: Any) -> list[dict[str, Any]]:
    """The optimizer's, as they were before DeepSpeed flattened them."""
    if engine.optimizer is None or not is_partitioned(engine):
        return [dict(group) for group in getattr(engine.optimizer, "param_groups", ())]
    pairs = zip(_settings(engine.basic_optimizer), engine.optimizer.bit16_groups, strict=True)
    return [settings | {"params": list(parameters)} for settings, parameters in pairs]


def engine_arguments(engine: Any) -> dict[str, Any]:
    """For `deepspeed.initialize`. The global batch is left to follow from the number of ranks."""
    config = {key: value for key, value in engine.config.items() if key != "train_batch_size"}
    config["train_micro_batch_size_per_gpu"] = engine.train_micro_batch_size_per_gpu()
    config["gradient_accumulation_steps"] = engine.gradient_accumulation_steps()
    is_given = isinstance(engine.client_optimizer, torch.optim.Optimizer)
    return {
        "model": engine.module,
        "optimizer": engine.client_optimizer,
        "model_parameters": None if is_given else original_groups(engine) or None,
        "lr_scheduler": engine.client_lr_scheduler,
        "config": config,
        "mpu": engine.mpu,
    }


def _fragments(zero: Any, number: int, flat: Any) -> Iterator[tuple[int, Any, int, Any]]:
    """This rank's part of each parameter of a group: its index, itself, where the part begins, and that in `flat`."""
    for index, parameter in enumerate(zero.bit16_groups[number]):
        if mapping := parameter._hp_mapping:
            at = mapping.hp_fragment_address
            yield index, parameter, mapping.lp_fragment_address.start, flat.detach().narrow(0, at.start, at.numel)


def engine_state(engine: Any, store: Store) -> dict[str, Any]:
    """Without the state of a plain optimizer."""
    state = {"module": engine.module, "counters": {name: getattr(engine, name) for name in _COUNTERS}}
    state["scheduler"] = engine.lr_scheduler and engine.lr_scheduler.state_dict()
    if not is_partitioned(engine):
        return state
    zero, groups = engine.optimizer, []
    _mark(store, zero.dp_process_group)
    for number, master in enumerate(zero.single_partition_of_fp32_groups):
        own = zero.optimizer.state.get(master, {})
        flats = {key: value for key, value in own.items() if torch.is_tensor(value) and value.shape == master.shape}
        for key, flat in (flats | {_MASTER: master}).items():
            for index, parameter, start, part in _fragments(zero, number, flat):
                store.add_shard(f"{key}/{number}/{index}", part, (parameter.numel(),), (start,))
        groups.append((list(flats), {key: value for key, value in own.items() if key not in flats}))
    return state | {
        "groups": groups,
        "settings": _settings(zero.optimizer),
        "loss_scaler": dict(vars(zero.loss_scaler)),
    }


def fill_engine(engine: Any, state: dict[str, Any], source: Source) -> None:
    for name, value in state["counters"].items():
        setattr(engine, name, value)
    if state["scheduler"] and engine.lr_scheduler:
        engine.lr_scheduler.load_state_dict(state["scheduler"])
    if "groups" not in state:
        return
    zero = engine.optimizer
    engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()  # their gradients are not saved
    vars(zero.loss_scaler).update(state["loss_scaler"])
    for number, (master, (keys, others)) in enumerate(
        zip(zero.single_partition_of_fp32_groups, state["groups"], strict=True)
    ):
        zero.optimizer.param_groups[number].update(state["settings"][number])
        own = zero.optimizer.state[master]
        flats = {key: own[key] if key in own else torch.zeros_like(master) for key in keys}
        for key, flat in (flats | {_MASTER: master}).items():
            for index, _, start, part in _fragments(zero, number, flat):
                source.fill_shard(f"{key}/{number}/{index}", part, (start,))
        own.clear()
        own.update(others | flats)
