from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow

sgd = tff.learning.optimizers.build_sgdm
SPEC = OrderedDict(x=tf.TensorSpec([None, 2]), y=tf.TensorSpec([None, 1]))
RANDOM = np.random.default_rng(0)
ROWS = [
    (RANDOM.normal(size=(n, 2)).astype("f"), RANDOM.normal(size=(n, 1)).astype("f"))
    for n in (2, 5, 8, 3)
]
SIZES = [len(x) for x, _ in ROWS]


def dataset(x, y):
    return tf.data.Dataset.from_tensor_slices(OrderedDict(x=x, y=y)).batch(4)


DATA = [dataset(x, y) for x, y in ROWS]


def model_of(*first_layers):
    def model_fn():
        last = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        layers = [tf.keras.Input([2]), *(make() for make in first_layers), last]
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential(layers), tf.keras.losses.MeanSquaredError(), SPEC
        )

    return model_fn


linear = model_of()


def numpy_changes(kernel, rate):
    changes = []
    for x, y in ROWS:
        local = kernel.copy()
        for start in range(0, len(x), 4):
            a, b = x[start : start + 4], y[start : start + 4]
            local -= rate * 2 * a.T @ (a @ local - b) / len(a)
        changes.append(kernel - local)
    return np.array(changes)


def train(process, rounds=1, data=DATA):
    state = process.initialize()
    for _ in range(rounds):
        state, metrics = process.next(state, data)
    return process.get_model_weights(state), metrics


@pytest.fixture(autouse=True)
def run():
    with sa.simulate(strict=False) as run:
        yield run


@pytest.fixture(scope="module")
def default():
    return sa.build_fed_avg(linear, sgd(0.1))


def test_default_is_the_weighted_mean_of_local_training(default):
    weights, metrics = train(default)
    start = np.ones((2, 1))
    expected = start - np.average(numpy_changes(start, 0.1), 0, SIZES)
    assert metrics["aggregation"]["clipped_count"] == 0
    np.testing.assert_allclose(weights.trainable[0], expected, atol=1e-5)
    assert list(metrics)[:3] == ["broadcast", "aggregation", "training"]
    assert metrics["training"]["num_examples"] == sum(SIZES)
    assert (metrics["round_number"], metrics["effective_clients"]) == (1, 4)


def test_default_is_a_learning_process_without_leaks(default):
    assert isinstance(default, tff.learning.templates.LearningProcess)
    assert not sa.audit(default.next).leaks


def test_empty_and_nan_clients_are_not_effective_and_change_nothing(default):
    x, y = ROWS[0]
    useless = [dataset(x[:0], y[:0]), dataset(x * np.nan, y)]
    weights, metrics = train(default, data=DATA + useless)
    assert metrics["effective_clients"] == 4
    assert np.isfinite(metrics["training"]["loss"])
    np.testing.assert_allclose(
        weights.trainable[0], train(default)[0].trainable[0], atol=1e-6
    )


def test_weights_and_hyperparameters_can_be_set(default):
    state = default.initialize()
    start = np.float32([[0.5], [-0.5]])
    state = default.set_model_weights(
        state, tff.learning.models.ModelWeights([start], [])
    )
    hparams = default.get_hparams(state)
    hparams["client"]["learning_rate"] = np.float32(0.05)
    hparams["server"]["learning_rate"] = np.float32(2)
    state = default.next(default.set_hparams(state, hparams), DATA).state
    expected = start - 2 * np.average(numpy_changes(start, 0.05), 0, SIZES)
    np.testing.assert_allclose(
        state.global_model_weights.trainable[0], expected, atol=1e-5
    )


def test_converts_to_a_map_reduce_form_with_the_same_results(default):
    mapreduce = tff.backends.mapreduce
    form = mapreduce.get_map_reduce_form_for_computation(default.next)
    assert form.securely_aggregates_tensors
    converted = mapreduce.get_computation_for_map_reduce_form(form)
    state = default.initialize()
    leaves = [
        tff.structure.flatten(tff.structure.from_container(result, recursive=True))
        for result in (converted(state, DATA), default.next(state, DATA))
    ]
    for actual, expected in zip(*leaves, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert not sa.audit(converted).leaks


@pytest.mark.filterwarnings("ignore")
def test_fed_adam_with_client_momentum_agrees_with_tff():
    optimizers = sgd(0.1, 0.5), tff.learning.optimizers.build_adam(0.1)
    ours = sa.build_fed_avg(
        linear, *optimizers, model_aggregator=sa.robust_mean(zero=None, clip=10.0)
    )
    theirs = tff.learning.algorithms.build_weighted_fed_avg(linear, *optimizers)
    weights, metrics = train(ours, 4)
    their_weights, their_metrics = train(theirs, 4)
    np.testing.assert_allclose(weights.trainable, their_weights.trainable, atol=1e-4)
    assert metrics["training"]["loss"] == pytest.approx(
        their_metrics["client_work"]["train"]["loss"], abs=1e-3
    )


def test_schedule_server_momentum_and_unweighted_mean():
    process = sa.build_fed_avg(
        linear,
        sgd(99.0),
        sgd(1.0, 0.9),
        client_learning_rate_fn=lambda done: 0.1 / tf.cast(done + 1, tf.float32),
        model_aggregator=sa.robust_mean(zero=None, clip=10.0, weighted=False),
    )
    kernel, velocity = np.ones((2, 1)), 0
    for done in range(3):
        velocity = 0.9 * velocity + numpy_changes(kernel, 0.1 / (done + 1)).mean(0)
        kernel = kernel - velocity
    np.testing.assert_allclose(train(process, 3)[0].trainable[0], kernel, atol=1e-4)


def test_clients_train_from_what_a_stateful_distributor_sends():
    @tff.federated_computation
    def initialize():
        return tff.federated_value(np.float32(1), tff.SERVER)

    weights_type = tff.learning.models.weights_type_from_model(linear)

    @tff.federated_computation(
        initialize.type_signature.result, tff.FederatedType(weights_type, tff.SERVER)
    )
    def send_scaled(factor, weights):
        scale = tff.tensorflow.computation(
            lambda f, w: (f / 2, tf.nest.map_structure(lambda v: v * f, w))
        )
        halved, scaled = tff.federated_map(scale, (factor, weights))
        return tff.templates.MeasuredProcessOutput(
            halved, tff.federated_broadcast(scaled), factor
        )

    process = sa.build_fed_avg(
        linear,
        sgd(0.1),
        model_distributor=tff.learning.templates.DistributionProcess(
            initialize, send_scaled
        ),
        model_aggregator=sa.robust_mean(zero=None, clip=10.0),
    )
    kernel = np.ones((2, 1))
    for factor in (1, 0.5):
        kernel = kernel - np.average(numpy_changes(kernel * factor, 0.1), 0, SIZES)
    weights, metrics = train(process, 2)
    assert metrics["broadcast"] == 0.5
    np.testing.assert_allclose(weights.trainable[0], kernel, atol=1e-4)


def frozen_identity():
    return tf.keras.layers.Dense(
        2, use_bias=False, kernel_initializer="identity", trainable=False
    )


def test_batch_norm_statistics_are_averaged_past_the_server_optimizer():
    process = sa.build_fed_avg(
        model_of(
            lambda: tf.keras.layers.BatchNormalization(momentum=0.5), frozen_identity
        ),
        sgd(0.1),
        sgd(0.0),
        model_aggregator=sa.robust_mean(zero=None, clip=10.0),
    )
    means = []
    for x, _ in ROWS:
        mean = 0
        for start in range(0, len(x), 4):
            mean = (mean + x[start : start + 4].mean(0)) / 2
        means.append(mean)
    weights, _ = train(process)
    np.testing.assert_allclose(
        weights.non_trainable[0], np.average(means, 0, SIZES), atol=1e-4
    )
    np.testing.assert_array_equal(weights.trainable[-1], np.ones((2, 1)))


def test_a_private_round_sums_no_metrics_and_leaves_frozen_layers_alone():
    process = sa.build_fed_avg(
        model_of(frozen_identity),
        sgd(0.1),
        model_aggregator=sa.private_mean(1.0, 5, clip=1.0),
    )
    x, y = ROWS[0]
    weights, metrics = train(process, data=[*DATA, dataset(x[:0], y[:0])])
    assert not metrics["training"]
    assert metrics["effective_clients"] == 5  # It does not show who had data.
    np.testing.assert_array_equal(weights.non_trainable[0], np.eye(2))


def test_a_faulty_client_scales_its_update():
    process = sa.build_fed_avg(
        linear,
        sgd(0.1),
        model_aggregator=sa.robust_mean(zero=None, clip=10.0),
        faulty_clients=True,
    )
    factors = np.float32([1, -3, 1, 1])
    changes = numpy_changes(np.ones((2, 1)), 0.1) * factors[:, None, None]
    weights, _ = train(process, data=list(zip(DATA, factors, strict=True)))
    np.testing.assert_allclose(
        weights.trainable[0], 1 - np.average(changes, 0, SIZES), atol=1e-4
    )


def side_by_side(*aggregators):
    """A user's own function around some metrics aggregators."""

    def aggregator(finalizers):
        parts = [one(finalizers) for one in aggregators]
        return lambda metrics: tff.federated_zip([part(metrics) for part in parts])

    return aggregator


class ClaimsAnEpsilon:
    epsilon = 0.0

    def __call__(self, finalizers):
        return sa.secure_metrics()(finalizers)


NOISED = sa.private_metrics(1.0, {"loss": 10})


@pytest.mark.parametrize("metrics", [NOISED, side_by_side(NOISED, sa.no_metrics())])
def test_noised_metrics_count_as_private_whatever_wraps_them(metrics):
    mean = sa.private_mean(1.0, 3, clip=1.0)
    process = sa.build_fed_avg(
        linear, sgd(), model_aggregator=mean, metrics_aggregator=metrics
    )
    assert not sa.audit(process.next).uncovered


@pytest.mark.parametrize(
    "metrics",
    [
        ClaimsAnEpsilon(),
        side_by_side(NOISED, sa.secure_metrics()),
        tff.learning.metrics.sum_then_finalize,
    ],
)
def test_any_exact_metric_is_refused_under_privacy(metrics):
    with pytest.raises(sa.InputError, match="privacy budget"):
        sa.build_fed_avg(linear, sgd(), private=True, metrics_aggregator=metrics)


def test_evaluation_pools_all_examples_securely():
    evaluate = sa.build_federated_evaluation(linear)
    kernel = np.float32([[2], [-1]])
    metrics = evaluate(tff.learning.models.ModelWeights([kernel], []), DATA)
    x, y = (np.concatenate(part) for part in zip(*ROWS, strict=True))
    assert metrics["loss"] == pytest.approx(np.mean((x @ kernel - y) ** 2), abs=1e-3)
    assert metrics["num_examples"] == len(x)
    assert not sa.audit(evaluate).leaks


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_fn": lambda: tf.keras.Sequential()}, "from_keras_model"),
        ({"model_fn": None}, "builds a new model"),
        ({"client_optimizer_fn": tf.keras.optimizers.SGD}, "client_optimizer_fn"),
        ({"server_optimizer_fn": 1.0}, "server_optimizer_fn"),
        ({"client_learning_rate_fn": 0.1}, "function of the round"),
        ({"model_aggregator": "mean"}, "factory"),
        ({"model_distributor": print}, "DistributionProcess"),
        ({"private": True, "metrics_aggregator": print}, "privacy budget"),
    ],
)
def test_bad_settings_fail_when_built(change, message):
    with pytest.raises(sa.InputError, match=message):
        sa.build_fed_avg(**{"model_fn": linear, "client_optimizer_fn": sgd(), **change})
