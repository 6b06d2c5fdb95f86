"""Every message that arrived, and what any party or coalition saw of them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import overload

from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError, UnsupportedError
from tff_secagg.protocols import Message, Protocol, ProtocolError, Round
from tff_secagg.protocols.wire import UPLOAD, client_position
from tff_secagg.support.text_tables import html_table, text_table

_HEADERS = ("phase", "from", "to", "messages", "bytes")


def _label(party: str) -> str:
    """Return a party's name in the printed table, where all clients share a row."""
    return party if client_position(party) is None else "clients"


class Transcript(Sequence[Message]):
    """The sequence of messages that arrived in a round, as ``report.transcript``.

    It takes as much memory as the traffic. It holds messages, not the parties' keys:
    ``Pairwise``'s shares are encrypted in it, even in their recipient's view, except
    those revealed in the unmask phase.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> transcript = sa.secure_sum(vectors, max_input=6, transcript=True).transcript
        >>> leader, helper = (transcript.vectors(f"server {i}") for i in (0, 1))
        >>> ((leader[1] + helper[1]) % transcript.modulus()).tolist()
        [3, 4]
    """

    def __init__(self, entries: Iterable[tuple[Round, Message]]) -> None:
        self._entries = tuple(entries)

    @classmethod
    def _combine(cls, parts: Iterable[Transcript]) -> Transcript:
        return cls(entry for part in parts for entry in part._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Message]:
        return (message for _, message in self._entries)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> Transcript: ...
    def __getitem__(self, index: int | slice) -> Message | Transcript:
        if isinstance(index, slice):
            return Transcript(self._entries[index])
        return self._entries[index][1]

    @property
    def parties(self) -> tuple[str, ...]:
        """The names of all who sent or received something."""
        names = {name for m in self for name in (m.sender, m.recipient)}
        return tuple(sorted(names, key=lambda n: (n.split()[:1], len(n), n)))

    def view(self, *parties: str) -> Transcript:
        """Select what a party, or a coalition, sent and received.

        Args:
            *parties: Names such as "server 0".

        Returns:
            A transcript of those messages.

        Raises:
            InputError: A party has no message in this transcript.
        """
        known = self.parties
        for party in parties:
            if party not in known:
                shown = known
                if len(known) > 8:
                    shown = (*known[:2], "...", *known[-6:])
                raise InputError(
                    f"{party!r} has no message in this transcript. Its parties are: "
                    f"{', '.join(shown)}."
                )
        return Transcript(
            (round, message)
            for round, message in self._entries
            if message.sender in parties or message.recipient in parties
        )

    def vectors(
        self, server: str = "server 0", tensor: str | None = None
    ) -> dict[int, Array]:
        """Decode one tensor as a server saw it: masked, with seeds expanded.

        Args:
            server: The server's name.
            tensor: A name from ``traffic.tensors``, by default the largest that was
                summed securely.

        Returns:
            An array for each client's position.

        Raises:
            InputError: There is no such server or tensor.
            UnsupportedError: The server reads uploads with state from a set-up phase.
        """
        round, index = self._find(tensor)
        if server not in round.servers:
            raise InputError(
                f"Uploads go to {', '.join(round.servers)}, not {server!r}."
            )
        assert isinstance(round.protocol, Protocol)
        reader = round.protocol.server(round, server)
        vectors: dict[int, Array] = {}
        failures: list[Exception] = []
        for its_round, message in self.view(server)._entries:
            client = client_position(message.sender)
            if its_round is round and message.phase == UPLOAD and client is not None:
                try:
                    reader.deliver(message)
                except (ProtocolError, AttributeError, LookupError) as error:
                    failures.append(error)
                    continue
                vector = reader.read_upload(message)
                reader.discard(client)
                vectors[client] = round.layout.decode(vector)[index]
        # This server is new, and has had no set-up. If it can read some uploads all the
        # same, then the real server refused the others too.
        if failures and not vectors and round.protocol.setup_phases:
            raise UnsupportedError(
                f"{server} cannot read its uploads again without the state from its "
                "set-up, so its vectors cannot be shown or checked. For such a "
                "protocol, give check_protocol secret=False."
            ) from failures[0]
        return vectors

    def modulus(self, tensor: str | None = None) -> int:
        """Return the size of the ring in which ``vectors`` lie."""
        round, index = self._find(tensor)
        return math.prod(round.layout.moduli[index])

    def _find(self, tensor: str | None) -> tuple[Round, int]:
        """Return the stage and index of the largest tensor with this name, or any."""
        found = [
            (segment, round, index)
            for round in dict.fromkeys(round for round, _ in self._entries)
            for index, segment in enumerate(round.layout.segments)
        ]
        matches = [(s, round, i) for s, round, i in found if tensor in (None, s.name)]
        if not matches:
            names = ", ".join(repr(segment.name) for segment, _, _ in found) or "none"
            raise InputError(f"No secure sum is called {tensor!r}. There are: {names}.")
        _, round, index = max(matches, key=lambda match: match[0].size)
        return round, index

    def _rows(self) -> list[tuple[object, ...]]:
        counts: Counter[tuple[str, ...]] = Counter()
        sizes: Counter[tuple[str, ...]] = Counter()
        for m in self:
            key = m.phase, _label(m.sender), _label(m.recipient)
            counts[key] += 1
            sizes[key] += len(m.payload)
        return [(*key, counts[key], sizes[key]) for key in counts]

    def __repr__(self) -> str:
        return text_table(_HEADERS, self._rows())

    def _repr_html_(self) -> str:
        return html_table(_HEADERS, self._rows())
