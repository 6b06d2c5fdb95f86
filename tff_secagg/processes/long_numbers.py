"""Exact sums and products of float64 numbers, as vectors of digits in TensorFlow.

A variance is the small difference of two large sums, so no fixed number of bits is
enough for every range. A long number has as many digits as its range needs. They are
int64 in base 2¹⁶, lowest first, and may be negative.

Because a digit has far more room than it needs, long numbers can be added digit by
digit, which is all that a secure sum can do. The carries are settled afterwards.
"""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import tensorflow as tf

from tff_secagg.aggregators.compose import noise

_DIGIT_BITS = 16
_BASE = 2**_DIGIT_BITS
# Bits kept below 1, or below the largest number if that is smaller.
_FRACTION_BITS = 160
# Digits for the factor by which two counts of up to 2⁵⁶ lengthen a product.
_COUNT_DIGITS = 8
_MASK_BITS = 26  # Of the random amounts that hide a sum's carries.
# `with_masked_carries` gives digits of at most this many bits.
SENT_BITS = _DIGIT_BITS + _MASK_BITS + 1


@dataclasses.dataclass(frozen=True)
class LongFormat:
    """Long numbers with room for the squares of floats, times counts.

    Attributes:
        unit: A float becomes a whole multiple of ``2**unit``.
        length: How many digits each number has.
    """

    unit: int
    length: int

    @classmethod
    def up_to(cls, largest: float) -> LongFormat:
        """Return the format for floats of up to this size."""
        _, top = math.frexp(largest)
        unit = min(top, 0) - _FRACTION_BITS
        return cls(unit, 2 * math.ceil((top + 1 - unit) / _DIGIT_BITS) + _COUNT_DIGITS)

    def of_float(self, number: tf.Tensor) -> tf.Tensor:
        """Return a float64 in units, rounded towards zero."""
        bits = tf.bitcast(tf.abs(number), tf.int64)
        biased = tf.maximum(bits // 2**52, 1)
        # By IEEE 754, the number's size is mantissa * 2**(biased - 1075).
        mantissa = tf.cast(bits - (biased - 1) * 2**52, tf.float64)
        shifts = biased - 1075 - self.unit - _DIGIT_BITS * np.arange(self.length)
        # A shift beyond these ends gives a digit of zero, as the ends do.
        shifted = mantissa * _two_to(tf.clip_by_value(shifts, -64, _DIGIT_BITS))
        return tf.cast(tf.sign(number) * (tf.floor(shifted) % _BASE), tf.int64)

    def of_count(self, count: tf.Tensor) -> tf.Tensor:
        """Return an int64 as it is, not in units."""
        return carried(tf.pad([count], [(0, self.length - 1)]))

    def to_float(self, digits: tf.Tensor, power: int, divisor: tf.Tensor) -> tf.Tensor:
        """Return a number that is in units to this power, divided, as a float64."""
        digits = _canonical(digits)
        places = _DIGIT_BITS * np.arange(self.length)
        top = tf.reduce_max(places * tf.cast(tf.not_equal(digits, 0), tf.int64))
        scales = _two_to(tf.clip_by_value(places - top, -1000, 0))
        leading = tf.reduce_sum(tf.cast(digits, tf.float64) * scales) / divisor
        # The power of two may be beyond a float64 when the result is not.
        exponent = top + power * self.unit
        return leading * _two_to(exponent // 2) * _two_to(exponent - exponent // 2)


def product(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Multiply two numbers whose digits are under 2²⁰, as carried ones are."""
    length = first.shape[0]
    places = np.add.outer(np.arange(length), np.arange(length))
    columns = tf.math.unsorted_segment_sum(first[:, None] * second, places, 2 * length)
    return carried(columns[:length])


def carried(digits: tf.Tensor) -> tf.Tensor:
    """Return the same number with digits no larger than 2¹⁵ + 1.

    A carry out of the top digit is dropped, as in two's complement.
    """
    for _ in range(64 // _DIGIT_BITS):  # Each pass shortens the carries by a digit.
        digits = _borrowed(digits, -_carries(digits))
    return digits


def _canonical(digits: tf.Tensor) -> tf.Tensor:
    """Carry digit by digit, so that equal numbers round to the very same float."""
    carry, settled = 0, []
    for digit in tf.unstack(digits):
        total = digit + carry
        carry = _carries(total)
        settled.append(total - _BASE * carry)
    return tf.stack(settled)


def _carries(digits: tf.Tensor) -> tf.Tensor:
    return (digits + _BASE // 2) // _BASE


def with_masked_carries(digits: tf.Tensor) -> tf.Tensor:
    """Return a carried number in random, positive digits, ready for a secure sum.

    The sums of the clients' own digits would show the carries, which say more than the
    total does. So each digit borrows a random amount from the one above. That masks the
    carries statistically, and leaves the number as it was.
    """
    # Borrowing at least this much outweighs what a digit lends to the one below.
    least = 2 ** (_MASK_BITS - _DIGIT_BITS + 1)
    return _borrowed(digits, least + noise.integers(tf.shape(digits), 2**_MASK_BITS))


def _borrowed(digits: tf.Tensor, amounts: tf.Tensor) -> tf.Tensor:
    """Let each digit borrow from the one above, which leaves the number unchanged."""
    lent = tf.pad(amounts[:-1], [(1, 0)])
    return digits + _BASE * amounts - lent


def _two_to(exponents: tf.Tensor) -> tf.Tensor:
    """Return exact powers of two, held to those that a normal float64 has."""
    biased = tf.clip_by_value(exponents, -1022, 1023) + 1023
    return tf.bitcast(biased * 2**52, tf.float64)
