"""How long a client's trip takes, and whether its upload arrives.

The order of the uploads depends on their size, which must therefore be known before any
client has trained. So one buffer is rehearsed, with clients that have no data. It runs
under the real protocol, and nothing is kept of it but its bytes and its times.
"""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Hashable, Sequence

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.errors import InputError, RoundAborted
from tff_secagg.executor.tensors import encode
from tff_secagg.experiments.buffered.schedule import COUNTED
from tff_secagg.experiments.process import State, weights_of
from tff_secagg.network import Network, Report
from tff_secagg.network.fates import Fate
from tff_secagg.processes.fed_buff import BufferedProcess
from tff_secagg.protocols import Pairwise
from tff_secagg.protocols.wire import UPLOAD
from tff_secagg.runtime.round_context import RoundContext, in_round
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.simulation import LeakWarning, Simulation


@dataclasses.dataclass(frozen=True)
class Sizes:
    """What a rehearsal shows.

    Attributes:
        model: The bytes of the model's download.
        download: A client's other bytes down, such as the clipping norm.
        upload: Its bytes up.
        client_seconds: Its cryptography.
        server_seconds: The servers' messages and work, once a buffer is full.
    """

    model: int
    download: int
    upload: int
    client_seconds: float
    server_seconds: float


def check_protocol(settings: Settings, buffer_size: int) -> None:
    """Refuse what no buffer could run under."""
    if isinstance(settings.protocol, Pairwise):
        raise _needs_a_cohort(settings)
    if buffer_size < settings.min_clients:
        raise InputError(
            f"A buffer of {buffer_size} would never be unmasked, since min_clients is "
            f"{settings.min_clients}. Raise buffer_size, or lower min_clients."
        )


def rehearse(process: BufferedProcess, state: State, settings: Settings) -> Sizes:
    """Run a buffer of clients without data, unseen by the run, and measure it."""
    weights = weights_of(process, state)
    data_type, _, _ = process.next.type_signature.parameter[1].member
    no_data: object = []
    if not isinstance(data_type, tff.SequenceType):  # A client gives its weight too.
        no_data = [], 0.0
    # With links that take no time, all that the clock shows is cryptography.
    instant = dataclasses.replace(
        settings.network or Network(),
        uplink=math.inf,
        downlink=math.inf,
        latency=0.0,
        compute=0.0,
        deadline=None,
        server_capacity=math.inf,
    )
    calm = dataclasses.replace(
        settings, dropout=None, attack=None, hooks=(), transcript=False, network=instant
    )
    simulation = Simulation(calm)
    context = RoundContext(simulation, calm)
    with simulation, in_round(context, alone=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", LeakWarning)  # The first real buffer warns.
        try:
            process.next(state, [(no_data, weights, 0)] * process.buffering.buffer_size)
            report: Report = context.reports[-1]
        except RoundAborted as error:
            if not (error.report and error.report.contributors):
                raise InputError(f"No buffer can be summed. {error}") from None
            report = error.report  # The sum ran, and there was no mean of no data.

    assert report.timeline is not None
    spoken = [phase for phase in report.timeline.phases if len(phase.clients)]
    if [phase.name for phase in spoken] != [UPLOAD]:
        raise _needs_a_cohort(settings)
    client_seconds = spoken[0].waited
    return Sizes(
        len(encode(tf.nest.flatten(weights))),
        max(report.traffic.downloaded),
        max(report.traffic.uploaded),
        client_seconds,
        (report.simulated_seconds or 0.0) - client_seconds,
    )


def _needs_a_cohort(settings: Settings) -> InputError:
    return InputError(
        "A buffer's clients are not known until they have uploaded, so each can upload "
        f"only once. Under {settings.protocol!r} with this aggregator they must also "
        "agree on keys beforehand, or answer afterwards. Use Additive, Threshold or "
        "Verified, and an aggregator with one upload."
    )


@dataclasses.dataclass
class Travel:
    """The function `Rules.travel`, for a run's network and dropouts."""

    settings: Settings
    sizes: Sizes
    ids: Sequence[Hashable]
    concurrency: int
    _seconds: dict[int, float] = dataclasses.field(default_factory=dict)

    def __call__(self, client: int, trip: int) -> tuple[float, str]:
        network, dropout = self.settings.network, self.settings.dropout
        seconds = 0.0
        if network is not None:
            if client not in self._seconds:
                self._seconds[client] = self._seconds_of(client, network)
            seconds = self._seconds[client]
            if network.deadline is not None and seconds > network.deadline:
                return network.deadline, Fate.LATE.value
        if dropout is not None and dropout._loses_upload(self.ids[client], trip):
            return seconds, Fate.DROPPED.value
        return seconds, COUNTED

    def _seconds_of(self, client: int, network: Network) -> float:
        links, sizes = network._links([0], [self.ids[client]]), self.sizes
        uplink, downlink, latency, compute = (float(column[0]) for column in links)
        share = network.server_capacity / self.concurrency
        down = latency + (sizes.model + sizes.download) / min(downlink, share)
        up = latency + sizes.upload / min(uplink, share)
        return down + compute + sizes.client_seconds + up
