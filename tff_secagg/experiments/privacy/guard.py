"""Sees every call of a run, and charges or refuses it before it runs."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Collection, Iterator

import tensorflow_federated as tff

from tff_secagg.accounting.costs import Correlated, Costs
from tff_secagg.accounting.ledger import Ledger
from tff_secagg.errors import InputError, LeakError, RoundAborted, SecAggError
from tff_secagg.experiments.privacy import columns
from tff_secagg.experiments.privacy.noise_buffers import NoiseBuffers
from tff_secagg.experiments.privacy.round_cost import RoundCost
from tff_secagg.experiments.privacy.statement import (
    PrivacyStatement,
    Scope,
    statement_of,
)
from tff_secagg.experiments.store.journal import Row
from tff_secagg.plan.audit import Audit
from tff_secagg.protocols import Plaintext
from tff_secagg.runtime.round_context import ObservedCall

_IN_ANOTHER_THREAD = "sums in another thread, before the run added noise"


class BudgetSpent(SecAggError):
    """A call did not run, since it would have taken ε past ``max_epsilon``."""


@dataclasses.dataclass(eq=False)
class PrivacyGuard:
    """The observer of a run's calls. A run without noise passes through it untouched.

    Attributes:
        cost: What a round is known to cost.
        scope: What the statement says beside the ledger.
        settled: The ledger, without the round that is running.
        secret_columns: Those that ε does not cover.
        allow_uncovered: Let releases without noise make ε infinite, and not an error.
        budget: The most that the covered releases may spend.
        keeps_client_state: The run keeps what ``next`` gives back to clients secret.
        counting: False for a stored run whose earlier noise was never counted.
        has_secret_state: Whether some state would undo some noise.
        on_change: Called after each new entry, and so before its call runs.
    """

    cost: RoundCost
    scope: Scope
    settled: Ledger
    secret_columns: Collection[str]
    allow_uncovered: bool
    budget: float | None
    keeps_client_state: bool = False
    counting: bool = True
    has_secret_state: bool = False
    on_change: Callable[[], None] = lambda: None
    buffers: NoiseBuffers = dataclasses.field(default_factory=NoiseBuffers)
    _round: list[Costs] | None = None  # The calls so far, during a training round.
    _on_public_data: bool = False
    _lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)

    @property
    def ledger(self) -> Ledger:
        return self.settled.with_rounds(self._round_costs())

    @property
    def is_private(self) -> bool:
        """Whether the run has an ε."""
        return self.counting and bool(self.cost.costs or self.ledger.costs)

    def statement(self) -> PrivacyStatement | None:
        if not self.is_private:
            return None
        return statement_of(self.ledger, self.scope, self.cost.costs)

    def published(self, row: Row) -> Row:
        """Return what may be shown of a round's row."""
        if not self.is_private:
            return row
        uncovered = bool(self.settled.uncovered)
        return columns.published(row, self.secret_columns, uncovered=uncovered)

    def check_before_start(self) -> None:
        """Refuse now what a traced ``next`` would show in the first round."""
        if self.cost.audit is not None:
            self.has_secret_state = bool(self.cost.audit.secret_state)
            uncovered = _uncovered(self.cost.audit, self.keeps_client_state)
            self.settled = self.settled.with_uncovered(uncovered)
        self._refuse_uncovered(self.settled, noised=self.is_private)
        self.affords(0)

    def affords(self, rounds: int) -> bool:
        """Tell whether so many more rounds would keep ε within the budget."""
        if self.budget is None:
            return True
        if not (self.cost.costs and self.counting):
            raise InputError(
                "max_epsilon needs to know what a round costs, but no noise was found. "
                "If the process's next is written in Python, pass privacy too."
            )
        planned = self.ledger.with_rounds(self.cost.costs, rounds).with_steps(rounds)
        return planned.covered_epsilon <= self.budget

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Count the calls in the block as one round, which moves on unless it fails."""
        self._round = []
        self.buffers.begin_round()
        try:
            yield
            self.cost.check_round(self._round_costs())
            self.settled = self.settled.with_steps()
        finally:
            self.settled, self._round = self.ledger, None
        self.on_change()

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Allow exact sums in the block, if the user has declared their data public."""
        self._on_public_data = self.scope.public is not None
        try:
            yield
        finally:
            self._on_public_data = False

    def adapt(self, computation: tff.Computation) -> tff.Computation:
        return self.cost.correlation.adapt(computation)

    @contextlib.contextmanager
    def observe(self, call: ObservedCall) -> Iterator[None]:
        """Charge a call, run it, and take the charge back if it released nothing."""
        costs = call.audit._costs
        correlated = [cost for cost in costs if isinstance(cost, Correlated)]
        if correlated:
            self._check_correlated(correlated)
            self.buffers.check_taken(call)
        with self._lock:
            self._charge(call)
        try:
            yield
        except SecAggError as error:
            with self._lock:
                if costs in (self._round or ()) and _released_nothing(
                    error, call.audit
                ):
                    assert self._round is not None
                    self._round.remove(costs)
                    self.on_change()
            raise
        if correlated:
            self.buffers.note_returned(call)

    def observe_stray(
        self, call: ObservedCall
    ) -> contextlib.AbstractContextManager[None]:
        """A private run takes such a call for its own, since it may be.

        Any other run lets it pass, and only remembers it in case noise comes later.
        """
        if self.is_private:
            return self.observe(call)
        if call.audit.released or call.audit.leaks:
            with self._lock:
                self.settled = self.settled.with_uncovered([_IN_ANOTHER_THREAD])
        return contextlib.nullcontext()

    def _charge(self, call: ObservedCall) -> None:
        costs, settled = call.audit._costs, self.settled
        if not self._on_public_data:
            kept = self.keeps_client_state and self._round is not None
            settled = settled.with_uncovered(_uncovered(call.audit, kept))
        self._refuse_uncovered(settled, noised=self.is_private or bool(costs))
        if self._round is None:
            settled = planned = settled.with_other_call(costs)
        else:
            planned = settled.with_rounds(self._round_costs() + costs).with_steps()
        if costs and self.budget is not None and planned.covered_epsilon > self.budget:
            raise BudgetSpent(f"This call would take ε past {self.budget:g}.")
        self.settled = settled
        if costs and self._round is not None:
            self._round.append(costs)
        if costs and isinstance(call.settings.protocol, Plaintext):
            self.scope = dataclasses.replace(self.scope, hides_uploads=False)
        self.has_secret_state |= bool(call.audit.secret_state)
        self.on_change()

    def _refuse_uncovered(self, ledger: Ledger, *, noised: bool) -> None:
        if self.allow_uncovered or not (noised and self.counting and ledger.uncovered):
            return
        listed = "".join(f"\n  {release}" for release in ledger.uncovered)
        raise LeakError(
            f"This run adds noise, but no noise covers these releases:{listed}\n"
            "So it has no finite ε. Aggregate them with private_mean, private_metrics "
            "or no_metrics. If they are evaluate's, on clients that need no "
            "protection, say which with public=. To run it with an infinite ε, give "
            "allow_uncovered=True. Calls in other threads count as the run's own."
        )

    def _check_correlated(self, found: Collection[Correlated]) -> None:
        if self._round is None:
            raise InputError(
                "Correlated noise needs a client's rounds to lie apart, which only "
                "holds for the calls of next. Use private_mean in evaluate."
            )
        if not set(found) <= set(self.cost.costs):
            raise InputError(
                "This process has correlated noise, and its next is not a TFF "
                "computation. Pass the aggregator as privacy, so that the cohorts can "
                "keep to its separation."
            )

    def _round_costs(self) -> Costs:
        return tuple(cost for costs in self._round or () for cost in costs)


def _uncovered(audit: Audit, client_state_is_kept: bool) -> list[str]:
    releases = audit.uncovered
    if not client_state_is_kept:  # It is then in what the run stores and returns.
        releases += audit.client_state
    return list(map(str, releases))


def _released_nothing(error: SecAggError, call: Audit) -> bool:
    # Of the errors, only RoundAborted speaks for the call's earlier stages too.
    whole = isinstance(error, RoundAborted) or not any(r.stage for r in call.released)
    return whole and not getattr(error, "may_be_known", True)
