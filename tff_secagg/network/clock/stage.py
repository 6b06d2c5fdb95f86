"""The clock of one stage: its phases, one after another.

Each phase is timed from its own start by a `PhaseClock`. When a phase is over, this
file works out how long it lasted. That is until its last message arrived, unless the
servers had to wait out the deadline for a client that never answered. Their own
cryptography comes on top.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from tff_secagg.network.by_client import Ids
from tff_secagg.network.clock.links import Link, Network
from tff_secagg.network.clock.phase import PhaseClock, UploadClock
from tff_secagg.network.clock.timeline import Phase, Timeline
from tff_secagg.protocols import Protocol, Round
from tff_secagg.protocols.wire import UPLOAD, VERIFY, client_name


class StageClock:
    """Hands out a clock for each phase or group, and adds up what they show."""

    def __init__(
        self, network: Network, protocol: Protocol, round: Round, ids: Ids | None
    ) -> None:
        self._network, self._protocol, self._round = network, protocol, round
        names = list(map(client_name, round.clients))
        self._positions = dict(zip(names, round.clients, strict=True))
        columns = [column.tolist() for column in network._links(round.clients, ids)]
        links = map(Link._make, zip(*columns, strict=True))
        self._links = dict(zip(names, links, strict=True))
        self._uploads: UploadClock | None = None
        self._setup: list[Phase] = []
        self._closing: list[Phase] = []
        self._given_up: set[str] = set()  # Servers wait for a silent client only once.
        self._upload_work, _ = self._work_seconds(UPLOAD)

    def _work_seconds(self, phase: str) -> tuple[float, float]:
        """Return how long a client's cryptography takes, and a server's."""
        segments, clients = self._round.layout.segments, len(self._round.clients)
        if not segments or not clients:
            return 0.0, 0.0
        uploads = len(self._uploads.heard) if self._uploads else 0
        work = self._protocol.work(phase, segments, clients, uploads)
        return self._network._work_seconds(*work)

    def begin(self, phase: str) -> PhaseClock:
        """Return the clock for a set-up or closing phase."""
        client_work, _ = self._work_seconds(phase)
        return PhaseClock(self._network, self._links, client_work)

    def end(self, phase: str, clock: PhaseClock) -> None:
        """Record a set-up or closing phase that is over."""
        # A phase in which no client answers is taken to expect no answers.
        silent = clock.asked - clock.heard if clock.heard else set()
        record = self._phase(phase, clock, waits=bool(silent - self._given_up))
        if phase in self._protocol.setup_phases:
            self._setup.append(record)
            self._given_up |= silent
        else:
            self._closing.append(record)

    def for_group(self, clients: Iterable[str]) -> UploadClock:
        """Return the clock for some clients' uploads."""
        links = {name: self._links[name] for name in clients}
        return UploadClock(self._network, links, self._upload_work)

    def merge(self, group: PhaseClock) -> None:
        """Record a group's finished uploads."""
        self._uploads = self._uploads or self.for_group([])
        self._uploads.merge(group)

    def timeline(self) -> Timeline:
        """Return the phases so far."""
        middle = []
        if clock := self._uploads:
            silent = self._links.keys() - clock.heard - self._given_up
            middle.append(self._phase(UPLOAD, clock, waits=bool(silent)))
            if clock.waves:
                waves = (size for _, size in sorted(clock.waves.items()))
                seconds = sum(map(self._network._wave_seconds, waves))
                _, server_work = self._work_seconds(VERIFY)
                middle.append(Phase(VERIFY, 0.0, seconds + server_work))
        return Timeline((*self._setup, *middle, *self._closing))

    def _phase(self, name: str, clock: PhaseClock, waits: bool) -> Phase:
        """Describe a phase. ``waits`` says that some client never answered."""
        deadline, progress = self._network.deadline, clock.progress
        moments = [(p.downloaded, p.ready, p.uploaded) for p in progress.values()]
        times = np.array(moments).reshape(-1, 3)
        waited = float(times.max(initial=0))
        if deadline is not None and (waits or clock.late):
            waited = deadline
        _, server_work = self._work_seconds(name)
        return Phase(
            name,
            waited,
            max(waited, clock.next_departure) + server_work,
            np.array([self._positions[client] for client in progress], np.int32),
            np.maximum.accumulate(times, axis=1).clip(max=waited).astype(np.float32),
            tuple(sorted(self._positions[client] for client in clock.late)),
        )
