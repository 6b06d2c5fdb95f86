"""The public secure sum."""

from __future__ import annotations

from tff_secagg.aggregators.compose.adapters import (
    UnweightedFactory,
)
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Chain,
)
from tff_secagg.aggregators.norms.screen import EnsureFinite
from tff_secagg.aggregators.sums.bounds import Bounds
from tff_secagg.aggregators.sums.encoding import Rounding
from tff_secagg.aggregators.sums.fixed_point import (
    MAX_INTEGER,
    FixedPointSum,
)


@described
def fixed_point_sum(
    bound: Bounds = None,
    *,
    lower: Bounds = None,
    bits: int | None = None,
    rounding: str = "nearest",
    max_integer: int = MAX_INTEGER,
) -> UnweightedFactory:
    """Return a factory for the secure sum of floats and integers.

    Floats are rounded to multiples of a step, of which zero is one. The step is
    ``(upper - lower) / (2**bits - 2)``, and from 22 bits up the next power of two.

    Args:
        bound: Elements above this are clipped, and the client is counted. A number,
            a `Quantile`, an estimation process, or a structure of them like the
            value's. None takes the norm of an enclosing clipping or zeroing factory
            of this package; without one the sum is true to float32, and a value that
            is not finite is an error. An estimate follows each client's largest
            magnitude or, with a ``lower``, its largest element. A single bound covers
            integers only if the value has no floats.
        lower: The lower bound, as a number or a structure of numbers. The default is
            minus ``bound``.
        bits: Bits for each float, from 2 to 75. The default suits the range.
        rounding: "nearest", "stochastic" (unbiased) or "towards_zero".
        max_integer: An integer above this is an error, unless ``bound`` covers it.

    Returns:
        An unweighted factory. It measures ``upper_threshold`` and ``lower_threshold``,
        and counts the clients beyond them in ``upper_clipped_count`` and
        ``lower_clipped_count``. A total that does not fit its dtype fails the round,
        and so does one that was all lost in rounding.

    Raises:
        InputError: A setting is out of range. ``create`` raises it if the bounds do
            not suit the type.

    Example:
        >>> import numpy as np, tff_secagg as sa
        >>> factory = sa.fixed_point_sum(10)
        >>> process = factory.create(np.float32)
        >>> with sa.simulate():
        ...     output = process.next(process.initialize(), [1.5, 2.0, 99.0])
        >>> print(output.result, output.measurements["upper_clipped_count"])
        13.5 1
    """
    total = FixedPointSum(bound, lower, bits, Rounding.named(rounding), max_integer)
    return UnweightedFactory(Chain((EnsureFinite(),), total))
