"""The private mean that the flags of ``tff-secagg train`` ask for."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math

import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.accounting import epsilon as accounting
from tff_secagg.aggregators.privacy.budget import Budget
from tff_secagg.experiments.cohorts import in_turns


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
    flag: dict[str, float] | float | str, noise: float | None = None
) -> sa.Quantile | float | None:
    """Return the value of ``--clip`` or ``--zero`` as an aggregator takes it."""
    if isinstance(flag, dict):
        return sa.Quantile(flag["quantile"], noise=noise)
    if isinstance(flag, str):
        return None
    return flag


def private_mean(args: argparse.Namespace, population: int) -> PrivateMean:
    """Build the mean for so many clients in all."""
    cohort = (args.cohort or population) * (args.sampling_rate or 1)
    expected = max(cohort * (1 - args.dropout), 1)
    if args.privacy == "correlated":
        return _correlated_mean(args, population, expected)
    multiplier = args.noise_multiplier or args.stored_multiplier
    if not multiplier:
        multiplier = sa.noise_for_epsilon(
            args.epsilon,
            args.rounds,
            args.delta,
            distributed=args.privacy == "distributed",
            sampling_rate=args.sampling_rate,
        )
    # This much noise on a quantile's count leaves most of the budget for the mean.
    count_noise = max(cohort / 20, 2 * multiplier)
    clip = norm_setting(args.clip, count_noise)
    zero = norm_setting(args.zero, count_noise)
    bits = {"bits": args.bits} if args.bits else {}
    stddev = Budget.of(multiplier, expected, clip, zero).value_multiplier / expected
    if args.privacy == "central":
        mean = sa.private_mean(multiplier, expected, clip=clip, zero=zero, **bits)
        return PrivateMean(mean, multiplier, stddev)
    # Three deviations below the expected number, so that few rounds abort.
    spread = math.sqrt(cohort * args.dropout * (1 - args.dropout))
    fewest = max(math.floor(expected - 3 * spread), 1)
    corrupt = 0
    if args.attackers and not args.allow_uncovered:
        corrupt = round(args.attackers * population)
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
    return PrivateMean(
        mean, multiplier, stddev * math.sqrt(expected / (fewest - corrupt))
    )


def _correlated_mean(
    args: argparse.Namespace, population: int, expected: float
) -> PrivateMean:
    turns = in_turns(population, args.cohort or population, args.rounds)
    mean = functools.partial(
        sa.correlated_private_mean,
        expected_clients=expected,
        clip=args.clip,
        min_separation=turns[0],
        max_participations=turns[1],
        rounds=args.rounds,
    )
    multiplier = args.noise_multiplier or args.stored_multiplier
    if not multiplier:
        multiplier = accounting.least_noise(
            lambda z: mean(z).epsilon(args.rounds, args.delta), args.epsilon
        )
    return PrivateMean(mean(multiplier), multiplier, multiplier / expected)


def noise_forecast(args: argparse.Namespace, mean: PrivateMean, parameters: int) -> str:
    """Say how large the noise will be beside the clipped mean, and what lowers it."""
    # A mean of clipped updates is no longer than the clipping norm.
    in_a_round = mean.stddev * math.sqrt(parameters)
    text = (
        f"A round's noise is at least {in_a_round:.3g} times its clipped mean, by norm"
    )
    if args.privacy == "correlated":
        text += ", though later rounds take back much of it."
    else:
        # Updates can add up in one direction, while independent noise grows by √rounds.
        in_all = in_a_round / math.sqrt(args.rounds)
        text += f", and the whole run's at least {in_all:.3g} times their sum."
        if in_all > 1:
            text += " It swamps the updates."
    remedies = ["more clients a round", "a smaller --model"]
    if args.epsilon:
        remedies += ["fewer --rounds", "a larger --epsilon"]
    else:
        remedies.append("a smaller --noise-multiplier")
    return f"{text}\nWhat lowers a round's noise: {', '.join(remedies)}."
