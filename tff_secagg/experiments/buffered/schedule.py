"""Who lands in which buffer: a queue of the moments at which clients finish.

The rules:

- There are ``concurrency`` slots. A free slot goes at once to a random client that is
  eligible: it is not at work, has no upload in the open buffer, and is within its cap
  and its separation. The client downloads the current model.
- Uploads enter the buffer in the order of their arrival, and on a tie in the order of
  their starts. A client whose upload does not arrive holds its slot until it is due.
- When the buffer is full the servers sum it, and no client starts until they are done.
  Then any client that has become too stale is dropped, which frees its slot.

Nothing here depends on the clients' data, so the schedule costs no privacy.
"""

from __future__ import annotations

import dataclasses
import heapq
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tff_secagg.errors import InputError
from tff_secagg.experiments.streams import Purpose, Streams

COUNTED, TOO_STALE = "counted", "stale"
_QUICK_DRAWS = 32  # After so many clients that are not eligible, all are looked at.
_MOST_LOST = 1000  # For each place in a buffer, before it is taken never to fill.


class Trip(NamedTuple):
    """One client's download, training and upload. Trips sort in the order of events.

    Attributes:
        due: When it ends.
        number: How many trips began before it.
        client: Its position in the population.
        version: How many steps the downloaded model has had.
        outcome: `COUNTED` if its upload arrives, or else why not.
    """

    due: float
    number: int
    client: int
    version: int
    outcome: str


@dataclasses.dataclass(frozen=True)
class Rules:
    """What stays the same throughout a run.

    Attributes:
        min_separation: A client's buffers are at least so many steps apart.
        travel: From a client and a trip's number to its seconds and its outcome.
    """

    population: int
    concurrency: int
    buffer_size: int
    max_staleness: int
    max_participations: float
    min_separation: int
    streams: Streams
    travel: Callable[[int, int], tuple[float, str]]


@dataclasses.dataclass
class Schedule:
    """The clock, and who is at work. A round is one `fill` and then one `close`.

    Attributes:
        steps: The version of the server's model.
        trips: How many have begun.
        at_work: The trips that have not ended, as a heap.
        participations: For each client, in how many steps it has been.
        last_step: For each of those, the last one.
    """

    rules: Rules
    now: float = 0.0
    steps: int = 0
    trips: int = 0
    at_work: list[Trip] = dataclasses.field(default_factory=list)
    participations: Counter[int] = dataclasses.field(default_factory=Counter)
    last_step: dict[int, int] = dataclasses.field(default_factory=dict)

    def fill(self) -> list[Trip] | None:
        """Run until the buffer is full, and return the trips that ended.

        Return None if too few clients are still eligible to fill it.
        """
        size = self.rules.buffer_size
        busy = {trip.client for trip in self.at_work}  # Or else in the buffer.
        ended, uploads = list[Trip](), 0
        while uploads < size:
            self._start_clients(busy)
            if not self.at_work:
                return None
            trip = heapq.heappop(self.at_work)
            self.now = max(self.now, trip.due)
            ended.append(trip)
            if trip.outcome == COUNTED:
                uploads += 1
            else:
                busy.remove(trip.client)
            if len(ended) > _MOST_LOST * size:
                raise InputError(
                    f"Of {len(ended):,} clients that started, only {uploads} uploaded "
                    f"in time, and a buffer needs {size} different ones. Raise the "
                    "network's deadline, or lower buffer_size."
                )
        return ended

    def close(self, buffer: list[Trip], seconds: float, *, stepped: bool) -> list[Trip]:
        """Let the servers sum a buffer. Return the trips that are now too stale."""
        self.now += seconds
        if not stepped:
            return []
        for trip in buffer:
            self.participations[trip.client] += 1
            self.last_step[trip.client] = self.steps
        self.steps += 1
        oldest = self.steps - self.rules.max_staleness
        stale = [trip for trip in self.at_work if trip.version < oldest]
        self.at_work = sorted(trip for trip in self.at_work if trip.version >= oldest)
        return [trip._replace(outcome=TOO_STALE) for trip in stale]

    def _start_clients(self, busy: set[int]) -> None:
        while len(self.at_work) < self.rules.concurrency:
            client = self._draw(busy)
            if client is None:
                return
            seconds, outcome = self.rules.travel(client, self.trips)
            trip = Trip(self.now + seconds, self.trips, client, self.steps, outcome)
            heapq.heappush(self.at_work, trip)
            busy.add(client)
            self.trips += 1

    def _draw(self, busy: set[int]) -> int | None:
        """Return an eligible client at random, or None if there is none."""
        rules = self.rules
        if len(busy) == rules.population:
            return None

        def is_eligible(client: int) -> bool:
            if client not in self.last_step:
                return client not in busy
            rested = self.steps - self.last_step[client] >= rules.min_separation
            allowed = self.participations[client] < rules.max_participations
            return rested and allowed and client not in busy

        seed = rules.streams.seed_for(Purpose.STARTS, self.trips)
        random = np.random.default_rng(seed)
        for client in random.integers(rules.population, size=_QUICK_DRAWS).tolist():
            if is_eligible(client):
                return int(client)
        eligible = list(filter(is_eligible, range(rules.population)))
        if not eligible:
            return None
        return eligible[random.integers(len(eligible))]
