"""The one progress bar of a `map`."""

import secrets
import threading
import time
from html import escape

from hpc_session.client import frontend
from hpc_session.util.units import format_duration

_EVERY = 0.2


class MapBar:
    def __init__(self, label: str, total: int) -> None:
        self._label, self._total = label, total
        self._screen = frontend.EarlierCell() if frontend.kernel() else frontend.Screen()
        self._line, self._id = frontend.StatusLine(self._screen), f"hpc-map-{secrets.token_hex(8)}"
        self._counts, self._began = (0, 0), time.monotonic()
        self._timer: threading.Timer | None = None
        self._is_placed, self._lock = False, threading.Lock()

    def update(self, done: int, failed: int) -> None:
        """It is drawn a moment later, since the next item may take hours."""
        self._counts = done, failed
        if not self._is_placed:
            self._began = time.monotonic()
            self._draw()
        elif not self._timer:
            self._timer = threading.Timer(_EVERY, self._draw)
            self._timer.name, self._timer.daemon = "hpc-map-bar", True
            self._timer.start()

    def finish(self, done: int, failed: int) -> None:
        self._counts = done, failed
        if timer := self._timer:
            timer.cancel()
            timer.join()
        if self._is_placed:
            self._draw(is_over=True)
            self._line.erase()

    def _draw(self, is_over: bool = False) -> None:
        with self._lock:
            self._timer, seconds = None, time.monotonic() - self._began
            done, failed = self._counts
            text = f"{done} of {self._total}{f', {failed} failed' * bool(failed)}, {format_duration(seconds)}"
            if done and not is_over:
                text += f", about {format_duration(seconds / done * (self._total - done))} left"
            if self._screen.is_rich:
                style = "width:min(300px,30%);height:18px;vertical-align:middle"
                bar = f'<progress value="{done}" max="{self._total}" style="{style}"></progress>'
                page = f"<div>{escape(self._label)} {bar} {text}</div>"
                data = {"text/html": page, "text/plain": f"{self._label}: {text}"}
                self._screen.publish(data, None, self._id, update=self._is_placed)
            else:
                self._line.draw(f"{self._label} |{'█' * (20 * done // self._total):<20}| {text}", every=0)
            self._is_placed = True
