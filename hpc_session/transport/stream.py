"""Makes a connection deliver each message once and in order, whatever it drops, delays or repeats. Pure.

ZeroMQ reconnects by itself, and loses what was under way. So each end numbers its messages, and keeps them until the
other end has acknowledged them. A receiver takes only the message that is next, and says so when it has seen a later
number. The sender then repeats all that it still keeps. Heartbeats carry the latest number, which shows the loss of
a last message too. So a loss costs a delay, and the code on either side never has to think of it. Nothing else in
the package sends a message again.
"""

from collections import deque
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

from hpc_session.protocol.messages import Packet

Out = TypeVar("Out")
In = TypeVar("In")
HEARTBEAT = 1.0  # each end sends one this often
_REPEAT_EVERY = 0.5
_ACKNOWLEDGE_EVERY = 50
_FORGET_AFTER = 150  # longer than any client waits for a reply


class Stream(Generic[Out, In]):
    def __init__(self) -> None:
        self.unacknowledged: deque[Out] = deque()
        self._sent = 0
        self._received = self._seen = self._confirmed = 0  # the other end's numbers
        self._repeated_at = float("-inf")

    def send(self, message: Out) -> Packet[Out]:
        self._sent += 1
        self.unacknowledged.append(message)
        return self._packet(self._sent, message)

    def heartbeat(self) -> Packet[Out]:
        return self._packet(self._sent, None)

    def receive(self, packet: Packet[In], now: float) -> tuple[In | None, list[Packet[Out]]]:
        """The packet's message, if it is the next, and the packets to send in return."""
        while len(self.unacknowledged) > max(0, self._sent - packet.acknowledged):
            self.unacknowledged.popleft()
        had_gap, self._seen = self._has_gap, max(self._seen, packet.number)
        message = packet.message if packet.number == self._received + 1 else None
        self._received += message is not None
        if packet.has_gap and self.unacknowledged and now - self._repeated_at >= _REPEAT_EVERY:
            self._repeated_at, first = now, self._sent - len(self.unacknowledged) + 1
            return message, [self._packet(number, kept) for number, kept in enumerate(self.unacknowledged, first)]
        is_due = (self._has_gap and not had_gap) or self._received - self._confirmed >= _ACKNOWLEDGE_EVERY
        return message, [self.heartbeat()] if is_due else []

    def answer(self, packet: Packet[In], now: float) -> tuple[In | None, list[Packet[Out]]]:
        """As `receive`, for an end without a timer: it sends its heartbeats in answer to the other's."""
        message, replies = self.receive(packet, now)
        return message, replies or ([] if packet.message else [self.heartbeat()])

    @property
    def _has_gap(self) -> bool:
        return self._seen > self._received

    def _packet(self, number: int, message: Any) -> Packet[Out]:
        self._confirmed = self._received
        return Packet(number, self._received, self._has_gap, message)


class RequestStreams(Generic[Out, In]):
    """A server's end. Each request has a stream of its own, which is closed when the reply is acknowledged."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Stream[Out, In] | None, float]] = {}  # the longest unheard first

    def receive(self, key: Hashable, packet: Packet[In], now: float) -> tuple[In | None, list[Packet[Out]]]:
        stream: Stream[Out, In] | None = self._known.pop(key)[0] if key in self._known else Stream()
        while self._known and now - self._known[oldest := next(iter(self._known))][1] > _FORGET_AFTER:
            del self._known[oldest]
        stream = None if packet.acknowledged else stream
        self._known[key] = stream, now
        return stream.answer(packet, now) if stream else (None, [])

    def reply(self, key: Hashable, message: Out) -> Packet[Out] | None:
        stream = self._known[key][0] if key in self._known else None
        return stream.send(message) if stream else None
