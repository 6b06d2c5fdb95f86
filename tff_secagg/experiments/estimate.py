"""An empirical ε, from canary clients (Andrew et al. 2023)."""

# ruff: noqa: E402 - TFF is checked for before it is imported.

from __future__ import annotations

import math

import numpy as np

from tff_secagg.bridge.requirement import require_tff

require_tff()

import tensorflow_federated as tff

from tff_secagg.accounting.epsilon import check_delta, gaussian_epsilon
from tff_secagg.errors import InputError
from tff_secagg.runtime.simulation import current_simulation, simulate
from tff_secagg.support import checks, limits


def estimate_epsilon(
    aggregator: tff.aggregators.UnweightedAggregationFactory,
    *,
    delta: float,
    canaries: int = 200,
    dimension: int = 40_000,
    norm: float = 100.0,
    repeats: int = 1,
    seed: int = 0,
) -> float:
    """Estimate the ε of an aggregator's first round, by running it.

    Each client is a canary that sends a random direction. The less noise there is, the
    more the result leans towards them. This finds noise that is missing or too small,
    but is no proof: it takes the noise to be Gaussian, and looks at the result alone.
    It runs in the enclosing ``simulate``, or a default one.

    Args:
        aggregator: Any unweighted factory that sums or averages.
        delta: δ, between 0 and 1.
        canaries: The cohort's size.
        dimension: The length of each canary's vector; at least 20 times ``canaries``.
        norm: Its L2 norm. It must reach the clipping norm, and not be zeroed.
        repeats: How many first rounds to average over. The standard error of the
            estimate of 1 / noise multiplier is 1 / √(canaries × repeats).
        seed: Fixes the directions.

    Returns:
        The estimate. Without noise it is in the thousands, or infinite.

    Raises:
        InputError: An argument is out of range, the factory is weighted, or its result
            is zero or not finite.

    Example:
        >>> import tff_secagg as sa
        >>> mean = sa.private_mean(0.5, 50, clip=1.0)
        >>> found = sa.estimate_epsilon(mean, delta=1e-5, canaries=50, dimension=5000)
        >>> 0.5 < found / mean.epsilon(1, 1e-5) < 1.7
        True
    """
    if not isinstance(aggregator, tff.aggregators.UnweightedAggregationFactory):
        raise InputError(
            f"aggregator must be an unweighted factory, but is {aggregator!r}."
        )
    check_delta(delta)
    canaries = checks.whole_number("canaries", canaries, 1)
    dimension = checks.whole_number("dimension", dimension, 20 * canaries)
    checks.whole_number(
        "canaries × dimension", canaries * dimension, 1, limits.CANARY_VALUES
    )
    norm = checks.positive("norm", norm)
    repeats = checks.whole_number("repeats", repeats, 1)
    random = np.random.default_rng(checks.whole_number("seed", seed, 0))
    process = aggregator.create(tff.TensorType(np.float32, [dimension]))

    leanings = []
    for _ in range(repeats):
        units = random.standard_normal((canaries, dimension), np.float32)
        units /= np.linalg.norm(units, axis=1, keepdims=True)
        with current_simulation() or simulate():
            output = process.next(process.initialize(), list(units * np.float32(norm)))
        result = np.asarray(output.result, np.float64)
        if not (result.any() and np.isfinite(result).all()):
            raise InputError(
                "The aggregator's result is zero or not finite. If it zeroes the "
                "canaries, lower norm."
            )
        # The result is a multiple of the canaries' sum, plus noise. Noise of z times
        # the clipping norm leaves a remainder that is z times that multiple.
        total = units.sum(0, np.float64)
        multiple = float(result @ total / (total @ total))
        remainder = math.sqrt(np.mean((result - multiple * total) ** 2))
        leanings.append(multiple / remainder if remainder else math.inf)
    return gaussian_epsilon(abs(float(np.mean(leanings))), delta)
