"""Distributed differential privacy: the clients add the noise before the sum."""

from __future__ import annotations

import dataclasses
import functools
import math

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Skellam
from tff_secagg.aggregators.compose import tensors
from tff_secagg.aggregators.compose.adapters import UnweightedFactory
from tff_secagg.aggregators.compose.calls import described
from tff_secagg.aggregators.compose.parts import Known, Pending, Step
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.norms.thresholds import NormSetting
from tff_secagg.aggregators.privacy import skellam
from tff_secagg.aggregators.privacy.budget import MEDIAN, Budget, PrivateFactory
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

    mean = _SkellamMean(budget, turnout, checks.whole_number("bits", bits, 2, 32))
    cost = Skellam(float(budget.noise_multiplier))
    return budget.factory(mean, cost, functools.partial(skellam.vote_sum, turnout))


@dataclasses.dataclass(frozen=True)
class _SkellamMean:
    """Joins a clipped value into one unit vector, for TFF to rotate."""

    budget: Budget
    turnout: Turnout
    bits: int

    def build(self, known: Known) -> Step:
        shapes = [tf.TensorShape(t.shape) for t in tensors.leaves(known.value_type)]
        if not all(shape.is_fully_defined() for shape in shapes):
            raise InputError(
                "Distributed noise is sized by the number of values, so every shape "
                f"must be known, but the type is {known.value_type}."
            )
        sizes = [shape.num_elements() for shape in shapes]
        length = 1 << max(sum(sizes) - 1, 1).bit_length()
        padding = length - sum(sizes)
        rounded_sum = _RoundedSum(self.turnout, self.budget.value_multiplier, self.bits)
        rotated_sum = tff.aggregators.HadamardTransformFactory(
            UnweightedFactory(rounded_sum)
        ).create(tff.TensorType(np.float32, [length]))

        def join(value: Struct, terms: Struct, clipping_norm: Tensor) -> Tensor:
            factor = terms.scale / double(clipping_norm)
            pieces = [
                tf.reshape(tf.cast(tensors.times(tensor, factor), tf.float32), [-1])
                for tensor in tensors.leaves(value)
            ]
            return tf.concat([*pieces, tf.zeros([padding])], axis=0)

        def split(total: Tensor, stddev: Tensor, clipping_norm: Tensor) -> object:
            factor = double(clipping_norm) / self.budget.expected_clients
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
            output = rotated_sum.next(state, unit)
            mean, stddev = tensors.apply(
                split, output.result, output.measurements.hd.stddev, pending.limit
            )
            return Output(output.state, mean, {"noise_stddev": stddev})

        def initialize() -> Value:
            # The rotation's seed is public, and TFF moves it on each round. TFF would
            # start it from the clock, which TensorFlow's deterministic mode forbids.
            return tensors.at_server(((), np.zeros(2, np.int64)))

        return Step(initialize, next_fn)


@dataclasses.dataclass(frozen=True)
class _RoundedSum:
    """The noisy sum of rotated unit vectors."""

    turnout: Turnout
    noise_multiplier: float
    bits: int

    def build(self, known: Known) -> Step:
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

        return Step(lambda: tensors.at_server(()), next_fn)
