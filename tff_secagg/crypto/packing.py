"""Packs n values of w bits into exactly ⌈n·w/8⌉ bytes.

Writing the values end to end would take a different shift for each, which NumPy cannot
do quickly. So they are cut into *planes* instead, where a plane holds the same bits of
every value, and is moved by one array operation. The layout is part of the wire format:

- First come the whole bytes, in little-endian planes of 8, 4, 2 or 1 bytes a value.
- Each of the fewer than 8 bits that remain then gets a plane of its own. When n is a
  multiple of 64, they go in planes of 4, 2 and 1 bits instead. Such a plane is
  *folded*: the vector is cut into 2, 4 or 8 rows, and one byte holds a column.
- A width that nearly fills its 32- or 64-bit *lane*, such as 28 of 32 bits, has a
  faster layout. The last values are *dealt out* into the others' spare high bits.
- A long vector is packed in two parts, so that the first is a multiple of 64.

`_format` describes a layout once, as a list of moves of bits. Packing runs the moves
one way, and unpacking the other. Vectors lie along the last axis, so that many can be
packed at once. ``part_of`` is as for ``kernels_for``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.compiled import kernels_for

DType = np.dtype[np.generic]

_BITS = (1 << np.arange(8, dtype=np.uint8))[:, None]
_LONG = 2048  # A longer vector is packed in two parts. Part of the wire format.
_WORTH_A_KERNEL = 1024  # The few values after the cut are left to NumPy.


class _Side(NamedTuple):
    """Where some bits lie, among the values or among the packed bytes."""

    part: slice
    dtype: DType
    rows: int
    shifts: Array  # A column, with the place of the lowest bit in each row.
    is_shifted: bool

    def of(self, array: Array) -> Array:
        """Return a view of this part of the array, cut into its rows."""
        part = array[..., self.part].view(self.dtype)
        return part.reshape(*array.shape[:-1], self.rows, -1)


class _Move(NamedTuple):
    """Bits that go from the values to the bytes, or back."""

    values: _Side
    data: _Side
    mask: np.generic
    shares_bytes: bool  # Whether an earlier move has written to the same bytes.


class _Format(NamedTuple):
    """A layout: its moves, and then the single-bit planes that they leave out.

    Those hold the top ``bits`` of the values from ``start`` on, from byte ``offset``.
    """

    moves: Sequence[_Move]
    start: int
    offset: int
    bits: int


def pack(values: Array, width: int, out: Array, part_of: int = 0) -> None:
    """Fill the bytes ``out`` with the low ``width`` bits of each value."""
    moves, start, offset, bits = _format(values.dtype, values.shape[-1], width)
    kernels = kernels_for(values, out, part_of=part_of)
    for move in moves:
        source, target = move.values.of(values), move.data.of(out)
        _move(
            kernels,
            move.mask,
            source,
            move.values,
            target,
            move.data,
            move.shares_bytes,
        )
    if bits:
        last = values[..., None, start:] >> values.dtype.type(width - bits)
        planes = last.astype(np.uint8) & _BITS[:bits]
        out[..., offset:] = np.packbits(planes.reshape(*out.shape[:-1], -1), axis=-1)


def add_packed(total: Array, data: Array, width: int, part_of: int = 0) -> None:
    """Add packed values to ``total``. The bytes must be just enough."""
    moves, start, offset, bits = _format(total.dtype, total.shape[-1], width)
    kernels = kernels_for(total, data, part_of=part_of)
    for move in moves:
        source, target = move.data.of(data), move.values.of(total)
        _move(kernels, move.mask, source, move.data, target, move.values, add=True)
    if bits:
        count = bits * (total.shape[-1] - start)
        planes = np.unpackbits(data[..., offset:], axis=-1, count=count)
        planes = planes.reshape(*data.shape[:-1], bits, -1) * _BITS[:bits]
        last = np.bitwise_or.reduce(planes, axis=-2).astype(total.dtype)
        last <<= total.dtype.type(width - bits)
        total[..., start:] += last


def _move(
    kernels: ModuleType | None,
    mask: np.generic,
    given: Array,
    old: _Side,
    out: Array,
    new: _Side,
    add: bool,
) -> None:
    """Copy, or add, the bits under ``mask`` from their old place to their new one."""
    if kernels and given.size >= _WORTH_A_KERNEL:
        kernels.move_bits(given, old.shifts, mask, new.shifts, out, add)
        return
    bits = given
    if old.is_shifted:
        bits = bits >> old.shifts
    if mask.item().bit_length() < 8 * min(given.itemsize, out.itemsize):
        bits = np.bitwise_and(bits, mask)
    if new.is_shifted:
        bits = np.left_shift(bits, new.shifts, dtype=mask.dtype, casting="unsafe")
    if old.rows > new.rows:
        bits = np.bitwise_or.reduce(bits, axis=-2, keepdims=True)
    if add:
        out += bits
    else:
        out[...] = bits


@functools.lru_cache(maxsize=1024)
def _format(lane: DType, count: int, width: int) -> _Format:
    cut = 0  # The values before it take the faster layouts.
    if count > _LONG or not count % 64:
        cut = count - count % 64
    spare, whole = 8 * lane.itemsize - width, width - width % 8
    if cut and 0 < spare < width and not width % spare:
        moves = _dealt(lane, cut, width)
    else:
        moves = _byte_planes(lane, slice(0, cut), width, 0)
        moves += _folded_planes(lane, cut, width)
    offset, rest = cut * width // 8, count - cut
    moves += _byte_planes(lane, slice(cut, count), width, offset)
    return _Format(moves, cut, offset + rest * whole // 8, width % 8 if rest else 0)


def _side(
    part: slice, dtype: DType, rows: int, shifts: Sequence[int], lane: DType
) -> _Side:
    return _Side(part, dtype, rows, np.array(shifts, lane)[:, None], any(shifts))


def _mask(lane: DType, bits: int) -> np.generic:
    return lane.type((1 << bits) - 1)


def _byte_planes(lane: DType, part: slice, width: int, offset: int) -> list[_Move]:
    moves, low, count = [], 0, part.stop - part.start
    for size in (8, 4, 2, 1):
        if count and (width // 8) & size:
            plane = slice(offset, offset + size * count)
            values = _side(part, lane, 1, [low], lane)
            data = _side(plane, np.dtype(f"<u{size}"), 1, [0], lane)
            moves.append(_Move(values, data, _mask(lane, 8 * size), False))
            low, offset = low + 8 * size, plane.stop
    return moves


def _folded_planes(lane: DType, count: int, width: int) -> list[_Move]:
    moves, low = [], width - width % 8
    for size in (4, 2, 1):
        if count and width & size:
            plane, rows = slice(count * low // 8, count * (low + size) // 8), 8 // size
            values = _side(slice(count), lane, rows, [low] * rows, lane)
            data = _side(plane, _BITS.dtype, 1, range(0, 8, size), lane)
            moves.append(_Move(values, data, _mask(lane, size), False))
            low += size
    return moves


def _dealt(lane: DType, count: int, width: int) -> list[_Move]:
    spare = 8 * lane.itemsize - width
    rows, hosts = width // spare, count * width // (8 * lane.itemsize)
    data = slice(hosts * lane.itemsize)
    own = _side(slice(hosts), lane, 1, [0], lane), _side(data, lane, 1, [0], lane)
    dealt = _side(slice(hosts, count), lane, 1, range(0, width, spare), lane)
    high = _side(data, lane, rows, [width] * rows, lane)
    return [
        _Move(*own, _mask(lane, width), False),
        _Move(dealt, high, _mask(lane, spare), True),
    ]
