"""IPython's debugger, at the notebook's keyboard. It shows only the user's frames, and what those have called."""

import functools
import io
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from IPython.core.debugger import Pdb

from hpc_session.engine import frames
from hpc_session.engine.debugging import call_guard
from hpc_session.engine.debugging.remote_stdin import RemoteStdin
from hpc_session.engine.interrupts.injector import Interrupts
from hpc_session.protocol import traces

_LONGEST_OUTPUT = 100_000
_RESUMING = ("c", "cont", "continue", "n", "next", "s", "step", "r", "return", "unt", "until", "j", "jump")
_REFUSALS = {
    "collective": "this calls a collective, which the other ranks would not join. `rank N` shows another rank's values",
    "DDP": "calling a DDP model makes collectives, which the other ranks would not join. Call model.module instead",
    "backward": "a backward pass may make collectives, which the other ranks would not join. Step over one with `n`",
}


class _Leave(BaseException):
    """Carries an exception through pdb, which swallows a KeyboardInterrupt."""


class Debugger(Pdb):
    def __init__(
        self, keyboard: RemoteStdin, interrupts: Interrupts, on_resume: Callable[[], None] | None = None
    ) -> None:
        self._keyboard, self._interrupts, self._on_resume = keyboard, interrupts, on_resume
        self._said = io.StringIO()
        self._raised = 0  # how many interrupts had come before this stop
        self._caller: FrameType | None = None
        self._is_over = False
        super().__init__(stdin=self, stdout=self._said, nosigint=True, readrc=False)
        self.use_rawinput, self.report_skipped, self.prompt = False, False, ""

    def stop_in(self, frame: FrameType) -> None:
        """On the line that has called us, as Python does from 3.13 on. A cell may have no next line."""
        if sys.version_info < (3, 13):
            self._caller, frame.f_trace_opcodes = frame, True
        self.set_trace(frame)  # type: ignore[no-untyped-call]

    def end(self) -> None:
        """Frames outside the cell still refer to it, and so may another thread that was stepping."""
        self._is_over, self._caller = True, None
        self.initial_frame = self.stopframe = self.returnframe = self.enterframe = None
        self.forget()
        for value in vars(self).values():
            if isinstance(value, dict):  # its caches, by frame
                for frame in [key for key in value if isinstance(key, FrameType)]:
                    del value[frame]
        self.curframe_locals = {}

    def trace_dispatch(self, frame: FrameType, event: str, arg: Any) -> Any:
        if self._is_over:
            return sys.settrace(None)
        if frame is self._caller:
            self._caller, frame.f_trace_opcodes = None, False
            event = "line" if event == "opcode" else event
        return super().trace_dispatch(frame, event, arg)

    # Where it stops

    def stop_here(self, frame: FrameType) -> bool:
        if frames.is_hidden(frame):
            return False
        in_a_cell = any(each.f_code.co_filename in frames.user_files for each, _ in traceback.walk_stack(frame))
        return (in_a_cell or frame is self.initial_frame) and bool(super().stop_here(frame))  # type: ignore[no-untyped-call]

    def user_call(self, frame: FrameType, argument_list: Any) -> None:
        if not _is_top_level(frame):
            super().user_call(frame, argument_list)

    def user_return(self, frame: FrameType, return_value: Any) -> None:
        if _is_top_level(frame):
            self.set_step()
        else:
            super().user_return(frame, return_value)

    def get_stack(self, frame: FrameType | None, tb: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, index = super().get_stack(frame, tb)  # type: ignore[no-untyped-call]
        first = next((i for i, (each, _) in enumerate(stack) if each.f_code.co_filename in frames.user_files), 0)
        visible = [i for i in range(first, len(stack)) if not frames.is_hidden(stack[i][0])] or [index]
        return [stack[i] for i in visible], max(0, sum(i <= index for i in visible) - 1)

    # The conversation

    def interaction(self, frame: FrameType | None, tb_or_exc: Any) -> None:
        tb = tb_or_exc.__traceback__ if isinstance(tb_or_exc, BaseException) else tb_or_exc
        place = frames.place_of(traceback.walk_tb(tb)) if frame is None else frames.place_in(frame)
        self._raised = len(self._interrupts.raised)
        try:
            with self._keyboard.pausing(traces.Pause("breakpoint" if frame else "post-mortem", place)):
                super().interaction(frame, tb_or_exc)  # type: ignore[no-untyped-call]
        except _Leave as leave:
            self.forget()
            raise leave.args[0] from None
        on_resume, self._on_resume = self._on_resume, None
        if on_resume:
            on_resume()

    def readline(self) -> str:
        """pdb reads its commands here."""
        said = self._said.getvalue()
        self._said.seek(0)
        self._said.truncate()
        if len(said) > _LONGEST_OUTPUT:
            said = f"{said[:_LONGEST_OUTPUT]}\n[{len(said) - _LONGEST_OUTPUT:,} characters left out]\n"
        if len(self._interrupts.raised) > self._raised:  # while the last command ran
            raise _Leave(self._interrupts.raised[-1]())
        try:
            return self._keyboard.read_line("ipdb> ", said) + "\n"
        except (KeyboardInterrupt, RuntimeError) as error:  # the latter: the keyboard is gone
            raise _Leave(error) from None

    def onecmd(self, line: str) -> bool:
        if self.parseline(line)[0] in _RESUMING or not line.strip():
            return super().onecmd(line)
        return bool(self._without_collectives(functools.partial(super().onecmd, line)))

    def preloop(self) -> None:
        self._without_collectives(super().preloop)  # it evaluates what `display` shows

    def do_debug(self, arg: str) -> None:
        """Not available on a rank."""
        self.error("`debug` doesn't work on a rank. Step into the call with `s`.")

    def do_interact(self, arg: str) -> None:
        """Not available on a rank."""
        self.error("`interact` doesn't work on a rank. Type Python here, with `!` before a name that is a command.")

    def _without_collectives(self, command: Callable[[], object]) -> object:
        """One rank's collective would pair up with the one that the others wait in, and spoil their gradients."""

        def run() -> object:
            with call_guard.refusing(_REFUSALS):
                return command()

        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            return sys.call_tracing(run, ())  # Python calls no hook while a debugger runs
        except call_guard.CallRefused as refusal:
            self.error(f"Refused: {refusal}")
            return None
        finally:
            sys.settrace(tracer)


def _is_top_level(frame: FrameType) -> bool:
    """IPython runs each of a cell's statements as a call of its own."""
    return frame.f_code.co_name == "<module>" and frame.f_code.co_filename in frames.user_files
