"""Zeroing and clipping, in front of any other aggregator."""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import parts, tensors
from tff_secagg.aggregators.compose.parts import Known, Part, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value
from tff_secagg.aggregators.norms import lone_client
from tff_secagg.aggregators.norms.thresholds import OFF, Fixed, NormRule
from tff_secagg.errors import InputError
from tff_secagg.support import checks

# Clipping scales slightly more, so that rounding never leaves a norm above its limit.
_SHRINK = 1 - 2**-44
_NOT_FINITE = InputError(
    "The value of a client is NaN or infinite. To leave such clients out, give "
    "secure_mean the argument zero, which may be math.inf, or use robust_mean."
)


@dataclasses.dataclass(frozen=True)
class Screen:
    """Zeroes or clips each client's value by one norm, and zeroes it if not finite.

    Attributes:
        inner: What aggregates the outcome.
        threshold: The clipping norm if ``clips``, or else the zeroing norm.
        order: Which norm: 1, 2 or infinity.
        clips: See ``threshold``.
        zeroing_norm: From the threshold to the zeroing norm; None zeroes only what is
            not finite.
        keep_zeroed_weight: A zeroed client still counts in the denominator.
        exact: A value that is not finite is an error, and is not left out.
    """

    inner: Part
    threshold: NormRule = OFF
    order: float = math.inf
    clips: bool = False
    zeroing_norm: Callable[[Tensor], Tensor] | None = None
    keep_zeroed_weight: bool = False
    exact: bool = False

    def __post_init__(self) -> None:
        checks.flag("keep_zeroed_weight", self.keep_zeroed_weight)

    def build(self, known: Known) -> Step:
        # Inner parts get the clipping norm as their limit, or else a zeroing norm.
        limits = self.threshold != OFF and (self.clips or known.limited_by is None)
        limited_by = known.limited_by
        if limits:
            limited_by = "clipping" if self.clips else "zeroing"
        inner_known = dataclasses.replace(
            known,
            finite=True,
            limited_by=limited_by,
            exact=known.exact or self.exact,
            adapts=known.adapts or not isinstance(self.threshold, Fixed),
        )
        inner = self.inner.build(inner_known)
        # Only the last screen knows who is left. Noise needs no such guard.
        guards = known.counts and not isinstance(self.inner, Screen)

        def initialize() -> Value:
            return parts.zip_at_server(
                {"norm": self.threshold.initialize(), "inner": inner.initialize()}
            )

        def screen(value: Struct, terms: Struct, threshold: Tensor) -> object:
            return self._screen(known, tensors.leaves(value), terms, threshold)

        def next_fn(state: Value, pending: Pending) -> Output:
            norm = self.threshold.report(state["norm"])
            sent = tff.federated_broadcast(norm)
            screened = tensors.apply(screen, pending.value, pending.terms, sent)
            if limits:
                pending = Pending(pending.value, screened.terms, norm, sent)
            else:
                pending = dataclasses.replace(pending, terms=screened.terms)
            output = inner.next(state["inner"], pending)
            if guards:
                output = lone_client.guarded(output, screened.counted, inner_known)
            estimate = self.threshold.update(state["norm"], screened.norm)
            measurements = self._norms(norm)
            if known.counts:
                measurements |= parts.secure_counts(screened.flags)
            inside = dict(output.measurements)
            if "zeroed_count" in inside.keys() & measurements.keys() and (
                "zeroing_norm" not in inside
            ):  # An inner clipping zeroes norms that overflow. Report one count.
                measurements["zeroed_count"] = tensors.apply(
                    tf.add, measurements["zeroed_count"], inside.pop("zeroed_count")
                )
            result = output.result
            if self.exact and known.counts:
                zeroed = measurements["zeroed_count"]
                result = tensors.refused_if_any(zeroed, _NOT_FINITE, result)
            return Output(
                parts.zip_at_server({"norm": estimate, "inner": output.state}),
                result,
                parts.merge(measurements, inside),
            )

        return Step(initialize, next_fn)

    def _norms(self, threshold: Value) -> dict[str, Value]:
        norms = {"clipping_norm": threshold} if self.clips else {}
        if self.zeroing_norm is not None:
            norms["zeroing_norm"] = (
                tensors.apply(self.zeroing_norm, threshold) if self.clips else threshold
            )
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
            radius = tensors.double(threshold)
            scale *= tf.where(norm > radius, radius / norm * _SHRINK, tensors.double(1))
            zeroed |= (scale <= 0) & (terms.scale > 0)  # Too large even for float64.
            flags["clipped_count"] = ~zeroed & (rounded > threshold)
        may_overflow = any(tensor.dtype == tf.float64 for tensor in value)
        if self.zeroing_norm is not None or not known.finite or may_overflow:
            flags["zeroed_count"] = zeroed & (finite | tf.not_equal(terms.weight, 0))
        scale = tf.where(zeroed, tensors.double(0), scale)
        has_weight = tf.math.is_finite(terms.weight) & (terms.weight > 0)
        return OrderedDict(
            terms=OrderedDict(
                scale=scale,
                weight=terms.weight,
                kept=terms.kept if self.keep_zeroed_weight else terms.kept & ~zeroed,
            ),
            norm=tf.where(terms.kept & finite, rounded, np.nan),
            flags=parts.as_counts(flags),
            counted=lone_client.flags((scale > 0) & has_weight),
        )


def unchanged(threshold: Tensor) -> Tensor:
    """The ``zeroing_norm`` of a screen that only zeroes."""
    return threshold
