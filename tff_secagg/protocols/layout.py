"""How the tensors of a stage become one vector that parties can mask, add and send.

Each tensor, or *segment*, is summed modulo a number just large enough for its total, so
that no bit is wasted on the wire. A total too wide for one machine word is summed
modulo several coprime numbers, and put together by the Chinese remainder theorem. Each
of those residues follows from the total. Cutting values into digits instead would leak
more, since the sums of the digits show the carries.

Values with the same modulus are laid end to end, and cut into *blocks* that fit in the
CPU's cache. A ``Vector`` is computed one block at a time, so no mask ever exists in
full. Moduli with only a few values each share one last block.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.ring import (
    MixedRing,
    Ring,
    SplitRing,
    fastest_ring,
    from_residues,
    remainder,
)
from tff_secagg.errors import InputError
from tff_secagg.protocols.segment import Segment
from tff_secagg.protocols.vector import Block, Input, Mask, PackedVector, Start
from tff_secagg.protocols.vector import Vector as Vector

# Part of the wire format: changing one changes how a vector is packed.
_BLOCK_VALUES = 1 << 17
_FEW_VALUES = 32

# Checking a vector unpacks its blocks. This many are kept, so as to unpack them once.
_KEPT_BLOCKS = 2


class Layout:
    """Makes and reads the vectors of one stage.

    Args:
        segments: The tensors to sum.
        moduli: For each segment, the coprime moduli in which it is summed.

    Attributes:
        blocks: The pieces in which a vector is computed.
        packed_size: The bytes that a vector takes in a message.
    """

    def __init__(
        self, segments: Sequence[Segment], moduli: Sequence[tuple[int, ...]]
    ) -> None:
        self.segments = tuple(segments)
        self.moduli = tuple(moduli)
        self.blocks: list[Block] = []
        groups: dict[int, list[int]] = {}
        for index, segment in enumerate(self.segments):
            for modulus in self.moduli[index]:
                if segment.size and modulus > 1:
                    groups.setdefault(modulus, []).append(index)
        few: list[tuple[int, int]] = []
        for modulus, members in groups.items():
            count = sum(segments[index].size for index in members)
            ring = fastest_ring(modulus, count)
            if ring.wraps and count <= _FEW_VALUES:
                few += [(index, modulus) for index in members]
            else:
                self._add_blocks(ring, members)
        if few:
            self._add_mixed_block(few)
        # The segments whose range `pack_minus` can check as it packs them.
        self._checked_late = {
            piece.segment
            for block in self.blocks
            for piece in block.pieces
            if isinstance(block.ring, SplitRing) and not segments[piece.segment].modulus
        }
        self.packed_size = 0
        for block in self.blocks:
            start = self.packed_size
            self.packed_size += (block.ring.packed_bits(block.size) + 7) // 8
            block.packed = slice(start, self.packed_size)

    def _add_blocks(self, ring: Ring, members: Iterable[int]) -> None:
        room = 0
        for index in members:
            start, size = 0, self.segments[index].size
            while start < size:
                if not room:
                    self.blocks.append(Block(len(self.blocks), ring))
                    room = _BLOCK_VALUES
                count = min(room, size - start)
                self.blocks[-1].append(index, ring.modulus, start, count)
                start, room = start + count, room - count

    def _add_mixed_block(self, members: Sequence[tuple[int, int]]) -> None:
        widths = [
            modulus.bit_length() - 1
            for index, modulus in members
            for _ in range(self.segments[index].size)
        ]
        self.blocks.append(Block(len(self.blocks), MixedRing(widths)))
        for index, modulus in members:
            self.blocks[-1].append(index, modulus, 0, self.segments[index].size)

    def _vector(self, start: Start) -> Vector:
        return Vector(self, ((True, start),))

    def _check_count(self, client: int, values: Sequence[Array]) -> None:
        if len(values) != len(self.segments):
            raise InputError(
                f"Client {client} sent {len(values)} tensors, but the sum has "
                f"{len(self.segments)}."
            )

    def encode(self, client: int, values: Sequence[Array]) -> Vector:
        """Check one client's tensors and return them as a vector."""
        self._check_count(client, values)
        flat = [
            s.checked(client, v) for s, v in zip(self.segments, values, strict=True)
        ]
        return self._vector(Input(client, self.segments, flat, checked=True))

    def encode_lazily(self, client: int, values: Sequence[Array]) -> Vector:
        """Do as ``encode`` does, but check some ranges only as the vector is packed.

        That spares long tensors a pass through memory.
        """
        self._check_count(client, values)
        flat = []
        for index, segment in enumerate(self.segments):
            if index in self._checked_late:
                flat.append(segment._flattened(client, values[index]))
            else:
                flat.append(segment.checked(client, values[index]))
        checked = not self._checked_late
        return self._vector(Input(client, self.segments, flat, checked))

    def encode_unchecked(self, client: int, values: Sequence[Array]) -> Vector:
        """Return a cheater's tensors as a vector: any integers wrap into the ring."""
        self._check_count(client, values)
        flat = []
        for segment, value in zip(self.segments, values, strict=True):
            if segment.modulus:  # Any value is valid, and `checked` only reduces it.
                flat.append(segment.checked(client, value))
            else:
                flat.append(segment._flattened(client, value))

        def read(block: Block, out: Array) -> None:
            for index, modulus, source, target in block.pieces:
                residues = remainder(flat[index][source], modulus)
                block.ring.store(out, target, residues, modulus - 1)

        return self._vector(lambda: read)

    def expand(self, seed: bytes) -> Vector:
        """Return the uniform vector that a 32-byte seed stands for."""
        return Mask(self, seed)

    def zeros(self) -> Vector:
        """Return the vector that is zero everywhere."""
        return self.from_blocks([np.zeros_like(block.empty()) for block in self.blocks])

    def from_blocks(self, arrays: Sequence[Array]) -> Vector:
        """Return the vector that has one of these arrays in each block."""

        def read(block: Block, out: Array) -> None:
            np.copyto(out, arrays[block.index])

        return self._vector(lambda: read)

    def unpack(self, data: memoryview) -> Vector:
        """Undo ``Vector.pack``. Raise ValueError, at once, for any other bytes."""
        if len(data) != self.packed_size:
            raise ValueError(
                f"its vector has {len(data)} bytes instead of {self.packed_size}"
            )
        checked: dict[int, Array] = {}
        for block in self.blocks:
            padding = -block.ring.packed_bits(block.size) % 8
            if data[block.packed.stop - 1] & ((1 << padding) - 1):
                raise ValueError("its vector has padding that is not zero")
            if not block.ring.wraps:
                values = block.empty()
                block.ring.unpack(data[block.packed], values)
                if int(values.max()) >= block.ring.modulus:
                    raise ValueError("its vector has an element outside the ring")
                if len(checked) < _KEPT_BLOCKS:
                    checked[block.index] = values

        def read(block: Block, out: Array) -> None:
            if block.index in checked:
                out[:] = checked[block.index]
            else:
                block.ring.unpack(data[block.packed], out)

        return PackedVector(self, data, read)

    def decode(self, vector: Vector) -> list[Array]:
        """Return each segment's tensor, modulo the product of its moduli."""
        residues = [
            {modulus: np.zeros(segment.size, np.uint64) for modulus in moduli}
            for segment, moduli in zip(self.segments, self.moduli, strict=True)
        ]
        for block, elements in vector.blocks():
            values = block.ring.reduce(elements)
            for index, modulus, source, target in block.pieces:
                residues[index][modulus][source] = values[target]
        return [
            from_residues(list(parts.values()), list(parts)).reshape(segment.shape)
            for segment, parts in zip(self.segments, residues, strict=True)
        ]

    def totals(self, vector: Vector) -> list[Array]:
        """Return each segment's sum, given the sum of the clients' vectors."""
        totals = self.decode(vector)
        for index, segment in enumerate(self.segments):
            if segment.modulus and self.moduli[index] != (segment.modulus,):
                flat = totals[index].ravel()
                if flat.dtype == object:
                    flat = (flat % segment.modulus).astype(np.uint64)
                totals[index] = remainder(flat, segment.modulus).reshape(segment.shape)
        return totals
