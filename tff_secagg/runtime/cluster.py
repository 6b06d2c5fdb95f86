"""Runs clients on Dask workers.

Dask may rerun a task behind our back, as when a worker comes back at its old address,
and that would use masks twice. So clients' work runs only against a ticket that one
worker holds and can spend once. What to redo after a loss is decided here.
"""

from __future__ import annotations

import contextlib
import operator
import threading
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cachetools
import distributed
import numpy as np

from tff_secagg.errors import ExecutionError, InputError, RoundAborted
from tff_secagg.network import Session
from tff_secagg.protocols import Protocol
from tff_secagg.runtime import shipping
from tff_secagg.runtime.clients import ClientStage, Job, Kept, Outcome, Shape, deal
from tff_secagg.runtime.compiled import Compiled
from tff_secagg.runtime.workers import StageLost

_POLL_SECONDS = 0.5
_TRANSFER_SECONDS = 600
_WAIT_FOR_WORKERS_SECONDS = 120
_LOSSES_PER_GROUP = 3
_KEPT_STAGES = 64
_TICKETS = "tff_secagg_tickets"
_TIMEOUTS = (TimeoutError, distributed.TimeoutError)  # Two classes on Python 3.10.


class _Lost(Exception):
    """A worker died, and its data with it."""


class Cluster:
    """A Dask client, and the plans that its workers hold."""

    def __init__(self, client: Any) -> None:
        if not isinstance(client, distributed.Client):
            raise InputError(
                "cluster must be a dask.distributed.Client, "
                f"not a {type(client).__name__}."
            )
        self.client: Any = client
        self._plans = cachetools.LRUCache[tuple[str, str], Any](10**5)

    def workers(
        self, program: Compiled, protocol: Protocol, in_order: bool
    ) -> _Workers:
        return _Workers(self, program, protocol.reusable_batches, in_order)

    def threads(self) -> dict[str, int]:
        """Return the live workers, after waiting for one if there is none."""
        while not (threads := self.client.nthreads()):
            try:
                self.client.wait_for_workers(1, _WAIT_FOR_WORKERS_SECONDS)
            except _TIMEOUTS:
                raise ExecutionError(
                    f"The cluster had no worker for {_WAIT_FOR_WORKERS_SECONDS} s."
                ) from None
        return dict(sorted(threads.items()))

    def put(self, packed: bytes, worker: str) -> Any:
        try:
            return self.client.scatter(packed, workers=[worker], hash=False, timeout=2)
        except (OSError, KeyError, *_TIMEOUTS) as error:
            raise _Lost from error

    def plan(self, program: Compiled, worker: str) -> Any:
        held = self._plans.get((program.key, worker))
        if held is None or held.status != "finished":
            held = self.put(shipping.pack(program.stages), worker)
            self._plans[program.key, worker] = held
        return held

    def submit(self, worker: str, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self.client.submit(
                function, *arguments, workers=[worker], pure=False, retries=0
            )
        except distributed.client.FutureCancelledError as error:
            raise _Lost from error

    def submit_once(
        self, worker: str, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Submit a task that counts as lost if Dask starts it a second time."""
        ticket = uuid.uuid4().hex

        # Local, so that the worker answers without first importing TensorFlow.
        def hold(dask_worker: Any) -> None:
            vars(dask_worker).setdefault(_TICKETS, set()).add(ticket)

        try:
            self.client.run(hold, workers=[worker])
        except (OSError, KeyError) as error:
            raise _Lost from error
        return self.submit(worker, _spend, ticket, function, *arguments)

    def result(self, future: Any, worker: str) -> Any:
        while True:
            try:
                # Polling with result() would keep cutting a long transfer short.
                future.exception(_POLL_SECONDS)
                return future.result(_TRANSFER_SECONDS)
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                raise _Lost from error
            except _TIMEOUTS:
                if future.status == "error":
                    raise
                if worker not in self.client.nthreads():
                    raise _Lost from None


@dataclass
class _Group:
    """Consecutive clients, and the worker that has them."""

    clients: Sequence[int]
    worker: str
    kept: Any = None  # A future: what they keep for the next stage stays there.
    answer: Any = None


class _Workers:
    def __init__(
        self,
        cluster: Cluster,
        program: Compiled,
        reusable_batches: bool,
        in_order: bool,
    ) -> None:
        self._cluster, self._program = cluster, program
        self._reusable_batches, self._in_order = reusable_batches, in_order
        self._holders: list[_Group] = []
        self.kept: Kept = {}

    def spread(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        client = self._cluster.client
        tasks = [shipping.pack((function, item)) for item in items]
        self._cluster.threads()  # With no worker, Dask would wait for ever.
        try:
            answers = client.gather(client.map(_apply, tasks, pure=False))
        except distributed.KilledWorker as error:
            raise ExecutionError(
                "Workers keep dying during the protocol's set-up, so the sums were "
                "not released. Look in their logs; they may be short of memory."
            ) from error
        return list(map(shipping.unpack, answers))

    def probe(self, stage: ClientStage, job: Job, client: int) -> list[Shape]:
        for _ in range(_LOSSES_PER_GROUP):
            (group,) = self._groups([client])
            with contextlib.suppress(_Lost):
                future = self._submit(_probe, job, group, client)
                shapes: list[Shape] = self._cluster.result(future, group.worker)
                return shapes
            self._check_nothing_kept()
        raise _too_many_losses(group)

    def run(
        self, stage: ClientStage, job: Job, session: Session, clients: Sequence[int]
    ) -> list[Outcome]:
        groups = self._groups(clients)
        started = [self._start(job, session, group) for group in groups]
        try:
            answers = [
                self._finish(job, session, started, at) for at in range(len(groups))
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
                    [c for c in held.clients if c in invited], held.worker, held.kept
                )
                for held in self._holders
            ]
        else:
            threads = self._cluster.threads()
            shares = np.cumsum([0, *threads.values()])
            cuts = -(-shares * len(clients) // shares[-1])
            groups = [
                _Group(clients[start:end], worker)
                for worker, start, end in zip(threads, cuts, cuts[1:], strict=False)
            ]
        return [group for group in groups if group.clients] or groups[:1]

    def _start(self, job: Job, session: Session, group: _Group) -> _Group:
        """Return the group with its futures, which are None if the worker is gone."""
        threads = 1 if self._in_order else self._cluster.threads().get(group.worker, 1)
        batches = [session.batch(part) for part in deal(group.clients, threads)]
        try:
            both = self._submit(_run, job, group, (group.clients, batches))
            answer, kept = (
                self._cluster.submit(group.worker, operator.getitem, both, at)
                for at in range(2)
            )
        except _Lost:
            return _Group(group.clients, group.worker)
        return _Group(group.clients, group.worker, kept, answer)

    def _finish(
        self, job: Job, session: Session, groups: list[_Group], at: int
    ) -> tuple[Outcome, Kept]:
        for _ in range(_LOSSES_PER_GROUP):
            group = groups[at]
            if group.answer is not None:
                with contextlib.suppress(_Lost):
                    packed = self._cluster.result(group.answer, group.worker)
                    outcome, kept = shipping.unpack(packed)
                    return outcome, kept
            self._check_nothing_kept()
            if not self._reusable_batches:
                raise StageLost
            workers = list(self._cluster.threads())
            others = [worker for worker in workers if worker != group.worker] or workers
            retry = _Group(group.clients, others[at % len(others)])
            groups[at] = self._start(job, session, retry)
        raise _too_many_losses(groups[at])

    def _check_nothing_kept(self) -> None:
        if self._holders:
            raise RoundAborted(
                "A worker died with values that its clients kept from the last stage. "
                "Making them again after that release could give different ones."
            )

    def _submit(
        self, task: Callable[..., Any], job: Job, group: _Group, work: Any
    ) -> Any:
        arguments = {
            index: shipping.only_for(values, group.clients)
            for index, values in job.arguments.items()
        }
        packed = shipping.pack((replace(job, arguments=arguments), work))
        cluster, worker = self._cluster, group.worker
        plan = cluster.plan(self._program, worker)
        return cluster.submit_once(
            worker,
            task,
            self._program.key,
            plan,
            cluster.put(packed, worker),
            group.kept,
        )


def _too_many_losses(group: _Group) -> ExecutionError:
    return ExecutionError(
        f"Workers keep dying on clients {group.clients[0]} to {group.clients[-1]}, so "
        "the sums were not released. Look in their logs; they may be short of memory."
    )


# What follows runs on the workers.


def _spend(ticket: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        vars(distributed.get_worker())[_TICKETS].remove(ticket)
    except KeyError:
        raise _Lost from None
    return function(*arguments)


@cachetools.cached(
    cachetools.LRUCache(_KEPT_STAGES),
    key=lambda key, number, plan: (key, number),
    lock=threading.Lock(),
)
def _compile(key: str, number: int, plan: bytes) -> tuple[ClientStage, bool]:
    stages = shipping.unpack(plan)
    return ClientStage(stages[number]), number == len(stages) - 1


def _apply(task: bytes) -> bytes:
    function, item = shipping.unpack(task)
    return shipping.pack(function(item))


def _probe(key: str, plan: bytes, packed: bytes, restored: bytes | None) -> list[Shape]:
    job, client = shipping.unpack(packed)
    stage, _ = _compile(key, job.stage, plan)
    return stage.probe(job, client, shipping.unpack(restored) if restored else {})


def _run(
    key: str, plan: bytes, packed: bytes, restored: bytes | None
) -> tuple[bytes, bytes]:
    """Return what goes back to the server, and what stays for the next stage."""
    job, (clients, batches) = shipping.unpack(packed)
    stage, is_last = _compile(key, job.stage, plan)
    before = shipping.unpack(restored) if restored else {}
    outcome, kept = stage.run(job, clients, batches, before)
    results, stays = (kept, {}) if is_last else ({}, kept)
    return shipping.pack((outcome, results)), shipping.pack(stays)
