"""When each message of one phase arrives, counted from the phase's start."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tff_secagg.network.clock.links import Network
from tff_secagg.protocols.wire import RETRIEVE, Message

# Indices into a client's progress: when its last download arrived, when it last had
# something to send, when its last upload arrived, and the work that it has yet to do.
DOWN, READY, UP, _WORK = range(4)


class PhaseClock:
    """The time of each client in one phase, or in one batch of the upload.

    In a batch, no client's time depends on another's. So it does not matter how a
    cohort is split. It can be pickled.

    Args:
        network: The conditions.
        links: By name, each client's uplink, downlink, latency and compute time.
        work: The seconds of a client's cryptography.
        computes: Whether clients also do their own work in this phase.

    Attributes:
        progress: By name, the times of each client that took part.
        late: The clients that missed the deadline.
        asked: The clients that were sent something, or would have been.
        heard: The clients whose answer arrived.
        waves: The bytes between servers, by how many replies deep they are.
        wave: That depth now.
        departure: When the servers' next messages leave.
    """

    def __init__(
        self,
        network: Network,
        links: Mapping[str, Sequence[float]],
        work: float,
        computes: bool,
    ) -> None:
        self._network, self._links = network, links
        self._work, self._computes = work, computes
        self._deadline = network.deadline or math.inf
        self.progress: dict[str, list[float]] = {}
        self.late: set[str] = set()
        self.asked: set[str] = set()
        self.heard: set[str] = set()
        self.waves: Counter[int] = Counter()
        self.wave = 0
        self.departure = 0.0

    def admit(self, sender: str, recipient: str, phase: str, size: int) -> bool:
        """Moves time on for a message. Returns whether it arrives by the deadline."""
        leaves = self.departure
        if link := self._links.get(sender):
            times = self.progress.get(sender) or self._start(sender)
            ready = times[DOWN] if times[DOWN] > times[READY] else times[READY]
            if phase != RETRIEVE:  # A client fetches its slices, then works.
                ready += times[_WORK]
                times[_WORK] = 0.0
            times[READY] = ready
            start = ready + link[2]
            times[UP] = (start if start > times[UP] else times[UP]) + size / link[0]
            if times[UP] > self._deadline or sender in self.late:
                self.late.add(sender)
                return False
            leaves = times[UP]  # Servers relay what is meant for another client.
        if onward := self._links.get(recipient):
            times = self.progress.get(recipient) or self._start(recipient)
            start = max(times[DOWN], max(leaves, times[UP]) + onward[2])
            times[DOWN] = start + size / onward[1]
            return self._in_time(recipient, times[DOWN])
        if not link:
            self.waves[self.wave] += size
        return True

    def finish_work(self, client: str) -> bool:
        """For a client with nothing to send: whether its work ends by the deadline."""
        times = self.progress.get(client) or self._start(client)
        times[READY] = max(times[READY], times[DOWN]) + times[_WORK]
        times[_WORK] = 0.0
        return self._in_time(client, times[READY])

    def _start(self, client: str) -> list[float]:
        work = self._work + self._links[client][3] * self._computes
        times = self.progress[client] = [0.0, 0.0, 0.0, work]
        return times

    def _in_time(self, client: str, moment: float) -> bool:
        if moment > self._deadline:
            self.late.add(client)
        return client not in self.late

    def end_wave(self, sent: Iterable[Message], arrived: Iterable[Message]) -> None:
        """Outside the upload: servers reply once a whole wave of messages is in."""
        links = self._links
        self.asked.update(m.recipient for m in sent if m.recipient in links)
        senders = {m.sender for m in arrived}.intersection(self.progress) - self.late
        self.heard |= senders
        between = self.departure + self._network._wave_seconds(self.waves[self.wave])
        self.departure = max([between, *(self.progress[c][UP] for c in senders)])
        self.wave += 1

    def merge(self, batch: PhaseClock) -> None:
        """Takes over the times of a batch's clients."""
        self.progress.update(batch.progress)
        self.late |= batch.late
        self.heard |= batch.heard
        self.waves.update(batch.waves)
