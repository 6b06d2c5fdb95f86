"""Shamir's secret sharing of whole vectors, modulo a prime below 2³².

Each element is the constant term of its own random polynomial of degree
``threshold - 1``. Holder i gets the polynomials' values at the point i. Any
``threshold`` holders can interpolate the secret, and fewer learn nothing. Shares add
up to shares of the sum, which is what lets servers aggregate them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto.arrays import Array
from tff_secagg.crypto.compiled import kernels_for
from tff_secagg.crypto.ring import Ring, remainder, unsigned_remainder

MAX_PRIME_BITS = 32
_SHORT_VECTOR = 32
_FEW_HOLDERS = 512
_EXACT_HOLDERS = 2**16  # For so many, the kernel's floats stay exact.


def split(
    secrets: Array, holders: int, threshold: int, prime: int, part_of: int = 0
) -> Array:
    """Return one row of shares for each of the points 1 to ``holders``.

    ``part_of`` is as for ``kernels_for``.
    """
    if not 1 <= threshold <= holders < prime:
        raise ValueError("Shamir sharing needs 1 <= threshold <= holders < prime")
    random = Ring(prime).random((threshold - 1) * len(secrets))
    coefficients = random.reshape(threshold - 1, len(secrets))
    kernels = kernels_for(secrets, random, part_of=part_of)
    if kernels and holders <= _EXACT_HOLDERS:
        shares: Array = np.empty((holders, len(secrets)), np.uint32)
        kernels.evaluate(secrets.astype(np.uint32), coefficients, prime, shares)
        return shares
    if len(secrets) <= _SHORT_VECTOR and holders <= _FEW_HOLDERS:
        shares = _evaluate_short(secrets, coefficients, holders, prime)
    else:
        shares = _evaluate_long(secrets, coefficients, holders, prime)
    return shares.astype(np.uint32, copy=False)


def _evaluate_short(
    secrets: Array, coefficients: Array, holders: int, prime: int
) -> Array:
    """Evaluate in few NumPy calls, by matrix products of 16-bit halves."""
    powers = _powers(holders, len(coefficients), prime)
    high = unsigned_remainder(powers @ (coefficients >> 16), prime) << np.uint64(16)
    return unsigned_remainder(high + powers @ (coefficients & 0xFFFF) + secrets, prime)


@functools.lru_cache(maxsize=32)
def _powers(holders: int, degree: int, prime: int) -> Array:
    """Return a matrix whose row x - 1 holds x, x², and so on."""
    points = np.arange(1, holders + 1, dtype=np.uint64)
    powers = np.ones((holders, degree + 1), np.uint64)
    for exponent in range(degree):
        powers[:, exponent + 1] = powers[:, exponent] * points % np.uint64(prime)
    return powers[:, 1:]


def _evaluate_long(
    secrets: Array, coefficients: Array, holders: int, prime: int
) -> Array:
    """Evaluate by Horner's rule, reducing only when a step could overflow."""
    highest, *lower = *coefficients, secrets
    lane = np.uint32 if prime * (holders + 1) < 2**32 else np.uint64
    room = int(np.iinfo(lane).max) + 1
    points = np.arange(1, holders + 1, dtype=lane)[:, None]
    shares: Array = np.empty((holders, len(secrets)), lane)
    shares[:] = highest
    bound = prime
    for coefficient in lower:
        if bound * holders + prime > room:
            shares, bound = unsigned_remainder(shares, prime), prime
        shares *= points
        shares += coefficient
        bound = bound * holders + prime
    return unsigned_remainder(shares, prime)


def interpolate(points: Sequence[int], shares: Array, prime: int, at: int = 0) -> Array:
    """Evaluate polynomials from a row of shares for each point. Secrets are at 0."""
    terms = shares * _weights(tuple(points), prime, at)
    if len(points) * prime**2 > 2**64:
        terms = remainder(terms, prime)
    return remainder(terms.sum(axis=0), prime).astype(np.uint32)


@functools.lru_cache(maxsize=256)
def _weights(points: tuple[int, ...], prime: int, at: int) -> Array:
    """Return Lagrange's weights, as a column. They depend on no secret."""
    weights = []
    for point in points:
        others = [other for other in points if other != point]
        above = math.prod([at - other for other in others])
        below = math.prod([point - other for other in others])
        weights.append(above * pow(below, -1, prime) % prime)
    return np.array(weights, np.uint64)[:, None]


def is_usable_prime(number: int) -> bool:
    """Return whether ``number`` is a prime small enough for this module."""
    if not 2 <= number < 2**MAX_PRIME_BITS:
        return False
    return bool(np.all(number % np.arange(2, math.isqrt(number) + 1)))


@functools.lru_cache(maxsize=256)
def primes_for(bound: int, holders: int) -> tuple[int, ...]:
    """Return few, narrow primes above ``holders`` whose product passes ``bound``."""
    bits = bound.bit_length()
    while True:
        count = -(-bits // MAX_PRIME_BITS)
        primes: list[int] = []
        for index in range(count):
            candidate = 2 ** ((bits + index) // count) - 1
            while candidate > 1 and (
                candidate in primes or not is_usable_prime(candidate)
            ):
                candidate -= 1
            primes.append(candidate)
        if min(primes) > holders and math.prod(primes) > bound:
            return tuple(primes)
        bits += 1
