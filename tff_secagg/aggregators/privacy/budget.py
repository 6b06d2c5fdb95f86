"""What the private means share: one noise multiplier, split over all they release.

A threshold that follows a quantile releases a noisy count of votes in each round. With
multiplier z for the round, and zᵢ for each release, 1/z² is the sum of the 1/zᵢ². So
the votes take a share of the budget, and the values get the noise that leaves z true.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from tff_secagg.accounting.costs import Costs, PrivacyCost
from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.adapters import UnweightedFactory
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Step,
)
from tff_secagg.aggregators.compose.tensors import Value
from tff_secagg.aggregators.compose.transform import Transforms, transform_steps
from tff_secagg.aggregators.norms import quantile
from tff_secagg.aggregators.norms.quantile import Defaults, Quantile, Tracker
from tff_secagg.aggregators.norms.screen import Screen
from tff_secagg.aggregators.norms.thresholds import (
    OFF,
    Estimated,
    NormRule,
    NormSetting,
    threshold,
)
from tff_secagg.aggregators.privacy.accounting import PrivateAggregator
from tff_secagg.aggregators.privacy.release import Uncounted, gaussian_vote_sum
from tff_secagg.errors import InputError
from tff_secagg.support import checks

MEDIAN = Quantile(0.5)


@dataclasses.dataclass(frozen=True, repr=False)
class PrivateFactory(UnweightedFactory, PrivateAggregator):
    """An unweighted factory with a method ``epsilon``."""

    _cost: PrivacyCost

    def _costs(self) -> Costs:
        return (self._cost,)


@dataclasses.dataclass(frozen=True)
class Budget:
    """The thresholds of a private mean, and the noise that they leave for values."""

    noise_multiplier: float
    expected_clients: float
    clip: NormRule
    zero: NormRule

    @classmethod
    def of(
        cls,
        noise_multiplier: float,
        expected_clients: float,
        clip: NormSetting,
        zero: NormSetting,
    ) -> Budget:
        multiplier = checks.within("noise_multiplier", noise_multiplier, 0)
        clients = checks.within("expected_clients", expected_clients, 1)

        def private_rule(name: str, given: NormSetting, defaults: Defaults) -> NormRule:
            chosen = threshold(name, given, defaults)
            if isinstance(chosen, Estimated):
                raise InputError(
                    f"{name} must be a number or a Quantile: what another estimation "
                    "process releases cannot be accounted for."
                )
            if not (isinstance(given, Quantile) and isinstance(chosen, Tracker)):
                return chosen
            if chosen.expected_clients not in (None, clients):
                raise InputError(
                    f"The Quantile for {name} expects {chosen.expected_clients} "
                    f"clients, but the mean expects {clients}. Leave its setting out."
                )
            noise = chosen.noise
            if given.noise is None and multiplier:
                noise = clients / 20
            return dataclasses.replace(chosen, noise=noise, expected_clients=clients)

        return cls(
            multiplier,
            clients,
            private_rule("clip", clip, quantile.PRIVATE_CLIPPING),
            private_rule("zero", zero, quantile.ZEROING),
        )

    def __post_init__(self) -> None:
        if self.clip == OFF:
            raise InputError(
                "A private mean must clip: give clip a finite number or a Quantile."
            )
        if self.noise_multiplier and self._spent_on_votes() >= 1:
            trackers = self._trackers()
            least = self.noise_multiplier * len(trackers) ** 0.5 / 2
            noises = " and ".join(f"{t.noise:g}" for t in trackers.values())
            example = ", ".join(
                f"{name}=Quantile({t.target:g}, noise={4 * least:g})"
                for name, t in trackers.items()
            )
            raise InputError(
                f"With noise_multiplier={self.noise_multiplier:g}, the adaptive "
                f"threshold would use up the whole budget: the noise on its count is "
                f"{noises} (by default expected_clients / 20), and must be above "
                f"{least:g}. Give {' or '.join(trackers)} a fixed number, add more "
                f"noise, as in {example}, raise expected_clients above "
                f"{20 * least:g}, or lower noise_multiplier."
            )

    def _trackers(self) -> dict[str, Tracker]:
        thresholds = {"clip": self.clip, "zero": self.zero}
        return {name: t for name, t in thresholds.items() if isinstance(t, Tracker)}

    def _spent_on_votes(self) -> float:
        """Return the share of the budget that goes on quantile votes of ±½."""
        share = 0.0
        for tracker in self._trackers().values():
            if tracker.noise:
                share += (self.noise_multiplier / (2 * tracker.noise)) ** 2
            else:
                share += 1  # An exact count uses up any budget.
        return share

    @property
    def value_multiplier(self) -> float:
        if not self.noise_multiplier:
            return 0.0
        return float(self.noise_multiplier / (1 - self._spent_on_votes()) ** 0.5)

    def factory(
        self,
        transform: Transforms,
        noisy_mean: Chain,
        cost: PrivacyCost,
        vote_sum: Callable[[float], Callable[[Value], Value]] = gaussian_vote_sum,
    ) -> PrivateFactory:
        """Put zeroing, clipping and the user's transforms in front of a noisy mean.

        Args:
            transform: The argument of the public function.
            noisy_mean: Its noise is ``value_multiplier`` times the clipping norm.
            cost: What the mean and the quantiles spend together.
            vote_sum: From the noise on a quantile's count to the sum of its votes.
        """

        def with_noisy_votes(rule: NormRule) -> NormRule:
            if not isinstance(rule, Tracker):
                return rule
            return dataclasses.replace(rule, noisy_sum=vote_sum(rule.noise))

        steps: list[Step] = [Uncounted(), _FloatsOnly()]
        if self.zero != OFF:
            steps.append(Screen.zeroing(with_noisy_votes(self.zero)))
        steps.append(Screen.clipping(with_noisy_votes(self.clip)))
        steps += transform_steps(transform)
        return PrivateFactory(noisy_mean.after(*steps), cost)


@dataclasses.dataclass(frozen=True)
class _FloatsOnly:
    """Refuses integer tensors. Norm: unchanged."""

    def build(self, known: Known, rest: Chain) -> Built:
        if any(dtype.is_integer for dtype in tensors.dtypes(known.value_type)):
            raise InputError(
                "A private mean takes floats only, since integers are not clipped, but "
                f"the type is {known.value_type}. Cast them, or leave them out."
            )
        return rest.build(known)
