"""The clock of one stage: its phases, one after another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tff_secagg.network.by_client import Ids
from tff_secagg.network.clock.links import Network
from tff_secagg.network.clock.phase import UP, PhaseClock
from tff_secagg.network.clock.timeline import Phase, Timeline
from tff_secagg.protocols import Round
from tff_secagg.protocols.wire import UPLOAD, VERIFY, client_name


class StageClock:
    """Hands out a clock for each phase or batch, and adds up what they show."""

    def __init__(self, network: Network, round: Round, ids: Ids | None) -> None:
        self._network, self._round = network, round
        names = list(map(client_name, round.clients))
        self._positions = dict(zip(names, round.clients, strict=True))
        figures = (column.tolist() for column in network._links(round.clients, ids))
        self._links = dict(zip(names, zip(*figures, strict=True), strict=True))
        self._uploads: PhaseClock | None = None
        self._setup: list[Phase] = []
        self._closing: list[Phase] = []
        self._given_up: set[str] = set()  # Servers wait for a silent client only once.
        self._upload_work = self._work(UPLOAD)[0]

    def _work(self, phase: str) -> tuple[float, float]:
        round, uploads = self._round, len(self._uploads.heard) if self._uploads else 0
        if not round.layout.segments or not round.clients:
            return 0.0, 0.0
        sizes = round.layout.segments, len(round.clients), uploads
        return self._network._work_seconds(*round.protocol.work(phase, *sizes))

    def begin(self, phase: str) -> PhaseClock:
        """Returns the clock for a phase other than the upload."""
        return PhaseClock(self._network, self._links, self._work(phase)[0], False)

    def end(self, phase: str, clock: PhaseClock) -> None:
        """Records that phase."""
        # Where no client answers, none is expected to.
        silent = clock.asked - clock.heard if clock.heard else set()
        is_setup = phase in self._round.protocol.setup_phases
        waits = bool(silent - self._given_up)
        record = self._phase(phase, clock, waits)
        (self._setup if is_setup else self._closing).append(record)
        if is_setup:
            self._given_up |= silent

    def batch(self, clients: Iterable[str]) -> PhaseClock:
        """Returns the clock for some clients' uploads."""
        return self._upload_clock({name: self._links[name] for name in clients})

    def _upload_clock(self, links: Mapping[str, Sequence[float]]) -> PhaseClock:
        return PhaseClock(self._network, links, self._upload_work, True)

    def merge(self, batch: PhaseClock) -> None:
        """Records a finished batch."""
        self._uploads = self._uploads or self._upload_clock({})
        self._uploads.merge(batch)

    def timeline(self) -> Timeline:
        """Returns the phases so far."""
        middle = []
        if clock := self._uploads:
            waits = bool(self._links.keys() - clock.heard - self._given_up)
            middle.append(self._phase(UPLOAD, clock, waits))
            if clock.waves:
                waves = (size for _, size in sorted(clock.waves.items()))
                seconds = sum(map(self._network._wave_seconds, waves))
                middle.append(Phase(VERIFY, 0.0, seconds + self._work(VERIFY)[1]))
        return Timeline((*self._setup, *middle, *self._closing))

    def _phase(self, name: str, clock: PhaseClock, waits: bool) -> Phase:
        deadline, progress = self._network.deadline, clock.progress
        times = np.array(list(progress.values())).reshape(-1, 4)[:, : UP + 1]
        waited = float(times.max(initial=0))
        if deadline is not None and (waits or clock.late):
            waited = deadline
        return Phase(
            name,
            waited,
            max(waited, clock.departure) + self._work(name)[1],
            np.array([self._positions[client] for client in progress], np.int32),
            np.maximum.accumulate(times, axis=1).clip(max=waited).astype(np.float32),
            tuple(sorted(self._positions[client] for client in clock.late)),
        )
