"""The server's side of a fixed-point sum: the total, or an error that says why not."""

from __future__ import annotations

from collections import OrderedDict

import tensorflow_federated as tff

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.tensors import Struct, Tensor
from tff_secagg.aggregators.sums import encoding
from tff_secagg.aggregators.sums.bounds import Range
from tff_secagg.aggregators.sums.layout import Code, Layout
from tff_secagg.errors import InputError

_BEYOND = {
    "out_of_range": InputError(
        "The value of a client is outside the range that bound sets, so the result "
        "would be wrong. Give a wider bound, or a smaller lower."
    ),
    "too_large": InputError(
        "The value of a client is too large to be summed without a bound: the limit "
        "is 2.7e11 with weights, and 1.1e18 without. Give bound."
    ),
    "beyond_max_integer": InputError(
        "An integer of a client is beyond max_integer, which is 2**40 by default."
    ),
}
_TOO_SMALL = InputError(
    "The values are too small beside their range, so they would be lost in rounding. "
    "Give a bound, clip or zero close to the real values, and likewise max_weight."
)
_TOO_FEW_BITS = InputError(
    "Everything was rounded to zero, since the values are smaller than a step. Give "
    "more bits, stochastic rounding, or a smaller bound, clip or max_weight."
)


def decode(layout: Layout, totals: Struct, limits: Struct, faults: Struct) -> object:
    """Return the sum and the bounds that were used."""
    limits = tensors.leaves(limits)
    clients, *integers = tensors.leaves(totals)
    fault_counts = dict(tff.structure.iter_elements(faults))
    for fault, error in _BEYOND.items():
        if fault in fault_counts:
            clients = tensors.refused_if(fault_counts[fault] > 0, error, clients)

    codes = layout.codes(limits)
    sums = _sums(layout, codes, integers, clients)
    if "too_small" in fault_counts:
        # Small values do no harm beside large ones, so the total must be small too.
        small = layout.peak_in_steps(sums, codes) < layout.fewest_steps
        error = _TOO_FEW_BITS if layout.precision.bits_are_given else _TOO_SMALL
        sums = tensors.refused_if(small & (fault_counts["too_small"] > 0), error, sums)

    value_type = layout.known.value_type
    if layout.known.wide:
        sums = list(map(tensors.double, sums))
    else:
        sums = list(map(encoding.narrow_total, sums, tensors.dtypes(value_type)))
    lower, upper = _thresholds(layout, limits)
    return OrderedDict(total=tensors.pack(value_type, sums), upper=upper, lower=lower)


def _sums(
    layout: Layout, codes: list[Code], integers: list[Tensor], clients: Tensor
) -> list[Tensor]:
    if layout.is_uniform:
        return tensors.elementwise(lambda t: codes[0].decode([t], clients), integers)
    remaining, sums = iter(integers), []
    for code, leaf in zip(codes, layout.leaves, strict=True):
        digits = [next(remaining) for _ in layout.maxima_of(*leaf)]
        sums.append(code.decode(digits, clients))
    return sums


def _thresholds(layout: Layout, limits: list[Tensor]) -> tuple[object, object]:
    """Return the lower and upper bounds, arranged as the user gave them."""
    if layout.bounds_per_tensor:
        ends = [range_.ends(limits) for range_ in layout.ranges]
        return (
            tensors.pack(layout.known.value_type, [lower for lower, _ in ends]),
            tensors.pack(layout.known.value_type, [upper for _, upper in ends]),
        )
    # A single bound is that of the floats, if there are any.
    floats = [range_ for dtype, range_ in layout.leaves if dtype.is_floating]
    candidates = floats or layout.ranges or [Range(0)]
    return candidates[0].ends(limits)
