from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.crypto import noise

F = np.float32
METRICS = tff.FederatedType(OrderedDict(loss=[F, F], examples=np.int64), tff.CLIENTS)
FINALIZERS = OrderedDict(
    loss=lambda pair: tf.math.divide_no_nan(*pair), examples=tf.identity
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]


def aggregate(aggregator, finalizers=FINALIZERS):
    inner = aggregator(finalizers)
    computation = tff.federated_computation(lambda metrics: inner(metrics), METRICS)
    assert not sa.audit(computation).leaks

    def run(*losses):
        with sa.simulate(min_clients=1):
            return computation([OrderedDict(loss=[x, 2], examples=2) for x in losses])

    return run


@pytest.fixture(scope="module")
def default():
    return aggregate(sa.secure_metrics())


@pytest.mark.parametrize("size", [1e-5, -3, 1e11])
def test_losses_of_any_usual_size(default, size):
    metrics = default(size, 3 * size)
    assert metrics["loss"] == pytest.approx(size, rel=1e-5)
    assert metrics["examples"] == 4
    assert not any(metrics["secure_sum_measurements"].values())


def test_a_non_finite_metric_is_left_out_alone(default):
    metrics = default(1, np.nan, np.inf)
    assert (metrics["loss"], metrics["examples"]) == (0.5, 6)
    assert metrics["secure_sum_measurements"]["nonfinite_count"] == 2


def test_a_metric_that_is_finite_nowhere_is_nan(default):
    assert np.isnan(default(np.nan, np.nan)["loss"])


def test_bounds_by_name():
    run = aggregate(sa.secure_metrics({"loss": 4}))
    metrics = run(2, 4)
    assert (metrics["loss"], metrics["examples"]) == (1.5, 4)
    with pytest.raises(sa.InputError, match="bound"):
        run(2, 100)


def test_scalars_sent_as_one_vector_come_back_in_their_places(monkeypatch):
    random = np.random.default_rng(0)

    def metrics():
        return OrderedDict(
            a=[F(random.normal()), random.normal(size=3).astype(F)],
            count=np.int32(random.integers(100)),
            bounded=[F(random.uniform()), F(random.uniform())],
            b=[np.float64(random.normal()), F(random.normal())],
        )

    clients = [metrics() for _ in range(4)]
    specs = tf.nest.map_structure(
        lambda one: tff.TensorType(one.dtype, one.shape), clients[0]
    )
    summed = sa.secure_metrics({"bounded": 1})(lambda totals: totals)
    computation = tff.federated_computation(
        lambda given: summed(given), tff.FederatedType(specs, tff.CLIENTS)
    )
    draws, integers = [], noise.integers
    monkeypatch.setattr(
        noise, "integers", lambda n, limit: draws.append(n) or integers(n, limit)
    )
    with sa.simulate():
        totals = computation(clients)

    for name in clients[0]:
        columns = zip(*(tf.nest.flatten(one[name]) for one in clients), strict=True)
        for total, column in zip(tf.nest.flatten(totals[name]), columns, strict=True):
            assert total.dtype == column[0].dtype
            np.testing.assert_allclose(total, np.sum(column, 0), atol=1e-6)
    # One draw of carry masks each for the vector, the bounded and the other scalars.
    assert len(draws) == 3 * len(clients)


def test_wrong_names_are_refused():
    with pytest.raises(sa.InputError, match="no metrics named"):
        aggregate(sa.secure_metrics({"los": 4}))
    with pytest.raises(sa.InputError, match="finalizers are for"):
        aggregate(sa.secure_metrics(), OrderedDict(loss=tf.identity))


def test_private_metrics_clip_and_release_only_what_is_named():
    metrics = aggregate(sa.private_metrics(0, {"loss": 2.5}))(1.5, 2e6, np.nan)
    assert metrics == {"loss": pytest.approx((1.5 + 2.5) / 2, rel=1e-5)}


def test_noise_does_not_wrap_an_integer_metric():
    counts = OrderedDict(n=tff.TensorType(np.uint8, [1000]))
    inner = sa.private_metrics(1, {"n": 10})(lambda totals: totals)
    computation = tff.federated_computation(
        lambda metrics: inner(metrics), tff.FederatedType(counts, tff.CLIENTS)
    )
    with sa.simulate():
        noisy = computation([{"n": np.zeros(1000, np.uint8)}] * 3)["n"]
    assert 10 < noisy.max() < 100


@pytest.mark.parametrize("model", [None, object, tf.keras.Sequential()])
def test_evaluation_needs_a_tff_model(model):
    with pytest.raises(sa.InputError, match="VariableModel"):
        sa.secure_metrics().process(model)


def test_private_metrics_split_the_budget():
    both = OrderedDict(a=tff.TensorType(F, [20_000]), b=tff.TensorType(F, [20_000]))
    inner = sa.private_metrics(3, {"a": 1, "b": 10})(lambda totals: totals)
    computation = tff.federated_computation(
        lambda metrics: inner(metrics), tff.FederatedType(both, tff.CLIENTS)
    )
    with sa.simulate():
        noisy = computation([dict.fromkeys(both, np.zeros(20_000, F))] * 3)
    assert noisy["a"].std() == pytest.approx(3 * 2**0.5, rel=0.03)
    assert noisy["b"].std() == pytest.approx(30 * 2**0.5, rel=0.03)


def test_fed_avg_agrees_with_stock_and_converts_to_map_reduce(model_fn, cohort):
    def build(**aggregators):
        return tff.learning.algorithms.build_weighted_fed_avg(
            model_fn, tff.learning.optimizers.build_sgdm(0.05), **aggregators
        )

    ours = build(
        model_aggregator=sa.robust_mean(clip=10), metrics_aggregator=sa.secure_metrics()
    )
    assert not sa.audit(ours.next).leaks
    form = tff.backends.mapreduce.get_map_reduce_form_for_computation(ours.next)
    converted = tff.backends.mapreduce.get_computation_for_map_reduce_form(form)
    plain = build()
    with sa.simulate(strict=False):
        expected = plain.next(plain.initialize(), cohort)
        outputs = [f(ours.initialize(), cohort) for f in (ours.next, converted)]
    for state, metrics in outputs:
        np.testing.assert_allclose(
            next(leaf for leaf in tf.nest.flatten(state) if leaf.shape == (3, 1)),
            expected.state.global_model_weights.trainable[0],
            atol=1e-5,
        )
        for name, value in expected.metrics["client_work"]["train"].items():
            assert metrics["client_work"]["train"][name] == pytest.approx(value)


@pytest.mark.parametrize("functional", [False, True])
def test_stock_evaluation(model_fn, cohort, functional):
    model = model_fn
    if functional:
        layer = tf.keras.layers.Dense(1, input_shape=(3,), kernel_initializer="zeros")
        model = tff.learning.models.functional_model_from_keras(
            tf.keras.Sequential([layer]),
            tf.keras.losses.MeanSquaredError(),
            cohort[0].element_spec,
            lambda: OrderedDict(loss=tf.keras.metrics.MeanSquaredError()),
        )
    process = tff.learning.algorithms.build_fed_eval(
        model, metrics_aggregation_process=sa.secure_metrics().process(model)
    )
    assert not sa.audit(process.next).leaks
    with sa.simulate(strict=True):
        metrics = process.next(process.initialize(), cohort).metrics
    labels = np.concatenate([y for dataset in cohort for _, y in dataset])
    loss = metrics["client_work"]["eval"]["current_round_metrics"]["loss"]
    assert loss == pytest.approx(np.mean(labels**2), rel=1e-5)
