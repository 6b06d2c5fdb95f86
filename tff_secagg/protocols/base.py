"""A protocol's settings, and the public facts of one round of it."""

from __future__ import annotations

import abc
import hashlib
import os
from collections.abc import Sequence

from tff_secagg.crypto import keys
from tff_secagg.errors import RoundAborted, UnsupportedError
from tff_secagg.protocols import wire
from tff_secagg.protocols.bulk import Bulk
from tff_secagg.protocols.costs import Cost as Cost
from tff_secagg.protocols.costs import Work
from tff_secagg.protocols.layout import Layout
from tff_secagg.protocols.parties import Client, Server
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.wire import RETRIEVE, UPLOAD, VERIFY, Message

# In a header. A protocol's own phases count up from 0.
_CODES = {VERIFY: 254, RETRIEVE: 255}


class Protocol(abc.ABC):
    """A way to sum vectors. Subclass it, with ``Client`` and ``Server``, to add one.

    A round goes through ``setup_phases``, the upload and ``closing_phases``. In each
    phase but the upload, the servers ``begin`` and any party may reply to what it
    receives. The ``coordinator`` then holds the total. To run on a cluster, the
    protocol and its parties must be picklable.

    Attributes:
        servers: How many servers there are, from 1 to 1,000. All must stay, unless
            ``servers_needed`` says otherwise.
        coordinator: The name of the party that ends up with the total.
        setup_phases: The names of the phases before the upload.
        closing_phases: The names of the phases after it.
        reusable_batches: True if every upload draws fresh masks, so that a cluster may
            repeat a lost one. Otherwise it restarts the stage.

    Example:
        >>> import tff_secagg as sa
        >>> from tff_secagg.protocols import Client, Protocol, Server
        >>> class Sender(Client):
        ...     def upload(self, vector):
        ...         return [self.message("server 0", "upload", vector)]
        >>> class Clear(Protocol):
        ...     def client(self, round, name):
        ...         return Sender(round, name)
        ...     def server(self, round, name):
        ...         return Server(round, name)
        >>> sa.secure_sum([[1], [2], [3]], max_input=3, protocol=Clear()).total
        array([6])
    """

    servers: int = 1
    coordinator: str = wire.server_name(0)
    setup_phases: tuple[str, ...] = ()
    closing_phases: tuple[str, ...] = ()
    reusable_batches: bool = False
    _binds_broadcast = False  # Whether its parties are those of `binding`.

    @abc.abstractmethod
    def client(self, round: Round, name: str) -> Client:
        """Makes the client called ``name``."""

    @abc.abstractmethod
    def server(self, round: Round, name: str) -> Server:
        """Makes the server, or the coordinator, called ``name``."""

    @property
    def phases(self) -> tuple[str, ...]:
        return (*self.setup_phases, UPLOAD, *self.closing_phases)

    @property
    def servers_needed(self) -> int:
        """How many servers must stay for a round to finish."""
        return self.servers

    @property
    def checks_uploads(self) -> bool:
        """Whether servers confer on each upload. See ``Server.begin_check``."""
        return False

    def _bulk(self, round: Round) -> Bulk | None:
        """The twin of this protocol's uploads that takes many clients at once."""
        return None

    def moduli(self, segment: Segment, clients: int) -> tuple[int, ...]:
        """Returns the coprime moduli in which a segment is summed."""
        if segment.modulus:
            return (segment.modulus,)
        worst = segment.largest * max(clients, 1)
        if worst < 2**64:
            return (1 << worst.bit_length(),)
        return (2**64, (1 << ((worst >> 64) + 1).bit_length()) - 1)

    def layout(self, segments: Sequence[Segment], clients: int) -> Layout:
        return Layout(segments, [self.moduli(s, clients) for s in segments])

    def vector_bytes(self, packed: int) -> int:
        """What a client uploads for values that take ``packed`` bytes in the ring."""
        return packed

    def _segment_bytes(self, segment: Segment, moduli: tuple[int, ...]) -> int:
        """What a client uploads for one tensor, headers, keys and proofs aside."""
        return self.vector_bytes(segment.packed_bytes(moduli))

    def _packed_bytes(self, segments: Sequence[Segment], clients: int) -> int:
        """The bytes that these tensors take in the ring, each packed on its own."""
        return sum(s.packed_bytes(self.moduli(s, clients)) for s in segments)

    def cost(self, packed: int, clients: int) -> Cost:
        """Predicts what a round sends, for a vector of ``packed`` bytes."""
        raise UnsupportedError(f"{self!r} does not state its cost.")

    def _cost_of(self, segments: Sequence[Segment], clients: int) -> Cost:
        """Predicts what a round sends, for these tensors."""
        return self.cost(self._packed_bytes(segments, clients), clients)

    def work(
        self, phase: str, segments: Sequence[Segment], clients: int, uploads: int
    ) -> tuple[Work, Work]:
        """States the cryptography of a phase, for a simulated clock.

        By default a client passes over its vector once for each server, and a server
        once over each upload.

        Args:
            phase: The phase.
            segments: The tensors to sum.
            clients: How many clients were invited.
            uploads: How many uploads reached every server. A client's work must not
                depend on it.

        Returns:
            One client's work, and the busiest server's.
        """
        packed = self._packed_bytes(segments, clients) * (phase == UPLOAD)
        return Work(self.servers * packed), Work(uploads * packed)

    def sum_may_be_known(self, round: Round, contributors: int, replies: int) -> bool:
        """Whether anyone could finish a round that failed after the first upload.

        A protocol that does not define this gets the safe answer, True.

        Args:
            round: The round that failed.
            contributors: How many clients' uploads every server accepted.
            replies: How many clients sent something in a closing phase.
        """
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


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
        protocol: Protocol,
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
        self._digest_bytes = wire.DIGEST_BYTES * (
            broadcasts and protocol._binds_broadcast
        )
        self.layout = protocol.layout(segments, len(self.clients))
        self.servers = tuple(map(wire.server_name, range(protocol.servers)))
        self._phases = _CODES | {p: code for code, p in enumerate(protocol.phases)}
        facts = (wire.VERSION, stage, protocol, segments, self.layout.moduli, clients)
        self._context = hashlib.sha256(os.urandom(32) + repr(facts).encode()).digest()
        self._session = self._context[: wire.SESSION_BYTES]

    def context(self, purpose: str, *parties: str) -> bytes:
        """Bytes that bind the version, session, stage, layout, purpose and parties."""
        return self._context + "/".join((purpose, *parties)).encode()

    def derive(self, secret: bytes, purpose: str, *parties: str) -> bytes:
        """Derives a 256-bit key that serves only this round, purpose and parties."""
        return keys.derive(secret, self.context(purpose, *parties))

    def header(self, sender: str, recipient: str, phase: str, length: int) -> bytes:
        route = wire.address(sender), wire.address(recipient)
        return wire.HEADER.pack(
            wire.VERSION, self._phases[phase], self._session, *route, length
        )

    @property
    def _bulk(self) -> Bulk | None:
        """A way to make many clients' uploads at once, if the protocol has one."""
        return self.protocol._bulk(self)

    def check_header(self, message: Message, recipient: str) -> None:
        """Raises ValueError unless the header says what the envelope does."""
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
        """Aborts the round if ``count`` clients are too few to release a sum."""
        if count < self.min_clients:
            raise RoundAborted(
                f"Only {count} of {len(self.clients)} clients finished the {phase} "
                f"phase, and min_clients is {self.min_clients}. "
                "Invite more clients or lower the dropout rate."
            )

    def require_servers(self, count: int, phase: str) -> None:
        """Aborts the round if ``count`` servers are too few to finish it."""
        if count < self.protocol.servers_needed:
            raise RoundAborted(
                f"Only {count} of {len(self.servers)} servers were left in the {phase} "
                f"phase, and {self.protocol!r} needs {self.protocol.servers_needed}."
            )
