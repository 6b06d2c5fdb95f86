"""Loops that numba compiles. Each caller also has NumPy code for the same job.

They release the interpreter's lock, and check no index: callers pass arrays that fit.
Import this file through ``crypto.compiled``, as numba is slow to load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar, cast

import filelock
import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core.types import Type
from numba.extending import intrinsic, register_jitable

from tff_secagg.crypto.arrays import Array

_Function = TypeVar("_Function", bound=Callable[..., object])
_Words = tuple[np.uint64, np.uint64, np.uint64]  # A wide number, lowest word first.
_Given = Sequence[ir.Value]
_Instructions = tuple[object, Callable[..., object]]  # A signature, and what emits it.
_ZERO, _32, _LOW_HALF = np.uint64(0), np.uint64(32), np.uint64(0xFFFFFFFF)
DIGITS = 7  # So many make 3⁷ buckets, which stay in the cache.
_PATIENCE_SECONDS = 5  # For the lock: about as long as compiling without it takes.
_TILE = 2048  # So many values, and what is made of them, stay in the fastest cache.


def kernel(function: _Function) -> _Function:
    """Compile a function at its first call, through numba's cache if that works."""
    kernel = numba.njit(nogil=True, error_model="numpy")(function)
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        return function
    no_cache = kernel._cache  # type: ignore[attr-defined]
    try:
        kernel.enable_caching()
    except RuntimeError:  # Neither this folder nor the user's cache can be written.
        return cast(_Function, kernel)
    lock, compile = Path(str(kernel.stats.cache_path), "kernels.lock"), kernel.compile
    cache = kernel._cache  # type: ignore[attr-defined]

    def compile_under_lock(signature: tuple[Type, ...]) -> object:
        try:
            # Processes that fill numba's cache at once can mix up its entries.
            with filelock.FileLock(lock, mode=0o666, timeout=_PATIENCE_SECONDS):
                try:
                    return compile(signature)
                except Exception:  # A damaged entry can raise anything. Start afresh.
                    cache.flush()
                    return compile(signature)
        except OSError:  # The disk is full, or the lock cannot be had.
            kernel._cache = no_cache  # type: ignore[attr-defined]
            return compile(signature)

    kernel.compile = compile_under_lock  # type: ignore[method-assign,assignment]
    return cast(_Function, kernel)


def _instructions(function: Callable[..., _Instructions]) -> Callable[..., np.uint64]:
    """Let kernels call LLVM instructions that numba would not choose by itself."""
    return cast(Callable[..., np.uint64], intrinsic(function))


@_instructions
def _moved(_: object, value: Type, down: Type, mask: Type, up: Type) -> _Instructions:
    """Return ``(value >> down & mask) << up`` in the mask's type.

    Written in Python, numba would widen it to 64 bits, and do fewer values at once.
    """

    def write(_: object, code: ir.IRBuilder, __: object, given: _Given) -> ir.Value:
        return code.shl(code.and_(code.lshr(given[0], given[1]), given[2]), given[3])

    return mask(mask, mask, mask, mask), write


def _wide_instructions(function: Callable[..., _Instructions]) -> Callable[..., _Words]:
    return cast(Callable[..., _Words], intrinsic(function))


@_wide_instructions
def _add_product(_: object, total: Type, left: Type, right: Type) -> _Instructions:
    """Return ``total + left * right``, for a total of three words."""

    def write(_: object, code: ir.IRBuilder, __: object, given: _Given) -> ir.Value:
        words, *factors = given
        wide = ir.IntType(192)
        result = code.mul(*(code.zext(factor, wide) for factor in factors))
        before = wide(0)
        for at in range(3):
            word = code.zext(code.extract_value(words, at), wide)
            before = code.or_(before, code.shl(word, wide(64 * at)))
        result = code.add(before, result)
        for at in range(3):
            word = code.trunc(code.lshr(result, wide(64 * at)), ir.IntType(64))
            words = code.insert_value(words, word, at)
        return words

    return total(total, numba.uint64, numba.uint64), write


@_instructions
def _add_halves(_: object, address: Type, value: Type) -> _Instructions:
    """Add a value's two halves to the two words at an address, in one step."""

    def write(_: object, code: ir.IRBuilder, __: object, given: _Given) -> None:
        narrow, wide = (ir.VectorType(ir.IntType(bits), 2) for bits in (32, 64))
        pair = code.inttoptr(given[0], wide.as_pointer())
        halves = code.zext(code.bitcast(given[1], narrow), wide)
        code.store(code.add(code.load(pair, align=8), halves), pair, align=8)

    return numba.void(numba.uint64, numba.uint64), write


@kernel
def move_bits(
    source: Array, downs: Array, mask: int, ups: Array, target: Array, add: bool
) -> None:
    """Move bits row by row. A side with a single row takes part in every move."""
    for row in range(len(downs)):
        given, out = source[row % len(source)], target[row % len(target)]
        down, up = downs[row, 0], ups[row, 0]
        if add or row >= len(target):
            for i in range(len(out)):
                out[i] += _moved(given[i], down, mask, up)
        else:
            for i in range(len(out)):
                out[i] = _moved(given[i], down, mask, up)


@kernel
def add_four(total: Array, masks: Array, flips: Array) -> None:
    """Add four rows to a total. A flip with all bits set subtracts its row."""
    a, b, c, d = masks[0], masks[1], masks[2], masks[3]
    p, q, r, s = flips[0], flips[1], flips[2], flips[3]
    for i in range(len(total)):
        total[i] += (a[i] ^ p) + (b[i] ^ q) + (c[i] ^ r) + (d[i] ^ s) - (p + q + r + s)


@kernel
def split(values: Array, low: Array, high: Array) -> None:
    """Store each value's low 32 bits, and those above them."""
    for i in range(len(values)):
        value = np.uint64(values[i])
        low[i] = value
        high[i] = value >> _32


@kernel
def split_minus(
    values: Array, limit: np.uint64, low: Array, high: Array, out_low: Array
) -> bool:
    """Subtract split numbers from the values, into ``out_low`` and ``high``.

    Returns whether all values, read as unsigned, are at most ``limit``.
    """
    beyond = np.uint64(0)
    for i in range(len(values)):
        value, taken = np.uint64(values[i]), low[i]
        beyond |= np.uint64(value > limit)
        own = np.uint32(value)
        out_low[i] = own - taken
        high[i] = np.uint32(value >> _32) - high[i] - (own < taken)
    return not beyond


@kernel
def combine_split(
    low: Array, high: Array, other_low: Array, other_high: Array | None, added: bool
) -> None:
    """Add split numbers, or subtract if not ``added``. A None stands for zeros."""
    if added:
        for i in range(len(low)):
            other = other_low[i]
            total = np.uint32(low[i] + other)
            high[i] += (0 if other_high is None else other_high[i]) + (total < other)
            low[i] = total
    else:
        for i in range(len(low)):
            before, other = low[i], other_low[i]
            high[i] -= (0 if other_high is None else other_high[i]) + (before < other)
            low[i] = before - other


@kernel
def combine(total: Array, values: Array, modulus: int, added: bool) -> None:
    """Add reduced values, or just one, to a total. Subtract if not ``added``."""
    lane, first = total.dtype.type, values[0]
    for i in range(len(total)):
        value = first if len(values) == 1 else values[i]
        taken = lane(modulus - value) if added else value
        total[i] = total[i] - taken + (modulus if total[i] < taken else lane(0))


@kernel
def evaluate(secrets: Array, coefficients: Array, prime: int, shares: Array) -> None:
    """Evaluate polynomials at 1, 2 and so on by Horner's rule, highest term first.

    A float64 is exact while a point times the prime is below 2⁵², and divides faster.
    """
    tile, inverse = np.empty(_TILE), 1 / prime
    for start in range(0, len(secrets), _TILE):
        for holder in range(len(shares)):
            out = shares[holder, start : start + _TILE]
            tile[:] = 0
            for degree in range(len(coefficients) + 1):
                if degree < len(coefficients):
                    terms = coefficients[degree, start : start + _TILE]
                else:
                    terms = secrets[start : start + _TILE]
                for i in range(len(out)):
                    value = tile[i] * (holder + 1) + terms[i]
                    value -= np.rint(value * inverse) * prime
                    tile[i] = value + prime if value < 0 else value
            for i in range(len(out)):
                out[i] = tile[i]


@kernel
def add_to_buckets(vector: Array, codes: Array, buckets: Array) -> None:
    """Add each element's two halves to the bucket that its codes name in base 3.

    ``codes`` has a row for each of ``DIGITS`` digits, highest first, and four codes in
    a byte. The vector has four elements for each byte of a row.
    """
    names, first = np.empty((4, _TILE), np.uint16), np.uint64(buckets.ctypes.data)
    for start in range(0, codes.shape[1], _TILE):
        part, count = vector[4 * start :], min(_TILE, codes.shape[1] - start)
        for place in range(4):
            down = np.uint16(2 * place)
            for i in range(count):
                name = np.uint16(0)
                for row in range(DIGITS):
                    byte = codes[row, np.uint64(start + i)]
                    code = _moved(byte, down, np.uint16(3), np.uint16(0))
                    name = np.uint16(3 * name + code - (code >> 1))
                names[place, i] = name
        for i in range(count):
            for place in range(4):
                bucket = first + np.uint64(16 * names[place, i])
                _add_halves(bucket, part[4 * i + place])


@kernel
def fold_buckets(buckets: Array, sums: Array) -> None:
    """Write for each digit the buckets where it is 2, less those where it is 0.

    The buckets are left empty.
    """
    flat = buckets.ravel()
    third = len(flat)
    for digit in range(DIGITS):
        third //= 3
        zero, one, two = flat[:third], flat[third:], flat[2 * third :]
        low = high = 0
        for i in range(third // 2):
            low += two[2 * i] - zero[2 * i]
            high += two[2 * i + 1] - zero[2 * i + 1]
        sums[digit, 0], sums[digit, 1] = low, high
        for i in range(third):
            zero[i] += one[i] + two[i]
    flat[:] = 0


@register_jitable
def _reduced(words: _Words) -> np.uint64:
    """Return three words as an element of the field. The highest is below 2³¹."""
    at_0, at_64, at_128 = words
    # In the field, 2⁶⁴ is 2³² − 1 and 2⁹⁶ is −1.
    added, taken = (at_64 & _LOW_HALF) * _LOW_HALF, at_64 >> _32 | at_128 << _32
    rest = at_0 - taken - (_LOW_HALF if at_0 < taken else _ZERO)
    total = rest + added
    return total + _LOW_HALF if total < added or total > ~_LOW_HALF else total


@register_jitable
def _product(left: np.uint64, right: np.uint64) -> np.uint64:
    return _reduced(_add_product((_ZERO, _ZERO, _ZERO), left, right))


@kernel
def multiply(left: Array, right: Array, out: Array) -> None:
    """Write the products in the field, element by element."""
    for i in range(len(out)):
        out[i] = _product(left[i], right[i])


@kernel
def powers(base: np.uint64, out: Array) -> None:
    """Write 1, base, base² and so on in the field, doubling their number each time."""
    out[:1], done = 1, 1
    while done < len(out):
        following = out[done : 2 * done]
        for i in range(len(following)):
            following[i] = _product(out[i], base)
        base, done = _product(base, base), 2 * done


@kernel
def multiply_matrices(left: Array, right: Array, out: Array) -> None:
    """Write the product in the field. Each sum is reduced only once."""
    for row in range(left.shape[0]):
        for column in range(right.shape[1]):
            total = _ZERO, _ZERO, _ZERO
            for k in range(left.shape[1]):
                total = _add_product(total, left[row, k], right[k, column])
            out[row, column] = _reduced(total)


@kernel
def add_gram(rows: Array, out: Array) -> None:
    """Add the dot product of each pair of rows of integers."""
    for start in range(0, rows.shape[1], _TILE):
        for first in range(len(rows)):
            left = rows[first, start : start + _TILE]
            for second in range(first + 1):
                right, total = rows[second, start : start + _TILE], 0
                for i in range(len(left)):
                    total += left[i] * right[i]
                out[first, second] += total
                out[second, first] = out[first, second]


@kernel
def shift_upper_half(
    values: Array, above: np.uint64, by: np.uint64, out: Array
) -> None:
    """Add ``by``, modulo 2⁶⁴, to the values that are above ``above``."""
    for i in range(len(values)):
        out[i] = values[i] + (by if values[i] > above else np.uint64(0))


@kernel
def look_up(
    words: Array, thresholds: Array, guide: Array, shift: int, first: int, out: Array
) -> None:
    """Give ``first + searchsorted(thresholds, words)``. The last threshold is 2⁶⁴ − 1.

    ``guide[word >> shift]`` is where the search for a word begins.
    """
    for i in range(len(words)):
        word = words[i]
        at = np.int64(guide[word >> np.uint64(shift)])
        at += thresholds[at] < word  # Most searches end here, with no branch to miss.
        while thresholds[at] < word:
            at += 1
        out[i] = first + at
