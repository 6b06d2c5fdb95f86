"""Deals the clients of one call out to Dask's workers, and gathers their sums."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, TypeVar

import cachetools
import distributed
import numpy as np

from tff_secagg.errors import ExecutionError, RoundAborted
from tff_secagg.network import Session
from tff_secagg.runtime.clients import ClientStage, Kept, Outcome, deal
from tff_secagg.runtime.compiled import Compiled
from tff_secagg.runtime.dask import shipping
from tff_secagg.runtime.dask.cluster import Cluster, Future, Lost
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.turn import Shape, StageInputs
from tff_secagg.runtime.workers import StageLost

_LOSSES_PER_GROUP = 3
_KEPT_STAGES = 64

_ProgramKey: TypeAlias = tuple[str, bool]  # A fingerprint, and whether to optimise.
_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")


@dataclass
class _Group:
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
        self._holders: list[_Group] = []
        self.kept: Kept = {}

    def spread(
        self, function: Callable[[_Item], _Answer], items: Sequence[_Item]
    ) -> list[_Answer]:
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
        return list(map(shipping.unpack, answers))

    def probe(
        self, stage: ClientStage, inputs: StageInputs, client: int
    ) -> list[Shape]:
        for _ in range(_LOSSES_PER_GROUP):
            (group,) = self._groups([client])
            with contextlib.suppress(Lost):
                future = self._submit(_probe, inputs, group, client)
                shapes: list[Shape] = self._cluster.result(future, group.worker)
                return shapes
        raise _too_many_losses(group)

    def run(
        self,
        stage: ClientStage,
        inputs: StageInputs,
        session: Session,
        clients: Sequence[int],
    ) -> list[Outcome]:
        groups = self._groups(clients)
        started = [self._start(inputs, session, group) for group in groups]
        try:
            answers = [
                self._finish(inputs, session, started, at) for at in range(len(groups))
            ]
        except BaseException:
            self._cluster.client.cancel([g.answer for g in started if g.answer])
            raise
        self._holders = started if stage.stage.kept else []
        self.kept = {client: own for _, kept in answers for client, own in kept.items()}
        return [outcome for outcome, _ in answers]

    def _groups(self, clients: Sequence[int]) -> list[_Group]:
        if self._holders:
            invited = set(clients)
            groups = [
                _Group(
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
            cuts = -(-shares * len(clients) // shares[-1])
            groups = [
                _Group(clients[start:end], worker)
                for worker, start, end in zip(threads, cuts, cuts[1:], strict=False)
            ]
        return [group for group in groups if group.clients] or groups[:1]

    def _start(self, inputs: StageInputs, session: Session, group: _Group) -> _Group:
        """Return the group with its futures, which are None if the worker is gone."""
        try:
            threads = self._cluster.wait_for(group.worker)
            parts = deal(group.clients, 1 if self._settings.in_order else threads)
            batches = [session.batch(part) for part in parts]
            both = self._submit(_run, inputs, group, (group.clients, batches))
            answer, kept = (
                self._cluster.submit(group.worker, operator.getitem, both, at)
                for at in range(2)
            )
        except Lost:
            return group
        return replace(group, kept=kept, answer=answer)

    def _finish(
        self, inputs: StageInputs, session: Session, groups: list[_Group], at: int
    ) -> tuple[Outcome, Kept]:
        for _ in range(_LOSSES_PER_GROUP):
            group = groups[at]
            if group.answer is not None:
                with contextlib.suppress(Lost):
                    packed = self._cluster.result(group.answer, group.worker)
                    # Until it is made, no worker is known to hold what they keep.
                    self._cluster.finish(group.kept, group.worker)
                    outcome, kept = shipping.unpack(packed)
                    return outcome, kept
            if self._holders:
                worker = self._holder_of(group.restored)
            else:
                workers = list(self._cluster.threads())
                others = [one for one in workers if one != group.worker] or workers
                worker = others[at % len(others)]
            if not self._settings.protocol.reusable_batches:
                raise StageLost
            retry = _Group(group.clients, worker, group.restored)
            groups[at] = self._start(inputs, session, retry)
        raise _too_many_losses(groups[at])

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
        group: _Group,
        work: object,
    ) -> Future:
        arguments = {
            index: shipping.only_for(values, group.clients)
            for index, values in inputs.arguments.items()
        }
        packed = shipping.pack((replace(inputs, arguments=arguments), work))
        cluster, worker = self._cluster, group.worker
        program = self._program
        plan = cluster.hold(program.key, worker, lambda: shipping.pack(program.stages))
        return cluster.submit_once(
            worker,
            task,
            (program.key, program.optimize),
            plan,
            cluster.put(packed, worker),
            group.restored,
        )


def _too_many_losses(group: _Group) -> ExecutionError:
    return ExecutionError(
        f"Workers keep dying on clients {group.clients[0]} to {group.clients[-1]}, so "
        "the sums were not released. Look in their logs; they may be short of memory."
    )


# What follows runs on the workers.


@cachetools.cached(
    cachetools.LRUCache(_KEPT_STAGES),
    key=lambda key, number, plan: (key, number),
    lock=threading.Lock(),
)
def _compile(key: _ProgramKey, number: int, plan: bytes) -> tuple[ClientStage, bool]:
    stages = shipping.unpack(plan)
    return ClientStage(stages[number], optimize=key[1]), number == len(stages) - 1


def _apply(task: bytes) -> bytes:
    function, item = shipping.unpack(task)
    return shipping.pack(function(item))


def _probe(
    key: _ProgramKey, plan: bytes, packed: bytes, restored: bytes | None
) -> list[Shape]:
    inputs, client = shipping.unpack(packed)
    stage, _ = _compile(key, inputs.stage, plan)
    return stage.probe(inputs, client, shipping.unpack(restored) if restored else {})


def _run(
    key: _ProgramKey, plan: bytes, packed: bytes, restored: bytes | None
) -> tuple[bytes, bytes]:
    """Return what goes back to the server, and what stays for the next stage."""
    inputs, (clients, batches) = shipping.unpack(packed)
    stage, is_last = _compile(key, inputs.stage, plan)
    before = shipping.unpack(restored) if restored else {}
    outcome, kept = stage.run(inputs, clients, batches, before)
    results, stays = (kept, {}) if is_last else ({}, kept)
    return shipping.pack((outcome, results)), shipping.pack(stays)
