"""The TFF execution context."""

from __future__ import annotations

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

import tensorflow_federated as tff

from tff_secagg.bridge import extras, process_wide
from tff_secagg.errors import InputError, LeakError
from tff_secagg.executor.runner import number_for
from tff_secagg.frontend import results
from tff_secagg.frontend.arguments import Arguments
from tff_secagg.network import Dropout, Hook, Network, Report
from tff_secagg.network.attack import Attack
from tff_secagg.network.settings import count_clients
from tff_secagg.plan.audit import Audit, replacement
from tff_secagg.protocols import Additive, Plaintext, Protocol
from tff_secagg.runtime.compiled import Compiled, compiled
from tff_secagg.runtime.invocation import Invocation
from tff_secagg.runtime.roster import Roster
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


class _PerThread(threading.local):
    """What each thread's open ``with`` blocks have set."""

    def __init__(self) -> None:
        self.open: list[contextlib.AbstractContextManager[object]] = []
        self.roster: Roster | None = None
        self.undisturbed = False
        self.branch: Simulation | None = None
        self.adapt: Callable[[tff.Computation], tff.Computation] | None = None


class Simulation(tff.framework.SyncContext):  # type: ignore[misc]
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
        self._observers: list[Callable[[Audit], None]] = []
        self._cluster = None
        if cluster is not None:
            extras.require("dask", "cluster=")
            from tff_secagg.runtime.dask.cluster import Cluster

            self._cluster = Cluster(cluster)
        self._trunk: Simulation | None = None
        self._branches: list[Simulation] = []
        self._first_call = 0
        self._calls: dict[str, int] = {}
        self._warned: set[str] = set()
        self._counting = threading.Lock()
        self._thread = _PerThread()

    def __enter__(self) -> Simulation:
        install = tff.framework.get_context_stack().install(self)
        install.__enter__()
        self._thread.open.append(install)
        return self

    def __exit__(self, *exception: object) -> None:
        self._thread.open.pop().__exit__(None, None, None)

    def __repr__(self) -> str:
        return f"<simulation on {self.settings.protocol!r}, {len(self.rounds)} rounds>"

    def set_round(self, number: int) -> None:
        """Make each computation's next call count as its call ``number``, from 0.

        Dropouts and seeded random ops follow that count, so a run that is resumed here
        draws what an unbroken one would.
        """
        self._first_call = whole_number("The round", number, 0)
        self._calls.clear()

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
        branches = list(self._branches)
        # A thread without a branch may be one that an experiment has started.
        if self._thread.branch or len(branches) == 1:
            return (self._thread.branch or branches[0]).invoke(comp, arg)
        if self._thread.adapt is not None:
            comp = self._thread.adapt(comp)
        settings, signature = self.settings, comp.type_signature
        if self._thread.undisturbed:
            settings = settings.for_strangers()
        arguments = Arguments.of(arg, signature.parameter)
        for values in arguments.clients:
            count_clients(values.members)
        program = compiled(comp, arguments.functions, settings.optimize)
        needs_everyone = _returns_undeclared_values(program, signature.result)
        self._admit(program, needs_everyone)
        clients = arguments.cohort_size(settings.default_num_clients)
        roster = self._thread.roster
        if roster is None or len(roster.ids) != clients:
            roster = Roster.by_position(clients)
        with self._counting:
            call = self._calls.get(program.key, self._first_call)
            self._calls[program.key] = call + 1
        invocation = Invocation(
            program,
            settings,
            self._workers(program),
            arguments,
            partial(_enclosing, settings, call),
            call=call,
            roster=roster,
            needs_everyone=needs_everyone,
        )
        for simulation in self, *branches:
            for observe in list(simulation._observers):
                observe(program.audit)
        leaves = invocation.run()
        self._add_reports(invocation.reports())
        return results.to_python(
            signature.result, leaves, clients, frozenset(invocation.remaining)
        )

    def _add_reports(self, reports: list[Report]) -> None:
        self.rounds += reports
        if self._trunk is not None:
            self._trunk._add_reports(reports)

    def _workers(self, program: Compiled) -> Workers:
        if self._cluster is None:
            return LocalWorkers(self.settings.in_order)
        from tff_secagg.runtime.dask.workers import DaskWorkers

        return DaskWorkers(self._cluster, program, self.settings)

    def _admit(self, program: Compiled, needs_everyone: bool) -> None:
        leaks = program.audit.leaks
        hides = not isinstance(self.settings.protocol, Plaintext)
        if self.settings.strict and hides and leaks:
            listed = "".join(f"\n  {leak}. {replacement(leak)}" for leak in leaks)
            raise LeakError(
                "In this computation, clients' values leave them outside a secure sum:"
                f"{listed}\nTo run it all the same, give simulate strict=False."
            )
        if needs_everyone and self.settings.dropout is not None:
            raise InputError(
                "This computation needs a result from every client, which one that "
                "dropped out would not have. Run it without dropout, or wrap that "
                "value in client_state, which gives such a client None."
            )
        at_server = [leak for leak in leaks if leak.stage is not None]
        if at_server and hides and program.key not in self._warned:
            warnings.warn(
                "This computation shows the server clients' values in the clear, "
                f"outside a secure sum:{_listed(at_server)}",
                LeakWarning,
                stacklevel=4,
            )
            # Only now, so that a filter that turns the warning into an error stops
            # every call.
            self._warned.add(program.key)


class _Awaited(tff.framework.AsyncContext):  # type: ignore[misc]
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
def _enclosing(
    settings: Settings, call: int, client: int, argument: int
) -> Iterator[list[Report]]:
    """Run a lazy sequence's own calls under the settings of the call that reads it.

    They are counted from a number that depends on the call and the client, so their
    draws are the same on any thread or worker.
    """
    with Simulation(settings) as nested, undisturbed(nested):
        nested.set_round(number_for(call, client, argument))
        yield nested.rounds


def _returns_undeclared_values(program: Compiled, result_type: tff.Type) -> bool:
    """Tell whether each client gets a result that it cannot go without."""
    per_client = results.per_client_leaves(result_type)
    slots = [
        s for (_, s), own in zip(program.plan.results, per_client, strict=True) if own
    ]
    declared = program.plan.client_state
    return not all(slot in declared and declared[slot].optional for slot in slots)


def _listed(leaks: Iterable[object]) -> str:
    return "".join(f"\n  {leak}" for leak in leaks)


@contextlib.contextmanager
def branched(trunk: Simulation) -> Iterator[Simulation]:
    """Run this thread's calls in a copy, with its own settings, counts and reports.

    So experiments in other threads do not disturb one. The trunk gets its reports too.
    """
    branch = Simulation(trunk.settings)
    branch._trunk, branch._cluster, branch._warned = (
        trunk,
        trunk._cluster,
        trunk._warned,
    )
    branch._observers += trunk._observers
    outer, trunk._thread.branch = trunk._thread.branch, branch
    trunk._branches.append(branch)
    try:
        with branch:
            yield branch
    finally:
        trunk._branches.remove(branch)
        trunk._thread.branch = outer


@contextlib.contextmanager
def observed_by(
    simulation: Simulation, observe: Callable[[Audit], None]
) -> Iterator[None]:
    """Show ``observe`` what each call will release, just before it runs."""
    simulation._observers.append(observe)
    try:
        yield
    finally:
        simulation._observers.remove(observe)


@contextlib.contextmanager
def attended_by(simulation: Simulation, roster: Roster) -> Iterator[None]:
    """Tell a simulation who the clients of this thread's next calls are."""
    outer, simulation._thread.roster = simulation._thread.roster, roster
    try:
        yield
    finally:
        simulation._thread.roster = outer


@contextlib.contextmanager
def undisturbed(simulation: Simulation) -> Iterator[None]:
    """Leave out of this thread's next calls what names clients of another cohort."""
    outer, simulation._thread.undisturbed = simulation._thread.undisturbed, True
    try:
        yield
    finally:
        simulation._thread.undisturbed = outer


@contextlib.contextmanager
def adapted_by(
    simulation: Simulation, adapt: Callable[[tff.Computation], tff.Computation]
) -> Iterator[None]:
    """Run ``adapt(computation)`` in place of each one that this thread calls."""
    outer, simulation._thread.adapt = simulation._thread.adapt, adapt
    try:
        yield
    finally:
        simulation._thread.adapt = outer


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
