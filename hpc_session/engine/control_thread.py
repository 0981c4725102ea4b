"""The side thread that takes the coordinator's orders while the main thread is busy or stuck. It never calls CUDA."""

import os
import signal
import threading
from typing import Any

from hpc_session.engine import faults, frames
from hpc_session.engine.interrupts import job_signals
from hpc_session.engine.shell.executor import Executor
from hpc_session.engine.shell.peek_thread import Peeker
from hpc_session.engine.shell.rank_exit import Leaver
from hpc_session.errors import HpcSessionError
from hpc_session.protocol import messages
from hpc_session.transport.channel import Channel


class SideThread(threading.Thread):
    def __init__(self, channel: Channel, executor: Executor) -> None:
        super().__init__(name="hpc-watcher", daemon=True)
        self.channel, self.executor = channel, executor

    def run(self) -> None:
        while (orders := self.channel.receive()) is not None:
            for order in orders:
                with faults.guard(f"order to {type(order).__name__.lower()}", "If a cell hangs, restart the ranks."):
                    self._obey(order)
        os.killpg(0, signal.SIGKILL)  # the agent is gone: take this rank's own group of processes along

    def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Probe(closely):
                self.executor.answer_probe(closely)
            case messages.Interrupt():
                self.executor.interrupt(order)
            case messages.Land():
                self.executor.land(order)
            case messages.Brace(cell):
                self.executor.brace()
                self.channel.send(messages.Braced(cell))
            case messages.Cut(cell):
                self.executor.cut(cell)
            case messages.Recover():
                self.executor.on_main_thread(lambda: self.executor.recover(order))
            case messages.Signal(name):
                self.channel.send(messages.Heeded(name, has_handler := job_signals.deliver(order)))
                if has_handler and not self.executor.busy:
                    self.executor.on_main_thread(lambda: self.channel.send(messages.Heeded(name, False)))
            case messages.Typed():
                self.executor.keyboard.hear(order)
            case messages.RunBeforeEnd():
                self.executor.on_main_thread(lambda: self.executor.run_before_end(order))
            case messages.Leave():
                Leaver(self.executor, order).start()
            case messages.Query(number, messages.Peek() as peek):
                Peeker(self.executor, number, peek).start()
            case messages.Query(number, question) if isinstance(question, messages.ProfileQuestion):
                threading.Thread(target=self._reply, args=(number, question), name="hpc-query", daemon=True).start()
            case messages.Query(number, question):
                self._reply(number, question)

    def _reply(self, number: int, question: messages.Question) -> None:
        try:
            self.channel.send(messages.Answer(number, self._answer(question)))
        except Exception as error:
            text = str(error) if isinstance(error, HpcSessionError) else f"{error!r:.300}"
            self.channel.send(messages.Answer(number, error=messages.printable(text)))

    def _answer(self, question: messages.Question) -> Any:
        """Unless it has a thread of its own, it must be quick, and never wait for the GPU: orders queue behind it."""
        if isinstance(question, messages.ProfileQuestion):
            self.executor.group.use_device()
            return self.executor.profiler.answer(question, self.executor.number if self.executor.busy else None)
        match question:
            case messages.Stack():
                return frames.stack_text() if self.executor.busy or frames.place() else "  (idle)"
            case messages.Defines(name):
                return name in self.executor.observer.variables.namespace
            case messages.Remains():
                return self.executor.remains.kept
