"""The coordinator's end of the one notebook that may run cells.

What a notebook has not acknowledged is kept. It gets that when it connects again. If another takes its place, as after
a kernel's restart, that one gets the outcomes and the news that are still true.
"""

from hpc_session.coordinator.core.cell_history import Transcripts
from hpc_session.coordinator.core.event_log import Observed
from hpc_session.coordinator.core.events import Outbox
from hpc_session.protocol import client_link, messages, outcomes
from hpc_session.protocol.outcomes import Remark
from hpc_session.transport.stream import Stream


class Notebook:
    def __init__(self, outbox: Outbox, transcripts: Transcripts) -> None:
        self.peer: bytes | None = None
        self.is_connected = False
        self._outbox, self._transcripts = outbox, transcripts
        self._stream: Stream[client_link.ToNotebook, client_link.FromNotebook] = Stream()

    def attach(self, peer: bytes, is_fresh: bool) -> None:
        unheard = [message for message in self._stream.unacknowledged if _is_news(message) and not is_fresh]
        self.peer, self.is_connected, self._stream = peer, True, Stream()
        self._outbox.events.add(Observed("notebook", "attached"))
        for message in unheard:
            self.tell(message)

    def receive(self, packet: messages.Packet[client_link.FromNotebook], now: float) -> client_link.FromNotebook | None:
        if not self.is_connected:
            self.is_connected = True
            self._outbox.events.add(Observed("notebook", "reconnected"))
        message, replies = self._stream.receive(packet, now)
        for reply in replies:
            self._send(reply)
        return message

    def on_unreachable(self) -> None:
        self.is_connected = False
        self._outbox.events.add(Observed("notebook", "disconnected"))
        self._outbox.log("the notebook has disconnected")

    def tell(self, message: client_link.ToNotebook) -> None:
        self._send(self._stream.send(message))

    def say(self, remark: Remark, cell: int = 0, urgent: bool = False, lasting: bool = False) -> None:
        self.tell(client_link.Notice(cell, remark, urgent, lasting))
        if not urgent:  # the outcome says that again
            self._transcripts.note(cell, remark, self._outbox.events.now)
        self._outbox.log(remark.text)

    def warn(self, remark: Remark) -> None:
        """For what would be out of date by the time that a notebook is back."""
        if self.is_connected:
            self.tell(client_link.Notice(0, remark))
        self._outbox.log(remark.text)

    def beat(self) -> None:
        self._send(self._stream.heartbeat())

    def _send(self, packet: messages.Packet[client_link.ToNotebook]) -> None:
        if self.peer and self.is_connected:
            self._outbox.send(self.peer, packet)


def _is_news(message: client_link.ToNotebook) -> bool:
    return isinstance(message, outcomes.Outcome) or (isinstance(message, client_link.Notice) and not message.cell)
