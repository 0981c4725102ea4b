"""The side thread that takes the coordinator's orders while the main thread is busy or stuck."""

import contextlib
import os
import signal
import threading
import traceback

import torch

from hpc_session.engine.kernel import frames
from hpc_session.engine.kernel.executor import Executor
from hpc_session.protocol import messages
from hpc_session.protocol.channel import Channel


class SideThread(threading.Thread):
    def __init__(self, channel: Channel, executor: Executor) -> None:
        super().__init__(name="hpc-watcher", daemon=True)
        self.channel, self.executor = channel, executor

    def run(self) -> None:
        while (orders := self.channel.receive()) is not None:
            for order in orders:
                try:
                    self._obey(order)
                except Exception:
                    self.channel.send(messages.Log(messages.printable(traceback.format_exc())))
        os.killpg(0, signal.SIGKILL)  # the agent is gone: take this rank's own group of processes along

    def _obey(self, order: messages.Order) -> None:
        if self.executor.group.on_gpu:  # a new thread starts on GPU 0, where a call to CUDA could make a stray context
            with contextlib.suppress(RuntimeError):  # a broken context, which the cell's ending reports
                torch.cuda.set_device(self.executor.group.device)
        match order:
            case messages.Probe(closely):
                self.channel.send(messages.Traced(self.executor.trace(closely)))
            case messages.Interrupt(cell, only_unstarted):
                self.executor.interrupt(cell, only_unstarted)
            case messages.Cut(cell):
                self.executor.cut(cell)
            case messages.Recover():
                self.executor.on_main_thread(lambda: self.executor.recover(order))
            case messages.DumpStack():
                self.channel.send(messages.Stack(frames.stack_text() if self.executor.busy else "  (idle)"))
