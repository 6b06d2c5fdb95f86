import functools
import statistics

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(1)
READINGS = [RANDOM.normal(20, 8, size) for size in (1, 0, 700, 35, 5000)]
POOLED = np.concatenate(READINGS)
NONE = [np.zeros(0)] * 3


@pytest.fixture(autouse=True)
def strict():
    with sa.simulate(strict=True):
        yield


def test_statistics_equal_numpy():
    result = sa.build_statistics(lower=-100, upper=100)(READINGS)
    assert (result["count"], result["clamped_count"]) == (len(POOLED), 0)
    assert result["sum"] == pytest.approx(POOLED.sum(), rel=1e-14)
    assert result["mean"] == pytest.approx(POOLED.mean(), rel=1e-14)
    assert result["variance"] == pytest.approx(POOLED.var(), rel=1e-13)


@pytest.mark.parametrize("bound", [1e8, 1e300])
def test_neither_a_wide_range_nor_a_distant_mean_costs_accuracy(bound):
    compute = sa.build_statistics(lower=-bound, upper=bound)
    readings = [np.array(own) for own in ([18.5, 21], [25.5], [19, 31])]
    assert compute(readings)["variance"] == pytest.approx(22.1, rel=1e-15)
    for scale, shift in [(1, -9e7), (1e-20, 0), (1e-3, 1e3), (0, 0.1)]:
        moved = [own * scale + shift for own in readings]
        result, pooled = compute(moved), np.concatenate(moved).tolist()
        mean, variance = statistics.mean(pooled), statistics.pvariance(pooled)
        assert result["mean"] == pytest.approx(mean, rel=1e-15, abs=0)
        assert result["sum"] == pytest.approx(5 * mean, rel=1e-15, abs=0)
        assert result["variance"] == pytest.approx(variance, rel=1e-10, abs=0)


@pytest.mark.parametrize(("name", "sums"), [("count", 0), ("mean", 1), ("variance", 2)])
def test_only_the_sums_that_are_needed_are_sent(name, sums):
    with sa.simulate() as run:
        sa.build_statistics(name, lower=0, upper=1)(NONE)
    long_number = 30 * 45 / 8  # Digits for this range, and their bits with 3 clients.
    assert run.rounds[-1].traffic.uploaded[0] // long_number == sums


def test_nan_is_missing_and_outliers_are_refused():
    compute = sa.build_statistics(lower=0, upper=10)
    result = compute([[np.nan, 1.0], [10.0, 0.0], [3.0]])
    assert (result["count"], result["sum"]) == (4, 14)
    for outlier in np.inf, -5.0:
        with pytest.raises(sa.InputError, match="lower=0 to upper=10"):
            compute([[1.0], [outlier], [3.0]])


def test_a_quantile_outside_its_range_is_refused():
    readings = [[1.0, 2.0], [3.0], [73.0]]
    compute = functools.partial(sa.build_quantiles, lower=0, upper=10)
    assert compute(0.5)(readings) == pytest.approx(2, abs=0.01)
    with pytest.raises(sa.InputError, match="upper=10"):
        compute(0.9)(readings)


def test_only_the_chosen_statistics_come_back():
    count = sa.build_statistics("count", lower=-100, upper=100)
    assert count(READINGS) == {"count": len(POOLED), "clamped_count": 0}


def test_no_readings():
    result = sa.build_statistics(lower=0, upper=1)(NONE)
    assert (result["count"], result["sum"]) == (0, 0)
    assert np.isnan([result["mean"], result["variance"]]).all()
    assert np.isnan(sa.build_quantiles(0.5, lower=0, upper=1)(NONE))
    assert np.isnan(sa.build_share_above()(NONE, 0.0))


def test_histogram_equals_numpy_at_the_edges_too():
    edges = [0, 10, 20, 25.5]
    readings = [*READINGS, np.array([0, 10, 25.5, 25.6, -np.inf])]
    np.testing.assert_array_equal(
        sa.build_histogram(edges)(readings),
        np.histogram(np.concatenate(readings), edges)[0],
    )


def test_quantiles_are_within_one_bin():
    targets = [0, 0.1, 0.5, 0.99, 1]
    compute = sa.build_quantiles(targets, lower=-50, upper=100, bins=300)
    for readings in READINGS, [[1.0], [40.0], [41.0, 90.0]]:
        expected = np.quantile(np.concatenate(readings), targets, method="inverted_cdf")
        np.testing.assert_allclose(compute(readings), expected, atol=0.5, rtol=0)


def test_share_above_weights_clients_by_their_readings():
    share = sa.build_share_above()
    assert share(READINGS, 25.0) == np.mean(POOLED > 25)
    assert share([[1.0], [2.0], [3.0, np.nan]], 2.0) == 1 / 3


def test_readings_may_be_datasets_or_scalars():
    datasets = [tf.data.Dataset.range(n) for n in (0, 5000, 10)]
    total = sa.build_statistics(
        ["count", "sum"], lower=0, upper=5000, readings_type=tff.SequenceType(np.int64)
    )
    result = total(datasets)
    assert (result["count"], result["sum"]) == (5010, sum(range(5000)) + 45)
    share = sa.build_share_above(readings_type=np.float32)
    assert share([1.0, 2.0, 3.0, 4.0], 1.5) == 0.75


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sa.build_statistics(["mode"], lower=0, upper=1), "among"),
        (lambda: sa.build_statistics(lower=1, upper=1), "below upper"),
        (lambda: sa.build_statistics(lower=0, upper=np.inf), "finite"),
        (lambda: sa.build_histogram([0, 2, 1]), "rising"),
        (lambda: sa.build_histogram(10), "rising"),
        (lambda: sa.build_quantiles(50, lower=0, upper=1), "between 0 and 1"),
        (lambda: sa.build_quantiles(0.5, lower=0, upper=1, bins=0), "bins"),
        (lambda: sa.build_quantiles(0.5, lower=0, upper=1, bins=10**12), "bins"),
        (lambda: sa.build_quantiles(0.5, lower=1e16, upper=1e16 + 8), "fewer bins"),
        (lambda: sa.build_statistics(lower=None, upper=1), "lower must be a number"),
        (lambda: sa.build_share_above(readings_type=np.str_), "numeric"),
    ],
)
def test_bad_settings_fail_when_built(build, message):
    with pytest.raises(sa.InputError, match=message):
        build()
