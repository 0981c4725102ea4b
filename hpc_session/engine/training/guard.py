"""Keeps an optimizer from stepping on gradients that were never reduced, or were reduced with another world's ranks.

On NCCL `backward` returns once its collectives are enqueued, and the step would be queued behind them. If they are
aborted, the GPU goes on to apply garbage to the weights. So the host waits here until they have completed.
"""

import time
from collections.abc import Callable
from typing import Any

import torch

from hpc_session.engine.compat import gil, groups
from hpc_session.engine.groups.group import Group
from hpc_session.engine.groups.worlds import Worlds
from hpc_session.engine.training.objects.object_registry import ObjectRegistry
from hpc_session.engine.training.steps import Listener, Steps

_POLL = 20e-6  # a wait inside CUDA couldn't be interrupted


class StepGuard(Listener):
    def __init__(self, group: Group, known: ObjectRegistry, steps: Steps, give_up: Callable[[], None]) -> None:
        """`give_up` raises."""
        self._group, self._registry, self._steps, self._give_up = group, known, steps, give_up
        self._waited_at: object = None
        self.begin_cell()

    def begin_cell(self) -> None:
        self._was_aborted = self._group.is_aborted  # the survivors of a death may train on their own
        self._updates_by_hand: bool | None = None

    def before_writing(self, optimizer: Any) -> None:
        self._wait()

    def after_backward(self) -> None:
        """A DDP model without an optimizer has no step to wait in, and neither has one whose step is one graph."""
        if self._updates_by_hand is None and self._steps.forwards:
            self._updates_by_hand = self._registry.has_model_without_optimizer(self._steps.forwards)
        if self._updates_by_hand or self._steps.has_unseen_steps:
            self._wait()

    def _wait(self) -> None:
        if self._group.graphs.is_capturing or self._was_aborted:
            return
        calls = id(self._group.world), groups.count_calls() + self._group.peers.calls
        if calls != self._waited_at:
            reduced = torch.cuda.current_stream(self._group.device).record_event()
            while not gil.has_passed(reduced):
                time.sleep(_POLL)
            self._waited_at = calls
        if self._group.is_aborted or self._group.is_tainted:
            self._give_up()


class WorldGuard(Listener):
    def __init__(self, worlds: Worlds) -> None:
        self._worlds = worlds

    def before_writing(self, optimizer: Any) -> None:
        self._worlds.require_apart()
