"""Whether each client counts in a sum, and if not, why not.

A client can fall out of a sum in several ways, and several can strike the same client:
it vanishes, it misses a deadline, a message is lost, or the servers find its upload
invalid. The code that sees one of these does not judge the client. It only records an
`Event`, and the table `TRANSITIONS` moves the client from one `Fate` to the next.

The servers add an upload only if its client's fate becomes `Fate.COUNTED`. A report's
``contributors``, ``rejected`` and ``absent`` are read from the same fates, so they
cannot disagree with the sum.

Each group of clients takes a copy of its members' fates to wherever it runs, and the
session merges the copies back. Which parties still *answer messages* is a separate
question, for `dropout.Departures`: a client that vanishes after its upload is silent
from then on, and still counts.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping


class Fate(str, enum.Enum):
    """Where a client stands. A final fate's value is its word in ``Report.absent``."""

    WAITING = "waiting"  # Its upload is still to come.
    LEAVING = "leaving"  # It will do its work, and vanish before its last message.
    COUNTED = "counted"
    DROPPED = "dropped"
    LATE = "late"
    REJECTED = "rejected"
    LOST = "lost"
    ABORTED = "aborted"

    # Enum's own hash is written in Python, and the table is read for every client.
    __hash__ = str.__hash__


class Event(str, enum.Enum):
    """What can happen to a client."""

    VANISHES_EARLY = "it vanishes before the upload phase"
    VANISHES_IN_UPLOAD = "it is due to vanish during the upload phase"
    MISSES_DEADLINE = "a message to or from it, or its work, ends after the deadline"
    UPLOAD_ACCEPTED = "every server accepted its upload"
    UPLOAD_INVALID = "a server that checks uploads found this one invalid"
    UPLOAD_INCOMPLETE = "some server lacks its upload, or a verdict on it"
    STAGE_ABORTS = "the stage ends before any client uploads"

    __hash__ = str.__hash__


# An event that a fate does not list leaves the fate as it is. So where several reasons
# apply, "rejected" wins over "late", "late" over "dropped", and "dropped" over "lost".
TRANSITIONS: Mapping[Fate, Mapping[Event, Fate]] = {
    Fate.WAITING: {
        Event.VANISHES_EARLY: Fate.DROPPED,
        Event.VANISHES_IN_UPLOAD: Fate.LEAVING,
        Event.MISSES_DEADLINE: Fate.LATE,
        Event.UPLOAD_ACCEPTED: Fate.COUNTED,
        Event.UPLOAD_INVALID: Fate.REJECTED,
        Event.UPLOAD_INCOMPLETE: Fate.LOST,
        Event.STAGE_ABORTS: Fate.ABORTED,
    },
    Fate.LEAVING: {
        Event.MISSES_DEADLINE: Fate.LATE,
        # A stage without a secure sum has no message to hold back, so its empty upload
        # is always accepted.
        Event.UPLOAD_ACCEPTED: Fate.DROPPED,
        Event.UPLOAD_INVALID: Fate.REJECTED,
        Event.UPLOAD_INCOMPLETE: Fate.DROPPED,
        Event.STAGE_ABORTS: Fate.DROPPED,
    },
    Fate.LOST: {Event.MISSES_DEADLINE: Fate.LATE},
    Fate.DROPPED: {Event.MISSES_DEADLINE: Fate.LATE},
    Fate.LATE: {Event.UPLOAD_INVALID: Fate.REJECTED},
    Fate.REJECTED: {},
    Fate.COUNTED: {},  # Nothing takes an upload back out of the servers' sums.
    Fate.ABORTED: {},
}

# A client with one of these fates is there to download, work and upload.
AT_WORK = frozenset({Fate.WAITING, Fate.LEAVING})
# These fates say only how one attempt to upload ended. If the protocol lets a client
# join a second group, the client starts there as WAITING again.
_OF_ONE_ATTEMPT = frozenset({Fate.COUNTED, Fate.REJECTED, Fate.LOST})


class Fates:
    """The fates of some clients, by position. It can be pickled."""

    def __init__(self) -> None:
        self._fates: dict[int, Fate] = {}  # A client without an entry is WAITING.

    def of(self, client: int) -> Fate:
        """Return a client's fate so far."""
        return self._fates.get(client, Fate.WAITING)

    def record(self, client: int, event: Event) -> Fate:
        """Move a client on by the table, and return its new fate."""
        fate = self._fates.get(client, Fate.WAITING)
        fate = self._fates[client] = TRANSITIONS[fate].get(event, fate)
        return fate

    def would_become(self, client: int, event: Event) -> Fate:
        """Return what ``record`` would, and change nothing."""
        fate = self.of(client)
        return TRANSITIONS[fate].get(event, fate)

    def clients_with(self, wanted: Fate) -> list[int]:
        """Return the clients with this fate, which must not be WAITING."""
        return [client for client, fate in self._fates.items() if fate is wanted]

    def for_group(self, clients: Iterable[int]) -> Fates:
        """Return the fates with which a new group of these clients starts."""
        group = Fates()
        for client in self._fates.keys() & clients:
            if self._fates[client] not in _OF_ONE_ATTEMPT:
                group._fates[client] = self._fates[client]
        return group

    def counted_in_both(self, other: Fates) -> list[int]:
        """Return the clients that merging ``other`` would count twice."""
        return [
            client
            for client in self._fates.keys() & other._fates.keys()
            if self.of(client) is other.of(client) is Fate.COUNTED
        ]

    def merge(self, group: Fates) -> None:
        """Take over a finished group's fates. A client that counts keeps counting."""
        shared = self._fates.keys() & group._fates.keys()
        counted = [client for client in shared if self.of(client) is Fate.COUNTED]
        self._fates.update(group._fates)
        self._fates.update(dict.fromkeys(counted, Fate.COUNTED))
