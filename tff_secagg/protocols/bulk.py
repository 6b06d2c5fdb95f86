"""The uploads of many clients with short vectors, as the rows of a few arrays.

With ten values a client, making its objects and messages takes far longer than its
arithmetic. `Bulk` does each step for up to a thousand clients in one NumPy call. Each
client still has its own secrets, and each row of a matrix of payloads is exactly the
message that its client would send on its own.

Servers read the bodies without the checks of ``Party.deliver``, so this path is only
for messages that no hook has touched.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.prg import Prg
from tff_secagg.protocols import wire
from tff_secagg.protocols.layout import Vector
from tff_secagg.protocols.round import Round
from tff_secagg.protocols.wire import HEADER, UPLOAD

Rows = list[Array]  # For each block of the layout, a row for each client.

_VALUES_AT_ONCE = 1 << 17  # This many fit in the CPU's cache.
_MOST_CLIENTS = 1024


class Bulk:
    """Sends vectors to the first server in the clear. A subclass may share them."""

    def __init__(self, round: Round) -> None:
        self.round, self.blocks = round, round.layout.blocks
        values = sum(block.size for block in self.blocks)
        fitting = _VALUES_AT_ONCE // (values + 1)
        self.clients_at_once = min(max(fitting, 1), _MOST_CLIENTS)

    def encode(self, values: Sequence[Array]) -> Rows | None:
        """Return the clients' vectors, or None if ``Layout.encode`` would raise."""
        segments, flat = self.round.layout.segments, []
        if len(values) != len(segments):
            return None
        for segment, array in zip(segments, values, strict=True):
            if (checked := segment._checked_rows(array)) is None:
                return None
            flat.append(checked)
        rows = [block.empty(len(values[0])) for block in self.blocks]
        for block, out in zip(self.blocks, rows, strict=True):
            for index, _, source, target in block.pieces:
                largest = segments[index].largest
                block.ring.store(out, target, flat[index][:, source], largest)
        return rows

    def expand(self, seeds: Sequence[bytes]) -> Rows:
        """Return what ``Layout.expand`` gives for each seed."""
        rows = [block.empty(len(seeds)) for block in self.blocks]
        streams = list(map(Prg, seeds))
        for block, out in zip(self.blocks, rows, strict=True):
            block.ring.sample_rows(streams, out)
        return rows

    def messages(
        self, clients: Sequence[int], server: str, size: int, digest: bytes
    ) -> tuple[Array, Array]:
        """Return payloads, and their bodies: ``size`` unwritten bytes and a digest."""
        length = size + len(digest)
        payloads = np.empty((len(clients), HEADER.size + length), np.uint8)
        payloads[:, HEADER.size + size :] = np.frombuffer(digest, np.uint8)
        header = self.round.header(wire.client_name(0), server, UPLOAD, length)
        payloads[:, : HEADER.size] = np.frombuffer(header, np.uint8)
        payloads[:, wire.SENDER].view("<u4")[:, 0] = clients
        return payloads, payloads[:, HEADER.size :]

    def upload(
        self, clients: Sequence[int], rows: Rows, digest: bytes
    ) -> dict[str, Array]:
        """Return each server's payloads in sending order. This overwrites rows."""
        server, size = self.round.servers[0], self.round.layout.packed_size
        payloads, bodies = self.messages(clients, server, size, digest)
        for block, values in zip(self.blocks, rows, strict=True):
            block.ring.pack_into(values, bodies[:, block.packed])
        return {server: payloads}

    def read(self, clients: Sequence[int], server: str, bodies: Array) -> Rows:
        """Return what ``Server.read_upload`` gives for each body."""
        rows = [block.empty(len(clients)) for block in self.blocks]
        for block, out in zip(self.blocks, rows, strict=True):
            block.ring.unpack(bodies[:, block.packed], out)
        return rows

    def total(self, clients: Sequence[int], server: str, payloads: Array) -> Vector:
        """Return the sum of what a server reads from these clients' payloads."""
        rows = self.read(clients, server, payloads[:, HEADER.size :])
        for block, values in zip(self.blocks, rows, strict=True):
            # Add the last half of the rows to the first, until one row is left.
            while half := len(values) // 2:
                block.ring.add(values[:half], values[-half:])
                values = values[:-half]
        return self.round.layout.from_blocks([values[0] for values in rows])
