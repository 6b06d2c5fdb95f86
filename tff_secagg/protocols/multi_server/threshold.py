"""Shamir sharing between servers, any ``threshold`` of which finish the round.

Each server adds up its Shamir shares of all clients, which gives a share of the total.
A *collector*, which receives no client's share, interpolates the total from those sums.
That works only for sums over the same clients, so the round has three more phases:

- "quorum", before the upload: the collector finds out which servers are there. A client
  counts if all of those accept its shares.
- "agree": each server that is left tells the collector which clients it holds.
- "release": the collector asks the servers that agree for their sums. If there are more
  than ``threshold``, it checks that the spare ones lie on the same polynomial.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tff_secagg.crypto import shamir
from tff_secagg.crypto.arrays import Array
from tff_secagg.errors import InputError
from tff_secagg.protocols import wire
from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.binding import BoundClient
from tff_secagg.protocols.costs import Cost, PhaseCost
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.multi_server.release import RELEASE, ShareHolder, release_step
from tff_secagg.protocols.parties import Cheat, Client, Server
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.wire import COLLECTOR, HEADER, UPLOAD, Message, ProtocolError
from tff_secagg.support import limits
from tff_secagg.support.checks import store, whole_number

QUORUM, AGREE = "quorum", "agree"


@dataclasses.dataclass(frozen=True)
class Threshold(Protocol):
    """Let any ``threshold`` of the servers finish a round, while fewer learn nothing.

    Server i holds the Shamir share at the point i + 1. A collector, which sees no
    share of any one client, gathers the servers' sums and checks any spare ones.

    Args:
        servers: How many servers there are, from 2 to 1,000.
        threshold: How many of them must stay, from 2 to ``servers``.

    Raises:
        InputError: An argument is not a whole number in its range.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> protocol = sa.Threshold(servers=3, threshold=2)
        >>> sa.secure_sum(vectors, max_input=6, protocol=protocol).total
        array([ 9, 12])
    """

    servers: int = 5
    threshold: int = 3

    coordinator = COLLECTOR
    setup_phases = (QUORUM,)
    closing_phases = (AGREE, RELEASE)
    reusable_batches = True
    _binds_broadcast = True

    def __post_init__(self) -> None:
        servers = whole_number("servers", self.servers, 2, limits.SERVERS)
        threshold = whole_number("threshold", self.threshold, 2, servers)
        store(self, servers=servers, threshold=threshold)

    @property
    def servers_needed(self) -> int:
        return self.threshold

    def moduli(self, segment: Segment, clients: int) -> tuple[int, ...]:
        modulus = segment.modulus
        if not segment.largest or not segment.size:
            return (1,)
        if modulus and modulus > self.servers and shamir.is_usable_prime(modulus):
            return (modulus,)
        if modulus and segment.hide_carries:
            raise InputError(
                f"The sum of {segment.name!r} modulo {modulus} must hide its carries, "
                "but Threshold would add it in a wider prime field, which reveals "
                "them. For wire_bits or distributed noise, use Additive or Pairwise."
            )
        return shamir.primes_for(segment.largest * max(clients, 1), self.servers)

    def client(self, round: Round, name: str) -> Client:
        return _Client(round, name)

    def server(self, round: Round, name: str) -> Server:
        if name == COLLECTOR:
            return _Collector(round, name)
        return _Holder(round, name)

    def vector_bytes(self, packed: int) -> int:
        return self.servers * packed

    def sum_may_be_known(self, round: Round, contributors: int, replies: int) -> bool:
        # The servers hold the sum together, but an honest one keeps a small sum back.
        return contributors >= round.min_clients

    def cost(self, packed: int, clients: int) -> Cost:
        headers = self.servers * HEADER.size
        subsets = headers + self.servers * wire.subset_size(clients)
        return Cost.of(
            PhaseCost(QUORUM, between_servers=(headers, headers)),
            PhaseCost(UPLOAD, upload=headers + self.servers * packed),
            PhaseCost(AGREE, between_servers=(subsets,)),
            release_step(self.servers, packed, clients),
            threshold=self.threshold,
        )


class _Client(BoundClient):
    _forges_shares = True

    def upload(self, vector: Vector) -> list[Message]:
        servers, threshold = self.round.servers, self.round.protocol.servers_needed
        if self._cheat is Cheat.SHARES:
            return [self.message(name, UPLOAD, self._junk(name)) for name in servers]

        def write_shares(*bodies: Array) -> None:
            for block, values in vector.blocks():
                ring = block.ring
                shares = shamir.split(
                    values, len(servers), threshold, ring.modulus, ring.length
                )
                for body, share in zip(bodies, shares, strict=True):
                    ring.pack_into(share, body[block.packed])

        size = self.round.layout.packed_size
        return self._written_messages(servers, UPLOAD, size, write_shares)


class _Holder(ShareHolder):
    def begin(self, phase: str) -> list[Message]:
        if phase != AGREE:
            return []
        clients = wire.pack_subset(self.contributors, self.round.clients)
        return [self.message(COLLECTOR, AGREE, clients)]

    def receive(self, message: Message) -> list[Message]:
        if message.phase != QUORUM:
            return super().receive(message)
        wire.expect_size(message.body, 0)
        return [self.message(COLLECTOR, QUORUM)]


class _Collector(Server):
    def __init__(self, round: Round, name: str) -> None:
        super().__init__(round, name)
        self._quorum: list[str] = []
        self._holdings: dict[str, frozenset[int]] = {}  # Each server's contributors.
        self._sums_by_point: dict[int, Vector] = {}

    def begin(self, phase: str) -> list[Message]:
        round = self.round
        if phase == QUORUM:
            return [self.message(server, QUORUM) for server in round.servers]
        if phase == AGREE:
            return []
        votes = Counter(self._holdings.values())
        agreed = max(votes, key=votes.__getitem__, default=frozenset[int]())
        round.require_servers(votes[agreed], AGREE)
        round.require_clients(len(agreed))
        clients = wire.pack_subset(agreed, round.clients)
        return [
            self.message(server, RELEASE, clients)
            for server, held in self._holdings.items()
            if held == agreed
        ]

    def receive(self, message: Message) -> list[Message]:
        server, round = message.sender, self.round
        allowed = round.servers if message.phase == QUORUM else self._quorum
        if server not in allowed:
            raise ValueError("it is not in the quorum")
        if message.phase == QUORUM:
            wire.expect_size(message.body, 0)
            self._quorum.append(server)
        elif message.phase == AGREE:
            held = wire.unpack_subset(message.body, round.clients)
            self._holdings[server] = frozenset(held)
        else:
            point = round.servers.index(server) + 1
            self._sums_by_point[point] = round.layout.unpack(message.body)
        return []

    def quorum(self) -> Sequence[str]:
        return self._quorum

    def total(self) -> Vector:
        sums, threshold = self._sums_by_point, self.round.protocol.servers_needed
        self.round.require_servers(len(sums), RELEASE)
        totals = []
        for blocks in zip(*(vector.blocks() for vector in sums.values()), strict=True):
            block, _ = blocks[0]
            prime = block.ring.modulus
            shares = {p: values for p, (_, values) in zip(sums, blocks, strict=True)}
            total = _reconstruct(shares, threshold, prime)
            if total is None:
                raise _inconsistency(shares, threshold, prime)
            totals.append(total)
        return self.round.layout.from_blocks(totals)


def _reconstruct(
    shares: Mapping[int, Array], threshold: int, prime: int
) -> Array | None:
    """Return the secret, or None if a spare share lies off the polynomial."""
    points = list(shares)[:threshold]
    rows = np.stack([shares[point] for point in points])
    for spare in list(shares)[threshold:]:
        if (shamir.interpolate(points, rows, prime, spare) != shares[spare]).any():
            return None
    return shamir.interpolate(points, rows, prime)


def _inconsistency(
    shares: Mapping[int, Array], threshold: int, prime: int
) -> ProtocolError:
    """Name the server without which the others agree, given two spare servers."""
    suspects = []
    for point in shares:
        others = {other: share for other, share in shares.items() if other != point}
        if _reconstruct(others, threshold, prime) is not None:
            suspects.append(point)
    names = " or ".join(wire.server_name(p - 1) for p in sorted(suspects or shares))
    problem = "its sum is inconsistent with the other servers', so no total was given"
    return ProtocolError(names, RELEASE, problem)
