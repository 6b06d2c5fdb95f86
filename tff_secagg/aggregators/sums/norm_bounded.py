"""Sums of clipped values, in integers whose norm a verifying protocol can check.

With update u, clipping norm C and an integer bound B, a client sends y + B, where y is
u·ω/C rounded towards zero, and the level ω ≤ B stands for its weight. Rounding towards
zero never lengthens a vector. So ‖y‖ ≤ ω, whatever C is in this round. A proof can
check that claim, and noise can be sized for a sensitivity of exactly C.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.chain import Built, Known, Pending, Precision, Sum
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.sums import encoding
from tff_secagg.aggregators.sums.encoding import LANE_BITS, MAX_BITS, Rounding
from tff_secagg.bridge.mark_types import Declaration, Tag
from tff_secagg.bridge.marks import marked_tensors, protocol_verifies, tagged
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_PROVEN_BITS = 26  # The widest y + B whose norm the proofs can bound.
_PROVEN_BOUND: int = 2 ** (_PROVEN_BITS - 1) - 1
# Covers float64's rounding in the norm and in the product, so honest clients pass.
_MARGIN = 1 - 2**-36


@dataclasses.dataclass(frozen=True)
class NormBoundedSum(Sum):
    """The unweighted sum of clipped values, as float64. Every level is B.

    Norm: never grows.

    Attributes:
        bits: Bits for each float. No more than 44 are used, which is one integer, and
            no more than can be proven if the protocol verifies.
    """

    bits: int

    def __post_init__(self) -> None:
        checks.store(self, bits=checks.whole_number("bits", self.bits, 2, MAX_BITS))

    def build(self, known: Known) -> Built:
        _check_floats(known)
        bits = min(self.bits, LANE_BITS)
        # B is a multiple of this, so dropping the bits that cannot be proven is exact.
        coarse_unit = 2 ** max(bits - _PROVEN_BITS, 0)
        full_bound = 2 ** (bits - 1) - coarse_unit

        def bound_in_use(verifies: Tensor) -> Tensor:
            bounds = np.int64(full_bound // coarse_unit), np.int64(full_bound)
            return tf.where(verifies, *bounds)

        def maxima(verifies: Tensor) -> list[Tensor]:
            return _maxima(known, tf.constant(1, tf.int64), bound_in_use(verifies))

        def encode(
            value: Struct, terms: Struct, norm: Tensor, verifies: Tensor
        ) -> object:
            bound = bound_in_use(verifies)
            return _encode(value, terms.scale, norm, double(bound), bound)

        def decode(totals: Struct, norm: Tensor, verifies: Tensor) -> object:
            bound = bound_in_use(verifies)
            step = double(norm) / double(bound)
            sums = [total * step for total in _decode(totals, bound)]
            return tensors.pack(known.value_type, sums)

        def next_fn(state: Value, pending: Pending) -> Output:
            verifies = protocol_verifies()
            sent = tensors.apply(
                encode,
                pending.value,
                pending.terms,
                pending.limit_at_clients,
                tff.federated_value(verifies, tff.CLIENTS),
            )
            largest = tff.tensorflow.computation(maxima, np.bool_)(verifies)
            totals = tff.federated_secure_sum(sent, largest)
            at_server = tensors.at_server(verifies)
            total = tensors.apply(decode, totals, pending.limit, at_server)
            return Output(state, total, {})

        return Built(chain.no_state, next_fn)


@dataclasses.dataclass(frozen=True)
class LevelledSum(Sum):
    """The sum for a `Mean` whose weights are proven too.

    A proof ties each y to its level, so the levels are encoded and summed here, beside
    the values. One integer step is worth C / Σω of the mean. So this sum decodes
    straight to the mean, and measures ``total_weight``.

    Norm: never grows.
    """

    def precision(self, known: Known) -> Precision:
        shapes = [leaf.shape for leaf in tensors.leaves(known.value_type)]
        size = sum(math.prod(n or 1 for n in shape or ()) for shape in shapes)
        # Rounding takes about √(size / 3) off ‖y‖. Under this level, that is 1% of ω.
        level = math.ceil(min(64 * math.sqrt(size), _PROVEN_BOUND / 16))
        return Precision(bits=_PROVEN_BITS, least_weight=level / _PROVEN_BOUND)

    def build(self, known: Known) -> Built:
        _check_floats(known)
        bound, cap = _PROVEN_BOUND, known.max_weight or 1

        def encode(value: Struct, terms: Struct, norm: Tensor) -> object:
            weight = tagged(tf.where(terms.kept, terms.weight, double(0)), Tag.WEIGHT)
            level = tf.floor(weight / cap * bound)
            return OrderedDict(
                update=_encode(value, terms.scale, norm, level, bound),
                weight=tagged(tf.cast(level, tf.int64), Tag.BOUNDED_BY),
            )

        def decode(totals: Struct, levels: Tensor, norm: Tensor) -> object:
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
            maxima = _maxima(known, np.int64(1), np.int64(bound))
            totals = tff.federated_secure_sum(sent.update, maxima)
            levels = tff.federated_secure_sum(sent.weight, np.int64(bound))
            mean, weight = tensors.apply(decode, totals, levels, pending.limit)
            return Output(state, mean, {"total_weight": weight})

        return Built(chain.no_state, next_fn)


def _check_floats(known: Known) -> None:
    assert known.limited_by == "clipping"
    if any(dtype.is_integer for dtype in tensors.dtypes(known.value_type)):
        raise InputError(
            "A norm bound covers floats only, since integers are not clipped, but the "
            f"type is {known.value_type}. Cast them, or leave them out."
        )


def _maxima(known: Known, one: Tensor, bound: Tensor) -> list[Tensor]:
    """Return the largest value of each integer that `_encode` makes."""
    largest = bound + bound
    return [one, *(largest for _ in tensors.leaves(known.value_type))]


def _encode(
    value: Struct, scale: Tensor, norm: Tensor, level: Tensor, bound: Tensor | int
) -> list[Tensor]:
    """Return a 1 that counts the client, and then each tensor's y + B."""
    factor = tagged(scale, Tag.SCALE) * level / double(tagged(norm, Tag.NORM)) * _MARGIN
    one = tagged(tf.constant(1, tf.int64), Tag.ONE)
    one = marked_tensors(one, Declaration(norm_bounded=True))
    integers = tensors.elementwise(
        lambda floats: encoding.to_integers(
            floats, factor, Rounding.TOWARDS_ZERO, bound
        ),
        [tagged(tensor, Tag.UPDATE) for tensor in tensors.leaves(value)],
    )
    return [one, *(tagged(tensor, Tag.BOUNDED) for tensor in integers)]


def _decode(totals: Struct, bound: Tensor | int) -> list[Tensor]:
    clients, *sums = tensors.leaves(totals)
    return tensors.elementwise(
        lambda total: encoding.from_integers(total, clients, bound), sums
    )
