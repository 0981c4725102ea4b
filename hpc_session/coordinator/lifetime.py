"""When a session is given back: after idling, after losing its notebook, or at its time limit. Pure."""

from hpc_session.settings.request import Request
from hpc_session.units import format_duration

FIRST_ATTACH = 30.0  # whoever started the session gets this long to connect, whatever --linger says
TIME_WARNINGS = (120, 600)


class Lifetime:
    def __init__(self, request: Request, now: float) -> None:
        self.request = request
        self.idle_since: float | None = None  # None while starting, or running a cell
        self.alone_since: float | None = now + FIRST_ATTACH
        self.ends_at: float | None = None
        self._announced: object = None

    def seconds_left(self, now: float) -> int | None:
        return None if self.ends_at is None else max(0, round(self.ends_at - now))

    def release(self, in_cell: bool) -> tuple[float, int, str] | None:
        """The next release: when, after how long, and the option behind it. Neither option ends a running cell."""
        due = []
        if self.idle_since is not None and (timeout := self.request.idle_timeout):
            due.append((self.idle_since + timeout, timeout, "--idle-timeout"))
        if self.alone_since is not None and (linger := self.request.linger):
            due.append((max(self.alone_since, self.idle_since or self.alone_since) + linger, linger, "--linger"))
        return None if in_cell else min(due, default=None)

    def expired(self, in_cell: bool, now: float) -> str:
        release = self.release(in_cell)
        if not release or now < release[0]:
            return ""
        what = "it was idle" if release[2] == "--idle-timeout" else "no notebook was attached"
        return f"{what} for {format_duration(release[1])} ({release[2]})"

    def _warning(self, in_cell: bool, now: float) -> tuple[object, str]:
        release, left = self.release(in_cell), self.seconds_left(now)
        if release and release[0] - now <= min(300, release[1] / 2) and (left is None or release[0] - now < left):
            remedy = "Run a cell on the ranks" if release[2] == "--idle-timeout" else "Use `%hpc_ddp attach`"
            return (
                release,
                f"The session ends in {format_duration(release[0] - now)} ({release[2]}). {remedy} to keep it.",
            )
        if left is not None and left <= max(TIME_WARNINGS):
            stage = min(mark for mark in TIME_WARNINGS if left <= mark)
            return stage, f"The time limit ends this session in {format_duration(left)}. Save your work."
        return None, ""

    def warning(self, in_cell: bool, now: float) -> str:
        return self._warning(in_cell, now)[1]

    def announcement(self, in_cell: bool, now: float) -> str:
        """Each warning, once."""
        key, text = self._warning(in_cell, now)
        fresh, self._announced = key != self._announced, key
        return text if fresh else ""
