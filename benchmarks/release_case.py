"""Times one work with the package in a given folder. Prints a line of JSON.

The works use only what every release has, and import it off the clock.
"""

from __future__ import annotations

import functools
import json
import sys
import tempfile
import time
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import tensorflow as tf
    import tensorflow_federated as tff


class Timing(NamedTuple):
    seconds: float
    result: Sequence[float] = ()  # Numbers on which two commits must agree.


def demo() -> Timing:
    """The mean time from one round to the next, evaluation and checkpoints included."""
    import tff_secagg as sa
    from tff_secagg.cli import main
    from tff_secagg.runtime.simulation import Simulation

    starts, invoke = defaultdict(list), Simulation.invoke

    def timed(simulation, computation, argument):
        starts[id(computation)].append(time.perf_counter())
        return invoke(simulation, computation, argument)

    Simulation.invoke = timed
    with tempfile.TemporaryDirectory() as folder:
        assert main(["train", "--quiet", "--out", f"{folder}/run"]) == 0
        assert sa.load_history(f"{folder}/run")["test_accuracy"].iloc[-1] > 0.95
    rounds = max(starts.values(), key=len)[1:]
    return Timing(np.diff(rounds).mean())


def _robust_mean() -> Callable[[], tff.aggregators.WeightedAggregationFactory]:
    import tff_secagg as sa

    return getattr(sa, "robust_mean", sa.secure_mean)  # Its name in release 0.1.


def build() -> Timing:
    import tensorflow_federated as tff

    import tff_secagg as sa

    robust_mean, simulate = _robust_mean(), sa.simulate
    layers = [np.full(shape, 1e-3, np.float32) for shape in [(32, 32), (32,)] * 50]
    value_type = tff.to_type([(np.float32, layer.shape) for layer in layers])
    start = time.perf_counter()
    process = robust_mean().create(value_type, tff.TensorType(np.float32))
    with simulate():
        mean = process.next(process.initialize(), [layers] * 10, [1.0] * 10).result
    seconds = time.perf_counter() - start
    for result, layer in zip(mean, layers, strict=True):
        np.testing.assert_allclose(result, layer, rtol=0, atol=1e-6)
    return Timing(seconds)


def _fed_avg(
    widths: Sequence[int], aggregator: tff.aggregators.WeightedAggregationFactory
) -> tff.learning.templates.LearningProcess:
    """Build TFF's FedAvg for dense layers, whose first weights are always the same."""
    import tensorflow as tf
    import tensorflow_federated as tff

    inputs, *hidden, classes = widths

    def model() -> tff.learning.models.VariableModel:
        dense = functools.partial(tf.keras.layers.Dense, kernel_initializer="identity")
        layers = [*(dense(width, "relu") for width in hidden), dense(classes)]
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([tf.keras.Input([inputs]), *layers]),
            tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            (tf.TensorSpec([None, inputs]), tf.TensorSpec([None], tf.int32)),
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
        )

    return tff.learning.algorithms.build_weighted_fed_avg(
        model, tff.learning.optimizers.build_sgdm(0.01), model_aggregator=aggregator
    )


def _examples(client: int, rows: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Return random features, and labels that a linear model can learn."""
    features = np.random.default_rng(client).random((rows, inputs), np.float32)
    return features, features[:, -10:].argmax(axis=1).astype(np.int32)


def _datasets(clients: range, rows: int, inputs: int) -> list[tf.data.Dataset]:
    import tensorflow as tf

    return [
        tf.data.Dataset.from_tensor_slices(_examples(client, rows, inputs)).batch(20)
        for client in clients
    ]


def _change(before: object, after: object) -> float:
    """Return how far the model moved from one state of FedAvg to another."""
    old, new = (state.global_model_weights.trainable for state in (before, after))
    return np.sqrt(sum(np.square(b - a).sum() for a, b in zip(old, new, strict=True)))


def deep_fed_avg(stock: bool) -> Timing:
    import tensorflow_federated as tff

    import tff_secagg as sa

    aggregator = tff.learning.secure_aggregator if stock else _robust_mean()
    simulate, data = sa.simulate, _datasets(range(10), rows=40, inputs=32)
    start = time.perf_counter()
    process = _fed_avg([32] * 100 + [10], aggregator())
    with simulate(strict=False):
        state = process.initialize()
        output = process.next(state, data)
    seconds = time.perf_counter() - start
    loss = output.metrics["client_work"]["train"]["loss"]
    return Timing(seconds, [loss, _change(state, output.state)])


def noise() -> Timing:
    import tff_secagg as sa

    noise_for_epsilon, private_mean = sa.noise_for_epsilon, sa.private_mean
    budgets = [(2.0, 1000, 0.01), (8.0, 100, 0.1), (1.0, 10_000, 0.001)]
    start = time.perf_counter()
    multipliers = [
        noise_for_epsilon(epsilon, rounds, 1e-5, sampling_rate=rate)
        for epsilon, rounds, rate in budgets
    ]
    seconds = (time.perf_counter() - start) / len(budgets)
    for multiplier, (epsilon, rounds, rate) in zip(multipliers, budgets, strict=True):
        spent = private_mean(multiplier, 100).epsilon(rounds, 1e-5, sampling_rate=rate)
        assert 0.99 * epsilon < spent <= epsilon
    return Timing(seconds, multipliers)


def verified() -> Timing:
    """The second round, with a model of the demo's shape."""
    import tff_secagg as sa

    process = _fed_avg([64, 128, 10], sa.verified_mean(clip=1.0, max_weight=20))
    few, cohort = _datasets(range(3), 7, 64), _datasets(range(3, 203), 7, 64)
    with sa.simulate(sa.Verified(), strict=False) as run:
        state = process.next(process.initialize(), few).state
        start = time.perf_counter()
        output = process.next(state, cohort)
        seconds = time.perf_counter() - start
    assert len(run.rounds[-1].contributors) == len(cohort)
    return Timing(seconds, [_change(state, output.state)])


def experiment() -> Timing:
    """The mean time of a round after the first, on data as TFF's tutorials have it."""
    import tensorflow as tf
    import tensorflow_federated as tff

    import tff_secagg as sa

    def as_pair(batch: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.reshape(batch["pixels"], [-1, 784]), batch["label"]

    def preprocess(rows: tf.data.Dataset) -> tf.data.Dataset:
        return rows.repeat(1).shuffle(100, seed=1).batch(20).map(as_pair).prefetch(10)

    class Stopwatch(tff.program.ReleaseManager):
        async def release(self, value: object, key: int) -> None:
            ends.append(time.perf_counter())

    rounds, ends, examples = 5, [], {}
    for client, rows in enumerate(np.random.default_rng(0).integers(50, 151, 300)):
        pixels, label = _examples(client, rows, 784)
        images = pixels.reshape(-1, 28, 28)
        examples[f"{client:03}"] = OrderedDict(pixels=images, label=label)
    clients = tff.simulation.datasets.TestClientData(examples).preprocess(preprocess)
    process = _fed_avg([784, 10], tff.learning.secure_aggregator())
    with sa.simulate(strict=False):
        first = process.initialize()
        result = sa.run_experiment(
            process,
            clients,
            rounds=rounds,
            cohort_size=100,
            release_managers=[Stopwatch()],
            progress=False,
        )
    last = result.history.iloc[-1]
    numbers = [last.train_loss, last.train_num_examples, _change(first, result.state)]
    return Timing(np.diff(ends[-rounds:]).mean(), numbers)


WORKS: dict[str, tuple[str, Callable[[], Timing]]] = {
    "demo": ("A round of `make demo`", demo),
    "build": ("Building `robust_mean` for 100 tensors, and its first round", build),
    "stock": (
        "Building stock secure FedAvg for 200 tensors, and its first round",
        functools.partial(deep_fed_avg, stock=True),
    ),
    "robust": (
        "Building FedAvg with `robust_mean` for 200 tensors, and its first round",
        functools.partial(deep_fed_avg, stock=False),
    ),
    "noise": ("`noise_for_epsilon` with sampling", noise),
    "verified": ("A `Verified` round of 200 clients and 9,610 parameters", verified),
    "experiment": (
        "A round of `run_experiment` on a preprocessed `ClientData`, 100 clients",
        experiment,
    ),
}

if __name__ == "__main__":
    work, tree = sys.argv[1:]
    sys.path.insert(0, tree)
    warnings.simplefilter("ignore")  # Stock FedAvg's metrics are plain.
    _, run = WORKS[work]
    print(json.dumps(run()._asdict(), default=float))
