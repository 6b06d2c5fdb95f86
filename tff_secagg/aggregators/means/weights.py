"""What a mean does with each client's weight.

A weight is encoded as an integer too, so it needs a cap and has a finite resolution. A
client caps and rounds its own weight, and flags what was odd about it. From the secure
counts of those flags, the server refuses a round whose mean would silently be wrong.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict

import numpy as np
import tensorflow as tf

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.chain import Known, Precision
from tff_secagg.aggregators.compose.tensors import Struct, Tensor, double
from tff_secagg.aggregators.sums.fixed_point import MAX_WEIGHT, weight_bits
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.errors import InputError

_SMALL_WEIGHT = 0.00999999  # Just under 0.01, so that float32(0.01) is not small.
_INVALID_WEIGHT = InputError("The weight of a client is negative, NaN or infinite.")
_BEYOND_MAX_WEIGHT = InputError(
    "The weight of a client is above its max_weight, so the result would be "
    "wrong. Give the mean a larger max_weight, or scale the weights down."
)
_TOO_SMALL = InputError(
    "The weights are too small beside their max_weight, and would be lost in "
    "rounding. Give the mean a max_weight close to the largest real weight."
)


@dataclasses.dataclass(frozen=True)
class WeightRules:
    """The limits on weights, which follow from the precision of the sums.

    Attributes:
        cap: Larger weights count as this.
        may_cap: The user asked for that. Otherwise it is an error.
        small: A weight under this is counted in ``small_weight_count``.
        least_mean: A mean weight under this is an error.
        step: Weights are rounded to multiples of this.
    """

    cap: float
    may_cap: bool
    small: float
    least_mean: float | None = None
    step: float | None = None

    @classmethod
    def of(
        cls, cap: float, precision: Precision, *, may_cap: bool, default_sum: bool
    ) -> WeightRules:
        """Return the rules, given the precision of the values' sum.

        ``default_sum`` says that the weights go through the mean's own fixed-point sum.
        """
        if precision.least_weight is not None:
            least = cap * precision.least_weight
            return cls(cap, may_cap, small=least, least_mean=least)
        small = _small_weight(cap, precision)
        if precision.true_to_float32 or not default_sum:
            return cls(cap, may_cap, small)
        # Numerator and denominator must use the very same weight, so it is rounded
        # beforehand to what its own sum carries exactly.
        _, exponent = np.frexp(cap)
        step = 2.0 ** (int(exponent) - 23 - weight_bits(cap))
        least_mean = _SMALL_WEIGHT * cap / 2 ** weight_bits(cap)
        return cls(cap, may_cap, small, least_mean, step)

    def weigh(self, terms: Struct, known: Known) -> OrderedDict[str, object]:
        """Return a client's terms with a usable weight, that weight, and flags."""
        valid = tf.math.is_finite(terms.weight) & (terms.weight >= 0)
        kept = terms.kept & valid & (terms.weight > 0)
        weight = tf.where(kept, terms.weight, double(0))
        flags = OrderedDict(
            client_count=kept,
            capped_weight_count=weight > self.cap,
            invalid_weight_count=~valid,
            small_weight_count=kept & (weight < self.small),
        )
        weight = tf.minimum(weight, double(self.cap))
        if self.step is not None:
            most = double(self.cap // self.step)
            weight = tf.minimum(tf.math.rint(weight / self.step), most) * self.step
        if known.tag:
            weight = tagged(weight, Tag.WEIGHT)
        scale = terms.scale * double(kept)
        return OrderedDict(
            terms=OrderedDict(scale=scale, weight=weight, kept=kept),
            weight=weight,
            flags=chain.as_counts(flags),
        )

    def checked(self, total: Tensor, counts: Struct, known: Known) -> Tensor:
        """Return the total weight, or refuse weights that would change the mean."""
        if not known.counts:
            return total
        weighted = known.weight_type is not None
        if weighted and known.exact:
            invalid = counts.invalid_weight_count > 0
            total = tensors.refused_if(invalid, _INVALID_WEIGHT, total)
        if weighted and not self.may_cap:
            capped = counts.capped_weight_count > 0
            total = tensors.refused_if(capped, _BEYOND_MAX_WEIGHT, total)
        if self.least_mean is not None:
            light = double(total) < self.least_mean * double(counts.client_count)
            total = tensors.refused_if(light, _TOO_SMALL, total)
        return total


def count_once(terms: Struct) -> OrderedDict[str, object]:
    """Like `WeightRules.weigh`, for a mean in which each kept client weighs 1."""
    one = tensors.as_count(terms.kept)
    return OrderedDict(
        terms=terms, weight=one, flags=chain.as_counts({"client_count": one})
    )


def check_bits_suit_any_weight(precision: Precision) -> None:
    """Refuse few bits in a weighted mean that has no ``max_weight``."""
    bits = precision.bits
    # With eight bits to spare, a weight of 1 is still within 1% of the range.
    if bits and precision.bits_are_given and 2 ** (bits - 8) < MAX_WEIGHT:
        raise InputError(
            f"bits={bits} would be spread over weights of up to {MAX_WEIGHT:,}, "
            "and round ordinary clients to zero. Give max_weight, the largest "
            "real weight, or weighted=False."
        )


def _small_weight(cap: float, precision: Precision) -> float:
    """Return the weight below which the error may pass 1e-4 of the bound."""
    bits = 22 + weight_bits(cap)
    if precision.bits is not None and (
        precision.true_to_float32 or precision.bits < bits
    ):
        bits = precision.bits
    # With few bits no weight is that accurate, so count only those under cap / 16.
    return cap * min(_SMALL_WEIGHT * 2.0 ** (22 - bits), 1 / 16)
