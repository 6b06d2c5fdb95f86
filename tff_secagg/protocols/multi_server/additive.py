"""Additive secret sharing between two or more servers.

A client splits its input into one share for each server, such that the shares add up to
the input and any fewer than all of them are uniformly random. Each server adds up its
shares of all clients. The *helpers* then send their sums to the *leader*, server 0,
which adds them to its own and gets the total.

A helper's share is random, so the client sends only the seed that expands to it. The
upload is then one vector long, however many servers there are.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.prg import SEED_BYTES, new_seed
from tff_secagg.protocols import wire
from tff_secagg.protocols.base import Protocol
from tff_secagg.protocols.binding import BoundClient
from tff_secagg.protocols.bulk import Bulk, Rows
from tff_secagg.protocols.costs import Cost, PhaseCost
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.multi_server.release import (
    RELEASE,
    Leader,
    ShareHolder,
    release_step,
)
from tff_secagg.protocols.parties import Client, Server
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import HEADER, UPLOAD, Message
from tff_secagg.support import limits
from tff_secagg.support.checks import store, whole_number


@dataclasses.dataclass(frozen=True)
class Additive(Protocol):
    """Split each input into one share a server; private while one server is honest.

    Every server but the first gets a 32-byte seed. Server 0, the leader, gets the
    input minus the vectors that those seeds expand to. All servers must stay.

    Args:
        servers: How many servers there are, from 2 to 1,000.

    Raises:
        InputError: ``servers`` is not a whole number in that range.

    Example:
        >>> import tff_secagg as sa
        >>> vectors = [[1, 2], [3, 4], [5, 6]]
        >>> protocol = sa.Additive(servers=3)
        >>> sa.secure_sum(vectors, max_input=6, protocol=protocol).total
        array([ 9, 12])
    """

    servers: int = 2

    closing_phases = (RELEASE,)
    reusable_batches = True
    _binds_broadcast = True

    def __post_init__(self) -> None:
        store(self, servers=whole_number("servers", self.servers, 2, limits.SERVERS))

    def client(self, round: Round, name: str) -> Client:
        return _Client(round, name)

    def server(self, round: Round, name: str) -> Server:
        if name == self.coordinator:
            return Leader(round, name)
        return _Helper(round, name)

    def _bulk(self, round: Round) -> Bulk | None:
        if type(self) is not Additive:
            return None  # A subclass may have parties of its own.
        return _Bulk(round)

    def sum_may_be_known(self, round: Round, contributors: int, replies: int) -> bool:
        # The servers hold the sum together, but an honest one keeps a small sum back.
        return contributors >= round.min_clients

    def cost(self, packed: int, clients: int) -> Cost:
        helpers = self.servers - 1
        upload = HEADER.size + packed + helpers * (HEADER.size + SEED_BYTES)
        return Cost.of(
            PhaseCost(UPLOAD, upload=upload), release_step(helpers, packed, clients)
        )


def _key(round: Round, body: bytes, client: str, helper: str) -> bytes:
    """Derive a key from the helper's upload: a seed, and the broadcast's digest."""
    return round.derive(body, "share", client, helper)


def _share(round: Round, body: bytes, client: str, helper: str) -> Vector:
    return round.layout.expand(_key(round, body, client, helper))


class _Client(BoundClient):
    def upload(self, vector: Vector) -> list[Message]:
        leader, *helpers = self.round.servers
        messages = []
        for helper in helpers:
            seed = new_seed()
            vector -= _share(self.round, seed + self.digest, self.name, helper)
            messages.append(self.message(helper, UPLOAD, seed))
        return [*messages, self.message(leader, UPLOAD, vector)]


class _Helper(ShareHolder):
    def read_upload(self, message: Message) -> Vector:
        wire.expect_size(self.split(message)[0], SEED_BYTES)
        return _share(self.round, bytes(message.body), message.sender, self.name)


class _Bulk(Bulk):
    def upload(
        self, clients: Sequence[int], rows: Rows, digest: bytes
    ) -> dict[str, Array]:
        payloads = {}
        for helper in self.round.servers[1:]:
            payloads[helper], bodies = self.messages(
                clients, helper, SEED_BYTES, digest
            )
            drawn = b"".join([new_seed() for _ in clients])
            seeds = np.frombuffer(drawn, np.uint8).reshape(-1, SEED_BYTES)
            bodies[:, :SEED_BYTES] = seeds
            shares = self._shares(clients, helper, bodies)
            for block, own, share in zip(self.blocks, rows, shares, strict=True):
                block.ring.subtract(own, share)
        return payloads | super().upload(clients, rows, digest)

    def read(self, clients: Sequence[int], server: str, bodies: Array) -> Rows:
        if server == self.round.servers[0]:
            return super().read(clients, server, bodies)
        return self._shares(clients, server, bodies)

    def _shares(self, clients: Sequence[int], helper: str, bodies: Array) -> Rows:
        each = struct.iter_unpack(f"{bodies.shape[1]}s", bodies.tobytes())
        pairs = zip(each, map(wire.client_name, clients), strict=True)
        return self.expand([_key(self.round, b, name, helper) for (b,), name in pairs])
