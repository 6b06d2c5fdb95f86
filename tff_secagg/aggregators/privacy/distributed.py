"""Distributed differential privacy: the clients add the noise before the sum."""

from __future__ import annotations

import functools
import math

from tff_secagg.accounting.costs import Skellam
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import Chain
from tff_secagg.aggregators.compose.transform import Transforms
from tff_secagg.aggregators.modular.ring import MAX_BITS, wire_bits_or_none
from tff_secagg.aggregators.norms.thresholds import NormSetting
from tff_secagg.aggregators.privacy import skellam
from tff_secagg.aggregators.privacy.budget import MEDIAN, Budget, PrivateFactory
from tff_secagg.aggregators.privacy.noisy_ring import NoisyRingMean
from tff_secagg.aggregators.privacy.skellam import Turnout
from tff_secagg.support import checks

_BITS = 20


@described
def distributed_private_mean(
    noise_multiplier: float,
    expected_clients: float,
    *,
    min_clients: int | None = None,
    corrupt_clients: int = 0,
    max_clients: int | None = None,
    clip: NormSetting = MEDIAN,
    zero: NormSetting = None,
    bits: int = _BITS,
    wire_bits: float | None = None,
    transform: Transforms = None,
) -> PrivateFactory:
    """Return an unweighted factory for a mean that is private even from the server.

    Each client clips, rotates and rounds its value and adds Skellam noise, and the sum
    is taken modulo ``2**bits``. The step of the rounding follows the last noisy sum.

    Args:
        noise_multiplier: Noise over sensitivity, for the whole round, from the fewest
            honest contributors allowed.
        expected_clients: What the sum is divided by, however many contributed.
        min_clients: With fewer contributors the round aborts before anything is
            unmasked. By default ``expected_clients``, which allows no dropout.
        corrupt_clients: How many contributors may add no noise, or reveal theirs. An
            `Attack` by more clients is refused.
        max_clients: With more contributors the round fails. By default it is twice
            ``expected_clients``.
        clip: The L2 clipping norm: a number or a `Quantile`.
        zero: The L∞ zeroing norm: None, a number or a `Quantile`.
        bits: The width of the ring, from 2 to 32: the bits sent for each value.
        wire_bits: Instead of ``bits``, as for `robust_mean`. If that is too narrow
            for a ring, only a part of each value is sent.
        transform: A `Transform`, or a list of them, to run after the clipping. The
            noise is added to what it returns.

    Returns:
        An unweighted factory that is a `PrivateAggregator` too. It takes floats only.
        Its measurements are the thresholds, ``noise_stddev``, which is the standard
        deviation of the noise in each element of the result, and ``expected_error``
        and ``wrapped`` as for `robust_mean`.

    Raises:
        InputError: A setting is out of range, nothing is clipped, or the quantiles'
            votes would use up the whole budget.

    Example:
        >>> import tff_secagg as sa
        >>> sa.distributed_private_mean(1.0, 20, min_clients=15, clip=1.0)
        distributed_private_mean(1.0, 20, min_clients=15, clip=1.0)
    """
    budget = Budget.of(noise_multiplier, expected_clients, clip, zero)
    expected = budget.expected_clients
    if min_clients is None:
        min_clients = math.floor(expected)
    if max_clients is None:
        max_clients = math.ceil(2 * expected)
    fewest = checks.whole_number("min_clients", min_clients, 1, int(expected))
    corrupt = checks.whole_number("corrupt_clients", corrupt_clients, 0, fewest - 1)
    most = checks.whole_number("max_clients", max_clients, math.ceil(expected))
    turnout = Turnout(fewest, fewest - corrupt, most)

    noisy_mean = NoisyRingMean(
        budget.value_multiplier,
        expected,
        turnout,
        wire_bits_or_none(wire_bits, bits=bits != _BITS),
        checks.whole_number("bits", bits, 2, MAX_BITS),
    )
    cost = Skellam(float(budget.noise_multiplier))
    vote_sum = functools.partial(skellam.vote_sum, turnout)
    return budget.factory(transform, Chain((), noisy_mean), cost, vote_sum)
