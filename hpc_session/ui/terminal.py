"""Live views in a terminal."""

import time
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from hpc_session.client import registry
from hpc_session.snapshot import Snapshot
from hpc_session.storage import records
from hpc_session.views import text

_COLOURS = {"good": "green", "neutral": "default", "warning": "yellow", "bad": "red"}


def coloured(snapshot: Snapshot) -> Text:
    view = Text(text.render(snapshot))
    view.stylize(f"bold {_COLOURS[snapshot.level]}", 0, view.plain.index("\n"))
    for pattern, style in (
        (r"(?m)working$", "green"),
        (r"(?m)(not working|waiting)$|^▲", "yellow"),
        (r"(?m)dead$", "red"),
    ):
        view.highlight_regex(pattern, style)
    return view


def follow(frame: Callable[[], Text], goes_on: Callable[[], bool], period: float = 0.7) -> None:
    """Draws in place on a terminal. Into a pipe or a file, it prints a frame every few seconds."""
    console = Console()
    if not console.is_terminal:
        while True:
            last = not goes_on()
            print(frame().plain, end="\n\n", flush=True)
            if last:
                return
            time.sleep(3 * period)
    with Live(frame(), console=console, auto_refresh=False) as live:
        while goes_on():
            time.sleep(period)
            live.update(frame(), refresh=True)


def monitor(record: records.Record) -> None:
    follow(lambda: coloured(registry.snapshot(record)), lambda: records.is_live(record))
