"""The public facts of one run of a protocol, which all its parties know.

Every round has a random context, and two things are bound to it. Each message header
carries its first bytes, so that a message of another round is refused. And each derived
key depends on it, so that no mask serves twice.
"""

from __future__ import annotations

import hashlib
import os
import typing
from collections.abc import Sequence

from tff_secagg.crypto import keys
from tff_secagg.errors import RoundAborted
from tff_secagg.protocols import wire
from tff_secagg.protocols.layout import Layout
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.wire import RETRIEVE, UPLOAD, VERIFY, Message

# How a header names these phases. A protocol's own phases count up from 0.
_PHASE_CODES = {VERIFY: 254, RETRIEVE: 255}


class ProtocolSettings(typing.Protocol):
    """The part of a `Protocol` that its parties read. The rest makes those parties."""

    servers: int
    coordinator: str
    _binds_broadcast: bool

    @property
    def phases(self) -> tuple[str, ...]: ...

    @property
    def servers_needed(self) -> int: ...

    @property
    def checks_uploads(self) -> bool: ...

    def layout(self, segments: Sequence[Segment], clients: int) -> Layout: ...


class Round:
    """The public facts of one run of a protocol, which all its parties know.

    Args:
        protocol: The protocol that runs.
        segments: The tensors to sum.
        clients: The positions of the invited clients, in ascending order.
        min_clients: The fewest contributors whose sum may be released.
        stage: Which of a computation's successive sums this is.
        broadcasts: Whether clients have received a broadcast by the time they upload.

    Attributes:
        servers: The servers' names.
        layout: Makes vectors, by ``expand(seed)`` and ``unpack(body)``.

    Example:
        >>> from tff_secagg.protocols import Plaintext, Round, Segment
        >>> round = Round(Plaintext(), [Segment("x", (2,), 9)], range(3), min_clients=1)
        >>> round.clients, round.servers
        ((0, 1, 2), ('server 0',))
        >>> len(round.derive(b"secret", "mask", "client 0"))
        32
    """

    def __init__(
        self,
        protocol: ProtocolSettings,
        segments: Sequence[Segment],
        clients: Sequence[int],
        min_clients: int,
        stage: int = 0,
        broadcasts: bool = False,
    ) -> None:
        self.protocol = protocol
        self.clients = tuple(clients)
        self.min_clients = min_clients
        self.stage = stage
        self._digest_bytes = 0  # At the end of each upload. See `binding`.
        if broadcasts and protocol._binds_broadcast:
            self._digest_bytes = wire.DIGEST_BYTES
        self.layout = protocol.layout(segments, len(self.clients))
        self.servers = tuple(map(wire.server_name, range(protocol.servers)))
        own_codes = {phase: code for code, phase in enumerate(protocol.phases)}
        self._phases = _PHASE_CODES | own_codes
        facts = (wire.VERSION, stage, protocol, segments, self.layout.moduli, clients)
        self._context = hashlib.sha256(os.urandom(32) + repr(facts).encode()).digest()
        self._session = self._context[: wire.SESSION_BYTES]

    def context(self, purpose: str, *parties: str) -> bytes:
        """Return bytes unique to this round, this purpose and these parties."""
        return self._context + "/".join((purpose, *parties)).encode()

    def derive(self, secret: bytes, purpose: str, *parties: str) -> bytes:
        """Derive a 256-bit key that serves only this round, purpose and parties."""
        return keys.derive(secret, self.context(purpose, *parties))

    def header(self, sender: str, recipient: str, phase: str, length: int) -> bytes:
        """Return the header of a message whose body has ``length`` bytes."""
        route = wire.address(sender), wire.address(recipient)
        return wire.HEADER.pack(
            wire.VERSION, self._phases[phase], self._session, *route, length
        )

    def check_header(self, message: Message, recipient: str) -> None:
        """Raise ValueError unless the header fits the message and this round."""
        if len(message.payload) < wire.HEADER.size:
            raise ValueError("it is too short to hold a header")
        version, phase, session, *route, length = wire.HEADER.unpack_from(
            message.payload
        )
        if version != wire.VERSION:
            raise ValueError(f"it has format version {version}, not {wire.VERSION}")
        if session != self._session:
            raise ValueError("it belongs to another session")
        if phase != self._phases.get(message.phase):
            raise ValueError("it belongs to another phase")
        if route != [wire.address(message.sender), wire.address(recipient)]:
            raise ValueError("it names another sender or recipient")
        wire.expect_size(message.body, length)

    def require_clients(self, count: int, phase: str = UPLOAD) -> None:
        """Abort the round if ``count`` clients are too few to release a sum."""
        if count < self.min_clients:
            raise RoundAborted(
                f"Only {count} of {len(self.clients)} clients finished the {phase} "
                f"phase, and min_clients is {self.min_clients}. "
                "Invite more clients or lower the dropout rate."
            )

    def require_servers(self, count: int, phase: str) -> None:
        """Abort the round if ``count`` servers are too few to finish it."""
        if count < self.protocol.servers_needed:
            raise RoundAborted(
                f"Only {count} of {len(self.servers)} servers were left in the {phase} "
                f"phase, and {self.protocol!r} needs {self.protocol.servers_needed}."
            )
