"""Who the clients of a call are, so that they stay themselves from round to round."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tff_secagg.network.attack import Attack


@dataclass(frozen=True)
class Roster:
    """A cohort's ids by position, and the ids of all the clients that there are."""

    ids: Sequence[Hashable]
    population: Sequence[Hashable]

    @classmethod
    def by_position(cls, clients: int) -> Roster:
        return cls(range(clients), range(clients))

    def attackers(self, attack: Attack) -> frozenset[int]:
        """Return the attackers' positions in the cohort."""
        hostile = attack._attackers(self.population)
        return frozenset(at for at, id_ in enumerate(self.ids) if id_ in hostile)
