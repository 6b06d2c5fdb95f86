"""Deals the clients of one call out to Dask's workers, and gathers their sums.

Each worker gets consecutive clients, in proportion to its threads, and runs them with
the same `ClientStage` as a local thread would. It sends back partial sums, never single
uploads. What clients keep for a later stage stays on their worker, so that stage must
go to the same place.

A worker may die at any time. No client may then be lost or counted twice, and no mask
may be used for two inputs. So the answer depends on what was lost:

- If the protocol draws fresh masks for each upload, the same clients run elsewhere.
- If masks were agreed beforehand, `StageLost` restarts the stage with new keys.
- If the worker held values from a stage whose sums are out, the round is aborted.
  Making those values again could give other ones.
"""

# Dask annotates few of its methods.
# mypy: allow-untyped-calls

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar, cast

import cachetools
import distributed
import numpy as np

from tff_secagg.errors import ExecutionError, RoundAborted
from tff_secagg.network import ClientGroup, Session
from tff_secagg.plan.stages import Stage
from tff_secagg.runtime.clients import ClientStage, Kept, Outcome, deal
from tff_secagg.runtime.compiled import Compiled
from tff_secagg.runtime.dask import shipping
from tff_secagg.runtime.dask.cluster import Cluster, Future, Lost
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.turn import Shape, StageInputs
from tff_secagg.runtime.workers import StageLost

_MOST_LOSSES = 3
_KEPT_STAGES = 64

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


class _ProgramKey(NamedTuple):
    """What a worker knows a compiled computation by."""

    fingerprint: str
    optimize: bool


@dataclass
class _Assignment:
    """Consecutive clients, and the worker that has them."""

    clients: Sequence[int]
    worker: str
    restored: Future | None = None  # What they kept from the stage before.
    kept: Future | None = None  # What they keep stays on the cluster.
    answer: Future | None = None


class DaskWorkers:
    """The workers of one call. What to redo after a loss is decided here."""

    def __init__(self, cluster: Cluster, program: Compiled, settings: Settings) -> None:
        self._cluster, self._program, self._settings = cluster, program, settings
        self._holders: list[_Assignment] = []  # Of values kept from the last stage.
        self.kept: Kept = {}

    def spread(
        self, function: Callable[[_Item], _Answer], items: Sequence[_Item]
    ) -> list[_Answer]:
        """Map a function over the workers. Dask may rerun it, so it must not upload."""
        client = self._cluster.client
        tasks = [shipping.pack((function, item)) for item in items]
        self._cluster.threads()  # With no worker, Dask would wait for ever.
        try:
            answers = client.gather(client.map(_apply, tasks, pure=False))
        except distributed.KilledWorker as error:
            raise ExecutionError(
                "Workers keep dying during the protocol's set-up or unmasking, so the "
                "call has no result. Look in their logs; they may be short of memory."
            ) from error
        return [cast(_Answer, shipping.unpack(answer)) for answer in answers]

    def probe(
        self, stage: ClientStage, inputs: StageInputs, client: int
    ) -> list[Shape]:
        for _ in range(_MOST_LOSSES):
            (assigned,) = self._assignments([client])
            with contextlib.suppress(Lost):
                future = self._submit(_probe, inputs, assigned, client)
                return cast(list[Shape], self._cluster.result(future, assigned.worker))
        raise _too_many_losses(assigned)

    def run(
        self,
        stage: ClientStage,
        inputs: StageInputs,
        session: Session,
        clients: Sequence[int],
    ) -> list[Outcome]:
        assignments = self._assignments(clients)
        started = [self._start(inputs, session, assigned) for assigned in assignments]
        try:
            answers = [
                self._finish(inputs, session, started, at)
                for at in range(len(assignments))
            ]
        except BaseException:
            self._cluster.client.cancel([one.answer for one in started if one.answer])
            raise
        self._holders = started if stage.stage.kept else []
        self.kept = {client: own for _, kept in answers for client, own in kept.items()}
        return [outcome for outcome, _ in answers]

    def _assignments(self, clients: Sequence[int]) -> list[_Assignment]:
        """Split clients among the workers, or send them after the values they kept."""
        if self._holders:
            invited = set(clients)
            assignments = [
                _Assignment(
                    [client for client in held.clients if client in invited],
                    self._holder_of(held.kept),
                    restored=held.kept,
                )
                for held in self._holders
            ]
        else:
            threads = self._cluster.threads()
            if self._program.has_random_slices():  # All must get the same draw.
                threads = dict([max(threads.items(), key=operator.itemgetter(1))])
            shares = np.cumsum([0, *threads.values()])
            cuts = -(-shares * len(clients) // shares[-1])  # Rounded up.
            assignments = [
                _Assignment(clients[start:end], worker)
                for worker, start, end in zip(threads, cuts, cuts[1:], strict=False)
            ]
        with_clients = [one for one in assignments if one.clients]
        return with_clients or assignments[:1]  # An empty cohort still has a result.

    def _start(
        self, inputs: StageInputs, session: Session, assigned: _Assignment
    ) -> _Assignment:
        """Return the assignment with its futures, which stay None if it is lost."""
        try:
            threads = self._cluster.wait_for(assigned.worker)
            parts = deal(assigned.clients, 1 if self._settings.in_order else threads)
            groups = [session.group(part) for part in parts]
            both = self._submit(_run, inputs, assigned, (assigned.clients, groups))
            answer, kept = (
                self._cluster.submit(assigned.worker, operator.getitem, both, at)
                for at in range(2)
            )
        except Lost:
            return assigned
        return replace(assigned, kept=kept, answer=answer)

    def _finish(
        self,
        inputs: StageInputs,
        session: Session,
        assignments: list[_Assignment],
        at: int,
    ) -> tuple[Outcome, Kept]:
        """Wait for one assignment, and move it to another worker if its own is lost."""
        for _ in range(_MOST_LOSSES):
            assigned = assignments[at]
            if assigned.answer is not None and assigned.kept is not None:
                with contextlib.suppress(Lost):
                    packed = self._cluster.result(assigned.answer, assigned.worker)
                    # The next stage looks for the worker that holds `kept`, and
                    # finds none until that task has finished.
                    self._cluster.finish(assigned.kept, assigned.worker)
                    answer = shipping.unpack(cast(bytes, packed))
                    return cast(tuple[Outcome, Kept], answer)
            if self._holders:
                worker = self._holder_of(assigned.restored)
            else:
                workers = list(self._cluster.threads())
                others = [one for one in workers if one != assigned.worker] or workers
                worker = others[at % len(others)]
            if not self._settings.protocol.reusable_batches:
                raise StageLost
            retry = _Assignment(assigned.clients, worker, assigned.restored)
            assignments[at] = self._start(inputs, session, retry)
        raise _too_many_losses(assignments[at])

    def _holder_of(self, kept: Future | None) -> str:
        """Follow the data: Dask moves it off a worker before it retires that worker."""
        if kept is None or (worker := self._cluster.holder_of(kept)) is None:
            raise RoundAborted(
                "A worker died with values that its clients kept from the last stage. "
                "Making them again after that release could give different ones."
            )
        return worker

    def _submit(
        self,
        task: Callable[..., object],
        inputs: StageInputs,
        assigned: _Assignment,
        work: object,
    ) -> Future:
        arguments = {
            index: shipping.only_for(values, assigned.clients)
            for index, values in inputs.arguments.items()
        }
        packed = shipping.pack((replace(inputs, arguments=arguments), work))
        cluster, worker = self._cluster, assigned.worker
        program = self._program
        plan = cluster.hold(program.key, worker, lambda: shipping.pack(program.stages))
        return cluster.submit_once(
            worker,
            task,
            _ProgramKey(program.key, program.optimize),
            plan,
            cluster.put(packed, worker),
            assigned.restored,
        )


def _too_many_losses(assigned: _Assignment) -> ExecutionError:
    first, last = assigned.clients[0], assigned.clients[-1]
    return ExecutionError(
        f"Workers keep dying on clients {first} to {last}, so the sums were not "
        "released. Look in their logs; they may be short of memory."
    )


# What follows runs on the workers.


@cachetools.cached(
    cachetools.LRUCache(_KEPT_STAGES),
    key=lambda key, number, plan: (key, number),
    lock=threading.Lock(),
)
def _compile(key: _ProgramKey, number: int, plan: bytes) -> tuple[ClientStage, bool]:
    """Return a stage compiled, and whether it is the last."""
    stages = cast(Sequence[Stage], shipping.unpack(plan))
    return ClientStage(stages[number], key.optimize), number == len(stages) - 1


def _apply(task: bytes) -> bytes:
    function, item = cast(
        tuple[Callable[[object], object], object], shipping.unpack(task)
    )
    return shipping.pack(function(item))


def _probe(
    key: _ProgramKey, plan: bytes, packed: bytes, restored: bytes | None
) -> list[Shape]:
    inputs, client = cast(tuple[StageInputs, int], shipping.unpack(packed))
    stage, _ = _compile(key, inputs.stage, plan)
    return stage.probe(inputs, client, _unpack_kept(restored))


def _run(
    key: _ProgramKey, plan: bytes, packed: bytes, restored: bytes | None
) -> tuple[bytes, bytes]:
    """Return what goes back to the server, and what stays for the next stage."""
    inputs, work = cast(tuple[StageInputs, object], shipping.unpack(packed))
    clients, groups = cast(tuple[Sequence[int], list[ClientGroup]], work)
    stage, is_last = _compile(key, inputs.stage, plan)
    outcome, kept = stage.run(inputs, clients, groups, _unpack_kept(restored))
    if is_last:  # What the clients keep is then their part of the result.
        return shipping.pack((outcome, kept)), shipping.pack({})
    return shipping.pack((outcome, {})), shipping.pack(kept)


def _unpack_kept(restored: bytes | None) -> Kept:
    if restored is None:
        return {}
    return cast(Kept, shipping.unpack(restored))
