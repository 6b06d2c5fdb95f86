"""Additive shares, with a proof from each client that its input is within bounds.

Secret sharing hides a cheater's input as well as an honest one, so one client could
move the sum anywhere. Here each client also shares a zero-knowledge proof (see
`proofs`), and the servers check it before they add the upload:

- "key", before the upload: the leader gives the helpers a secret key, which chooses
  where the proofs are tested. A client that knew it could forge one.
- "verify", after each upload: every server computes *answers* from its own share, and
  the helpers send theirs to the leader. The leader sends back its verdict.
- "release": as in ``Additive``.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import struct
from collections.abc import Iterable, Sequence

from tff_secagg import proofs
from tff_secagg.crypto import field
from tff_secagg.proofs.xof import SEED_BYTES
from tff_secagg.protocols import wire
from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.binding import BoundClient, BoundServer
from tff_secagg.protocols.costs import Cost, PhaseCost, Work
from tff_secagg.protocols.layout import Layout, Vector
from tff_secagg.protocols.multi_server.release import (
    RELEASE,
    Leader,
    ShareHolder,
    release_step,
)
from tff_secagg.protocols.parties import Cheat, Client, Server
from tff_secagg.protocols.proven import (
    ProvenLayout,
    range_bits,
    statement_of,
)
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.segment import Role, Segment
from tff_secagg.protocols.wire import HEADER, UPLOAD, VERIFY, Message
from tff_secagg.support import limits
from tff_secagg.support.checks import store, whole_number

KEY = "key"
_ABOUT = struct.Struct("<Q")  # The client that a message between servers is about.
_VERDICTS = {b"\0": False, b"\1": True}


@dataclasses.dataclass(frozen=True)
class Verified(Protocol):
    """Share inputs as ``Additive`` does, and turn away any that is out of bounds.

    Each client proves in zero knowledge that its update is within its norm bound, and
    that every other value is within its range. Those whose proof fails are in
    ``report.rejected``. An input stays hidden while one server is honest, but the
    bounds hold only if every server is. A sum that cannot be proven, such as a modular
    one, is refused before any client runs.

    Args:
        servers: How many servers there are, from 2 to 1,000. All must stay.

    Raises:
        InputError: ``servers`` is not a whole number in that range.

    Example:
        >>> import tff_secagg as sa
        >>> from tff_secagg.protocols import Verified
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> report = sa.secure_sum(vectors, max_input=6, protocol=Verified())
        >>> report.total, report.rejected
        (array([ 9, 12]), ())
    """

    servers: int = 2

    setup_phases = (KEY,)
    closing_phases = (RELEASE,)
    reusable_batches = True
    _binds_broadcast = True

    def __post_init__(self) -> None:
        store(self, servers=whole_number("servers", self.servers, 2, limits.SERVERS))

    @property
    def checks_uploads(self) -> bool:
        return True

    def moduli(self, segment: Segment, clients: int) -> tuple[int, ...]:
        return (field.MODULUS,)

    def layout(self, segments: Sequence[Segment], clients: int) -> Layout:
        return ProvenLayout(segments, clients, self.servers)

    def client(self, round: Round, name: str) -> Client:
        return _Client(round, name)

    def server(self, round: Round, name: str) -> Server:
        if name == self.coordinator:
            return _Leader(round, name)
        return _Helper(round, name)

    def sum_may_be_known(self, round: Round, contributors: int, replies: int) -> bool:
        # The servers hold the sum together, but an honest one keeps a small sum back.
        return contributors >= round.min_clients

    def _segment_bytes(self, segment: Segment, moduli: tuple[int, ...]) -> int:
        if segment.role is Role.UPDATE:
            return segment.size * field.ELEMENT_BYTES
        return range_bits(segment) * field.ELEMENT_BYTES  # An element for each bit.

    def _cost_of(self, segments: Sequence[Segment], clients: int) -> Cost:
        sizes = proofs.sizes(statement_of(segments, clients, self.servers))
        helpers, about = self.servers - 1, HEADER.size + _ABOUT.size
        key = helpers * (HEADER.size + proofs.KEY_BYTES), helpers * HEADER.size
        shares = sizes.leader_share + helpers * sizes.helper_share
        pairs = clients * helpers
        answers = pairs * (about + sizes.verification), pairs * (about + 1)
        return Cost.of(
            PhaseCost(KEY, between_servers=key),
            PhaseCost(
                UPLOAD, upload=self.servers * (HEADER.size + sizes.public) + shares
            ),
            PhaseCost(VERIFY, between_servers=answers),
            release_step(helpers, self._packed_bytes(segments, clients), clients),
        )

    def work(
        self, phase: str, segments: Sequence[Segment], clients: int, uploads: int
    ) -> tuple[Work, Work]:
        shared = sum(self._segment_bytes(s, self.moduli(s, clients)) for s in segments)
        proven = shared // field.ELEMENT_BYTES
        if phase == UPLOAD:
            return Work(self.servers * shared, proven=proven), Work(uploads * shared)
        if phase == VERIFY:
            return Work(), Work(proven=uploads * proven)
        return Work(), Work()


def _layout(round: Round) -> ProvenLayout:
    assert isinstance(round.layout, ProvenLayout)
    return round.layout


def _nonce(round: Round, client: str, broadcast_digest: bytes) -> bytes:
    context = round.context("nonce", client, _layout(round).digest) + broadcast_digest
    return hashlib.sha256(context).digest()[: proofs.NONCE_BYTES]


def _off_by_one(share: bytes, index: int) -> bytes:
    """Change one field element of the leader's share, which ends in two blinds."""
    elements = field.from_bytes(share[: -2 * SEED_BYTES]).copy()
    elements[index] = (int(elements[index]) + 1) % field.MODULUS
    return elements.astype("<u8").tobytes() + share[-2 * SEED_BYTES :]


class _Client(BoundClient):
    _forges_shares = True

    def upload(self, vector: Vector) -> list[Message]:
        layout, nonce = _layout(self.round), _nonce(self.round, self.name, self.digest)
        # The layout has checked an honest client's claim already.
        upload = proofs.shard(layout.statement, layout.claim(vector), nonce, cheat=True)
        shares = list(upload.shares)
        # In the leader's share, the input comes first and the proofs last.
        if self._cheat is Cheat.SHARES:
            shares[0] = _off_by_one(shares[0], 0)
        elif self._cheat is Cheat.PROOF:
            shares[0] = _off_by_one(shares[0], -1)
        leader, *helpers = (
            self.message(server, UPLOAD, upload.public, share)
            for server, share in zip(self.round.servers, shares, strict=True)
        )
        return [*helpers, leader]


class _Verifier(BoundServer):
    """Queries each upload once, as it arrives, and keeps only the latest answers."""

    def __init__(self, round: Round, name: str) -> None:
        super().__init__(round, name)
        self._index = round.servers.index(name)
        self._key: bytes | None = None

    def _start_empty(self) -> None:
        super()._start_empty()
        self._own_answers: dict[str, bytes] = {}
        self._answers: dict[str, bytes | memoryview] = {}  # By server.
        self._checking: int | None = None
        self._verdict: bool | None = None

    def _parts(self, message: Message) -> tuple[memoryview, memoryview]:
        public = proofs.sizes(_layout(self.round).statement).public
        body, _ = self.split(message)
        return body[:public], body[public:]

    def read_upload(self, message: Message) -> Vector:
        layout, (_, share) = _layout(self.round), self._parts(message)
        output = proofs.output_share(layout.statement, self._index, share)
        return layout.share(output, self._index)

    def _dispatch(self, message: Message) -> Iterable[Message]:
        # Only a transcript's reader has no key: a round without it aborts in set-up.
        if message.phase != UPLOAD or self._key is None:
            return super()._dispatch(message)
        layout = _layout(self.round)
        nonce = _nonce(self.round, message.sender, self.split(message)[1])
        result = proofs.verify(
            layout.statement, self._index, self._key, nonce, *self._parts(message)
        )
        self._own_answers[message.sender] = result.message
        self._pending[message.sender] = layout.share(result.output, self._index)
        return ()

    def begin_check(self, client: int) -> list[Message]:
        self._checking, self._verdict = client, None
        self._answers = {self.name: self._own_answers.pop(wire.client_name(client))}
        return []

    def verdict(self, client: int) -> bool | None:
        verdict, self._checking, self._answers = self._verdict, None, {}
        return verdict

    def discard(self, client: int) -> None:
        super().discard(client)
        self._own_answers.pop(wire.client_name(client), None)

    def _about(self, recipient: str, body: bytes | memoryview) -> Message:
        return self.message(recipient, VERIFY, _ABOUT.pack(self._checking), body)

    def _read_about(self, message: Message, size: int) -> memoryview:
        wire.expect_size(message.body, _ABOUT.size + size)
        if _ABOUT.unpack_from(message.body) != (self._checking,):
            raise ValueError("it is about another client")
        return message.body[_ABOUT.size :]


class _Helper(_Verifier, ShareHolder):
    def begin_check(self, client: int) -> list[Message]:
        super().begin_check(client)
        return [self._about(self.round.servers[0], self._answers[self.name])]

    def receive(self, message: Message) -> list[Message]:
        if message.phase == RELEASE or message.sender != self.round.servers[0]:
            return super().receive(message)
        if message.phase == KEY:
            wire.expect_size(message.body, proofs.KEY_BYTES)
            self._key = bytes(message.body)
            return [self.message(message.sender, KEY)]
        self._verdict = _VERDICTS.get(bytes(self._read_about(message, 1)))
        if self._verdict is None:
            raise ValueError("it holds no verdict")
        return []


class _Leader(_Verifier, Leader):
    def __init__(self, round: Round, name: str) -> None:
        super().__init__(round, name)
        self._have_key = [name]

    def begin(self, phase: str) -> list[Message]:
        if phase != KEY:
            return super().begin(phase)
        self._key = key = os.urandom(proofs.KEY_BYTES)
        return [self.message(helper, KEY, key) for helper in self.round.servers[1:]]

    def quorum(self) -> Sequence[str]:
        return self._have_key

    def receive(self, message: Message) -> list[Message]:
        servers, statement = self.round.servers, _layout(self.round).statement
        if message.phase == RELEASE or message.sender not in servers[1:]:
            return super().receive(message)
        if message.phase == KEY:
            wire.expect_size(message.body, 0)
            self._have_key.append(message.sender)
            return []
        size = proofs.sizes(statement).verification
        self._answers[message.sender] = self._read_about(message, size)
        if len(self._answers) < len(servers):
            return []
        self._verdict = proofs.decide(statement, [self._answers[s] for s in servers])
        return [self._about(helper, bytes([self._verdict])) for helper in servers[1:]]
