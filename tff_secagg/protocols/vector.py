"""Lazy sums of inputs, masks and messages, computed one cache-sized block at a time.

A client may subtract hundreds of masks from a vector of millions of values. Computing
each step in full would pass through memory hundreds of times. So ``a + b`` computes
nothing here: a `Vector` is only a list of *terms*, each with a sign. When it is sent,
summed or decoded, all terms are read block by block, while the block is in the cache.

A term is a function that starts reading it from the front, since a keystream can only
be read in order and a vector may be computed more than once.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.prg import Prg
from tff_secagg.crypto.ring import MixedRing, Ring, SplitRing, Stretch
from tff_secagg.protocols.segment import Segment


class _Piece(NamedTuple):
    """A run of one segment's residues within a block."""

    segment: int
    modulus: int
    source: slice
    target: slice


@dataclasses.dataclass
class Block:
    """A part of the vector that lies in one ring."""

    index: int
    ring: Ring
    size: int = 0
    pieces: list[_Piece] = dataclasses.field(default_factory=list)
    packed: slice = dataclasses.field(default_factory=lambda: slice(0))

    def append(self, segment: int, modulus: int, start: int, count: int) -> None:
        source = slice(start, start + count)
        target = slice(self.size, self.size + count)
        self.pieces.append(_Piece(segment, modulus, source, target))
        self.size += count

    def empty(self, *rows: int) -> Array:
        return self.ring.empty(self.size, *rows)


class HasBlocks(Protocol):
    """All that a vector needs of its `Layout`."""

    blocks: list[Block]


# Writes the values of each block, asked for in order, into the given array.
_Reader = Callable[[Block, Array], None]
Start = Callable[[], _Reader | Prg]


@dataclasses.dataclass(frozen=True, repr=False)
class Input:
    """A client's flat tensors. Unless ``checked``, each read checks their ranges."""

    client: int
    segments: Sequence[Segment]
    flat: Sequence[Array]
    checked: bool

    def __call__(self) -> _Reader:
        self._check()
        return self._read

    def _check(self) -> None:
        if not self.checked:
            for segment, flat in zip(self.segments, self.flat, strict=True):
                segment.checked(self.client, flat.reshape(segment.shape))

    def _runs(self, block: Block) -> list[Stretch]:
        return [
            (target, self.flat[index][source], self.segments[index].largest)
            for index, _, source, target in block.pieces
        ]

    def _read(self, block: Block, out: Array) -> None:
        if isinstance(block.ring, MixedRing):  # Its pieces are whole tensors.
            whole = [self.flat[piece.segment] for piece in block.pieces]
            np.concatenate(whole, out=out, casting="unsafe")
            return
        for run in self._runs(block):
            block.ring.store(out, *run)

    def pack_minus(self, block: Block, mask: Array, out: Array) -> None:
        """Pack one block of the tensors minus a mask, which is used up."""
        if not isinstance(block.ring, SplitRing):
            self._read(block, values := block.empty())
            block.ring.subtract(values, mask)
            block.ring.pack_into(values, out)
        elif not block.ring.pack_minus(self._runs(block), mask, out):
            self._check()


class Vector:
    """All the tensors of a stage, as one value that adds and subtracts in their rings.

    Get one from ``Client.upload``'s argument, ``Server.sum``, or ``round.layout``:
    ``expand(seed)`` gives a uniform mask and ``unpack(body)`` reads a message. It is
    computed only when it is sent, added to a sum or decoded.

    Example:
        >>> import os
        >>> from tff_secagg.protocols import Additive, Segment
        >>> layout = Additive().layout([Segment("x", (2,), max_input=9)], clients=3)
        >>> vector, mask = layout.encode(0, [[4, 7]]), layout.expand(os.urandom(32))
        >>> layout.decode(vector + mask - mask)[0].tolist()
        [4, 7]
    """

    def __init__(
        self, layout: HasBlocks, terms: tuple[tuple[bool, Start], ...]
    ) -> None:
        self._layout = layout
        self._terms = terms  # (whether it is added, how to start reading it)

    def __add__(self, other: Vector) -> Vector:
        return Vector(self._layout, self._terms + other._terms)

    def __sub__(self, other: Vector) -> Vector:
        negated = tuple((not added, start) for added, start in other._terms)
        return Vector(self._layout, self._terms + negated)

    def masked(self, seeds: Iterable[tuple[bool, bytes]]) -> Vector:
        """Add each seed's expansion if its flag is True, and subtract it if not."""
        masks = tuple((added, functools.partial(Prg, seed)) for added, seed in seeds)
        return Vector(self._layout, self._terms + masks)

    def blocks(self) -> Iterator[tuple[Block, Array]]:
        """Compute the vector, yielding each block with a new array of its values."""
        # The first term is always added, so it is read straight into the result.
        (_, first), *rest = [(added, start()) for added, start in self._terms]
        masks = [(added, term) for added, term in rest if isinstance(term, Prg)]
        readers = [(added, term) for added, term in rest if not isinstance(term, Prg)]
        for block in self._layout.blocks:
            values, ring = block.empty(), block.ring
            if isinstance(first, Prg):
                ring.sample(first, values)
            else:
                first(block, values)
            for added, read in readers:
                other = block.empty()
                read(block, other)
                if added:
                    ring.add(values, other)
                else:
                    ring.subtract(values, other)
            if masks:
                ring.apply_masks(values, masks)
            yield block, values

    def add_to(self, totals: Sequence[Array]) -> None:
        """Add this vector to one array for each block."""
        for (block, values), total in zip(self.blocks(), totals, strict=True):
            block.ring.add(total, values)

    def pack(self) -> Iterator[Array]:
        """Yield buffers that together make ``layout.packed_size`` bytes."""
        for block, values in self.blocks():
            yield from block.ring.pack(values)

    def _pack_into(self, out: Array) -> None:
        """Overwrite ``layout.packed_size`` bytes with what ``pack`` yields."""
        (_, first), *rest = self._terms
        # An input minus masks can be checked, masked and packed in a single pass.
        if isinstance(first, Input) and self._starts_with_subtraction():
            negated = tuple((not added, start) for added, start in rest)
            masks = Vector(self._layout, negated)
            for block, mask in masks.blocks():
                first.pack_minus(block, mask, out[block.packed])
            return
        for block, values in self.blocks():
            block.ring.pack_into(values, out[block.packed])

    def _starts_with_subtraction(self) -> bool:
        if len(self._terms) < 2:
            return False
        second_is_added, _ = self._terms[1]
        return not second_is_added


class Mask(Vector):
    """A seed's expansion, which is added piece by piece as it is made."""

    def __init__(self, layout: HasBlocks, seed: bytes) -> None:
        super().__init__(layout, ((True, functools.partial(Prg, seed)),))
        self._seed = seed

    def add_to(self, totals: Sequence[Array]) -> None:
        masks = [(True, Prg(self._seed))]
        for block, total in zip(self._layout.blocks, totals, strict=True):
            block.ring.apply_masks(total, masks)


class PackedVector(Vector):
    """A vector that arrived as bytes, and can be added straight from them."""

    def __init__(self, layout: HasBlocks, data: memoryview, read: _Reader) -> None:
        super().__init__(layout, ((True, lambda: read),))
        self._data, self._read = data, read

    def add_to(self, totals: Sequence[Array]) -> None:
        for block, total in zip(self._layout.blocks, totals, strict=True):
            if block.ring.wraps:
                block.ring.add_packed(total, self._data[block.packed])
            else:
                self._read(block, values := block.empty())
                block.ring.add(total, values)
