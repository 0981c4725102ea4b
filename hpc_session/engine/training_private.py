"""The uses of the private API of DDP, FSDP2, GradScaler, pipelines and DeepSpeed."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.nn.parallel import DistributedDataParallel

from hpc_session.engine import faults
from hpc_session.engine.patches import wrap

__all__ = ["FSDPState"]

# DDP


def on_ddp_creation(note: Callable[[Any], None]) -> None:
    def around(original: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        note(model)

    wrap(DistributedDataParallel, "_ddp_init_helper", around)  # copies and unpickled models pass through it too


def on_reducing_forward(note: Callable[[Any], None]) -> None:
    """`note(reducer)` is called for each forward pass whose gradients DDP will reduce."""

    def around(original: Any, reducer: Any) -> None:
        note(reducer)
        original(reducer)

    wrap(dist.Reducer, "prepare_for_forward", around)


def expose_hook_states() -> None:
    """C++ holds a communication hook's state, which is often a group. In a list, that can be replaced."""

    def around(original: Any, reducer: Any, state: Any, hook: Any) -> None:
        original(reducer, [state], lambda box, bucket: hook(box[0], bucket))

    wrap(dist, "_register_comm_hook", around)


def reduced_parameters(model: Any) -> list[Any]:
    """Those that DDP keeps equal on all members of its group."""
    return [p for p in model._module_parameters if p.requires_grad and type(p.data) is torch.Tensor]


def latest_join(model: Any) -> object:
    """Another object for each Join, and None before the first. It stays when the Join has ended."""
    return model._join_config if model._join_config.enable else None


def uses_local_sgd(model: Any) -> bool:
    return any(type(state).__name__ == "PostLocalSGDState" for _, state in model._comm_hooks)


def hook_iterations(model: Any) -> list[object]:
    """PowerSGD and local SGD count their iterations, and change their collectives after so many."""
    return [getattr(state, "iter", None) for _, state in model._comm_hooks]


def is_reducing(model: Any) -> bool:
    """Whether a backward pass has reduced only some of its gradients."""
    try:
        model._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def rebind(model: Any, group: Any) -> None:
    """Leaves a forward pass waiting for its backward pass."""
    model.process_group = group
    model.reducer._update_process_group(group)


def forget_iteration(model: Any) -> None:
    model._update_process_group(model.process_group)


def has_graph_to_learn(model: Any) -> bool:
    """With `static_graph`, DDP learns the graph in its first iteration, and can't be made to begin that again."""
    return bool(model.static_graph) and not model._static_graph_delay_allreduce_enqueued


def bucket_layout(model: Any) -> tuple[bool, str]:
    """Whether DDP has regrouped its buckets, and their shapes. Those take a copy of the buckets, so may be unknown."""
    shapes, regrouped = "", False
    consequence = "After a failure in a model's second step, wrap it in DDP again."
    with faults.guard("look at DDP's buckets", consequence, AttributeError), contextlib.suppress(RuntimeError):
        regrouped = model._has_rebuilt_buckets
        shapes = str([[tuple(p.shape) for p in b.parameters()] for b in model.reducer._get_zeros_like_grad_buckets()])
    return regrouped, shapes


def rebuild_reducer(model: Any) -> None:
    model._remove_autograd_hooks()
    parameters, expect_sparse = model._build_params_for_reducer()
    names = model._build_debug_param_to_name_mapping(parameters)
    model._ddp_init_helper(parameters, expect_sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()
    for hook, state in model._comm_hooks:
        dist._register_comm_hook(model.reducer, state, hook)


def gradient_marks(parameters: list[Any]) -> list[tuple[weakref.ref[Any], int]]:
    """Each gradient, and how often it has been changed in place."""
    return [(weakref.ref(p.grad), p.grad._version) for p in parameters if p.grad is not None]


# FSDP2


def is_fsdp_midway(state: Any) -> bool:
    context = state._state_ctx
    is_begun = context.iter_forward_root is not None or context.post_backward_final_callback_queued
    return bool(is_begun or state._training_state.name != "IDLE")


def can_reset_fsdp() -> bool:
    return hasattr(FSDPState, "_reset_iter_state")


def reset_fsdp(state: Any) -> None:
    """Also drops the gathered parameters, which an abort may have spoilt."""
    if state._is_root and can_reset_fsdp():
        state._reset_iter_state()
    elif not can_reset_fsdp():
        for group in _fsdp_groups(state):
            group._all_gather_result = None
            group._to_sharded()


def drop_unreduced_gradients(state: Any) -> None:
    """FSDP2 collects gradients on its gathered parameters, where `zero_grad` doesn't reach them."""
    for group in _fsdp_groups(state):
        for parameter in group.fsdp_params:
            parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def _fsdp_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group]


# GradScaler


def settle_scaler(scaler: Any) -> None:
    """Ends its iteration. It would refuse the next `unscale_` or `step` otherwise."""
    if not scaler.is_enabled():
        return
    if {state["stage"].name for state in scaler._per_optimizer_states.values()} == {"STEPPED"}:
        scaler.update()
    scaler._per_optimizer_states.clear()


# Pipelines and DeepSpeed


def forget_losses(schedule: Any) -> None:
    """A step that failed has left its own, and the next would refuse to count them."""
    vars(schedule).get("_internal_losses", []).clear()


def reset_deepspeed(engine: Any) -> bool:
    """Drops the gradients of its unfinished step. False where that is not known to be enough."""
    zero = engine.optimizer
    engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()
    engine.zero_grad()
    if not engine.zero_optimization():
        return type(zero).__name__ != "BF16_Optimizer"  # which collects gradients in buffers of its own
    if type(zero).__name__ != "DeepSpeedZeroOptimizer" or zero.cpu_offload:
        return False
    try:
        for bucket in zero.ipg_buckets.values():
            bucket.clear()
        zero._release_ipg_buffers()
        zero.params_already_reduced = [False] * len(zero.params_already_reduced)
        zero.averaged_gradients, zero.all_grad_tensors, zero.micro_step_id = {}, {}, -1
        zero.extra_large_param_to_reduce.clear()
        zero.zero_grad()
        zero._backward_hook_state.backward_active_depth = 0
        zero._backward_hook_state.reset_for_new_step()
    except AttributeError:  # another version
        return False
    return True
