"""What a save must know of torch's objects to make them again. A failure here costs one variable, which is named."""

import inspect
import sys
from collections import defaultdict
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize
from torch.utils.weak import WeakIdKeyDictionary

from hpc_session.engine.compat import ddp, fsdp, gathering
from hpc_session.engine.compat.names import COMPILED_MODULE

_ADD_HOOKS = (*gathering.FSDP, "deepspeed")
_given_buckets = WeakIdKeyDictionary()


def wrapped_by(module: Any) -> tuple[str, Any] | None:
    """What kind of wrapper it is, and the module inside."""
    if isinstance(module, DistributedDataParallel):
        return "ddp", module.module
    inner = module._modules.get(COMPILED_MODULE)
    return ("compiled", inner) if inner is not None and "dynamo_ctx" in vars(module) else None


def module_without_wrapping(module: Any) -> tuple[type, dict[str, Any]]:
    """Its class and attributes without what FSDP2, DeepSpeed and parametrizations add, since that is added again."""
    kind: Any = next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))
    kind = kind.__bases__[0] if parametrize.is_parametrized(module) else kind
    state = gathering.attributes_without(kind.__getstate__(module), _ADD_HOOKS)
    if (compiled := vars(module).get("_compiled_call_impl")) is not None:
        state["_compiled_call_impl"] = compile_options(compiled)[1]
    return kind, state


def drop_tensor_parallel(model: Any) -> None:
    for module in model.modules():
        if gathering.has_hooks(module, gathering.SHARDING):
            vars(module).update(gathering.attributes_without(vars(module), gathering.SHARDING))


def has_wrapping(module: Any) -> bool:
    is_compiled = vars(module).get("_compiled_call_impl") is not None
    has_own_class = isinstance(module, FSDPModule) or parametrize.is_parametrized(module)
    return is_compiled or has_own_class or gathering.has_hooks(module, _ADD_HOOKS)


def set_module_state(module: Any, state: dict[str, Any], compiles: bool) -> None:
    options = state.pop("_compiled_call_impl", None)
    module.__setstate__(state)
    if parametrize.is_parametrized(module):
        parametrize._inject_new_class(module)
        for name in module.parametrizations:
            parametrize._inject_property(module, name)
    if options and compiles:
        module.compile(**options)


def is_compiled_function(value: Any) -> bool:
    return "get_compiler_config" in vars(value) and vars(value).get("_torchdynamo_wrapper_id", id(value)) == id(value)


def compile_options(compiled: Any) -> tuple[Any, dict[str, Any]]:
    """What `torch.compile` was given."""
    if not inspect.isfunction(compiled):
        original, context = compiled._orig_mod, compiled.dynamo_ctx
    else:
        original, context = (
            vars(compiled)["_torchdynamo_orig_callable"],
            inspect.getclosurevars(compiled).nonlocals["self"],
        )
    backend = context.callback
    while not type(backend).__name__.startswith("_TorchCompile"):
        inner = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")
        backend = next(getattr(backend, name) for name in (*inner, "compiler_fn") if hasattr(backend, name))
    options = {"dynamic": backend.dynamic, "fullgraph": bool(getattr(context, "fullgraph", False))}
    if hasattr(backend, "config"):  # Inductor, whose mode is among its options by now
        return original, options | {"options": dict(backend.config) or None}
    is_named = backend.compiler_name in torch.compiler.list_backends(())
    return original, options | {"backend": backend.compiler_name if is_named else backend.compiler_fn, **backend.kwargs}


def buckets_of(model: Any) -> list[list[int]]:
    """As DDP has regrouped them, if it has. With three or more ranks, they decide how gradients are rounded."""
    text = model._get_ddp_logging_data().get("rebuilt_per_bucket_param_indices", "")
    given: list[list[int]] = _given_buckets.get(model, [])
    return [list(map(int, bucket.split())) for bucket in text.split(",") if bucket.strip()] or given


def use_buckets(model: Any, buckets: list[list[int]]) -> None:
    """From the first iteration on. DDP then regroups them as it did before, to the same result."""
    count = len(model._build_params_for_reducer()[0])
    if not model._has_rebuilt_buckets and sorted(index for each in buckets for index in each) == list(range(count)):
        layout = buckets[::-1], [model.bucket_bytes_cap] * len(buckets)
        with mock.patch.object(dist, "_compute_bucket_assignment_by_size", lambda *_, **__: layout):
            ddp.rebuild_reducer(model)
        _given_buckets[model] = buckets


def comm_hooks(model: Any) -> list[tuple[Any, Any]]:
    return list(model._comm_hooks)


def added_to(wrapper: Any, born_with: set[str]) -> dict[str, Any]:
    """The attributes and hooks that the user has put on it."""
    return {
        name: value
        for name, value in vars(wrapper).items()
        if (name not in born_with and name[0] != "_") or (name.startswith(("_forward_", "_backward_")) and value)
    }


def tensor_hooks(tensor: Any) -> tuple[list[Any], list[Any]]:
    """For its gradient, and for after that is accumulated."""
    before, after = tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}
    return list(before.values()), list(after.values())


def as_subclass(kind: Any, data: Any, requires_grad: bool) -> Any:
    return torch.Tensor._make_subclass(kind, data, requires_grad)


def has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def optimizer_attributes(optimizer: Any) -> dict[str, Any]:
    """Its own `__getstate__` drops hooks, and what a subclass adds. Wrappers of `step` stay behind."""
    wrappers = {"_optimizer_original_step_method", "_optimizer_patched_step_method"}  # Accelerate makes them again
    wrappers |= {"step"} if hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched") else set()
    return {name: value for name, value in vars(optimizer).items() if name not in wrappers}


def random_tracker() -> dict[str, Any] | None:
    """What DTensor keeps for its random numbers on GPUs, once it has drawn any."""
    tracker = getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)
    return tracker and dict(getattr(tracker, "_states", {}))


def set_random_tracker(states: dict[str, Any], mesh: Any) -> None:
    """One that DTensor made itself would give all ranks the random state of rank 0."""
    module: Any = sys.modules["torch.distributed.tensor._random"]
    kind = module.OffsetBasedRNGTracker
    first = mesh if "device_mesh" in inspect.signature(kind).parameters else mesh.device_type
    module._rng_tracker = module._rng_tracker or kind(first, run_state_sync=False)
    getattr(module._rng_tracker, "_states", {}).update(states)


def scaler_attributes(scaler: Any) -> dict[str, Any]:
    """Also between its `step` and its `update`, where it refuses to be pickled."""
    vars(settled := object.__new__(type(scaler))).update(vars(scaler))
    if settled.is_enabled():
        settled._per_optimizer_states = defaultdict(scaler._per_optimizer_states.default_factory)
    return dict(settled.__getstate__())


def loader_attributes(loader: Any) -> dict[str, Any] | None:
    """Of a DataLoader whose workers persist."""
    return vars(loader) | {"_iterator": None} if vars(loader).get("_iterator") is not None else None


def root_of(mesh: Any) -> Any:
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules[type(mesh).__module__]._mesh_resources.get_root_mesh(mesh)


def offset_of(tensor: Any) -> tuple[int, ...]:
    """Of this rank's part of a DTensor."""
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets)


def fsdp_settings(module: Any) -> list[dict[str, Any]]:
    """What its `set_` methods have changed."""
    return [
        {name: value for name, value in vars(group).items() if name[0] != "_" and type(value) in (bool, int, float)}
        for group in fsdp.groups_of(module._get_fsdp_state())
    ]


def set_fsdp_settings(module: Any, settings: list[dict[str, Any]]) -> None:
    for group, values in zip(fsdp.groups_of(module._get_fsdp_state()), settings, strict=False):
        vars(group).update(values)


def materialize(model: Any, device: torch.device) -> None:
    """`to_empty` would also wipe the buffers."""
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
