"""Reads from a plan which releases its noise covers, and what that noise costs.

An ε is only true if everything that leaves the clients is accounted for. So it is read
from the plan, where no sum can be overlooked, and not from the aggregator objects.

A tensor of a secure sum is covered in three cases: it does not depend on the clients'
data; the clients add noise to it; or it is declared within a sensitivity, and its total
gets the server's noise before it reaches a result or a client. Each of these is a set
of slots, found by following the plan's edges from the declarations.
"""

from __future__ import annotations

from tff_secagg.accounting import costs
from tff_secagg.accounting.costs import Costs
from tff_secagg.bridge.mark_types import SecretState, declaration_in
from tff_secagg.plan.nodes import Aggregation, Call, Place, Plan, Reduction, Slot, Term


class Coverage:
    """The declarations of a pruned plan, followed along its edges.

    Attributes:
        costs: One for each use of a mechanism.
        corrupt_clients: How many clients may withhold their share of the noise, or None
            if clients add none.
        secret_results: The positions of the results that would undo the noise.
        sized_results: The positions of those that tell the number of clients.
        uses_cohort_size: Whether the number of clients acts on a noised result, or on
            what clients send. Sampling then amplifies nothing.
    """

    def __init__(self, plan: Plan) -> None:
        calls = [node for node in plan.nodes if isinstance(node, Call)]
        self.costs: Costs = tuple(
            cost
            for call in calls
            if call.declared.costs is not None
            for cost in costs.from_text(call.declared.costs)
        )
        self._data = set(plan.held_by_clients)
        self._bounded: set[Slot] = set()
        self._noised_by_clients: set[Slot] = set()
        secret: set[Slot] = set()
        for call in calls:
            at_clients = call.place is Place.CLIENTS
            # Work that takes nothing can only be loading the client's own data.
            _spread(call, self._data, at_clients and not call.inputs)
            _spread(call, self._bounded, call.declared.within_sensitivity)
            _spread(call, secret, SecretState() in call.marks)
            # TFF's own step before a modular sum reads no other data, so noise stays.
            data = self._data.intersection(call.reads)
            inherits = data and data <= self._noised_by_clients
            if at_clients and (inherits or _adds_noise(call)):
                self._noised_by_clients.update(call.writes)
        self.secret_results = _results_among(plan, secret)
        declared = declaration_in(mark for call in calls for mark in call.marks)
        self.corrupt_clients = declared.corrupt_clients
        self._exposed = _exposed(plan)
        self._tainted: set[Slot] = set()  # What depends on an uncovered release.
        for node in plan.nodes:
            if isinstance(node, Call):
                _spread(node, self._tainted, False)
            elif not self.covers(node):
                self._tainted.update(node.writes)
        self._counts: set[Slot] = set()  # What depends on the number of clients.
        self.uses_cohort_size = self._uses_cohort_size(plan)
        self.sized_results = _results_among(plan, self._counts)

    def covers(self, node: Aggregation) -> bool:
        """Tell whether all that an aggregation releases is within the budget."""
        # Through a release that is not covered, one client moves what all others send.
        if not self._tainted.isdisjoint(node.reads):
            return False
        if isinstance(node, Reduction) and node.intrinsic.secure:
            return all(map(self._covers, node.terms))
        return self._data.isdisjoint(slot for _, slot in node.sent)

    def _uses_cohort_size(self, plan: Plan) -> bool:
        counts = self._counts
        noisy: set[Slot] = set()
        for node in plan.nodes:
            if isinstance(node, Call):
                _spread(node, noisy, _adds_noise(node))
                _spread(node, counts, False)
                if _adds_noise(node) and node.place is Place.SERVER:
                    # Before the noise, the count only took the offsets off a total.
                    counts.difference_update(node.writes)
            elif not counts.isdisjoint(node.reads):
                return True
            elif isinstance(node, Reduction):
                counts.update(t.result for t in node.terms if t.value not in self._data)
            elif self._data.isdisjoint(node.reads):
                counts.update(node.writes)
        return not counts.isdisjoint(noisy & self._exposed)

    def _covers(self, term: Term) -> bool:
        if term.value in self._noised_by_clients or term.value not in self._data:
            return True
        return term.value in self._bounded and term.result not in self._exposed


def _adds_noise(call: Call) -> bool:
    return call.declared.costs is not None


def _results_among(plan: Plan, slots: set[Slot]) -> tuple[int, ...]:
    return tuple(at for at, (_, slot) in enumerate(plan.results) if slot in slots)


def _spread(call: Call, slots: set[Slot], starts_here: bool) -> None:
    """Add the outputs that depend on ``slots``, or all if the set ``starts_here``."""
    slots.update(call.writes if starts_here else call.dependents(slots))


def _exposed(plan: Plan) -> set[Slot]:
    """Return the slots that reach a result or a client without the server's noise."""
    exposed = {slot for _, slot in plan.results}
    for node in reversed(plan.nodes):
        if not isinstance(node, Call) or node.place is Place.CLIENTS:
            exposed.update(node.reads)
        elif not _adds_noise(node):
            for flow in node.flows:
                if not exposed.isdisjoint(flow.outputs):
                    exposed.update(flow.sources)
    return exposed
