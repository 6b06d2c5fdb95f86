"""The client's side of a fixed-point sum.

A client holds each tensor to its range, applies its pending scale and weight, and
encodes. It never fails the round by itself, since that would show which client had an
odd value. It sends flags through the secure sum instead, and `decoder.py` raises the
error from their counts.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict

import numpy as np
import tensorflow as tf

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.tensors import Struct, Tensor
from tff_secagg.aggregators.sums import encoding
from tff_secagg.aggregators.sums.bounds import Range
from tff_secagg.aggregators.sums.encoding import FloatCode, IntegerCode, Rounding
from tff_secagg.aggregators.sums.layout import Code, Layout
from tff_secagg.bridge.mark_types import Declaration, Tag
from tff_secagg.bridge.marks import marked_tensors, tagged


def encode(layout: Layout, value: Struct, terms: Struct, limits: Struct) -> object:
    """Return a client's integers, faults and clipping flags, and its peak values."""
    return _Encoder(layout, terms, tensors.leaves(limits)).run(tensors.leaves(value))


class _Encoder:
    """Encodes one value, and notes on the way which tensors left their range."""

    def __init__(self, layout: Layout, terms: Struct, limits: list[Tensor]) -> None:
        self._layout, self._terms, known = layout, terms, layout.known
        self._present = terms.scale > 0
        self._weight = tensors.double(self._present)
        if known.max_weight is not None:
            self._weight *= terms.weight
        self._ends = {one: one.ends(limits) for one in dict.fromkeys(layout.ranges)}

        # The attack points: an attacker may replace the scale, and may read the norm.
        scale = terms.scale
        if layout.inherits and known.tag:
            scale = tagged(scale, Tag.SCALE)
            if known.limited_by == "clipping":
                limits = [tagged(limits[0], Tag.NORM)]
        self._factor = scale * self._weight
        self._codes = layout.codes(limits)

        self._under: list[Tensor] = []
        self._over: list[Tensor] = []
        self._faults = defaultdict[str, list[Tensor]](list)
        self._peaks = [[tensors.double(0)] for _ in layout.estimators]

    def run(self, leaves: list[Tensor]) -> object:
        integers = [self._counting_one(), *self._integers(leaves)]
        faults = self._too_small(leaves)
        if self._layout.known.counts:
            for name, found in self._faults.items():
                faults[name] = self._any(found)
        peaks = [tf.cast(tf.reduce_max(peak), tf.float32) for peak in self._peaks]
        return OrderedDict(
            integers=integers,
            faults=chain.as_counts(faults),
            flags=OrderedDict(
                upper_clipped_count=tensors.as_count(self._any(self._over)),
                lower_clipped_count=tensors.as_count(self._any(self._under)),
            ),
            # A NaN casts no vote on the next bound.
            peaks=[tf.where(self._terms.kept, peak, np.nan) for peak in peaks],
        )

    def _any(self, flags: list[Tensor]) -> Tensor:
        return self._present & tensors.any_of(flags)

    def _counting_one(self) -> Tensor:
        """Return the 1 that counts the clients. It carries the sum's declaration."""
        one = tf.constant(1, tf.int64)
        if self._layout.known.tag is not Tag.WEIGHT:  # A weight's range is its cap.
            binds = self._layout.range_binds
            declared = Declaration(range_binds=binds, needs_norm=not binds)
            one = marked_tensors(one, declared)
        return tagged(one, Tag.ONE)

    def _integers(self, leaves: list[Tensor]) -> list[Tensor]:
        layout = self._layout
        if layout.is_uniform:
            shared = self._codes[0]
            assert isinstance(shared, FloatCode)
            return tensors.elementwise(
                lambda floats: shared.encode(floats, self._factor, layout.rounding)[0],
                list(map(self._attack_point, leaves)),
            )
        integers = []
        for tensor, range_, code in zip(
            leaves, layout.ranges, self._codes, strict=True
        ):
            if tensor.dtype.is_integer:
                integers += self._integer_tensor(tensor, range_, code)
            else:
                integers += self._float_tensor(tensor, range_, code)
        return integers

    def _integer_tensor(
        self, tensor: Tensor, range_: Range, code: Code
    ) -> list[Tensor]:
        lower, upper = range_.whole_ends()
        tensor = encoding.as_int64(tensor)
        self._note(range_, tf.reduce_any(tensor < lower), tf.reduce_any(tensor > upper))
        if isinstance(code, IntegerCode):
            return code.encode(tensor, self._present)
        held = tf.clip_by_value(tensor, lower, upper)
        return code.encode(held, self._weight, Rounding.NEAREST)

    def _float_tensor(self, tensor: Tensor, range_: Range, code: Code) -> list[Tensor]:
        assert isinstance(code, FloatCode)
        rounding = self._layout.rounding
        if self._layout.inherits:
            return code.encode(self._attack_point(tensor), self._factor, rounding)
        scaled = tensors.times(tensor, self._terms.scale)
        least, most = tensors.extremes(scaled)
        low, high = self._ends[range_]
        # Round the bounds to the tensor's dtype, or float32(0.1) would exceed 0.1.
        under = least < tensors.double(tf.cast(low, tensor.dtype))
        over = most > tensors.double(tf.cast(high, tensor.dtype))
        self._note(range_, under, over)
        if range_.source is not None:
            self._peaks[range_.source].append(most)
            if range_.lower is None:
                self._peaks[range_.source].append(-least)
        held = self._attack_point(tf.clip_by_value(scaled, low, high))
        return code.encode(held, self._weight, rounding)

    def _note(self, range_: Range, under: Tensor, over: Tensor) -> None:
        """Note whether a tensor is under or over its range."""
        self._under.append(under)
        self._over.append(over)
        if range_.counter:
            self._faults["beyond_max_integer"] += under, over
        elif self._layout.fault is not None:
            self._faults[self._layout.fault] += under, over

    def _too_small(self, leaves: list[Tensor]) -> dict[str, Tensor]:
        """Flag a client whose floats are under ``fewest_steps``, but not all zero."""
        fewest = self._layout.fewest_steps
        if fewest is None:
            return {}
        unscaled = self._layout.peak_in_steps(leaves, self._codes)
        peak = tensors.times(unscaled, self._terms.scale * self._weight)
        return {"too_small": (peak > 0) & (peak < fewest)}

    def _attack_point(self, floats: Tensor) -> Tensor:
        """Tag floats that have passed every check, for an attacker to replace."""
        tag = self._layout.known.tag
        if tag is None:
            return floats
        return tagged(floats, tag)
