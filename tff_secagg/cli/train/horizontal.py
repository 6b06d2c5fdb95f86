"""Sets up FedAvg from the flags of ``tff-secagg train``."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import data
from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Gaussian
from tff_secagg.cli.train.flags import verified
from tff_secagg.cli.train.model import Predictor
from tff_secagg.cli.train.training import Training
from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Population, in_turns
from tff_secagg.experiments.streams import Purpose, Streams


def prepare(
    args: argparse.Namespace,
    streams: Streams,
    train: data.Examples,
    test: data.Examples,
) -> Training:
    """Build the process, and the data of each round."""
    # The model's file gives its scaling away, so under privacy that comes from the
    # held-out rows, which are public. A run of the first version keeps its own.
    public = test if args.privacy and streams.independent else train
    model = Predictor(args.model, train, args.seed, bool(args.standardize), public)
    shaped = dataclasses.replace(train, x=model.shaped(train.x))
    partition = _partition(args, shaped, streams.seed_for(Purpose.PARTITION))
    names = partition.client_ids
    size = args.cohort or len(names)
    expected = size * (args.sampling_rate or 1)
    faults = [float(factor) for factor in args.faults or ()]
    for flag, needed in ("--cohort", size), ("--faults", len(faults)):
        if needed > len(names):
            raise InputError(
                f"{flag} needs {needed} clients, but there are {len(names)}."
            )
    if args.attackers and not round(args.attackers * len(names)):
        raise InputError(f"--attackers {args.attackers} of {len(names)} is nobody.")
    factors = np.array(faults + [1] * (len(names) - len(faults)), np.float32)

    def client_data(round_: int, index: int) -> object:
        seed = streams.seed_for(Purpose.BATCHES, round_, index)
        batches = data.Batches(
            partition.arrays(names[index]), args.batch_size, seed=seed
        )
        # The runtime takes a list of batches faster than it takes a tf.data.Dataset.
        dataset = [batch for _ in range(args.epochs) for batch in batches]
        return (dataset, factors[index]) if faults else dataset

    # From a list, each worker is sent its own clients' rows and not everyone's.
    population = Population(names, args.cohort, client_data, not args.scheduler)
    if args.privacy == "correlated":
        aggregator = _correlated_mean(args, len(names), size)
    elif args.privacy:
        aggregator = _private_mean(args, expected, _multiplier(args, streams))
    else:
        largest = max(len(partition.arrays(name)["y"]) for name in names)
        aggregator = _mean(args, largest * args.epochs)
    process = sa.build_fed_avg(
        model.model_fn,
        tff.learning.optimizers.build_sgdm(args.learning_rate),
        _server_optimizer(args),
        model_aggregator=aggregator,
        metrics_aggregator=tff.learning.metrics.sum_then_finalize
        if args.plain
        else None,
        faulty_clients=bool(faults),
    )
    return Training(
        process,
        population,
        functools.partial(model.evaluate, test=test),
        size,
        model.parameters,
        f"Training {model.parameters:,} parameters on {len(train):,} examples, over "
        f"{len(names):,} clients ({args.partition} partition), "
        f"{'about ' if args.sampling_rate else ''}{round(expected):,} a round."
        + " The model's Embedding gets the bytes undivided."
        * model.takes_bytes,
        keras_model_fn=model.build,
        settings={"layers": model.outline},
        aggregator=_in_words(args),
    )


def _in_words(args: argparse.Namespace) -> str:
    if args.plain or args.privacy or verified(args):
        return ""
    steps = [
        f"{verb} {'by an adaptive norm' if isinstance(flag, dict) else f'at {flag:g}'}"
        for verb, flag in (("zeroing", args.zero), ("clipping", args.clip))
        if not isinstance(flag, str)
    ]
    return f"robust_mean, with {' and '.join(steps) or 'no zeroing or clipping'}"


def _partition(
    args: argparse.Namespace, train: data.Examples, seed: Sequence[int]
) -> data.Partition:
    if args.partition == "client":
        return data.partition_by_client(train)
    if args.partition == "iid":
        return data.partition_iid(train, args.clients, seed=seed)
    if args.partition == "shards":
        return data.partition_shards(train, args.clients, seed=seed)
    return data.partition_dirichlet(train, args.clients, alpha=args.alpha, seed=seed)


def _server_optimizer(args: argparse.Namespace) -> tff.learning.optimizers.Optimizer:
    if args.server_optimizer == "adam":
        return tff.learning.optimizers.build_adam(args.server_learning_rate)
    momentum = None if args.server_optimizer == "sgd" else 0.9
    return tff.learning.optimizers.build_sgdm(args.server_learning_rate, momentum)


def _norm(
    flag: dict[str, float] | float | str, noise: float | None = None
) -> sa.Quantile | float | None:
    if isinstance(flag, dict):
        return sa.Quantile(flag["quantile"], noise=noise)
    return None if isinstance(flag, str) else flag


def _mean(
    args: argparse.Namespace, max_weight: int
) -> tff.aggregators.WeightedAggregationFactory:
    if args.plain:
        return tff.aggregators.MeanFactory()
    if verified(args):
        clip = _norm(args.clip)
        assert clip is not None  # The table of flags refuses --clip off.
        return sa.verified_mean(clip=clip, max_weight=max_weight)
    return sa.robust_mean(
        zero=_norm(args.zero),
        clip=_norm(args.clip),
        max_weight=max_weight,
        bits=args.bits,
        rounding=args.rounding,
    )


def _multiplier(args: argparse.Namespace, streams: Streams) -> float:
    if known := args.noise_multiplier or args.stored_multiplier:
        return float(known)
    if args.privacy == "central" and not streams.independent:
        # A run of the first version found its noise from Rényi bounds, and keeps it.
        return accounting.least_noise(
            lambda z: accounting.renyi_epsilon(
                {(Gaussian(z),): args.rounds}, args.delta
            ),
            args.epsilon,
        )
    return sa.noise_for_epsilon(
        args.epsilon,
        args.rounds,
        args.delta,
        distributed=args.privacy == "distributed",
        sampling_rate=args.sampling_rate,
    )


def _correlated_mean(
    args: argparse.Namespace, population: int, cohort: int
) -> tff.aggregators.UnweightedAggregationFactory:
    separation, participations = in_turns(population, cohort, args.rounds)
    mean = functools.partial(
        sa.correlated_private_mean,
        expected_clients=max(cohort * (1 - args.dropout), 1),
        clip=args.clip,
        min_separation=separation,
        max_participations=participations,
        rounds=args.rounds,
    )
    return mean(
        args.noise_multiplier
        or args.stored_multiplier
        or accounting.least_noise(
            lambda z: mean(z).epsilon(args.rounds, args.delta), args.epsilon
        )
    )


def _private_mean(
    args: argparse.Namespace, cohort: float, multiplier: float
) -> tff.aggregators.UnweightedAggregationFactory:
    # This much noise on a quantile's count leaves most of the budget for the mean.
    count_noise = max(cohort / 20, 2 * multiplier)
    options = {
        "clip": _norm(args.clip, noise=count_noise),
        "zero": _norm(args.zero, noise=count_noise),
        **({"bits": args.bits} if args.bits else {}),
    }
    expected = max(cohort * (1 - args.dropout), 1)
    if args.privacy == "central":
        return sa.private_mean(multiplier, expected, **options)
    # Three deviations below the expected number, so that few rounds abort.
    spread = math.sqrt(cohort * args.dropout * (1 - args.dropout))
    fewest = max(math.floor(expected - 3 * spread), 1)
    return sa.distributed_private_mean(
        multiplier, expected, min_clients=fewest, max_clients=round(cohort), **options
    )
