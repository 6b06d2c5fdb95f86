"""Where the clients of one call run, and the case of this process."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from tff_secagg.network import Session
from tff_secagg.runtime.clients import ClientStage, Job, Kept, Outcome, Shape, deal

# With less CPU time, a client is mostly Python, and threads only fight for its lock.
_WORTH_A_THREAD_SECONDS = 0.0025


class StageLost(Exception):
    """Work was lost that cannot be redone under the same keys. Nothing was released."""


class Workers(Protocol):
    """Holds what clients keep between the stages of a call."""

    kept: Kept  # Complete after the last stage.

    @property
    def spread(
        self,
    ) -> Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]] | None:
        """An ordered map for the protocol's set-up work."""

    def probe(self, stage: ClientStage, job: Job, client: int) -> list[Shape]: ...

    def run(
        self, stage: ClientStage, job: Job, session: Session, clients: Sequence[int]
    ) -> list[Outcome]:
        """Return the outcomes of consecutive groups of ``clients``."""


class LocalWorkers:
    spread = None

    def __init__(self, in_order: bool) -> None:
        self._in_order = in_order
        self.kept: Kept = {}

    def probe(self, stage: ClientStage, job: Job, client: int) -> list[Shape]:
        return stage.probe(job, client, self.kept)

    def run(
        self, stage: ClientStage, job: Job, session: Session, clients: Sequence[int]
    ) -> list[Outcome]:
        seconds = stage.seconds_per_client
        brief = seconds is not None and seconds < _WORTH_A_THREAD_SECONDS
        threads = 1 if brief or self._in_order else _cores()
        batches = [session.batch(part) for part in deal(clients, threads)]
        start = time.process_time()
        outcome, self.kept = stage.run(job, clients, batches, self.kept)
        stage.seconds_per_client = (time.process_time() - start) / (len(clients) or 1)
        return [outcome]


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
