"""How the bits of an upload are spent: on a ring's width, and a number of elements.

A narrow ring needs a coarse step, and so adds rounding error. A wide one leaves bits
for fewer elements, and so adds sampling error. Each sum predicts its own error, and
takes the best of `candidates`.
"""

from __future__ import annotations

import dataclasses
import math

import scipy.special
import tensorflow as tf

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.tensors import Tensor, Type
from tff_secagg.aggregators.modular.rotation import Rotation
from tff_secagg.errors import InputError
from tff_secagg.support import checks

MAX_BITS = 32
# From here up all elements are sent unless the cohort is large, so bits come whole.
WHOLE_BITS = 8
# The next total may be this many times as long as the last, at the least.
HEADROOM = 1.5
# The variance that rounding adds to an element, in steps², if it is not small.
ROUNDING_VARIANCE = 1 / 6
# The chance that some element of a total wraps, if the total is as long as allowed for.
_WRAP_CHANCE = 1e-3
# About what an upload takes beside the vector: checks, counts, headers and a seed.
_OTHER_BITS = 8 * 305
_WINDOW_MULTIPLE, _SHORTEST_WINDOW = 8, 32


@dataclasses.dataclass(frozen=True)
class Ring:
    """The elements that ``rotation`` sends, each summed modulo ``2**bits``."""

    rotation: Rotation
    bits: int

    @classmethod
    def for_all(cls, size: int, bits: int) -> Ring:
        """Return the ring in which every element is sent."""
        return cls(Rotation.whole(size), bits)

    @property
    def room(self) -> float:
        """The largest standard deviation of a total's elements that fits, in steps."""
        deviations = -scipy.special.ndtri(_WRAP_CHANCE / (2 * self.rotation.sent))
        return float((2 ** (self.bits - 1) - 1) / deviations)


def wire_bits_or_none(given: float | None, **others: bool) -> float | None:
    """Check ``wire_bits``. ``others`` says which rival arguments were given too."""
    if given is None:
        return None
    for name, is_given in others.items():
        if is_given:
            raise InputError(f"wire_bits chooses the encoding, so leave {name} out.")
    wire_bits = checks.within("wire_bits", given, 0.001, MAX_BITS)
    if wire_bits > WHOLE_BITS and wire_bits % 1:
        raise InputError(
            f"Above {WHOLE_BITS}, wire_bits must be a whole number, but it is {given}."
        )
    return wire_bits


def size_of(value_type: Type) -> int:
    """Return the number of values, if a modular sum can take them."""
    shapes = tensors.shapes(value_type)
    if not all(shape.is_fully_defined() for shape in shapes):
        raise InputError(
            "wire_bits and distributed noise are sized by the number of values, so "
            f"every shape must be known, but the type is {value_type}."
        )
    size: int = sum(shape.num_elements() for shape in shapes)
    if not size or any(dtype.is_integer for dtype in tensors.dtypes(value_type)):
        raise InputError(
            "wire_bits and distributed noise need floats, and only floats, but the "
            f"type is {value_type}."
        )
    return size


def candidates(size: int, wire_bits: float) -> list[Ring]:
    """Return the rings in which so many values take ``wire_bits`` each."""
    # Where the other things are most of an upload, sending less would not help.
    budget = max(size * wire_bits - _OTHER_BITS, min(size * wire_bits, _OTHER_BITS))
    rings = []
    for bits in range(max(math.ceil(wire_bits), 2), MAX_BITS + 1):
        ring = Ring.for_all(size, bits)
        sent = round(budget / bits / _WINDOW_MULTIPLE) * _WINDOW_MULTIPLE
        sent = max(sent, _SHORTEST_WINDOW)
        if bits > wire_bits and sent < size:
            ring = Ring(Rotation.with_window(size, sent), bits)
        rings.append(ring)
        if sent == _SHORTEST_WINDOW and bits >= 2 * WHOLE_BITS:
            break  # Wider rings could not send fewer, and would only take more bits.
    return rings


def followed(previous: Tensor, wanted: Tensor, wrapped: Tensor) -> Tensor:
    """Return the next of a size that follows the totals: up at once, and down slowly.

    After a wrap, ``wanted`` rests on a few elements, so it gets a margin.
    """
    halfway = tf.clip_by_value(tf.sqrt(previous * wanted), wanted, 3 * wanted)
    return tf.where(wrapped, tf.maximum(1.5 * wanted, 2 * previous), halfway)
