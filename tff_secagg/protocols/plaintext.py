"""The protocol without secrecy."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from tff_secagg.crypto import field
from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.bulk import Bulk
from tff_secagg.protocols.costs import Cost, PhaseCost
from tff_secagg.protocols.layout import Layout, Vector
from tff_secagg.protocols.parties import Cheat, Client, Server
from tff_secagg.protocols.proven import ProvenLayout
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.wire import HEADER, UPLOAD, Message, client_name
from tff_secagg.support.checks import flag, store

# A last byte stands in for the proof, so that forging it has the same outcome.
_SOUND, _FORGED = b"\1", b"\0"


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Plaintext(Protocol):
    """Send inputs in the clear, with the same checks and dropouts as the others.

    It is the oracle for tests, and the fastest way to sweep over settings. Its server
    holds each input once it is uploaded, even if the round then aborts.

    Args:
        verify: Refuse the sums and reject the clients that ``Verified`` would, by
            looking at the inputs instead of at proofs. A value then takes 8 bytes.

    Raises:
        InputError: ``verify`` is not True or False.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> protocol = sa.Plaintext()
        >>> sa.secure_sum(vectors, max_input=6, protocol=protocol).total
        array([ 9, 12])
    """

    verify: bool = False

    reusable_batches = True

    def __post_init__(self) -> None:
        store(self, verify=flag("verify", self.verify))

    @property
    def checks_uploads(self) -> bool:
        return self.verify

    def moduli(self, segment: Segment, clients: int) -> tuple[int, ...]:
        if self.verify:
            # In a narrower ring, a value far out of range could wrap to a valid one.
            return (field.MODULUS,)
        return super().moduli(segment, clients)

    def layout(self, segments: Sequence[Segment], clients: int) -> Layout:
        if self.verify:
            return ProvenLayout(segments, clients)
        return super().layout(segments, clients)

    def client(self, round: Round, name: str) -> Client:
        if self.verify:
            return _CheckedClient(round, name)
        return _Client(round, name)

    def server(self, round: Round, name: str) -> Server:
        if self.verify:
            return _CheckingServer(round, name)
        return Server(round, name)

    def _bulk(self, round: Round) -> Bulk | None:
        if self.verify or type(self) is not Plaintext:
            return None  # A subclass may have parties of its own.
        return Bulk(round)

    def cost(self, packed: int, clients: int) -> Cost:
        upload = HEADER.size + packed
        if self.verify:
            upload += len(_SOUND)
        return Cost.of(PhaseCost(UPLOAD, upload=upload))

    def __repr__(self) -> str:
        arguments = "verify=True" if self.verify else ""
        return f"{type(self).__qualname__}({arguments})"


class _Client(Client):
    def upload(self, vector: Vector) -> list[Message]:
        return [self.message(self.round.servers[0], UPLOAD, vector)]


class _CheckedClient(Client):
    _forges_shares = True

    def upload(self, vector: Vector) -> list[Message]:
        proof = _FORGED if self._cheat in (Cheat.SHARES, Cheat.PROOF) else _SOUND
        return [self.message(self.round.servers[0], UPLOAD, vector, proof)]


class _CheckingServer(Server):
    _sound = False  # Whether the latest upload's stand-in proof was sound.

    def read_upload(self, message: Message) -> Vector:
        return self.round.layout.unpack(message.body[:-1])

    def _dispatch(self, message: Message) -> Iterable[Message]:
        replies = super()._dispatch(message)
        self._sound = message.payload.endswith(_SOUND)
        return replies

    def verdict(self, client: int) -> bool:
        layout = self.round.layout
        assert isinstance(layout, ProvenLayout)
        claim = layout.claim(self._pending[client_name(client)])
        return self._sound and layout.statement.holds(claim)
