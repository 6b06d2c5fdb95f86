"""Distributed differential privacy: the clients add the noise before the sum.

After clipping, a client joins its tensors into one vector of norm at most 1. A shared
random rotation spreads that norm evenly, so that each element needs few bits. The
client rounds the vector, adds its share of the Skellam noise, and the sum is taken
modulo 2**bits. `skellam.py` sizes the noise and the scale for that ring.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Skellam
from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.chain import (
    Built,
    Chain,
    Known,
    Pending,
    Sum,
)
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.compose.transform import Transforms
from tff_secagg.aggregators.norms.thresholds import NormSetting
from tff_secagg.aggregators.privacy import skellam
from tff_secagg.aggregators.privacy.budget import MEDIAN, Budget, PrivateFactory
from tff_secagg.aggregators.privacy.rotation import Rotation
from tff_secagg.aggregators.privacy.skellam import Turnout
from tff_secagg.bridge.mark_types import Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.errors import InputError
from tff_secagg.support import checks


@described
def distributed_private_mean(
    noise_multiplier: float,
    expected_clients: float,
    *,
    min_clients: int | None = None,
    corrupt_clients: int = 0,
    max_clients: int | None = None,
    clip: NormSetting = MEDIAN,
    zero: NormSetting = None,
    bits: int = 20,
    transform: Transforms = None,
) -> PrivateFactory:
    """Return an unweighted factory for a mean that is private even from the server.

    Each client clips, rotates and rounds its value and adds Skellam noise, and the sum
    is taken modulo ``2**bits``.

    Args:
        noise_multiplier: Noise over sensitivity, for the whole round, from the fewest
            honest contributors allowed.
        expected_clients: What the sum is divided by, however many contributed.
        min_clients: With fewer contributors the round aborts before anything is
            unmasked. By default ``expected_clients``, which allows no dropout.
        corrupt_clients: How many contributors may add no noise, or reveal theirs. An
            `Attack` by more clients is refused.
        max_clients: The most contributors that the ring has room for; by default
            twice ``expected_clients``.
        clip: The L2 clipping norm: a number or a `Quantile`.
        zero: The L∞ zeroing norm: None, a number or a `Quantile`.
        bits: The width of the ring, from 2 to 32: the bits sent for each element,
            after padding to a power of two.
        transform: A `Transform`, or a list of them, to run after the clipping. The
            noise is added to what it returns.

    Returns:
        An unweighted factory that is a `PrivateAggregator` too. It takes floats only.
        Its measurements are the thresholds and ``noise_stddev``, the standard
        deviation of the noise in each element of the result.

    Raises:
        InputError: A setting is out of range, nothing is clipped, or the quantiles'
            votes would use up the whole budget.

    Example:
        >>> import tff_secagg as sa
        >>> sa.distributed_private_mean(1.0, 20, min_clients=15, clip=1.0)
        distributed_private_mean(1.0, 20, min_clients=15, clip=1.0)
    """
    budget = Budget.of(noise_multiplier, expected_clients, clip, zero)
    expected = budget.expected_clients
    if min_clients is None:
        min_clients = math.floor(expected)
    if max_clients is None:
        max_clients = math.ceil(2 * expected)
    fewest = checks.whole_number("min_clients", min_clients, 1, int(expected))
    corrupt = checks.whole_number("corrupt_clients", corrupt_clients, 0, fewest - 1)
    most = checks.whole_number("max_clients", max_clients, math.ceil(expected))
    turnout = Turnout(fewest, fewest - corrupt, most)

    bits = checks.whole_number("bits", bits, 2, 32)
    noisy_mean = Chain(
        (_UnitVector(expected), Rotation()),
        _NoisyModularSum(turnout, budget.value_multiplier, bits),
    )
    cost = Skellam(float(budget.noise_multiplier))
    vote_sum = functools.partial(skellam.vote_sum, turnout)
    return budget.factory(transform, noisy_mean, cost, vote_sum)


@dataclasses.dataclass(frozen=True)
class _UnitVector:
    """Joins a clipped value into one vector, padded to a power of two.

    On the way back, it divides by ``expected_clients`` and restores the tensors.

    Norm: divides by the clipping norm, so the vector's is at most 1.
    """

    expected_clients: float

    def build(self, known: Known, rest: Chain) -> Built:
        shapes = tensors.shapes(known.value_type)
        if not all(shape.is_fully_defined() for shape in shapes):
            raise InputError(
                "Distributed noise is sized by the number of values, so every shape "
                f"must be known, but the type is {known.value_type}."
            )
        sizes = [shape.num_elements() for shape in shapes]
        length = 1 << max(sum(sizes) - 1, 1).bit_length()
        padding = length - sum(sizes)
        inner = rest.build(Known(tff.TensorType(np.float32, [length])))

        def join(value: Struct, terms: Struct, clipping_norm: Tensor) -> Tensor:
            factor = terms.scale / double(clipping_norm)
            pieces = [
                tf.reshape(tf.cast(tensors.times(tensor, factor), tf.float32), [-1])
                for tensor in tensors.leaves(value)
            ]
            return tf.concat([*pieces, tf.zeros([padding])], axis=0)

        def split(total: Tensor, stddev: Tensor, clipping_norm: Tensor) -> object:
            factor = double(clipping_norm) / self.expected_clients
            *pieces, _ = tf.split(double(total) * factor, [*sizes, padding])
            mean = [
                tf.reshape(tensors.cast_saturating(piece, dtype), shape)
                for piece, dtype, shape in zip(
                    pieces, tensors.dtypes(known.value_type), shapes, strict=True
                )
            ]
            reported = tf.cast(stddev * factor, tf.float32)
            return tensors.pack(known.value_type, mean), reported

        def next_fn(state: Value, pending: Pending) -> Output:
            unit = tensors.apply(
                join, pending.value, pending.terms, pending.limit_at_clients
            )
            output = inner.next(state, Pending(unit, None))
            mean, stddev = tensors.apply(
                split, output.result, output.measurements["stddev"], pending.limit
            )
            return Output(output.state, mean, {"noise_stddev": stddev})

        return Built(inner.initialize, next_fn)


@dataclasses.dataclass(frozen=True)
class _NoisyModularSum(Sum):
    """The sum of rotated unit vectors, with noise from each client.

    Norm: rounding is repeated until the integers are within the sensitivity.
    """

    turnout: Turnout
    noise_multiplier: float
    bits: int

    def build(self, known: Known) -> Built:
        (length,) = known.value_type.shape
        noisy_sum, scale = skellam.fit_to_ring(
            self.turnout, self.noise_multiplier, self.bits, length
        )

        def encode(vector: Tensor) -> tuple[Tensor, Tensor]:
            integers = skellam.round_within(vector, scale, noisy_sum.sensitivity)
            return integers, tagged(tf.constant(1), Tag.ONE)

        def decode(total: Tensor, clients: Tensor) -> object:
            variance = noisy_sum.variance * double(clients) / self.turnout.honest
            return tensors.checked(
                (tf.cast(total / scale, tf.float32), tf.sqrt(variance) / scale),
                (clients >= self.turnout.fewest) & (clients <= self.turnout.most),
                f"The distributed private mean is sized for {self.turnout.fewest} to "
                f"{self.turnout.most} contributors. Change min_clients or max_clients.",
            )

        def next_fn(state: Value, pending: Pending) -> Output:
            integers, one = tensors.apply(encode, pending.value)
            total = noisy_sum(integers)
            # The server knows who contributed, so their number costs no privacy.
            clients = tff.federated_secure_sum(one, 1)
            result, stddev = tensors.apply(decode, total, clients)
            return Output(state, result, {"stddev": stddev})

        return Built(chain.no_state, next_fn)
