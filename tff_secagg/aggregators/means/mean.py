"""The step that turns a chain's sum into a weighted or unweighted mean.

On the way in, each client checks and caps its weight (`weights.py`), and leaves it in
its pending terms for the encoder to multiply by. On the way back, the server divides
the total by the sum of the weights (`division.py`). The step knows the values' sum only
by its `Precision`.
"""

from __future__ import annotations

import dataclasses
from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
    Precision,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.aggregators.means import division, weights
from tff_secagg.aggregators.means.weights import WeightRules
from tff_secagg.aggregators.sums.fixed_point import (
    MAX_WEIGHT,
    PRECISE_MAX_WEIGHT,
    FixedPointSum,
    weight_bits,
)
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.support import checks


def checked_max_weight(given: float | None) -> float | None:
    """Return a cap on weights that a fixed-point sum can encode."""
    if given is None:
        return None
    return checks.within("max_weight", given, 2**-50, 2**50)


@dataclasses.dataclass(frozen=True)
class Mean:
    """See `tff_secagg.mean_factory`. Its values must be finite.

    Norm: a weight multiplies the limit by up to ``max_weight``, and the division takes
    that back.

    Attributes:
        max_weight: None stands for a default, above which a weight is an error.
        weight_sum: The user's own sum for the weights.
        caps: A weight above a given ``max_weight`` is capped and counted, and no error.
    """

    max_weight: float | None = None
    weight_sum: Sum | None = None
    caps: bool = True

    def build(self, known: Known, rest: Chain) -> Built:
        weighted = known.weight_type is not None
        of_values = dataclasses.replace(known, weight_type=None, wide=True)
        cap = 1.0
        if weighted:
            cap = self._cap(rest.sum.precision(known))
            of_values = dataclasses.replace(of_values, max_weight=cap)
        precision = rest.sum.precision(of_values)
        rules = WeightRules.of(
            cap,
            precision,
            may_cap=self.caps and self.max_weight is not None,
            default_sum=weighted and self.weight_sum is None,
        )
        values = rest.build(of_values)

        def weigh(terms: Struct) -> object:
            if not weighted:
                return weights.count_once(terms)
            weighed = rules.weigh(terms, known)
            if self.weight_sum is not None:
                weighed["weight"] = tf.cast(weighed["weight"], tf.float32)
            return weighed

        rounding_step = _rounding_step(of_values, precision)
        mean: _Quotient | _DecodedMean
        if precision.least_weight is None:
            weight_sum = self._weight_sum(known, cap, precision)
            is_users = self.weight_sum is not None
            mean = _Quotient(known, rules, values, weight_sum, is_users, rounding_step)
        else:
            mean = _DecodedMean(known, rules, values)

        def next_fn(state: Value, pending: Pending) -> Output:
            weighed = tensors.apply(weigh, pending.terms)
            pending = dataclasses.replace(pending, terms=weighed.terms)
            return mean.next(state, pending, weighed)

        return Built(mean.initialize, next_fn)

    def _cap(self, precision: Precision) -> float:
        if self.max_weight is not None:
            return self.max_weight
        weights.check_bits_suit_any_weight(precision)
        if precision.true_to_float32:
            return PRECISE_MAX_WEIGHT
        return MAX_WEIGHT

    def _weight_sum(
        self, known: Known, cap: float, precision: Precision
    ) -> Built | None:
        """Return the sum of weights or counts; None if ``client_count`` serves."""
        weighted = known.weight_type is not None
        if self.weight_sum is not None:
            dtype = np.float32 if weighted else np.int32
            return self.weight_sum.build(Known(tff.TensorType(dtype), finite=True))
        if not weighted:
            return None
        bits = None if precision.true_to_float32 else 24 + weight_bits(cap)
        of_weights = Known(
            tff.TensorType(np.float64), finite=True, counts=False, tag=Tag.WEIGHT
        )
        return FixedPointSum(cap, lower=0, bits=bits, precise=True).build(of_weights)


def _rounding_step(of_values: Known, precision: Precision) -> float | None:
    """Return `Clipped.step`, if the mean is to be held to the clipping norm."""
    if of_values.limited_by != "clipping" or not precision.rounds_negligibly:
        return None
    assert precision.bits is not None
    return 8 * of_values.limit_factor / 2.0**precision.bits


def _per_weight(error: Tensor, weight: Tensor) -> Tensor:
    return tf.math.divide_no_nan(error, tensors.double(weight))


@dataclasses.dataclass(frozen=True)
class _Quotient:
    """Sums the values and the weights apart, and divides.

    Attributes:
        weight_sum: None if the denominator is the count of clients.
        weight_sum_is_users: The user gave it, and gets its measurements.
    """

    known: Known
    rules: WeightRules
    values: Built
    weight_sum: Built | None
    weight_sum_is_users: bool
    rounding_step: float | None

    def initialize(self) -> Value:
        states = {"value_sum": self.values.initialize()}
        if self.weight_sum is not None:
            states["weight_sum"] = self.weight_sum.initialize()
        return chain.zip_at_server(states)

    def next(self, state: Value, pending: Pending, weighed: Value) -> Output:
        total = self.values.next(state["value_sum"], pending)
        states = {"value_sum": total.state}
        own = {}
        # An unweighted mean's weight sum is its count, which is not sent twice.
        if self.known.weight_type is not None or self.weight_sum is None:
            own = chain.secure_counts(weighed.flags)
        counts = chain.zip_at_server(own)

        if self.weight_sum is None:
            denominator = own["client_count"]
        else:
            weight = self.weight_sum.next(
                state["weight_sum"], Pending.of(weighed.weight)
            )
            states["weight_sum"], denominator = weight.state, weight.result
            if self.weight_sum_is_users:
                own["weight_sum"] = chain.zip_at_server(weight.measurements)

        inputs = [total.result, denominator, counts]
        if self.rounding_step is not None:
            inputs += pending.limit, own.get("client_count", denominator)
        divided = tensors.apply(self._divide, *inputs)
        own["total_weight"] = divided.weight
        of_total = dict(total.measurements)
        if "expected_error" in of_total:
            error = of_total["expected_error"]
            of_total["expected_error"] = tensors.apply(_per_weight, error, denominator)
        measurements = chain.merge(own, of_total)
        return Output(chain.zip_at_server(states), divided.mean, measurements)

    def _divide(
        self,
        total: Struct,
        weight: Tensor,
        counts: Struct,
        norm: Tensor = None,
        clients: Tensor = None,
    ) -> object:
        weight = self.rules.checked(weight, counts, self.known)
        clipped = None
        if self.rounding_step is not None:
            clipped = division.Clipped(norm, clients, self.rounding_step)
        mean = division.divide(self.known, tensors.leaves(total), weight, clipped)
        dtype = tf.int32 if self.known.weight_type is None else tf.float64
        return OrderedDict(
            mean=tensors.pack(self.known.value_type, mean),
            weight=tf.cast(weight, dtype),
        )


@dataclasses.dataclass(frozen=True)
class _DecodedMean:
    """Checks the weights of a sum that decodes straight to the mean."""

    known: Known
    rules: WeightRules
    values: Built

    def initialize(self) -> Value:
        return self.values.initialize()

    def next(self, state: Value, pending: Pending, weighed: Value) -> Output:
        output = self.values.next(state, pending)
        counts = chain.secure_counts(weighed.flags)
        mean, weight = tensors.apply(
            self._checked,
            output.result,
            output.measurements["total_weight"],
            chain.zip_at_server(counts),
        )
        return Output(output.state, mean, {**counts, "total_weight": weight})

    def _checked(self, mean: Struct, weight: Tensor, counts: Struct) -> object:
        weight = self.rules.checked(weight, counts, self.known)
        with tf.control_dependencies([weight]):
            leaves = list(map(tf.identity, tensors.leaves(mean)))
        return tensors.pack(self.known.value_type, leaves), weight
