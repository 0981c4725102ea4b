"""Has every rank act between two iterations of its training loop, behind the same step: to stop, or to save.

A rank that is training offers the earliest step that it can still act after, and promises not to go beyond it for now.
The coordinator picks the latest of the offers. Each rank trains on to that step, runs the rest of its loop's body, and
acts where the next iteration begins: at a forward pass that records gradients, a pipeline's step, or else a backward
pass. Schedulers, scalers, averages and the user's counters have then all seen the same steps. If no step comes soon
after the stop button, the rank gives up, and is interrupted wherever it is.
"""

import threading
import time
import warnings
from collections import deque
from collections.abc import Callable
from statistics import median
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from hpc_session.engine import frames
from hpc_session.engine.threads import is_main_thread
from hpc_session.engine.training.objects.object_registry import ObjectRegistry
from hpc_session.engine.training.step_history import StepHistory
from hpc_session.engine.training.steps import Listener, Steps, uncompiled
from hpc_session.protocol import rank_link

_PERIODS = 3  # a loop is taken to go on for so many of its steps' durations, and these seconds:
_TO_BEGIN, _TO_GIVE_UP = 1.0, 2.0
_LONGEST_ROUND = 16  # steps of several optimizers that belong together


class StepBoundary(Listener):
    def __init__(self, steps: Steps, known: ObjectRegistry, history: StepHistory, action: Callable[[], None]) -> None:
        self._steps, self._registry, self.action = steps, known, action
        self._history = history
        self._lock = threading.Lock()
        self._periods: deque[float] = deque(maxlen=5)
        self._hook: Any = None
        self.begin_cell()
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")

    def begin_cell(self) -> None:
        self.was_reached = False
        self._offer: int | None = None
        self._target: int | None = None
        self._done, self._ends_round = 0, False
        self._moved: float | None = None  # the latest step, or the first backward pass
        self._recent: dict[int, int] = {}  # when each optimizer last stepped, by the time of its first step
        self._backwards, self._patient_until = 0, 0.0

    def end_cell(self) -> None:
        self._moved = None
        self.cancel()
        self._remove_hook()

    # From the control thread

    def offer(self, cell: int, patience: float) -> rank_link.StopOffer:
        with self._lock:
            self._patient_until = time.monotonic() + patience if patience else 0
            if self._is_stepping(_TO_BEGIN) or self._may_be_saving():
                self._target = None
                self._offer = self._done + 1
            return rank_link.StopOffer(cell, self._offer, self._steps.number + 1, self._period)

    def aim(self, target: int) -> None:
        self._target = target

    def cancel(self) -> bool:
        """Returns whether it was under way."""
        with self._lock:
            was_under_way, self._offer = self._offer is not None, None
            return was_under_way

    @property
    def is_overdue(self) -> bool:
        return self._offer is not None and not self._is_stepping(_TO_GIVE_UP) and not self._may_be_saving()

    @property
    def is_saving(self) -> bool:
        """Only the session's end waits for that. The stop button doesn't, as in a plain kernel."""
        return bool(self._patient_until) and frames.is_saving()

    def _may_be_saving(self) -> bool:
        """A checkpoint between two steps takes longer than a step."""
        return self.is_saving or (time.monotonic() < self._patient_until and self._moved is not None)

    @property
    def _period(self) -> float:
        return median(list(self._periods) or [0.0])

    def _is_stepping(self, grace: float) -> bool:
        return self._moved is not None and time.monotonic() - self._moved < grace + _PERIODS * self._period

    # From the main thread

    def after_step(self, optimizer: Any) -> None:
        now = time.monotonic()
        with self._lock:
            # With several optimizers, as in a GAN, an iteration ends with the one that was the last to begin.
            first, self._done = self._steps.tally(optimizer).first or 0, self._done + 1
            self._recent = {key: at for key, at in self._recent.items() if self._done - at < _LONGEST_ROUND}
            self._recent[first] = self._done
            self._ends_round = first == max(self._recent)
            if self._moved is not None and self._backwards != self._steps.backwards:  # not two steps in a row
                self._periods.append(now - self._moved)
            self._moved, self._backwards = now, self._steps.backwards
            if self._offer is not None and self._hook is None:  # a global hook slows every module's call
                self._hook = register_module_forward_pre_hook(self._before_forward)

    def before_backward(self) -> None:
        if self._moved is None and not self._steps.backwards and self._registry.all(torch.optim.Optimizer):
            self._moved = time.monotonic()
        self.begin_iteration()

    @uncompiled
    def _before_forward(self, module: Any, _: Any) -> None:
        if not (torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())):
            return
        # Before the scheduler's step, it is a metric's forward pass, and not the next iteration's.
        if not any(map(self._history.lagging_schedulers, self._steps.tallies)):
            self.begin_iteration()

    def begin_iteration(self) -> None:
        if self._offer is None and self._hook and is_main_thread():
            self._remove_hook()
        if (offer := self._offer) is None or self._done < offer or self._steps.in_backward or not is_main_thread():
            return
        while (target := self._target) is None and self._offer is not None:
            time.sleep(0.001)
        if target is not None and self._done >= target + (0 if self._ends_round else _LONGEST_ROUND) and self.cancel():
            self.was_reached = True
            self._remove_hook()
            self.action()
            if self._moved is not None:  # a save takes longer than a step
                self._moved = time.monotonic()

    def _remove_hook(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
