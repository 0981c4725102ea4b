"""Keeps a failed cell's frames for `%hpc_ddp debug`. They hold its tensors, so the next cell releases them."""

import contextlib
import gc
import itertools
from collections.abc import Iterator
from types import TracebackType

from hpc_session.engine import frames
from hpc_session.engine.training import gpu_memory
from hpc_session.protocol import rank_link


class SavedTraceback:
    def __init__(self) -> None:
        self.kept = rank_link.TracebackStatus(0, "nothing")
        self.error: BaseException | None = None
        self.last_error: BaseException | None = None  # also one that another rank has caused. A save takes its models
        self._of_the_pause: BaseException | None = None

    @property
    def to_debug(self) -> BaseException | None:
        return self._of_the_pause if self.error is None else self.error

    @property
    def status(self) -> rank_link.TracebackStatus:
        is_paused = self._of_the_pause is not None and self.kept.what == "nothing"
        return rank_link.TracebackStatus(self.kept.cell, "interrupted") if is_paused else self.kept

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Meanwhile the debugger can open the paused cell's frames."""
        cell, link = self.kept.cell, None
        stack = list(itertools.dropwhile(lambda frame: not frames.is_users(frame), frames.paused))
        for frame in itertools.dropwhile(lambda frame: frames.is_of_torch_or_ours(frame.f_code), reversed(stack)):
            link = TracebackType(link, frame, frame.f_lasti, frame.f_lineno)
        self._of_the_pause = KeyboardInterrupt().with_traceback(link)
        try:
            yield
        finally:
            self._of_the_pause = None
            self.begin_cell(cell)

    @property
    def has_a_function(self) -> bool:
        return self.error is not None and frames.is_from_a_function(self.error)

    def begin_cell(self, cell: int) -> None:
        """Only for the user's cells and scripts: a pull leaves the frames alone."""
        had_frames, self.last_error = self.last_error is not None, None
        self.kept, self.error = rank_link.TracebackStatus(cell, "nothing"), None
        if had_frames:
            gc.collect()  # a cycle holds them

    def end_cell(self, finished: rank_link.Finished, error: BaseException | None) -> None:
        if finished.cell != self.kept.cell or error is None or isinstance(error, SyntaxError):
            return
        if gpu_memory.ran_out(error) or isinstance(error, MemoryError):
            self.kept.what = "out of memory"
            return
        self.last_error = None if finished.kind == "ok" else error
        if finished.kind in ("error", "fatal", "interrupted") and not isinstance(error, SystemExit):
            self.kept.what = "interrupted" if finished.kind == "interrupted" else "error"
            self.error = error
