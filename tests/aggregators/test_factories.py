import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

F = np.float32
stock = tff.aggregators
PAIR = np.zeros(2, F)
AT_CLIENTS = tff.FederatedType(F, tff.CLIENTS)


def off_by_one():
    """A plain sum that adds one, which shows whether a wrapper uses it."""

    class OffByOne(stock.UnweightedAggregationFactory):
        def create(self, value_type):
            inner = stock.SumFactory().create(value_type)
            add_one = tff.tensorflow.computation(lambda x: x + 1, value_type)

            @tff.federated_computation(*inner.next.type_signature.parameter)
            def next_fn(state, value):
                total = tff.federated_map(add_one, tff.federated_sum(value))
                return tff.templates.MeasuredProcessOutput(state, total, state)

            return tff.templates.AggregationProcess(inner.initialize, next_fn)

    return OffByOne()


def constant_estimate(value):
    initialize = tff.federated_computation(
        lambda: tff.federated_value(F(value), tff.SERVER)
    )
    state = initialize.type_signature.result
    return tff.templates.EstimationProcess(
        initialize,
        tff.federated_computation(lambda state, norms: state, state, AT_CLIENTS),
        tff.federated_computation(lambda state: state, state),
    )


pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]


@pytest.mark.parametrize("weighted", [True, False])
def test_secure_mean_agrees_with_tffs_robust_aggregator(driver, rng, weighted):
    example = [np.zeros(5, F), F(0)]
    ours = driver(sa.robust_mean(weighted=weighted), example)
    theirs = driver(tff.learning.robust_aggregator(weighted=weighted), example)
    for _ in range(25):
        values = [[rng.normal(size=5).astype(F), F(rng.normal())] for _ in range(6)]
        weights = rng.integers(1, 500, 6)
        (mean, measured), (expected, counted) = (
            ours(values, weights),
            theirs(values, weights),
        )
        np.testing.assert_allclose(np.hstack(mean), np.hstack(expected), atol=5e-6)
        counted = {**counted, **counted["zeroing"]}
        for name in ("zeroing_norm", "zeroed_count", "clipping_norm", "clipped_count"):
            assert measured[name] == pytest.approx(counted[name], rel=1e-5)


@pytest.mark.parametrize("order", [1, 2, math.inf])
def test_zeroing_agrees_with_tff(driver, rng, order):
    ours = driver(sa.zeroing_factory(1.5, order=order, keep_zeroed_weight=True), PAIR)
    theirs = driver(stock.zeroing_factory(1.5, stock.MeanFactory(), float(order)), PAIR)
    values, weights = rng.normal(size=(30, 2)).astype(F), rng.integers(1, 9, 30)
    (mean, measured), (expected, counted) = (
        ours(values, weights),
        theirs(values, weights),
    )
    np.testing.assert_allclose(mean, expected, atol=1e-6)
    assert 0 < measured["zeroed_count"] == counted["zeroed_count"] < 30


def test_clip_and_zero_follow_one_estimate(driver):
    factory = sa.clip_and_zero_factory(
        sa.Quantile(0.5, initial=5), zeroing_norm=lambda norm: 2 * norm + 1
    )
    run = driver(factory, PAIR)
    values = np.array([[0, 1], [6, 8], [12, 0], [np.nan, 0]], F)
    mean, measured = run(values)
    np.testing.assert_allclose(mean, [1.5, 2.5], atol=1e-5)
    assert (measured["clipping_norm"], measured["clipped_count"]) == (5, 1)
    assert (measured["zeroing_norm"], measured["zeroed_count"]) == (11, 2)
    _, measured = run(values)
    assert measured["clipping_norm"] == pytest.approx(5 * math.exp(0.2 / 6))
    assert measured["zeroing_norm"] == pytest.approx(2 * measured["clipping_norm"] + 1)


@pytest.mark.parametrize(
    "factory",
    [
        lambda: sa.mean_factory(sa.fixed_point_sum(1)),
        sa.clipping_factory,
        sa.zeroing_factory,
        sa.clip_and_zero_factory,
    ],
)
def test_defaults_are_secure_and_drop_nan(driver, factory):
    run = driver(factory(), F(0), strict=True)
    mean, measured = run([0.25, np.nan, 0.75], [1, 1, 3])
    assert (mean, measured["zeroed_count"]) == (0.625, 1)
    assert not sa.audit(run.process.next).leaks


def test_wrappers_use_the_inner_factory(driver):
    run = driver(sa.zeroing_factory(9, sa.clipping_factory(2, off_by_one())), F(0))
    total, measured = run([1, 4, 10, np.nan])
    assert total == pytest.approx(1 + 2 + 1)
    assert (measured["zeroed_count"], measured["inner"]) == (2, ())


@pytest.mark.parametrize("weighted", [True, False])
def test_mean_uses_both_inner_sums(driver, weighted):
    factory = sa.mean_factory(off_by_one(), off_by_one(), weighted=weighted)
    mean, _ = driver(factory, np.float16(0))([np.float16(100)] * 2, [1000] * 2)
    assert mean == np.float16(200_001 / 2001 if weighted else 201 / 3)


def test_a_weight_sum_has_its_own_measurements(driver):
    run = driver(sa.mean_factory(weight_sum=sa.fixed_point_sum(100)), F(0))
    mean, measured = run([1, 3], [1, 3])
    assert (mean, measured["weight_sum"]["upper_threshold"]) == (2.5, 100)


def test_a_sum_bounds_values_before_they_are_weighted(driver):
    mean, measured = driver(sa.mean_factory(sa.fixed_point_sum(1)), F(0))(
        [0.5, 3], [1000, 1000]
    )
    assert (mean, measured["upper_clipped_count"]) == (0.75, 1)


def test_tffs_mean_inside_ours_loses_the_zeroed_weight(driver):
    run = driver(sa.zeroing_factory(10, stock.MeanFactory()), F(0))
    assert run([1, 1, 100], [1, 1, 8])[0] == 1


@pytest.mark.parametrize(
    "dtype", [np.float16, tf.bfloat16.as_numpy_dtype, F, np.float64]
)
def test_tffs_factories_never_get_a_norm_over_the_limit(driver, rng, dtype):
    run = driver(sa.clipping_factory(1, stock.SumFactory()), np.zeros(50, dtype))
    for _ in range(10):
        clipped, _ = run([rng.normal(size=50).astype(dtype)])
        assert 0.99 < np.linalg.norm(clipped.astype(float)) <= 1


def test_ours_inside_tffs(driver):
    total = sa.fixed_point_sum(100)
    inner = stock.MeanFactory(stock.HadamardTransformFactory(total), total)
    run = driver(stock.clipping_factory(sa.Quantile(0.5), inner, total), PAIR)
    mean, measured = run(np.array([[3, 4], [0, 0]], F), [1, 3])
    np.testing.assert_allclose(mean, [0.15, 0.2], atol=1e-6)
    assert measured["clipped_count"] == 1
    assert not sa.audit(run.process.next).leaks


def test_names_that_clash_are_nested(driver):
    run = driver(sa.clipping_factory(3, sa.clipping_factory(2)), F(0))
    mean, measured = run([2.5])
    assert mean == pytest.approx(2)
    assert (measured["clipped_count"], measured["inner"]["clipped_count"]) == (0, 1)


def test_tffs_estimator_is_shielded_from_nan(driver):
    estimate = stock.PrivateQuantileEstimationProcess.no_noise(1.0, 0.5, 1.0)
    run = driver(sa.robust_mean(clip=estimate), F(0))
    run([np.nan, 2, 2, 2])
    assert run([0])[1]["clipping_norm"] == pytest.approx(math.exp(0.25))


@pytest.mark.parametrize("bad", [-1, np.nan])
def test_a_bad_estimate_fails_the_round(driver, bad):
    with pytest.raises(sa.SecAggError, match="negative or not finite"):
        driver(sa.clipping_factory(constant_estimate(bad)), F(0))([1])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sa.zeroing_factory(order=3), "order"),
        (lambda: sa.clipping_factory(1, stock.SumFactory), "inner must be"),
        (
            lambda: sa.mean_factory(stock.MeanFactory()),
            "value_sum must be an unweighted",
        ),
        (lambda: sa.clip_and_zero_factory(1, zeroing_norm=3), "must be a function"),
        (
            lambda: sa.clip_and_zero_factory(1, zeroing_norm=lambda norm: -norm),
            "zeroing_norm's result",
        ),
        (
            lambda: sa.clipping_factory(constant_estimate(np.ones(2))),
            "report a float32",
        ),
        (lambda: sa.federated_secure_mean([1.0], bound=1), "tff.CLIENTS"),
        (
            lambda: sa.federated_secure_mean([1.0], bound=sa.Quantile(0.5)),
            "keeps no state",
        ),
    ],
)
def test_bad_settings_fail_when_built(build, message):
    with pytest.raises(sa.InputError, match=message):
        build()


def test_federated_secure_mean_stands_in_for_federated_mean(rng):
    def means(mean):
        @tff.federated_computation(AT_CLIENTS, tff.FederatedType(np.int32, tff.CLIENTS))
        def computation(x, weight):
            centre = tff.federated_broadcast(mean(x))
            square = tff.tensorflow.computation(lambda x, centre: (x - centre) ** 2)
            return mean({"x": x, "d": tff.federated_map(square, (x, centre))}, weight)

        return computation

    secure = means(lambda *args: sa.federated_secure_mean(*args, bound=20))
    inputs = list(rng.normal(size=9).astype(F)), list(range(9))
    with sa.simulate(strict=False):
        assert secure(*inputs) == pytest.approx(
            means(tff.federated_mean)(*inputs), 1e-5
        )
    assert not sa.audit(secure).leaks


def test_federated_secure_mean_measures_and_converts_to_map_reduce():
    @tff.federated_computation(tff.FederatedType((), tff.SERVER), AT_CLIENTS)
    def next_fn(state, x):
        both = sa.federated_secure_mean(x, x, bound=4, with_measurements=True)
        return state, tff.federated_zip(both)

    form = tff.backends.mapreduce.get_map_reduce_form_for_computation(next_fn)
    converted = tff.backends.mapreduce.get_computation_for_map_reduce_form(form)
    with sa.simulate():
        _, (mean, measured) = converted((), [1, 3, 4])
        with pytest.raises(sa.InputError, match="bound"):
            converted((), [1, 3, 6])
    assert (mean, measured["total_weight"]) == (26 / 8, 8)
