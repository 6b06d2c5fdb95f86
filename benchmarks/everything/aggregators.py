"""A round of each aggregator, under `Additive`, beside NumPy's work in the clear."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow_federated as tff
import tensorflow_privacy as tfp

import tff_secagg as sa
from benchmarks.everything.timing import Row, Trial, within
from benchmarks.updates import update

CLIENTS = 10
SIZES = (1_000, 1_000_000)
NOISE = 0.001  # A multiplier so small that the mean can be checked through the noise.

Factory = (
    tff.aggregators.WeightedAggregationFactory
    | tff.aggregators.UnweightedAggregationFactory
)
Updates = Sequence[np.ndarray]


def total(updates: Updates) -> np.ndarray:
    result = np.zeros(len(updates[0]))
    for values in updates:
        result += values
    return result


def mean(updates: Updates) -> np.ndarray:
    return total(updates) / len(updates)


def clipped_mean(updates: Updates) -> np.ndarray:
    return mean([values / max(np.linalg.norm(values), 1) for values in updates])


def noisy_mean(updates: Updates) -> np.ndarray:
    noise = np.random.default_rng().normal(0, NOISE / CLIENTS, len(updates[0]))
    return clipped_mean(updates) + noise


def skellam_mean(updates: Updates) -> np.ndarray:
    """Each client draws two Poisson numbers for each value, and rotates nothing."""
    rng, rate = np.random.default_rng(), 1e4
    step = NOISE / (2 * rate * CLIENTS) ** 0.5
    draws = (rng.poisson(rate, (2, len(values))) for values in updates)
    noise = total([gain - loss for gain, loss in draws])
    return clipped_mean(updates) + noise * (step / CLIENTS)


def a_round(
    factory: Factory, floor: Callable[[Updates], np.ndarray], error: float, size: int
) -> Trial:
    updates = [update(client, size) for client in range(CLIENTS)]
    types, arguments = [tff.TensorType(np.float32, [size])], [updates]
    if isinstance(factory, tff.aggregators.WeightedAggregationFactory):
        types.append(tff.TensorType(np.float32))
        arguments.append([1.0] * CLIENTS)
    process = factory.create(*types)
    with sa.simulate():
        state = process.initialize()

    def work() -> np.ndarray:
        with sa.simulate():
            return process.next(state, *arguments).result

    return Trial(work, lambda: floor(updates), within(error))


def query_mean() -> Factory:
    gaussian = tfp.GaussianSumQuery(1.0, stddev=NOISE)
    return sa.private_query(tfp.NormalizedQuery(gaussian, CLIENTS), bound=1)


def row(
    name: str, factory: Factory, floor: Callable[[Updates], np.ndarray], error: float
) -> Row:
    trial = functools.partial(a_round, factory, floor, error)
    return Row(f"`{name}`", SIZES, "floats", _FLOORS[floor], trial)


_FLOORS = {
    total: "NumPy's sum",
    mean: "NumPy's mean",
    clipped_mean: "NumPy's clipped mean",
    noisy_mean: "NumPy's, with noise",
    skellam_mean: "NumPy's, with Poisson draws",
}
_NOISY = 10 * NOISE / CLIENTS  # Seven standard deviations of two noises' difference.

ROWS = [
    row("secure_mean", sa.secure_mean(), mean, 1e-8),
    row("secure_mean(bound=1)", sa.secure_mean(bound=1), mean, 1e-8),
    row("robust_mean", sa.robust_mean(), clipped_mean, 1e-6),
    row(
        "robust_mean(wire_bits=16)",
        # A first round is timed, whose step is a guess from these two.
        sa.robust_mean(wire_bits=16, expected_clients=CLIENTS, max_weight=1),
        clipped_mean,
        1e-4,
    ),
    row("mean_factory", sa.mean_factory(), mean, 1e-6),
    row("fixed_point_sum(1)", sa.fixed_point_sum(1), total, 1e-6),
    row(
        "clip_and_zero_factory",
        sa.clip_and_zero_factory(1.0, sa.mean_factory()),
        clipped_mean,
        1e-6,
    ),
    row("private_mean", sa.private_mean(NOISE, CLIENTS, clip=1.0), noisy_mean, _NOISY),
    row("private_query", query_mean(), noisy_mean, _NOISY),
    row(
        "correlated_private_mean",
        sa.correlated_private_mean(
            NOISE, CLIENTS, clip=1.0, min_separation=50, max_participations=2
        ),
        noisy_mean,
        _NOISY,
    ),
    row(
        "distributed_private_mean",
        sa.distributed_private_mean(NOISE, CLIENTS, clip=1.0),
        skellam_mean,
        _NOISY,
    ),
]
