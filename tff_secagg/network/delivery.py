"""The one loop that delivers messages to parties.

Parties do no I/O: they are handed a message, and return their replies. Every
conversation is therefore the same loop, be it a set-up phase of the whole cohort, one
client's upload, the servers' check of that upload, a private retrieval or a single
message in the clear:

1. Send a *wave* of messages through the channel, which may lose, delay or change them.
2. Sort what arrives into one inbox for each party.
3. Let each party read its inbox. All the replies together are the next wave.

The conversation ends when nobody replies. A party that refuses a message does not end
it: the refusal is recorded, and the message counts as lost.

Conversations differ only in who takes part, which is what `Participants` says.
"""

from __future__ import annotations

import typing
from collections.abc import Iterable, Mapping, Sequence

from tff_secagg.network.channel import Channel
from tff_secagg.protocols import Message, ProtocolError


class Recipient(typing.Protocol):
    """Anything that can be sent a message, such as a client or a server."""

    name: str

    def deliver(self, message: Message) -> list[Message]:
        """Return the replies to a message, or refuse it with a ProtocolError."""


# These are bare tuples because several are made for every client.
Inbox = tuple[Recipient, list[Message]]
# A party after reading its inbox, with its replies and its refusals.
Reading = tuple[Recipient, list[Message], list[ProtocolError]]


class Participants(typing.Protocol):
    """The parties to one conversation."""

    def listening(self, wave: Sequence[Message]) -> Sequence[Message]:
        """Return the messages whose recipient is still there. No other is sent."""

    def find(self, sent: Message, arrived: Message) -> Recipient | None:
        """Return who reads a message, or None if a hook made it arrive out of turn."""

    def read(self, inboxes: Iterable[Inbox]) -> Iterable[Reading]:
        """Do what ``read_inboxes`` does, here or elsewhere."""


def read_inboxes(inboxes: Iterable[Inbox]) -> list[Reading]:
    """Let each party read its messages in order."""
    readings = []
    for party, messages in inboxes:
        replies, refusals = [], []
        for message in messages:
            try:
                replies += party.deliver(message)
            except ProtocolError as error:
                refusals.append(error)
        readings.append((party, replies, refusals))
    return readings


class LocalParticipants:
    """A fixed set of parties in this thread, who talk about one client."""

    read = staticmethod(read_inboxes)

    def __init__(self, parties: Mapping[str, Recipient]) -> None:
        self._parties = parties

    def listening(self, wave: Sequence[Message]) -> Sequence[Message]:
        return [message for message in wave if message.recipient in self._parties]

    def find(self, sent: Message, arrived: Message) -> Recipient | None:
        if arrived.sender != sent.sender or arrived.phase != sent.phase:
            return None
        return self._parties.get(arrived.recipient)


def converse(
    channel: Channel, wave: Sequence[Message], participants: Participants
) -> dict[str, bool]:
    """Deliver messages, and the replies to them, until all parties are silent.

    Returns:
        By name, whether a party accepted any message. A party that no message meant
        for it reached has no entry, so that a refusal can be told from a loss.
    """
    accepted: dict[str, bool] = {}
    while wave:
        inboxes: dict[str, Inbox] = {}
        for sent in participants.listening(wave):
            for arrived in channel.carry(sent):
                party = participants.find(sent, arrived)
                if party is None:
                    channel.refuse(out_of_turn(arrived))
                    continue
                inboxes.setdefault(party.name, (party, []))[1].append(arrived)
                if arrived.recipient == sent.recipient:
                    accepted.setdefault(party.name, False)
        channel.end_wave(wave, inboxes.values())

        wave = []
        for party, replies, refusals in participants.read(inboxes.values()):
            wave += replies
            for error in refusals:
                channel.refuse(error)
            _, messages = inboxes[party.name]
            if len(refusals) < len(messages):
                accepted[party.name] = True
    channel.end_conversation()
    return accepted


def out_of_turn(message: Message) -> ProtocolError:
    """Return the refusal of a message that its recipient was not waiting for."""
    problem = f"its message reached {message.recipient} out of turn"
    return ProtocolError(message.sender, message.phase, problem)
