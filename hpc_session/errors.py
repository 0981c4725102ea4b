"""The errors that users see. Each message names the cause and the next step."""

import difflib
import re
from collections.abc import Iterable
from typing import Literal

# The parts of a rank's traceback: a file, the line that failed, and the error's class.
_COLOURS = {r'(?<=^  File )".*", line \d+': 36, r"^  ----> .*": "1;32", r"^[\w.]*(Error|Exception)\b(?=:|$)": 31}


# Transcripts store kinds, so none may be dropped.
CellErrorKind = Literal[
    "exception", "out_of_memory", "cuda_error", "died", "deadlock", "left_out", "out_of_step", "stalled", "network",
    "timeout", "never_arrived", "recovery_failed", "broken", "restarted", "session_ended", "other_world", "unknown",
]  # fmt: skip
ErrorKind = CellErrorKind | Literal[
    "usage", "configuration", "limit", "file", "no_session", "session_exists", "taken", "not_started", "busy", "ending",
    "suspended", "ended", "start_failed", "no_answer", "other_host", "other_version", "scheduler", "devices", "no_gpus",
    "no_variable", "cannot_copy", "no_cell", "no_save", "save_failed", "damaged_save", "untrusted", "unsupported",
    "paused", "unfinished", "failed",
]  # fmt: skip


class HpcSessionError(Exception):
    """Anything that hpc_session refuses or cannot do. Code goes by its `kind`, since the words may change."""

    def __init__(self, message: str, kind: ErrorKind = "failed") -> None:
        super().__init__(message)
        self.kind = kind

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of our frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class CellError(HpcSessionError):
    """Code failed on the ranks. `ranks` are those that caused it."""

    def __init__(self, message: str, ranks: Iterable[int] = (), kind: ErrorKind = "unknown") -> None:
        super().__init__(message, kind)
        self.ranks = sorted(ranks)
        self._hint = ""  # for a notebook only

    def _render_traceback_(self) -> list[str]:
        (text,) = super()._render_traceback_()
        for pattern, colour in _COLOURS.items():
            text = re.sub(pattern, f"\x1b[{colour}m\\g<0>\x1b[0m", text, flags=re.MULTILINE)
        return [text, *filter(None, [self._hint]), f"\x1b[2m(kind: {self.kind})\x1b[0m"]


class ItemError(HpcSessionError):
    """Stands in the list that `map` returns, in the place of an item that has no result."""

    def __init__(
        self, summary: str, kind: ErrorKind, index: int, item: object, rank: int | None, traceback: str
    ) -> None:
        super().__init__(f"Item {index}: {summary}", kind)
        self.summary, self.index, self.item, self.rank, self.traceback = summary, index, item, rank, traceback

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self.summary, self.kind, self.index, self.item, self.rank, self.traceback)


class Interrupted(KeyboardInterrupt):
    """The user's interrupt, with what was done about it."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


# Front ends recognize an interrupted cell by this name.
Interrupted.__name__ = "KeyboardInterrupt"


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    bare = {choice.lstrip("-").lower(): choice for choice in choices}  # shared dashes are no likeness
    matches = difflib.get_close_matches(word[:100].lstrip("-").lower(), bare, n=1, cutoff=0.6)
    return f" Did you mean {bare[matches[0]]}?" if matches else ""
