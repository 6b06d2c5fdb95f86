"""Integers written in bits, so that whatever the bits are, each is in its range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto import field
from tff_secagg.crypto.field import Elements


def bits_for(maximum: int) -> int:
    """Return how many bits a value from 0 to ``maximum`` takes."""
    return max(maximum.bit_length(), 1)


class Ranges:
    """Values that each lie between 0 and a maximum of their own.

    The place values are 1, 2, 4 and so on, but the last is lowered until they add up
    to the maximum.
    """

    def __init__(self, maxima: Sequence[int]) -> None:
        widths = np.array([bits_for(maximum) for maximum in maxima], np.int64)
        self.maxima = np.array(maxima, np.uint64)
        self.bits = int(widths.sum())
        self._last = np.cumsum(widths) - 1
        self._first = self._last - widths + 1
        self._owner = np.repeat(np.arange(len(widths)), widths)
        self._shift = (np.arange(self.bits) - self._first[self._owner]).view(np.uint64)
        self._places = np.uint64(1) << self._shift
        self._lower_total = self._places[self._last] - np.uint64(1)
        self._places[self._last] = self.maxima - self._lower_total

    def encode(self, values: Elements) -> Elements:
        """Return the values' bits, lowest first.

        A value out of range goes whole into its first place. It then still decodes to
        itself, and only the check that bits are bits can catch it.
        """
        inside = values <= self.maxima
        top = inside & (values > self._lower_total)
        lower = (values - top * self._places[self._last]) * inside
        bits: Elements = (lower[self._owner] >> self._shift) & np.uint64(1)
        bits[self._last] = top
        # Under a maximum of 0, a 1 would pass for a bit and be counted as 0.
        bits[self._first[~inside]] = np.maximum(values[~inside], np.uint64(2))
        return bits

    def decode(self, bits: Elements) -> Elements:
        """Return the values. It is linear, so shares of bits give shares of them."""
        low, high = field.halves(field.multiply(bits, self._places))
        return field.from_halves(
            np.add.reduceat(low, self._first), np.add.reduceat(high, self._first)
        )
