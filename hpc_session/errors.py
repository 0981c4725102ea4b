"""The errors that users see. Each message names the cause and the next step."""

import difflib
import re
from collections.abc import Iterable

# The parts of a rank's traceback: a file, the line that failed, and the error's class.
_COLOURS = {r'(?<=^  File )".*", line \d+': 36, r"^  ----> .*": "1;32", r"^[\w.]*(Error|Exception)\b(?=:|$)": 31}


class HpcSessionError(Exception):
    """Anything that hpc_session refuses or cannot do."""

    def _render_traceback_(self) -> list[str]:
        # IPython shows these lines in place of our frames.
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class CellError(HpcSessionError):
    """Code failed on the ranks. `ranks` are those that caused it."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)
        self._hint = ""  # for a notebook only

    def _render_traceback_(self) -> list[str]:
        (text,) = super()._render_traceback_()
        for pattern, colour in _COLOURS.items():
            text = re.sub(pattern, f"\x1b[{colour}m\\g<0>\x1b[0m", text, flags=re.MULTILINE)
        return [text, *filter(None, [self._hint])]


class Interrupted(KeyboardInterrupt):
    """The user's interrupt, with what was done about it."""

    def _render_traceback_(self) -> list[str]:
        return [f"\x1b[31mKeyboardInterrupt\x1b[0m: {self}"]


# Front ends recognize an interrupted cell by this name.
Interrupted.__name__ = "KeyboardInterrupt"


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    bare = {choice.lstrip("-"): choice for choice in choices}  # shared dashes are no likeness
    matches = difflib.get_close_matches(word[:100].lstrip("-"), bare, n=1, cutoff=0.6)
    return f" Did you mean {bare[matches[0]]}?" if matches else ""
