"""Fixed-point numbers of 128 bits, in which shares keep a float32 model as it is.

An array has a row for each number: its fraction in units of 2⁻⁶⁴, and its whole part.
Together they are one integer in two's complement, so sums wrap modulo 2¹²⁸.
"""

from __future__ import annotations

import numpy as np

from tff_secagg.sharefiles.models import Array

LIMIT = 2**42  # The sum of 2²⁰ such magnitudes fits in the whole part.
_UNIT = 2.0**64


def add(one: Array, other: Array) -> Array:
    """Return the sums, carrying from the fraction into the whole part."""
    total: Array = one + other
    total[:, 1] += _fraction(total) < _fraction(one)
    return total


def subtract(one: Array, other: Array) -> Array:
    """Return the differences, borrowing from the whole part."""
    difference: Array = one - other
    difference[:, 1] -= _fraction(one) < _fraction(other)
    return difference


def from_floats(values: Array) -> Array:
    magnitudes = np.abs(values)
    whole = np.floor(magnitudes)
    sizes = np.empty((len(values), 2), np.uint64)
    sizes[:, 0], sizes[:, 1] = np.rint((magnitudes - whole) * _UNIT), whole
    return _negated_where(values < 0, sizes.view(np.int64))


def to_floats(numbers: Array) -> Array:
    # By way of the magnitude, or a small negative number would lose its digits.
    negative = numbers[:, 1] < 0
    sizes = _negated_where(negative, numbers)
    floats: Array = np.copysign(sizes[:, 1] + _fraction(sizes) / _UNIT, numbers[:, 1])
    return floats


def _fraction(numbers: Array) -> Array:
    return numbers[:, 0].view(np.uint64)


def _negated_where(negative: Array, numbers: Array) -> Array:
    # With every bit set, this is −1. Flipping all bits and subtracting −1 negates.
    flips = np.repeat(-negative.astype(np.int64), 2).reshape(numbers.shape)
    return subtract(numbers ^ flips, flips)
