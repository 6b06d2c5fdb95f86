"""The secure sum of float and integer structures."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict, defaultdict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import parts, tensors
from tff_secagg.aggregators.compose.parts import Known, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.aggregators.norms.robust import Screen
from tff_secagg.aggregators.norms.thresholds import NormRule
from tff_secagg.aggregators.sums import bounds, encoding
from tff_secagg.aggregators.sums.bounds import Bounds, Range
from tff_secagg.aggregators.sums.encoding import (
    MAX_BITS,
    FloatCode,
    IntegerCode,
    Rounding,
)
from tff_secagg.bridge.mark_types import RangeBinds, Tag
from tff_secagg.bridge.marks import marked_tensors, tagged
from tff_secagg.errors import InputError
from tff_secagg.support import checks
from tff_secagg.support.checks import store

MAX_INTEGER = 2**40
MAX_WEIGHT = 2**20  # Unless a mean is given one, or is precise.
# A precise sum needs no range from its user. Its steps are 2⁻⁷⁷ or, with weights, 2⁻⁹³,
# so values and weights of 10⁻⁹ keep all the digits of a float32.
PRECISE_MAX_WEIGHT = 2**38
_PRECISE_BOUND, _PRECISE_BITS = 2**60, encoding.bits_of_digits(4)
_WEIGHTED_BOUND, _WEIGHTED_BITS = 2**38, encoding.bits_of_digits(5)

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


def weight_bits(max_weight: float | None) -> int:
    """Return the bits that weights from 1 to the cap add to an encoding."""
    if max_weight is None:
        return 0
    return math.ceil(math.log2(max(max_weight, MAX_WEIGHT)))


@dataclasses.dataclass(frozen=True)
class FixedPointSum:
    """See `tff_secagg.fixed_point_sum`.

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
        """Whether a bound follows the values."""
        leaves = tf.nest.flatten(self.bound)
        return any(isinstance(one, tff.templates.EstimationProcess) for one in leaves)

    @property
    def leaves_clients_out(self) -> bool:
        """Whether its user asked for a result that is not the true one."""
        return self.bound is not None and self.clips

    def is_precise(self, known: Known) -> bool:
        has_range = self.bound is not None or known.limited_by is not None
        return self.bits is None and (self.precise or not has_range)

    def width(self, known: Known) -> int:
        """Return the bits of each float."""
        if self.is_precise(known):
            usual = _PRECISE_BITS if known.max_weight is None else _WEIGHTED_BITS
            return self.precise_bits or usual
        if self.bound is None and known.limited_by is None:
            raise InputError(
                f"bits={self.bits} needs a range to spread them over. Give a "
                "bound, clip or zero the values, or leave bits at None."
            )
        if self.bits is not None:
            return self.bits
        if self.bound is None and known.limited_by == "clipping":
            return 22 + weight_bits(known.max_weight)
        return 32 if known.max_weight is None else 24 + weight_bits(known.max_weight)

    def build(self, known: Known) -> Step:
        if not known.finite:
            screen = Screen(self, exact=not self.leaves_clients_out)
            return screen.build(dataclasses.replace(known, adapts=self.adapts))
        encoder = _Encoder.of(self, known)

        def initialize() -> Value:
            return _zip([estimator.initialize() for estimator in encoder.estimators])

        def next_fn(state: Value, pending: Pending) -> Output:
            estimators = list(enumerate(encoder.estimators))
            if encoder.inherits:
                changing, changing_at_clients = pending.limit, pending.limit_at_clients
            else:
                reports = [estimator.report(state[i]) for i, estimator in estimators]
                changing = _zip(reports)
                changing_at_clients = tff.federated_broadcast(changing)
            sent = tensors.apply(
                encoder.encode, pending.value, pending.terms, changing_at_clients
            )
            totals = tff.federated_secure_sum(sent.integers, encoder.maxima())
            faults = tensors.at_server(())
            if len(sent.faults):
                faults = tff.federated_secure_sum(sent.faults, 1)
            decoded = tensors.apply(encoder.decode, totals, changing, faults)
            measurements = {}
            if encoder.counts_clipping:
                measurements = parts.secure_counts(sent.flags)
            if not encoder.inherits:
                measurements["upper_threshold"] = decoded.upper
                measurements["lower_threshold"] = decoded.lower
            updated = [e.update(state[i], sent.peaks[i]) for i, e in estimators]
            return Output(_zip(updated), decoded.total, measurements)

        return Step(initialize, next_fn)


def _zip(values: list[Value]) -> Value:
    return tff.federated_zip(values) if values else tensors.at_server(())


@dataclasses.dataclass(frozen=True)
class _Encoder:
    """How one type of value is encoded.

    Its methods take ``changing``: the bounds that differ from round to round.

    Attributes:
        inherits: The floats are within an outer part's limit, and need no check.
    """

    config: FixedPointSum
    known: Known
    bits: int
    ranges: list[Range]
    estimators: list[NormRule]
    inherits: bool

    @classmethod
    def of(cls, config: FixedPointSum, known: Known) -> _Encoder:
        inherits = config.bound is None and known.limited_by is not None
        estimators: list[NormRule] = []
        if config.bound is None:
            widest = _PRECISE_BOUND if known.max_weight is None else _WEIGHTED_BOUND
            floats = Range(source=0) if inherits else Range(widest)
            ranges = [
                floats if dtype.is_floating else Range(config.max_integer, counter=True)
                for dtype in tensors.dtypes(known.value_type)
            ]
        else:
            ranges, estimators = bounds.resolve(
                known.value_type, config.bound, config.lower, config.max_integer
            )
        encoder = cls(config, known, config.width(known), ranges, estimators, inherits)
        for dtype, range_ in encoder._tensors:
            if dtype.is_integer and known.wide:
                reach = max(map(abs, range_.whole_ends()))
                most = 2.0 ** (encoder._integer_bits - 5)
                if reach > 2**48 or reach * (known.max_weight or 1) > most:
                    raise InputError(
                        f"The mean of integers up to {reach} would not be exact. Keep "
                        "their bound or max_integer within 2**48, and its product with "
                        "max_weight within 2**70."
                    )
        return encoder

    @property
    def _tensors(self) -> list[tuple[tf.DType, Range]]:
        return list(
            zip(tensors.dtypes(self.known.value_type), self.ranges, strict=True)
        )

    @property
    def counts_clipping(self) -> bool:
        has_integers = any(dtype.is_integer for dtype, _ in self._tensors)
        return self.known.counts and (has_integers or not self.inherits)

    @property
    def _integer_bits(self) -> int:
        """The width of integers that are weighted, and so travel as floats."""
        return max(self.bits, MAX_BITS)

    @property
    def _fewest_steps(self) -> float | None:
        """A sum that stays under this many steps, in every element, is mostly rounding.

        It is None where rounding is unbiased, or clients may not be counted.
        """
        config = self.config
        if not self.known.counts:
            return None
        if config.is_precise(self.known):
            return 2.0**26
        return None if config.rounding is Rounding.STOCHASTIC else 1.0

    @property
    def _range_binds(self) -> bool:
        """Whether proving each element's range is all that the user asked for."""
        fixed = self.config.bound is not None and not self.estimators
        clipped = self.known.limited_by == "clipping"
        return fixed and not clipped and self.known.max_weight is None

    @property
    def _is_uniform(self) -> bool:
        """Whether all are floats of one dtype, which need no check and one lane."""
        dtypes = {dtype for dtype, _ in self._tensors}
        floats = len(dtypes) == 1 and dtypes.pop().is_floating
        return self.inherits and floats and self.bits <= encoding.LANE_BITS

    def _maxima(self, dtype: tf.DType, range_: Range) -> list[int]:
        if (
            dtype.is_floating
            and range_.source is None
            and self.known.max_weight is None
        ):
            lower = -range_.upper if range_.lower is None else range_.lower
            return encoding.tight_maxima(self.bits, float(lower), float(range_.upper))
        if dtype.is_floating:
            return encoding.float_maxima(self.bits)
        if self.known.max_weight is None:
            return [IntegerCode(*range_.whole_ends()).maximum]
        return encoding.float_maxima(self._integer_bits)

    def maxima(self) -> list[np.int64]:
        """Return the largest value of each integer sent. The first counts clients."""
        maxima = [m for tensor in self._tensors for m in self._maxima(*tensor)]
        return [np.int64(maximum) for maximum in (1, *maxima)]

    def _codes(self, changing: list[Tensor]) -> list[FloatCode | IntegerCode]:
        codes: dict[tuple[bool, Range], FloatCode | IntegerCode] = {}
        keys = [(dtype.is_floating, range_) for dtype, range_ in self._tensors]
        for is_floating, range_ in dict.fromkeys(keys):
            code: FloatCode | IntegerCode
            if not is_floating and self.known.max_weight is None:
                code = IntegerCode(*range_.whole_ends())
            else:
                reach = (
                    self.known.reach if self.inherits else (self.known.max_weight or 1)
                )
                lower, upper = range_.ends(changing)
                bits = self.bits if is_floating else self._integer_bits
                code = FloatCode(lower * reach, upper * reach, bits)
            codes[is_floating, range_] = code
        return [codes[key] for key in keys]

    def encode(self, value: Struct, terms: Struct, changing: Struct) -> object:
        """Return a client's integers, its clipping flags and its votes on bounds."""
        changing = tensors.leaves(changing)
        present = terms.scale > 0
        weight = tensors.double(present)
        if self.known.max_weight is not None:
            weight *= terms.weight
        ends = {range_: range_.ends(changing) for range_ in dict.fromkeys(self.ranges)}
        rounding = self.config.rounding
        one = tf.constant(1, tf.int64)
        if self.known.tag is not Tag.WEIGHT:  # A weight's range is its cap.
            one = marked_tensors(one, RangeBinds(self._range_binds))
        one = tagged(one, Tag.ONE)
        integers = []
        scale = terms.scale
        if self.inherits and self.known.tag:
            scale = tagged(scale, Tag.SCALE)
            if self.known.limited_by == "clipping":
                changing = [tagged(changing[0], Tag.NORM)]
        factor, under, over = scale * weight, [], []
        beyond = defaultdict[str, list[Tensor]](list)  # What nobody asked to clip.
        peaks = [[tensors.double(0)] for _ in self.estimators]
        leaves, codes = tensors.leaves(value), self._codes(changing)
        faults = self._smallness(leaves, codes, terms.scale * weight)
        if self._is_uniform:
            shared = codes[0]
            assert isinstance(shared, FloatCode)
            integers += tensors.elementwise(
                lambda floats: shared.encode(floats, factor, rounding)[0],
                list(map(self._checked, leaves)),
            )
            leaves = []
        for tensor, range_, code in zip(leaves, self.ranges, codes, strict=False):
            if tensor.dtype.is_integer:
                lower, upper = range_.whole_ends()
                tensor = encoding.as_int64(tensor)
                under.append(tf.reduce_any(tensor < lower))
                over.append(tf.reduce_any(tensor > upper))
                beyond[self._fault_of(range_)] += under[-1], over[-1]
                if isinstance(code, IntegerCode):
                    integers += code.encode(tensor, present)
                else:
                    held = tf.clip_by_value(tensor, lower, upper)
                    integers += code.encode(held, weight, Rounding.NEAREST)
                continue
            assert isinstance(code, FloatCode)
            if self.inherits:
                integers += code.encode(self._checked(tensor), factor, rounding)
                continue
            scaled = tensors.times(tensor, terms.scale)
            least, most = tensors.extremes(scaled)
            low, high = ends[range_]
            # Round the bounds to the tensor's dtype, or float32(0.1) would exceed 0.1.
            under.append(least < tensors.double(tf.cast(low, tensor.dtype)))
            over.append(most > tensors.double(tf.cast(high, tensor.dtype)))
            beyond[self._fault_of(range_)] += under[-1], over[-1]
            if range_.source is not None:
                peaks[range_.source] += (
                    [most, -least] if range_.lower is None else [most]
                )
            held = self._checked(tf.clip_by_value(scaled, low, high))
            integers += code.encode(held, weight, rounding)
        for fault, found in beyond.items():
            if fault and self.known.counts:
                faults[fault] = present & tensors.any_of(found)
        return OrderedDict(
            integers=[one, *integers],
            faults=parts.as_counts(faults),
            flags=OrderedDict(
                upper_clipped_count=tensors.as_count(present & tensors.any_of(over)),
                lower_clipped_count=tensors.as_count(present & tensors.any_of(under)),
            ),
            peaks=[
                tf.where(terms.kept, tf.cast(tf.reduce_max(peak), tf.float32), np.nan)
                for peak in peaks
            ],
        )

    def _fault_of(self, range_: Range) -> str:
        """Name the error for a value beyond its range; none if it may be clipped."""
        if range_.counter:
            return "beyond_max_integer"
        if self.config.bound is None:
            return "too_large"
        return "" if self.config.clips else "out_of_range"

    def _smallness(
        self, leaves: list[Tensor], codes: list[FloatCode | IntegerCode], factor: Tensor
    ) -> dict[str, Tensor]:
        """Flag a client whose floats are under `_fewest_steps`, but not all zero."""
        if self._fewest_steps is None:
            return {}
        peak = tensors.times(self._peak_in_steps(leaves, codes), factor)
        return {"too_small": (peak > 0) & (peak < self._fewest_steps)}

    def _peak_in_steps(
        self, values: list[Tensor], codes: list[FloatCode | IntegerCode]
    ) -> Tensor:
        by_code = defaultdict[FloatCode, list[Tensor]](list)
        for tensor, code, (dtype, _) in zip(values, codes, self._tensors, strict=True):
            if dtype.is_floating and isinstance(code, FloatCode):
                by_code[code].append(tensor)
        peaks = [tensors.norm(own, math.inf) / c.step for c, own in by_code.items()]
        return tf.reduce_max([tensors.double(0), *peaks])

    def _checked(self, floats: Tensor) -> Tensor:
        """Tag floats that have passed every check."""
        return tagged(floats, self.known.tag) if self.known.tag else floats

    def decode(self, totals: Struct, changing: Struct, faults: Struct) -> object:
        """Return the sum and the bounds that were used."""
        changing = tensors.leaves(changing)
        clients, *rest = tensors.leaves(totals)
        codes, dtypes = self._codes(changing), tensors.dtypes(self.known.value_type)
        counts = dict(tff.structure.iter_elements(faults))
        for fault, error in _BEYOND.items():
            if fault in counts:
                clients = tensors.refused_if(counts[fault] > 0, error, clients)

        if self._is_uniform:
            sums = tensors.elementwise(lambda t: codes[0].decode([t], clients), rest)
        else:
            remaining = iter(rest)
            sums = [
                code.decode([next(remaining) for _ in self._maxima(*tensor)], clients)
                for code, tensor in zip(codes, self._tensors, strict=True)
            ]
        if "too_small" in counts:
            # Small clients do no harm beside large ones.
            small = self._peak_in_steps(sums, codes) < self._fewest_steps
            error = _TOO_SMALL if self.config.bits is None else _TOO_FEW_BITS
            sums = tensors.refused_if(small & (counts["too_small"] > 0), error, sums)
        if self.known.wide:
            sums = list(map(tensors.double, sums))
        else:
            sums = list(map(encoding.narrow_total, sums, dtypes))
        lower, upper = self._thresholds(changing)
        total = tensors.pack(self.known.value_type, sums)
        return OrderedDict(total=total, upper=upper, lower=lower)

    def _thresholds(self, changing: list[Tensor]) -> tuple[object, object]:
        if any(map(bounds.is_per_tensor, (self.config.bound, self.config.lower))):
            ends = [range_.ends(changing) for range_ in self.ranges]
            return (
                tensors.pack(self.known.value_type, [lower for lower, _ in ends]),
                tensors.pack(self.known.value_type, [upper for _, upper in ends]),
            )
        floats = [range_ for dtype, range_ in self._tensors if dtype.is_floating]
        return next(iter(floats or self.ranges), Range(0)).ends(changing)
