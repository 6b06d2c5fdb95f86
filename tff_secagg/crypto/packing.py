"""Packs n values of w bits into exactly ⌈n·w/8⌉ bytes.

The values are cut into planes rather than shifted together one by one: first their
low bytes, in little-endian planes of 8, 4, 2 or 1 bytes a value, then one plane for
each of the fewer than 8 bits that remain. When n is a multiple of 64 those last bits
go in planes of 4, 2 and 1 instead, each folded so that its rows share their bytes.

Widths that nearly fill a lane, such as 28 of 32 bits, have a faster way: the last
values are dealt out into the spare high bits of all the others.

A long vector is packed in two parts, so that the first is a multiple of 64.

Vectors lie along the last axis, so that many can be packed at once.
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
_LONG = 2048  # Part of the wire format.
_WORTH_A_KERNEL = 1024  # The few values after the cut are left to NumPy.


class _Side(NamedTuple):
    """Where some bits lie, among the values or among the packed bytes."""

    part: slice
    dtype: DType
    rows: int
    shifts: Array  # A column, with the place of the lowest bit in each row.
    is_shifted: bool

    def of(self, array: Array) -> Array:
        part = array[..., self.part].view(self.dtype)
        return part.reshape(*array.shape[:-1], self.rows, -1)


class _Move(NamedTuple):
    """Bits that go from the values to the bytes, or back."""

    values: _Side
    data: _Side
    mask: np.generic
    shares_bytes: bool  # With an earlier move.


class _Format(NamedTuple):
    """The moves, then the last ``bits`` of the values from ``start``, a plane each."""

    moves: Sequence[_Move]
    start: int
    offset: int
    bits: int


def pack(values: Array, width: int, out: Array, part_of: int = 0) -> None:
    """Fills the bytes ``out`` with the low ``width`` bits of each value."""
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
    """Adds packed values to ``total``. The bytes must be just enough."""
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
    bits: Array = given >> old.shifts if old.is_shifted else given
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
    cut = count - count % 64 if count > _LONG or not count % 64 else 0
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
