"""Exact arithmetic on arrays modulo the prime q = 2⁶⁴ − 2³² + 1.

An element is a uint64 below q. Because 2⁶⁴ = 2³² − 1 and 2⁹⁶ = −1 in this field, a
wide product reduces with a few shifts and additions.

NumPy has no 128-bit integers. So a product is computed from its factors' 32-bit
*halves*, or in `matmul` from 16-bit *limbs*, and then put together by those two rules.
That takes dozens of passes, so kernels compute products however few there are.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from tff_secagg.crypto import compiled
from tff_secagg.crypto.compiled import kernels_for

Elements = NDArray[np.uint64]
Integers = NDArray[np.int64]

MODULUS = 2**64 - 2**32 + 1
ELEMENT_BYTES = 8
# A float64 holds every whole number below this one.
EXACT_FLOATS = 2**53

_Q = np.uint64(MODULUS)
_GENERATOR = 7
_TILE = 512  # So many rows or columns of limbs stay in the cache.
_LONGEST_PRODUCT = 2**26  # Beyond this, sums of products of limbs overflow an int64.


def elements(*values: int) -> Elements:
    """Return Python integers of any size or sign as elements."""
    return np.array([value % MODULUS for value in values], np.uint64)


def from_signed(values: Integers) -> Elements:
    """Return the elements that these integers are congruent to."""
    return _shift_upper_half(values.view(np.uint64), 2**63 - 1, MODULUS)


def to_signed(values: Elements) -> Integers:
    """Return the integer nearest to zero that each element is congruent to."""
    return _shift_upper_half(values, MODULUS // 2, 2**64 - MODULUS).view(np.int64)


def _shift_upper_half(values: Elements, above: int, by: int) -> Elements:
    if kernels := kernels_for(values):
        out = np.empty_like(values)
        kernels.shift_upper_half(values, np.uint64(above), np.uint64(by), out)
        return out
    return (values > np.uint64(above)) * np.uint64(by) + values


def subtract(left: Elements, right: Elements) -> Elements:
    """Return the differences."""
    result: Elements = (left < right) * _Q
    result += left
    result -= right
    return result


def add(left: Elements, right: Elements) -> Elements:
    """Return the sums."""
    return subtract(left, _Q - right)


def accumulate(total: Elements, values: Elements, added: bool = True) -> None:
    """Add a vector or one element to ``total``, or subtract it if not ``added``."""
    if len(values) in (1, len(total)) and (kernels := kernels_for(total, values)):
        kernels.combine(total, values, _Q, added)
    elif added:
        total[:] = add(total, values)
    else:
        total[:] = subtract(total, values)


def halves(values: Elements) -> tuple[Integers, Integers]:
    """Return the low and the high 32 bits of each value."""
    low, high = values & np.uint64(0xFFFFFFFF), values >> np.uint64(32)
    return low.view(np.int64), high.view(np.int64)


def from_halves(low: Integers, high: Integers) -> Elements:
    """Return low + 2³²·high, for integers of either sign and below 2⁶² in size."""
    small = low + (high >> 32) * 0xFFFFFFFF
    return add(high.view(np.uint64) << np.uint64(32), from_signed(small))


def multiply(left: Elements, right: Elements) -> Elements:
    """Return the products, element by element."""
    if left.shape == right.shape and (kernels := compiled.kernels()):
        out = np.empty(left.shape, np.uint64)
        kernels.multiply(left.ravel(), right.ravel(), out.ravel())
        return out
    a0, a1, b0, b1 = (h.view(np.uint64) for h in (*halves(left), *halves(right)))
    low, cross, other, high = map(halves, (a0 * b0, a0 * b1, a1 * b0, a1 * b1))
    at_32: Integers = low[1] + cross[0] + other[0]
    at_64: Integers = cross[1] + other[1] + high[0]
    return from_halves(low[0] - at_64 - high[1], at_32 + at_64)


def total(values: Elements) -> int:
    """Return the sum of up to 2³¹ elements."""
    low, high = halves(values)
    return (int(low.sum()) + (int(high.sum()) << 32)) % MODULUS


def squared_norm(values: Integers) -> int:
    """Return Σv² if it is below ``EXACT_FLOATS``, or else some number that is not.

    A sum of squares in float64 is exact that far, and rounding never brings it back.
    """
    # BLAS would wake its threads, which then spin for longer than a proof takes.
    return int(np.einsum("i,i", values, values, dtype=np.float64))


def powers(base: int, count: int) -> Elements:
    """Return 1, base, base² and so on, ``count`` in all."""
    if kernels := compiled.kernels():
        kernels.powers(np.uint64(base % MODULUS), out := np.empty(count, np.uint64))
        return out
    side = math.isqrt(count) + 1
    near, far = [1], [1]
    for _ in range(side):
        near.append(near[-1] * base % MODULUS)
    for _ in range(side):
        far.append(far[-1] * near[side] % MODULUS)
    return multiply(elements(*far)[:, None], elements(*near[:side])).ravel()[:count]


def root_of_unity(order: int) -> int:
    """Return an element whose order is this power of two, up to 2³²."""
    return pow(_GENERATOR, (MODULUS - 1) // order, MODULUS)


def _limbs(matrix: Elements) -> NDArray[np.uint16]:
    """Return a matrix with a new last axis of four 16-bit limbs, lowest first."""
    return np.ascontiguousarray(matrix, "<u8").view("<u2").reshape(*matrix.shape, 4)


def matmul(left: Elements, right: Elements) -> Elements:
    """Return the matrix product. Limbs go through float64, which has a fast one."""
    (rows, inner), columns = left.shape, right.shape[1]
    if inner > _LONGEST_PRODUCT:
        raise ValueError(f"A product of {inner} terms is too long to be exact.")
    if kernels := compiled.kernels():
        out = np.empty((rows, columns), np.uint64)
        kernels.multiply_matrices(*map(np.ascontiguousarray, (left, right)), out)
        return out
    left_limbs, right_limbs = _limbs(left).transpose(2, 0, 1), _limbs(right)
    products = np.zeros((4 * rows, 4 * columns), np.int64)
    for k in range(0, inner, _TILE):
        a = left_limbs[:, :, k : k + _TILE].astype(np.float64, order="C")
        for j in range(0, columns, _TILE):
            b = right_limbs[k : k + _TILE, j : j + _TILE].astype(np.float64)
            tile = a.reshape(4 * rows, len(b)) @ b.reshape(len(b), -1)
            products[:, 4 * j : 4 * (j + _TILE)] += tile.astype(np.int64)
    by_limbs = products.reshape(4, rows, columns, 4).transpose(0, 3, 1, 2)
    digits = np.zeros((7, rows, columns), np.int64)  # Digit i counts units of 2¹⁶ⁱ.
    for limb in range(4):
        digits[limb : limb + 4] += by_limbs[limb]
    at_16, at_48 = digits[1] - digits[5], digits[3] + digits[5]
    at_64 = digits[4] + (at_48 >> 16)
    low = digits[0] + ((at_16 & 0xFFFF) << 16) - at_64 - digits[6]
    high = digits[2] + (at_16 >> 16) + ((at_48 & 0xFFFF) << 16) + at_64
    return from_halves(low, high)


def to_bytes(values: Elements) -> memoryview:
    """Return a vector as little-endian words, without copying it if possible."""
    return np.ascontiguousarray(values, "<u8").view(np.uint8).data


def from_bytes(data: bytes | memoryview) -> Elements:
    """Undo ``to_bytes``, without a copy. Raise ValueError for any other bytes."""
    if len(data) % ELEMENT_BYTES:
        raise ValueError("it ends in the middle of a field element")
    values = np.frombuffer(data, "<u8")
    if int(values.max(initial=0)) >= MODULUS:
        raise ValueError("it has an element outside the field")
    return values
