"""The ways in which code asks for the keyboard: `input`, `breakpoint` and their relatives."""

import bdb
import builtins
import gc
import getpass
import os
import pdb
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

import torch.distributed as dist
from IPython.core import debugger as ipython_debugger

from hpc_session.engine import frames, patches
from hpc_session.engine.debugging.debugger import Debugger
from hpc_session.engine.debugging.remote_stdin import RemoteStdin
from hpc_session.engine.interrupts.injector import Interrupts
from hpc_session.protocol import traces


def _drop_debuggers_frames(link: TracebackType | None) -> None:
    """After `q`, the traceback goes on from the line of the breakpoint into the debugger's own code."""
    while link and (inner := link.tb_next):
        if inner.tb_frame.f_globals.get("__name__") in ("bdb", "pdb", Debugger.__module__):
            link.tb_next = None
        link = link.tb_next


class Entries:
    def __init__(self, keyboard: RemoteStdin, interrupts: Interrupts, is_on_all_ranks: Callable[[], bool]) -> None:
        self._keyboard, self._interrupts, self._is_on_all_ranks = keyboard, interrupts, is_on_all_ranks
        self._debuggers: weakref.WeakSet[Debugger] = weakref.WeakSet()
        self._calls: Counter[int] = Counter()  # of dist.breakpoint, by its `skip`
        patches.replace(builtins, "input", self._input)
        patches.replace(getpass, "getpass", self._getpass)
        patches.replace(sys, "breakpointhook", self._breakpoint)
        patches.replace(dist, "breakpoint", self._on_one_rank)
        for module in (pdb, ipython_debugger):
            patches.replace(module, "set_trace", self._set_trace)

    def end_cell(self) -> None:
        """Stepping, and breakpoints that were set with `b`, last as long as their cell."""
        self._keyboard.end_cell()
        self._calls.clear()
        if self._debuggers:
            sys.settrace(None)
            bdb.Breakpoint.clearBreakpoints()
            for debugger in self._debuggers:
                debugger.end()
            self._debuggers.clear()
            gc.collect()  # cycles hold the frames that it stopped in, and their tensors

    def post_mortem(self, error: BaseException | None) -> None:
        self._debuggers.add(debugger := Debugger(self._keyboard, self._interrupts))
        debugger.reset()
        _drop_debuggers_frames(error.__traceback__ if error is not None else None)
        # A newer IPython lets `exceptions` go to the errors that have caused this one.
        debugger.interaction(None, error if hasattr(debugger, "do_exceptions") else error and error.__traceback__)

    def _ask(self, kind: traces.PauseKind, prompt: object) -> str:
        with self._keyboard.pausing(traces.Pause(kind, frames.place_in(sys._getframe()))):
            return self._keyboard.read_line(str(prompt)[-2000:])

    def _input(self, prompt: object = "") -> str:
        return self._ask("input", prompt)

    def _getpass(self, prompt: str = "Password: ", stream: Any = None, **_: Any) -> str:
        return self._ask("password", prompt)

    def _stop_in(self, frame: FrameType, on_resume: Callable[[], None] | None = None) -> None:
        self._keyboard.require()
        self._debuggers.add(debugger := Debugger(self._keyboard, self._interrupts, on_resume))
        debugger.stop_in(frame)

    def _set_trace(self, *_: Any, **__: Any) -> None:
        self._stop_in(sys._getframe(1))

    def _breakpoint(self, *_: Any, **__: Any) -> None:
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            self._stop_in(sys._getframe(1))

    def _on_one_rank(self, rank: int = 0, skip: int = 0, timeout_s: object = None) -> None:
        """Unlike torch's, it stops in the caller's frame, and the others wait without a timeout."""
        if not 0 <= rank < dist.get_world_size():
            raise ValueError(f"There is no rank {rank} to stop. The last is {dist.get_world_size() - 1}.")
        self._calls[skip] += 1
        if self._calls[skip] <= skip:
            return
        meet = dist.barrier if self._is_on_all_ranks() else lambda: None
        if dist.get_rank() == rank:
            self._stop_in(sys._getframe(1), on_resume=meet)
        else:
            meet()
