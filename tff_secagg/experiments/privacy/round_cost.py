"""What a round of a process is known to cost, before it runs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import tensorflow_federated as tff

from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Correlated, Costs, agree
from tff_secagg.aggregators.privacy.accounting import costs_of
from tff_secagg.errors import InputError
from tff_secagg.experiments.cohorts import Separation
from tff_secagg.experiments.privacy.stored_correlation import StoredCorrelation
from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.experiments.store.upgrades import ONLY_STATED_NOISE
from tff_secagg.plan.audit import Audit
from tff_secagg.runtime.compiled import audit

if TYPE_CHECKING:
    _Aggregator: TypeAlias = tff.aggregators.UnweightedAggregationFactory
    Privacy: TypeAlias = _Aggregator | Iterable[_Aggregator]

SETTING = "run/privacy"


class RoundCost:
    """Reads the cost from a traced ``next``, or else takes it from ``privacy``.

    Attributes:
        costs: Empty if there is no noise, or if it will show only as a ``next`` written
            in Python runs.
        audit: That of a traced ``next``.
        correlation: What a resumed run has to put back into its computations.
        is_stated: Whether ``privacy`` was given.
    """

    def __init__(
        self,
        next_round: tff.Computation | None,
        privacy: Privacy | None,
        delta: float,
        stored: Manifest | None,
    ) -> None:
        accounting.check_delta(delta)
        self.is_stated = privacy is not None
        self._delta = delta
        self._stored = stored.settings.get(SETTING) if stored else None
        self._keeps_stored_setting = False
        self.audit: Audit | None = None
        stated = _stated_costs(privacy)
        if next_round is None:
            self.correlation = StoredCorrelation(stated, stored)
            self.costs = self.correlation.costs(stated)
            return
        self.correlation = StoredCorrelation(audit(next_round)._costs, stored)
        self.audit = audit(self.correlation.adapt(next_round))
        self.costs = self.audit._costs
        stated = self.correlation.costs(stated)
        if stored and stored.notes.get(ONLY_STATED_NOISE) and self.costs and stated:
            # It may have stated only some of its noise. All of it is counted now.
            self._keeps_stored_setting = self._stored == self._setting_for(stated)
        is_checked = self.is_stated and not self._keeps_stored_setting
        if is_checked and not (self.costs and agree(self.costs, stated)):
            raise _disagreement(stated, self.costs)

    @property
    def separation(self) -> Separation | None:
        """What correlated noise demands of the cohorts."""
        found = [cost for cost in self.costs if isinstance(cost, Correlated)]
        if not found:
            return None
        return Separation(
            max(cost.min_separation for cost in found),
            min(cost.max_participations for cost in found),
        )

    def check_round(self, found: Costs) -> None:
        """Raise if a ``next`` written in Python lacked the noise that was stated."""
        if self.audit is not None or not self.is_stated:
            return
        has_it = set(self.costs) <= set(found) or agree(found, self.costs)
        if not (found and has_it):
            raise _disagreement(self.costs, found)

    def setting(self, counted: Iterable[Costs]) -> object:
        """Return what tells a resumed run that its noise has changed.

        ``counted`` are the costs of the stored rounds. If they are today's, the stored
        setting stays, since its figure can move with dp-accounting's version.
        """
        same_delta = self._stored and self._stored["delta"] == self._delta
        if self._keeps_stored_setting or (same_delta and list(counted) == [self.costs]):
            return self._stored
        if not self.costs:
            return None
        return self._setting_for(self.costs)

    def _setting_for(self, costs: Costs) -> dict[str, object]:
        # Stored runs hold this Rényi figure, so it stays, though ε is tighter.
        figure = accounting.renyi_epsilon({costs: 1}, self._delta)
        setting: dict[str, object] = {
            "delta": self._delta,
            "epsilon_of_a_round": f"{figure:.6g}",
        }
        if correlated := [vars(c) for c in costs if isinstance(c, Correlated)]:
            setting["correlated"] = correlated
        return setting


def _stated_costs(privacy: Privacy | None) -> Costs:
    if privacy is None:
        return ()
    if isinstance(privacy, Iterable):
        return costs_of(privacy)
    return costs_of([privacy])


def _disagreement(stated: Costs, found: Costs) -> InputError:
    return InputError(
        f"privacy says that a round has the noise {list(stated)}, but the process adds "
        f"{list(found) or 'none'}. Leave privacy out: ε is read from the process."
    )
