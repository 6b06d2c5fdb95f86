"""How a mechanism tells the plan what it protects, and at what cost."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import tensorflow_federated as tff

from tff_secagg.accounting import costs
from tff_secagg.accounting.costs import Gaussian, PrivacyCost
from tff_secagg.aggregators.compose import noise, tensors
from tff_secagg.aggregators.compose.parts import Known, Part, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Tensor, Value
from tff_secagg.bridge.mark_types import Bounded, Noised, Tag
from tff_secagg.bridge.marks import marked, tagged


def noised(value: Value, *spent: PrivacyCost) -> Value:
    """Return ``value``, declared to have the noise that these costs stand for."""
    return marked(value, Noised(costs.to_text(spent)))


@dataclasses.dataclass(frozen=True)
class BoundedSum:
    """A sum whose inputs are within the sensitivity that its noise is sized for."""

    inner: Part

    def build(self, known: Known) -> Step:
        inner = self.inner.build(known)

        def next_fn(state: Value, pending: Pending) -> Output:
            value = marked(pending.value, Bounded())
            return inner.next(state, dataclasses.replace(pending, value=value))

        return Step(inner.initialize, next_fn)


def gaussian_vote_sum(count_stddev: float) -> Callable[[Value], Value]:
    """Return a function that sums votes of -1, 0 or 1, with noise from the server."""
    multiplier = 2 * float(count_stddev)

    def ballot(vote: Tensor) -> tuple[Tensor, Tensor]:
        # A sum takes no negative numbers. The tag keeps a cheater from voting twice.
        return vote + 1, tagged(1 + 0 * vote, Tag.ONE)

    def lead(totals: Tensor) -> Tensor:
        return noise.add_gaussian(tensors.double(totals[0] - totals[1]), multiplier)

    def noisy_sum(votes: Value) -> Value:
        ballots = tensors.apply(ballot, marked(votes, Bounded()))
        totals = tff.federated_secure_sum(ballots, (2, 1))
        return noised(tensors.apply(lead, totals), Gaussian(multiplier))

    return noisy_sum
