"""Times one TFF workload on runtimes that take turns. Prints a line of JSON."""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import tensorflow_federated as tff

import tff_secagg as sa
from benchmarks import learning, updates

# Makes the inputs of a round, off the clock, and returns the function that runs it.
Round = Callable[[int], Callable[[], Any]]


def aggregation(name: str, size: int) -> Any:
    factory = sa.robust_mean() if name == "ours" else tff.learning.secure_aggregator()
    vector = tff.TensorType(np.float32, [size])
    return factory.create(vector, tff.TensorType(np.float32))


def mean_round(name: str, clients: int, size: int, lazy: bool) -> Round:
    process = aggregation(name, size)
    state = process.initialize()

    def prepare(number: int) -> Callable[[], Any]:
        values: Any = updates.LazyUpdates(clients, size, number)
        if not lazy:
            values = [values[client] for client in range(clients)]
        return lambda: process.next(state, values, [1.0] * clients).result

    return prepare


def learning_round(work: learning.Work, clients: int, bare: bool) -> Round:
    run = work.as_a_bare_loop() if bare else work.on_a_runtime()

    def prepare(number: int) -> Callable[[], Any]:
        data: list[Any] = work.data(clients, number)
        return functools.partial(run, list(map(list, data)) if bare else data)

    return prepare


@contextlib.contextmanager
def stock_runtime() -> Iterator[Any]:
    try:
        yield tff.backends.test.create_sync_test_cpp_execution_context()
    finally:
        for worker in psutil.Process().children():  # It would outlive us.
            worker.kill()


@contextlib.contextmanager
def two_dask_workers(protocol: Any) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        Client(cluster) as client,
    ):
        yield sa.simulate(protocol, cluster=client)


RUNTIMES = {
    "tff": stock_runtime,
    "additive": lambda: sa.simulate(strict=False),  # Stock FedAvg's metrics are plain.
    "plaintext": lambda: sa.simulate(sa.Plaintext()),
    "bare": sa.simulate,  # The bare loop calls no computation.
    "dask": lambda: two_dask_workers(sa.Additive()),
    "pairwise": lambda: two_dask_workers(sa.Pairwise()),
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
                if work in learning.WORKS:
                    bare = runtime == "bare"
                    run = learning_round(learning.WORKS[work], args.clients, bare)
                else:
                    run = mean_round(work, args.clients, args.size, args.lazy)
                sides[side] = context, run
        for number in range(1 + args.repeats):
            for side, (context, prepare) in sides.items():
                run = prepare(number)
                with install(context):
                    start = time.perf_counter()
                    results[side] = run()
                    seconds[side].append(time.perf_counter() - start)
                del run
    np.save(args.save, list(results.values()))
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()
