"""TFF's learning processes, on plain batches and on data as tutorials write it."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from benchmarks import updates

WORDS, LENGTH = 90, 20


def even_batches(clients: int, number: int) -> list[tf.data.Dataset]:
    return [
        tf.data.Dataset.from_tensor_slices(own).batch(updates.BATCH)
        for own in updates.examples(clients, number)
    ]


def as_written(rows: dict[str, np.ndarray], to_pair: Callable[..., Any]) -> Any:
    """The preprocessing of TFF's tutorials."""
    dataset = tf.data.Dataset.from_tensor_slices(rows)
    batches = dataset.repeat(1).shuffle(100, seed=1).batch(updates.BATCH)
    return batches.map(to_pair).prefetch(10)


def images(clients: int, number: int) -> list[tf.data.Dataset]:
    """From 50 to 150 random images and labels for each client."""

    def to_pair(batch: Any) -> Any:
        x, y = tf.reshape(batch["pixels"], [-1, 784]), batch["label"]
        return collections.OrderedDict(x=x, y=tf.reshape(y, [-1, 1]))

    rng, datasets = np.random.default_rng(number), []
    for size in rng.integers(50, 151, clients):
        pixels = rng.random((size, 28, 28), np.float32)
        label = rng.integers(0, 10, size, np.int32)
        datasets.append(as_written({"pixels": pixels, "label": label}, to_pair))
    return datasets


def images_by_row(clients: int, number: int) -> list[tf.data.Dataset]:
    """The same in another order of steps, with bytes for pixels and a seed for each."""

    def to_pair(pixels: tf.Tensor, label: tf.Tensor) -> Any:
        x = tf.cast(tf.reshape(pixels, [-1]), tf.float32) / 255
        return collections.OrderedDict(x=x, y=label)

    rng, datasets = np.random.default_rng(number), []
    for size in rng.integers(50, 151, clients):
        pixels = rng.integers(0, 256, (size, 28, 28), np.uint8)
        label = rng.integers(0, 10, size, np.int32)
        rows = tf.data.Dataset.from_tensor_slices((pixels, label))
        rows = rows.map(to_pair, tf.data.AUTOTUNE).cache()
        shuffled = rows.shuffle(1000, seed=int(rng.integers(10**9)))
        datasets.append(shuffled.batch(updates.BATCH).repeat(1).prefetch(2))
    return datasets


def texts(clients: int, number: int) -> list[tf.data.Dataset]:
    """From 50 to 150 random lines for each client, to predict each next word."""

    def to_pair(batch: Any) -> Any:
        return collections.OrderedDict(
            x=batch["words"][:, :-1], y=batch["words"][:, 1:]
        )

    rng = np.random.default_rng(number)
    return [
        as_written({"words": rng.integers(0, WORDS, (size, LENGTH), np.int32)}, to_pair)
        for size in rng.integers(50, 151, clients)
    ]


def dense(*widths: int) -> list[Any]:
    hidden = [tf.keras.layers.Dense(width, "relu") for width in widths]
    return [tf.keras.Input(784), *hidden, tf.keras.layers.Dense(10)]


def convolutional() -> list[Any]:
    layers = tf.keras.layers
    return [
        tf.keras.Input(784),
        layers.Reshape((28, 28, 1)),
        layers.Conv2D(8, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(16, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Flatten(),
        layers.Dense(10),
    ]


def recurrent() -> list[Any]:
    layers = tf.keras.layers
    return [
        tf.keras.Input(LENGTH - 1, dtype=tf.int32),
        layers.Embedding(WORDS, 8),
        layers.LSTM(64, return_sequences=True),
        layers.Dense(WORDS),
    ]


def secure_fed_avg(model: Callable[[], Any]) -> Any:
    return tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(updates.LEARNING_RATE),
        model_aggregator=tff.learning.secure_aggregator(),
    )


def private_fed_avg(model: Callable[[], Any]) -> Any:
    """The noise is drawn as ever, but is too small to hide a wrong result."""
    return tff.learning.algorithms.build_unweighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(updates.LEARNING_RATE),
        model_aggregator=tff.learning.dp_aggregator(1e-6, clients_per_round=100),
    )


@dataclasses.dataclass(frozen=True)
class Work:
    """A model, its clients' data for a round's number, and a process for the model."""

    layers: Callable[[], list[Any]]
    data: Callable[[int, int], list[tf.data.Dataset]]
    build: Callable[[Callable[[], Any]], Any] = secure_fed_avg

    def first_weights(self) -> list[np.ndarray]:
        return updates.first_weights(
            [tuple(w.shape) for w in tf.keras.Sequential(self.layers()).weights]
        )

    def start(self) -> tuple[Any, Any]:
        """Return the process and its first state."""
        spec, first = self.data(1, 0)[0].element_spec, self.first_weights()
        process = self.build(
            lambda: tff.learning.models.from_keras_model(
                tf.keras.Sequential(self.layers()),
                tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
                spec,
                metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
            )
        )
        weights = tff.learning.models.ModelWeights(first, [])
        return process, process.set_model_weights(process.initialize(), weights)

    def on_a_runtime(self) -> Callable[[list[tf.data.Dataset]], np.ndarray]:
        """Return a round, which gives the weights' change, or evaluation's metrics."""
        process, state = self.start()

        def run(data: list[tf.data.Dataset]) -> np.ndarray:
            output = process.next(state, data)
            if found := output.metrics["client_work"].get("eval"):
                metrics = found["current_round_metrics"]
                return np.array([metrics["loss"], metrics["num_examples"]])
            after = output.state.global_model_weights.trainable
            return _change(state.global_model_weights.trainable, after)

        return run

    def as_a_bare_loop(self) -> Callable[[list[Any]], np.ndarray]:
        """Return FedAvg's round without TFF, tf.data, metrics, clipping or secrecy.

        It takes each client's list of batches, and trains one client after another.
        """
        model, first = tf.keras.Sequential(self.layers()), self.first_weights()
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)

        weights = model.weights

        @tf.function
        def step(x: tf.Tensor, y: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                value = loss(y, model(x, training=True))
            slopes = tape.gradient(value, weights)
            for weight, slope in zip(weights, slopes, strict=True):
                weight.assign_sub(updates.LEARNING_RATE * tf.convert_to_tensor(slope))

        # TFF's tracing makes the Keras models of before unusable, so trace this now.
        traced = step.get_concrete_function(*self.data(1, 0)[0].element_spec.values())

        def run(data: list[Any]) -> np.ndarray:
            total, count = 0.0, 0
            for batches in data:
                for weight, array in zip(weights, first, strict=True):
                    weight.assign(array)
                for batch in batches:
                    traced(*batch.values())
                rows = sum(len(batch["y"]) for batch in batches)
                total, count = (
                    total + rows * _change(first, weights),
                    count + rows,
                )
            return total / count

        return run


def _change(before: list[Any], after: list[Any]) -> np.ndarray:
    pairs = zip(before, after, strict=True)
    return np.concatenate([(np.asarray(new) - old).ravel() for old, new in pairs])


WORKS = {
    "fedavg": Work(lambda: dense(128), even_batches),
    "linear": Work(dense, images),
    "by_row": Work(dense, images_by_row),
    "wide": Work(lambda: dense(200, 200), images),
    "evaluation": Work(dense, images, tff.learning.algorithms.build_fed_eval),
    "private": Work(dense, images, private_fed_avg),
    "lstm": Work(recurrent, texts),
    "cnn": Work(convolutional, images),
}
