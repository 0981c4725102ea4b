"""FSDP2's state within an iteration."""

from collections.abc import Callable
from typing import Any

import torch

from hpc_session.engine import patches
from hpc_session.engine.compat import find, require
from hpc_session.util import versions


def state_class() -> Any:
    return find("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState")


def is_made(state: Any) -> bool:
    return "_modules" in vars(state)


def around_waits(around: Callable[..., Any]) -> None:
    """Where it waits for the next weights, and for its gradients."""
    patches.wrap(state_class(), "_root_post_backward_final_callback", around)
    group = find("torch.distributed.fsdp._fully_shard._fsdp_param_group", "FSDPParamGroup")
    patches.wrap(group, "wait_for_unshard", around)


def is_midway(state: Any) -> bool:
    context = state._state_ctx
    is_begun = context.iter_forward_root is not None or context.post_backward_final_callback_queued
    return bool(is_begun or state._training_state.name != "IDLE")


def can_reset() -> bool:
    return hasattr(state_class(), "_reset_iter_state")


def reset(state: Any) -> None:
    """Also drops the gathered parameters, which an abort may have spoilt."""
    if not can_reset():
        for group in groups_of(state):
            group._all_gather_result = None
            group._to_sharded()
    elif state._is_root:
        state._reset_iter_state()


def drop_unreduced_gradients(state: Any) -> None:
    """FSDP2 collects gradients on its gathered parameters, where `zero_grad` doesn't reach them."""
    for group in groups_of(state):
        for parameter in group.fsdp_params:
            if "unsharded_accumulated_grad" in vars(parameter):  # since torch 2.16 it is the next one
                parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def groups_of(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


def prove() -> None:
    """A gradient that was never reduced must be dropped, and not be added to the next."""
    waits: list[None] = []
    around_waits(lambda original, *args, **kwargs: waits.append(None) or original(*args, **kwargs))  # type: ignore[func-returns-value]
    if versions.release(torch.__version__) < (2, 8):  # FSDP2 doesn't run on its CPUs
        return require(not is_midway(state_class()()), "a new state counts as begun")
    module = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Tanh())
    mesh = find("torch.distributed.device_mesh", "init_device_mesh")("cpu", (1,))
    model, ones = find("torch.distributed.fsdp", "fully_shard")(module, mesh=mesh), torch.ones(1)
    state = model._get_fsdp_state()
    require(isinstance(state, state_class()) and is_made(state), "a model has another kind of state")
    model(ones).backward()
    expected = model[0].bias.grad.to_local().clone()
    model.zero_grad()
    model.set_requires_gradient_sync(False)
    model(ones).backward()
    model.set_requires_gradient_sync(True)
    require(not is_midway(state), "a finished pass counts as begun")
    drop_unreduced_gradients(state)
    model(ones).backward()
    require(waits and torch.equal(model[0].bias.grad.to_local(), expected), "an old gradient was kept")
    model(ones)
    reset(state)
    require(not is_midway(state), "a pass could not be dropped")
