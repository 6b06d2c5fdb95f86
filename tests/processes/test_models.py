"""The kinds of model that the processes take."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.processes.local import LocalModel

pytestmark = pytest.mark.slow

layers, models = tf.keras.layers, tff.learning.models
X = np.random.default_rng(0).normal(2, 1, (12, 2)).astype(np.float32)
Y = X @ np.float32([[1], [-2]])
CLIENTS = [
    tf.data.Dataset.from_tensor_slices((X[i : i + 4], Y[i : i + 4])).batch(2)
    for i in (0, 4, 8)
]
SPEC = CLIENTS[0].element_spec
SGD = tff.learning.optimizers.build_sgdm(0.05)


def keras_model(*first):
    last = layers.Dense(1, kernel_initializer="ones")
    return tf.keras.Sequential([tf.keras.Input([2]), *first, last])


def variable_model(*first):
    return models.from_keras_model(
        keras_model(*first), tf.keras.losses.MeanSquaredError(), SPEC
    )


def test_a_functional_model_trains_and_evaluates_as_numpy_says():
    model = models.functional_model_from_keras(
        keras_model,
        tf.keras.losses.MeanSquaredError(),
        SPEC,
        lambda: {"mae": tf.keras.metrics.MeanAbsoluteError()},
    )
    mean = sa.robust_mean(zero=None, clip=10.0)
    process = sa.build_fed_avg(model, SGD, model_aggregator=mean)
    with sa.simulate(strict=True):
        state, _ = process.next(process.initialize(), CLIENTS)
        weights = process.get_model_weights(state)
        metrics = sa.build_federated_evaluation(model)(weights, CLIENTS)

    inputs, trained = np.c_[X, np.ones(12)], []
    for start in 0, 4, 8:
        w = np.array([[1.0], [1], [0]])
        for rows in slice(start, start + 2), slice(start + 2, start + 4):
            w -= 0.05 * inputs[rows].T @ (inputs[rows] @ w - Y[rows])
        trained.append(w)
    w = np.mean(trained, 0)
    np.testing.assert_allclose(np.vstack(weights.trainable), w, atol=1e-4)
    errors = inputs @ w - Y
    assert metrics["loss"] == pytest.approx(np.mean(errors**2), 1e-3)
    assert metrics["mae"] == pytest.approx(np.mean(abs(errors)), 1e-3)


def test_only_what_training_writes_counts_as_a_statistic():
    with tf.Graph().as_default():
        model = LocalModel(
            lambda: variable_model(
                layers.Normalization(),
                layers.BatchNormalization(trainable=False),
                layers.BatchNormalization(name="live"),
                layers.Dense(2, trainable=False),
            )
        )
        sent = [model.weights.non_trainable[i] for i in model.statistics_positions()]
    assert [v.name for v in sent] == ["live/moving_mean:0", "live/moving_variance:0"]


def test_privacy_noise_leaves_frozen_statistics_alone():
    process = sa.build_fed_avg(
        lambda: variable_model(
            layers.Normalization(), layers.BatchNormalization(trainable=False)
        ),
        SGD,
        model_aggregator=sa.private_mean(1.0, 3, clip=1.0),
    )
    with sa.simulate():
        state = process.initialize()
        before = state.global_model_weights
        after = process.next(state, CLIENTS).state.global_model_weights
    np.testing.assert_equal(list(after.non_trainable), list(before.non_trainable))
    assert np.isfinite(after.trainable[0]).all()
    assert (after.trainable[0] != before.trainable[0]).all()


def test_secure_metrics_serve_reconstruction():
    def model_fn():
        model = keras_model(layers.Dense(2, kernel_initializer="identity"))
        return models.ReconstructionModel.from_keras_model_and_layers(
            model,
            global_layers=model.layers[:1],
            local_layers=model.layers[1:],
            input_spec=SPEC,
        )

    def metrics_fn():
        return [tf.keras.metrics.MeanAbsoluteError("mae")]

    process = tff.learning.algorithms.build_fed_recon_eval(
        model_fn,
        loss_fn=tf.keras.losses.MeanSquaredError,
        metrics_fn=metrics_fn,
        dataset_split_fn=lambda rows: (rows.take(0), rows),
        metrics_aggregation_process=sa.secure_metrics().process(model_fn, metrics_fn),
    )
    with sa.simulate(strict=True):
        metrics = process.next(process.initialize(), CLIENTS).metrics
    pooled = metrics["client_work"]["eval"]["current_round_metrics"]
    errors = X.sum(1, keepdims=True) - Y
    assert pooled["loss"] == pytest.approx(np.mean(errors**2), 1e-5)
    assert pooled["mae"] == pytest.approx(np.mean(abs(errors)), 1e-5)


@pytest.mark.parametrize("binary", [False, True])
def test_vertical_learning_takes_one_output_for_a_flat_label(binary):
    y = (Y[:, 0] > Y.mean()).astype(np.int32) if binary else Y[:, 0]
    losses = tf.keras.losses
    slices = {"a": X[:, :1], "b": X[:, 1:], "c": X[:, :1]}
    process = sa.build_vertical_learning(
        lambda: tf.keras.Sequential([layers.Dense(1, kernel_initializer="ones")]),
        lambda: tf.keras.Sequential([layers.Dense(1, kernel_initializer="ones")]),
        loss=losses.BinaryCrossentropy(True) if binary else losses.MeanSquaredError(),
        optimizer=SGD,
        example_batch=(slices, y),
    )
    with sa.simulate():
        _, metrics = process.next(process.initialize(), process.pad(slices), y)
    z = X @ [2, 1]
    expected = np.log1p(np.exp(z)) - y * z if binary else (z - y) ** 2
    assert metrics["training"]["loss"] == pytest.approx(expected.mean(), 1e-4)


def test_large_targets_that_stall_the_default_mean_draw_a_warning():
    clients = [rows.map(lambda x, y: (x, y + 1500)) for rows in CLIENTS]
    process = sa.build_fed_avg(variable_model, SGD)
    with pytest.warns(UserWarning, match="up to round 10.*scale the model's inputs"):
        sa.run_experiment(process, clients, 10, progress=False)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("ours", [True, False], ids=["ours", "stock"])
def test_normalization_uses_statistics_that_arrive_as_weights(ours, optimize):
    def model_fn():
        return variable_model(layers.Normalization())

    def adapted():
        model = keras_model(layers.Normalization())
        model.layers[0].adapt(X)
        return model

    build = sa.build_fed_avg if ours else tff.learning.algorithms.build_weighted_fed_avg
    mean = sa.robust_mean(zero=None, clip=100.0)
    process = build(
        model_fn,
        tff.learning.optimizers.build_sgdm(0.0),
        model_aggregator=mean,
        metrics_aggregator=sa.secure_metrics(),
    )
    predicted = ((X - X.mean(0)) / X.std(0)).sum(1, keepdims=True)
    expected = np.mean((predicted - Y) ** 2)
    evaluate = sa.build_federated_evaluation(model_fn)
    with sa.simulate(optimize=optimize):
        result = sa.run_experiment(
            process,
            CLIENTS,
            40 if optimize else 1,  # Past TensorFlow's first ninety calls.
            keras_model_fn=adapted,
            evaluate=lambda weights: evaluate(weights, CLIENTS),
            progress=False,
        )
    losses = result.history[["train_loss", "test_loss"]]
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    np.testing.assert_allclose(result.model(X), predicted, atol=1e-4)


def test_bins_that_would_arrive_as_weights_are_refused():
    def model_fn(**options):
        bins = layers.Discretization(output_mode="count", **options)
        return lambda: variable_model(bins.from_config(bins.get_config()))

    with pytest.raises(sa.InputError, match="bin_boundaries"):
        sa.build_federated_evaluation(model_fn(num_bins=2))
    evaluate = sa.build_federated_evaluation(model_fn(bin_boundaries=[0.0]))
    assert not sa.audit(evaluate).leaks


def test_normalization_follows_weights_that_tff_assigns():
    model = keras_model(layers.Normalization())
    statistics = [np.float32([1, 2]), np.float32([4, 16]), np.int64(9)]
    weights = models.ModelWeights(model.trainable_weights, statistics)
    weights.assign_weights_to(model)
    assert model(np.float32([[3, 10]])) == 3
    assert model.layers[0].mean.numpy().tolist() == [[1, 2]]
    assert layers.Normalization(mean=1, variance=4)(np.float32([5])) == 2
