"""Builds the private mean that a run's options ask for, and sizes its noise."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TypedDict

import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.aggregators.privacy.budget import Budget
from tff_secagg.experiments.cohorts import in_turns
from tff_secagg.training.job import Job
from tff_secagg.training.options.option import required
from tff_secagg.training.options.table import Options
from tff_secagg.training.options.values import Norm


class _Bits(TypedDict, total=False):
    bits: int
    wire_bits: float


@dataclasses.dataclass(frozen=True)
class PrivateMean:
    """A private aggregator, and the size of its noise.

    Attributes:
        aggregator: The factory.
        multiplier: Its noise multiplier, which a resumed run keeps. The search for the
            noise of an ε ends elsewhere with other versions of SciPy and dp-accounting.
        stddev: The noise in each element of a round's mean, over the clipping norm.
    """

    aggregator: tff.aggregators.UnweightedAggregationFactory
    multiplier: float
    stddev: float


def norm_setting(
    norm: Norm | None, noise: float | None = None
) -> sa.Quantile | float | None:
    """Return the value of ``--clip`` or ``--zero`` as an aggregator takes it."""
    if isinstance(norm, dict):
        return sa.Quantile(norm["quantile"], noise=noise)
    if isinstance(norm, str):  # "off"
        return None
    return norm


def private_mean(job: Job, population: int, width: int | None) -> PrivateMean:
    """Build the mean for so many clients in all, and any ``width`` for a parameter."""
    options = job.options
    cohort = (options.cohort or population) * (options.sampling_rate or 1)
    expected = max(cohort * (1 - options.dropout), 1)
    if options.is_correlated:
        return _correlated_mean(job, population, expected)
    multiplier = job.noise_multiplier or sa.noise_for_epsilon(
        required(options.epsilon),
        options.rounds,
        required(options.delta),
        distributed=options.privacy == "distributed",
        sampling_rate=options.sampling_rate,
    )
    # This much noise on a quantile's count leaves most of the budget for the mean.
    count_noise = max(cohort / 20, 2 * multiplier)
    clip = required(norm_setting(options.clip, count_noise))
    zero = norm_setting(options.zero, count_noise)
    bits: _Bits = {}  # Each mean has a default of its own.
    if width:
        bits["bits"] = width
    if options.wire_bits:
        bits["wire_bits"] = options.wire_bits
    stddev = Budget.of(multiplier, expected, clip, zero).value_multiplier / expected
    if options.privacy == "central":
        mean = sa.private_mean(multiplier, expected, clip=clip, zero=zero, **bits)
        return PrivateMean(mean, multiplier, stddev)

    # The clients' shares of the noise must suffice in the smallest round that is
    # released. That is three deviations below the expected size, so that few abort.
    spread = math.sqrt(cohort * options.dropout * (1 - options.dropout))
    fewest = max(math.floor(expected - 3 * spread), 1)
    corrupt = 0
    if options.attackers and not job.noise_ignores_attackers:
        corrupt = round(options.attackers * population)
    if corrupt >= fewest:
        raise sa.InputError(
            f"The {corrupt} attackers may withhold their noise, and a round may have "
            f"only {fewest} clients. Lower --attackers, or use --privacy central."
        )
    mean = sa.distributed_private_mean(
        multiplier,
        expected,
        min_clients=fewest,
        corrupt_clients=corrupt,
        max_clients=round(cohort),
        clip=clip,
        zero=zero,
        **bits,
    )
    stddev *= math.sqrt(expected / (fewest - corrupt))
    return PrivateMean(mean, multiplier, stddev)


def row_noise(job: Job) -> float:
    """Return the noise multiplier of a run whose ε protects rows."""
    options = job.options
    return job.noise_multiplier or sa.noise_for_epsilon(
        required(options.epsilon),
        options.rounds,
        required(options.delta),
        sampling_rate=options.row_rate,
    )


def _correlated_mean(job: Job, population: int, expected: float) -> PrivateMean:
    options = job.options
    assert isinstance(options.clip, int | float)  # A quantile and "off" are refused.
    separation, participations = in_turns(
        population, options.cohort or population, options.rounds
    )
    mean = functools.partial(
        sa.correlated_private_mean,
        expected_clients=expected,
        clip=options.clip,
        min_separation=separation,
        max_participations=participations,
        rounds=options.rounds,
    )
    multiplier = job.noise_multiplier or sa.noise_for_epsilon(
        required(options.epsilon),
        options.rounds,
        required(options.delta),
        aggregator_fn=mean,
    )
    return PrivateMean(mean(multiplier), multiplier, multiplier / expected)


def noise_forecast(options: Options, mean: PrivateMean, parameters: int) -> str:
    """Say how large the noise will be beside the clipped mean, and what lowers it."""
    # A mean of clipped updates is no longer than the clipping norm.
    in_a_round = mean.stddev * math.sqrt(parameters)
    text = (
        f"A round's noise is at least {in_a_round:.3g} times its clipped mean, by norm"
    )
    if options.is_correlated:
        text += ", though later rounds take back much of it."
    else:
        # Updates can add up in one direction, while independent noise grows by √rounds.
        in_all = in_a_round / math.sqrt(options.rounds)
        text += f", and the whole run's at least {in_all:.3g} times their sum."
        if in_all > 1:
            text += " It swamps the updates."
    remedies = ["more clients a round", "a smaller --model"]
    if options.epsilon:
        remedies += ["fewer --rounds", "a larger --epsilon"]
    else:
        remedies.append("a smaller --noise-multiplier")
    return f"{text}\nWhat lowers a round's noise: {', '.join(remedies)}."
