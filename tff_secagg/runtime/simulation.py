"""`simulate`, and the TFF execution context that it returns.

TFF does not run a computation itself. When one is called, TFF passes it and its
argument to the ``invoke`` method of the current context, and inside ``with simulate()``
that is a `Simulation`. So this is where every call enters the library.

`Simulation.invoke` settles everything that comes before a call and after it: which
round it belongs to, whether it may run at all, where its clients will run, and what its
result looks like in Python. The running itself is in `invocation.py`. The package's
docstring follows an upload from here to the released sum.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import threading
import warnings
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import tensorflow_federated as tff

from tff_secagg.accounting.costs import Gaussian
from tff_secagg.bridge import extras, process_wide
from tff_secagg.bridge.client_code import RunsClientCode
from tff_secagg.errors import InputError, LeakError
from tff_secagg.executor.runner import number_for
from tff_secagg.executor.tensors import as_array
from tff_secagg.frontend import results
from tff_secagg.frontend.arguments import Arguments
from tff_secagg.network import Dropout, Hook, Network, Report
from tff_secagg.network.attack import Attack
from tff_secagg.network.settings import count_clients
from tff_secagg.plan.audit import Audit, replacement
from tff_secagg.protocols import Additive, Plaintext, Protocol
from tff_secagg.runtime.compiled import Compiled, compiled
from tff_secagg.runtime.invocation import Invocation
from tff_secagg.runtime.round_context import (
    ObservedCall,
    Observer,
    Roster,
    RoundContext,
    in_round,
    open_contexts,
)
from tff_secagg.runtime.settings import Settings
from tff_secagg.runtime.workers import LocalWorkers, Workers
from tff_secagg.support.checks import whole_number

if TYPE_CHECKING:
    import distributed


class LeakWarning(UserWarning):
    """A computation sends clients' values to the server outside a secure sum.

    With ``strict=False`` it is warned once for each computation, which then runs.

    Example:
        >>> import warnings, tff_secagg as sa
        >>> with warnings.catch_warnings():
        ...     warnings.simplefilter("ignore", sa.LeakWarning)
    """


class _Installed(threading.local):
    """Each thread's open ``with`` blocks and named cohorts, the innermost last."""

    def __init__(self) -> None:
        self.blocks: list[contextlib.AbstractContextManager[object]] = []
        self.cohorts: list[Roster] = []


class Simulation(tff.framework.SyncContext, RunsClientCode):  # type: ignore[misc]
    """A TFF context whose secure sums run on a real protocol. `simulate` makes one.

    Attributes:
        rounds: One `Report` for each finished call that aggregated or selected.
        settings: The arguments that `simulate` was given, as attributes.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def total(counts):
        ...     return tff.federated_secure_sum(counts, 9)
        >>> with sa.simulate() as run:
        ...     _ = total([1, 2, 3])
        >>> run.rounds[-1].contributors
        (0, 1, 2)
    """

    def __init__(
        self, settings: Settings, cluster: distributed.Client | None = None
    ) -> None:
        self.settings = settings
        self.rounds: list[Report] = []
        self._cluster = None
        if cluster is not None:
            extras.require("dask", "cluster=")
            from tff_secagg.runtime.dask.cluster import Cluster

            self._cluster = Cluster(cluster)
        self._outside_rounds = RoundContext(self, settings)
        self._warned: set[str] = set()
        self._installed = _Installed()

    def __enter__(self) -> Simulation:
        install = tff.framework.get_context_stack().install(self)
        install.__enter__()
        self._installed.blocks.append(install)
        return self

    def __exit__(self, *exception: object) -> None:
        self._installed.blocks.pop().__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<simulation on {self.settings.protocol!r}, {len(self.rounds)} rounds>"

    def set_round(self, number: int) -> None:
        """Make each computation's next call count as its call ``number``, from 0.

        Dropouts and seeded random ops follow that count, so a run that is resumed here
        draws what an unbroken one would.
        """
        number = whole_number("The round", number, 0)
        self._outside_rounds = RoundContext(self, self.settings, number)

    @contextlib.contextmanager
    def cohort(
        self, ids: Iterable[Hashable], *, population: Iterable[Hashable] | None = None
    ) -> Iterator[None]:
        """Name the clients of this thread's calls inside a ``with`` block.

        A `Network`, a `Dropout`'s rates and an `Attack` then go by these ids, and not
        by positions, so that a slow client is slow in every cohort. Reports give them.

        Args:
            ids: A whole number or text for each client, in the order of their data.
            population: The ids of all clients. A setting that is a sequence is in this
                order, and an attack's ``fraction`` is an exact share of them. Without
                it, ids are indices into such a sequence, and each id attacks by chance.

        Raises:
            InputError: An id is there twice or is not in the population, or a call has
                another number of clients.

        Example:
            >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
            >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
            ... def total(counts):
            ...     return tff.federated_secure_sum(counts, 9)
            >>> network = sa.Network(compute={"a": 1, "b": 9, "c": 1}, deadline=5)
            >>> with sa.simulate(network=network, min_clients=2) as run:
            ...     with run.cohort(["b", "c", "a"]):
            ...         _ = total([1, 2, 3])
            >>> [run.rounds[-1].ids[position] for position in run.rounds[-1].late]
            ['b']
        """
        self._installed.cohorts.append(Roster.named(ids, population))
        try:
            yield
        finally:
            self._installed.cohorts.pop()

    @property
    def _named_cohort(self) -> Roster | None:
        """The roster of this thread's innermost `cohort`, if it is inside one."""
        return next(reversed(self._installed.cohorts), None)

    def _ids_of(self, clients: int) -> Sequence[Hashable]:
        context, _ = open_contexts(self)
        return self._roster(context or self._outside_rounds, clients).ids

    def _roster(self, context: RoundContext, clients: int) -> Roster:
        if (named := self._named_cohort) is None:
            return context.roster_of(clients)
        if clients != len(named.ids):
            raise InputError(
                f"cohort names {len(named.ids)} clients, but this call has {clients}."
            )
        return named

    def asynchronous(self) -> tff.framework.AsyncContext:
        """Return this simulation as a context to await, as ``tff.program`` needs.

        Calls run one at a time, in the order in which they are awaited, so dropouts
        repeat. Their reports go to ``rounds``.

        Example:
            >>> import tensorflow_federated as tff, tff_secagg as sa
            >>> run = sa.simulate()
            >>> context = tff.program.NativeFederatedContext(run.asynchronous())
        """
        return _Awaited(self)

    def invoke(self, comp: tff.Computation, arg: object) -> object:
        """Run a computation. TFF calls this."""
        process_wide.refuse_if_forked()

        # Inside `run_experiment`, a round's context overrides our own settings, and its
        # observers charge the call to a privacy budget.
        context, observers = open_contexts(self)
        current = context or self._outside_rounds
        settings = self.settings if context is None else context.settings
        for observer in observers:
            comp = observer.adapt(comp)

        # Refuse what must not run, before any client works or the call is counted.
        signature = comp.type_signature
        arguments = Arguments.of(arg, signature.parameter)
        for values in arguments.clients:
            count_clients(values.members)
        planned = compiled(comp, arguments.functions, settings.optimize)
        needs_everyone = _needs_every_client(planned, signature.result)
        self._admit(planned, settings, needs_everyone)
        usual_size = settings.default_num_clients
        if (named := self._named_cohort) is not None:
            usual_size, settings = len(named.ids), settings.by_id(named.population)
        clients = arguments.cohort_size(usual_size)
        roster = self._roster(current, clients)
        audit = _audit_under_attack(planned.audit, settings, roster)

        call = current.next_call(planned.key)
        invocation = Invocation(
            planned,
            settings,
            self._workers(planned, settings),
            arguments,
            partial(_nested_simulation, settings, call),
            call=call,
            roster=roster,
            needs_everyone=needs_everyone,
        )
        leaves = _run_observed(invocation, observers, audit, settings, arguments)

        reports = invocation.reports()
        self.rounds += reports
        if context is not None:
            context.reports.extend(reports)
        return results.to_python(
            signature.result, leaves, clients, frozenset(invocation.remaining)
        )

    def _workers(self, planned: Compiled, settings: Settings) -> Workers:
        if self._cluster is None:
            return LocalWorkers(settings)
        from tff_secagg.runtime.dask.workers import DaskWorkers

        return DaskWorkers(self._cluster, planned, settings)

    def _admit(
        self, planned: Compiled, settings: Settings, needs_everyone: bool
    ) -> None:
        """Refuse a call that leaks or cannot survive dropouts, or warn of its leaks."""
        leaks = planned.audit.leaks
        hides = not isinstance(settings.protocol, Plaintext)
        if settings.strict and hides and leaks:
            listed = "".join(f"\n  {leak}. {replacement(leak)}" for leak in leaks)
            raise LeakError(
                "In this computation, clients' values leave them outside a secure sum:"
                f"{listed}\nTo run it all the same, give simulate strict=False."
            )
        if needs_everyone and settings.dropout is not None:
            raise InputError(
                "This computation needs a result from every client, which one that "
                "dropped out would not have. Run it without dropout, or wrap that "
                "value in client_state, which gives such a client None."
            )
        # A leak without a stage is a client-placed result, which only the caller sees.
        at_server = [leak for leak in leaks if leak.stage is not None]
        if at_server and hides and planned.key not in self._warned:
            listed = "".join(f"\n  {leak}" for leak in at_server)
            warnings.warn(
                "This computation shows the server clients' values in the clear, "
                f"outside a secure sum:{listed}",
                LeakWarning,
                stacklevel=4,
            )
            # Noted after the warning, so that a filter that turns it into an error
            # stops every call and not only the first.
            self._warned.add(planned.key)


def _run_observed(
    invocation: Invocation,
    observers: Sequence[Observer],
    audit: Audit,
    settings: Settings,
    arguments: Arguments,
) -> list[results.Leaf]:
    """Run a call, and show observers the noise buffers that it takes and returns."""
    taken = [as_array(arguments.server[at]) for at in audit._secret_arguments]
    observed = ObservedCall(audit, settings, taken)
    with contextlib.ExitStack() as watched:
        for observer in observers:
            watched.enter_context(observer.observe(observed))
        leaves = invocation.run()
        for at in audit._secret_results:
            observed.buffers_returned.append(as_array(leaves[at](None)))
    return leaves


class _Awaited(tff.framework.AsyncContext):  # type: ignore[misc]
    """A simulation behind TFF's asynchronous interface."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation

    async def invoke(self, comp: tff.Computation, arg: object) -> object:
        return self._simulation.invoke(comp, await _resolved(arg))


async def _resolved(arg: object) -> object:
    """Await the arguments that are results of earlier calls."""
    if isinstance(arg, tff.structure.Struct):
        parts = tff.structure.to_elements(arg)
        return tff.structure.Struct([(k, await _resolved(part)) for k, part in parts])
    return await arg if inspect.isawaitable(arg) else arg


@contextlib.contextmanager
def _nested_simulation(
    settings: Settings, call: int, client: int, argument: int
) -> Iterator[list[Report]]:
    """Run a lazy sequence's own calls under the settings of the call that reads it.

    They are counted from a number that depends on the call and the client, so their
    draws are the same on any thread or worker.
    """
    nested = Simulation(settings.for_other_clients())
    context = RoundContext(nested, nested.settings, number_for(call, client, argument))
    with nested, in_round(context, alone=True):
        yield nested.rounds


def _audit_under_attack(audit: Audit, settings: Settings, roster: Roster) -> Audit:
    """Check that the honest clients' shares of distributed noise still suffice.

    If they do not, a strict simulation refuses the call. Any other counts it as having
    no noise, which makes ε infinite.
    """
    if settings.attack is None or audit._corrupt_clients is None:
        return audit
    attackers = len(roster.attackers(settings.attack))
    if attackers <= audit._corrupt_clients:
        return audit
    if settings.strict:
        raise LeakError(
            f"{attackers} of these clients attack, and may withhold their share of the "
            f"noise, but the mean allows for corrupt_clients={audit._corrupt_clients}. "
            "Raise that, or give simulate strict=False to run it with no ε."
        )
    return dataclasses.replace(audit, _costs=(Gaussian(0.0),))


def _needs_every_client(planned: Compiled, result_type: tff.Type) -> bool:
    """Tell whether a result has a value for each client that may not be None."""
    per_client = results.per_client_leaves(result_type)
    slots = [
        s for (_, s), own in zip(planned.plan.results, per_client, strict=True) if own
    ]
    declared = planned.plan.client_state
    return not all(slot in declared and declared[slot].optional for slot in slots)


def current_simulation() -> Simulation | None:
    """Return the simulation in which computations would run now, if there is one."""
    context = tff.framework.get_context_stack().current
    return context if isinstance(context, Simulation) else None


def simulate(
    protocol: Protocol = Additive(),  # noqa: B008 - protocols are immutable.
    *,
    min_clients: int = 3,
    dropout: Dropout | None = None,
    strict: bool = True,
    transcript: bool = False,
    default_num_clients: int = 0,
    cluster: distributed.Client | None = None,
    hooks: Sequence[Hook] = (),
    optimize: bool = True,
    network: Network | None = None,
    attack: Attack | None = None,
) -> Simulation:
    """Return a TFF context whose secure sums run on ``protocol``.

    Use it in a ``with`` block, or pass it to ``tff.framework.set_default_context``.

    Args:
        protocol: How secure sums are computed.
        min_clients: The parties unmask no sum over fewer clients. 0 allows any cohort.
        dropout: Which clients or servers vanish.
        strict: Refuse any computation in which `audit` finds a leak. `Plaintext` hides
            nothing, and so refuses nothing.
        transcript: Keep every message in the reports. This takes a lot of memory.
        default_num_clients: The cohort of a call that has no client-placed argument.
        cluster: A ``dask.distributed.Client`` on whose workers the clients run.
        hooks: Functions that see, and may drop or alter, each message on its way.
        optimize: If false, each local computation runs alone in a new TensorFlow
            session. That is many times slower, and is there to check a result against.
        network: Time each call on these links, and drop clients that are late.
        attack: Which clients cheat, and how.

    Returns:
        The context. Its ``rounds`` collect a report for each call.

    Raises:
        InputError: A setting has the wrong type, or is out of range.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def total(counts):
        ...     return tff.federated_secure_sum(counts, max_input=100)
        >>> with sa.simulate(sa.Additive(servers=3), dropout=sa.Dropout(clients=[0])):
        ...     print(total([10, 20, 30, 40]))
        90
    """
    settings = Settings(
        protocol=protocol,
        min_clients=min_clients,
        dropout=dropout,
        strict=strict,
        transcript=transcript,
        default_num_clients=default_num_clients,
        hooks=hooks,
        optimize=optimize,
        network=network,
        attack=attack,
    )
    return Simulation(settings, cluster)
