"""The modular sum of a mean without noise, whose step follows the last total.

The step is set so that the ring holds a total somewhat longer than the last one. A
round can miss in two ways. Its total may wrap, or be so small that rounding swamps it.
Either way the result is zeros, and the probes give the right step for the next round.
They are not rounded to the step, so that they can.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.compose import chain, tensors
from tff_secagg.aggregators.compose.chain import Built, Known, Pending, Sum
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.modular import message
from tff_secagg.aggregators.modular import ring as rings
from tff_secagg.aggregators.modular.ring import ROUNDING_VARIANCE, Ring
from tff_secagg.aggregators.norms import lone_client
from tff_secagg.aggregators.sums.fixed_point import MAX_WEIGHT
from tff_secagg.bridge.mark_types import Declaration, Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.errors import InputError
from tff_secagg.support import checks, limits

# The cohort that a ring is chosen for, if none is given. Where only a window is sent,
# room for more clients costs little.
_USUAL_CLIENTS, _USUAL_CLIENTS_WITH_A_WINDOW = 100, 500
# The step changes by at most this factor in a round. A client whose values are so many
# times too large for the ring says so, since they might overflow the checks too.
_REACH = 2.0**20
_PROBE_LEVELS = 2.0**26  # In the ring's room.
_VARIANCE_LEVELS = 2**30  # In a squared step.
_VARIANCE_SAMPLE = 4096  # So many elements tell a client's rounding error.
_FLOAT32_ERROR = 2.0**-22  # Of the rotation and its inverse, relative to the total.
# With rounding errors of this many times the total's square, a round gives no update.
_SWAMPED = 8
_USUAL_WEIGHT = 32  # For the first step, if there is no max_weight.


@dataclasses.dataclass(frozen=True)
class TunedSum(Sum):
    """The sum of finite floats in ``wire_bits`` each, as float64, for a `Mean`.

    Norm: unbiased, but rounding and sampling lengthen the total.
    """

    wire_bits: float
    expected_clients: float | None = None

    def __post_init__(self) -> None:
        if self.expected_clients is not None:
            clients = checks.within(
                "expected_clients", self.expected_clients, 1, limits.CLIENTS
            )
            checks.store(self, expected_clients=clients)

    @property
    def _clients(self) -> float:
        if self.expected_clients is not None:
            return self.expected_clients
        if self.wire_bits < rings.WHOLE_BITS:
            return _USUAL_CLIENTS_WITH_A_WINDOW
        return _USUAL_CLIENTS

    def build(self, known: Known) -> Built:
        choices = rings.candidates(rings.size_of(known.value_type), self.wire_bits)
        ring = min(choices, key=lambda ring: _relative_error(ring, self._clients))
        coder = _Coder(self, known, ring)

        def initialize() -> Value:
            unknown = tensors.at_server(np.float64(0))
            return chain.zip_at_server({"seed": message.first_seed(), "step": unknown})

        def next_fn(state: Value, pending: Pending) -> Output:
            limit, limit_at_clients = pending.limit, pending.limit_at_clients
            if limit is None:
                limit = tensors.at_server(np.float32(1))
                limit_at_clients = tff.federated_value(np.float32(1), tff.CLIENTS)
            shared = tensors.apply(coder.with_a_step, state, limit)
            at_clients = tff.federated_broadcast(shared)
            own_seed = tensors.apply(_own_seed, at_clients.seed)
            sent = tensors.apply(
                coder.encode,
                pending.value,
                pending.terms,
                limit_at_clients,
                at_clients,
                own_seed,
            )
            summed = message.secure_sum(ring, known, sent.message, Declaration())
            counts = tff.federated_secure_sum(sent.counted, 1)
            variance = tff.federated_secure_sum(
                sent.rounding_variance, np.int64(_VARIANCE_LEVELS)
            )
            decoded = tensors.apply(coder.decode, summed, counts, variance, shared)
            names = "expected_error", "wrapped", "withheld"
            return Output(decoded.state, decoded.total, {n: decoded[n] for n in names})

        return Built(initialize, next_fn)


def _headroom(ring: Ring) -> float:
    """A third of the bits beyond the first few go on room for growth."""
    spare_bits = max(ring.bits - rings.WHOLE_BITS, 0)
    return float(rings.HEADROOM * 2 ** (spare_bits / 3))


def _capacity(ring: Ring) -> int:
    """Return the number of clients whose rounding errors are as large as the total."""
    return math.floor(ring.room**2 / (1 + _headroom(ring) ** 2) / ROUNDING_VARIANCE)


def _relative_error(ring: Ring, clients: float) -> float:
    """Return the expected squared error, over the total's squared norm."""
    if clients > _capacity(ring):
        return math.inf
    rounding = clients * ROUNDING_VARIANCE
    total = (ring.room**2 - rounding) / _headroom(ring) ** 2
    return (1 + rounding / total) / ring.rotation.share - 1


def _own_seed(shared_seed: Tensor) -> Tensor:
    """Return a seed for rounding. `simulate` gives each client its own, repeatably."""
    return shared_seed + tf.random.uniform([2], 0, 2**62, tf.int64, seed=1)


@dataclasses.dataclass(frozen=True)
class _Coder:
    """The tensor work of a `TunedSum` for one type."""

    settings: TunedSum
    known: Known
    ring: Ring

    def with_a_step(self, state: Struct, limit: Tensor) -> object:
        """Return the state. The first round's step is a guess from the limit."""
        weight = 1.0
        if self.known.max_weight == MAX_WEIGHT:  # That default says nothing.
            weight = _USUAL_WEIGHT
        elif self.known.max_weight is not None:
            weight = self.known.max_weight / 2
        clients = self.settings.expected_clients or _USUAL_CLIENTS
        norm = double(limit) * weight * max(clients / 4, math.sqrt(clients))
        element = norm / math.sqrt(self.ring.rotation.length)
        guess = element * _headroom(self.ring) / self.ring.room
        return OrderedDict(
            seed=state.seed, step=tf.where(state.step > 0, state.step, guess)
        )

    def encode(
        self,
        value: Struct,
        terms: Struct,
        limit: Tensor,
        shared: Struct,
        own_seed: Tensor,
    ) -> object:
        """Return a client's message, its counts and the variance of its rounding."""
        ring, leaves, scale = self.ring, tensors.leaves(value), terms.scale
        if self.known.tag is not None:  # The attack points.
            leaves = [tagged(tensor, self.known.tag) for tensor in leaves]
            scale = tagged(scale, Tag.SCALE)
            if self.known.limited_by == "clipping":
                with tf.control_dependencies([tagged(limit, Tag.NORM)]):
                    scale = tf.identity(scale)
        counts = terms.scale > 0
        factor = tf.where(counts, scale * terms.weight / shared.step, double(0))
        vector = ring.rotation.forward(leaves, factor, shared.seed)

        longest = _REACH * ring.room * math.sqrt(ring.rotation.sent)
        squared = 2 * double(tf.nn.l2_loss(vector))
        overflows = tf.math.is_nan(squared) | (squared > longest**2)
        probes = double(message.probed(vector, shared.seed))
        probes = tf.cast(tf.math.rint(probes * (_PROBE_LEVELS / ring.room)), tf.int64)
        # Other runtimes give all clients the same seed, so their values go in too.
        integers = message.rounded(vector, own_seed + tf.reduce_sum(probes))
        sample = tf.abs(double(vector[:_VARIANCE_SAMPLE]))
        fraction = sample - tf.floor(sample)
        variance = tf.reduce_mean(fraction * (1 - fraction)) * _VARIANCE_LEVELS
        variance = tf.where(overflows, double(0), tf.math.ceil(variance))
        return OrderedDict(
            message=message.of(ring, tf.cast(integers, tf.int64), probes, shared.seed),
            counted=[*lone_client.flags(counts), tensors.as_count(overflows)],
            rounding_variance=tf.cast(variance, tf.int64),
        )

    def decode(
        self, summed: Struct, counts: Struct, variance: Tensor, shared: Struct
    ) -> object:
        """Return the total, the next state and the measurements."""
        ring, step = self.ring, shared.step
        clients, minimum, overflowed = counts
        too_many = double(clients) > _capacity(ring)
        clients = tensors.refused_if(too_many, self._crowded, clients)
        total = message.opened(ring, summed, shared.seed)
        wrapped = total.wrapped | (overflowed > 0)

        # The mean squares of an element's rounding error and of its value, in steps².
        rounding = double(variance) / _VARIANCE_LEVELS
        probed = message.mean_square(total.probes) * (ring.room / _PROBE_LEVELS) ** 2
        probed = tf.where(overflowed > 0, double((_REACH * ring.room) ** 2), probed)
        missed = wrapped | (rounding > _SWAMPED * probed)
        seen = message.mean_square(total.integers) - rounding
        signal = tf.where(missed, probed, tf.maximum(seen, rounding / _SWAMPED))

        share = ring.rotation.share
        error = rounding / share + signal * (1 / share - 1 + _FLOAT32_ERROR**2)
        error = step * tf.sqrt(tf.where(missed, signal, error))
        factor = tf.where(missed, double(0), step)
        sums = ring.rotation.back(
            total.integers, factor, shared.seed, self.known.value_type
        )

        free = ring.room**2 - double(clients) * ROUNDING_VARIANCE
        change = tf.maximum(_headroom(ring) * tf.sqrt(signal / free), 1 / _REACH)
        next_step = step * rings.followed(double(1), change, wrapped)
        # Zeros say nothing of the next total, and a lone client's norm must not show.
        alone = lone_client.is_alone(clients, minimum)
        is_silent = alone | (~missed & tf.equal(signal, 0))
        return OrderedDict(
            total=tensors.pack(self.known.value_type, sums),
            state=OrderedDict(
                seed=message.next_seed(shared.seed),
                step=tf.where(is_silent, step, next_step),
            ),
            expected_error=tf.where(alone, double(0), error),
            wrapped=tensors.as_count(wrapped & ~alone),
            withheld=tensors.as_count(missed | alone),
        )

    @property
    def _crowded(self) -> InputError:
        return InputError(
            f"wire_bits={self.settings.wire_bits:g} is too few for this cohort: its "
            f"ring has room for the rounding of {_capacity(self.ring):,} clients. Give "
            "the cohort's size as expected_clients, or raise wire_bits."
        )
