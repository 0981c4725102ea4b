"""Keeps an optimizer from stepping on gradients that were never reduced.

On NCCL `backward` returns once its collectives are enqueued, and the step would be queued behind them. If they are
aborted, the GPU goes on to apply garbage to the weights. So the host waits here until they have completed.
"""

import time
from typing import Any

import torch

from hpc_session.engine import torch_private
from hpc_session.engine.kernel.interrupts import Aborted
from hpc_session.engine.recovery.group import Group
from hpc_session.engine.training.steps import Listener

_POLL = 20e-6  # a wait inside CUDA couldn't be interrupted


class StepGuard(Listener):
    def __init__(self, group: Group) -> None:
        self._group = group
        self._was_cut = False
        self._waited_at: object = None

    def begin_cell(self) -> None:
        self._was_cut = self._group.is_cut  # the survivors of a death may train on their own

    def before_writing(self, optimizer: Any) -> None:
        if self._group.graphs.is_capturing or self._was_cut:
            return
        calls = id(self._group.world), torch_private.count_calls() + self._group.peers.calls
        if calls != self._waited_at:
            reduced = torch.cuda.current_stream(self._group.device).record_event()
            while not reduced.query():
                time.sleep(_POLL)
            self._waited_at = calls
        if self._group.is_cut:
            raise Aborted
