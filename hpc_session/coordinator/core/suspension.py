"""A clock that stands still while the scheduler has the job suspended. Pure.

The rest of the coordinator reads this clock, so no silence, stall or idleness is counted meanwhile.
"""

from collections.abc import Iterable


class Suspension:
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

    def begin(self, silent_agents: Iterable[bytes], real: float) -> None:
        """While all agents answer, the scheduler's word is out of date, or not yet true."""
        if not self.is_on and (silent := set(silent_agents)):
            self._since, self._silent = real, silent

    def hear(self, agent: bytes) -> bool:
        """Returns whether all are back."""
        self._silent.discard(agent)
        return not self._silent

    def end(self, real: float) -> None:
        if self._since is not None:
            self._skipped, self._since = self._skipped + real - self._since, None

    def skip(self, seconds: float) -> None:
        """The coordinator itself was suspended, as part of the notebook's job."""
        self._skipped += 0 if self.is_on else seconds
