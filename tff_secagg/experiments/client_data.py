"""Reads one client's dataset from TFF's ``ClientData``, and builds little of it."""

from __future__ import annotations

import tensorflow_federated as tff
from tensorflow_federated.python.simulation.datasets.client_data import (
    PreprocessClientData,
)

from tff_secagg.data.client_data import Partition
from tff_secagg.executor.pipelines.deferred import deferred, deferred_slices


def dataset_of(clients: tff.simulation.datasets.ClientData, client_id: str) -> object:
    """Do as ``create_tf_dataset_for_client`` does, but defer what can be deferred."""
    # Types are compared exactly, since a subclass may make other datasets.
    if type(clients) is PreprocessClientData:
        source = dataset_of(clients._underlying_client_data, client_id)
        return clients._preprocess_fn(deferred(source))
    arrays = None
    if type(clients) is Partition:
        arrays = clients.arrays(client_id)
    elif type(clients) is tff.simulation.datasets.TestClientData:
        arrays = clients._tensor_slices_dict[client_id]
    if (dataset := deferred_slices(arrays)) is not None:
        return dataset
    return clients.create_tf_dataset_for_client(client_id)
