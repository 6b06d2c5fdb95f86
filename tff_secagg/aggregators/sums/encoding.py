"""Numbers to non-negative integers that can be summed securely, and back.

A secure sum takes only integers from zero to a stated maximum. `to_integers` is the one
encoder of floats, for every sum in this package: it multiplies by a factor, rounds, and
adds an offset that makes the result non-negative. `from_integers` takes the offsets of
all clients off the total. The sums differ only in their factor, rounding and offset.

`FloatCode` chooses those from a range and a number of bits. TFF's sums end at int64, so
a code of more than `LANE_BITS` is sent as several digits. The separate sums of the
digits would show the server their carries, which say more than the total does. So each
client moves a random amount, the carry mask, from each digit to the next. That leaves
the total exact.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tff_secagg.aggregators.compose import noise, tensors
from tff_secagg.aggregators.compose.tensors import Tensor, double
from tff_secagg.errors import InputError

# The widest integer that a client sends for a float: 2**19 of them fit an int64.
LANE_BITS = 44
# A wider code is sent as a high digit, and low digits that leave room for the mask.
_HIGH_BITS = LANE_BITS - 1
_MASK_BITS = 12
_DIGIT_BITS = LANE_BITS - _MASK_BITS
MAX_BITS = _HIGH_BITS + _DIGIT_BITS  # Of a width that users give.
# From this width up, a bit is spent on making the step a power of two, so that whole
# numbers and binary fractions come through exactly.
_BINARY_STEP_BITS = 22
# Adding this constant rounds a float64 to a whole number, which ends up in the sum's
# lowest bits. That is one pass over the tensor, where rounding and casting take two.
_ROUNDER = np.float64(1.5 * 2**52)


class Rounding(enum.Enum):
    """How a number of steps becomes a whole number."""

    NEAREST = "nearest"
    STOCHASTIC = "stochastic"
    TOWARDS_ZERO = "towards_zero"

    @classmethod
    def named(cls, name: str) -> Rounding:
        modes = [mode.value for mode in cls]
        if name not in modes:
            raise InputError(f"rounding must be one of {modes}, but is {name!r}.")
        return cls(name)

    def __call__(self, tensor: Tensor) -> Tensor:
        """Round float64 to whole numbers, which stay float64."""
        if self is Rounding.NEAREST:
            return tf.math.rint(tensor)
        if self is Rounding.STOCHASTIC:
            return noise.round_stochastically(tensor)
        return tf.sign(tensor) * tf.floor(tf.abs(tensor))


def to_integers(
    tensor: Tensor, factor: Tensor, rounding: Rounding, offset: Tensor | int = 0
) -> Tensor:
    """Return ``tensor * factor``, rounded, plus ``offset``, as int64.

    The executor's fused encoding turns these few elementwise ops into a single pass.
    """
    steps = tensors.times(tensor, factor)
    if rounding is Rounding.NEAREST:
        shifted = tf.bitcast(steps + _ROUNDER, tf.int64)
        return shifted + (offset - int(_ROUNDER.view(np.int64)))
    if rounding is Rounding.STOCHASTIC:
        steps = rounding(steps)
    return tf.cast(steps, tf.int64) + offset  # The cast rounds towards zero.


def from_integers(total: Tensor, clients: Tensor, offset: Tensor | int) -> Tensor:
    """Return the sum of so many clients' integers without their offsets, as float64."""
    return double(total - clients * offset)


def bits_of_digits(count: int) -> int:
    """Return the widest code that is sent as so many integers."""
    return _HIGH_BITS + (count - 1) * _DIGIT_BITS


def _low_digits(bits: int) -> list[int]:
    """Return the bits of each digit after the high one."""
    if bits <= LANE_BITS:
        return []
    whole, rest = divmod(bits - _HIGH_BITS, _DIGIT_BITS)
    digits = [_DIGIT_BITS] * whole
    if rest:
        digits.append(rest)
    return digits


def float_maxima(bits: int) -> list[int]:
    """Return the largest value of each integer that `FloatCode` makes of a float."""
    widths = [digit + _MASK_BITS for digit in _low_digits(bits)]
    return [2**width - 1 for width in (min(bits, LANE_BITS), *widths)]


def tight_maxima(bits: int, lower: float, upper: float) -> list[int]:
    """Like `float_maxima`, less the codes that only a cheater would send."""
    widest, *low = float_maxima(bits)
    lower, upper = min(lower, 0), max(upper, 0)
    high_bits, largest_mask = bits, 0
    if low:
        high_bits, largest_mask = _HIGH_BITS, 2**_MASK_BITS
    # The step of `FloatCode`'s first integer, worked out before any graph exists.
    step = max(upper - lower, 1e-200) / (2**high_bits - 2) * (1 + 2**-49)
    if bits >= _BINARY_STEP_BITS:
        fraction, exponent = math.frexp(step)
        if fraction != 0.5:  # It is not a power of two yet.
            step = math.ldexp(1, exponent)
    top = math.ceil(upper / step) - math.floor(lower / step) + 1
    return [min(top + largest_mask, widest), *low]


class FloatCode:
    """Multiples of one step, covering zero and the range from lower to upper."""

    def __init__(self, lower: Tensor, upper: Tensor, bits: int) -> None:
        self._digits = _low_digits(bits)
        high_bits = bits - sum(self._digits)
        lower = tf.minimum(double(lower), 0)
        span = tf.maximum(tf.maximum(double(upper), 0) - lower, double(1e-200))
        # Making zero a level shifts the grid, which costs one level. The last factor
        # keeps float64's own rounding from taking a value past the end.
        step = span / (2**high_bits - 2) * (1 + 2**-49)
        if bits >= _BINARY_STEP_BITS:
            step = _next_power_of_two(step)
        self._offset = tf.cast(-tf.floor(lower / step), tf.int64)
        self.step = step / 2.0 ** sum(self._digits)

    def encode(
        self, tensor: Tensor, factor: Tensor, rounding: Rounding
    ) -> list[Tensor]:
        """Encode ``tensor * factor``, which must be in the range."""
        if not self._digits:
            return [to_integers(tensor, factor / self.step, rounding, self._offset)]
        # From the top down. Each digit is rounded, so the rest may have either sign.
        rest = rounding(tensors.times(tensor, factor / self.step))
        # One draw for all digits, since each call of the sampler has a fixed cost.
        shape = tf.concat([[len(self._digits)], tf.shape(rest)], 0)
        masks = tf.unstack(noise.integers(shape, 2**_MASK_BITS - 1), len(self._digits))
        added, integers = self._offset, []
        for at, (bits, mask) in enumerate(zip(self._digits, masks, strict=True)):
            unit = 2.0 ** sum(self._digits[at:])
            digit = tf.math.rint(rest * (1 / unit))
            rest -= digit * unit
            integers.append(tf.cast(digit, tf.int64) + (added + 2**_MASK_BITS) - mask)
            added = mask * 2**bits + 2 ** (bits - 1)
        return [*integers, tf.cast(rest, tf.int64) + added]

    def decode(self, totals: Sequence[Tensor], clients: Tensor) -> Tensor:
        """Return the sum of so many clients' values, as float64."""
        if not self._digits:
            return from_integers(totals[0], clients, self._offset) * self.step
        # From the bottom up. Carrying in integers leaves no trace of the mask, and
        # leaves each digit too small to cancel the one above it.
        carry, lower_digits, unit = None, [], 1.0
        for total, bits in zip(totals[:0:-1], self._digits[::-1], strict=True):
            digit = total - clients * 2 ** (bits - 1)
            if carry is not None:
                digit += carry
            above = (digit + 2 ** (bits - 1)) // 2**bits
            lower_digits.append(double(digit - above * 2**bits) * unit)
            carry, unit = above - clients * 2**_MASK_BITS, unit * 2**bits
        high = totals[0] - clients * self._offset
        return (sum(lower_digits) + double(high + carry) * unit) * self.step


def _next_power_of_two(value: Tensor) -> Tensor:
    fraction = 2**52 - 1  # The bits of a float64 below its exponent.
    raised = tf.bitcast(value, tf.int64) + fraction
    return tf.bitcast(tf.bitwise.bitwise_and(raised, ~fraction), tf.float64)


@dataclasses.dataclass(frozen=True)
class IntegerCode:
    """Integers from lower to upper, and zero, exactly."""

    lower: int
    upper: int

    @property
    def _offset(self) -> int:
        return -min(self.lower, 0)

    @property
    def maximum(self) -> int:
        return max(self.upper, 1) + self._offset

    def encode(self, tensor: Tensor, present: Tensor) -> list[Tensor]:
        """Encode the tensor, held to the range, or zeros if it is not ``present``."""
        held = tf.clip_by_value(as_int64(tensor), self.lower, self.upper)
        return [held * tf.cast(present, tf.int64) + self._offset]

    def decode(self, totals: Sequence[Tensor], clients: Tensor) -> Tensor:
        return tensors.checked(
            totals[0] - clients * self._offset,
            clients <= (2**63 - 1) // max(self._offset, 1),
            "So many clients' integers may not fit an int64. Lower their bound.",
        )


def as_int64(tensor: Tensor) -> Tensor:
    """Cast an integer tensor; a uint64 that is too large becomes the largest int64."""
    signed = tf.cast(tensor, tf.int64)
    if tensor.dtype != tf.uint64:
        return signed
    return tf.where(signed < 0, tf.constant(tf.int64.max, tf.int64), signed)


def narrow_total(total: Tensor, dtype: tf.DType) -> Tensor:
    """Give a sum its values' dtype. One that does not fit fails the round."""
    narrow = tf.cast(total, dtype)
    if dtype == total.dtype:
        return narrow
    if dtype.is_floating:
        fits = tf.math.is_finite(narrow)
    else:
        fits = (total >= int(dtype.min)) & (total <= min(int(dtype.max), tf.int64.max))
    wider = total.dtype.name
    error = InputError(
        f"The sum does not fit {dtype.name}. Cast the values to {wider} first."
    )
    return tensors.refused_if(~tf.reduce_all(fits), error, narrow)
