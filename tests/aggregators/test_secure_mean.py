"""With no options a mean is NumPy's, or an error that says why it cannot be."""

import functools
import math

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow

F = np.float32
VECTOR = tff.TensorType(F, [4])
SCALES = [1e-9, 1e-4, 1, 1e4, 1e9]


def rounds_of(factory, value_type=F):
    weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
    process = factory.create(value_type, *[tff.TensorType(F)] * weighted)
    return lambda *inputs: process.next(process.initialize(), *inputs)


def inside_a_computation(value_type=F, **options):
    @tff.federated_computation(
        tff.FederatedType(value_type, tff.CLIENTS), tff.FederatedType(F, tff.CLIENTS)
    )
    def mean(values, weights):
        return sa.federated_secure_mean(values, weights, **options)

    return mean


@functools.cache
def true_mean(name, value_type=F):
    if name == "federated_secure_mean":
        return inside_a_computation(value_type)
    run = rounds_of(getattr(sa, name)(), value_type)
    return lambda *inputs: run(*inputs).result


each_mean = pytest.mark.parametrize(
    "name", ["secure_mean", "mean_factory", "federated_secure_mean"]
)


@pytest.fixture(autouse=True)
def simulation():
    with sa.simulate():
        yield


@each_mean
def test_any_ordinary_scale_gives_numpys_mean(name, rng):
    for of_values in SCALES:
        for of_weights in SCALES:
            values = F(rng.normal(size=(5, 4)) * of_values)
            weights = F(rng.lognormal(size=5) * of_weights)
            expected = np.average(np.float64(values), 0, np.float64(weights))
            mean = true_mean(name, VECTOR)(list(values), list(weights))
            np.testing.assert_allclose(mean, expected, rtol=2**-23)


@pytest.mark.parametrize("scale", SCALES)
def test_unweighted_means_and_sums_are_true_too(scale, rng):
    values = F(rng.normal(size=(5, 4)) * scale)
    exact = np.float64(values)
    mean = rounds_of(sa.secure_mean(weighted=False), VECTOR)(list(values)).result
    total = rounds_of(sa.fixed_point_sum(), VECTOR)(list(values)).result
    np.testing.assert_allclose([mean, total], [exact.mean(0), exact.sum(0)], 2**-23)


@each_mean
@pytest.mark.parametrize(
    ("values", "weights", "error", "message"),
    [
        ([1, 2, math.nan], [1, 1, 1], sa.InputError, "NaN"),
        ([1, 2, 1e30], [1, 1, 1], sa.InputError, "bound"),
        ([1e-30] * 3, [1, 1, 1], sa.InputError, "too small"),
        ([1, 2, 3], [1, 1, 1e15], sa.InputError, "max_weight"),
        ([1, 2, 3], [1, 1, -1], sa.InputError, "negative"),
        ([1, 2, 3], [0, 0, 0], sa.RoundAborted, "Every weight is zero"),
        ([1, 2, 3], [0, 0, 1], sa.RoundAborted, "single client"),
    ],
)
def test_what_would_not_be_the_mean_is_refused(name, values, weights, error, message):
    with pytest.raises(error, match=message):
        true_mean(name)(values, weights)


def test_only_what_was_asked_for_is_clipped_or_zeroed():
    values, weights = [30, 40, 5000], [1, 1, 1]
    assert rounds_of(sa.secure_mean(clip=50))(values, weights).result == 40
    assert rounds_of(sa.secure_mean(zero=50))(values, weights).result == 35


def test_a_bound_in_a_computation_never_clips():
    with pytest.raises(sa.InputError, match="bound"):
        inside_a_computation(bound=50)([72, 73, 74], [1, 1, 1])
    with pytest.raises(sa.InputError, match="max_weight"):
        inside_a_computation(max_weight=10)([1, 2, 3], [1, 1, 11])


def test_a_mean_of_integers_is_not_rounded():
    mean = true_mean("secure_mean", np.int32)
    assert mean([2, 4, 6], [1, 1, 1]) == 4
    with pytest.raises(sa.InputError, match="Cast the values to floats"):
        mean([1, 2, 2], [1, 1, 1])


@pytest.mark.parametrize("weights", [[2e6, 2e6, 8e7], [1e-8] * 3])
def test_robust_mean_refuses_weights_that_it_cannot_carry(weights):
    with pytest.raises(sa.InputError, match="max_weight"):
        rounds_of(sa.robust_mean())([0.1, 0.2, 0.3], weights)


def test_a_sum_that_few_bits_round_away_is_refused():
    with pytest.raises(sa.InputError, match="more bits"):
        rounds_of(sa.fixed_point_sum(100, bits=3))([0.1, 0.2, 0.3])


LONE = [100, 200, 300, 400, 0.7317], [1] * 5


def test_one_clients_value_is_not_released():
    run = rounds_of(sa.secure_mean(zero=10))
    with pytest.raises(sa.RoundAborted, match="single client"):
        run(*LONE)
    with sa.simulate(min_clients=1):
        assert run(*LONE).result == F(0.7317)


def test_an_adaptive_threshold_moves_on_while_the_result_is_withheld():
    process = sa.robust_mean().create(F, F)
    first = process.next(process.initialize(), *LONE)
    assert (first.result, first.measurements["total_weight"]) == (0, 0)
    assert first.measurements["withheld"] == 1
    second = process.next(first.state, *LONE)
    assert second.measurements["zeroing_norm"] > first.measurements["zeroing_norm"]


def test_the_history_shows_withheld_rounds_and_only_those():
    process = sa.robust_mean(weighted=False).create(F)
    lone, usual = (
        sa.run_experiment(process, values, 1, progress=False).history
        for values in (LONE[0], [0.1, 0.2, 0.3])
    )
    assert lone.withheld.tolist() == [1]
    assert "withheld" not in usual


@pytest.mark.parametrize(
    "factory",
    [
        sa.secure_mean(),
        sa.robust_mean(),
        sa.robust_mean(clip=1.0, weighted=False),
        sa.clipping_factory(1.0, sa.fixed_point_sum(1.0)),
        tff.learning.secure_aggregator(),
    ],
    ids=range(5),
)
def test_verified_refuses_an_update_without_a_proven_norm(factory):
    weights = [[1] * 3] * isinstance(
        factory, tff.aggregators.WeightedAggregationFactory
    )
    run = rounds_of(factory, VECTOR)
    with (
        sa.simulate(sa.Verified()),
        pytest.raises(sa.InputError, match="verified_mean"),
    ):
        run([np.zeros(4, F)] * 3, *weights)


def test_verified_takes_a_fixed_bound_on_each_element():
    with sa.simulate(sa.Verified()):
        assert rounds_of(sa.fixed_point_sum(4))([1, 2, 3]).result == 6


@pytest.mark.parametrize(
    "make", [sa.robust_mean, sa.clipping_factory, sa.zeroing_factory]
)
def test_values_that_a_norms_step_rounds_away_are_refused(make):
    with pytest.raises(sa.InputError, match="too small"):
        rounds_of(make())([1e-8] * 3, [1] * 3)
    assert rounds_of(make())([0] * 3, [1] * 3).result == 0


@pytest.mark.parametrize(
    "compute",
    [
        lambda readings: sa.build_statistics(lower=0, upper=1)(readings)["mean"],
        lambda readings: sa.build_quantiles(0.5, lower=0, upper=1)(readings),
        lambda readings: sa.build_histogram([0, 1])(readings)[0] / 2,
        lambda readings: sa.build_share_above()(readings, 0.0) / 2,
    ],
    ids=range(4),
)
def test_one_clients_readings_are_not_released(compute):
    readings = [[0.5], [], [math.nan]]
    with pytest.raises(sa.RoundAborted, match="single client"):
        compute(readings)
    with sa.simulate(min_clients=1):
        assert compute(readings) == pytest.approx(0.5, abs=1e-3)


def test_the_loss_of_the_only_client_with_examples_is_not_released(model_fn, cohort):
    process = sa.build_fed_avg(model_fn, tff.learning.optimizers.build_sgdm(0.1))
    for useful in 1, 2:
        data = [*cohort[:useful], *[cohort[0].take(0)] * (3 - useful)]
        metrics = process.next(process.initialize(), data).metrics
        assert np.isnan(metrics["training"]["loss"]) == (useful == 1)
