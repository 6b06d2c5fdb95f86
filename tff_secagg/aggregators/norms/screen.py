"""Screening: the steps that zero or clip each client's value by its norm.

A client measures its norm and compares it with a threshold that the server broadcasts.
It does not touch its tensors. It only changes its pending ``scale``: to zero if the
value is to be left out, or to threshold / norm if it is to be clipped. The same norm is
its vote on the next threshold, if that follows a quantile.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.aggregators.norms import lone_client
from tff_secagg.aggregators.norms.thresholds import OFF, Fixed, NormRule
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_NOT_FINITE = InputError(
    "The value of a client is NaN or infinite. To leave such clients out, give "
    "secure_mean the argument zero, which may be math.inf, or use robust_mean."
)


@dataclasses.dataclass(frozen=True)
class Screen:
    """Zeroes or clips each client's value by one norm, and zeroes it if not finite.

    Norm: never grows. A clipping norm becomes the limit for the later steps, and so
    does a zeroing norm if there is no limit yet.

    Attributes:
        threshold: The clipping norm if ``clips``, or else the zeroing norm.
        order: Which norm: 1, 2 or infinity.
        clips: Values above the threshold are scaled down to it.
        zeroing_norm: From the threshold to the zeroing norm; None zeroes only what is
            not finite.
        keep_zeroed_weight: A zeroed client still counts in the denominator.
        exact: A value that is not finite is an error, and is not left out.
    """

    threshold: NormRule = OFF
    order: float = math.inf
    clips: bool = False
    zeroing_norm: Callable[[Tensor], Tensor] | None = None
    keep_zeroed_weight: bool = False
    exact: bool = False

    def __post_init__(self) -> None:
        checks.flag("keep_zeroed_weight", self.keep_zeroed_weight)

    @classmethod
    def clipping(cls, threshold: NormRule) -> Screen:
        return cls(threshold, order=2, clips=True)

    @classmethod
    def zeroing(
        cls,
        threshold: NormRule,
        order: float = math.inf,
        *,
        keep_zeroed_weight: bool = False,
        exact: bool = False,
    ) -> Screen:
        return cls(threshold, order, False, _unchanged, keep_zeroed_weight, exact)

    def build(self, known: Known, rest: Chain) -> Built:
        sets_limit = self.threshold != OFF and (self.clips or known.limited_by is None)
        screened_known = self._known_after(known, sets_limit)
        inner = rest.build(screened_known)
        # Only the last screen knows which clients are left. A private aggregator needs
        # no guard against a lone client, since its noise protects that client.
        is_last = not any(isinstance(step, Screen) for step in rest.steps)

        def initialize() -> Value:
            return chain.zip_at_server(
                {"norm": self.threshold.initialize(), "inner": inner.initialize()}
            )

        def screen(value: Struct, terms: Struct, threshold: Tensor) -> object:
            return self._screen(known, tensors.leaves(value), terms, threshold)

        def next_fn(state: Value, pending: Pending) -> Output:
            threshold = self.threshold.report(state["norm"])
            at_clients = tff.federated_broadcast(threshold)
            screened = tensors.apply(screen, pending.value, pending.terms, at_clients)
            if sets_limit:
                pending = Pending(pending.value, screened.terms, threshold, at_clients)
            else:
                pending = dataclasses.replace(pending, terms=screened.terms)

            output = inner.next(state["inner"], pending)
            if known.counts and is_last:
                output = lone_client.guarded(output, screened.counted, screened_known)
            estimate = self.threshold.update(state["norm"], screened.norm)

            own = self._thresholds(threshold)
            if known.counts:
                own |= chain.secure_counts(screened.flags)
            own, inside = _with_one_zeroed_count(own, dict(output.measurements))
            result = output.result
            if self.exact and known.counts:
                zeroed = own["zeroed_count"]
                result = tensors.refused_if_any(zeroed, _NOT_FINITE, result)
            return Output(
                chain.zip_at_server({"norm": estimate, "inner": output.state}),
                result,
                chain.merge(own, inside),
            )

        return Built(initialize, next_fn)

    def _known_after(self, known: Known, sets_limit: bool) -> Known:
        limited_by = known.limited_by
        if sets_limit:
            limited_by = "clipping" if self.clips else "zeroing"
        return dataclasses.replace(
            known,
            finite=True,
            limited_by=limited_by,
            exact=known.exact or self.exact,
            adapts=known.adapts or not isinstance(self.threshold, Fixed),
        )

    def _thresholds(self, threshold: Value) -> dict[str, Value]:
        """Return this round's thresholds, as measurements."""
        norms = {}
        if self.clips:
            norms["clipping_norm"] = threshold
            if self.zeroing_norm is not None:
                norms["zeroing_norm"] = tensors.apply(self.zeroing_norm, threshold)
        elif self.zeroing_norm is not None:
            norms["zeroing_norm"] = threshold
        return norms

    def _screen(
        self, known: Known, value: list[Tensor], terms: Struct, threshold: Tensor
    ) -> object:
        """Return a client's new terms, its vote for the estimate and its flags."""
        norm = tensors.times(tensors.norm(value, self.order), terms.scale)
        finite = tf.math.is_finite(norm)
        # Thresholds are float32, so a norm that rounds to one is not above it.
        rounded = tf.cast(norm, tf.float32)
        zeroed = ~finite
        if self.zeroing_norm is not None:
            zeroed |= rounded > self.zeroing_norm(threshold)
        flags = OrderedDict()
        scale = terms.scale
        if self.clips:
            scale *= tensors.clipping_scale(norm, threshold)
            zeroed |= (scale <= 0) & (terms.scale > 0)  # Too large even for float64.
            flags["clipped_count"] = ~zeroed & (rounded > threshold)
        may_overflow = any(tensor.dtype == tf.float64 for tensor in value)
        if self.zeroing_norm is not None or not known.finite or may_overflow:
            flags["zeroed_count"] = zeroed & (finite | tf.not_equal(terms.weight, 0))
        scale = tf.where(zeroed, tensors.double(0), scale)
        has_weight = tf.math.is_finite(terms.weight) & (terms.weight > 0)
        kept = terms.kept
        if not self.keep_zeroed_weight:
            kept &= ~zeroed
        return OrderedDict(
            terms=OrderedDict(scale=scale, weight=terms.weight, kept=kept),
            norm=tf.where(terms.kept & finite, rounded, np.nan),
            flags=chain.as_counts(flags),
            counted=lone_client.flags((scale > 0) & has_weight),
        )


@dataclasses.dataclass(frozen=True)
class EnsureFinite:
    """Screens out values that are not finite, unless an earlier step has done that.

    Norm: unchanged.
    """

    def build(self, known: Known, rest: Chain) -> Built:
        if known.finite:
            return rest.build(known)
        known = dataclasses.replace(known, adapts=rest.sum.adapts)
        return Screen(exact=rest.sum.is_exact).build(known, rest)


def _with_one_zeroed_count(
    own: dict[str, Value], inside: dict[str, Value]
) -> tuple[dict[str, Value], dict[str, Value]]:
    """A later clipping step zeroes norms that overflow. Add its count to our own."""
    both_count = "zeroed_count" in own and "zeroed_count" in inside
    if both_count and "zeroing_norm" not in inside:
        counts = own["zeroed_count"], inside.pop("zeroed_count")
        own["zeroed_count"] = tensors.apply(tf.add, *counts)
    return own, inside


def _unchanged(threshold: Tensor) -> Tensor:
    return threshold
