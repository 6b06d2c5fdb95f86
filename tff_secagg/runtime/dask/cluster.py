"""Puts work on one chosen Dask worker, and finds out if that worker dies or pauses.

Dask's own answer to a failure is to run the task again, unasked, as it does when a
worker comes back at its old address. For a secure sum that is unsafe: a client that
uploads twice under the same masks gives away the difference of its two inputs.

So every task here is pinned to a worker, and clients' work runs only against a *ticket*
that this worker holds and can spend once. Whatever goes wrong with a worker, a second
start included, comes out as `Lost`, and `workers.py` decides what may be redone.

Functions that run on the scheduler or on a bare worker are defined inside methods. Such
functions are pickled by value, so they run even where this package is missing.
"""

# Dask annotates few of its methods.
# mypy: allow-untyped-calls

from __future__ import annotations

import importlib.util
import time
import uuid
from collections.abc import Callable
from typing import TypeAlias

import cachetools
import distributed

from tff_secagg.errors import ExecutionError, InputError

_POLL_SECONDS = 0.5
_TRANSFER_SECONDS = 600
_WAIT_FOR_WORKERS_SECONDS = 120
_TICKETS = "tff_secagg_tickets"
_PACKAGES = ("tff_secagg", "tensorflow_federated")
_TIMEOUTS = (TimeoutError, distributed.TimeoutError)  # Two classes on Python 3.10.
_PAUSED = "Dask pauses a worker at 80% of its memory limit: raise that limit."

Future: TypeAlias = "distributed.Future[object]"


class Lost(Exception):
    """A worker died, and its data with it."""


class Cluster:
    """A Dask client, and the plans that its workers hold."""

    def __init__(self, client: object) -> None:
        if not isinstance(client, distributed.Client):
            raise InputError(
                "cluster must be a dask.distributed.Client, "
                f"not a {type(client).__name__}."
            )
        self.client = client
        self._held = cachetools.LRUCache[tuple[str, str], Future](10**5)
        self._equipped: set[str] = set()  # Where our packages were found.

    def threads(self) -> dict[str, int]:
        """Return the running workers' threads, after waiting for one if need be."""
        deadline, demand = time.monotonic() + _WAIT_FOR_WORKERS_SECONDS, None
        while True:
            workers = self._workers()
            running = {name: count for name, count in workers.items() if count}
            self._check_packages(list(running))
            if running:
                return running
            if time.monotonic() > deadline:
                waited = _WAIT_FOR_WORKERS_SECONDS
                problem = f"The cluster had no running worker for {waited} s."
                raise ExecutionError(f"{problem} {_PAUSED}" if workers else problem)
            # An adaptive cluster starts a worker only while a task is waiting.
            demand = demand or self.client.submit(int, pure=False)
            time.sleep(_POLL_SECONDS / 5)

    def wait_for(self, worker: str) -> int:
        """Return a worker's threads once it is not paused. Raise Lost if it is gone."""
        deadline = time.monotonic() + _WAIT_FOR_WORKERS_SECONDS
        while not (threads := self._workers().get(worker)):
            if threads is None:
                raise Lost
            if time.monotonic() > deadline:
                raise ExecutionError(
                    f"The worker {worker} holds clients' work, but stayed paused for "
                    f"{_WAIT_FOR_WORKERS_SECONDS} s. {_PAUSED}"
                )
            time.sleep(_POLL_SECONDS / 5)
        return threads

    def _workers(self) -> dict[str, int]:
        """Return each worker's threads, or 0 for one that takes no tasks now."""

        def census(dask_scheduler: distributed.Scheduler) -> dict[str, int]:
            return {
                address: worker.nthreads if worker in dask_scheduler.running else 0
                for address, worker in sorted(dask_scheduler.workers.items())
            }

        return dict(self.client.run_on_scheduler(census))

    def _check_packages(self, workers: list[str]) -> None:
        """Dask would report a missing package as tasks that keep dying."""

        def missing() -> list[str]:
            return [name for name in _PACKAGES if not importlib.util.find_spec(name)]

        found = {}
        if "scheduler" not in self._equipped:
            found["scheduler"] = self.client.run_on_scheduler(missing)
        if new := [worker for worker in workers if worker not in self._equipped]:
            found.update(self.client.run(missing, workers=new, on_error="ignore"))
        for where, lacks in found.items():
            if lacks:
                who = where if where == "scheduler" else f"worker {where}"
                raise ExecutionError(
                    f"Dask's {who} cannot import {' or '.join(lacks)}. The scheduler "
                    "and every worker need tff_secagg, with `tff-secagg setup` run."
                )
        self._equipped.update(found)

    def put(self, packed: bytes, worker: str) -> Future:
        """Put bytes on a worker, waiting while it is paused."""
        while True:
            try:
                future: Future = self.client.scatter(
                    packed, workers=[worker], hash=False, timeout=2
                )
                return future
            except (OSError, KeyError, *_TIMEOUTS) as error:
                if self._workers().get(worker) != 0:
                    raise Lost from error
            self.wait_for(worker)

    def hold(self, key: str, worker: str, pack: Callable[[], bytes]) -> Future:
        """Put data on a worker, unless it is still there from an earlier call."""
        held = self._held.get((key, worker))
        if held is None or held.status != "finished":
            held = self._held[key, worker] = self.put(pack(), worker)
        return held

    def submit(
        self, worker: str, function: Callable[..., object], *arguments: object
    ) -> Future:
        """Submit a task that only this worker may run."""
        try:
            future: Future = self.client.submit(
                function, *arguments, workers=[worker], pure=False, retries=0
            )
        except distributed.client.FutureCancelledError as error:
            raise Lost from error
        return future

    def submit_once(
        self, worker: str, function: Callable[..., object], *arguments: object
    ) -> Future:
        """Submit a task that counts as lost if Dask starts it a second time."""
        ticket = uuid.uuid4().hex

        # Local, so that the worker answers without first importing TensorFlow.
        def hold(dask_worker: distributed.Worker) -> None:
            vars(dask_worker).setdefault(_TICKETS, set()).add(ticket)

        try:
            self.client.run(hold, workers=[worker])
        except (OSError, KeyError) as error:
            raise Lost from error
        return self.submit(worker, _spend, ticket, function, *arguments)

    def holder_of(self, future: Future) -> str | None:
        """Return a worker that has a task's result, a running one if possible."""
        key = future.key

        def holder(dask_scheduler: distributed.Scheduler) -> str | None:
            task = dask_scheduler.tasks.get(key)
            holders = set(task.who_has or ()) if task else set()
            preferred = holders & dask_scheduler.running or holders
            return min((worker.address for worker in preferred), default=None)

        found: str | None = self.client.run_on_scheduler(holder)
        return found

    def result(self, future: Future, worker: str) -> object:
        """Wait for a task, and return its result."""
        return self._wait(future, worker, lambda: future.result(_TRANSFER_SECONDS))

    def finish(self, future: Future, worker: str) -> None:
        """Wait for a task, and leave its result where it is."""
        self._wait(future, worker, lambda: None)

    def _wait(self, future: Future, worker: str, then: Callable[[], object]) -> object:
        """Wait while the task's worker is alive and has not paused for long."""
        while True:
            try:
                # Polling with result() would keep cutting a long transfer short.
                future.exception(_POLL_SECONDS)
                return then()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                raise Lost from error
            except _TIMEOUTS:
                if future.status == "error":
                    raise
                # A paused worker finishes what it has begun, and begins nothing.
                if not self._is_busy(worker):
                    self.wait_for(worker)

    def _is_busy(self, worker: str) -> bool:
        def executing(dask_scheduler: distributed.Scheduler) -> bool:
            state = dask_scheduler.workers.get(worker)
            return state is not None and bool(state.executing)

        return bool(self.client.run_on_scheduler(executing))


def _spend(ticket: str, function: Callable[..., object], *arguments: object) -> object:
    """On a worker: run a function, unless its ticket has been used or is not here."""
    try:
        vars(distributed.get_worker())[_TICKETS].remove(ticket)
    except KeyError:
        raise Lost from None
    return function(*arguments)
