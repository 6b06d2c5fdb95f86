"""The servers' side: each one's answers about its share, and the joint decision."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto import field
from tff_secagg.crypto.field import Elements
from tff_secagg.errors import InputError
from tff_secagg.proofs.circuits import circuits_of
from tff_secagg.proofs.messages import pack, sizes, split, unpack
from tff_secagg.proofs.randomness import (
    NONCE_BYTES,
    Randomness,
    main_seed,
    wraparound_seed,
)
from tff_secagg.proofs.statement import Statement
from tff_secagg.support.checks import whole_number


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Verification:
    """What one server makes of an upload.

    Attributes:
        message: For the server that calls ``decide``.
        output: This server's share of the client's vector, in the field. Add it to a
            sum only once ``decide`` has accepted the upload.
    """

    message: bytes
    output: Elements


def verify(
    statement: Statement,
    server: int,
    key: bytes,
    nonce: bytes,
    public: bytes | memoryview,
    share: bytes | memoryview,
) -> Verification:
    """Do one server's part of checking an upload.

    Call it only once for an upload: answers under two keys or nonces leak the vector.

    Args:
        statement: What the client claims.
        server: This server's position. The leader is 0.
        key: ``KEY_BYTES`` random bytes that all the servers know, and no client does.
        nonce: The client's nonce.
        public: ``Upload.public``.
        share: This server's entry of ``Upload.shares``.

    Returns:
        A message for the decision, and the share that it is about.

    Raises:
        InputError: If ``server``, ``key`` or ``nonce`` is malformed.
        ValueError: If what the client sent is malformed.

    Example:
        >>> import os
        >>> from tff_secagg.proofs import Statement, decide, shard, verify
        >>> statement, key, nonce = Statement(2, bound=5), os.urandom(32), bytes(16)
        >>> upload = shard(statement, [3, -4], nonce)
        >>> decide(statement, [
        ...     verify(statement, server, key, nonce, upload.public, share).message
        ...     for server, share in enumerate(upload.shares)
        ... ])
        True
    """
    circuits, size = circuits_of(statement), sizes(statement)
    servers = statement.servers
    server = whole_number("server", server, 0, servers - 1)
    derive = Randomness(circuits, nonce)
    points = derive.query_points(key)
    _, parts = unpack("public share", public, size.public, 2 * servers)
    if server == 0:
        shared, blinds = unpack("share", share, size.leader_share, 2)
        witness, all_proofs = np.split(shared, [circuits.witness_size])
    else:
        _, (witness_seed, proofs_seed, *blinds) = unpack(
            "share", share, size.helper_share, 4
        )
        witness = derive.witness_share(server, witness_seed)
        all_proofs = derive.proofs_share(server, proofs_seed)

    # A server computes its own parts, and takes the others' from the client. `decide`
    # notices if the client lied about those, as the servers' seeds then differ.
    wraparound_parts, main_parts = parts[:servers], parts[servers:]
    wraparound_parts[server] = derive.wraparound_part(server, blinds[0], witness)
    main_parts[server] = derive.main_part(server, blinds[1], witness)
    seeds = wraparound_seed(wraparound_parts), main_seed(main_parts)
    reading = circuits.read(witness, derive.dot_products(seeds[0], witness), servers)

    proofs = split(all_proofs, [table.proof_size for table in circuits.tables])
    answers = []
    if circuits.norm_proofs:
        proof, point = proofs.pop(0), points.pop(0)
        output = circuits.norm_output(reading, circuits.norm.row_sums(proof))
        answers.append(circuits.norm.answer(output, reading.y, proof, point))
    challenges = derive.challenges(seeds[1])
    for challenge, proof, point in zip(challenges, proofs, points, strict=True):
        output = circuits.main_output(reading, challenge, circuits.main.row_sums(proof))
        cells = circuits.main_cells(reading, challenge)
        answers.append(circuits.main.answer(output, cells, proof, point))
    return Verification(
        message=pack(answers, [wraparound_parts[server], main_parts[server], *seeds]),
        output=np.concatenate([reading.y, reading.ranged]),
    )


def output_share(
    statement: Statement, server: int, share: bytes | memoryview
) -> Elements:
    """Return ``Verification.output`` alone. It needs no key, and checks no proof."""
    circuits, size = circuits_of(statement), sizes(statement)
    if server == 0:
        shared, _ = unpack("share", share, size.leader_share, 2)
        return circuits.output(shared)
    _, (seed, *_) = unpack("share", share, size.helper_share, 4)
    derive = Randomness(circuits, bytes(NONCE_BYTES))  # Shares do not use the nonce.
    return circuits.output(derive.witness_share(server, seed))


def decide(statement: Statement, messages: Sequence[bytes | memoryview]) -> bool:
    """Decide whether an upload's proofs hold. No further check is needed.

    Args:
        statement: What the client claims.
        messages: Every server's ``Verification.message``, in the servers' order.

    Returns:
        Whether the servers may add their outputs to their sums.

    Raises:
        InputError: If there is not one message for each server.
        ValueError: If a message is malformed.
    """
    if len(messages) != statement.servers:
        raise InputError(
            f"messages must have one entry for each of {statement.servers} servers, "
            f"not {len(messages)}."
        )
    circuits, size = circuits_of(statement), sizes(statement).verification
    total, hashes = np.zeros(circuits.answers_size, np.uint64), []
    for message in messages:
        answers, parts_and_seeds = unpack("verification", message, size, 4)
        total = field.add(total, answers)
        hashes.append(parts_and_seeds)
    wraparound_parts, main_parts, wraparound_seeds, main_seeds = zip(
        *hashes, strict=True
    )
    summed = split(total, [table.answer_size for table in circuits.tables])
    return (
        set(wraparound_seeds) == {wraparound_seed(wraparound_parts)}
        and set(main_seeds) == {main_seed(main_parts)}
        and all(t.accepts(a) for t, a in zip(circuits.tables, summed, strict=True))
    )
