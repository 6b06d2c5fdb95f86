"""The client's side: sharing a vector together with proofs about it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tff_secagg.crypto import field
from tff_secagg.errors import InputError
from tff_secagg.proofs import messages
from tff_secagg.proofs.circuits import circuits_of
from tff_secagg.proofs.randomness import Randomness, main_seed, wraparound_seed
from tff_secagg.proofs.statement import Statement
from tff_secagg.proofs.xof import SEED_BYTES


@dataclasses.dataclass(frozen=True, repr=False)
class Upload:
    """What a client sends.

    Attributes:
        public: For every server, from the client itself. A server that relayed it
            could change it, and learn about the vector from the others' answers.
        shares: One for each server. All but the first, the leader's, are only seeds.
    """

    public: bytes
    shares: tuple[bytes, ...]


def shard(
    statement: Statement,
    values: ArrayLike,
    nonce: bytes,
    *,
    cheat: bool = False,
    random_bytes: Callable[[int], bytes] = os.urandom,
) -> Upload:
    """Share a vector between the servers, and prove the statement about it.

    Args:
        statement: What to prove.
        values: ``statement.size`` integers: y, then any weight, then the side values.
        nonce: ``NONCE_BYTES`` public bytes that belong to this upload alone.
        cheat: Whether to go on if the statement is false. The upload is then well
            formed, and meets every condition but that its bits be bits.
        random_bytes: The source of secrets. Only a test should replace it.

    Returns:
        The messages for the servers.

    Raises:
        InputError: If an argument is malformed, or the statement is false and
            ``cheat`` is not set.

    Example:
        >>> from tff_secagg.proofs import Statement, shard
        >>> len(shard(Statement(2, bound=5), [3, -4], nonce=bytes(16)).shares)
        2
    """
    integers = statement.integers(values)
    if not cheat and not statement.holds(integers):
        raise InputError("values has a norm, weight or side value outside its bound.")
    circuits = circuits_of(statement)
    derive = Randomness(circuits, nonce)
    helpers = range(1, statement.servers)
    # A helper gets seeds for its shares of the witness and the proofs, and two blinds.
    seeds = {j: [random_bytes(SEED_BYTES) for _ in range(4)] for j in helpers}
    *blinds, rows_seed = (random_bytes(SEED_BYTES) for _ in range(3))

    # The leader's share starts as minus the helpers', and gains the witness in steps.
    share = np.zeros(circuits.witness_size, np.uint64)
    wraparound_parts, main_parts = [], []
    for j, (seed, _, wraparound_blind, main_blind) in seeds.items():
        helper_share = derive.witness_share(j, seed)
        wraparound_parts.append(
            derive.wraparound_part(j, wraparound_blind, helper_share)
        )
        main_parts.append(derive.main_part(j, main_blind, helper_share))
        field.accumulate(share, helper_share, added=False)

    del helper_share  # Memory that is freed early is reused, which is faster.
    head = circuits.encode_head(integers)
    field.accumulate(share[: len(head)], head)
    wraparound_parts.insert(0, derive.wraparound_part(0, blinds[0], share))
    dots = derive.dot_products(wraparound_seed(wraparound_parts), head)
    checks = circuits.encode_checks(dots)
    field.accumulate(share[len(head) :], checks)
    main_parts.insert(0, derive.main_part(0, blinds[1], share))

    reading = circuits.read(np.concatenate([head, checks]), dots, shares=1)
    del head
    challenges = derive.challenges(main_seed(main_parts))
    cells = [reading.y for _ in range(circuits.norm_proofs)]
    cells += [circuits.main_cells(reading, challenge) for challenge in challenges]
    tables = zip(circuits.tables, cells, derive.random_rows(rows_seed), strict=True)
    proofs = np.concatenate([table.prove(cell, row) for table, cell, row in tables])
    for j, (_, seed, _, _) in seeds.items():
        proofs = field.subtract(proofs, derive.proofs_share(j, seed))

    return Upload(
        public=b"".join(wraparound_parts + main_parts),
        shares=(messages.pack([share, proofs], blinds), *map(b"".join, seeds.values())),
    )
