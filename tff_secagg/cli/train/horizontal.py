"""Sets up FedAvg from the flags of ``tff-secagg train``."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import data
from tff_secagg.cli.train import privacy
from tff_secagg.cli.train.examples import Rows
from tff_secagg.cli.train.flags import verified
from tff_secagg.cli.train.model import Predictor
from tff_secagg.cli.train.training import Training
from tff_secagg.data import row_draws
from tff_secagg.data.partitions import partition_protected
from tff_secagg.data.protected import ProtectedData
from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Population
from tff_secagg.experiments.store.upgrades import MULTIPLIER
from tff_secagg.experiments.streams import Purpose, Streams


def prepare(args: argparse.Namespace, streams: Streams, rows: Rows) -> Training:
    """Build the process, and the data of each round."""
    model = Predictor(args.model, rows.fitted_to, args.seed, bool(args.standardize))
    shaped = dataclasses.replace(rows.train, x=model.shaped(rows.train.x))
    if rows.declared is None:
        partition = _partition(args, shaped, streams.seed_for(Purpose.PARTITION))
    else:
        partition = _partition_row_by_row(args, shaped, rows.declared)
    names = partition.client_ids
    size = args.cohort or len(names)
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
        arrays = partition.arrays(names[index])
        # The runtime takes a list of batches faster than it takes a tf.data.Dataset.
        dataset = []
        if len(arrays["y"]):
            batches = data.Batches(arrays, args.batch_size, seed=seed)
            dataset = [batch for _ in range(args.epochs) for batch in batches]
        return (dataset, factors[index]) if faults else dataset

    # From a list, each worker is sent its own clients' rows and not everyone's.
    lazy = not args.scheduler
    population = Population(names, args.cohort, client_data, lazy, _unit(args))
    description = _describe(args, model, rows, len(names))
    notes = {}
    if args.privacy:
        mean = privacy.private_mean(args, len(names))
        aggregator, notes = mean.aggregator, {MULTIPLIER: mean.multiplier}
        description += f"\n{privacy.noise_forecast(args, mean, model.parameters)}"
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
        functools.partial(model.evaluate, test=rows.test),
        size,
        model.parameters,
        description,
        keras_model_fn=model.build,
        settings={"layers": model.outline},
        notes=notes,
        aggregator=_in_words(args),
    )


def _describe(
    args: argparse.Namespace, model: Predictor, rows: Rows, clients: int
) -> str:
    text = f"Training {model.parameters:,} parameters"
    if not args.privacy:  # ε does not cover their number.
        text += f" on {len(rows.train):,} examples,"
    text += f" over {clients:,} clients ({args.partition} partition), "
    if args.sampling_rate:
        text += f"about {round(clients * args.sampling_rate):,} a round."
    else:
        text += f"{args.cohort or clients:,} a round."
    if model.takes_bytes:
        text += " The model's Embedding gets the bytes undivided."
    return text


def _unit(args: argparse.Namespace) -> str:
    """Say whom ε protects."""
    if args.partition == "client":
        return "one client that the data names, with all its rows"
    return f"one of the {args.clients:,} simulated clients, with all rows dealt to it"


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


def _partition_row_by_row(
    args: argparse.Namespace, train: data.Examples, declared: ProtectedData
) -> data.Partition:
    """Partition protected rows, so that no row's client depends on another row."""
    if args.partition != "client":
        owners = row_draws.deal(
            declared.protected,
            declared.public,
            args.clients,
            args.partition,
            args.alpha,
            args.seed,
        )
        return partition_protected(train, owners, list(map(str, range(args.clients))))
    if declared.client_ids is None or train.clients is None:
        return data.partition_by_client(train)  # It says that none are named.
    positions = {name: at for at, name in enumerate(declared.client_ids)}
    owners = np.array([positions[name] for name in train.clients])
    return partition_protected(train, owners, declared.client_ids)


def _server_optimizer(args: argparse.Namespace) -> tff.learning.optimizers.Optimizer:
    if args.server_optimizer == "adam":
        return tff.learning.optimizers.build_adam(args.server_learning_rate)
    momentum = None if args.server_optimizer == "sgd" else 0.9
    return tff.learning.optimizers.build_sgdm(args.server_learning_rate, momentum)


def _mean(
    args: argparse.Namespace, max_weight: int
) -> tff.aggregators.WeightedAggregationFactory:
    if args.plain:
        return tff.aggregators.MeanFactory()
    if verified(args):
        clip = privacy.norm_setting(args.clip)
        assert clip is not None  # The table of flags refuses --clip off.
        return sa.verified_mean(clip=clip, max_weight=max_weight)
    return sa.robust_mean(
        zero=privacy.norm_setting(args.zero),
        clip=privacy.norm_setting(args.clip),
        max_weight=max_weight,
        bits=args.bits,
        rounding=args.rounding,
    )
