"""Reads one client's dataset from a TFF ``ClientData``."""

from __future__ import annotations

import tensorflow_federated as tff
from tensorflow_federated.python.simulation.datasets.client_data import (
    PreprocessClientData,
)

from tff_secagg.executor.pipelines.deferred import deferred


def dataset_of(clients: tff.simulation.datasets.ClientData, client_id: str) -> object:
    """Do as ``create_tf_dataset_for_client`` does, with its preprocessing deferred."""
    if type(clients) is not PreprocessClientData:
        return clients.create_tf_dataset_for_client(client_id)
    source = dataset_of(clients._underlying_client_data, client_id)
    return clients._preprocess_fn(deferred(source))
