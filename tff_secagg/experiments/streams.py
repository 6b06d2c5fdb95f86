"""Gives each use of a run's seed a random stream of its own.

NumPy pads a seed with zeros to four numbers, so ``(s, r)`` and ``(s, r, 0)`` are one
stream. Dropouts and the held-out split leave the fourth number at zero, the manual
suggests 1 to users, and each purpose here has another.
"""

from __future__ import annotations

import dataclasses
import enum

from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.experiments.store.upgrades import INDEPENDENT_STREAMS


class Purpose(enum.IntEnum):
    """Stored runs depend on these numbers, so they never change."""

    COHORT = 2
    PARTITION = 3
    BATCHES = 4
    STARTS = 5


@dataclasses.dataclass(frozen=True)
class Streams:
    """A run's seed. Unless ``independent``, all its purposes share one stream."""

    seed: int
    independent: bool = True

    @classmethod
    def of_run(cls, seed: int, stored: Manifest | None) -> Streams:
        """Return the streams that a stored run began with, or those of a new run."""
        return cls(seed, stored is None or stored.settings[INDEPENDENT_STREAMS])

    def varied(self, seed: int) -> int:
        """Return what a Dropout's, Network's or Attack's seed becomes in this run.

        The run's seed goes above the other's 64 bits, so a run with seed 0 draws what
        the simulation would draw alone.
        """
        if not self.independent:
            return seed
        return seed + (self.seed << 64)

    def seed_for(
        self, purpose: Purpose, round_: int = 0, client: int = 0
    ) -> tuple[int, ...]:
        """Return a seed for NumPy."""
        if not self.independent:
            return self.seed, round_, client, 0
        return self.seed, round_, client, purpose.value
