"""Where the clients of one call run, and the case of this process."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from typing import Protocol

from tff_secagg.executor import building
from tff_secagg.network import Session
from tff_secagg.network.session import Spread
from tff_secagg.runtime.clients import ClientStage, Kept, Outcome, deal
from tff_secagg.runtime.turn import Shape, StageInputs

# With less CPU time, a client is mostly Python, and threads only fight for its lock.
_WORTH_A_THREAD_SECONDS = 0.0025


class StageLost(Exception):
    """Work was lost that cannot be redone under the same keys."""


class Workers(Protocol):
    """Runs clients, and holds what they keep between the stages of a call."""

    kept: Kept  # Complete after the last stage.

    @property
    def spread(self) -> Spread | None:
        """An ordered map for the protocol's set-up work."""

    def probe(
        self, stage: ClientStage, inputs: StageInputs, client: int
    ) -> list[Shape]:
        """Return the shapes that a client would upload."""

    def run(
        self,
        stage: ClientStage,
        inputs: StageInputs,
        session: Session,
        clients: Sequence[int],
    ) -> list[Outcome]:
        """Return the outcomes of consecutive groups of ``clients``."""


class LocalWorkers:
    """Threads of this process."""

    spread = None

    def __init__(self, in_order: bool) -> None:
        self._in_order = in_order
        self.kept: Kept = {}

    def probe(
        self, stage: ClientStage, inputs: StageInputs, client: int
    ) -> list[Shape]:
        return stage.probe(inputs, client, self.kept)

    def run(
        self,
        stage: ClientStage,
        inputs: StageInputs,
        session: Session,
        clients: Sequence[int],
    ) -> list[Outcome]:
        seconds = stage.seconds_per_client
        brief = seconds is not None and seconds < _WORTH_A_THREAD_SECONDS
        # A lazy sequence that calls a computation holds a lock that its clients need.
        threads = 1 if brief or self._in_order or building.is_held() else _cores()
        batches = [session.batch(part) for part in deal(clients, threads)]
        start = time.process_time()
        outcome, self.kept = stage.run(inputs, clients, batches, self.kept)
        stage.seconds_per_client = (time.process_time() - start) / (len(clients) or 1)
        return [outcome]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
