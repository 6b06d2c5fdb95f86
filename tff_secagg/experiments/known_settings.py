"""Collects the settings that must stay the same when a run is resumed."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Hashable, Sequence, Sized

import numpy as np
import tensorflow_federated as tff

from tff_secagg.aggregators.compose.calls import comparable
from tff_secagg.bridge.marks import aggregators_in
from tff_secagg.data.batches import FreshBatches
from tff_secagg.experiments.process import Process, State, shapes, weights_of
from tff_secagg.experiments.rows import stored_id
from tff_secagg.experiments.store.manifest import describe
from tff_secagg.experiments.store.state_arrays import named_leaves
from tff_secagg.processes.fed_buff import BufferedProcess
from tff_secagg.processes.numpy_fed_avg import NumpyFedAvg
from tff_secagg.runtime.settings import Settings


def known_settings(
    process: Process, state: State, clients: object, simulation: Settings
) -> dict[str, object]:
    """Return the settings of the process, the clients and the simulation."""
    population = getattr(clients, "client_ids", clients)
    network, attack = simulation.network, simulation.attack
    if attack is not None and attack.clients is not None:
        # A set of ids has another order in each process.
        attack = dataclasses.replace(attack, clients=sorted(attack.clients, key=repr))
    known: dict[str, object] = {
        "protocol": describe(simulation.protocol),
        "dropout": describe(simulation.dropout),
        "network": network and comparable(describe(network)),
        "attack": attack and comparable(describe(attack)),
        "aggregators": _aggregators(process),
        "min_clients": simulation.min_clients,
        "clients": len(population) if isinstance(population, Sized) else None,
        "shapes": shapes(weights_of(process, state)),
    }
    if isinstance(process, BufferedProcess):
        known |= dataclasses.asdict(process.buffering)
    if isinstance(clients, FreshBatches):
        known["batches"] = repr(clients)
    if hasattr(process, "get_hparams"):
        hparams = named_leaves(process.get_hparams(state))
        known |= {name: str(np.asarray(value)) for name, value in hparams.items()}
    return known


def digest_of_ids(ids: Sequence[Hashable]) -> str | None:
    """Return text that changes with the ids or their order. Indices need none."""
    if isinstance(ids, range):
        return None
    return hashlib.sha256(json.dumps(list(map(stored_id, ids))).encode()).hexdigest()


def _aggregators(process: Process) -> list[str]:
    computations = [process.next, process.initialize]
    if isinstance(process, NumpyFedAvg):
        computations = [process.first_state]
    calls = [
        comparable(call)
        for computation in computations
        if isinstance(computation, tff.framework.ConcreteComputation)
        for call in aggregators_in(computation)
    ]
    return list(dict.fromkeys(calls))
