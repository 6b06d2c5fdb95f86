"""The weighted or unweighted mean, from a sum of values and a sum of weights."""

from __future__ import annotations

import dataclasses
from collections import OrderedDict, defaultdict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import parts, tensors
from tff_secagg.aggregators.compose.parts import Known, Part, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.norms.robust import Screen
from tff_secagg.aggregators.sums.encoding import Rounding
from tff_secagg.aggregators.sums.fixed_point import (
    MAX_WEIGHT,
    PRECISE_MAX_WEIGHT,
    FixedPointSum,
    weight_bits,
)
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.errors import InputError
from tff_secagg.support import checks
from tff_secagg.support.checks import store

_SMALL_WEIGHT = 0.00999999  # Just under 0.01, so that float32(0.01) is not small.
_INVALID_WEIGHT = InputError("The weight of a client is negative, NaN or infinite.")
_BEYOND_MAX_WEIGHT = InputError(
    "The weight of a client is above its max_weight, so the result would be "
    "wrong. Give the mean a larger max_weight, or scale the weights down."
)
WEIGHTS_TOO_SMALL = InputError(
    "The weights are too small beside their max_weight, and would be lost in "
    "rounding. Give the mean a max_weight close to the largest real weight."
)
_NOT_WHOLE = InputError(
    "The mean of these integers is no whole number, and would be rounded to their "
    "dtype. Cast the values to floats."
)


@dataclasses.dataclass(frozen=True)
class Mean:
    """See `tff_secagg.mean_factory`.

    Attributes:
        max_weight: None stands for a default, above which a weight is an error.
        caps: A weight above a given ``max_weight`` is capped and counted, and no error.
    """

    value_sum: Part
    weight_sum: Part | None = None
    max_weight: float | None = None
    caps: bool = True

    def __post_init__(self) -> None:
        if self.max_weight is not None:
            cap = checks.within("max_weight", self.max_weight, 2**-50, 2**50)
            store(self, max_weight=cap)

    def build(self, known: Known) -> Step:
        inner = self.value_sum
        if not known.finite:
            if isinstance(inner, FixedPointSum):
                known = dataclasses.replace(known, adapts=inner.adapts)
                return Screen(self, exact=not inner.leaves_clients_out).build(known)
            return Screen(self).build(known)
        weighted = known.weight_type is not None
        if self.max_weight is None:
            if weighted:
                self._check_bits_suit_any_weight()
            cap = PRECISE_MAX_WEIGHT if self._is_precise(known) else MAX_WEIGHT
            return dataclasses.replace(self, max_weight=cap, caps=False).build(known)
        of_values = dataclasses.replace(
            known,
            weight_type=None,
            max_weight=self.max_weight if weighted else known.max_weight,
            wide=True,
        )
        values = self.value_sum.build(of_values)
        weights = self._weight_step(known)

        def initialize() -> Value:
            states = {"value_sum": values.initialize()}
            if weights is not None:
                states["weight_sum"] = weights.initialize()
            return parts.zip_at_server(states)

        def weigh(terms: Struct) -> object:
            return self._weigh(terms, of_values) if weighted else _count(terms)

        def divide(
            total: Struct, weight: Tensor, counts: Struct, *limit: Tensor
        ) -> object:
            if weighted and known.counts:
                weight = self._checked_weight(weight, counts, known)
            # One vector for each dtype, so that the graph does not grow with the model.
            groups = defaultdict[tf.DType, list[Tensor]](list)
            dtypes = tensors.dtypes(known.value_type)
            for dtype, tensor in zip(dtypes, tensors.leaves(total), strict=True):
                groups[dtype].append(tensor)
            totals, bounds = list(map(tensors.joined, groups.values())), []
            if limit:
                norm, clients = map(double, limit)
                error = self._rounding(of_values, totals) * clients / double(weight)
                bounds = [norm, norm * (1 + 2**-20 + error)]
            means = _divide(list(groups), totals, weight, *bounds)
            if known.counts and not any(dtype.is_floating for dtype in dtypes):
                means = _checked_whole(means, totals, weight)
            parted = {
                dtype: iter(tensors.parted(vector, like))
                for vector, (dtype, like) in zip(means, groups.items(), strict=True)
            }
            mean = [next(parted[dtype]) for dtype in dtypes]
            return OrderedDict(
                mean=tensors.pack(known.value_type, mean),
                weight=tf.cast(weight, tf.float64 if weighted else tf.int32),
            )

        def next_fn(state: Value, pending: Pending) -> Output:
            weighed = tensors.apply(weigh, pending.terms)
            total = values.next(
                state["value_sum"], dataclasses.replace(pending, terms=weighed.terms)
            )
            states = {"value_sum": total.state}
            own = {}
            if weighted or weights is None:
                own = parts.secure_counts(weighed.flags)
            counts = parts.zip_at_server(own)
            if weights is None:
                denominator = own["client_count"]
            else:
                weight = weights.next(state["weight_sum"], Pending.of(weighed.weight))
                states["weight_sum"], denominator = weight.state, weight.result
                if self.weight_sum is not None:
                    own["weight_sum"] = parts.zip_at_server(weight.measurements)
            limit = []
            if self._stays_clipped(known):
                limit = [pending.limit, own.get("client_count", denominator)]
            divided = tensors.apply(divide, total.result, denominator, counts, *limit)
            own["total_weight"] = divided.weight
            return Output(
                parts.zip_at_server(states),
                divided.mean,
                parts.merge(own, total.measurements),
            )

        return Step(initialize, next_fn)

    @property
    def _cap(self) -> float:
        assert self.max_weight is not None  # `build` has filled in the default.
        return self.max_weight

    def _is_precise(self, known: Known) -> bool:
        inner = self.value_sum
        return isinstance(inner, FixedPointSum) and inner.is_precise(known)

    def _check_bits_suit_any_weight(self) -> None:
        inner = self.value_sum
        bits = inner.bits if isinstance(inner, FixedPointSum) else None
        # With eight bits to spare, a weight of 1 is still within 1% of the range.
        if bits and 2 ** (bits - 8) < MAX_WEIGHT:
            raise InputError(
                f"bits={bits} would be spread over weights of up to {MAX_WEIGHT:,}, "
                "and round ordinary clients to zero. Give max_weight, the largest "
                "real weight, or weighted=False."
            )

    def _checked_weight(self, total: Tensor, counts: Struct, known: Known) -> Tensor:
        """Refuse weights that would change the mean, unless the user asked for that."""
        if known.exact:
            invalid = counts.invalid_weight_count > 0
            total = tensors.refused_if(invalid, _INVALID_WEIGHT, total)
        if not self.caps:
            capped = counts.capped_weight_count > 0
            total = tensors.refused_if(capped, _BEYOND_MAX_WEIGHT, total)
        if self.weight_sum is None and not self._is_precise(known):
            least = _SMALL_WEIGHT * self._cap / 2 ** weight_bits(self._cap)
            light = double(total) < least * double(counts.client_count)
            total = tensors.refused_if(light, WEIGHTS_TOO_SMALL, total)
        return total

    def _weight_step(self, known: Known) -> Step | None:
        """Return the sum of weights or counts; None if ``client_count`` serves."""
        weighted = known.weight_type is not None
        if self.weight_sum is not None:
            dtype = np.float32 if weighted else np.int32
            return self.weight_sum.build(Known(tff.TensorType(dtype), finite=True))
        if not weighted:
            return None
        bits = None if self._is_precise(known) else 24 + weight_bits(self._cap)
        default = FixedPointSum(self._cap, lower=0, bits=bits, precise=True)
        return default.build(
            Known(
                tff.TensorType(np.float64),
                finite=True,
                counts=False,
                tag=Tag.WEIGHT,
            )
        )

    def _weigh(self, terms: Struct, of_values: Known) -> object:
        """Return a client's terms with a usable weight, that weight, and flags."""
        valid = tf.math.is_finite(terms.weight) & (terms.weight >= 0)
        kept = terms.kept & valid & (terms.weight > 0)
        weight = tf.where(kept, terms.weight, double(0))
        flags = OrderedDict(
            client_count=kept,
            capped_weight_count=weight > self._cap,
            invalid_weight_count=~valid,
            small_weight_count=kept & (weight < self._small_weight(of_values)),
        )
        weight = tf.minimum(weight, double(self._cap))
        if self.weight_sum is None and not self._is_precise(of_values):
            # Numerator and denominator must use the very same weight, so round it
            # here to what its sum carries exactly.
            _, exponent = np.frexp(self._cap)
            step = 2.0 ** (int(exponent) - 23 - weight_bits(self._cap))
            top = self._cap // step
            weight = tf.minimum(tf.math.rint(weight / step), double(top)) * step
        if of_values.tag:
            weight = tagged(weight, Tag.WEIGHT)
        return OrderedDict(
            terms=OrderedDict(
                scale=terms.scale * double(kept), weight=weight, kept=kept
            ),
            weight=weight if self.weight_sum is None else tf.cast(weight, tf.float32),
            flags=parts.as_counts(flags),
        )

    def _small_weight(self, of_values: Known) -> float:
        """Return the weight below which the error may pass 1e-4 of the bound."""
        bits = 22 + weight_bits(self._cap)
        if isinstance(self.value_sum, FixedPointSum):
            width = self.value_sum.width(of_values)
            bits = width if self._is_precise(of_values) else min(bits, width)
        # With few bits no weight is that accurate, so only those under 1/16 of the cap
        # count.
        return self._cap * min(_SMALL_WEIGHT * 2.0 ** (22 - bits), 1 / 16)

    def _rounding(self, of_values: Known, totals: list[Tensor]) -> Tensor:
        """Return the most that rounding adds to a client's norm, in clipping norms."""
        assert isinstance(self.value_sum, FixedPointSum)
        step = 8 * of_values.reach / 2 ** self.value_sum.width(of_values)
        size = tf.add_n([double(0), *(double(tf.size(total)) for total in totals)])
        return step * tf.sqrt(size)

    def _stays_clipped(self, known: Known) -> bool:
        """Whether only negligible rounding can take the mean past the clipping norm."""
        inner = self.value_sum
        return (
            known.limited_by == "clipping"
            and isinstance(inner, FixedPointSum)
            and inner.bound is None
            and inner.bits is None
            and inner.rounding is Rounding.NEAREST
        )


def _count(terms: Struct) -> object:
    one = tensors.as_count(terms.kept)
    return OrderedDict(
        terms=terms, weight=one, flags=parts.as_counts({"client_count": one})
    )


def _checked_whole(
    means: list[Tensor], totals: list[Tensor], weight: Tensor
) -> list[Tensor]:
    """Refuse to round a value of only integers. Beside floats they are counters."""
    errors = [
        abs(double(mean) - tf.math.divide_no_nan(total, double(weight)))
        - abs(double(mean)) * 2**-40
        for mean, total in zip(means, totals, strict=True)
    ]
    rounded = tensors.any_of([tf.reduce_any(error > 2**-30) for error in errors])
    return tensors.refused_if(rounded, _NOT_WHOLE, means)


def _divide(
    dtypes: list[tf.DType],
    totals: list[Tensor],
    weight: Tensor,
    radius: Tensor = None,
    explained: Tensor = None,
) -> list[Tensor]:
    """Return the mean in these dtypes.

    One that rounding has made longer than the clipping norm, ``radius``, is shortened.
    One longer than ``explained`` comes from a cheater, and is left as it is: shortening
    it would hide an attack without stopping it.
    """
    exact = [tf.math.divide_no_nan(double(total), double(weight)) for total in totals]
    mean = list(map(tensors.cast_nearest, exact, dtypes))
    if radius is None or not tensors.floats(mean):
        return mean

    floats = [t for t, dtype in zip(exact, dtypes, strict=True) if dtype.is_floating]

    def shortened() -> list[Tensor]:
        short = iter(_shorten(floats, radius))
        return [
            tensors.cast_towards_zero(next(short), narrow.dtype)
            if narrow.dtype.is_floating
            else narrow
            for narrow in mean
        ]

    too_long = (tensors.norm(mean, 2) > radius) & (tensors.norm(floats, 2) <= explained)
    return list(tf.nest.flatten(tf.cond(too_long, shortened, lambda: mean)))


def _shorten(floats: list[Tensor], radius: Tensor) -> list[Tensor]:
    """Take the length that rounding added off float64 tensors.

    Scaling would charge a large element for the rounding of all the small ones. So each
    element moves towards zero by the same t, for which Σ(|x| − t)² is the radius².
    """
    excess = tf.maximum(tensors.norm(floats, 2) ** 2 - radius**2, 0)
    total = tensors.norm(floats, 1)
    nonzero = double(tf.add_n([tf.math.count_nonzero(tensor) for tensor in floats]))
    root = tf.sqrt(tf.maximum(total**2 - nonzero * excess, 0))
    shift = tf.math.divide_no_nan(excess, total + root)
    moved = [tensor - tf.clip_by_value(tensor, -shift, shift) for tensor in floats]
    factor = tf.minimum(radius / tensors.norm(moved, 2), 1) * (1 - 2**-44)
    return [tensor * factor for tensor in moved]
