"""Times one TFF workload on runtimes that take turns. Prints a line of JSON."""

from __future__ import annotations

import argparse
import contextlib
import json
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from benchmarks.updates import LazyUpdates

Round = Callable[[], Any]


def aggregation(name: str, size: int) -> Any:
    factory = sa.secure_mean() if name == "ours" else tff.learning.secure_aggregator()
    vector = tff.TensorType(np.float32, [size])
    return factory.create(vector, tff.TensorType(np.float32))


def mean_round(name: str, clients: int, size: int, lazy: bool) -> Round:
    process = aggregation(name, size)
    state = process.initialize()
    updates: Any = LazyUpdates(clients, size)
    if not lazy:
        updates = [updates[client] for client in range(clients)]
    return lambda: process.next(state, updates, [1.0] * clients).result


def fed_avg_round(clients: int) -> Round:
    def model() -> Any:
        layers = [
            tf.keras.layers.Dense(
                units,
                activation,
                kernel_initializer=tf.keras.initializers.GlorotUniform(0),
            )
            for units, activation in ((128, "relu"), (10, None))
        ]
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([tf.keras.Input(784), *layers]),
            tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            (tf.TensorSpec([None, 784]), tf.TensorSpec([None], tf.int32)),
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
        )

    process = tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(0.01),
        model_aggregator=tff.learning.secure_aggregator(),
    )
    state = process.initialize()
    rng = np.random.default_rng(0)
    data = [
        tf.data.Dataset.from_tensor_slices(
            (rng.random((100, 784), np.float32), rng.integers(0, 10, 100, np.int32))
        ).batch(20)
        for _ in range(clients)
    ]

    def change() -> np.ndarray:
        after = process.next(state, data).state.global_model_weights.trainable
        pairs = zip(after, state.global_model_weights.trainable, strict=True)
        return np.concatenate([(new - old).ravel() for new, old in pairs])

    return change


@contextlib.contextmanager
def stock_runtime() -> Iterator[Any]:
    try:
        yield tff.backends.test.create_sync_test_cpp_execution_context()
    finally:
        for worker in psutil.Process().children():  # It would outlive us.
            worker.kill()


@contextlib.contextmanager
def two_dask_workers() -> Iterator[Any]:
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        yield sa.simulate(cluster=client)


RUNTIMES = {
    "tff": stock_runtime,
    "additive": sa.simulate,
    "plaintext": lambda: sa.simulate(sa.Plaintext()),
    "dask": two_dask_workers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sides", nargs="+", metavar="WORK:RUNTIME", help="such as ours:additive"
    )
    parser.add_argument("--clients", type=int, required=True)
    parser.add_argument("--size", type=int, default=0)
    parser.add_argument("--lazy", action="store_true")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--save", required=True, help="where the results go, as .npy")
    args = parser.parse_args()

    warnings.simplefilter("ignore", sa.LeakWarning)
    install = tff.framework.get_context_stack().install
    sides, results = {}, {}
    seconds: dict[str, list[float]] = {side: [] for side in args.sides}
    with contextlib.ExitStack() as stack:
        for side in args.sides:
            work, runtime = side.split(":")
            context = stack.enter_context(RUNTIMES[runtime]())
            with install(context):
                if work == "fedavg":
                    sides[side] = context, fed_avg_round(args.clients)
                else:
                    run = mean_round(work, args.clients, args.size, args.lazy)
                    sides[side] = context, run
        for _ in range(1 + args.repeats):
            for side, (context, run) in sides.items():
                with install(context):
                    start = time.perf_counter()
                    results[side] = run()
                    seconds[side].append(time.perf_counter() - start)
    np.save(args.save, list(results.values()))
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
