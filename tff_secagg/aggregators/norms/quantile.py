"""Tracking a quantile of the clients' norms from one secure vote a round.

The server cannot sort norms that it never sees. So it broadcasts an estimate, each
client votes on whether its norm is below that, and the estimate moves until the share
of such votes is the target. `Quantile` is what users give. `Tracker` does the work,
once the defaults for its use are filled in.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import noise, tensors
from tff_secagg.aggregators.compose.tensors import Tensor, Type, Value
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.support import checks
from tff_secagg.support.checks import store

# The estimate stays within this factor of its start, so it recovers in time.
_MAX_DRIFT = 1e12
_FLOAT32 = np.finfo(np.float32)


class Defaults(NamedTuple):
    """TFF's settings for one use of a quantile."""

    initial: float
    rate: float
    multiplier: float = 1.0
    increment: float = 0.0


CLIPPING = Defaults(initial=1.0, rate=0.2)
PRIVATE_CLIPPING = Defaults(initial=0.1, rate=0.2)
ZEROING = Defaults(initial=10.0, rate=math.log(10), multiplier=2.0, increment=1.0)
SUM_BOUND = Defaults(initial=50.0, rate=1.0, multiplier=2.0)


@dataclasses.dataclass(frozen=True)
class Quantile(tff.templates.EstimationProcess):  # type: ignore[misc]
    """A threshold that follows a quantile of the clients' norms (Andrew et al. 2021).

    Each round the clients securely sum the bit ``norm <= C``. With ``b`` the fraction
    of ones, ``C`` becomes ``C * exp(-rate * (b - target))``. The threshold is
    ``multiplier * C + increment``. A client whose norm is NaN does not vote.

    Settings left at None take TFF's default for the use. On its own, or inside TFF's
    factories, it is an ``EstimationProcess`` with the defaults for clipping.

    | Use | ``initial`` | ``rate`` | Threshold |
    |---|---|---|---|
    | zeroing | 10 | ln 10 | 2C + 1 |
    | clipping | 1 | 0.2 | C |
    | private clipping | 0.1 | 0.2 | C |
    | the bound of a sum | 50 | 1 | 2C |

    Args:
        target: The quantile, from 0 to 1.
        initial: The first ``C``. The estimate stays within a factor 10¹² of it.
        rate: How fast ``C`` moves.
        multiplier: What ``C`` is multiplied by to give the threshold.
        increment: What is then added.
        noise: The standard deviation of noise added to the count of ones.
        expected_clients: Divide by this and not by the number of votes.

    Raises:
        InputError: A setting is outside its range.

    Example:
        >>> import tff_secagg as sa
        >>> median = sa.Quantile(0.5, rate=1.0)
        >>> with sa.simulate():
        ...     state = median.initialize()
        ...     for _ in range(10):
        ...         state = median.next(state, [3.0, 4.0, 5.0, 6.0])
        ...     print(4 <= median.report(state) < 5)
        True
    """

    target: float
    _: dataclasses.KW_ONLY
    initial: float | None = None
    rate: float | None = None
    multiplier: float | None = None
    increment: float | None = None
    noise: float | None = None
    expected_clients: float | None = None

    def __post_init__(self) -> None:
        target = checks.within("A Quantile's target", self.target, 0, 1)
        store(self, target=target)
        for name in ("initial", "rate", "multiplier", "expected_clients"):
            if (value := getattr(self, name)) is not None:
                value = checks.positive(f"A Quantile's {name}", value)
                store(self, **{name: value})
        for name in ("increment", "noise"):
            if (value := getattr(self, name)) is not None:
                value = checks.within(f"A Quantile's {name}", value, 0)
                store(self, **{name: value})

    def __getstate__(self) -> dict[str, float | None]:
        return dataclasses.asdict(self)  # Built computations cannot be pickled.

    @functools.cached_property
    def _process(self) -> tff.templates.EstimationProcess:
        tracker = Tracker.of(self, CLIPPING)
        initialize = tff.federated_computation(lambda: tracker.initialize())
        state = initialize.type_signature.result
        norms = tff.FederatedType(np.float32, tff.CLIENTS)
        return tff.templates.EstimationProcess(
            initialize,
            tff.federated_computation(
                lambda state, value: tracker.update(state, value), state, norms
            ),
            tff.federated_computation(lambda state: tracker.report(state), state),
        )

    @property
    def initialize(self) -> tff.Computation:
        """The computation that gives the first state."""
        return self._process.initialize

    @property
    def next(self) -> tff.Computation:
        """The computation from a state and the clients' float32 norms to a state."""
        return self._process.next

    @property
    def report(self) -> tff.Computation:
        """The computation from a state to the threshold."""
        return self._process.report

    @property
    def state_type(self) -> Type:
        """The TFF type of the state."""
        return self._process.state_type


@dataclasses.dataclass(frozen=True)
class Tracker:
    """A quantile with every setting filled in.

    Attributes:
        noisy_sum: Sums votes of -1, 0 or 1 with the noise added by the clients, in
            place of an exact sum with noise added by the server.
        ceiling: The estimate never rises above this.
    """

    target: float
    initial: float
    rate: float
    multiplier: float
    increment: float
    noise: float = 0.0
    expected_clients: float | None = None
    noisy_sum: Callable[[Value], Value] | None = None
    ceiling: float = math.inf

    @classmethod
    def of(cls, quantile: Quantile, defaults: Defaults) -> Tracker:
        given = {k: v for k, v in dataclasses.asdict(quantile).items() if v is not None}
        return cls(**{**defaults._asdict(), **given})

    def initialize(self) -> Value:
        return tensors.at_server(np.float32(self.initial))

    def report(self, state: Value) -> Value:
        if (self.multiplier, self.increment) == (1, 0):
            return state

        def threshold(estimate: Tensor) -> Tensor:
            mapped = float(self.multiplier) * estimate + float(self.increment)
            return tf.clip_by_value(mapped, _FLOAT32.tiny, _FLOAT32.max)

        return tensors.apply(threshold, state)

    def update(self, state: Value, norms: Value) -> Value:
        estimate = tff.federated_broadcast(state)
        if self.noisy_sum is not None:
            margin = self.noisy_sum(tensors.apply(_vote, norms, estimate))
            return tensors.apply(self._moved, state, margin)
        ballots = tensors.apply(self._ballot, norms, estimate)
        maxima = (1, 1)
        if self.expected_clients is not None:
            maxima = (2, 1)
        totals = tff.federated_secure_sum(ballots, maxima)
        return tensors.apply(self._counted, state, totals)

    def _ballot(self, norm: Tensor, estimate: Tensor) -> tuple[Tensor, Tensor]:
        """Return two numbers whose difference is the vote: sums take no negatives.

        No pair within their ranges counts for more than one vote.
        """
        vote = _vote(norm, estimate)
        if self.expected_clients is None:
            return tensors.as_count(vote > 0), tensors.as_count(vote < 0)
        # With a fixed divisor, the sum must not tell how many abstained.
        return vote + 1, tagged(tf.constant(1), Tag.ONE)

    def _counted(self, estimate: Tensor, totals: Tensor) -> Tensor:
        first, second = map(tensors.double, totals)
        margin, voters = first - second, first + second
        if self.noise:
            margin = noise.add_gaussian(margin, 2 * self.noise)
        return tf.where(voters > 0, self._moved(estimate, margin, voters), estimate)

    def _moved(self, estimate: Tensor, margin: Tensor, voters: Tensor = None) -> Tensor:
        """Move the estimate, given the votes for "below" less those for "above"."""
        below = 0.5 + margin / (2 * tensors.double(self.expected_clients or voters))
        least, most = -self.target, 1 - self.target
        if self.noise:
            # Noise cut off unevenly about the target would push the estimate one way.
            most = max(most, -least)
            least = -most
        excess = tf.clip_by_value(below - self.target, least, most)
        moved = tensors.double(estimate) * tf.exp(-self.rate * excess)
        lowest = max(self.initial / _MAX_DRIFT, float(_FLOAT32.tiny))
        highest = min(self.initial * _MAX_DRIFT, self.ceiling, float(_FLOAT32.max))
        return tf.clip_by_value(tf.cast(moved, tf.float32), lowest, highest)


def _vote(norm: Tensor, estimate: Tensor) -> Tensor:
    """Return 1 for a norm up to the estimate, -1 above it, and 0 for NaN."""
    vote = tensors.as_count(norm <= estimate) - tensors.as_count(norm > estimate)
    return tagged(vote, Tag.VOTE)
