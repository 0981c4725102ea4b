"""Keeps a look at a paused training from changing it."""

import contextlib
import functools
import gc
import random
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import numpy
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Sampler

from hpc_session.engine.compat import ddp, loaders, scaler
from hpc_session.engine.compat.zero import is_instance
from hpc_session.engine.pausing import loop_variables
from hpc_session.engine.pausing.rates import RateKeeper
from hpc_session.engine.saving import process_settings
from hpc_session.engine.training.objects import object_registry
from hpc_session.engine.training.objects.variables import is_module
from hpc_session.engine.training.observer import Observer
from hpc_session.protocol.outcomes import Remark

_BACK_IN_TRAINING = Remark("mode_restored", "After your evaluation, the model's layers are back in the loop's modes.")
_CLEARED = Remark("gradients_cleared", "The gradients from the cells in the pause were cleared.")
_GENERATORS = (torch.Generator, random.Random, numpy.random.Generator, numpy.random.RandomState)
Undo = Callable[[], Remark | None]


class PausedState:
    def __init__(self, observer: Observer, device: torch.device, rates: RateKeeper) -> None:
        self._observer, self._device, self._rates = observer, device, rates
        self._forget()

    def _forget(self) -> None:
        self._keepers: list[Callable[[], Undo]] = []  # each notes a state as it is
        self._undo: list[Undo] = []  # also for a save
        self._at_resume: list[Undo] = []
        self._evaluated: set[int] = set()  # the modules that were put into eval mode

    @contextlib.contextmanager
    def plain_modes(self) -> Iterator[None]:
        """The loop may stand inside `autocast` or `no_grad`."""
        original = torch.nn.Module.train

        @functools.wraps(original)
        def train(module: Any, mode: bool = True) -> Any:
            self._evaluated.update(() if mode else [id(module)])
            return original(module, mode)

        with (
            torch.enable_grad(),
            torch.autocast(self._device.type, enabled=False),
            mock.patch.object(torch.nn.Module, "train", train),
        ):
            yield

    def record(self, stack: list[FrameType]) -> None:
        """`stack` is the loop's, innermost first."""
        observer, objects = self._observer, gc.get_objects()
        registry, modules = observer.registry, [each for each in objects if is_module(each)]
        self._keepers = [self._keep_random_states, *filter(None, map(_keeper_of_order, objects))]
        self._keepers += [
            functools.partial(_keep_generator, each) for _, each in observer.variables.reachable(_GENERATORS)
        ]
        self._undo = [keep() for keep in self._keepers]
        self._keepers += [functools.partial(_keep_attributes, each, "training") for each in modules]
        inner = {id(child) for each in modules for child in torch.nn.Module.children(each)}
        self._undo += [_keep_modes(each, self._evaluated) for each in modules if id(each) not in inner]
        self._undo += [
            _keep_attributes(each, "require_forward_param_sync") for each in registry.all(DistributedDataParallel)
        ]
        self._undo += [self._keep_gradients()]
        self._at_resume = [loaders.set_aside(each) for each in objects if issubclass(type(each), DataLoader)]
        self._at_resume += map(scaler.set_aside, registry.all(torch.amp.GradScaler))
        self._at_resume += loop_variables.keep(stack, observer.variables.namespace)
        self._rates.record(objects)

    def _keep_random_states(self) -> Undo:
        states = process_settings.random_states(self._device)
        return lambda: process_settings.set_random_states(states, self._device)

    def _keep_gradients(self) -> Undo:
        """Behind their step, they are either cleared or about to be. So only the others need a copy."""
        observer, parameters, used = self._observer, dict[int, Any](), set[int]()
        for optimizer in observer.registry.all(Optimizer):
            parameters |= (own := {id(each): each for each in object_registry.parameters_of(optimizer)})
            used.update(own if observer.history.of(optimizer).backwards == observer.steps.backwards else ())
        undos = [_keep_gradient(each, needs_copy=key not in used) for key, each in parameters.items()]
        return lambda: _CLEARED if sum(undo() for undo in undos) else None

    @contextlib.contextmanager
    def as_in_the_loop(self) -> Iterator[None]:
        """For a save, which must hold the training and not the look at it."""
        now = [keep() for keep in self._keepers]
        try:
            for undo in self._undo:
                undo()
            yield
        finally:
            for undo in now:
                undo()

    def put_back(self, goes_on: bool) -> list[Remark]:
        try:
            remarks = [remark for each in (*self._undo, *self._at_resume) if (remark := each())]
        finally:
            self._forget()
        return remarks + self._rates.keep(goes_on)


def _keeper_of_order(value: Any) -> Callable[[], Undo] | None:
    """A loop over a loader moves these on, and one that is broken off stays Accelerate's current one."""
    if issubclass(type(value), DataLoader | Sampler):
        return functools.partial(_keep_attributes, value, "epoch", "generator")
    if is_instance(value, "accelerate.data_loader", "DataLoaderStateMixin"):
        return functools.partial(_keep_attributes, value, "iteration", "end_of_dataloader", "remainder")
    if is_instance(value, "accelerate.accelerator", "Accelerator") and "gradient_state" in vars(value):
        return functools.partial(_keep_attributes, value.gradient_state, "dataloader_references", "sync_gradients")
    return None


def _keep_attributes(owner: Any, *names: str) -> Undo:
    values = {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    generators = [_keep_generator(each) for each in values.values() if type(each) in _GENERATORS]

    def undo() -> None:
        for name, value in values.items():
            if getattr(owner, name) != value:
                setattr(owner, name, value)
        for each in generators:
            each()

    return undo


def _keep_generator(generator: Any) -> Undo:
    if isinstance(generator, numpy.random.Generator):
        return functools.partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    state = generator.get_state()

    def undo() -> None:
        generator.set_state(state)

    return undo


def _keep_modes(model: Any, evaluated: set[int]) -> Undo:
    """A single layer's mode may have been changed on purpose. A whole model's was changed for an evaluation."""
    parts = [(each, each.training) for each in torch.nn.Module.modules(model)]
    with_weights = [
        each for each, was_training in parts if was_training and next(each.parameters(False), None) is not None
    ]

    def undo() -> Remark | None:
        is_in_eval = not any(each.training for each in with_weights)
        # `eval()` and then `train()` has also unfrozen the layers that were in eval mode.
        is_unfrozen = evaluated.issuperset(map(id, with_weights)) and all(each.training for each, _ in parts)
        if not (with_weights and (is_in_eval or is_unfrozen)) or all(each.training == was for each, was in parts):
            return None
        for each, was_training in parts:
            each.training = was_training
        return _BACK_IN_TRAINING

    return undo


def _keep_gradient(parameter: Any, needs_copy: bool) -> Callable[[], bool]:
    """The undoing returns whether it has dropped a gradient."""
    before = ddp.gradient_marks([parameter])
    copy = parameter.grad.clone() if before and needs_copy else None

    def undo() -> bool:
        if not ddp.have_gradients_changed([parameter], before):
            return False
        has_gradient = parameter.grad is not None
        if copy is not None:
            parameter.grad = copy.clone()
        elif has_gradient:
            parameter.grad = parameter.grad.detach().zero_() if before else None
        return has_gradient

    return undo
