import math

import dp_accounting
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp
from tensorflow.python.framework import config as tensorflow_config
from tensorflow_privacy.privacy.dp_query import nested_query

import tff_secagg as sa
from tff_secagg.aggregators.privacy import skellam

pytestmark = pytest.mark.slow

F = np.float32
LENGTH = 2**14  # A variance is then measured to 1.1%.
ZEROS = np.zeros(LENGTH, F)
MEANS = [sa.private_mean, sa.distributed_private_mean]
DELTA = 1e-5


def gaussian_epsilon(multiplier, rounds, rate=1.0):
    event = dp_accounting.GaussianDpEvent(float(multiplier))
    if rate < 1:
        event = dp_accounting.PoissonSampledDpEvent(rate, event)
    accountant = dp_accounting.pld.PLDAccountant()
    return accountant.compose(event, rounds).get_epsilon(DELTA)


def independent(first, second):
    return abs(np.corrcoef(first, second)[0, 1]) < 0.05


@pytest.fixture(autouse=True)
def seeded_tensorflow():
    """No test here may depend on TensorFlow being unseeded."""
    tf.random.set_seed(0)
    yield
    tf.random.set_seed(None)


@pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
@pytest.mark.parametrize(
    "ours",
    [
        lambda: sa.private_mean(0, 8),
        lambda: sa.distributed_private_mean(0, 8, min_clients=6, bits=28),
    ],
)
def test_without_noise_it_follows_tff(driver, rng, ours):
    example = [np.zeros(5, F), F(0)]
    stock = tff.aggregators.DifferentiallyPrivateFactory.gaussian_adaptive(0.0, 8)
    run, theirs = driver(ours(), example), driver(stock, example)
    for size in rng.integers(6, 11, 20):
        values = [[rng.normal(0, 0.1, 5).astype(F), F(0.1)] for _ in range(size)]
        (mean, _), (expected, _) = run(values), theirs(values)
        np.testing.assert_allclose(np.hstack(mean), np.hstack(expected), atol=3e-6)


@pytest.mark.parametrize("gone", [(), (0, 1, 2, 3)])
def test_central_noise_matches_the_accountant(driver, gone):
    factory = sa.private_mean(1.2, 10, clip=sa.Quantile(0.5, initial=3, noise=1))
    run = driver(factory, ZEROS, dropout=sa.Dropout(clients=gone, phase="start"))
    first, measured = run([ZEROS] * 10)
    stddev = 3 * (1.2**-2 - 2**-2) ** -0.5 / 10
    assert measured["noise_stddev"] == pytest.approx(stddev)
    assert first.var() == pytest.approx(stddev**2, rel=0.06)
    assert independent(first, run.reset()([ZEROS] * 10)[0])


@pytest.mark.parametrize(("gone", "contributors"), [((), 10), ((0, 1, 2, 3), 6)])
def test_distributed_noise_matches_the_accountant(driver, gone, contributors):
    factory = sa.distributed_private_mean(
        1.2, 10, clip=3, min_clients=6, corrupt_clients=1
    )
    run = driver(factory, ZEROS, dropout=sa.Dropout(clients=gone, phase="start"))
    first, measured = run([ZEROS] * 10)
    # Five honest clients give all that is accounted for. Had the clients drawn the
    # same noise, the variance would grow with the square of their number.
    variance = (1.2 * 3 / 10) ** 2 * contributors / 5
    assert variance <= measured["noise_stddev"] ** 2 <= variance * 1.001
    assert first.var() == pytest.approx(variance, rel=0.06)
    assert independent(first, run([ZEROS] * 10)[0])


def test_distributed_votes_are_noised_by_the_clients(driver):
    clip = sa.Quantile(0.5, initial=1, rate=0.1, noise=0.4)
    run = driver(sa.distributed_private_mean(0.1, 4, clip=clip, min_clients=2), F(0))
    norms = [run([0, 100])[1]["clipping_norm"] for _ in range(200)]
    assert np.diff(np.log(norms)).std() == pytest.approx(0.1 * 0.4 / 4, rel=0.25)


@pytest.mark.parametrize(
    "protocol", [sa.Additive(), sa.Pairwise(dropout=0.5)], ids=repr
)
def test_below_the_minimum_nothing_is_unmasked(driver, protocol):
    factory = sa.distributed_private_mean(0.1, 10, min_clients=8)

    def phases(gone):
        run = driver(
            factory,
            F(0),
            protocol=protocol,
            dropout=sa.Dropout(clients=range(gone)),
            transcript=True,
        )
        run([0] * 10)
        return {message.phase for message in run.run.rounds[-1].transcript}

    revealing = {"release", "unmask"}
    assert phases(2) & revealing
    with pytest.raises(sa.RoundAborted, match="8") as aborted:
        phases(3)
    sent = {message.phase for message in aborted.value.report.transcript}
    assert "upload" in sent
    assert not sent & revealing


def test_a_protocol_that_would_reveal_carries_refuses(driver):
    factory = sa.distributed_private_mean(0.1, 5)
    with pytest.raises(sa.SecAggError, match="carries"):
        driver(factory, F(0), protocol=sa.Threshold())([0] * 5)


def test_the_ring_has_room_for_its_cohort_and_refuses_more(driver):
    value = np.r_[1, np.zeros(999)].astype(F)
    run = driver(sa.distributed_private_mean(0, 10, clip=1, bits=12), value)
    np.testing.assert_allclose(run([value] * 20)[0], 2 * value, atol=0.01)
    with pytest.raises(sa.SecAggError, match="max_clients"):
        run([value] * 21)


@pytest.mark.parametrize("mean", MEANS)
def test_only_noised_numbers_are_released(driver, mean):
    run = driver(mean(0.01, 4, zero=sa.Quantile(0.98), clip=1), np.zeros(2, F))
    result, measured = run(np.array([[3, 4], [3, 4], [np.nan, 0], [1e9, 0]], F))
    np.testing.assert_allclose(result, [0.3, 0.4], atol=0.02)
    names = ["zeroing_norm", "clipping_norm", "noise_stddev"]
    if mean is sa.distributed_private_mean:
        names += "expected_error", "wrapped"
    assert list(measured) == names
    audit = sa.audit(run.process.next)
    assert not audit.leaks
    assert len(audit.released) == (2 if mean is sa.private_mean else 3)


@pytest.mark.parametrize(("multiplier", "shift"), [(0.5, 1), (1, 1), (0.7, 3), (2, 4)])
@pytest.mark.parametrize("order", [2, 3, 8])
def test_skellam_noise_costs_no_more_than_its_gaussian(multiplier, shift, order):
    variance = skellam.variance_for(multiplier, shift)
    points = np.arange(-110, 111)
    log_p, log_q = (
        np.log(scipy.special.ive(np.abs(points - centre), variance))
        for centre in (shift, 0)
    )
    exact = scipy.special.logsumexp(order * log_p + (1 - order) * log_q) / (order - 1)
    assert 0 < exact <= order / (2 * multiplier**2)


def test_a_query_runs_over_the_secure_sum(driver):
    factory = sa.private_query(tfp.GaussianSumQuery(2.0, 0.01))
    run = driver(factory, ZEROS)
    first, _ = run([ZEROS + 1, ZEROS + np.nan, ZEROS + 1])
    assert first.mean() == pytest.approx(4 / math.sqrt(LENGTH), rel=0.02)
    assert first.var() == pytest.approx(1e-4, rel=0.06)
    assert independent(first, run([ZEROS] * 3)[0])
    assert len(sa.audit(run.process.next).released) == 1
    assert not sa.audit(run.process.next).leaks


def test_a_stateful_query_runs_and_has_no_epsilon_without_an_event(driver):
    specs = tf.TensorSpec([2])
    query = tfp.TreeResidualSumQuery.build_l2_gaussian_query(1.0, 0.0, specs)
    factory = sa.private_query(query, bound=1)
    total, _ = driver(factory, np.zeros(2, F))(np.array([[3, 4], [0, 0.5]], F))
    np.testing.assert_allclose(total, [0.6, 1.3], atol=1e-6)
    with pytest.raises(sa.InputError, match="no Rényi bound"):
        factory.epsilon(1, DELTA)


def test_a_query_whose_noise_shrinks_has_no_epsilon():
    class Shrinking(tfp.GaussianSumQuery):
        def get_noised_result(self, sample_state, global_state):
            total, state, event = super().get_noised_result(sample_state, global_state)
            return total, state._replace(stddev=state.stddev * 0.999), event

    with pytest.raises(sa.InputError, match="from round to round"):
        sa.private_query(Shrinking(1.0, 1.0)).epsilon(1000, DELTA)


def test_a_nested_query_pays_for_each_branch_once_its_type_is_known():
    query = nested_query.NestedSumQuery([tfp.GaussianSumQuery(1.0, 2.0)] * 4)
    factory = sa.private_query(query)
    with pytest.raises(sa.InputError, match="Call create"):
        factory.epsilon(5, DELTA)
    factory.create([F] * 4)
    assert factory.epsilon(5, DELTA) == pytest.approx(gaussian_epsilon(1, 5))


def test_deterministic_mode_refuses_a_query_and_leaves_our_noise_fresh(driver):
    tf.config.experimental.enable_op_determinism()
    try:
        with pytest.raises(sa.InputError, match="enable_op_determinism"):
            sa.private_query(tfp.GaussianSumQuery(1.0, 1.0)).create(F)
        for mean in MEANS:
            run = driver(mean(1, 1, clip=1), ZEROS)
            assert independent(run([ZEROS])[0], run.reset()([ZEROS])[0])
    finally:
        tensorflow_config.disable_op_determinism()


def test_epsilon_is_dp_accountings():
    expected = gaussian_epsilon(2, 30)
    query = tfp.QuantileAdaptiveClipSumQuery(1.0, 2.5, 0.5, 0.2, 5 / 3, 100)
    for factory in sa.private_mean(2, 100), sa.private_query(query):
        assert factory.epsilon(30, DELTA) == pytest.approx(expected, rel=1e-5)
        assert factory.epsilon(0, DELTA) == 0
        assert factory.epsilon(30, DELTA, sampling_rate=0.1) == pytest.approx(
            gaussian_epsilon(2, 30, 0.1), rel=1e-3
        )
    renyi = dp_accounting.rdp.RdpAccountant(range(2, 64))
    renyi.compose(dp_accounting.GaussianDpEvent(2.0), 30)
    distributed = sa.distributed_private_mean(2, 100).epsilon(30, DELTA)
    assert expected < distributed == pytest.approx(renyi.get_epsilon(DELTA))
    assert sa.private_mean(0, 100).epsilon(1, DELTA) == math.inf


def test_budgets_add_up():
    spenders = [sa.private_mean(2.5, 100), sa.private_metrics(10 / 3, {"loss": 1})]
    total = sa.total_epsilon([*spenders, sa.no_metrics()], 30, DELTA)
    assert total == pytest.approx(gaussian_epsilon(2, 30))
    with pytest.raises(sa.InputError, match="no ε covers"):
        sa.total_epsilon([*spenders, sa.secure_metrics()], 30, DELTA)


@pytest.mark.parametrize("epsilon", [0.01, 1, 500])
@pytest.mark.parametrize("mean", MEANS)
def test_noise_for_a_target(mean, epsilon):
    distributed = mean is sa.distributed_private_mean
    noise = sa.noise_for_epsilon(epsilon, 50, DELTA, distributed=distributed)
    assert 0.999 * epsilon < mean(noise, 10, clip=1).epsilon(50, DELTA) <= epsilon


def test_a_budget_that_no_noise_meets_is_refused():
    with pytest.raises(sa.InputError, match="No useful noise"):
        sa.noise_for_epsilon(1e-6, 10**6, 1e-12)


def test_noise_for_a_target_with_sampling():
    noise = sa.noise_for_epsilon(2, 100, DELTA, sampling_rate=0.01)
    assert 1.99 < gaussian_epsilon(noise, 100, 0.01) <= 2


@pytest.mark.parametrize("mean", MEANS)
def test_too_few_clients_for_adaptive_clipping_says_what_to_change(mean):
    with pytest.raises(sa.InputError, match=r"clip=Quantile\(0.5, noise=2\)"):
        mean(1.0, 10)
    assert mean(1.0, 10, clip=sa.Quantile(0.5, noise=2)).epsilon(1, DELTA) > 0
    assert mean(1.0, 11).epsilon(1, DELTA) > 0


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: sa.private_mean(-1, 10), "noise_multiplier"),
        (lambda: sa.private_mean(1, 0), "expected_clients"),
        (lambda: sa.private_mean(1, 99, clip=None), "must clip"),
        (lambda: sa.private_mean(1, 99, clip=sa.Quantile(0.5, noise=0)), "budget"),
        (lambda: sa.private_mean(1, 12, zero=sa.Quantile(0.9)), "budget"),
        (lambda: sa.private_mean(1, 99).create([F, np.int64]), "floats only"),
        (lambda: sa.private_mean(1, 99).epsilon(1, 0), "delta"),
        (lambda: sa.private_mean(1, 99).epsilon(-1, DELTA), "rounds"),
        (
            lambda: sa.private_mean(1, 10, clip=1, zero=sa.Quantile(0.9)),
            r"Give zero a fixed number.*zero=Quantile\(0.9, noise=2\)",
        ),
        (lambda: sa.total_epsilon([], 1, DELTA), "at least one"),
        (lambda: sa.total_epsilon(sa.private_mean(1, 99), 1, DELTA), "a list"),
        (lambda: sa.private_metrics(1, {}), "clip must map"),
        (lambda: sa.private_query(object()), "sum query"),
        (lambda: sa.distributed_private_mean(1, 99, min_clients=100), "min_clients"),
        (lambda: sa.distributed_private_mean(1, 99, corrupt_clients=99), "corrupt"),
        (
            lambda: sa.distributed_private_mean(1, 99, bits=8).create((F, [10**6])),
            "Use bits=14",
        ),
        (
            lambda: sa.distributed_private_mean(1, 99).epsilon(
                1, DELTA, sampling_rate=0.1
            ),
            "knows each cohort",
        ),
    ],
)
def test_bad_settings_fail_when_built(build, message):
    with pytest.raises(sa.InputError, match=message):
        build()


def test_an_unaccountable_estimator_is_refused():
    estimate = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(1.0, 0.5, 1.0)
    with pytest.raises(sa.InputError, match="accounted"):
        sa.private_mean(1, 100, clip=estimate)


def test_private_fed_avg_sums_no_metrics_and_converts_to_map_reduce(model_fn, cohort):
    process = tff.learning.algorithms.build_unweighted_fed_avg(
        model_fn,
        tff.learning.optimizers.build_sgdm(0.05),
        model_aggregator=sa.distributed_private_mean(0.01, 4),
        metrics_aggregator=sa.no_metrics(),
    )
    form = tff.backends.mapreduce.get_map_reduce_form_for_computation(process.next)
    converted = tff.backends.mapreduce.get_computation_for_map_reduce_form(form)
    with sa.simulate(min_clients=1):
        state, metrics = converted(process.initialize(), cohort)
        with pytest.raises(sa.RoundAborted):
            converted(state, cohort[:3])
    assert not metrics["client_work"]["train"]
    kernel = next(leaf for leaf in tf.nest.flatten(state) if leaf.shape == (3, 1))
    assert 0.02 < np.linalg.norm(kernel) < 0.11
