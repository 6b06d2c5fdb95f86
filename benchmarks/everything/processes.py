"""Training, evaluation, statistics and vertical learning, beside central work."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from benchmarks.everything.timing import Row, Trial, within
from benchmarks.updates import BATCH, LEARNING_RATE, examples

layers = tf.keras.layers
LOSS = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
SGD = tff.learning.optimizers.build_sgdm(LEARNING_RATE)
EDGES = np.linspace(0, 1, 33)

Weights = Sequence[tf.Tensor]


def datasets(clients: int) -> list[tf.data.Dataset]:
    """Unequal clients, behind a pipeline such as TFF's tutorials have."""
    pipelines = []
    for client, (x, y) in enumerate(examples(clients, 0)):
        rows = BATCH * (3 + client % 3)
        dataset = tf.data.Dataset.from_tensor_slices((x[:rows], y[:rows]))
        dataset = dataset.shuffle(rows, seed=0, reshuffle_each_iteration=False)
        pipelines.append(dataset.batch(BATCH).map(_centred).prefetch(1))
    return pipelines


def _centred(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return x - 0.5, y


@functools.cache
def first_weights() -> list[np.ndarray]:
    return keras_model().get_weights()


def keras_model() -> tf.keras.Model:
    stack = [tf.keras.Input([784]), layers.Dense(128, "relu"), layers.Dense(10)]
    return tf.keras.Sequential(stack)


def model_fn() -> tff.learning.models.VariableModel:
    spec = tf.TensorSpec([None, 784]), tf.TensorSpec([None], tf.int32)
    return tff.learning.models.from_keras_model(keras_model(), LOSS, spec)


@tf.function
def bare_loss(weights: Weights, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    hidden = tf.nn.relu(x @ weights[0] + weights[1])
    return LOSS(y, hidden @ weights[2] + weights[3])


@tf.function
def bare_training(weights: Weights, xs: tf.Tensor, ys: tf.Tensor) -> Weights:
    for at in tf.range(len(xs)):
        gradients = tf.gradients(bare_loss(weights, xs[at], ys[at]), weights)
        steps = zip(weights, gradients, strict=True)
        weights = [weight - LEARNING_RATE * gradient for weight, gradient in steps]
    return weights


def stacked_batches(dataset: tf.data.Dataset) -> tuple[tf.Tensor, tf.Tensor]:
    xs, ys = zip(*dataset, strict=True)
    return tf.stack(xs), tf.stack(ys)


@functools.cache
def fed_avg() -> tff.learning.templates.LearningProcess:
    return sa.build_fed_avg(model_fn, SGD, model_aggregator=sa.robust_mean(clip=10.0))


def fed_avg_round(clients: int) -> Trial:
    pipelines, process = datasets(clients), fed_avg()
    batches = list(map(stacked_batches, pipelines))
    weights = list(map(tf.constant, first_weights()))
    with sa.simulate():
        first = tff.learning.models.ModelWeights(first_weights(), ())
        state = process.set_model_weights(process.initialize(), first)

    def work() -> np.ndarray:
        with sa.simulate():
            return process.next(state, pipelines).state.global_model_weights[0][0]

    def floor() -> np.ndarray:
        kernels = [bare_training(weights, xs, ys)[0] for xs, ys in batches]
        return np.average(kernels, axis=0, weights=[len(xs) for xs, _ in batches])

    return Trial(work, floor, within(1e-4))


def fed_buff_round(clients: int) -> Trial:
    """One buffer of clients that all start from the server's model."""
    pipelines = datasets(clients)
    mean = sa.robust_mean(clip=10.0)
    process = sa.build_fed_buff(
        model_fn, SGD, buffer_size=clients, model_aggregator=mean
    )
    first = tff.learning.models.ModelWeights(first_weights(), ())
    with sa.simulate():
        state = process.set_model_weights(process.initialize(), first)

    def work() -> np.ndarray:
        with sa.simulate():
            brought = [(dataset, first, 0) for dataset in pipelines]
            return process.next(state, brought).state.global_model_weights[0][0]

    return dataclasses.replace(fed_avg_round(clients), work=work)


def numpy_fed_avg_round(clients: int) -> Trial:
    data, first = examples(clients, 0), np.zeros((784, 10), np.float32)

    def fit(weights: np.ndarray, client: tuple[np.ndarray, np.ndarray]) -> tuple:
        for x, y in zip(*(np.split(part, 5) for part in client), strict=True):
            errors = x @ weights - np.eye(10, dtype=np.float32)[y]
            weights -= 1e-3 * x.T @ errors / BATCH
        return weights, len(client[1]), {"loss": np.mean(errors**2)}

    process = sa.build_numpy_fed_avg(fit, first)
    with sa.simulate():
        state = process.initialize()

    def work() -> np.ndarray:
        with sa.simulate():
            return process.get_model_weights(process.next(state, data).state)

    def floor() -> np.ndarray:
        return np.mean([fit(first.copy(), client)[0] for client in data], axis=0)

    return Trial(work, floor, within(1e-5))


def evaluation(clients: int) -> Trial:
    pipelines, evaluate = datasets(clients), sa.build_federated_evaluation(model_fn)
    batches = [batch for dataset in pipelines for batch in dataset]
    weights = list(map(tf.constant, first_weights()))
    given = tff.learning.models.ModelWeights(first_weights(), ())

    def work() -> float:
        with sa.simulate():
            return evaluate(given, pipelines)["loss"]

    def floor() -> float:
        return np.mean([bare_loss(weights, x, y) for x, y in batches])

    return Trial(work, floor, within(1e-4))


def analytics(
    name: str,
    build: Callable[[], Callable[[list[np.ndarray]], object]],
    floor: Callable[[np.ndarray], object],
    error: float,
) -> Row:
    def trial(clients: int) -> Trial:
        rng, computation = np.random.default_rng(0), build()
        counts = rng.integers(50, 150, clients)
        readings = [rng.random(count, np.float32) for count in counts]

        def work() -> object:
            with sa.simulate():
                return computation(readings)

        return Trial(work, lambda: floor(np.concatenate(readings)), within(error))

    return Row(f"`{name}`", (20, 1_000), "clients", "NumPy, on all readings", trial)


def variance() -> Callable[[list[np.ndarray]], object]:
    statistics = sa.build_statistics(lower=0, upper=1)
    return lambda readings: statistics(readings)["variance"]


def share_above_half() -> Callable[[list[np.ndarray]], object]:
    share = sa.build_share_above()
    return lambda readings: share(readings, 0.5)


def bottom_model() -> tf.keras.Model:
    return tf.keras.Sequential([layers.Dense(16)])


def top_model() -> tf.keras.Model:
    return tf.keras.Sequential([layers.ReLU(), layers.Dense(10)])


class Vertical:
    """A batch of 64 rows, of which each owner has four columns."""

    def __init__(self, owners: int) -> None:
        rng = np.random.default_rng(0)
        self.x = rng.random((64, 4 * owners), np.float32) - 0.5
        self.labels = rng.integers(0, 10, 64, np.int32)
        self.slices: Mapping[str, np.ndarray] = sa.data.vertical_split(self.x, owners)
        self.process = sa.build_vertical_learning(
            bottom_model,
            top_model,
            loss=LOSS,
            optimizer=SGD,
            example_batch=(self.slices, self.labels),
        )
        self.state = self.initialize()

    def initialize(self) -> sa.VerticalState:
        with sa.simulate():
            return self.process.initialize()

    def central_weights(self) -> Weights:
        """Return the weights of the same network in one place."""
        owners = (owner.weights for owner in self.state.owners)
        kernels, biases = zip(*owners, strict=True)
        joined = np.concatenate(kernels), np.sum(biases, axis=0)
        return list(map(tf.constant, [*joined, *self.state.server.weights]))

    def keras_models(self) -> list[tf.keras.Model]:
        """Build a bottom model for each owner, with Keras alone."""
        models = [bottom_model() for _ in self.slices]
        for model in models:
            model.build((None, 4))
        return models


vertical = functools.cache(Vertical)


def vertical_batch(owners: int) -> Trial:
    case = vertical(owners)
    weights, process = case.central_weights(), case.process

    def work() -> np.ndarray:
        with sa.simulate():
            output = process.next(case.state, process.pad(case.slices), case.labels)
        return output.state.server.weights[0]

    def floor() -> tf.Tensor:
        return bare_training(weights, case.x[None], case.labels[None])[2]

    return Trial(work, floor, within(1e-4))


def vertical_initialize(owners: int) -> Trial:
    case = vertical(owners)

    def check(state: sa.VerticalState, models: list[tf.keras.Model]) -> None:
        kernels = {owner.weights[0].tobytes() for owner in state.owners}
        assert len(kernels) == len(models)

    return Trial(case.initialize, case.keras_models, check, fewest_turns=1)


def vertical_to_keras(owners: int) -> Trial:
    case = vertical(owners)

    def check(model: tf.keras.Model, _: object) -> None:
        expected = bare_loss(case.central_weights(), case.x, case.labels)
        within(1e-4)(LOSS(case.labels, model(case.slices)), expected)

    return Trial(
        lambda: case.process.to_keras(case.state),
        case.keras_models,
        check,
        fewest_turns=1,
    )


_BARE = "A bare `tf.function`"
_MODELS = "Keras builds the models"

ROWS = [
    Row("`build_fed_avg`, a round", (5, 50), "clients", _BARE, fed_avg_round),
    Row("`build_fed_buff`, a buffer", (5, 50), "clients", _BARE, fed_buff_round),
    Row(
        "`build_numpy_fed_avg`, a round",
        (5, 500),
        "clients",
        "A loop over `fit`",
        numpy_fed_avg_round,
    ),
    Row("`build_federated_evaluation`, a call", (5, 50), "clients", _BARE, evaluation),
    analytics("build_statistics", variance, np.var, 1e-6),
    analytics(
        "build_histogram",
        lambda: sa.build_histogram(EDGES),
        lambda readings: np.histogram(readings, EDGES)[0],
        0,
    ),
    analytics(
        "build_quantiles",
        lambda: sa.build_quantiles(0.5, lower=0, upper=1),
        np.median,
        0.005,
    ),
    analytics("build_share_above", share_above_half, lambda x: np.mean(x > 0.5), 1e-6),
    Row("Vertical `next`", (3, 300), "owners", _BARE, vertical_batch),
    Row("Vertical `initialize`", (3, 300), "owners", _MODELS, vertical_initialize),
    Row("Vertical `to_keras`", (3, 300), "owners", _MODELS, vertical_to_keras),
]
