"""DistributedDataParallel's inside: its passes, its reducer and its hooks."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from hpc_session.engine import patches
from hpc_session.engine.compat import require


def on_creation(note: Callable[[Any], None]) -> None:
    def around(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        note(model)
        return result

    patches.wrap(DistributedDataParallel, "_ddp_init_helper", around)  # copies and unpickled models pass through it too


def on_reducing_forward(note: Callable[[Any], None]) -> None:
    """`note(reducer)` is called for each forward pass whose gradients DDP will reduce."""

    def around(original: Any, reducer: Any, *args: Any, **kwargs: Any) -> Any:
        note(reducer)
        return original(reducer, *args, **kwargs)

    patches.wrap(dist.Reducer, "prepare_for_forward", around)


def expose_hook_states() -> None:
    """C++ holds a communication hook's state, which is often a group. In a list, that can be replaced."""

    def around(original: Any, reducer: Any, state: Any, hook: Any) -> None:
        original(reducer, [state], lambda box, bucket: hook(box[0], bucket))

    patches.wrap(dist, "_register_comm_hook", around)


def reduced_parameters(model: Any) -> list[Any]:
    """Those that DDP keeps equal on all members of its group."""
    return [p for p in model._module_parameters if p.requires_grad and type(p.data) is torch.Tensor]


def latest_join(model: Any) -> object:
    """Another object for each Join, and None before the first. It stays when the Join has ended."""
    return model._join_config if model._join_config.enable else None


def after_join(level: Callable[[Callable[[list[int]], list[int]]], None]) -> None:
    """`level` is called on all of a Join's ranks at its end, with what gives the largest of each of their numbers."""

    def around(original: Any, join: Any, kind: Any, *args: Any) -> Any:
        def largest(own: list[int]) -> list[int]:
            numbers = torch.tensor(own, device=join._device)
            dist.all_reduce(numbers, dist.ReduceOp.MAX, group=join._process_group)
            return list(numbers.tolist())

        result = original(join, kind, *args)
        if kind is None and join._enable:
            level(largest)
        return result

    patches.wrap(Join, "__exit__", around)


def uses_local_sgd(model: Any) -> bool:
    return any(type(state).__name__ == "PostLocalSGDState" for _, state in model._comm_hooks)


def hook_iterations(model: Any) -> list[object]:
    """PowerSGD and local SGD count their iterations, and change their collectives after so many."""
    return [getattr(state, "iter", None) for _, state in model._comm_hooks]


def steps_in_reducer(model: Any) -> bool:
    """With `_apply_optimizer_in_backward`, each bucket's weights are updated once its gradients have arrived."""
    return any(hasattr(p, "_in_backward_optimizers") for p in model._module_parameters)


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
    shapes = ""
    with contextlib.suppress(RuntimeError):
        shapes = str([[tuple(p.shape) for p in b.parameters()] for b in model.reducer._get_zeros_like_grad_buckets()])
    return model._has_rebuilt_buckets, shapes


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


def have_gradients_changed(parameters: list[Any], marks: list[tuple[weakref.ref[Any], int]]) -> bool:
    """Since `gradient_marks` gave these."""
    now = gradient_marks(parameters)
    return [(id(ref()), writes) for ref, writes in marks] != [(id(ref()), writes) for ref, writes in now]


def prove() -> None:
    """A pass is broken off, the model is repaired in both ways, and the next pass must reduce as the first did."""

    def double(state: list[None], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        future = torch.futures.Future[torch.Tensor]()
        future.set_result(bucket.buffer() * 2)
        return future

    made: list[Any] = []
    forwards: list[Any] = []
    on_creation(made.append)
    on_reducing_forward(forwards.append)
    expose_hook_states()
    module, ones = torch.nn.Linear(1, 1), torch.ones(1)
    model = DistributedDataParallel(module)
    model.register_comm_hook([], double)
    require(made == [model] and len(reduced_parameters(model)) == 2, "a DDP model was not seen")
    require(not (latest_join(model) or uses_local_sgd(model)) and hook_iterations(model) == [None], "odd hooks")
    for repair in (forget_iteration, rebuild_reducer):
        model(ones)
        module.bias.sum().backward()
        require(is_reducing(model) and gradient_marks([module.bias]) and bucket_layout(model)[1], "a pass was not seen")
        rebind(model, dist.group.WORLD)
        repair(model)
        model.zero_grad()
        model(ones).backward()
        require(not is_reducing(model) and module.bias.grad == 2, "a repaired model does not reduce")
    require(len(forwards) == 4, "forward passes were miscounted")
    after_join(lambda largest: forwards.append(largest([7])))
    with Join([model]):
        pass
    require(forwards[-1] == [7], "the end of a Join was not seen")
    rebuild_reducer(static := DistributedDataParallel(torch.nn.Linear(1, 1), static_graph=True))
    require(has_graph_to_learn(static), "a static graph is learnt in another way")
