"""Vectors of integers modulo any number from 1 to 2⁶⁴.

Masks hide a value only if they are uniform in a finite ring, so every secure sum is
modular. Adding and packing these vectors is most of a protocol's work, and the fastest
layout in memory depends on the modulus:

- `Ring` keeps each element in a *lane* of 32 or 64 bits. It serves any modulus.
- `SplitRing` serves long vectors of 33 to 48 bits. It keeps their low and high parts
  apart, so that less keystream is spent on bits that are never sent.
- `MixedRing` serves a few scalars that each have a width of their own.

The choice is part of the wire format, since it fixes how a seed expands and how values
are packed. Masks are given as pairs of a flag and a generator, where True means that
the mask is added and False that it is subtracted.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from tff_secagg.crypto import packing
from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.compiled import kernels_for
from tff_secagg.crypto.prg import Prg, add_streams, fill_rows, new_seed

Packed = memoryview | Array  # Bytes, or a row of them for each vector.
# A place in a vector, the integers that go there, and the largest that they may be.
Stretch = tuple[slice, Array, int]

_LARGEST = {"i": 2**63 - 1, "u": 2**64 - 1}  # Read as unsigned, a negative is above.
# The shortest vector that is kept in a SplitRing. Changing it changes the wire format.
_WORTH_SPLITTING = 8192


class Ring:
    """Arithmetic modulo ``modulus`` on arrays of ``dtype``, in place.

    A vector lies along the last axis. All but the masks work on many vectors at once.

    Modulo a power of two the machine's own wrap-around does the arithmetic, and the
    bits above the ring's width hold garbage until ``reduce`` or ``pack`` drops them.

    Args:
        modulus: From 1 to 2⁶⁴.
        length: If the arrays are blocks of one long vector, that vector's length. It
            only decides whether compiled kernels do the work.
    """

    def __init__(self, modulus: int, length: int = 0) -> None:
        if not 1 <= modulus <= 2**64:
            raise ValueError(f"a modulus must be from 1 to 2**64, not {modulus}")
        self.modulus = modulus
        self.length = length
        self.width = (modulus - 1).bit_length()
        self.wraps = modulus == 1 << self.width  # Whether overflow does the reducing.
        self.dtype: np.dtype[Any] = np.dtype("<u4" if self.width <= 32 else "<u8")
        self._mask = self.dtype.type((1 << self.width) - 1)
        self._modulus = self.dtype.type(0 if self.wraps else modulus)
        self._has_spare_bit = self.width < 8 * self.dtype.itemsize

    def empty(self, count: int, *rows: int) -> Array:
        """Return room for ``count`` elements, or for so many rows of them."""
        return np.empty((*rows, count), self.dtype)

    def store(self, out: Array, where: slice, values: Array, largest: int) -> None:
        """Put integers from 0 to ``largest`` into a part of ``out``."""
        if not self.wraps and largest >= self.modulus:
            values = remainder(values, self.modulus)
        out[..., where] = values

    def random(self, count: int) -> Array:
        """Return exactly uniform, reduced elements from fresh OS entropy."""
        out = self.empty(count)
        self.sample(Prg(new_seed()), out)
        return self.reduce(out)

    def sample(self, prg: Prg, out: Array) -> None:
        """Fill ``out`` with exactly uniform elements, by rejection where needed."""
        prg.fill(out)
        if self.wraps:
            return
        out &= self._mask
        rejected = np.flatnonzero(out >= self._modulus)
        while len(rejected):
            again = np.empty(len(rejected), self.dtype)
            prg.fill(again)
            again &= self._mask
            out[rejected] = again
            rejected = rejected[again >= self._modulus]

    def sample_rows(self, prgs: Sequence[Prg], out: Array) -> None:
        """Do ``sample`` for each generator and its row."""
        if self.wraps:
            fill_rows(prgs, out)
            return
        for prg, row in zip(prgs, out, strict=True):
            self.sample(prg, row)

    def apply_masks(self, total: Array, masks: Sequence[tuple[bool, Prg]]) -> None:
        """Add or subtract a sample from each generator, as its flag says."""
        if self.wraps and total.dtype == self.dtype:
            add_streams(total, masks, self.length)
            return
        mask = np.empty_like(total)
        for added, prg in masks:
            self.sample(prg, mask)
            if added:
                self.add(total, mask)
            else:
                self.subtract(total, mask)

    def add(self, total: Array, values: Array) -> None:
        """Add ``values`` to ``total``, in place."""
        if self.wraps:
            total += values
        elif kernels := kernels_for(total, values, part_of=self.length):
            kernels.combine(total, values, self._modulus, True)
        elif self._has_spare_bit:
            total += values
            # Where the sum is below the modulus, this difference wraps and is huge.
            np.minimum(total, total - self._modulus, out=total)
        else:
            self.subtract(total, self._modulus - values)  # Adding could overflow.

    def subtract(self, total: Array, values: Array) -> None:
        """Subtract ``values`` from ``total``, in place."""
        if self.wraps:
            total -= values
        elif kernels := kernels_for(total, values, part_of=self.length):
            kernels.combine(total, values, self._modulus, False)
        elif self._has_spare_bit:
            total -= values
            np.minimum(total, total + self._modulus, out=total)
        else:
            borrowed = (total < values).astype(self.dtype)
            borrowed *= self._modulus
            total -= values
            total += borrowed

    def reduce(self, values: Array) -> Array:
        """Return the results of this ring's operations as integers in its range."""
        if self.wraps:
            values &= self._mask
        return values

    def packed_bits(self, count: int) -> int:
        return count * self.width

    def pack(self, values: Array) -> list[Array]:
        """Return buffers that, joined, hold one vector."""
        out = np.empty((self.packed_bits(self._count(values)) + 7) // 8, np.uint8)
        self.pack_into(values, out)
        return [out]

    def _count(self, values: Array) -> int:
        return len(values)

    def pack_into(self, values: Array, out: Array) -> None:
        """Overwrite the bytes ``out``, which must be just enough."""
        packing.pack(values, self.width, out, self.length)

    def unpack(self, data: Packed, out: Array) -> None:
        """Fill ``out`` with the numbers in ``data``, be they in the ring or not."""
        out.fill(0)
        self.add_packed(out, data)

    def add_packed(self, total: Array, data: Packed) -> None:
        """Add the packed numbers in ``data`` to ``total``, with no reduction."""
        packing.add_packed(total, np.asarray(data), self.width, self.length)


class SplitRing(Ring):
    """Widths of 33 to 48 bits, kept as all the low 32 bits, then all the high ones.

    Compared with 64-bit lanes it takes up to 3/8 less keystream, and little packing.
    """

    WIDTHS = range(33, 49)

    def __init__(self, width: int, length: int = 0) -> None:
        super().__init__(2**width, length)
        self._high = np.dtype("<u1" if width <= 40 else "<u2")
        self._bytes = 4 + self._high.itemsize

    def _count(self, values: Array) -> int:
        return int(values.shape[-1]) // self._bytes

    def _halves(self, values: Array) -> tuple[Array, Array]:
        cut = 4 * self._count(values)
        return values[..., :cut].view("<u4"), values[..., cut:].view(self._high)

    def empty(self, count: int, *rows: int) -> Array:
        return np.empty((*rows, count * self._bytes), np.uint8)

    def store(self, out: Array, where: slice, values: Array, largest: int) -> None:
        low, high = self._halves(out)
        low, high = low[..., where], high[..., where]
        if largest < 2**32 or values.itemsize <= 4:
            low[...], high[...] = values, 0
        elif kernels := kernels_for(values, low, part_of=self.length):
            kernels.split(values, low, high)
        else:
            low[...], high[...] = values, values >> 32

    def add(self, total: Array, values: Array) -> None:
        self._combine(*self._halves(total), *self._halves(values), added=True)

    def subtract(self, total: Array, values: Array) -> None:
        self._combine(*self._halves(total), *self._halves(values), added=False)

    def reduce(self, values: Array) -> Array:
        low, high = self._halves(values)
        joined = high.astype(self.dtype)
        joined <<= np.uint64(32)
        joined |= low
        return super().reduce(joined)

    def pack_into(self, values: Array, out: Array) -> None:
        cut = 4 * self._count(values)
        out[..., :cut] = values[..., :cut]
        packing.pack(
            self._halves(values)[1], self.width - 32, out[..., cut:], self.length
        )

    def pack_minus(self, runs: Sequence[Stretch], mask: Array, out: Array) -> bool:
        """Pack runs of integers minus a mask in one pass, and use up the mask.

        It does what ``store``, ``subtract`` and ``pack_into`` would. It returns whether
        every integer was from 0 to its run's largest.
        """
        low, high = self._halves(mask)
        out_low, fits = out[: low.nbytes].view("<u4"), True
        for where, values, largest in runs:
            parts = low[where], high[where], out_low[where]
            if kernels := kernels_for(low, values, part_of=self.length):
                limit = np.uint64(min(largest, _LARGEST[values.dtype.kind]))
                fits &= kernels.split_minus(values, limit, *parts)
            else:
                fits &= all_within(values, largest)
                self.store(own := self.empty(len(values)), slice(None), values, largest)
                own_low, own_high = self._halves(own)
                self._combine(own_low, own_high, parts[0], parts[1], added=False)
                out_low[where], high[where] = own_low, own_high
        packing.pack(high, self.width - 32, out[low.nbytes :], self.length)
        return fits

    def add_packed(self, total: Array, data: Packed) -> None:
        (low, high), cut = self._halves(total), 4 * self._count(total)
        packed = np.asarray(data)
        self._combine(low, high, packed[..., :cut].view("<u4"), None, added=True)
        packing.add_packed(high, packed[..., cut:], self.width - 32, self.length)

    def _combine(
        self,
        low: Array,
        high: Array,
        other_low: Array,
        other_high: Array | None,
        added: bool,
    ) -> None:
        """Add split numbers, or subtract if not ``added``. None stands for zeros."""
        if kernels := kernels_for(low, other_low, part_of=self.length):
            kernels.combine_split(low, high, other_low, other_high, added)
        elif added:
            low += other_low
            high += low < other_low  # The carry.
            if other_high is not None:
                high += other_high
        else:
            high -= low < other_low  # The borrow.
            low -= other_low
            if other_high is not None:
                high -= other_high


def fastest_ring(modulus: int, count: int) -> Ring:
    """Return the ring in which to keep ``count`` elements."""
    ring = Ring(modulus, count)
    if ring.wraps and ring.width in SplitRing.WIDTHS and count >= _WORTH_SPLITTING:
        return SplitRing(ring.width, count)
    return ring


class MixedRing(Ring):
    """A short vector whose every element has a power-of-two modulus of its own.

    It lets a stage's many scalars share each NumPy call yet keep their own widths.
    """

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(2**64)
        masks = np.array([(1 << width) - 1 for width in widths], self.dtype)
        self._mask = cast(np.uint64, masks)  # NumPy takes one for each element alike.
        self._kept = np.flatnonzero(np.arange(64) < np.array(widths)[:, None])

    def packed_bits(self, count: int) -> int:
        return len(self._kept)

    def pack_into(self, values: Array, out: Array) -> None:
        bits = np.unpackbits(values.view(np.uint8), axis=-1, bitorder="little")
        out[...] = np.packbits(bits.take(self._kept, axis=-1), axis=-1)

    def add_packed(self, total: Array, data: Packed) -> None:
        bits = np.zeros((*total.shape[:-1], 64 * total.shape[-1]), np.uint8)
        kept = np.unpackbits(np.asarray(data), axis=-1, count=len(self._kept))
        bits[..., self._kept] = kept
        total += np.packbits(bits, axis=-1, bitorder="little").view(self.dtype)


def all_within(values: Array, largest: int) -> bool:
    """Return whether one or more integers all lie from 0 to ``largest``."""
    if values.dtype.kind == "i":
        # Read as unsigned, a negative number is huge: one pass checks both ends.
        largest = min(largest, (1 << 8 * values.itemsize - 1) - 1)
        values = values.view(values.dtype.str.replace("i", "u"))
    return int(values.max()) <= largest


def remainder(values: Array, modulus: int) -> Array:
    """Return integers of any type and sign modulo ``modulus``, as ``uint64``."""
    if modulus & (modulus - 1) == 0:
        return values.astype(np.uint64) & np.uint64(modulus - 1)
    if values.dtype.kind == "i" and modulus < 2**63:
        return np.mod(values.astype(np.int64), modulus).view(np.uint64)
    wide = values.astype(np.uint64, copy=False)
    if values.dtype.kind == "i":
        return np.where(values < 0, wide + np.uint64(modulus), wide)
    return unsigned_remainder(wide, modulus)


def unsigned_remainder(values: Array, modulus: int) -> Array:
    """Return ``values % modulus`` in their own type, which must hold the modulus."""
    # NumPy divides by a scalar several times faster than it takes a remainder.
    divisor = values.dtype.type(modulus)
    multiples = values // divisor
    multiples *= divisor
    return np.asarray(np.subtract(values, multiples, out=multiples))


def from_residues(residues: Sequence[Array], moduli: Sequence[int]) -> Array:
    """Return the numbers with these residues modulo coprime ``moduli``.

    This is the Chinese remainder theorem, applied one modulus at a time.
    The result is ``uint64`` if all of them fit, and holds Python integers otherwise.
    """
    total, product = residues[0].astype(np.uint64, copy=len(moduli) > 1), moduli[0]
    for residue, modulus in zip(residues[1:], moduli[1:], strict=True):
        inverse = pow(product, -1, modulus)
        step = residue.astype(np.uint64)
        if modulus < 2**32 and product * modulus <= 2**64:
            step += np.uint64(modulus) - remainder(total, modulus)
            step = remainder(remainder(step, modulus) * np.uint64(inverse), modulus)
            total += step * np.uint64(product)
        else:
            total = total.astype(object)
            total += (step.astype(object) - total) * inverse % modulus * product
        product *= modulus
    if total.dtype == object and total.max(initial=0) < 2**64:
        return total.astype(np.uint64)
    return total
