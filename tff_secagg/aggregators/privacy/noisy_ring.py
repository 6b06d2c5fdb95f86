"""The private mean over a modular sum, with noise from the clients or the server.

A client rotates its clipped value, multiplies it by a *scale*, and rounds it. Why ε
holds, whatever the scale, the seed and the value:

1. The client rounds again until the L2 norm of its integers is within `sensitivity`,
   which depends on the scale alone. Zeros stay zeros. So one client moves the sum of
   the integers by no more than that.
2. Integer noise is added, of the noise multiplier times that sensitivity.
3. Residues, checksum and probes are all linear, and the noise goes into each of them.
   So what the server decodes is a function of the noisy sum alone. That covers the
   result, whether it wrapped, and the next round's scale.

A finer scale makes rounding lengthen a vector less, and so needs less noise beside the
clipping norm. The scale is the finest at which the ring holds the noise and a *signal*
somewhat larger than the last. The signal is the root mean square of the elements of
the rotated sum, without noise, in clipping norms.
"""

from __future__ import annotations

import dataclasses
import math
from collections import OrderedDict

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Gaussian
from tff_secagg.aggregators.compose import chain, noise, tensors
from tff_secagg.aggregators.compose.chain import Built, Known, Pending, Sum
from tff_secagg.aggregators.compose.tensors import Output, Struct, Tensor, Value, double
from tff_secagg.aggregators.modular import message
from tff_secagg.aggregators.modular import ring as rings
from tff_secagg.aggregators.modular.ring import ROUNDING_VARIANCE, Ring
from tff_secagg.aggregators.privacy import release
from tff_secagg.aggregators.privacy.scales import Scales
from tff_secagg.aggregators.privacy.skellam import Turnout
from tff_secagg.bridge.mark_types import Declaration, Tag
from tff_secagg.bridge.marks import tagged
from tff_secagg.errors import InputError

# A client rounds at most this often. Each try shortens its vector twice as much as the
# one before, and the last to zero. The first try nearly always succeeds.
_MOST_TRIES = 40
_ATTACKERS_NORM = 2.0**50  # In steps. An attacker skips every bound but int64's.


@dataclasses.dataclass(frozen=True)
class NoisyRingMean(Sum):
    """The noisy sum of clipped floats, divided by ``expected_clients``.

    Norm: takes ``Pending.limit`` for the clipping norm, and enforces it again.

    Attributes:
        multiplier: The noise over the sensitivity.
        turnout: Who adds the noise. With None it is the server.
        bits: The width of the ring, if there is no ``wire_bits``.
    """

    multiplier: float
    expected_clients: float
    turnout: Turnout | None
    wire_bits: float | None
    bits: int = rings.MAX_BITS

    def build(self, known: Known) -> Built:
        scales = self._scales(rings.size_of(known.value_type))
        coder = _Coder(known, scales)

        def initialize() -> Value:
            unknown = tensors.at_server(np.float64(0))
            seed = message.first_seed()
            return chain.zip_at_server({"seed": seed, "signal": unknown})

        def next_fn(state: Value, pending: Pending) -> Output:
            sent, ones = tensors.apply(
                coder.encode,
                pending.value,
                pending.terms,
                pending.limit_at_clients,
                tff.federated_broadcast(state),
            )
            if self.turnout is None:
                declared = Declaration(within_sensitivity=True)
                exact = message.secure_sum(scales.ring, known, sent, declared)
                noisy = tensors.apply(coder.with_gaussian_noise, exact, state)
                noisy = release.declared_noisy(noisy, Gaussian(self.multiplier))
                clients = tensors.at_server(np.float64(self.expected_clients))
            else:
                declared = self.turnout.declaration(self.multiplier)
                noisy = message.secure_sum(scales.ring, known, sent, declared)
                clients = self.turnout.contributors(ones)
            decoded = tensors.apply(coder.decode, noisy, clients, pending.limit, state)
            names = "noise_stddev", "expected_error", "wrapped"
            return Output(decoded.state, decoded.mean, {n: decoded[n] for n in names})

        return Built(initialize, next_fn)

    def _scales(self, size: int) -> Scales:
        """Choose the ring, or refuse one in which rounding would swamp the values."""

        def in_ring(ring: Ring) -> Scales:
            return Scales(ring, self.multiplier, self.expected_clients, self.turnout)

        if self.wire_bits is not None:
            name, given = "wire_bits", self.wire_bits
            choices = rings.candidates(size, self.wire_bits)
        else:
            name, given = "bits", self.bits
            choices = [Ring.for_all(size, self.bits)]
        if usable := [scales for scales in map(in_ring, choices) if scales.is_usable]:
            return min(usable, key=lambda scales: scales.usual_error)
        wider = range(math.ceil(given), rings.MAX_BITS + 1)
        enough = [b for b in wider if in_ring(Ring.for_all(size, b)).is_usable]
        advice = f"Use {name}={enough[0]} or more" if enough else "Lower the noise"
        raise InputError(
            f"{name}={given:g} is too few for {size:,} values from "
            f"{self.expected_clients:g} clients with this noise: rounding would swamp "
            f"the values. {advice}."
        )


def rounded_within(vector: Tensor, longest: Tensor, sensitivity: Tensor) -> Tensor:
    """Clip a vector to ``longest``, and round it to int64 within ``sensitivity``."""
    norm = tf.sqrt(2 * double(tf.nn.l2_loss(vector)))
    clipped = tensors.clipping_scale(norm, longest)

    def rounded(tries: Tensor) -> tuple[Tensor, Tensor]:
        factor = tf.cast(clipped * (1 - 2 ** (tries - _MOST_TRIES)), tf.float32)
        shorter = tf.math.multiply_no_nan(vector, factor)
        return tries + 1, message.rounded(shorter, noise.fresh_seed())

    def too_long(tries: Tensor, whole: Tensor) -> Tensor:
        squared = 2 * tf.nn.l2_loss(double(whole))
        return tf.math.is_nan(squared) | (squared > sensitivity**2 * (1 - 2**-30))

    _, whole = tf.while_loop(too_long, lambda n, _: rounded(n), rounded(double(1)))
    return tf.cast(whole, tf.int64)


@dataclasses.dataclass(frozen=True)
class _Coder:
    """The tensor work of a `NoisyRingMean` for one type."""

    known: Known
    scales: Scales

    def encode(
        self, value: Struct, terms: Struct, limit: Tensor, state: Struct
    ) -> object:
        """Return a client's message, with any noise of its own, and a 1 to count it."""
        scales, ring = self.scales, self.scales.ring
        scale = scales.scale_for(state.signal)
        leaves = [tagged(tensor, Tag.UPDATE) for tensor in tensors.leaves(value)]
        in_norms = tagged(terms.scale, Tag.SCALE) / double(tagged(limit, Tag.NORM))
        vector = ring.rotation.forward(leaves, in_norms * scale, state.seed)

        is_honest = tagged(double(1), Tag.HONEST) > 0
        integers = rounded_within(
            vector,
            tf.where(is_honest, scales.longest(scale), double(_ATTACKERS_NORM)),
            tf.where(is_honest, scales.sensitivity(scale), double(2 * _ATTACKERS_NORM)),
        )
        if scales.turnout is not None and scales.multiplier:
            share = scales.noise_variance(scale) / scales.turnout.honest
            integers = noise.add_skellam(integers, share)
        return self._message(integers, state.seed), tagged(tf.constant(1), Tag.ONE)

    def with_gaussian_noise(self, summed: Struct, state: Struct) -> object:
        """Add the server's noise as one more message.

        The sum is whole, so rounding the noise equals rounding the noisy sum.
        """
        scale = self.scales.scale_for(state.signal)
        stddev = tf.sqrt(self.scales.noise_variance(scale))
        draws = tf.cast(tf.math.rint(noise.gaussian(summed.update) * stddev), tf.int64)
        own = self._message(tf.ensure_shape(draws, summed.update.shape), state.seed)
        return message.added(self.scales.ring, summed, own)

    def decode(
        self, noisy: Struct, clients: Tensor, limit: Tensor, state: Struct
    ) -> object:
        """Return the mean, the next state and the measurements."""
        scales, rotation = self.scales, self.scales.ring.rotation
        scale = scales.scale_for(state.signal)
        total = message.opened(scales.ring, noisy, state.seed)
        seen = tf.where(
            total.wrapped,
            message.mean_square(total.probes),
            message.mean_square(total.integers),
        )
        # Mean squares of an element, in steps².
        noise_variance = scales.noise_variance(scale) * scales.noise_excess(clients)
        errors = noise_variance + clients * ROUNDING_VARIANCE
        signal = tf.maximum(seen - errors, 0)

        # A cohort that is larger than expected adds more noise. The ring finds room
        # for that as for a larger signal, but it needs no headroom.
        more_noise = tf.maximum(errors - scales.usual_errors(scale), 0)
        wanted = tf.sqrt(signal + more_noise / rings.HEADROOM**2) / scale
        wanted = tf.maximum(wanted, double(scales.least_signal))
        previous = tf.where(state.signal > 0, state.signal, wanted)
        next_signal = rings.followed(previous, wanted, total.wrapped)

        step = double(limit) / scale / scales.expected_clients
        factor = tf.where(total.wrapped, double(0), step)
        mean = rotation.back(total.integers, factor, state.seed, self.known.value_type)
        dtypes = tensors.dtypes(self.known.value_type)
        error = errors / rotation.share + signal * (1 / rotation.share - 1)
        error = tf.where(total.wrapped, signal, error)
        return OrderedDict(
            mean=tensors.pack(
                self.known.value_type, list(map(tensors.cast_saturating, mean, dtypes))
            ),
            state=OrderedDict(
                seed=message.next_seed(state.seed),
                signal=tf.minimum(next_signal, double(scales.greatest_signal)),
            ),
            noise_stddev=tf.cast(
                step * tf.sqrt(noise_variance / rotation.share), tf.float32
            ),
            expected_error=step * tf.sqrt(error),
            wrapped=tensors.as_count(total.wrapped),
        )

    def _message(self, integers: Tensor, seed: Tensor) -> dict[str, Tensor]:
        probes = message.probed(integers, seed)
        return message.of(self.scales.ring, integers, probes, seed)
