"""The sizes of a proof's messages, and how they are cut up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.crypto import field
from tff_secagg.crypto.field import ELEMENT_BYTES, Elements
from tff_secagg.proofs.circuits import circuits_of
from tff_secagg.proofs.statement import Statement
from tff_secagg.proofs.xof import SEED_BYTES


class Sizes(NamedTuple):
    """The exact length of each message, in bytes."""

    public: int  # Every server's wraparound part, then every server's main part.
    leader_share: int  # Shares of the witness and the proofs, then two blinds.
    helper_share: int  # Seeds for those two shares, then two blinds.
    verification: int  # Answers, the server's two parts, then the two seeds it used.


def sizes(statement: Statement) -> Sizes:
    """Return the sizes of a statement's messages, without proving anything."""
    circuits = circuits_of(statement)
    shared = circuits.witness_size + circuits.proofs_size
    return Sizes(
        public=2 * statement.servers * SEED_BYTES,
        leader_share=shared * ELEMENT_BYTES + 2 * SEED_BYTES,
        helper_share=4 * SEED_BYTES,
        verification=circuits.answers_size * ELEMENT_BYTES + 4 * SEED_BYTES,
    )


def pack(vectors: Sequence[Elements], seeds: Sequence[bytes]) -> bytes:
    """Return a message of field elements followed by seeds."""
    return b"".join([*map(field.to_bytes, vectors), *seeds])


def unpack(
    name: str, data: bytes | memoryview, size: int, seeds: int
) -> tuple[Elements, list[bytes]]:
    """Undo ``pack`` for a message of known size. Raise ValueError for any other."""
    view = memoryview(data).cast("B")
    if len(view) != size:
        raise ValueError(f"its {name} has {len(view)} bytes instead of {size}")
    starts = range(size - seeds * SEED_BYTES, size, SEED_BYTES)
    elements = field.from_bytes(view[: starts[0]])
    return elements, [bytes(view[start : start + SEED_BYTES]) for start in starts]


def split(vector: Elements, lengths: Sequence[int]) -> list[Elements]:
    """Cut a vector into pieces of these lengths."""
    return np.split(vector, np.cumsum(lengths)[:-1])
