"""Lists what a plan releases, and each way round its secure sums.

A *release* is any aggregation whose result the server learns. A *leak* is a client's
value that reaches the server or the caller outside a secure sum. Both are read from the
pruned plan, so the audit runs nothing, and lists only what a call would really send.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Costs
from tff_secagg.errors import InputError
from tff_secagg.plan.coverage import Coverage
from tff_secagg.plan.nodes import (
    Call,
    Flow,
    Place,
    Plan,
    Reduction,
    SecureSelect,
    Select,
    Slot,
)
from tff_secagg.plan.stages import schedule
from tff_secagg.support.text_tables import html_table, text_table

_CELL_WIDTH = 44
_HEADERS = ("status", "through", "stage", "tensors", "reaches")
_FOR_AGGREGATES = (
    "Use federated_secure_mean or tff.federated_secure_sum. In tff.learning, give "
    "model_aggregator=robust_mean() and metrics_aggregator=secure_metrics()."
)
_FOR_EXTREMES = "Use build_quantiles, which reads extremes off a secure histogram."
_REPLACEMENTS = {
    "federated_min": _FOR_EXTREMES,
    "federated_max": _FOR_EXTREMES,
    "federated_select": "Use tff.federated_secure_select.",
    "client-placed result": "If it only goes back to its owners, mark it client_state.",
}


@dataclass(frozen=True)
class Release:
    """Values that leave the clients.

    Attributes:
        through: The intrinsic that carries them, or ``"client-placed result"``. It
            starts with ``"shape in"`` where only their shape is given away.
        tensors: Their names and types.
        stage: The upload in which they travel, from 0; None for a result.
        reaches: The parts of the computation's result that depend on them.
        covered: Whether the computation's ε accounts for them: they are bounded and
            get noise, or they do not depend on the clients' data. What depends on a
            release that is not covered is not covered either.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> ages = tff.FederatedType(np.int32, tff.CLIENTS)
        >>> oldest = tff.federated_computation(tff.federated_max, ages)
        >>> print(sa.audit(oldest).leaks[0])
        federated_max of value: int32, which reaches result
    """

    through: str
    tensors: tuple[str, ...]
    stage: int | None
    reaches: tuple[str, ...]
    covered: bool = False

    def __str__(self) -> str:
        return (
            f"{self.through} of {_brief(self.tensors)}, "
            f"which reaches {_brief(self.reaches)}"
        )


@dataclass(frozen=True, repr=False)
class Audit:
    """What a computation gives away.

    Attributes:
        released: Every aggregation whose result the server learns, secure or not.
        leaks: Each way a client's value reaches the server or the caller outside a
            secure sum.
        client_state: Results declared with ``client_state``, which go back to their
            owners.
        secret_state: Results that ε does not cover, since they hold the noise itself.

    Example:
        >>> import numpy as np, tensorflow_federated as tff, tff_secagg as sa
        >>> @tff.federated_computation(tff.FederatedType(np.int32, tff.CLIENTS))
        ... def total(ages):
        ...     return tff.federated_secure_sum(ages, 120)
        >>> found = sa.audit(total)
        >>> len(found.released), found.leaks
        (1, ())
    """

    released: tuple[Release, ...]
    leaks: tuple[Release, ...]
    client_state: tuple[Release, ...]
    secret_state: tuple[str, ...] = ()
    # What `run_experiment` needs beside those. `Coverage` explains them.
    _costs: Costs = ()
    _uses_cohort_size: bool = False
    _corrupt_clients: int | None = None
    _sized_results: tuple[int, ...] = ()
    _secret_results: tuple[int, ...] = ()
    _secret_arguments: tuple[int, ...] = ()  # Those that the secret results depend on.

    @property
    def uncovered(self) -> tuple[Release, ...]:
        """The releases and leaks that no noise covers."""
        everything = dict.fromkeys([*self.released, *self.leaks])
        return tuple(one for one in everything if not one.covered)

    def epsilon(
        self,
        rounds: int,
        delta: float,
        *,
        sampling_rate: float | None = None,
        covered_only: bool = False,
    ) -> float:
        """Return ε after so many calls, from the noise that the computation adds.

        Args:
            rounds: How many calls were released.
            delta: δ, between 0 and 1.
            sampling_rate: See `PrivateAggregator.epsilon`.
            covered_only: Leave out what is ``uncovered``, as if nobody saw it or
                anything that it reaches.

        Returns:
            ε, which is infinite if a release is not covered.

        Raises:
            InputError: An argument is out of range, or does not suit the noise.
        """
        if self._uses_cohort_size and sampling_rate not in (None, 1):
            raise InputError(
                "This computation's noised result depends on the number of clients, so "
                "sampling amplifies nothing. Divide by a fixed number, or leave "
                "sampling_rate out."
            )
        spent = accounting.epsilon({self._costs: rounds}, delta, sampling_rate)
        if rounds and self.uncovered and not covered_only:
            return math.inf
        return spent

    def _rows(self) -> list[tuple[str, ...]]:
        sums = [one for one in self.released if one not in self.leaks]
        groups: dict[str, Sequence[Release]] = {"LEAK": self.leaks}
        if self._costs:
            groups["covered"] = [one for one in sums if one.covered]
            groups["NOT COVERED"] = [one for one in sums if not one.covered]
        else:
            groups["released"] = sums
        groups["client state"] = self.client_state
        rows: list[tuple[str, ...]] = [
            (
                status,
                one.through,
                "" if one.stage is None else str(one.stage),
                _brief(one.tensors),
                _brief(one.reaches),
            )
            for status, releases in groups.items()
            for one in releases
        ]
        if self.secret_state:
            rows.append(("SECRET", "noise buffers", "", "", _brief(self.secret_state)))
        return rows

    def __repr__(self) -> str:
        return text_table(_HEADERS, self._rows())

    def _repr_html_(self) -> str:
        return html_table(_HEADERS, self._rows())


def replacement(leak: Release) -> str:
    """Say how to do without a leak."""
    if leak.through.startswith("shape in"):
        return "Give the tensor a fixed shape."
    return _REPLACEMENTS.get(leak.through, _FOR_AGGREGATES)


def audit_plan(plan: Plan) -> Audit:
    """Audit a pruned plan."""
    reached = _results_reached(plan)
    result_names = [name for name, _ in plan.results]
    stage_of = _stages_by_output(plan)
    coverage = Coverage(plan)

    def release(
        through: str, sent: Iterable[tuple[str, Slot]], outputs: tuple[Slot, ...]
    ) -> Release:
        results = sorted(set[int]().union(*(reached[slot] for slot in outputs)))
        return Release(
            through,
            tuple(f"{name}: {slot.spec}" for name, slot in sent),
            stage_of[outputs[0]],
            tuple(result_names[at] for at in results),
        )

    secret = _clients_secrets(plan)
    released, leaks = [], []
    for node in plan.nodes:
        if isinstance(node, Select):
            keys = node.inputs[0]
            if keys in secret and not isinstance(node, SecureSelect):
                sent = [(keys.name or "keys", keys)]
                leaks.append(release("federated_select", sent, node.writes))
        elif not isinstance(node, Call):
            through = node.intrinsic.value
            whole = release(through, node.sent, node.writes)
            released.append(replace(whole, covered=coverage.covers(node)))
            private = [(name, slot) for name, slot in node.sent if slot in secret]
            open_shaped = [
                (name, slot)
                for name, slot in private
                if node.intrinsic.secure and slot.tensor.known_shape is None
            ]
            if private and not node.intrinsic.secure:
                leaks.append(released[-1])
            elif open_shaped:
                leaks.append(release(f"shape in {through}", open_shaped, node.writes))

    declared = plan.client_state
    returned = [(name, slot) for name, slot in plan.results if slot in secret]
    leaks += _returned([(n, slot) for n, slot in returned if slot not in declared])
    state = _returned([(n, slot) for n, slot in returned if slot in declared])
    secret_results = coverage.secret_results
    return Audit(
        tuple(released),
        tuple(leaks),
        tuple(state),
        secret_state=tuple(result_names[at] for at in secret_results),
        _costs=coverage.costs,
        _uses_cohort_size=coverage.uses_cohort_size,
        _corrupt_clients=coverage.corrupt_clients,
        _sized_results=coverage.sized_results,
        _secret_results=secret_results,
        _secret_arguments=tuple(
            at
            for at, slot in enumerate(plan.arguments)
            if not reached[slot].isdisjoint(secret_results)
        ),
    )


def _clients_secrets(plan: Plan) -> set[Slot]:
    """Return the slots that clients hold and the server does not."""
    secret = set(plan.held_by_clients)
    for call in plan.nodes:
        if isinstance(call, Call):
            at_clients = call.place is Place.CLIENTS
            secret.update(call.writes if at_clients else call.dependents(secret))
    return secret


def _returned(results: list[tuple[str, Slot]]) -> list[Release]:
    if not results:
        return []
    tensors = tuple(f"{slot.name or name}: {slot.spec}" for name, slot in results)
    names = tuple(name for name, _ in results)
    return [Release("client-placed result", tensors, None, names)]


def _stages_by_output(plan: Plan) -> dict[Slot, int]:
    """Return the stage that makes each slot of an aggregation or of the clients."""
    stage_of = {}
    for number, stage in enumerate(schedule(plan).stages):
        outputs = [secure.term.result for secure in stage.secure]
        outputs += [s for node in stage.plain for s in node.writes]
        outputs += [s for call in stage.client_calls for s in call.writes]
        stage_of.update(dict.fromkeys(outputs, number))
    return stage_of


def _results_reached(plan: Plan) -> dict[Slot, set[int]]:
    """Return for each slot the positions of the results that depend on it."""
    reached = defaultdict[Slot, set[int]](set)
    for at, (_, slot) in enumerate(plan.results):
        reached[slot].add(at)
    for node in reversed(plan.nodes):
        if isinstance(node, Call):
            flows = node.flows
        elif isinstance(node, Reduction):
            flows = tuple(
                Flow((source,), (term.result,))
                for term in node.terms
                for source in (term.value, term.bound, node.weight)
                if source is not None
            )
        else:
            flows = (Flow(node.reads, node.writes),)
        for sources, outputs in flows:
            results = set[int]().union(*(reached[output] for output in outputs))
            for source in sources:
                reached[source] |= results
    return reached


def _brief(names: tuple[str, ...]) -> str:
    """List the first name, and as many more as fit."""
    shown = 1
    while shown < len(names) and len(", ".join(names[: shown + 1])) <= _CELL_WIDTH:
        shown += 1
    listed = ", ".join(names[:shown])
    if len(names) > shown:
        return f"{listed} and {len(names) - shown} more"
    return listed
