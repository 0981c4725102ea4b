"""When a session is given back: after idling, after losing its notebook, or at its time limit."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from hpc_session.coordinator.core.exit_reasons import Ending
from hpc_session.protocol import rank_link, timeouts
from hpc_session.protocol.request import CHANGEABLE, END_MARGIN, Request
from hpc_session.util.units import format_duration

FIRST_ATTACH = 30.0  # whoever started the session gets this long to connect, whatever --linger says
TIME_WARNINGS = (120, 600)
_LEAD_SHARE = 0.2  # the most of a short job that a default margin takes


class Suspension:
    """The core's clock. It stands still while the job is suspended, so no silence, stall or idleness is counted."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._skipped = 0.0
        self.remark = ""  # from a scheduler that doesn't stop everything
        self._silent: set[bytes] = set()

    @property
    def is_on(self) -> bool:
        return self._since is not None

    def clock(self, real: float) -> float:
        return (real if self._since is None else self._since) - self._skipped

    def begin(self, silent_agents: Iterable[bytes], remark: str, real: float) -> None:
        """While all agents answer, the scheduler's word is out of date, or not yet true."""
        self.remark = remark
        if not self.is_on and (silent := set(silent_agents)):
            self._since, self._silent = real, silent

    def handle(self, agent: bytes) -> bool:
        """Returns whether all are back."""
        self._silent.discard(agent)
        return not self._silent

    def end(self, real: float) -> None:
        if self._since is not None:
            self._skipped, self._since = self._skipped + real - self._since, None

    def skip(self, seconds: float) -> None:
        """The coordinator itself was suspended, as part of the notebook's job."""
        self._skipped += 0 if self.is_on else seconds


class TimeLimits:
    def __init__(self, request: Request, is_in_a_job: bool, now: float) -> None:
        self.request = request  # with the changes that `set` has made
        self.idle_since: float | None = None  # None while starting, or running a cell
        self.alone_since: float | None = now + FIRST_ATTACH
        self.ends_at: float | None = None
        self.before_end: rank_link.BeforeEnd | None = None
        self._is_in_a_job, self._length = is_in_a_job, 0
        self._has_signalled = False
        self._announced: object = None

    def set_limit(self, seconds_left: int, now: float) -> None:
        self._length = max(self._length, seconds_left)
        if self.ends_at is not None and now + seconds_left > self.ends_at + 120:  # the job has been extended
            self._has_signalled = False
        self.ends_at = now + seconds_left

    def change(self, changes: dict[str, int | None], now: float) -> dict[str, int | None]:
        """Returns all values. The waits begin anew, so that a shorter timeout doesn't end the session at once."""
        self.request = replace(self.request, **changes)
        if changes and self.idle_since is not None:
            self.idle_since = now
        return {key: getattr(self.request, key) for key in CHANGEABLE} | {"end_margin": self.margin}

    def seconds_left(self, now: float) -> int | None:
        return None if self.ends_at is None else max(0, round(self.ends_at - now))

    @property
    def margin(self) -> int:
        """How long the running cell and the before-end cell may take together, once the session ends."""
        return self.request.end_margin or END_MARGIN

    @property
    def lead(self) -> float:
        """How long before the time limit the session begins to end. Some schedulers leave no grace at all."""
        if self.before_end or self.request.autosave:
            return self.request.end_margin or min(END_MARGIN, _LEAD_SHARE * self._length)
        return min(self.margin, timeouts.TO_EXIT, _LEAD_SHARE * self._length) if self._is_in_a_job else 0

    def closes_in(self, now: float) -> int | None:
        return None if self.ends_at is None else max(0, round(self.ends_at - self.lead - now))

    def due_signal(self, now: float) -> str:
        """The name in --signal, once, when its time has come or the session is about to end."""
        if self._has_signalled or not self.request.signal or self.ends_at is None:
            return ""
        name, ahead = self.request.signal
        self._has_signalled = now >= self.ends_at - ahead or self.closes_in(now) == 0
        return name if self._has_signalled else ""

    def release(self, in_cell: bool) -> tuple[float, int, Literal["--idle-timeout", "--linger"]] | None:
        """The next release: when, after how long, and the option behind it. Neither option ends a running cell."""
        due: list[tuple[float, int, Literal["--idle-timeout", "--linger"]]] = []
        if self.idle_since is not None and (timeout := self.request.idle_timeout):
            due.append((self.idle_since + timeout, timeout, "--idle-timeout"))
        if self.alone_since is not None and (linger := self.request.linger):
            due.append((max(self.alone_since, self.idle_since or self.alone_since) + linger, linger, "--linger"))
        return None if in_cell else min(due, default=None)

    def expired(self, in_cell: bool, now: float) -> Ending | None:
        release = self.release(in_cell)
        if not release or now < release[0]:
            return None
        span = f"for {format_duration(release[1])} ({release[2]})"
        if release[2] == "--idle-timeout":
            return Ending("idle", f"it was idle {span}")
        return Ending("no_notebook", f"no notebook was attached {span}")

    def _warning(self, in_cell: bool, now: float) -> tuple[object, str]:
        release, left = self.release(in_cell), self.closes_in(now)
        saving = "Its variables are saved then." if self.request.autosave else "`%hpc_ddp save` would keep your work."
        saving = "Its before-end cell runs then." if self.before_end else saving
        if release and release[0] - now <= min(300, release[1] / 2) and (left is None or release[0] - now < left):
            remedy = "Run a cell on the ranks" if release[2] == "--idle-timeout" else "Use `%hpc_ddp attach`"
            when = f"{format_duration(release[0] - now)} ({release[2]})"
            return release, f"The session ends in {when}. {remedy} to keep it. {saving}"
        if left is not None and left <= max(TIME_WARNINGS):
            stage = min(mark for mark in TIME_WARNINGS if left <= mark)
            return stage, f"The time limit ends this session in {format_duration(left)}. {saving}"
        return None, ""

    def warning(self, in_cell: bool, now: float) -> str:
        return self._warning(in_cell, now)[1]

    def announcement(self, in_cell: bool, now: float) -> str:
        """Each warning, once."""
        key, text = self._warning(in_cell, now)
        fresh, self._announced = key != self._announced, key
        return text if fresh else ""
