"""How many clients a deadline cuts off, estimated before any round has run."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tff_secagg.network.by_client import Ids
from tff_secagg.network.clock.links import Links, Network
from tff_secagg.network.clock.prediction import predict
from tff_secagg.protocols import Protocol, Segment

_SAMPLED_CLIENTS = 2_000
_WORD_BITS = 64  # The widest that a segment takes.
_DOWNLOAD_BYTES = 4  # For each parameter of the model.


def late_share(
    network: Network, protocol: Protocol, clients: int, parameters: int, bits: int
) -> float:
    """Return the chance that a client of a cohort misses a deadline.

    Each client downloads a model, and uploads ``bits`` for each of its parameters.
    """
    widths = [min(bits - sent, _WORD_BITS) for sent in range(0, bits, _WORD_BITS)]
    update = [Segment("update", (parameters,), max_input=2**width) for width in widths]
    population = _population(network, clients)
    cohorts, late = math.ceil(max(len(population), _SAMPLED_CLIENTS) / clients), 0
    for first in range(0, cohorts * clients, clients):
        ids = [population[i % len(population)] for i in range(first, first + clients)]
        links = network._links(range(clients), ids)
        download = links.latency + _DOWNLOAD_BYTES * parameters / links.downlink
        links = links._replace(compute=links.compute + download)
        late += predict(network, links, protocol, update).late
    return late / (cohorts * clients)


def _population(network: Network, clients: int) -> Ids:
    """Return the ids that the network names, or else enough numbers for a sample."""
    for name in Links._fields:
        by_id = getattr(network, name)
        if isinstance(by_id, Mapping) and by_id:
            return list(by_id)
    return range(math.ceil(_SAMPLED_CLIENTS / clients) * clients)
