"""Everything that the parties derive from seeds, in one place so that they agree.

The checks and challenges must be fixed only after the witness is. So they come from
two joint seeds, each a hash of one part from every server's share.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto import field
from tff_secagg.crypto.field import MODULUS, Elements
from tff_secagg.errors import InputError
from tff_secagg.proofs import wraparound
from tff_secagg.proofs.circuits import Challenge, Circuits
from tff_secagg.proofs.xof import SEED_BYTES, Usage, Xof

KEY_BYTES = SEED_BYTES
NONCE_BYTES = 16


def check_bytes(name: str, value: bytes, size: int) -> None:
    """Refuse a key, nonce or seed of another size, without showing it."""
    if not isinstance(value, bytes) or len(value) != size:
        raise InputError(f"{name} must be {size} bytes.")


def wraparound_seed(parts: Sequence[bytes]) -> bytes:
    """Return the joint seed of the wraparound checks."""
    return Xof(bytes(SEED_BYTES), Usage.WRAPAROUND_SEED, *parts).seed()


def main_seed(parts: Sequence[bytes]) -> bytes:
    """Return the joint seed of the main circuit's challenges."""
    return Xof(bytes(SEED_BYTES), Usage.MAIN_SEED, *parts).seed()


class Randomness:
    """The derivations for one upload."""

    def __init__(self, circuits: Circuits, nonce: bytes) -> None:
        check_bytes("nonce", nonce, NONCE_BYTES)
        self._circuits, self._nonce = circuits, nonce
        self._counts = bytes([circuits.norm_proofs, circuits.main_proofs])

    def _name(self, server: int) -> bytes:
        # PINE has one byte for this, which is too few above 256 servers.
        width = 2 if self._circuits.statement.servers > 256 else 1
        return server.to_bytes(width, "big")

    def witness_share(self, server: int, seed: bytes) -> Elements:
        """Expand a helper's share of the witness."""
        stream = Xof(seed, Usage.INPUT_SHARE, self._name(server))
        return stream.elements(self._circuits.witness_size)

    def proofs_share(self, server: int, seed: bytes) -> Elements:
        """Expand a helper's share of the proofs."""
        stream = Xof(seed, Usage.PROOF_SHARE, self._counts, self._name(server))
        return stream.elements(self._circuits.proofs_size)

    def wraparound_part(self, server: int, blind: bytes, share: Elements) -> bytes:
        """Return a hash of a server's share of the witness's head."""
        head = share[: self._circuits.head_size]
        return self._part(Usage.WRAPAROUND_PART, server, blind, head)

    def main_part(self, server: int, blind: bytes, share: Elements) -> bytes:
        """Return a hash of a server's share of the whole witness."""
        return self._part(Usage.MAIN_PART, server, blind, share)

    def _part(self, usage: Usage, server: int, blind: bytes, share: Elements) -> bytes:
        binder = self._name(server), self._nonce, field.to_bytes(share)
        return Xof(blind, usage, *binder).seed()

    def dot_products(self, seed: bytes, witness: Elements) -> Elements:
        """Return z·y for each wraparound check, or a share of that."""
        y = witness[: self._circuits.statement.dimension]
        if not len(y):
            return np.zeros(0, np.uint64)
        codes = Xof(seed, Usage.WRAPAROUND_CODES)
        return wraparound.dot_products(y, codes, self._circuits.checks)

    def challenges(self, seed: bytes) -> list[Challenge]:
        """Return a challenge for each main proof."""
        count = self._circuits.main_proofs
        stream = Xof(seed, Usage.CHALLENGES, bytes([count]))
        return [Challenge(*stream.elements(3).tolist()) for _ in range(count)]

    def random_rows(self, seed: bytes) -> list[Elements]:
        """Return the row that hides each proof's table."""
        stream = Xof(seed, Usage.RANDOM_ROWS, self._counts)
        return [stream.elements(table.columns) for table in self._circuits.tables]

    def query_points(self, key: bytes) -> list[int]:
        """Return the point at which the servers test each proof."""
        check_bytes("key", key, KEY_BYTES)
        stream = Xof(key, Usage.QUERY_POINTS, self._counts, self._nonce)
        points = []
        for table in self._circuits.tables:
            point = 1
            # At a root of unity, the columns would show a row of the client's table.
            while pow(point, table.points, MODULUS) == 1:
                point = int(stream.elements(1)[0])
            points.append(point)
        return points
