"""Keeps a failed cell's frames for `%hpc_ddp debug`. They hold its tensors, so the next cell releases them."""

import gc

from hpc_session.engine.training import gpu_memory
from hpc_session.protocol import messages


class Remains:
    def __init__(self) -> None:
        self.kept = messages.Kept(0, "nothing")
        self.error: BaseException | None = None

    def begin_cell(self, cell: int) -> None:
        """Only for the user's cells and scripts: a pull leaves the frames alone."""
        had_frames = self.error is not None
        self.kept, self.error = messages.Kept(cell, "nothing"), None
        if had_frames:
            gc.collect()  # a cycle holds them

    def end_cell(self, finished: messages.Finished, error: BaseException | None) -> None:
        if finished.cell != self.kept.cell or error is None or isinstance(error, SyntaxError | SystemExit):
            return
        if gpu_memory.ran_out(error) or isinstance(error, MemoryError):
            self.kept.what = "out of memory"
        elif finished.kind in ("error", "fatal", "interrupted"):
            self.kept.what = "interrupted" if finished.kind == "interrupted" else "error"
            self.error = error
