"""Splits a stream into lines, and reduces a progress bar to what a terminal would show of it. Pure.

A line that begins with a carriage return is a bar. The notebook shows only one rank's, so nothing else may look so.
"""

import re

from hpc_session.util.terminal_text import last_frame

LONGEST_LINE = 100_000
_NESTED_BAR = re.compile(r"(?<!\n)(\n++)(\r[^\n]*?)((?:\x1b\[A)+)")  # without the guards, blank lines cost n²
_BEFORE_NESTED_BAR = re.compile(r"\n{1,9}(\r[^\n\x1b]{0,999})?\Z")
_ERASED = re.compile(r"\r ++\r")
_TEXT_AFTER_BAR = re.compile(r"\r[^\n]{0,999}?\[[\d:]+(?:<[\d:?]+)?, [^\[\]]*\] *+(?=\S)")  # tqdm's


def _in_place(nested: re.Match[str]) -> str:
    """tqdm goes down as many lines as it then goes up. Any other newline ends a line of text."""
    down, frame, up = nested.groups()
    return down[up.count("A") :] + (frame if frame.strip() else "")


def _as_shown(line: str) -> str:
    line = _ERASED.split(line)[-1]
    return "\r" + last_frame(line) if "\r" in line.rstrip("\r") else line


def _finished(line: str) -> str:
    line = _as_shown(line)
    if bar := _TEXT_AFTER_BAR.match(line):
        return line[bar.end() :]
    return line.rstrip(" ") if line.startswith("\r") else line


class Lines:
    def __init__(self) -> None:
        self.partial = ""
        self.held = ""  # what may be the first half of a nested bar's redrawing

    def split(self, text: str, may_hold: bool = False) -> list[str]:
        text, self.held = (self.partial + self.held + text).replace("\r\n", "\n"), ""
        if "\x1b[A" in text:
            text = _NESTED_BAR.sub(_in_place, text).replace("\x1b[A", "")
        half = _BEFORE_NESTED_BAR.search(text, max(0, len(text) - 1010)) if may_hold and "\r" in text else None
        if half and "\r" in text[: half.start()].rpartition("\n")[2]:
            text, self.held = text[: half.start()], half[0]
        *lines, self.partial = text.split("\n")
        if "\r" in text:
            lines, frame = list(map(_finished, lines)), _as_shown(self.partial)
            self.partial = frame + "\r" * (self.partial.endswith("\r") and frame.startswith("\r"))
        return lines + self.rest() if len(self.partial) > LONGEST_LINE else lines

    def rest(self) -> list[str]:
        rest, self.partial = _finished(self.partial.rstrip("\r")), ""
        return [rest] if rest.lstrip("\r") else []
