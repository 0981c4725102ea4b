"""Cells in a pause share their names with the paused loop, and may bind one of those by accident."""

import functools
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from hpc_session.engine import frames
from hpc_session.engine.training import loops
from hpc_session.engine.training.objects.variables import TRAINING_KINDS
from hpc_session.protocol.outcomes import Remark


def keep(stack: list[FrameType], namespace: dict[str, Any]) -> list[Callable[[], Remark | None]]:
    """`stack` is innermost first. Returns what to do when the loop goes on."""
    own = list(filter(frames.is_users, stack))
    carried = {name for frame, loop in loops.enclosing(own) for name in loops.carried(loop, frame.f_lasti)}
    held = {id(value) for frame in stack if frame.f_locals is not frame.f_globals for value in frame.f_locals.values()}
    passed = {
        name for name, value in namespace.items() if issubclass(type(value), TRAINING_KINDS) and id(value) in held
    }
    return [
        functools.partial(check, namespace, name, namespace[name])
        for check, names in ((_check_carried, carried & namespace.keys()), (_check_passed, passed))
        for name in sorted(names)
    ]


def _check_carried(namespace: dict[str, Any], name: str, before: Any) -> Remark | None:
    """A batch that the loop has fetched ahead must not become a batch of an evaluation."""
    if (now := namespace.get(name)) is before or (type(now) is type(before) is int and now == before):
        return None
    if not issubclass(type(before), torch.Tensor):
        return Remark("loop_variable", f"The loop goes on with the {name} that was set in the pause.", names=(name,))
    namespace[name] = before
    text = f"The loop still needs its own {name}, so that was set back. To change it, use `{name}.copy_(...)`."
    return Remark("loop_variable", text, names=(name,))


def _check_passed(namespace: dict[str, Any], name: str, before: Any) -> Remark | None:
    if namespace.get(name) is before:
        return None
    text = f"The loop was given the earlier {name}, and goes on with that. To use the new one, `%hpc_ddp interrupt` it."
    return Remark("loop_variable", text, names=(name,))
