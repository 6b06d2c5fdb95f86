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
    fraction, whole = np.modf(np.abs(values))
    sizes = np.stack([np.rint(fraction * _UNIT), whole], 1).astype(np.uint64)
    return _negated_where(values < 0, sizes.view(np.int64))


def to_floats(numbers: Array) -> Array:
    # By way of the magnitude, or a small negative number would lose its digits.
    negative = numbers[:, 1] < 0
    sizes = _negated_where(negative, numbers)
    floats: Array = np.where(negative, -1, 1) * (sizes[:, 1] + _fraction(sizes) / _UNIT)
    return floats


def _fraction(numbers: Array) -> Array:
    return numbers[:, 0].view(np.uint64)


def _negated_where(negative: Array, numbers: Array) -> Array:
    return np.where(
        negative[:, None], subtract(np.zeros_like(numbers), numbers), numbers
    )
