"""The coordinator's end of the one notebook that may run cells. Pure.

What a notebook has not acknowledged is kept. It gets that when it connects again. If another takes its place, as after
a kernel's restart, that one gets the outcomes and the news that are still true.
"""

from hpc_session.coordinator.core.cell_history import Transcripts
from hpc_session.coordinator.core.outbox import Outbox
from hpc_session.protocol import messages
from hpc_session.transport.stream import Stream


class Notebook:
    def __init__(self, outbox: Outbox, transcripts: Transcripts) -> None:
        self.peer: bytes | None = None
        self.is_connected = False
        self._outbox, self._transcripts = outbox, transcripts
        self._stream: Stream[messages.ToNotebook, messages.FromNotebook] = Stream()

    def attach(self, peer: bytes, is_fresh: bool) -> None:
        unheard = [message for message in self._stream.unacknowledged if _is_news(message) and not is_fresh]
        self.peer, self.is_connected, self._stream = peer, True, Stream()
        self._outbox.events.add("a notebook has attached")
        for message in unheard:
            self.tell(message)

    def receive(self, packet: messages.Packet[messages.FromNotebook], now: float) -> messages.FromNotebook | None:
        if not self.is_connected:
            self.is_connected = True
            self._outbox.events.add("the notebook has connected again")
        message, replies = self._stream.receive(packet, now)
        for reply in replies:
            self._send(reply)
        return message

    def on_unreachable(self) -> None:
        self.is_connected = False
        self._outbox.events.add("the notebook has disconnected")
        self._outbox.log("the notebook has disconnected")

    def tell(self, message: messages.ToNotebook) -> None:
        self._send(self._stream.send(message))

    def say(self, text: str, cell: int = 0, urgent: bool = False, lasting: bool = False) -> None:
        self.tell(messages.Notice(cell, text, urgent, lasting))
        if not urgent:  # the outcome says that again
            self._transcripts.note(cell, text, self._outbox.events.now)
        self._outbox.log(text)

    def warn(self, text: str) -> None:
        """For what would be out of date by the time that a notebook is back."""
        if self.is_connected:
            self.tell(messages.Notice(0, text))
        self._outbox.log(text)

    def beat(self) -> None:
        self._send(self._stream.heartbeat())

    def _send(self, packet: messages.Packet[messages.ToNotebook]) -> None:
        if self.peer and self.is_connected:
            self._outbox.send(self.peer, packet)


def _is_news(message: messages.ToNotebook) -> bool:
    return isinstance(message, messages.Outcome) or (isinstance(message, messages.Notice) and not message.cell)
