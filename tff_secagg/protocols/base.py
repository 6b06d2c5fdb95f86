"""The base class of protocols: their settings, and what they say about their cost.

A `Protocol` holds no state of any round. It names the phases, says how tensors are laid
out as a vector, and makes the parties, in which the cryptography happens.
"""

from __future__ import annotations

import abc
from collections.abc import Sequence

from tff_secagg.errors import UnsupportedError
from tff_secagg.protocols import wire
from tff_secagg.protocols.bulk import Bulk
from tff_secagg.protocols.costs import Cost as Cost
from tff_secagg.protocols.costs import Work
from tff_secagg.protocols.layout import Layout
from tff_secagg.protocols.parties import Client, Server
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.wire import UPLOAD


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
    _binds_broadcast = False  # Whether its parties subclass those in `binding`.

    @abc.abstractmethod
    def client(self, round: Round, name: str) -> Client:
        """Make the client called ``name``."""

    @abc.abstractmethod
    def server(self, round: Round, name: str) -> Server:
        """Make the server, or the coordinator, called ``name``."""

    @property
    def phases(self) -> tuple[str, ...]:
        """The names of all phases, in order."""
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
        """Return a way to make many clients' uploads at once, if there is one."""
        return None

    def moduli(self, segment: Segment, clients: int) -> tuple[int, ...]:
        """Return the coprime moduli in which a segment is summed."""
        if segment.modulus:
            return (segment.modulus,)
        worst = segment.largest * max(clients, 1)
        if worst < 2**64:
            return (1 << worst.bit_length(),)
        # One less than a power of two is odd, and so coprime to 2⁶⁴.
        return (2**64, (1 << ((worst >> 64) + 1).bit_length()) - 1)

    def layout(self, segments: Sequence[Segment], clients: int) -> Layout:
        """Return how these tensors lie in one vector, for a cohort of this size."""
        return Layout(segments, [self.moduli(s, clients) for s in segments])

    def vector_bytes(self, packed: int) -> int:
        """Return a client's upload for values that take ``packed`` bytes."""
        return packed

    def _segment_bytes(self, segment: Segment, moduli: tuple[int, ...]) -> int:
        """Return a client's upload for one tensor, without headers, keys or proofs."""
        return self.vector_bytes(segment.packed_bytes(moduli))

    def _packed_bytes(self, segments: Sequence[Segment], clients: int) -> int:
        """Return the bytes that these tensors take, each packed on its own."""
        return sum(s.packed_bytes(self.moduli(s, clients)) for s in segments)

    def cost(self, packed: int, clients: int) -> Cost:
        """Predict what a round sends, for a vector of ``packed`` bytes."""
        raise UnsupportedError(f"{self!r} does not state its cost.")

    def _cost_of(self, segments: Sequence[Segment], clients: int) -> Cost:
        """Call ``cost`` for tensors. The size of a proof depends on the tensors."""
        return self.cost(self._packed_bytes(segments, clients), clients)

    def work(
        self, phase: str, segments: Sequence[Segment], clients: int, uploads: int
    ) -> tuple[Work, Work]:
        """State the cryptography of a phase, for a simulated clock.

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
        if phase != UPLOAD:
            return Work(), Work()
        packed = self._packed_bytes(segments, clients)
        return Work(self.servers * packed), Work(uploads * packed)

    def sum_may_be_known(self, round: Round, contributors: int, replies: int) -> bool:
        """Return whether anyone could finish a round that failed after an upload.

        A protocol that does not define this gets the safe answer, True.

        Args:
            round: The round that failed.
            contributors: How many clients' uploads every server accepted.
            replies: How many clients sent something in a closing phase.
        """
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
