"""The sum of clipped values, in integers whose norm a verifying protocol can check.

With update u, clipping norm C and an integer bound B, a client sends y = u·ω/C rounded
towards zero, where ω ≤ B stands for its weight. So ‖y‖ ≤ ω, whatever C is this round.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import parts, tensors
from tff_secagg.aggregators.compose.parts import Known, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.sums.encoding import LANE_BITS, MAX_BITS
from tff_secagg.aggregators.sums.mean import WEIGHTS_TOO_SMALL
from tff_secagg.bridge.mark_types import NormBounded, Tag
from tff_secagg.bridge.marks import marked_tensors, tagged
from tff_secagg.errors import InputError
from tff_secagg.support import checks

PROVEN_BITS = 26  # The widest integers whose norm the proofs can bound.
# Covers float64's rounding in the norm and in the product, so honest clients pass.
_MARGIN = 1 - 2**-36


@dataclasses.dataclass(frozen=True)
class NormBoundedSum:
    """The sum of values that an outer part has clipped, as float64.

    Attributes:
        bits: Bits for each float. No more than 44 are used, which is one integer.
    """

    bits: int = PROVEN_BITS

    def __post_init__(self) -> None:
        checks.store(self, bits=checks.whole_number("bits", self.bits, 2, MAX_BITS))

    @property
    def bound(self) -> int:
        """B. Shifting it down to `PROVEN_BITS` leaves no remainder."""
        bits = min(self.bits, LANE_BITS)
        return int(2 ** (bits - 1) - 2 ** max(bits - PROVEN_BITS, 0))

    def build(self, known: Known) -> Step:
        _check_floats(known)

        def encode(value: Struct, terms: Struct, norm: Tensor) -> object:
            return _encode(value, terms.scale, norm, double(self.bound), self.bound)

        def decode(totals: Struct, norm: Tensor) -> object:
            step = double(norm) / self.bound
            sums = [total * step for total in _decode(totals, self.bound)]
            return tensors.pack(known.value_type, sums)

        def next_fn(state: Value, pending: Pending) -> Output:
            inputs = pending.value, pending.terms, pending.limit_at_clients
            sent = tensors.apply(encode, *inputs)
            totals = tff.federated_secure_sum(sent, _maxima(known, self.bound))
            return Output(state, tensors.apply(decode, totals, pending.limit), {})

        return Step(lambda: tensors.at_server(()), next_fn)


@dataclasses.dataclass(frozen=True)
class NormBoundedMean:
    """See `tff_secagg.verified_mean`. Without ``max_weight``, every weight is 1."""

    max_weight: float | None

    def build(self, known: Known) -> Step:
        _check_floats(known)
        bound, cap = NormBoundedSum().bound, self.max_weight or 1
        shapes = [leaf.shape for leaf in tensors.leaves(known.value_type)]
        size = sum(math.prod(n or 1 for n in shape or ()) for shape in shapes)
        # Rounding takes about √(size / 3) off ‖y‖, which is then 1% of ω or more.
        small = min(64 * math.sqrt(size), bound / 16)

        def encode(value: Struct, terms: Struct, norm: Tensor) -> object:
            valid = tf.math.is_finite(terms.weight) & (terms.weight >= 0)
            kept = terms.kept & valid & (terms.weight > 0)
            weight = tf.where(kept, terms.weight, double(0))
            held = tagged(tf.minimum(weight, double(cap)), Tag.WEIGHT)
            level = tf.floor(held / cap * bound)
            flags = OrderedDict(client_count=kept)
            if self.max_weight is not None:
                flags["capped_weight_count"] = weight > cap
                flags["invalid_weight_count"] = ~valid
                flags["small_weight_count"] = kept & (level < small)
            return OrderedDict(
                update=_encode(value, terms.scale, norm, level, bound),
                weight=tagged(tf.cast(level, tf.int64), Tag.BOUNDED_BY),
                flags=parts.as_counts(flags),
            )

        def divide(
            totals: Struct, levels: Tensor, clients: Tensor, norm: Tensor
        ) -> object:
            light = double(levels) < small * double(clients)
            levels = tensors.refused_if(light, WEIGHTS_TOO_SMALL, levels)
            step = tf.math.divide_no_nan(double(norm), double(levels))
            dtypes = tensors.dtypes(known.value_type)
            mean = [
                tensors.cast_saturating(total * step, dtype)
                for total, dtype in zip(_decode(totals, bound), dtypes, strict=True)
            ]
            return tensors.pack(known.value_type, mean), double(levels) / bound * cap

        def next_fn(state: Value, pending: Pending) -> Output:
            inputs = pending.value, pending.terms, pending.limit_at_clients
            sent = tensors.apply(encode, *inputs)
            totals = tff.federated_secure_sum(sent.update, _maxima(known, bound))
            levels = tff.federated_secure_sum(sent.weight, np.int64(bound))
            counts = parts.secure_counts(sent.flags)
            clients = counts["client_count"]
            mean, weight = tensors.apply(divide, totals, levels, clients, pending.limit)
            return Output(state, mean, {**counts, "total_weight": weight})

        return Step(lambda: tensors.at_server(()), next_fn)


def _check_floats(known: Known) -> None:
    assert known.limited_by == "clipping"
    if any(dtype.is_integer for dtype in tensors.dtypes(known.value_type)):
        raise InputError(
            "A norm bound covers floats only, since integers are not clipped, but the "
            f"type is {known.value_type}. Cast them, or leave them out."
        )


def _maxima(known: Known, bound: int) -> list[np.int64]:
    return [np.int64(1), *[np.int64(2 * bound)] * len(tensors.leaves(known.value_type))]


def _encode(
    value: Struct, scale: Tensor, norm: Tensor, level: Tensor, bound: int
) -> list[Tensor]:
    """Return a 1 that counts the client, and then each tensor's y + B."""
    factor = tagged(scale, Tag.SCALE) * level / double(tagged(norm, Tag.NORM)) * _MARGIN
    one = marked_tensors(tagged(tf.constant(1, tf.int64), Tag.ONE), NormBounded())
    # The cast rounds towards zero, which never lengthens a vector.
    integers = tensors.elementwise(
        lambda floats: tf.cast(tensors.times(floats, factor), tf.int64) + bound,
        [tagged(tensor, Tag.UPDATE) for tensor in tensors.leaves(value)],
    )
    return [one, *(tagged(tensor, Tag.BOUNDED) for tensor in integers)]


def _decode(totals: Struct, bound: int) -> list[Tensor]:
    clients, *sums = tensors.leaves(totals)
    return tensors.elementwise(lambda total: double(total - clients * bound), sums)
