"""The terms on which a session lives: what makes it end, and the warnings that come before. Pure."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from hpc_session.coordinator.core.events import Ending, PollJob
from hpc_session.protocol import messages, signals
from hpc_session.schedulers.replies import JobEnd

if TYPE_CHECKING:
    from hpc_session.coordinator.core.supervisor import Supervisor

_NO_LIMIT = "--signal has no effect, since this session has no time limit. Start it with --time."


class Terms:
    def __init__(self, session: "Supervisor") -> None:
        self._session, self._lifetime = session, session.lifetime
        self._warned: dict[str, float] = {}  # when each signal was last passed on

    def set_timeouts(self, changes: dict[str, int | None], now: float) -> messages.Timeouts:
        values = self._lifetime.change(changes, now)
        if changes:
            self._session.outbox.log(f"set: {changes}")
            self._share_before_end()
        if cell := self._session.cell:
            cell.stall_timeout = values["stall_timeout"]
        return messages.Timeouts(values)

    def register(self, code: messages.BeforeEnd, now: float) -> messages.Registered:
        lifetime = self._lifetime
        has_replaced, lifetime.before_end = bool(lifetime.before_end), code if code.source else None
        self._share_before_end()
        is_killed_at_limit = lifetime.ends_at is not None and self._session.plan.is_in_a_job
        seconds = round(lifetime.lead) if is_killed_at_limit else lifetime.margin
        return messages.Registered(has_replaced, seconds, lifetime.closes_in(now))

    def _share_before_end(self) -> None:
        code = self._lifetime.before_end or messages.BeforeEnd("")
        self._session.nodes.send_all(replace(code, seconds=self._lifetime.margin))

    def on_signal(self, name: str, host: str | None, now: float) -> None:
        """`host` is the agent's that has got it. None is the coordinator."""
        session = self._session
        if name in signals.ENDINGS:
            if session.plan.is_in_a_job and session.has_started and not session.closing:
                session.outbox.add(PollJob(after_signal=True))
            who = "the job" if session.plan.is_in_a_job else f"hpc_session's process on {host}" if host else "it"
            session.close(Ending(f"{who} got {name}", bool(host), [host] if host else [], kind="signal"), now)
        elif self._warn(name, now):
            session.notebook.warn(f"The job got {name}, which was passed on to the ranks' own handlers, if any.")

    def _warn(self, name: str, now: float) -> bool:
        """Returns whether it is news. All nodes' ranks get it, whichever nodes the scheduler has told."""
        if is_new := now - self._warned.get(name, float("-inf")) >= signals.ECHO:
            self._warned[name] = now
            self._session.roster.order(None, messages.Signal(name))
        return is_new

    def tick(self, now: float) -> None:
        session, lifetime = self._session, self._lifetime
        if session.has_started:
            self._send_own_signal(now)
        if session.has_started and lifetime.closes_in(now) == 0:
            reason = JobEnd.TIME_LIMIT.value if session.plan.submits else "it reached its time limit"
            session.close(Ending(reason, kind="time limit"), now)
        elif lifetime.seconds_left(now) == 0 and not session.plan.submits:
            session.close(Ending("it reached its time limit"), now)
        elif reason := lifetime.expired(session.is_at_work, now):
            session.close(Ending(reason), now)
        elif session.has_started and (text := lifetime.announcement(session.is_at_work, now)):
            session.notebook.warn(text)

    def _send_own_signal(self, now: float) -> None:
        session = self._session
        is_known = session.launcher.hosts or not session.plan.submits
        if self._lifetime.request.signal and self._lifetime.ends_at is None and is_known:
            session.on_fault(messages.Fault("--signal", _NO_LIMIT))
        if name := self._lifetime.due_signal(now):
            self._warn(name, now)
            session.notebook.warn(f"The time limit is near, so the ranks' own handlers get {name} (--signal).")
