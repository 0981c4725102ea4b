"""Text with carriage returns, as a terminal would show it."""

import os
from pathlib import Path


def last_frame(line: str) -> str:
    """A progress bar redraws its line after each carriage return."""
    return line.rstrip("\r").rpartition("\r")[2]


def tail(path: Path, lines: int) -> str:
    """The end of a log, or nothing."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 1000 * lines))
            text = file.read(1000 * lines).decode(errors="replace")
    except OSError:
        return ""
    return "\n".join(map(last_frame, text.rstrip("\n").split("\n")[-lines:]))
