"""Which rank's progress bar is shown: that of the slowest. Pure.

Ranks' bars are taken for the same one if their text begins alike, and each rank has had as many of those before.
"""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from hpc_session.protocol import cell_link

_MARGIN = 0.05  # ranks that are this close count as level, so that the bar doesn't jump between them
_IN_HTML = re.compile(r"""<progress value=["']([\d.e+]+)["'] max=["']([\d.e+]+)["']""")
_IN_TEXT = re.compile(r"(\d{1,3})%|(\d{1,15}) ?/ ?(\d{1,15})")
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def title(text: str) -> str:
    """The letters before its first number."""
    return re.sub(r"[\W_]", "", re.split(r"\d", text[:200], maxsplit=1)[0])


def of_text(text: str) -> float:
    """How far it is, from 0 to 1."""
    if not (found := _IN_TEXT.search(_COLOURS.sub("", text[:2000]))):
        return 0
    return min(1, int(found[1]) / 100 if found[1] else int(found[2]) / max(1, int(found[3])))


def of_display(data: Mapping[str, Any]) -> float:
    if found := _IN_HTML.search(str(data.get("text/html", ""))):
        return min(1, float(found[1]) / float(found[2])) if float(found[2]) else 1
    return of_text(text) if (text := str(data.get("text/plain", ""))) else 1  # it has been closed


def kind_of(content: Mapping[str, Any]) -> str | None:
    """None for a display that is no bar."""
    data, kind = content.get("data") or {}, (content.get("metadata") or {}).get(cell_link.BAR)
    if kind:
        return f"{kind} {title(str(data.get('text/plain', ''))) if kind == 'tqdm' else ''}"
    return "html" if content.get("transient") and "<progress" in str(data.get("text/html", "")) else None


def slowest(positions: Mapping[int, float]) -> int:
    """The first of the ranks that are level with the slowest."""
    least = min(positions.values())
    return min(rank for rank, at in positions.items() if at <= least + _MARGIN and (at < 1 or least >= 1))


class TextBars:
    """Bars that are drawn with carriage returns."""

    def __init__(self) -> None:
        self.are_hidden = False  # and those in displays too
        self._finished: Counter[tuple[int, str]] = Counter()
        self._drawing: dict[int, tuple[str, str]] = {}  # each rank's stream and text
        self._shown: set[tuple[str, int]] = set()

    def finish(self, rank: int, line: str) -> int:
        """Returns which of the rank's bars with this title it was, from 1."""
        self._finished[rank, title(line)] += 1
        return self._finished[rank, title(line)]

    def note_partial(self, rank: int, stream: str, partial: str) -> None:
        if partial.startswith("\r") and partial.strip():
            self._drawing[rank] = stream, partial
        elif rank in self._drawing and self._drawing[rank][0] == stream:
            self.close(rank)

    def close(self, rank: int) -> None:
        self._drawing.pop(rank, None)

    def drawn(self) -> tuple[int, str, str] | None:
        """The unfinished bar that is to be shown, with its rank and stream."""
        if self.are_hidden or not self._drawing:
            return None
        positions = {
            rank: self._finished[rank, title(text)] + of_text(text) for rank, (_, text) in self._drawing.items()
        }
        return (rank := slowest(positions)), *self._drawing[rank]

    def admits(self, line: str, number: int) -> bool:
        """A finished bar is kept once, when no rank is still at it."""
        name = title(line)
        drawing = [rank for rank, (_, text) in self._drawing.items() if title(text) == name]
        if self.are_hidden or (name, number) in self._shown or any(self._finished[r, name] < number for r in drawing):
            return False
        self._shown.add((name, number))
        return True
