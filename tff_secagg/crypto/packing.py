"""Packs n values of w bits into exactly ⌈n·w/8⌉ bytes.

The values are cut into planes rather than shifted together one by one: first their
low bytes, in little-endian planes of 8, 4, 2 or 1 bytes a value, then one plane for
each of the fewer than 8 bits that remain. Every plane is a single NumPy copy.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BITS = (1 << np.arange(8, dtype=np.uint8))[:, None]
_SHIFTS = np.arange(8, dtype=np.uint8)[:, None]


def packed_size(count: int, width: int) -> int:
    """The number of bytes that ``count`` values of ``width`` bits take."""
    return (count * width + 7) // 8


@functools.cache
def _byte_planes(width: int) -> tuple[tuple[int, np.dtype[Any]], ...]:
    """The byte offset within a value, and the type, of each whole-byte plane."""
    planes, offset = [], 0
    for size in (8, 4, 2, 1):
        if (width // 8) & size:
            planes.append((offset, np.dtype(f"<u{size}")))
            offset += size
    return tuple(planes)


def _plane(values: Array, offset: int, dtype: np.dtype[Any]) -> Array:
    return np.ndarray(len(values), dtype, values, offset, (values.itemsize,))


def pack(values: Array, width: int) -> list[Array]:
    """Returns buffers that, joined, hold the low ``width`` bits of each value."""
    parts = [
        _plane(values, offset, dtype).copy() if offset else values.astype(dtype)
        for offset, dtype in _byte_planes(width)
    ]
    if width % 8:
        top = _plane(values, width // 8, _BITS.dtype).copy()
        parts.append(np.packbits(top & _BITS[: width % 8]))
    return parts


def unpack(data: memoryview, width: int, out: Array) -> None:
    """Fills ``out`` from ``data``, which holds ``packed_size`` bytes."""
    count, bits = len(out), width % 8
    if width < 8:
        out.fill(0)
    for offset, dtype in _byte_planes(width):
        plane = np.frombuffer(data, dtype, count, offset * count)
        # The lowest plane is widened, which clears the bytes above it.
        (_plane(out, offset, dtype) if offset else out)[:] = plane
    if bits:
        packed = np.frombuffer(data[width // 8 * count :], np.uint8)
        rows = np.unpackbits(packed, count=bits * count).reshape(bits, count)
        # A shift cannot carry a lone bit out of its byte, so shift eight at a time.
        words = rows.view(np.uint64) if count % 8 == 0 else rows
        words <<= _SHIFTS[:bits]
        top = np.bitwise_or.reduce(words).view(np.uint8)
        _plane(out, width // 8, top.dtype)[:] = top
