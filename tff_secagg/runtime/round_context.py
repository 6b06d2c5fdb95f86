"""Everything that the calls of one round share: its number, clients and conditions.

A TFF computation is called like a function, so nothing can be passed to the simulation
along with it. `run_experiment` therefore opens a `RoundContext` around a process's
``next`` and around ``evaluate``, and `Simulation.invoke` looks up the one that is open.
Outside any, a simulation uses a context of its own.

Each thread has its own open contexts, so experiments in several threads do not disturb
each other. A context's observers see every call made inside it, also those in another
simulation. Privacy accounting depends on that. An experiment may hand work to any other
thread, so they also see the calls of every thread that has no context of its own.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import tensorflow_federated as tff

from tff_secagg.errors import InputError
from tff_secagg.executor.runner import number_for
from tff_secagg.executor.tensors import Array
from tff_secagg.network import Report
from tff_secagg.network.attack import Attack
from tff_secagg.network.by_client import as_id
from tff_secagg.plan.audit import Audit
from tff_secagg.runtime.settings import Settings
from tff_secagg.support import checks, limits

_LOCK = threading.Lock()


@dataclass(frozen=True)
class Roster:
    """Who the clients of a round are.

    Attributes:
        ids: The id of the client at each position of the cohort.
        population: The ids of all the clients that there are, if they are known.
        draws_by_id: Seeded random ops go by a client's id and not by its position.
            Amplification by sampling needs that: a client that joins shifts the others'
            positions, and must not change what they send.
    """

    ids: Sequence[Hashable]
    population: Sequence[Hashable] | None
    draws_by_id: bool = False

    @classmethod
    def by_position(cls, clients: int) -> Roster:
        return cls(range(clients), range(clients))

    @classmethod
    def named(
        cls, ids: Iterable[Hashable], population: Iterable[Hashable] | None
    ) -> Roster:
        """Return the roster for the arguments of `Simulation.cohort`."""
        roster = cls(_checked_ids("ids", ids), None)
        if population is None:
            return roster
        if not isinstance(population, range):
            population = _checked_ids("population", population)
        known: Container[Hashable] = population
        if not isinstance(population, range) or not all(
            isinstance(id_, int) for id_ in roster.ids
        ):
            known = set(checks.at_most("population", population, limits.CLIENTS))
        if unknown := [id_ for id_ in roster.ids if id_ not in known]:
            raise InputError(f"The client {unknown[0]!r} is not in the population.")
        return cls(roster.ids, population)

    def attackers(self, attack: Attack) -> frozenset[int]:
        """Return the attackers' positions in the cohort."""
        if self.population is None:
            hostile = attack._attackers_among(self.ids)
        else:
            hostile = attack._attackers(self.population)
        return frozenset(at for at, id_ in enumerate(self.ids) if id_ in hostile)

    def draw_keys(self) -> Sequence[int]:
        """Return, for each position, the number that seeds that client's draws."""
        if self.draws_by_id:
            return [number_for(str(id_)) for id_ in self.ids]
        return range(len(self.ids))


def _checked_ids(name: str, given: Iterable[Hashable]) -> tuple[Hashable, ...]:
    if isinstance(given, str | bytes | set | frozenset) or not isinstance(
        given, Iterable
    ):
        raise InputError(
            f"{name} must be a list of clients' ids, not a {type(given).__name__}."
        )
    ids = tuple(map(as_id, checks.at_most(name, given, limits.CLIENTS)))
    if others := [id_ for id_ in ids if not isinstance(id_, int | str | bytes)]:
        raise InputError(
            f"Each of {name} must be a whole number or text, not a "
            f"{type(others[0]).__name__}."
        )
    checks.distinct_clients(name, ids)
    return ids


@dataclass
class ObservedCall:
    """What an observer is shown of one call.

    Attributes:
        audit: What the call releases, and the noise that it adds.
        settings: Those under which it runs.
        buffers_taken: The arguments from which its secret state is computed.
        buffers_returned: Its secret state. This is filled in when the call returns.
    """

    audit: Audit
    settings: Settings
    buffers_taken: list[Array]
    buffers_returned: list[Array] = field(default_factory=list)


class Observer(Protocol):
    """Sees each call of a round, and may refuse it by raising an error."""

    def adapt(self, computation: tff.Computation) -> tff.Computation:
        """Return the computation to run in the place of the one that was called."""

    def observe(self, call: ObservedCall) -> contextlib.AbstractContextManager[None]:
        """Return a context manager, inside which the call runs."""

    def observe_stray(
        self, call: ObservedCall
    ) -> contextlib.AbstractContextManager[None]:
        """Likewise for a call from a thread that is probably not the experiment's."""


@dataclass(frozen=True)
class _ForStrays:
    """Shows an observer calls that may have nothing to do with its experiment."""

    observer: Observer

    def adapt(self, computation: tff.Computation) -> tff.Computation:
        return self.observer.adapt(computation)

    def observe(self, call: ObservedCall) -> contextlib.AbstractContextManager[None]:
        return self.observer.observe_stray(call)

    observe_stray = observe


@dataclass(frozen=True, eq=False)
class RoundContext:
    """One round. ``dataclasses.replace`` gives a part of it, or the next round.

    Attributes:
        simulation: The one whose calls get these settings.
        settings: The protocol, dropouts, network and attack.
        number: Each computation's first call counts as its call of this number, from 0.
        roster: The clients' ids. Without it, their positions serve.
        observers: They see each call.
        reports: One for each finished call that aggregated or selected.
        calls: How often each computation has been called, by its fingerprint.
        older_threads: Those that ran before the experiment, and so are not its own.
    """

    simulation: object
    settings: Settings
    number: int = 0
    roster: Roster | None = None
    observers: Sequence[Observer] = ()
    reports: list[Report] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    older_threads: Sequence[threading.Thread] = field(
        default_factory=threading.enumerate
    )

    def next_call(self, computation: str) -> int:
        """Count a call, and return the number that seeds its dropouts and draws."""
        with _LOCK:
            self.calls[computation] += 1
            return self.number + self.calls[computation] - 1

    def roster_of(self, clients: int) -> Roster:
        """Return the roster. A call with another number of clients is not its own."""
        if self.roster is not None and len(self.roster.ids) == clients:
            return self.roster
        return Roster.by_position(clients)


# For each thread that is inside a round: its contexts, with the innermost first.
_open: dict[threading.Thread, tuple[RoundContext, ...]] = {}
# A thread that has run an experiment of its own is probably nobody's helper.
_experimenters = weakref.WeakSet[threading.Thread]()


@contextlib.contextmanager
def in_round(context: RoundContext, *, alone: bool = False) -> Iterator[None]:
    """Run this thread's calls in a context. ``alone`` hides them from outer ones."""
    thread = threading.current_thread()
    outer = _open.get(thread, ())
    if alone:
        _open[thread] = (context,)
    else:
        _open[thread] = (context, *outer)
        _experimenters.add(thread)
    try:
        yield
    finally:
        if outer:
            _open[thread] = outer
        else:
            del _open[thread]


def open_contexts(simulation: object) -> tuple[RoundContext | None, list[Observer]]:
    """Return the context for a call that is made now, if any, and all its observers."""
    thread = threading.current_thread()
    served: list[tuple[RoundContext, ...]] = []
    others: list[Observer] = []
    if thread in _open:
        served.append(_open[thread])
    else:
        for stack in list(_open.values()):
            if _seems_to_serve(thread, simulation, stack[0]):
                served.append(stack)
            else:
                others += map(_ForStrays, _observers_of(stack))
    contexts = [context for stack in served for context in stack]
    observers = [*_observers_of(contexts), *others]
    own = [context for context in contexts if context.simulation is simulation]
    # With several experiments open, nothing tells which one a helper thread serves.
    if own and len(served) == 1:
        return own[0], observers
    return None, observers


def _seems_to_serve(
    thread: threading.Thread, simulation: object, context: RoundContext
) -> bool:
    if thread in _experimenters or not context.observers:
        return False
    return context.simulation is simulation or thread not in context.older_threads


def _observers_of(contexts: Sequence[RoundContext]) -> list[Observer]:
    return list(dict.fromkeys(o for context in contexts for o in context.observers))
