"""Adds up what a run's computations spend, across aborts and kills."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TypeAlias

import tensorflow_federated as tff

from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Correlated, Costs, Skellam, agree, read, spell
from tff_secagg.aggregators.privacy.accounting import costs_of
from tff_secagg.errors import InputError, RoundAborted, SecAggError
from tff_secagg.experiments.skipped_cohorts import chance_of_skipping
from tff_secagg.experiments.store.folder import RunFolder
from tff_secagg.experiments.store.journal import Row
from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.experiments.stored_correlation import StoredCorrelation
from tff_secagg.plan.audit import Audit, Release
from tff_secagg.runtime.compiled import audit
from tff_secagg.runtime.simulation import (
    LeakWarning,
    Simulation,
    adapted_by,
    current_simulation,
    observed_by,
)

if TYPE_CHECKING:
    _Aggregator: TypeAlias = tff.aggregators.UnweightedAggregationFactory
    Privacy: TypeAlias = _Aggregator | Iterable[_Aggregator]

_SPARE = 1e-3  # The most of δ that may go on rounds skipped for their cohort's size.


class Accountant:
    """Charges each call before it runs, so a kill can only overstate ε.

    Attributes:
        of_a_round: What a round is known to cost before it runs. A ``next`` written in
            Python shows its cost only by its calls, unless ``privacy`` states it.
        sampling_rate: The rate for which amplification is claimed.
        steps: How many rounds have moved the state on.
    """

    def __init__(
        self,
        next_round: object,
        privacy: Privacy | None,
        delta: float,
        sampling_rate: float | None,
        first_version: object = None,
        resumed: Manifest | None = None,
    ) -> None:
        """``first_version`` is the `settings` of a run that began in that version."""
        accounting.check_delta(delta)
        self._stated = privacy is not None
        self.of_a_round: Costs = ()
        if privacy is not None:
            listed = privacy if isinstance(privacy, Iterable) else [privacy]
            self.of_a_round = costs_of(listed)
        self.sampling_rate = sampling_rate
        self.steps = 0
        self._delta = delta
        self._spent = Counter[Costs]()
        self._folder: RunFolder | None = None
        self._counting = True
        self._uncovered: dict[Release, bool] = {}  # Whether each was warned of.
        self._skip_chance = 0.0
        self._stored: dict[str, object] | None = None
        traced = isinstance(next_round, tff.framework.ConcreteComputation)
        today = audit(next_round)._costs if traced else self.of_a_round
        self._correlation = StoredCorrelation(today, resumed)
        self.of_a_round = self._correlation.costs(self.of_a_round)
        if traced:
            audited = audit(self._correlation.adapt(next_round))
            found = audited._costs
            if found and first_version and first_version == self.settings:
                # Such a run could list only some of its noise. All of it is counted.
                self._stored, self._stated = self.settings, False
            self._check(found)
            self.of_a_round = found
            if found:  # What has no ε is refused now, before anything is released.
                rate = sampling_rate if self.amplifies and not self.separation else None
                audited.epsilon(1, delta, sampling_rate=rate)

    @property
    def separation(self) -> tuple[int, int] | None:
        """How far apart a client's rounds must be, and how many it may have."""
        found = [cost for cost in self.of_a_round if isinstance(cost, Correlated)]
        if not found:
            return None
        return (
            max(cost.min_separation for cost in found),
            min(cost.max_participations for cost in found),
        )

    @property
    def settings(self) -> dict[str, object] | None:
        """What tells a resumed run that its noise has changed."""
        if self._stored or not (self.of_a_round and self._counting):
            return self._stored
        # Stored runs hold this Rényi figure, so it stays, though ε is tighter.
        figure = accounting.renyi_epsilon({self.of_a_round: 1}, self._delta)
        known = {"delta": self._delta, "epsilon_of_a_round": f"{figure:.6g}"}
        fixed = [vars(c) for c in self.of_a_round if isinstance(c, Correlated)]
        return {**known, "correlated": fixed} if fixed else dict(known)

    def resume(self, folder: RunFolder) -> None:
        """Keep a stored run's `settings`. Give no ε if its rounds were not counted."""
        stored = folder.manifest()
        before = stored.settings.get("run/privacy") if stored else None
        costs = spell(self.of_a_round)
        if before and before["delta"] == self._delta and folder.counts_only(costs):
            self._stored = before  # Its figure can move with dp-accounting's version.
        if stored and not (stored.settings.get("run/privacy") or self._stated):
            saved = folder.latest_checkpoint()
            history = saved.history if saved else []
            counted = any("epsilon" in row for row in history)
            self._counting = counted or folder.has_ledger()

    def keep_in(self, folder: RunFolder, history: list[Row]) -> None:
        """Take up the count that the folder holds, and keep it there from now on."""
        self._folder = folder
        aborted = int(sum(row["aborted"] for row in history))
        self.steps = len(history) - aborted
        counted = any("epsilon" in row for row in history)
        if self.settings or counted or folder.has_ledger():
            ledger = folder.read_ledger(spell(self.of_a_round), aborted)
            self._spent = Counter({read(cost): n for cost, n in ledger.items()})

    @contextlib.contextmanager
    def round(self, simulation: Simulation) -> Iterator[None]:
        """Charge for the calls made in the block. They count as one cohort's."""
        calls: list[Audit] = []
        before, finished = self._spent.copy(), 0

        def record() -> Costs:
            costs = tuple(cost for call in calls for cost in call._costs)
            spent = before + Counter([costs] if costs and self._counting else [])
            if self._folder is not None and spent != self._spent:
                self._folder.write_ledger({spell(c): n for c, n in spent.items()})
            self._spent = spent
            return costs

        def charge(call: Audit) -> None:
            nonlocal finished
            correlated = any(isinstance(cost, Correlated) for cost in call._costs)
            if correlated and self.separation is None:
                raise InputError(
                    "This process has correlated noise, and its next is not a TFF "
                    "computation. Pass the aggregator as privacy, so that the cohorts "
                    "can keep to its separation."
                )
            if call.secret_state and self._folder is not None:
                self._folder.mark_secret()
            if call._costs and call._uses_cohort_size:
                self._skip_chance = 1.0  # The size shows in every round.
            finished = len(simulation.rounds)
            calls.append(call)
            record()

        try:
            with (
                observed_by(simulation, charge),
                adapted_by(simulation, self._correlation.adapt),
            ):
                yield
        except SecAggError as error:
            # The error may come from elsewhere, after the last call was through.
            running = calls and len(simulation.rounds) == finished
            if running and _released_nothing(error, calls[-1]):
                calls.pop()
                record()
            raise
        else:
            self.steps += 1
            self._check(record())
        finally:
            self._warn(calls)

    def epsilon(self, more_rounds: int = 0) -> float | None:
        """Return ε so far, or after more rounds. It is None if there is no noise."""
        if not (self._counting and (self.of_a_round or self._spent)):
            return None
        lost = max(self._spent.total() - self.steps, 0)
        spent = self._spent + Counter({self.of_a_round: more_rounds})
        delta = self._delta_left(spent) if self.amplifies else None
        if delta is None:
            return accounting.epsilon(spent, self._delta, None, lost)
        return accounting.epsilon(spent, delta, self.sampling_rate, lost)

    def _delta_left(self, spent: Counter[Costs]) -> float | None:
        """Return δ less what skipped rounds take, or None if they take too much."""
        if not self._skip_chance:
            return self._delta
        most = accounting.epsilon(spent, self._delta * (1 - _SPARE), self.sampling_rate)
        # A chance p of such a round adds at most (1 + e^ε)·p to δ.
        taken = spent.total() * self._skip_chance * (1 + math.exp(min(most, 700)))
        return self._delta - taken if taken <= self._delta * _SPARE else None

    def affords(self, more_rounds: int, budget: float | None) -> bool:
        """Tell whether so many more rounds would keep ε within the budget."""
        if budget is None:
            return True
        if not (self.of_a_round and self._counting):
            raise InputError(
                "max_epsilon needs to know what a round costs, but no noise was found. "
                "If the process's next is written in Python, pass privacy too."
            )
        return (self.epsilon(more_rounds) or 0) <= budget

    def check_cohorts(self, population: int, min_clients: int, rounds: int) -> None:
        """Refuse amplification that skipped rounds could undo: they tell of a size."""
        if not self.amplifies or self.sampling_rate in (None, 1):
            return
        simulation = current_simulation()
        assert simulation is not None and self.sampling_rate is not None
        try:
            self._skip_chance = chance_of_skipping(
                simulation.settings, population, self.sampling_rate
            )
        except InputError:
            if self.of_a_round:
                raise
            self._skip_chance = 1.0  # Noise that turns up later is not amplified.
        planned = Counter({self.of_a_round: rounds})
        if self.of_a_round and self._delta_left(planned) is None:
            advice = "Use simulate(min_clients=0)" if min_clients else "Raise the rate"
            raise InputError(
                "At this sampling_rate, a cohort is too small to finish with "
                f"probability {self._skip_chance:.2g}. Skipping its round would give "
                f"that away, which ε does not allow for. {advice}."
            )

    @property
    def amplifies(self) -> bool:
        """Distributed noise guards against the server, which knows each cohort."""
        costs = (cost for costs in (self.of_a_round, *self._spent) for cost in costs)
        distributed = any(isinstance(cost, Skellam) for cost in costs)
        return self.sampling_rate is not None and not distributed

    def _check(self, found: Costs) -> None:
        if self._stated and not (found and agree(found, self.of_a_round)):
            raise InputError(
                f"privacy says that a round has the noise {list(self.of_a_round)}, but "
                f"the process adds {list(found) or 'none'}. Leave privacy out: ε is "
                "read from the process."
            )

    def _warn(self, calls: list[Audit]) -> None:
        """Name what is not covered once there is an ε, be it from another round."""
        for one in (one for call in calls for one in call.uncovered):
            self._uncovered.setdefault(one, False)
        new = [one for one, warned in self._uncovered.items() if not warned]
        if new and (self._spent or any(call._costs for call in calls)):
            self._uncovered.update(dict.fromkeys(new, True))
            listed = "".join(f"\n  {one}" for one in new)
            warnings.warn(
                f"These releases are outside the privacy budget, and ε is not true of "
                f"them, or of what is computed from them:{listed}",
                LeakWarning,
                stacklevel=8,
            )


def _released_nothing(error: SecAggError, call: Audit) -> bool:
    # Of the errors, only RoundAborted speaks for the call's earlier stages too.
    whole = isinstance(error, RoundAborted) or not any(r.stage for r in call.released)
    return whole and not getattr(error, "may_be_known", True)
