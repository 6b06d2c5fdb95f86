"""Central differential privacy: the server adds Gaussian noise to the secure sum."""

from __future__ import annotations

from tff_secagg.accounting.costs import Gaussian
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Chain,
)
from tff_secagg.aggregators.compose.transform import Transforms
from tff_secagg.aggregators.modular.ring import wire_bits_or_none
from tff_secagg.aggregators.norms.thresholds import NormSetting
from tff_secagg.aggregators.privacy.budget import MEDIAN, Budget, PrivateFactory
from tff_secagg.aggregators.privacy.noisy_ring import NoisyRingMean
from tff_secagg.aggregators.privacy.release import NoisyRelease
from tff_secagg.aggregators.sums.norm_bounded import NormBoundedSum

_BITS = 32


@described
def private_mean(
    noise_multiplier: float,
    expected_clients: float,
    *,
    clip: NormSetting = MEDIAN,
    zero: NormSetting = None,
    bits: int = _BITS,
    wire_bits: float | None = None,
    transform: Transforms = None,
) -> PrivateFactory:
    """Return an unweighted factory for a mean with Gaussian noise from the server.

    The server is trusted with the exact sum; the guarantee covers the result, the
    state and the measurements.

    Args:
        noise_multiplier: Noise over sensitivity, for the whole round. Quantiles take a
            share of this budget, and the values then get somewhat more noise.
        expected_clients: What the sum is divided by, however many contributed.
        clip: The L2 clipping norm: a number or a `Quantile`.
        zero: The L∞ zeroing norm: None, a number or a `Quantile`.
        bits: Bits for each float. At most 44 are used, and at most 26 under a protocol
            that verifies the norm.
        wire_bits: Instead of ``bits``, as for `robust_mean`. ε stays the same, and the
            measurements gain ``expected_error`` and ``wrapped``.
        transform: A `Transform`, or a list of them, to run after the clipping. The
            noise is added to what it returns.

    Returns:
        An unweighted factory that is a `PrivateAggregator` too. It takes floats only.
        Its measurements are the thresholds and ``noise_stddev``, the standard
        deviation of the noise in each element of the result.

    Raises:
        InputError: A setting is out of range, nothing is clipped, or the quantiles'
            votes would use up the whole budget.

    Example:
        >>> import tff_secagg as sa
        >>> mean = sa.private_mean(1.0, expected_clients=100)
        >>> mean.epsilon(rounds=1, delta=1e-5) < mean.epsilon(rounds=10, delta=1e-5)
        True
    """
    budget = Budget.of(noise_multiplier, expected_clients, clip, zero)
    multiplier, expected = budget.value_multiplier, budget.expected_clients
    wire_bits = wire_bits_or_none(wire_bits, bits=bits != _BITS)
    if wire_bits is None:
        release = NoisyRelease(Gaussian(multiplier), expected)
        noisy_mean = Chain((release,), NormBoundedSum(bits))
    else:
        noisy_mean = Chain((), NoisyRingMean(multiplier, expected, None, wire_bits))
    cost = Gaussian(float(budget.noise_multiplier))
    return budget.factory(transform, noisy_mean, cost)
