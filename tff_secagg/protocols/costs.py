"""The terms in which a protocol states what a round sends and computes."""

from __future__ import annotations

from typing import NamedTuple


class PhaseCost(NamedTuple):
    """What one phase of a round without dropouts sends, in bytes."""

    phase: str
    download: int = 0  # to one client
    upload: int = 0  # from one client, after that
    between_servers: tuple[int, ...] = ()  # in waves, each a reply to the one before


class Cost(NamedTuple):
    """What a round without dropouts sends, in bytes."""

    upload: int  # from one client
    download: int  # to one client
    between_servers: int
    client_rounds: int  # times that a client must be online and send
    neighbours: int = 0
    threshold: int | None = None
    steps: tuple[PhaseCost, ...] = ()

    @classmethod
    def of(
        cls, *steps: PhaseCost, neighbours: int = 0, threshold: int | None = None
    ) -> Cost:
        """Add up the phases."""
        return cls(
            sum(step.upload for step in steps),
            sum(step.download for step in steps),
            sum(sum(step.between_servers) for step in steps),
            sum(step.upload > 0 for step in steps),
            neighbours,
            threshold,
            steps,
        )


class Work(NamedTuple):
    """One party's cryptography in one phase. A ``Network`` prices each part."""

    bytes: int = 0  # masked, shared or added
    agreements: int = 0  # of keys
    proven: int = 0  # field elements that it proves or verifies
