"""Dot products of a vector with random ones of −1, 0 and 1: most of a proof's work.

The norm circuit proves Σy² only modulo q, so a huge y could wrap round and pass. But
the dot product of a huge y with a random vector is large at least half of the time, so
a hundred small ones rule that out.

A kernel takes seven random vectors at a time. It adds each element of y to one of 3⁷
*buckets*, chosen by its seven entries, and the seven dot products then follow from the
buckets alone. Without numba, the vectors are written out and multiplied as floats.
"""

from __future__ import annotations

import functools
from types import ModuleType

import numpy as np

from tff_secagg.crypto import compiled, field
from tff_secagg.crypto.field import Elements
from tff_secagg.proofs.xof import Xof

# Row b has the four codes in byte b, and the entries that they stand for.
_CODES = (np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3
_ENTRIES = np.array([-1.0, 0, 0, 1])[_CODES]
_SHORT = 2**14  # Up to this length, all the checks' entries are written out at once.
_PIECE = 2**20  # So many 32-bit numbers add up exactly in a float64.
_BLOCK = 2**28  # So many 32-bit numbers add up to what `field.from_halves` takes.


def dot_products(vector: Elements, codes: Xof, checks: int) -> Elements:
    """Return z·vector in the field for each of ``checks`` random vectors z.

    Each z reads ⌈len(vector)/4⌉ bytes of ``codes``. A byte gives four entries, lowest
    two bits first: 0 stands for −1, 3 for 1, and the other two for 0.
    """
    if kernels := compiled.kernels():
        return _by_buckets(kernels, vector, codes, checks)
    if len(vector) <= _SHORT:
        return _written_out(vector, codes, checks)
    return np.concatenate([_in_pieces(vector, codes) for _ in range(checks)])


def _in_pieces(vector: Elements, codes: Xof) -> Elements:
    """Return one dot product, in pieces short enough for floats to add exactly."""
    pieces = (vector[start : start + _PIECE] for start in range(0, len(vector), _PIECE))
    return functools.reduce(field.add, (_written_out(one, codes, 1) for one in pieces))


def _written_out(vector: Elements, codes: Xof, checks: int) -> Elements:
    codes.fill(packed := np.empty(checks * -(-len(vector) // 4), np.uint8))
    entries = _ENTRIES.take(packed, axis=0).reshape(checks, -1)[:, : len(vector)]
    low, high = ((entries @ half).astype(np.int64) for half in field.halves(vector))
    return field.from_halves(low, high)


def _by_buckets(
    kernels: ModuleType, vector: Elements, codes: Xof, checks: int
) -> Elements:
    """Add up elements whose entries agree in a few checks, and then multiply."""
    group, gap = kernels.DIGITS, -len(vector) % 4
    padded = np.ascontiguousarray(vector)
    if gap:
        padded = np.concatenate([padded, np.zeros(gap, np.uint64)])
    buckets = np.zeros((3**group, 2), np.int64)
    packed = np.zeros((group, len(padded) // 4), np.uint8)
    blocks = range(0, len(padded), _BLOCK)
    halves = np.empty((len(blocks), -(-checks // group) * group, 2), np.int64)
    for first in range(0, checks, group):
        codes.fill(packed[: checks - first].ravel())
        for start, sums in zip(blocks, halves, strict=True):
            part = np.ascontiguousarray(packed[:, start // 4 : (start + _BLOCK) // 4])
            kernels.add_to_buckets(padded[start:], part, buckets)
            kernels.fold_buckets(buckets, sums[first : first + group])
    by_block = field.from_halves(halves[:, :checks, 0], halves[:, :checks, 1])
    return functools.reduce(field.add, by_block)
