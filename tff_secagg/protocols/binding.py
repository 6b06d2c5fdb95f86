"""Ties each upload to the broadcast that its client received.

A server that sends all clients but one a model that cannot learn would find that one's
update in the sum (Pasquini et al. 2022). So every upload ends in a digest of the
client's broadcasts, and no server gives up a sum over different digests. Where a lone
server could ignore that rule, the digest goes into the masks as well.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterable

from tff_secagg.errors import RoundAborted
from tff_secagg.protocols import wire
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.parties import Client, Server
from tff_secagg.protocols.wire import UPLOAD, Message

MIXED = "the clients did not all receive the same broadcast"


class Broadcast:
    """The bytes of a broadcast, hashed once for all the clients that receive them.

    Args:
        payload: The bytes.
        checksum: The server's hash of the broadcast. A worker that encodes its own
            copy is given this, since a dataset's bytes differ with each encoding.
    """

    def __init__(self, payload: bytes, checksum: bytes | None = None) -> None:
        self.payload, self._given = payload, checksum
        self._digests: dict[bytes, bytes] = {}

    @functools.cached_property
    def checksum(self) -> bytes:
        return self._given or hashlib.sha256(self.payload).digest()

    def digest_after(self, earlier: bytes) -> bytes:
        """Extend a client's digest of the broadcasts in a call's earlier stages."""
        if earlier not in self._digests:
            self._digests[earlier] = hashlib.sha256(earlier + self.checksum).digest()
        return self._digests[earlier]


class BoundClient(Client):
    """Ends each upload in ``digest``, which is empty if nothing was broadcast."""

    digest = b""

    def _ending(self, phase: str) -> bytes:
        return self.digest if phase == UPLOAD else b""


class BoundServer(Server):
    """Keeps the different digests of the uploads that it has added."""

    def _start_empty(self) -> None:
        super()._start_empty()
        self.digests: set[bytes] = set()
        self._pending_digests: dict[str, bytes] = {}

    def split(self, upload: Message) -> tuple[memoryview, bytes]:
        """Return an upload's share, and its digest."""
        body = upload.body
        end = len(body) - self.round._digest_bytes
        if end < 0:
            raise ValueError("it is too short to hold the broadcast's digest")
        return body[:end], bytes(body[end:])

    def read_upload(self, message: Message) -> Vector:
        return self.round.layout.unpack(self.split(message)[0])

    def deliver(self, message: Message) -> list[Message]:
        replies = super().deliver(message)
        if message.phase == UPLOAD:
            self._pending_digests[message.sender] = self.split(message)[1]
        return replies

    def commit(self, client: int) -> None:
        super().commit(client)
        self.digests.add(self._pending_digests.pop(wire.client_name(client)))

    def _commit_many(
        self, clients: Iterable[int], total: Vector, digest: bytes
    ) -> None:
        super()._commit_many(clients, total, digest)
        self.digests.add(digest)

    def discard(self, client: int) -> None:
        super().discard(client)
        self._pending_digests.pop(wire.client_name(client), None)

    def merge(self, fork: Server) -> None:
        assert isinstance(fork, BoundServer)
        super().merge(fork)
        self.digests |= fork.digests

    def require_one_broadcast(self) -> None:
        """Abort the round unless all contributors received the same broadcast."""
        if len(self.digests) > 1:
            raise RoundAborted(
                f"The sum was kept back, because {MIXED}. It could show one client's "
                "input."
            )
