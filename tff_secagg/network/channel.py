"""The path that every message takes from its sender to its recipient.

A message meets four things on the way, in this order:

1. The traffic meter counts it as sent.
2. The simulated clock, if there is one, times it. A late message goes no further.
3. The user's hooks may lose it, change it or repeat it.
4. The meter counts whatever is left as received, and the transcript keeps it.

The code that sends messages talks only to the channel, and never to the clock. So a
round runs the same code with a ``Network`` and without one.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from tff_secagg.errors import InputError
from tff_secagg.network.clock.phase import PhaseClock
from tff_secagg.network.fates import Event, Fates
from tff_secagg.protocols import Message, ProtocolError
from tff_secagg.protocols.wire import client_name, client_position

Forward = Callable[[Message], object]
Hook = Callable[[Message, Forward], object]
"""``hook(message, forward)`` passes a message on by calling ``forward`` with it."""

_HOOK_LOCK = threading.RLock()  # So that users' hooks need not be thread-safe.
_LOGGER = logging.getLogger("tff_secagg.traffic")


def log_sizes(message: Message, forward: Forward) -> None:
    """Log each message's route and size. Pass it in ``hooks``.

    It logs to "tff_secagg.traffic" at the ``INFO`` level.

    Args:
        message: The message on its way.
        forward: Passes it on.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> sa.secure_sum(vectors, max_input=6, hooks=[sa.log_sizes]).total
        array([ 9, 12])
    """
    route = message.sender, message.recipient, message.phase
    _LOGGER.info("%s -> %s, %s: %d bytes", *route, len(message.payload))
    forward(message)


@dataclasses.dataclass
class Record:
    """What went through a channel. Bytes are counted by (party, phase)."""

    sent: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)
    received: Counter[tuple[str, str]] = dataclasses.field(default_factory=Counter)
    messages: list[Message] = dataclasses.field(default_factory=list)
    refused: list[ProtocolError] = dataclasses.field(default_factory=list)

    def client_senders(self) -> Counter[str]:
        """Count the clients that sent something, by phase."""
        return Counter(
            phase for party, phase in self.sent if client_position(party) is not None
        )

    def merge(self, other: Record) -> None:
        self.sent.update(other.sent)
        self.received.update(other.received)
        self.messages += other.messages
        self.refused += other.refused


class Channel:
    """Carries the messages of one phase, or of one group's uploads.

    Args:
        hooks: The user's hooks.
        transcript: Whether to keep every message that arrives.
        record: Where to count, and keep, what passes.
        clock: The simulated clock, if the round has a ``Network``.
        fates: Where to record that a client missed the deadline.
    """

    def __init__(
        self,
        hooks: Sequence[Hook],
        transcript: bool,
        record: Record,
        clock: PhaseClock | None,
        fates: Fates,
    ) -> None:
        self.hooks = tuple(hooks)
        self.transcript = transcript
        self.record = record
        self.clock = clock
        self._fates = fates

    def carry(self, message: Message) -> list[Message]:
        """Return what arrives: the message, unless it is late or a hook interferes."""
        size = len(message.payload)
        if not self._send(message.sender, message.recipient, message.phase, size):
            return []
        arrivals = self._through_hooks(message) if self.hooks else [message]
        received = self.record.received
        for arrival in arrivals:
            key = arrival.recipient, arrival.phase
            received[key] = received.get(key, 0) + len(arrival.payload)
        if self.transcript:
            self.record.messages += arrivals
        return arrivals

    @property
    def is_watched(self) -> bool:
        """Whether a hook or the transcript needs each message as an object."""
        return bool(self.hooks) or self.transcript

    def carry_unwatched(
        self, sender: str, recipient: str, phase: str, size: int
    ) -> bool:
        """Count and time a message by its size alone. Return whether it arrives."""
        if not self._send(sender, recipient, phase, size):
            return False
        received, key = self.record.received, (recipient, phase)
        received[key] = received.get(key, 0) + size
        return True

    def _send(self, sender: str, recipient: str, phase: str, size: int) -> bool:
        """Count a message as sent. Return whether it arrives by the deadline."""
        sent, key = self.record.sent, (sender, phase)
        sent[key] = sent.get(key, 0) + size
        if self.clock is None or self.clock.admit(sender, recipient, phase, size):
            return True
        for party in sender, recipient:
            position = client_position(party)
            if position is not None and party in self.clock.late:
                self._fates.record(position, Event.MISSES_DEADLINE)
        return False

    @property
    def late(self) -> Collection[str]:
        """The names of the clients that have missed this channel's deadline."""
        return self.clock.late if self.clock else ()

    def end_wave(
        self,
        sent: Sequence[Message],
        inboxes: Iterable[tuple[object, Sequence[Message]]],
    ) -> None:
        """Move time on to when the replies to a wave of messages can leave."""
        if self.clock:
            arrived = (message for _, messages in inboxes for message in messages)
            self.clock.end_wave(sent, arrived)

    def end_conversation(self) -> None:
        """Note that all parties have fallen silent."""
        if self.clock:
            self.clock.end_conversation()

    def finish_work(self, client: int) -> None:
        """Let time pass for the work of a client that has nothing to upload."""
        if self.clock and not self.clock.finish_work(client_name(client)):
            self._fates.record(client, Event.MISSES_DEADLINE)

    def stop_waiting_for(self, clients: Iterable[int]) -> None:
        """Note that every server has all that it expects from these clients."""
        if self.clock:
            self.clock.heard_from(map(client_name, clients))

    def refuse(self, error: ProtocolError) -> None:
        """Record that a party refused a message."""
        # Store a copy, as the original's traceback would keep secrets in memory.
        self.record.refused.append(ProtocolError(*error.args))

    def _through_hooks(self, message: Message) -> list[Message]:
        arrivals: list[Message] = []

        def forward(depth: int, message: Message) -> None:
            if not isinstance(message, Message) or type(message.payload) is not bytes:
                raise InputError(
                    "A hook must forward a Message whose payload is bytes. Change one "
                    "with dataclasses.replace(message, payload=...)."
                )
            if depth == len(self.hooks):
                arrivals.append(message)
                return
            result = self.hooks[depth](message, functools.partial(forward, depth + 1))
            if isinstance(result, Message) and not arrivals:
                raise InputError(
                    "A hook returned a message, which would be lost. To pass it on, "
                    "call forward(message)."
                )

        with _HOOK_LOCK:
            forward(0, message)
        return arrivals
