"""The clients of a horizontal run: who holds which rows, and their data in a round."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tff_secagg import data
from tff_secagg.data import row_draws
from tff_secagg.data.batches import FreshBatches
from tff_secagg.data.partitions import partition_protected
from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Population, fresh_population
from tff_secagg.experiments.streams import Purpose
from tff_secagg.training.examples import Rows
from tff_secagg.training.job import Job
from tff_secagg.training.options.option import required
from tff_secagg.training.options.table import Options


def partition(job: Job, train: data.Examples) -> data.Partition:
    """Give each training row to a client."""
    options = job.options
    if job.rows.declared is None and not options.protects_rows:
        dealt = _partition(options, train, job.streams.seed_for(Purpose.PARTITION))
    else:
        dealt = _partition_row_by_row(options, train, job.rows)
    _check_enough_clients(options, len(dealt.client_ids))
    return dealt


def population(job: Job, batches: FreshBatches) -> Population:
    """Return the clients as `run_experiment` takes them, some of them faulty."""
    options = job.options
    sound = fresh_population(batches, options.cohort, job.streams)
    faults = [float(factor) for factor in options.faults or ()]
    factors = np.ones(sound.size, np.float32)
    factors[: len(faults)] = faults

    def with_factor(round_: int, at: int) -> object:
        own = sound.data(round_, at)
        dataset, *size = own if isinstance(own, tuple) else (own,)
        return dataset, factors[at], *size

    return dataclasses.replace(
        sound,
        data=with_factor if faults else sound.data,
        # On a cluster the data is made up front, so that each worker is sent its own
        # clients' rows and not everyone's.
        lazy=not options.scheduler,
        unit=_client_as_unit(options),
    )


def _client_as_unit(options: Options) -> str:
    """Say whom an ε for clients protects."""
    if options.partition == "client":
        return "one client that the data names, with all its rows that are not public"
    return (
        f"one of the {options.clients:,} simulated clients, with all rows dealt to it"
    )


def _check_enough_clients(options: Options, clients: int) -> None:
    needs = {"--cohort": options.cohort or 0, "--faults": len(options.faults or ())}
    for flag, needed in needs.items():
        if needed > clients:
            raise InputError(f"{flag} needs {needed} clients, but there are {clients}.")
    if options.attackers and not round(options.attackers * clients):
        raise InputError(f"--attackers {options.attackers} of {clients} is nobody.")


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
    options: Options, train: data.Examples, rows: Rows
) -> data.Partition:
    """Partition protected rows, so that no row's client depends on another row."""
    if options.partition != "client":
        clients = required(options.clients)
        owners = row_draws.deal(
            rows.train,
            rows.fitted_to,
            clients,
            required(options.partition),
            options.alpha,
            options.seed,
        )
        return partition_protected(train, owners, list(map(str, range(clients))))
    declared = rows.declared
    if declared is None or declared.client_ids is None or train.clients is None:
        return data.partition_by_client(train)  # It raises: no clients are named.
    positions = {name: at for at, name in enumerate(declared.client_ids)}
    owners = np.array([positions[name] for name in train.clients])
    return partition_protected(train, owners, declared.client_ids)
