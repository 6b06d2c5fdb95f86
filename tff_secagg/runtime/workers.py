"""Where the clients of a call run: the interface, and its form for this process.

`invocation.py` hands each stage to a `Workers`, and does not care where the work is
done. `LocalWorkers` uses threads, and `dask/workers.py` a cluster. Both split the
clients into groups, and run the same `ClientStage` on them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from tff_secagg.network import Session
from tff_secagg.network.session import Spread
from tff_secagg.runtime.clients import ClientStage, Kept, Outcome, deal
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.threads import thread_count
from tff_secagg.runtime.turn import Shape, StageInputs


class StageLost(Exception):
    """A worker died, and the stage must start again with new keys."""


class Workers(Protocol):
    """Runs clients, and holds what they keep between the stages of a call."""

    kept: Kept  # Complete after the last stage.

    @property
    def spread(self) -> Spread | None:
        """A ``map`` over the workers, for the protocol's set-up and unmasking."""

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
        """Give each client its turn, and return the outcomes in the clients' order."""


class LocalWorkers:
    """Threads of this process."""

    spread = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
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
        threads = thread_count(self._settings, stage.stage, inputs, clients)
        groups = [session.group(part) for part in deal(clients, threads)]
        outcome, self.kept = stage.run(inputs, clients, groups, self.kept)
        return [outcome]
