"""What a stage's tensors must satisfy, as a statement that a client can prove.

A statement is about one flat vector: the update, whose norm is bounded, then its
weight, then all other values, each with a range. A segment's `Role` says which part it
belongs to. Secure sums take no negative numbers, so an update is uploaded with its
bound added to every element. That *offset* is taken off for the proof, and put back
for the sum.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np

from tff_secagg.crypto import field
from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.field import Elements, Integers
from tff_secagg.crypto.ring import Ring
from tff_secagg.errors import InputError
from tff_secagg.proofs import NORM_BOUND, Statement
from tff_secagg.proofs.ranges import bits_for
from tff_secagg.proofs.statement import LARGEST_MAXIMUM, MOST_SIDE_BITS
from tff_secagg.protocols.layout import Layout, Vector
from tff_secagg.protocols.segment import Role, Segment

_ORDER = (Role.UPDATE, Role.WEIGHT, None)  # The order of a statement's values.


def weighted_update(size: int) -> list[Segment]:
    """Return the segments of an update of ``size`` values, and of its weight."""
    return [
        Segment("update", (size,), 2 * NORM_BOUND, role=Role.UPDATE),
        Segment("weight", (), NORM_BOUND, role=Role.WEIGHT),
    ]


def range_bits(segment: Segment) -> int:
    """Return how many bits a proof of this tensor's range takes."""
    return segment.size * bits_for(segment.largest)


def statement_of(segments: Sequence[Segment], clients: int, servers: int) -> Statement:
    """Return what each client proves, or raise InputError naming a tensor."""
    for segment in segments:
        if segment.modulus:
            raise _refusal(
                segment,
                "it is a modular sum, in which every value is allowed. Give it a "
                "max_input, or leave out wire_bits and distributed noise, or use a "
                "protocol that does not verify",
            )
        if segment.largest > LARGEST_MAXIMUM:
            raise _refusal(segment, "its max_input is above 2**62. Lower it")
    updates, weights, sides = ([s for s in segments if s.role is r] for r in _ORDER)
    bound = _common_bound(updates, weights)
    if (bits := sum(map(range_bits, sides))) > MOST_SIDE_BITS:
        raise _refusal(
            max(sides, key=range_bits),
            f"it has no norm bound, and the ranges of such tensors take {bits:,} bits "
            f"here, where at most {MOST_SIDE_BITS:,} can be proven. Aggregate a model "
            "update with verified_mean, or send fewer or narrower values",
        )
    dimension = sum(segment.size for segment in updates)
    maxima = [segment.largest for segment in sides for _ in range(segment.size)]
    if not (dimension or weights or maxima):
        maxima = [0]  # A statement cannot be empty, so clients prove a lone zero.
    try:
        statement = Statement(
            dimension,
            bound=bound,
            weighted=bool(weights),
            maxima=maxima,
            servers=servers,
        )
    except InputError as error:
        largest = max(segments, key=lambda segment: segment.size)
        raise _refusal(largest, str(error).rstrip(".")) from None
    try:
        statement.check_clients(clients)
    except InputError as error:
        widest = max(segments, key=_largest_value)
        problem = str(error).rstrip(".")
        raise _refusal(widest, problem[0].lower() + problem[1:]) from None
    return statement


def _largest_value(segment: Segment) -> int:
    return segment.largest if segment.size else 0


def _common_bound(updates: Sequence[Segment], weights: Sequence[Segment]) -> int:
    if len(weights) > 1:
        raise _refusal(weights[1], f"{weights[0].name!r} is the stage's weight already")
    if weights and weights[0].size != 1:
        raise _refusal(weights[0], "a weight must be a single number")
    bounds = [(s, s.largest / 2) for s in updates] + [(s, s.largest) for s in weights]
    if not bounds:
        return NORM_BOUND
    first, first_bound = bounds[0]
    for segment, bound in bounds:
        if bound % 1 or not 1 <= bound <= NORM_BOUND:
            raise _refusal(
                segment, f"its norm bound, {bound}, is no whole number from 1 to 2**25"
            )
        if bound != first_bound:
            raise _refusal(
                segment,
                f"its norm bound differs from that of {first.name!r}, and a "
                "stage has only one",
            )
    return int(first_bound)


def _refusal(segment: Segment, problem: str) -> InputError:
    return InputError(f"{segment.name!r} cannot be verified: {problem}.")


class ProvenLayout(Layout):
    """A vector in the proofs' field, whose values lie in the statement's order."""

    def __init__(
        self, segments: Sequence[Segment], clients: int, servers: int = 2
    ) -> None:
        self.statement = statement_of(segments, clients, servers)
        self.digest = hashlib.sha256(repr(self.statement).encode()).hexdigest()
        super().__init__(segments, [(field.MODULUS,)] * len(segments))

    def _in_order(self, indices: Iterable[int]) -> list[int]:
        return sorted(indices, key=lambda i: _ORDER.index(self.segments[i].role))

    def _add_blocks(self, ring: Ring, members: Iterable[int]) -> None:
        super()._add_blocks(ring, self._in_order(members))

    def encode(self, client: int, values: Sequence[Array]) -> Vector:
        """Check the norm too, so that an honest client never sends a false claim."""
        vector = super().encode(client, values)
        if not self.statement.holds(self.claim(vector)):
            name = next(s.name for s in self.segments if s.role is Role.UPDATE)
            raise InputError(
                f"Client {client} sent {name!r} in an update whose norm is above its "
                "bound. Clip it."
            )
        return vector

    def claim(self, vector: Vector) -> Integers:
        """Return the values that the statement is about, less the update's offset."""
        parts = [values for _, values in vector.blocks()]
        if not parts:
            return np.zeros(1, np.int64)
        # No element is further than q/2 from zero, which leaves room for the offset.
        integers = field.to_signed(np.concatenate(parts))
        integers[: self.statement.dimension] -= self.statement.bound
        return integers

    def share(self, output: Elements, server: int) -> Vector:
        """Return a share of a claim as a vector. The leader restores the offset."""
        if server == 0:
            output, offset = output.copy(), field.elements(self.statement.bound)
            field.accumulate(output[: self.statement.dimension], offset)
        ends = np.cumsum([block.size for block in self.blocks], dtype=int)
        return self.from_blocks(np.split(output, ends))
