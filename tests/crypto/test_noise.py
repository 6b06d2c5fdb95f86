import math
import types

import numpy as np
import pytest
import scipy.stats

from tff_secagg.crypto import noise


@pytest.fixture
def fixed_key(monkeypatch):
    monkeypatch.setattr(noise, "new_seed", lambda: bytes(range(32)))


@pytest.mark.parametrize("strides", [0, 1, 10, 100, 1000])
def test_the_tails_have_their_mass_however_far_out(monkeypatch, strides):
    steps = iter([99.0] * strides + [0.5])
    scripted = types.SimpleNamespace(
        standard_normal=lambda count: np.array([5.0, 1.0, -5.0]),
        standard_exponential=lambda count: np.full(count, next(steps)),
    )
    monkeypatch.setattr(noise, "generator", lambda: scripted)
    high, middle, low = noise.gaussian(3)
    assert (middle, low) == (1, -high)
    beyond = scipy.stats.norm.logsf(high) - scipy.stats.norm.logsf(4)
    assert beyond == pytest.approx(-4 * strides - 0.5, rel=1e-10)


def test_the_tails_are_normal_and_have_no_atom(fixed_key):
    draws = noise._tail(noise.generator(), 1_000_000)
    assert len(np.unique(draws)) == len(draws)
    for start in 4, 5, 5.5:
        beyond = draws[draws > start]
        share = scipy.stats.norm.sf(start) / scipy.stats.norm.sf(4)
        assert scipy.stats.binomtest(len(beyond), len(draws), share).pvalue > 0.001
        left = scipy.stats.norm.sf(beyond[:20_000]) / scipy.stats.norm.sf(start)
        assert scipy.stats.kstest(left, "uniform").pvalue > 0.001


def test_gaussian_draws_and_the_radii_of_their_pairs(fixed_key):
    draws = noise.gaussian(200_000)
    assert scipy.stats.kstest(draws, "norm").pvalue > 0.001
    radii = draws[::2] ** 2 + draws[1::2] ** 2
    assert scipy.stats.kstest(radii, "chi2", (2,)).pvalue > 0.001
    assert len(np.unique(draws)) == len(draws)


@pytest.mark.parametrize("rate", [0.5, 40.0, 2.0**32])
def test_poisson_draws_into_their_tails(fixed_key, rate):
    draws, law = noise.generator().poisson(rate, 500_000), scipy.stats.poisson(rate)
    for level in 1e-4, 1e-2, 0.5, 1 - 1e-2, 1 - 1e-4:
        point = math.floor(rate + scipy.stats.norm.ppf(level) * math.sqrt(rate))
        below = int((draws <= point).sum())
        assert scipy.stats.binomtest(below, len(draws), law.cdf(point)).pvalue > 1e-4


def test_integers_are_uniform(fixed_key):
    counts = np.bincount(noise.integers(200_000, 4095))
    assert len(counts) == 4095
    assert scipy.stats.chisquare(counts).pvalue > 0.001


def test_every_draw_has_a_new_key():
    assert noise.gaussian(1) != noise.gaussian(1)
    assert noise.integers(1, 2**62) != noise.integers(1, 2**62)
    assert noise.generator().random() != noise.generator().random()
    assert noise.gaussian(0).shape == (0,)


@pytest.mark.parametrize("rate", [0.02, 3.5, 1e4 + 0.5, 2.0**30])
def test_many_poisson_draws_come_from_a_table_of_the_distribution(monkeypatch, rate):
    least, thresholds, _ = noise._poisson_table(rate)
    values = least + np.arange(len(thresholds))
    poisson = scipy.stats.poisson(rate)
    if rate < 1e6:  # Beyond that, SciPy's own tails are less exact.
        below, above = thresholds / 2.0**64, ~thresholds / 2.0**64
        np.testing.assert_allclose(below, poisson.cdf(values), rtol=1e-8, atol=2**-63)
        np.testing.assert_allclose(above, poisson.sf(values), rtol=1e-8, atol=2**-63)

    words = np.random.default_rng(0).integers(2**64, size=400_000, dtype=np.uint64)
    words[:2] = 0, 2**64 - 1
    monkeypatch.setattr(noise, "_words", lambda count: words)
    draws = noise.poisson(len(words), rate)
    np.testing.assert_array_equal(draws, least + np.searchsorted(thresholds, words))
    for sample in draws[2:], noise.poisson(4000, rate):  # The second is NumPy's own.
        assert abs(sample.mean() - rate) < 6 * (rate / len(sample)) ** 0.5
    assert draws[2:].var() == pytest.approx(rate, rel=0.05)
