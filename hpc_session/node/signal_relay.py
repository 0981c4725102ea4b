"""Makes one signal of all the ways by which a scheduler's signal comes to a node. Pure."""

from hpc_session.protocol import rank_link, signals

_GATHER = 0.2  # for the fork server to say whether it has got the signal too


class SignalRelay:
    def __init__(self) -> None:
        self._caught: dict[str, float] = {}  # by the agent, and not yet passed on
        self._reported: dict[str, float] = {}
        self._witnessed: dict[str, float] = {}  # by the fork server, and so by the ranks
        self._passed_on: dict[str, float] = {}
        self._has_passed_final = False

    @property
    def is_gathering(self) -> bool:
        return bool(self._caught)

    def catch(self, name: str, now: float) -> None:
        self._caught.setdefault(name, now)

    def witness(self, name: str, now: float) -> None:
        self._witnessed[name] = now

    def news(self, now: float) -> list[str]:
        """The signals that have come from outside, once each."""
        fresh = []
        for name, when in list(self._caught.items()):
            if now - when >= _GATHER:
                del self._caught[name]
                if _is_echo(self._witnessed, name, when):  # a suspension may lie between then and now
                    self._witnessed[name] = now
                if not _is_echo(self._reported, name, when):
                    self._reported[name] = now
                    fresh.append(name)
        return fresh

    def for_ranks(self, order: rank_link.Signal, now: float) -> rank_link.Signal | None:
        """None if they have had it. A handler that saves must not be started again by the next SIGTERM."""
        if self._has_passed_final if order.is_final else _is_echo(self._passed_on, order.name, now):
            return None
        self._passed_on[order.name] = now
        self._has_passed_final |= order.is_final
        return rank_link.Signal(order.name, order.is_final, _is_echo(self._witnessed, order.name, now))


def _is_echo(times: dict[str, float], name: str, now: float) -> bool:
    return name in times and now - times[name] < signals.ECHO
