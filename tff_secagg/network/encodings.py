"""How ``secure_sum`` turns a client's array into segments, and their totals into one.

Protocols sum integers, so a float is sent as a whole number of *steps*. The step must
not depend on anyone's values, or it would give their size away.

Without a bound, the step is so fine that no float is rounded, and the number of steps
has over 300 bits. It is sent as its residues modulo several primes, each of which
follows from the total. Share files' wide numbers would not do here: no protocol carries
from one word into the next, and the separate sums of words say more than the total.
"""

from __future__ import annotations

import math
import typing
from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto import shamir
from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.ring import from_residues, remainder
from tff_secagg.errors import InputError
from tff_secagg.protocols import Segment
from tff_secagg.support import checks, limits

_NAME = "vector"
_DIGITS = 53  # Of a float64, in binary.
# The range of a float32, as powers of two.
_LOWEST, _HIGHEST = -149, 128
_EXACT_STEP = _LOWEST - (_DIGITS - 1)  # The last digit of the smallest such float64.
_BLOCK = 2**14  # So many values are Python integers at a time.


class Encoding(typing.Protocol):
    """The segments of a sum, and the way into and out of them."""

    segments: Sequence[Segment]

    def encode(self, client: int, vector: Array) -> list[Array]:
        """Return a client's tensor for each segment."""

    def decode(self, totals: Sequence[Array], contributors: int) -> Array:
        """Return the sum, given each segment's total."""


def is_float(vector: Array) -> bool:
    """Return whether these are floats of at most 64 bits, bfloat16 included."""
    return vector.dtype.kind in "fV" and np.can_cast(vector.dtype, np.float64)


class Integers:
    """Integers, sent as they are. The protocol checks their type and range."""

    def __init__(self, like: Array, max_input: int | None, modulus: int | None) -> None:
        self.segments: Sequence[Segment] = [
            Segment(_NAME, like.shape, max_input, modulus, clear_bytes=like.itemsize)
        ]

    def encode(self, client: int, vector: Array) -> list[Array]:
        return [vector]

    def decode(self, totals: Sequence[Array], contributors: int) -> Array:
        (total,) = totals
        if int(total.max(initial=0)) < 2**63:
            return total.astype(np.int64)
        return total


class ExactFloats:
    """Floats within the range of a float32. Only their sum is rounded, once."""

    def __init__(self, like: Array, clients: int) -> None:
        self._shape = like.shape
        most_steps = max(clients, 1) << (_HIGHEST - _EXACT_STEP)
        # Every protocol can sum modulo these, `Threshold` without showing carries.
        self._primes = shamir.primes_for(2 * most_steps, limits.SERVERS)
        shifts = range(_HIGHEST - _LOWEST)
        self._powers_of_two = {
            prime: np.array([pow(2, shift, prime) for shift in shifts], np.uint64)
            for prime in self._primes
        }
        self.segments: Sequence[Segment] = [
            Segment(
                f"{_NAME}[{index}]",
                like.shape,
                modulus=prime,
                hide_carries=True,
                clear_bytes=like.itemsize if index == 0 else 0,
            )
            for index, prime in enumerate(self._primes)
        ]

    def encode(self, client: int, vector: Array) -> list[Array]:
        fractions, exponents = np.frexp(_finite_floats(client, vector))
        # A value is its significand times 2**shift steps. Zero has the exponent 0.
        significands = np.ldexp(fractions, _DIGITS).astype(np.int64)
        shifts = exponents.astype(np.intp) - _DIGITS - _EXACT_STEP
        if (exponents > _HIGHEST).any():
            raise InputError(
                f"Client {client} has a value beyond ±3.4e38, the most that is summed "
                "exactly. Give max_input, a bound on every client's magnitudes."
            )
        if (shifts < 0).any():
            raise InputError(
                f"Client {client} has a value that is not 0 but nearer to it than "
                "1.4e-45, the least that is summed exactly. To round such values, "
                "convert them to float32, or give max_input, a bound on every client's "
                "magnitudes."
            )
        residues = []
        for prime, powers in self._powers_of_two.items():
            product = remainder(significands, prime) * powers[shifts]
            residue = remainder(product, prime).astype(np.uint32)
            residues.append(residue.reshape(self._shape))
        return residues

    def decode(self, totals: Sequence[Array], contributors: int) -> Array:
        modulus = math.prod(self._primes)
        residues = [total.ravel() for total in totals]
        floats = np.empty(math.prod(self._shape))
        for start in range(0, len(floats), _BLOCK):
            block = slice(start, start + _BLOCK)
            parts = [residue[block] for residue in residues]
            steps = from_residues(parts, self._primes).astype(object)
            steps[steps > modulus // 2] -= modulus
            floats[block] = _from_steps(steps, _EXACT_STEP)
        return floats.reshape(self._shape)


class BoundedFloats:
    """Floats within ±``max_input``, each rounded to 2⁻⁵² of that bound or better."""

    def __init__(self, like: Array, max_input: float) -> None:
        self._shape = like.shape
        self._bound = float(checks.within("max_input", max_input, 1e-300, 1e300))
        # The step is a power of two, so that whole numbers come through exactly.
        self._step = math.frexp(self._bound)[1] - (_DIGITS - 1)
        # A secure sum takes no negative numbers, so each client adds this.
        self._offset = math.ceil(math.ldexp(self._bound, -self._step))
        self.segments: Sequence[Segment] = [
            Segment(_NAME, like.shape, 2 * self._offset, clear_bytes=like.itemsize)
        ]

    def encode(self, client: int, vector: Array) -> list[Array]:
        floats = _finite_floats(client, vector)
        if (np.abs(floats) > self._bound).any():
            raise InputError(
                f"Client {client} has a value beyond ±{self._bound:g}. Clip it, or "
                "raise max_input."
            )
        steps = np.rint(np.ldexp(floats, -self._step)).astype(np.int64)
        return [(steps + self._offset).reshape(self._shape)]

    def decode(self, totals: Sequence[Array], contributors: int) -> Array:
        (total,) = totals
        steps = total.ravel().astype(object) - contributors * self._offset
        return _from_steps(steps, self._step).reshape(self._shape)


def _finite_floats(client: int, vector: Array) -> Array:
    """Return a client's values flat, as float64, unless that would change one."""
    flat = vector.ravel()
    if flat.dtype.kind in "biu":
        if max(-int(flat.min(initial=0)), int(flat.max(initial=0))) > 2**_DIGITS:
            raise InputError(
                f"Client {client} has an integer beyond ±2**53, which a sum of floats "
                "would round. Convert it to a float first."
            )
    elif not is_float(flat):
        raise InputError(
            f"Client {client} has a vector of {flat.dtype}, but this sum takes floats "
            "of at most 64 bits."
        )
    floats = flat.astype(np.float64, copy=False)
    if not np.isfinite(floats).all():
        raise InputError(
            f"Client {client} has a value that is NaN or infinite, which a secure sum "
            "cannot hold. Replace it, or leave the client out."
        )
    return floats


def _from_steps(steps: Array, exponent: int) -> Array:
    """Return Python integers times 2**exponent, each rounded to the nearest float64."""
    floats: Array = np.ldexp(steps.astype(np.float64), exponent)
    return floats
