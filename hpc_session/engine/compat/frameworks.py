"""The state inside pipelines, DeepSpeed, Accelerate and OmegaConf. Each is checked when its library is used."""

import re
import sys
from collections.abc import Callable
from typing import Any

_DEEPSPEED_GROUPS = re.compile(r"_[A-Z_]+_GROUP\w*|mpu|mesh_device")


def swap_deepspeed_groups(others: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed keeps its groups for the process. Returns those that it had; without `others` it makes new ones."""
    variables = vars(module) if (module := sys.modules.get("deepspeed.utils.groups")) else {}
    taken = {name: value for name, value in variables.items() if _DEEPSPEED_GROUPS.fullmatch(name)}
    variables.update({name: others.get(name, {} if isinstance(value, dict) else None) for name, value in taken.items()})
    return taken


def set_accelerate_aside() -> Callable[[], None]:
    """Accelerate begins as in a fresh process. Returns what puts its state back."""

    def states() -> dict[str, dict[str, Any]]:
        module, names = sys.modules.get("accelerate.state"), ("PartialState", "AcceleratorState", "GradientState")
        return {name: getattr(module, name)._shared_state for name in names} if module else {}

    def restore() -> None:
        for name, state in states().items():
            state.clear()
            state.update(before.get(name, {}))

    before = {name: dict(state) for name, state in states().items()}
    for state in states().values():
        state.clear()
    return restore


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


def note_resolvers() -> Callable[[], None]:
    """OmegaConf's, which a script registers once."""

    def resolvers() -> dict[str, Any]:
        module = sys.modules.get("omegaconf.basecontainer")
        return module.BaseContainer._resolvers if module else {}

    def restore() -> None:
        for name in resolvers().keys() - before:
            if not name.startswith("oc."):  # its own
                del resolvers()[name]

    before = set(resolvers())
    return restore
