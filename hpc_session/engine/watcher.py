"""The side thread that takes the coordinator's orders while the main thread is busy or stuck."""

import contextlib
import os
import signal
import threading
import traceback

import torch

from hpc_session import wire
from hpc_session.channel import Channel
from hpc_session.engine import frames
from hpc_session.engine.cells import Cells


class Watcher(threading.Thread):
    def __init__(self, channel: Channel, cells: Cells) -> None:
        super().__init__(name="hpc-watcher", daemon=True)
        self.channel, self.cells = channel, cells

    def run(self) -> None:
        while (orders := self.channel.receive()) is not None:
            for order in orders:
                try:
                    self._obey(order)
                except Exception:
                    self.channel.send(wire.Log(wire.printable(traceback.format_exc())))
        os.killpg(0, signal.SIGKILL)  # the agent is gone: take this rank's own group of processes along

    def _obey(self, order: wire.Order) -> None:
        if self.cells.group.on_gpu:  # a new thread starts on GPU 0, where a call to CUDA could make a stray context
            with contextlib.suppress(RuntimeError):  # a broken context, which the cell's ending reports
                torch.cuda.set_device(self.cells.group.device)
        match order:
            case wire.Probe(closely):
                self.channel.send(wire.Traced(self.cells.trace(closely)))
            case wire.Interrupt(cell, only_unstarted):
                self.cells.interrupt(cell, only_unstarted)
            case wire.Cut(cell):
                self.cells.cut(cell)
            case wire.Mend():
                self.cells.on_main_thread(lambda: self.cells.mend(order))
            case wire.DumpStack():
                self.channel.send(wire.Stack(frames.stack_text() if self.cells.busy else "  (idle)"))
