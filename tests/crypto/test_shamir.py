import itertools
import math

import numpy as np
import pytest
from scipy import stats

from tff_secagg.crypto import shamir


@pytest.mark.parametrize("prime", [7, 65521, 2**32 - 5])
def test_any_threshold_of_shares_gives_the_secret(prime):
    secrets = np.array([0, 1, prime - 1], np.uint32)
    shares = shamir.split(secrets, 5, 3, prime)
    for rows in itertools.combinations(range(5), 3):
        points = [row + 1 for row in rows]
        rebuilt = shamir.interpolate(points, shares[list(rows)], prime)
        assert rebuilt.tolist() == secrets.tolist()


@pytest.mark.parametrize("prime", [401, 2**19 - 1, 2**31 - 1, 2**32 - 5])
@pytest.mark.parametrize("length", [2, 100])
def test_a_high_degree_does_not_overflow(prime, length):
    secrets = np.resize(np.array([prime - 1, 3], np.uint32), length)
    shares = shamir.split(secrets, 400, 223, prime)
    rebuilt = shamir.interpolate(range(178, 401), shares[177:], prime)
    assert rebuilt.tolist() == secrets.tolist()


def test_interpolation_follows_a_known_polynomial():
    def polynomial(x):
        return (42 + 5 * x + 90 * x**2) % 101

    shares = np.array([[polynomial(x)] for x in (2, 4, 9)], np.uint32)
    for at in 0, 7:
        assert shamir.interpolate([2, 4, 9], shares, 101, at) == [polynomial(at)]


@pytest.mark.parametrize("length", [20, 20_000])
def test_fewer_shares_are_jointly_uniform(length):
    secrets = np.full(length, 3, np.uint32)
    shares = np.hstack(
        [shamir.split(secrets, 5, 3, 7) for _ in range(20_000 // length)]
    )
    for first, second in itertools.combinations(shares, 2):
        counts = np.bincount(first * 7 + second, minlength=49)
        assert stats.chisquare(counts).pvalue > 1e-9


def test_a_holder_at_zero_is_refused():
    with pytest.raises(ValueError, match="holders < prime"):
        shamir.split(np.zeros(1, np.uint32), 7, 3, 7)


@pytest.mark.parametrize("bound", [1, 6, 7, 255, 2**32 - 1, 2**38, 2**64, 2**90])
def test_primes_cover_the_bound_with_little_waste(bound):
    primes = shamir.primes_for(bound, 5)
    assert len(set(primes)) == len(primes)
    assert all(p > 5 and pow(2, p - 1, p) == pow(3, p - 1, p) == 1 for p in primes)
    assert math.prod(primes) > bound
    assert sum(p.bit_length() for p in primes) <= max(bound.bit_length() + 1, 3)
