"""Which integers stand for each tensor in a fixed-point sum.

The clients' encoder and the server's decoder both work from one `Layout`. An upload is
a 1, whose sum counts the clients, and then one or more integer tensors for each tensor
of the value.

A bound may change from round to round: the limit that an earlier step sets, or an
estimate of the sum's own. Methods take those bounds as ``limits``.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.chain import Known, Precision
from tff_secagg.aggregators.compose.tensors import Tensor
from tff_secagg.aggregators.norms.thresholds import NormRule
from tff_secagg.aggregators.sums import encoding
from tff_secagg.aggregators.sums.bounds import Range
from tff_secagg.aggregators.sums.encoding import FloatCode, IntegerCode, Rounding
from tff_secagg.errors import InputError

Code: TypeAlias = FloatCode | IntegerCode


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one type of value is encoded.

    Attributes:
        bits: The width of each float.
        ranges: One for each tensor.
        estimators: The bounds that the sum itself adapts.
        inherits: The floats are within an earlier step's limit, and need no check.
        has_fixed_bound: The user gave a bound, and it never changes.
        bounds_per_tensor: The user arranged the bounds like the value.
        fault: The name of the error for a value beyond its range, or None if such a
            value is clipped and counted.
    """

    known: Known
    precision: Precision
    bits: int
    rounding: Rounding
    ranges: list[Range]
    estimators: list[NormRule]
    _: dataclasses.KW_ONLY
    inherits: bool
    has_fixed_bound: bool
    bounds_per_tensor: bool
    fault: str | None

    def __post_init__(self) -> None:
        for dtype, range_ in self.leaves:
            if dtype.is_integer and self.known.wide:
                self._check_mean_is_exact(range_)

    def _check_mean_is_exact(self, range_: Range) -> None:
        largest = max(map(abs, range_.whole_ends()))
        weighted = largest * (self.known.max_weight or 1)
        if largest > 2**48 or weighted > 2.0 ** (self._integer_bits - 5):
            raise InputError(
                f"The mean of integers up to {largest} would not be exact. Keep "
                "their bound or max_integer within 2**48, and its product with "
                "max_weight within 2**70."
            )

    @property
    def leaves(self) -> list[tuple[tf.DType, Range]]:
        """The dtype and the range of each tensor."""
        dtypes = tensors.dtypes(self.known.value_type)
        return list(zip(dtypes, self.ranges, strict=True))

    @property
    def counts_clipping(self) -> bool:
        has_integers = any(dtype.is_integer for dtype, _ in self.leaves)
        return self.known.counts and (has_integers or not self.inherits)

    @property
    def is_uniform(self) -> bool:
        """Whether all tensors are floats of one dtype, with no check and one digit.

        A model's update usually is. Its small tensors are then encoded together.
        """
        dtypes = {dtype for dtype, _ in self.leaves}
        floats = len(dtypes) == 1 and dtypes.pop().is_floating
        return self.inherits and floats and self.bits <= encoding.LANE_BITS

    @property
    def range_binds(self) -> bool:
        """Whether proving each element's range is all that the user asked for."""
        clipped = self.known.limited_by == "clipping"
        return self.has_fixed_bound and not clipped and self.known.max_weight is None

    @property
    def fewest_steps(self) -> float | None:
        """A sum that stays under this many steps, in every element, is mostly rounding.

        It is None where rounding is unbiased, or clients may not be counted.
        """
        if not self.known.counts:
            return None
        if self.precision.true_to_float32:
            return 2.0**26
        if self.rounding is Rounding.STOCHASTIC:
            return None
        return 1.0

    @property
    def _integer_bits(self) -> int:
        """The width of integers that are weighted, and so travel as floats."""
        return max(self.bits, encoding.MAX_BITS)

    def maxima(self) -> list[np.int64]:
        """Return the largest value of each integer sent. The first counts clients."""
        maxima = [m for leaf in self.leaves for m in self.maxima_of(*leaf)]
        return [np.int64(maximum) for maximum in (1, *maxima)]

    def maxima_of(self, dtype: tf.DType, range_: Range) -> list[int]:
        """Return the largest value of each integer that stands for one tensor."""
        weighted = self.known.max_weight is not None
        if dtype.is_integer and weighted:
            return encoding.float_maxima(self._integer_bits)
        if dtype.is_integer:
            return [IntegerCode(*range_.whole_ends()).maximum]
        if weighted or range_.source is not None:
            return encoding.float_maxima(self.bits)
        return encoding.tight_maxima(self.bits, *map(float, range_.fixed_ends()))

    def codes(self, limits: list[Tensor]) -> list[Code]:
        """Return each tensor's code. Tensors share one if they can, to save ops."""
        keys = [(dtype.is_floating, range_) for dtype, range_ in self.leaves]
        codes = {key: self._code(*key, limits) for key in dict.fromkeys(keys)}
        return [codes[key] for key in keys]

    def _code(self, is_floating: bool, range_: Range, limits: list[Tensor]) -> Code:
        if not is_floating and self.known.max_weight is None:
            return IntegerCode(*range_.whole_ends())
        factor = self.known.max_weight or 1
        if self.inherits:
            factor = self.known.limit_factor
        lower, upper = range_.ends(limits)
        bits = self.bits if is_floating else self._integer_bits
        return FloatCode(lower * factor, upper * factor, bits)

    def peak_in_steps(self, values: list[Tensor], codes: list[Code]) -> Tensor:
        """Return the largest float element, counted in steps of its code."""
        by_code = defaultdict[FloatCode, list[Tensor]](list)
        for tensor, code, (dtype, _) in zip(values, codes, self.leaves, strict=True):
            if dtype.is_floating and isinstance(code, FloatCode):
                by_code[code].append(tensor)
        peaks = [tensors.norm(own, math.inf) / c.step for c, own in by_code.items()]
        return tf.reduce_max([tensors.double(0), *peaks])
