"""DP-FTRL: the server's noise cancels in part from one round to the next.

The server keeps a few buffers of past noise, each decaying at its own rate. A round's
noise is a fresh draw less a weighted sum of the buffers. Otherwise the chain is that of
`private_mean`.
"""

from __future__ import annotations

import dataclasses

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting import toeplitz
from tff_secagg.accounting.costs import Correlated
from tff_secagg.aggregators.compose import chain, noise, tensors
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.aggregators.compose.transform import Transforms
from tff_secagg.aggregators.privacy.budget import Budget, PrivateFactory
from tff_secagg.aggregators.privacy.release import NoisyRelease
from tff_secagg.aggregators.sums.norm_bounded import NormBoundedSum
from tff_secagg.bridge.mark_types import SecretState
from tff_secagg.bridge.marks import marked
from tff_secagg.errors import InputError
from tff_secagg.support import checks

# The name of the constant with the decays and scales, which a resumed run may replace.
CORRELATION = "tff_secagg_correlation"


@described
def correlated_private_mean(
    noise_multiplier: float,
    expected_clients: float,
    *,
    clip: float,
    min_separation: int,
    max_participations: int,
    rounds: int | None = None,
    transform: Transforms = None,
) -> PrivateFactory:
    """Return an unweighted factory for a mean with noise correlated between rounds.

    This is DP-FTRL with BLT noise (McMahan, Xu and Zhang 2024). Later rounds take back
    much of the earlier noise, so less gathers in the model, and no sampling is needed.
    The server is trusted with the exact sum. **The state holds the noise, and must
    stay secret.** `run_experiment` keeps to the separation and the participations; in
    a loop of your own, ε holds only if you do, and if each state is used once.

    Args:
        noise_multiplier: Each round's fresh noise over the clipping norm.
        expected_clients: What the sum is divided by, however many contributed.
        clip: The L2 clipping norm, a fixed number.
        min_separation: A client's rounds are at least this far apart; 1 allows
            consecutive ones.
        max_participations: The most rounds that a client is in.
        rounds: Fit the correlation to a run of this length, at most 1,000,000. By
            default it is a published one, for separations of hundreds of rounds.
        transform: A `Transform`, or a list of them, to run after the clipping. The
            noise is added to what it returns.

    Returns:
        An unweighted factory that is a `PrivateAggregator` too. It takes floats of
        known shapes. Its measurements are ``clipping_norm`` and ``noise_stddev``, the
        standard deviation of the fresh noise in each element of the result.

    Raises:
        InputError: A setting is out of range.

    Example:
        >>> import tff_secagg as sa
        >>> mean = sa.correlated_private_mean(
        ...     1.0, 100, clip=1.0, min_separation=50, max_participations=2
        ... )
        >>> round(mean.epsilon(rounds=100, delta=1e-5), 2)
        13.33
    """
    budget = Budget.of(
        noise_multiplier, expected_clients, checks.positive("clip", clip), None
    )
    pattern = (
        checks.whole_number("min_separation", min_separation, 1),
        checks.whole_number("max_participations", max_participations, 1),
    )
    buffers = toeplitz.PUBLISHED
    if rounds is not None:
        buffers = toeplitz.fitted(checks.whole_number("rounds", rounds, 1), *pattern)
    cost = Correlated(float(budget.noise_multiplier), *buffers, *pattern)
    steps = _CorrelatedNoise(cost), NoisyRelease(cost, budget.expected_clients)
    return budget.factory(transform, Chain(steps, NormBoundedSum(32)), cost)


def correlate(fresh: Tensor, buffers: Tensor, cost: Correlated) -> list[Tensor]:
    """Return this round's entry of C⁻¹z, and the next buffers."""
    shape = [-1, *[1] * (buffers.shape.rank - 1)]
    numbers = tf.constant([cost.decays, cost.scales], tf.float64, name=CORRELATION)
    decays, scales = (tf.reshape(row, shape) for row in tf.unstack(numbers))
    draw = fresh - tf.reduce_sum(scales * buffers, axis=0)
    return [draw, tf.ensure_shape(decays * buffers + draw, buffers.shape)]


@dataclasses.dataclass(frozen=True)
class _CorrelatedNoise:
    """Draws the noise for the `NoisyRelease` that follows. Norm: unchanged."""

    cost: Correlated

    def build(self, known: Known, rest: Chain) -> Built:
        shapes = tensors.shapes(known.value_type)
        if not all(shape.is_fully_defined() for shape in shapes):
            raise InputError(
                "Correlated noise is kept from round to round, so every shape must be "
                f"known, but the type is {known.value_type}."
            )
        inner = rest.build(known)

        def no_noise() -> list[Tensor]:
            count = len(self.cost.decays)
            return [tf.zeros([count, *shape], tf.float64) for shape in shapes]

        def initialize() -> Value:
            buffers = tff.federated_eval(
                tff.tensorflow.computation(no_noise), tff.SERVER
            )
            return chain.zip_at_server({"sum": inner.initialize(), "noise": buffers})

        def draw(buffers: Struct) -> object:
            pairs = [correlate(noise.gaussian(b[0]), b, self.cost) for b in buffers]
            return [drawn for drawn, _ in pairs], [updated for _, updated in pairs]

        def next_fn(state: Value, pending: Pending) -> Output:
            draws, buffers = tensors.apply(draw, state["noise"])
            output = inner.next(state["sum"], dataclasses.replace(pending, noise=draws))
            kept = {"sum": output.state, "noise": marked(buffers, SecretState())}
            return Output(chain.zip_at_server(kept), output.result, output.measurements)

        return Built(initialize, next_fn)
