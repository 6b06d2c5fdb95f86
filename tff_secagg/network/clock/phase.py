"""When each message of one phase arrives, counted from the phase's start.

There is no event queue. Each client has its own link to the servers, so the clock only
keeps three moments for each client, in `Progress`, and moves them on as the channel
reports each message. A message takes its link's latency plus its size over the speed,
and a client's messages in one direction go back to back.

In a set-up or closing phase the whole cohort moves in step: the servers reply only once
a wave of messages is in. In the upload phase no client waits for another, so a cohort
can be split into groups in any way, each with its own `UploadClock`, and the times come
out the same.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from tff_secagg.network.clock.links import Link, Network
from tff_secagg.protocols.wire import RETRIEVE, Message


class Progress:
    """How far one client has got, in seconds from the start of the phase.

    Attributes:
        downloaded: When its latest download arrived.
        ready: When it last had something to send.
        uploaded: When its latest upload arrived.
        work_left: How long it must still compute before it can send.
    """

    __slots__ = ("downloaded", "ready", "uploaded", "work_left")

    def __init__(self, work: float) -> None:
        self.downloaded = self.ready = self.uploaded = 0.0
        self.work_left = work


class PhaseClock:
    """The time of each client in a set-up or closing phase. It can be pickled.

    Args:
        network: The conditions.
        links: Each client's link, by name.
        work: The seconds that a client's cryptography takes in this phase.

    Attributes:
        progress: By name, the times of each client that took part.
        late: The clients that missed the deadline.
        asked: The clients that were sent something, or would have been.
        heard: The clients whose answer arrived.
        waves: The bytes that servers sent each other in each wave, numbered from 0.
        next_departure: When the servers' next messages leave.
    """

    def __init__(
        self, network: Network, links: Mapping[str, Link], work: float
    ) -> None:
        self._network, self._links, self._work = network, links, work
        self._deadline = network.deadline or math.inf
        self._wave = 0
        self.progress: dict[str, Progress] = {}
        self.late: set[str] = set()
        self.asked: set[str] = set()
        self.heard: set[str] = set()
        self.waves: Counter[int] = Counter()
        self.next_departure = 0.0

    def admit(self, sender: str, recipient: str, phase: str, size: int) -> bool:
        """Move time on for a message. Return whether it arrives by the deadline."""
        leaves_server = self.next_departure
        # Only clients have links. This runs for every message, so it compares floats
        # with `if`, which is several times faster than calling `max`.
        if up := self._links.get(sender):
            times = self.progress.get(sender) or self._start(sender)
            if times.downloaded > times.ready:
                times.ready = times.downloaded
            if phase != RETRIEVE:  # A client fetches its slices first, and then works.
                times.ready += times.work_left
                times.work_left = 0.0
            start = times.ready + up.latency
            if times.uploaded > start:  # The message before this one is still going.
                start = times.uploaded
            times.uploaded = start + size / up.uplink
            if times.uploaded > self._deadline or sender in self.late:
                self.late.add(sender)
                return False
            leaves_server = times.uploaded  # If it is for a client, servers relay it.
        if down := self._links.get(recipient):
            times = self.progress.get(recipient) or self._start(recipient)
            first_byte = max(leaves_server, times.uploaded) + down.latency
            times.downloaded = max(times.downloaded, first_byte) + size / down.downlink
            return self._in_time(recipient, times.downloaded)
        if not up:
            self.waves[self._wave] += size
        return True

    def finish_work(self, client: str) -> bool:
        """Let a client with nothing to send work. Return whether it ends in time."""
        times = self.progress.get(client) or self._start(client)
        times.ready = max(times.ready, times.downloaded) + times.work_left
        times.work_left = 0.0
        return self._in_time(client, times.ready)

    def heard_from(self, clients: Iterable[str]) -> None:
        """Note that the servers need not wait for these clients any longer."""
        self.heard.update(clients)

    def end_wave(self, sent: Iterable[Message], arrived: Iterable[Message]) -> None:
        """Wait until a whole wave of messages is in, when the servers can reply."""
        self.asked.update(m.recipient for m in sent if m.recipient in self._links)
        senders = {m.sender for m in arrived}.intersection(self.progress) - self.late
        self.heard_from(senders)
        between_servers = self._network._wave_seconds(self.waves[self._wave])
        arrivals = [self.progress[client].uploaded for client in senders]
        self.next_departure = max([self.next_departure + between_servers, *arrivals])
        self._wave += 1

    def end_conversation(self) -> None:
        """Number the next conversation's waves from 0."""
        self._wave = 0

    def _start(self, client: str) -> Progress:
        times = self.progress[client] = Progress(self._work)
        return times

    def _in_time(self, client: str, moment: float) -> bool:
        if moment > self._deadline:
            self.late.add(client)
        return client not in self.late


class UploadClock(PhaseClock):
    """The time of some clients in the upload phase, where they also compute.

    Servers check each upload in a conversation of its own. The clock adds up the first
    waves of all those checks, then the second waves and so on, as if the servers
    checked all uploads together after the last one.
    """

    def end_wave(self, sent: Iterable[Message], arrived: Iterable[Message]) -> None:
        self._wave += 1  # Nobody waits for the wave: each client has its own time.

    def merge(self, group: PhaseClock) -> None:
        """Take over the times of a group's clients."""
        self.progress.update(group.progress)
        self.late |= group.late
        self.heard |= group.heard
        self.waves.update(group.waves)

    def _start(self, client: str) -> Progress:
        work = self._work + self._links[client].compute
        times = self.progress[client] = Progress(work)
        return times
