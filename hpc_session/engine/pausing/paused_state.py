"""Keeps a look at a paused training from changing it, and lets a new learning rate last."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from hpc_session.engine.compat import ddp, loaders
from hpc_session.engine.saving import process_settings
from hpc_session.engine.training.objects import object_registry
from hpc_session.engine.training.objects.variables import is_module
from hpc_session.engine.training.observer import Observer
from hpc_session.engine.training.steps import Listener
from hpc_session.protocol.outcomes import Remark

# What schedules compute each step's rate from: in the parameter group, and in the scheduler.
_IN_A_GROUP, _IN_A_SCHEDULER = ("initial_lr", "max_lr", "min_lr"), ("base_lrs", "max_lrs")
_BACK_IN_TRAINING = Remark("mode_restored", "The model was left in eval mode, and is now back in training mode.")
_CLEARED = Remark("gradients_cleared", "The gradients from the cells in the pause were cleared.")


class PausedState(Listener):
    def __init__(self, observer: Observer, device: torch.device, say: Callable[[Remark], None]) -> None:
        self._observer, self._device, self._say = observer, device, say
        self._undo: list[Callable[[], Remark | None]] = []
        self._rates: list[tuple[Any, list[float]]] = []  # each optimizer's, at the pause
        self._changed: list[tuple[Any, int, float, float]] = []  # an optimizer, a group, its old rate and its new one

    @contextlib.contextmanager
    def plain_modes(self) -> Iterator[None]:
        """The loop may stand inside `autocast` or `no_grad`."""
        with torch.enable_grad(), torch.autocast(self._device.type, enabled=False):
            yield

    def record(self) -> None:
        registry, objects = self._observer.registry, gc.get_objects()
        states = process_settings.random_states(self._device)
        self._undo = [lambda: process_settings.set_random_states(states, self._device)]
        self._undo += [loaders.set_aside(each) for each in objects if issubclass(type(each), DataLoader)]
        modules = [each for each in objects if is_module(each)]
        inner = {id(child) for each in modules for child in torch.nn.Module.children(each)}
        self._undo += [_keep_modes(each) for each in modules if id(each) not in inner]
        self._undo += map(_keep_buffer_sync, registry.all(DistributedDataParallel))
        self._undo += map(_keep_gradients, registry.all(Optimizer))
        self._rates = [(each, _rates(each)) for each in registry.all(Optimizer)]

    def put_back(self, goes_on: bool) -> list[Remark]:
        undo, rates, self._undo, self._rates, self._changed = self._undo, self._rates, [], [], []
        remarks = [remark for each in undo if (remark := each())]
        for optimizer, before in rates:
            pairs = enumerate(zip(before, _rates(optimizer), strict=False))
            if changed := [(optimizer, index, old, new) for index, (old, new) in pairs if old != new]:
                remarks.append(self._keep_rates(changed))
                self._changed += changed * goes_on
        return remarks

    def _keep_rates(self, changed: list[tuple[Any, int, float, float]]) -> Remark:
        """Most schedulers would overwrite it at their next step."""
        optimizer, _, before, after = changed[0]
        schedulers = [
            each for each in self._observer.registry.all(LRScheduler) if object_registry.drives(each, optimizer)
        ]
        is_scaled = False
        for _, index, old, new in changed:
            group = optimizer.param_groups[index]
            starts = [each.base_lrs[index] for each in schedulers if hasattr(each, "base_lrs")]
            if schedulers and old and all(each == group.get("initial_lr") for each in starts):  # or the user has
                group.update({key: group[key] * new / old for key in _IN_A_GROUP if key in group})
                lists = [getattr(each, name) for each in schedulers for name in _IN_A_SCHEDULER if hasattr(each, name)]
                for values in lists:
                    values[index] = values[index] * new / old
                is_scaled = True
        rest = f" The rest of its schedule is scaled by {after / before:.3g} too." if is_scaled and before else ""
        return Remark("rate_changed", f"The learning rate is now {after:.3g}, in place of {before:.3g}.{rest}")

    def before_writing(self, optimizer: Any) -> None:
        """A loop may compute the rate itself, before its step or after it."""
        if not self._changed:
            return
        own = [each for each in self._changed if each[0] is optimizer]
        is_lost = any(_is_nearer(_rates(optimizer)[index], old, new) for _, index, old, new in own)
        if is_lost:
            text = "The loop has overwritten your learning rate. Pause again, and change what it computes that from."
            self._say(Remark("rate_overwritten", text))
        if is_lost or self._observer.steps.tally(optimizer).steps:
            self._changed = [each for each in self._changed if each[0] is not optimizer]


def _is_nearer(rate: float, old: float, new: float) -> bool:
    """To the old one."""
    if min(rate, old, new) <= 0:
        return abs(rate - old) < abs(rate - new)
    return abs(math.log(rate / old)) < abs(math.log(rate / new))


def _rates(optimizer: Any) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _keep_modes(model: Any) -> Callable[[], Remark | None]:
    """A single layer's mode may have been changed on purpose. A whole model's was changed for an evaluation."""
    parts = [(each, each.training) for each in torch.nn.Module.modules(model)]
    with_weights = [
        each for each, was_training in parts if was_training and next(each.parameters(False), None) is not None
    ]

    def undo() -> Remark | None:
        if not with_weights or any(each.training for each in with_weights):
            return None
        for each, was_training in parts:
            each.training = was_training
        return _BACK_IN_TRAINING

    return undo


def _keep_buffer_sync(model: Any) -> Callable[[], None]:
    """After a pass without gradients, DDP would not send the buffers with the next one."""
    will_send = model.require_forward_param_sync
    return lambda: setattr(model, "require_forward_param_sync", will_send)


def _keep_gradients(optimizer: Any) -> Callable[[], Remark | None]:
    """Behind a step, gradients are either cleared or about to be."""
    parameters = object_registry.parameters_of(optimizer)
    marks = [ddp.gradient_marks([each]) for each in parameters]

    def undo() -> Remark | None:
        written = [
            (each, before)
            for each, before in zip(parameters, marks, strict=True)
            if each.grad is not None
            and not (before and before[0][0]() is each.grad and before[0][1] == ddp.gradient_marks([each])[0][1])
        ]
        for each, before in written:
            each.grad = each.grad.detach().zero_() if before else None
        return _CLEARED if written else None

    return undo
