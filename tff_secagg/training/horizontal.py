"""Sets up federated averaging, in which each client holds some of the rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg import data
from tff_secagg.data import row_draws
from tff_secagg.data.partitions import partition_protected
from tff_secagg.data.protected import ProtectedData
from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Population
from tff_secagg.experiments.store.upgrades import MULTIPLIER
from tff_secagg.experiments.streams import Purpose, Streams
from tff_secagg.training import privacy
from tff_secagg.training.examples import Rows
from tff_secagg.training.job import Job
from tff_secagg.training.models.predictor import Predictor
from tff_secagg.training.options.option import required
from tff_secagg.training.options.table import Options
from tff_secagg.training.setup import Setup


def set_up(job: Job) -> Setup:
    """Build the process, and the data of each round."""
    options, rows = job.options, job.rows
    standardize = bool(options.standardize)
    model = Predictor(options.model, rows.fitted_to, options.seed, standardize)
    shaped = dataclasses.replace(rows.train, x=model.shaped(rows.train.x))
    if rows.declared is None:
        partition = _partition(options, shaped, job.streams.seed_for(Purpose.PARTITION))
    else:
        partition = _partition_row_by_row(options, shaped, rows.declared)
    names = partition.client_ids
    _check_enough_clients(options, len(names))
    population = _population(options, job.streams, partition)

    description = _describe(options, model, rows, len(names))
    notes = {}
    if options.privacy:
        mean = privacy.private_mean(job, len(names))
        aggregator, notes = mean.aggregator, {MULTIPLIER: mean.multiplier}
        description += f"\n{privacy.noise_forecast(options, mean, model.parameters)}"
    else:
        largest = max(len(partition.arrays(name)["y"]) for name in names)
        aggregator = _mean(options, largest * required(options.epochs))
    metrics_aggregator = None  # By default the metrics go through a secure sum.
    if options.plain:
        metrics_aggregator = tff.learning.metrics.sum_then_finalize
    process = sa.build_fed_avg(
        model.model_fn,
        tff.learning.optimizers.build_sgdm(options.learning_rate),
        _server_optimizer(options),
        model_aggregator=aggregator,
        metrics_aggregator=metrics_aggregator,
        faulty_clients=bool(options.faults),
    )
    return Setup(
        process,
        population,
        evaluate=functools.partial(model.evaluate, test=rows.test),
        cohort_size=options.cohort or len(names),
        parameters=model.parameters,
        description=description,
        keras_model_fn=model.build,
        settings={"layers": model.outline},
        notes=notes,
        aggregator=_describe_robust_mean(options),
    )


def _check_enough_clients(options: Options, clients: int) -> None:
    needs = {"--cohort": options.cohort or 0, "--faults": len(options.faults or ())}
    for flag, needed in needs.items():
        if needed > clients:
            raise InputError(f"{flag} needs {needed} clients, but there are {clients}.")
    if options.attackers and not round(options.attackers * clients):
        raise InputError(f"--attackers {options.attackers} of {clients} is nobody.")


def _population(
    options: Options, streams: Streams, partition: data.Partition
) -> Population:
    """Return the clients, each of which makes new batches in every round."""
    names = partition.client_ids
    batch_size, epochs = required(options.batch_size), required(options.epochs)
    faults = [float(factor) for factor in options.faults or ()]
    factors = np.ones(len(names), np.float32)
    factors[: len(faults)] = faults

    def client_data(round_: int, index: int) -> object:
        seed = streams.seed_for(Purpose.BATCHES, round_, index)
        arrays = partition.arrays(names[index])
        # The runtime takes a list of batches faster than it takes a tf.data.Dataset.
        dataset = []
        if len(arrays["y"]):
            batches = data.Batches(arrays, batch_size, seed=seed)
            dataset = [batch for _ in range(epochs) for batch in batches]
        if faults:
            return dataset, factors[index]
        return dataset

    # On a cluster the data is made up front, so that each worker is sent its own
    # clients' rows and not everyone's.
    lazy = not options.scheduler
    return Population(names, options.cohort, client_data, lazy, _privacy_unit(options))


def _describe(options: Options, model: Predictor, rows: Rows, clients: int) -> str:
    text = f"Training {model.parameters:,} parameters"
    if not options.privacy:  # ε does not cover their number.
        text += f" on {len(rows.train):,} examples,"
    text += f" over {clients:,} clients ({options.partition} partition), "
    if options.sampling_rate:
        text += f"about {round(clients * options.sampling_rate):,} a round."
    else:
        text += f"{options.cohort or clients:,} a round."
    if model.takes_bytes:
        text += " The model's Embedding gets the bytes undivided."
    return text


def _privacy_unit(options: Options) -> str:
    """Say whom ε protects."""
    if options.partition == "client":
        return "one client that the data names, with all its rows that are not public"
    return (
        f"one of the {options.clients:,} simulated clients, with all rows dealt to it"
    )


def _describe_robust_mean(options: Options) -> str:
    if options.plain or options.privacy or options.is_verified:
        return ""
    steps = []
    for step, norm in ("zeroing", options.zero), ("clipping", options.clip):
        if isinstance(norm, dict):
            steps.append(f"{step} by an adaptive norm")
        elif norm != "off":
            steps.append(f"{step} at {norm:g}")
    return f"robust_mean, with {' and '.join(steps) or 'no zeroing or clipping'}"


def _partition(
    options: Options, train: data.Examples, seed: Sequence[int]
) -> data.Partition:
    if options.partition == "client":
        return data.partition_by_client(train)
    clients = required(options.clients)
    if options.partition == "iid":
        return data.partition_iid(train, clients, seed=seed)
    if options.partition == "shards":
        return data.partition_shards(train, clients, seed=seed)
    alpha = required(options.alpha)
    return data.partition_dirichlet(train, clients, alpha=alpha, seed=seed)


def _partition_row_by_row(
    options: Options, train: data.Examples, declared: ProtectedData
) -> data.Partition:
    """Partition protected rows, so that no row's client depends on another row."""
    if options.partition != "client":
        clients = required(options.clients)
        owners = row_draws.deal(
            declared.protected,
            declared.public,
            clients,
            required(options.partition),
            options.alpha,
            options.seed,
        )
        return partition_protected(train, owners, list(map(str, range(clients))))
    if declared.client_ids is None or train.clients is None:
        return data.partition_by_client(train)  # It raises: no clients are named.
    positions = {name: at for at, name in enumerate(declared.client_ids)}
    owners = np.array([positions[name] for name in train.clients])
    return partition_protected(train, owners, declared.client_ids)


def _server_optimizer(options: Options) -> tff.learning.optimizers.Optimizer:
    if options.server_optimizer == "adam":
        return tff.learning.optimizers.build_adam(options.server_learning_rate)
    if options.server_optimizer == "sgd":
        return tff.learning.optimizers.build_sgdm(options.server_learning_rate)
    return tff.learning.optimizers.build_sgdm(options.server_learning_rate, 0.9)


def _mean(
    options: Options, max_weight: int
) -> tff.aggregators.WeightedAggregationFactory:
    if options.plain:
        return tff.aggregators.MeanFactory()
    if options.is_verified:
        clip = required(privacy.norm_setting(options.clip))  # "off" is refused.
        return sa.verified_mean(clip=clip, max_weight=max_weight)
    return sa.robust_mean(
        zero=privacy.norm_setting(options.zero),
        clip=privacy.norm_setting(options.clip),
        max_weight=max_weight,
        bits=options.bits,
        rounding=required(options.rounding),
    )
