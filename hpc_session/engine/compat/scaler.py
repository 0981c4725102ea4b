"""GradScaler's state within an iteration."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from hpc_session.engine.compat import require


def is_made(scaler: Any) -> bool:
    return "_enabled" in vars(scaler)


def settle(scaler: Any) -> None:
    """Ends its iteration. It would refuse the next `unscale_` or `step` otherwise."""
    if not scaler.is_enabled():
        return
    if {state["stage"].name for state in scaler._per_optimizer_states.values()} == {"STEPPED"}:
        scaler.update()
    scaler._per_optimizer_states.clear()


def set_aside(scaler: Any) -> Callable[[], None]:
    """Returns what undoes it. After an `unscale_` of other code, the next step would take scaled gradients."""
    if not scaler.is_enabled():
        return lambda: None
    states, scaler._per_optimizer_states = scaler._per_optimizer_states, copy.copy(scaler._per_optimizer_states)
    scaler._per_optimizer_states.clear()
    return lambda: setattr(scaler, "_per_optimizer_states", states)


def prove() -> None:
    weight, scaler = torch.ones(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], lr=1)
    require(is_made(scaler), "a scaler was not seen")
    for call in (scaler.unscale_, scaler.step, scaler.step):  # each raises unless the one before was settled
        scaler.scale(weight.sum()).backward()
        call(optimizer)
        settle(scaler)
