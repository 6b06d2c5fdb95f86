"""The time of a round from what its protocol says that it sends, without running it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tff_secagg.errors import UnsupportedError
from tff_secagg.network.clock.links import Links, Network
from tff_secagg.protocols import Protocol, Segment
from tff_secagg.protocols.wire import UPLOAD


class Prediction(NamedTuple):
    """A round's simulated seconds, and how many clients miss a deadline."""

    seconds: float
    late: int


def predict(
    network: Network, links: Links, protocol: Protocol, segments: Sequence[Segment]
) -> Prediction:
    """Give the clock's own result for a round in which no client is late.

    Otherwise it is an estimate, as messages keep the sizes of a full round.
    """
    clients, deadline = len(links.uplink), network.deadline or math.inf
    steps = protocol._cost_of(segments, clients).steps
    if not steps:
        raise UnsupportedError(f"{protocol!r} does not state its cost by phase.")
    present, seconds = np.ones(clients, bool), 0.0
    for step in steps:
        work = protocol.work(step.phase, segments, clients, clients)
        of_client, of_server = network._work_seconds(*work)
        ends = np.zeros(clients)
        if step.download:
            ends += links.latency + step.download / links.downlink
        if step.upload:
            compute = links.compute if step.phase == UPLOAD else 0.0
            ends += of_client + compute
            ends += links.latency + step.upload / links.uplink
        seconds += min(float(ends[present].max(initial=0)), deadline) + of_server
        seconds += sum(map(network._wave_seconds, step.between_servers))
        present &= ends <= deadline
    return Prediction(seconds, clients - int(present.sum()))
