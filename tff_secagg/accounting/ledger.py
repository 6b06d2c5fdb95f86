"""The record of what a run has released, and the ε that follows from it.

A ledger is an immutable value: each entry gives a new one. It reads and writes no
file, and knows nothing of TFF. `run_experiment` enters a call before that call runs, so
a kill can only overstate ε.

Example:
    >>> from tff_secagg.accounting.costs import Gaussian
    >>> ledger = Ledger(delta=1e-5).with_rounds((Gaussian(5.0),), 3)
    >>> round(ledger.epsilon, 2)
    1.33
    >>> ledger.with_uncovered(["the exact sum of the ages"]).epsilon
    inf
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable

from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Costs

# The most of δ that may be spent on rounds that are skipped for their cohort's size.
_SPARE_DELTA = 1e-3


@dataclasses.dataclass(frozen=True)
class Amplification:
    """A claim of amplification by Poisson sampling.

    Attributes:
        rate: Each client's chance to be in each round.
        skip_chance: A bound on the chance that a round is skipped because its cohort is
            too small, which gives that size away.
    """

    rate: float
    skip_chance: float = 0.0


@dataclasses.dataclass(frozen=True)
class Ledger:
    """What may have been released, whether or not the run kept it.

    Attributes:
        delta: The δ of ε.
        amplification: What is claimed for the sampling of ``rounds``.
        rounds: How many training rounds of each cost there were.
        other_calls: Likewise for calls outside training, such as evaluations. Nothing
            says that their clients are sampled, so they are never amplified.
        steps: How many rounds moved the state on. The others were lost to a kill or an
            abort, which matters to correlated noise.
        uncovered: The releases that no noise covers.
        max_participations: If set, no client is in more of those steps.
    """

    delta: float
    amplification: Amplification | None = None
    rounds: Counter[Costs] = dataclasses.field(default_factory=Counter)
    other_calls: Counter[Costs] = dataclasses.field(default_factory=Counter)
    steps: int = 0
    uncovered: tuple[str, ...] = ()
    max_participations: int | None = None

    def __post_init__(self) -> None:
        accounting.check_delta(self.delta)

    def with_rounds(self, costs: Costs, count: int = 1) -> Ledger:
        """Enter training rounds that have not moved the state on yet."""
        if not costs:
            return self
        return dataclasses.replace(self, rounds=self.rounds + Counter({costs: count}))

    def with_steps(self, count: int = 1) -> Ledger:
        """Note that rounds have moved the state on."""
        return dataclasses.replace(self, steps=self.steps + count)

    def with_other_call(self, costs: Costs) -> Ledger:
        """Enter a call outside training."""
        if not costs:
            return self
        calls = self.other_calls + Counter([costs])
        return dataclasses.replace(self, other_calls=calls)

    def with_uncovered(self, releases: Iterable[str]) -> Ledger:
        """Enter releases that no noise covers."""
        everything = tuple(dict.fromkeys([*self.uncovered, *releases]))
        return dataclasses.replace(self, uncovered=everything)

    @property
    def costs(self) -> Costs:
        """Each kind of noise that has been entered."""
        entries = [*self.rounds, *self.other_calls]
        return tuple(dict.fromkeys(cost for costs in entries for cost in costs))

    @property
    def epsilon(self) -> float:
        """ε for all that was released."""
        if self.uncovered:
            return math.inf
        return self.covered_epsilon

    @property
    def covered_epsilon(self) -> float:
        """ε if nobody saw the uncovered releases, or anything that they reach."""
        return self._bound[0]

    @property
    def is_amplified(self) -> bool:
        """Whether the claim of amplification holds, given the chance of skipping."""
        return self._bound[1]

    @functools.cached_property
    def _bound(self) -> tuple[float, bool]:
        claim = self.amplification
        if claim is None:
            return self._epsilon_at(self.delta, None), False
        taken = 0.0
        if claim.skip_chance:
            most = self._epsilon_at(self.delta * (1 - _SPARE_DELTA), claim.rate)
            # A chance p of such a round adds at most (1 + e^ε)·p to δ.
            chance = self.rounds.total() * claim.skip_chance
            taken = chance * (1 + math.exp(min(most, 700)))
        if taken > self.delta * _SPARE_DELTA:
            return self._epsilon_at(self.delta, None), False
        return self._epsilon_at(self.delta - taken, claim.rate), True

    def _epsilon_at(self, delta: float, rate: float | None) -> float:
        lost = max(self.rounds.total() - self.steps, 0)
        rounds = self.rounds
        if self.max_participations is not None:
            # Only a client's own rounds tell of it, and any lost one may be its own.
            most = self.max_participations + lost
            rounds = Counter({costs: min(n, most) for costs, n in rounds.items()})
        return accounting.epsilon(rounds, delta, rate, lost, self.other_calls)
