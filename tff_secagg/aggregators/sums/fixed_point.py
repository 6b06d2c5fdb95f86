"""The secure sum of float and integer structures, in fixed point.

`FixedPointSum` holds the user's settings, chooses the number of bits, and writes the
federated computation. Three files do the tensor work: `layout.py` says which integers
stand for each tensor, `encoder.py` is the client's side, and `decoder.py` the server's.
"""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.chain import (
    Built,
    Known,
    Pending,
    Precision,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Output, Value
from tff_secagg.aggregators.norms.thresholds import NormRule
from tff_secagg.aggregators.sums import bounds, encoding
from tff_secagg.aggregators.sums.bounds import Bounds, Range
from tff_secagg.aggregators.sums.decoder import decode
from tff_secagg.aggregators.sums.encoder import encode
from tff_secagg.aggregators.sums.encoding import (
    MAX_BITS,
    Rounding,
)
from tff_secagg.aggregators.sums.layout import Layout
from tff_secagg.errors import InputError
from tff_secagg.support import checks
from tff_secagg.support.checks import store

MAX_INTEGER = 2**40
MAX_WEIGHT = 2**20  # Unless a mean is given one, or is precise.
PRECISE_MAX_WEIGHT = 2**38


class _PreciseCode(NamedTuple):
    """The range and width of a sum that needs no range from its user.

    The steps are 2⁻⁷⁷ or, with weights, 2⁻⁹³, so values and weights of 10⁻⁹ keep all
    the digits of a float32.
    """

    bound: int
    bits: int


def weight_bits(max_weight: float | None) -> int:
    """Return the bits that weights from 1 to the cap add to an encoding."""
    if max_weight is None:
        return 0
    return math.ceil(math.log2(max(max_weight, MAX_WEIGHT)))


@dataclasses.dataclass(frozen=True)
class FixedPointSum(Sum):
    """See `tff_secagg.fixed_point_sum`. Its values must be finite.

    Norm: rounding may lengthen a value by up to a step in each element.

    Attributes:
        precise: Be true to float32 by default, however far below their range the
            values are. A sum that has no range is always precise.
        clips: A value beyond ``bound`` is clipped and counted. Otherwise it is an
            error.
        precise_bits: The width when precise, if not the usual one.
    """

    bound: Bounds = None
    lower: Bounds = None
    bits: int | None = None
    rounding: Rounding = Rounding.NEAREST
    max_integer: int = MAX_INTEGER
    precise: bool = False
    clips: bool = True
    precise_bits: int | None = None

    def __post_init__(self) -> None:
        if self.bound is not None:
            bounds.check(self.bound, self.lower)
        elif self.lower is not None:
            raise InputError("lower needs an upper bound too: give bound.")
        if self.bits is not None:
            store(self, bits=checks.whole_number("bits", self.bits, 2, MAX_BITS))
        largest = checks.whole_number("max_integer", self.max_integer, 1, 2**61)
        store(self, max_integer=largest)

    @property
    def adapts(self) -> bool:
        leaves = tf.nest.flatten(self.bound)
        return any(isinstance(one, tff.templates.EstimationProcess) for one in leaves)

    @property
    def is_exact(self) -> bool:
        return self.bound is None or not self.clips

    def precision(self, known: Known) -> Precision:
        uses_defaults = self.bound is None and self.bits is None
        return Precision(
            bits=self._width(known),
            bits_are_given=self.bits is not None,
            true_to_float32=self._is_precise(known),
            rounds_negligibly=uses_defaults and self.rounding is Rounding.NEAREST,
        )

    def check_has_range(self, known: Known) -> None:
        """Refuse a number of bits that has no range to be spread over."""
        if self.bits is not None and not self._has_range(known):
            raise InputError(
                f"bits={self.bits} needs a range to spread them over. Give a "
                "bound, clip or zero the values, or leave bits at None."
            )

    def build(self, known: Known) -> Built:
        layout = self._layout(known)
        estimators = layout.estimators

        def initialize() -> Value:
            return _zip([estimator.initialize() for estimator in estimators])

        def next_fn(state: Value, pending: Pending) -> Output:
            if layout.inherits:
                limits, limits_at_clients = pending.limit, pending.limit_at_clients
            else:
                limits = _zip([e.report(state[i]) for i, e in enumerate(estimators)])
                limits_at_clients = tff.federated_broadcast(limits)
            sent = tensors.apply(
                partial(encode, layout), pending.value, pending.terms, limits_at_clients
            )
            totals = tff.federated_secure_sum(sent.integers, layout.maxima())
            faults = tensors.at_server(())
            if len(sent.faults):
                faults = tff.federated_secure_sum(sent.faults, 1)
            decoded = tensors.apply(partial(decode, layout), totals, limits, faults)

            measurements = {}
            if layout.counts_clipping:
                measurements = chain.secure_counts(sent.flags)
            if not layout.inherits:
                measurements["upper_threshold"] = decoded.upper
                measurements["lower_threshold"] = decoded.lower
            states = [
                e.update(state[i], sent.peaks[i]) for i, e in enumerate(estimators)
            ]
            return Output(_zip(states), decoded.total, measurements)

        return Built(initialize, next_fn)

    def _has_range(self, known: Known) -> bool:
        return self.bound is not None or known.limited_by is not None

    def _is_precise(self, known: Known) -> bool:
        return self.bits is None and (self.precise or not self._has_range(known))

    def _width(self, known: Known) -> int:
        """Return the bits of each float."""
        if self.bits is not None:
            return self.bits
        if self._is_precise(known):
            return self.precise_bits or _precise_code(known).bits
        if self.bound is None and known.limited_by == "clipping":
            return 22 + weight_bits(known.max_weight)
        if known.max_weight is None:
            return 32
        return 24 + weight_bits(known.max_weight)

    def _layout(self, known: Known) -> Layout:
        inherits = self.bound is None and known.limited_by is not None
        estimators: list[NormRule] = []
        if self.bound is not None:
            ranges, estimators = bounds.resolve(
                known.value_type, self.bound, self.lower, self.max_integer
            )
        elif inherits:
            ranges = bounds.for_floats(
                known.value_type, Range(source=0), self.max_integer
            )
        else:
            widest = Range(_precise_code(known).bound)
            ranges = bounds.for_floats(known.value_type, widest, self.max_integer)
        self.check_has_range(known)

        fault = None
        if self.bound is None:
            fault = "too_large"
        elif not self.clips:
            fault = "out_of_range"
        return Layout(
            known,
            self.precision(known),
            self._width(known),
            self.rounding,
            ranges,
            estimators,
            inherits=inherits,
            has_fixed_bound=self.bound is not None and not estimators,
            bounds_per_tensor=any(map(bounds.is_per_tensor, (self.bound, self.lower))),
            fault=fault,
        )


def _precise_code(known: Known) -> _PreciseCode:
    if known.max_weight is None:
        return _PreciseCode(2**60, encoding.bits_of_digits(4))
    return _PreciseCode(2**38, encoding.bits_of_digits(5))


def _zip(values: list[Value]) -> Value:
    if not values:
        return chain.no_state()
    return tff.federated_zip(values)
