"""Collects the effects of one event. Pure."""

from hpc_session.coordinator.core.event_log import EventLog
from hpc_session.coordinator.core.events import Effect, Send, WriteLog
from hpc_session.protocol import messages


class Outbox:
    def __init__(self) -> None:
        self.events = EventLog()
        self._effects: list[Effect] = []

    def add(self, effect: Effect) -> None:
        self._effects.append(effect)

    def send(self, peer: bytes, message: messages.Message, request: bytes = b"") -> None:
        self.add(Send(peer, message, request))

    def log(self, text: str) -> None:
        self.add(WriteLog(None, text))

    def take(self) -> list[Effect]:
        effects, self._effects = self._effects, []
        return effects
