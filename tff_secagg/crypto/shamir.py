"""Shamir's secret sharing of whole vectors, modulo a prime below 2³²."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from tff_secagg.crypto.packing import Array
from tff_secagg.crypto.ring import Ring, remainder

MAX_PRIME_BITS = 32


def split(secrets: Array, holders: int, threshold: int, prime: int) -> Array:
    """Returns one row of shares for each of the points 1 to ``holders``."""
    if not 1 <= threshold <= holders < prime:
        raise ValueError("Shamir sharing needs 1 <= threshold <= holders < prime")
    random = Ring(prime).random((threshold - 1) * len(secrets))
    highest, *lower = *random.reshape(threshold - 1, len(secrets)), secrets
    points = np.arange(1, holders + 1, dtype=np.uint64)[:, None]
    shares = np.empty((holders, len(secrets)), np.uint64)
    shares[:] = highest
    bound = prime
    for coefficient in lower:  # Horner's rule, reducing only before an overflow.
        if bound * holders + prime > 2**64:
            shares, bound = remainder(shares, prime), prime
        shares *= points
        shares += coefficient
        bound = bound * holders + prime
    return remainder(shares, prime).astype(np.uint32)


def interpolate(points: Sequence[int], shares: Array, prime: int, at: int = 0) -> Array:
    """Evaluates polynomials given by a row of shares a point. The secret is at 0."""
    terms = remainder(shares * _weights(tuple(points), prime, at), prime)
    return remainder(terms.sum(axis=0), prime).astype(np.uint32)


@functools.lru_cache(maxsize=256)
def _weights(points: tuple[int, ...], prime: int, at: int) -> Array:
    """Lagrange's weights, as a column. They depend on no secret."""
    weights = []
    for point in points:
        others = [other for other in points if other != point]
        above = math.prod([at - other for other in others])
        below = math.prod([point - other for other in others])
        weights.append(above * pow(below, -1, prime) % prime)
    return np.array(weights, np.uint64)[:, None]


def is_usable_prime(number: int) -> bool:
    """Whether ``number`` is a prime small enough for this module."""
    if not 2 <= number < 2**MAX_PRIME_BITS:
        return False
    return bool(np.all(number % np.arange(2, math.isqrt(number) + 1)))


@functools.lru_cache(maxsize=256)
def primes_for(bound: int, holders: int) -> tuple[int, ...]:
    """Returns few, narrow primes above ``holders`` whose product passes ``bound``."""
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
