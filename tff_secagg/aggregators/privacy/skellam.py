"""Sums of integers with Skellam noise from each client (Agarwal et al. 2021).

Skellam noise is the difference of two Poisson draws. It is an integer, and a sum of
such noises is Skellam again, so each client can add a share before the secure sum. The
sum is taken in a ring of a fixed number of bits. `fit_to_ring` finds the finest scale
at which values, rounding and noise together stay within that ring.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Skellam, to_text
from tff_secagg.aggregators.compose import noise, tensors
from tff_secagg.aggregators.compose.tensors import Tensor, Value, double
from tff_secagg.aggregators.sums.encoding import Rounding, to_integers
from tff_secagg.bridge.mark_types import Declaration
from tff_secagg.bridge.marks import marked
from tff_secagg.errors import InputError

# The ring holds this many standard deviations of a coordinate's sum on each side.
_STDDEVS = 6
# Poisson samplers lose accuracy at much higher rates.
_MAX_LOCAL_VARIANCE = 2.0**33


@dataclasses.dataclass(frozen=True)
class Turnout:
    """The numbers of clients that noise and ring are sized for.

    Attributes:
        fewest: With fewer contributors the round aborts.
        honest: How many of those surely add their noise.
        most: The most contributors that the ring has room for.
    """

    fewest: int
    honest: int
    most: int


@dataclasses.dataclass(frozen=True)
class SkellamSum:
    """A modular sum that costs no more than a Gaussian with ``noise_multiplier``.

    Attributes:
        sensitivity: The largest L2 norm of a client's integers.
        votes: They are a quantile's votes, and not an update.
    """

    turnout: Turnout
    noise_multiplier: float
    sensitivity: float
    bits: int
    votes: bool = False

    @property
    def variance(self) -> float:
        """The variance of the noise from the honest clients together.

        At a whole order α, Skellam noise of variance μ has a Rényi divergence of at
        most αΔ₂²/2μ + ((2α − 1)Δ₂² + 6Δ₁)/4μ². Integers have Δ₁ ≤ Δ₂², so for α ≥ 2
        that is at most (αΔ₂²/2μ)(1 + 9/4μ), which 9/4 more variance makes up for.
        """
        if not self.noise_multiplier:
            return 0.0
        return (self.noise_multiplier * self.sensitivity) ** 2 + 9 / 4

    def __call__(self, integers: Value) -> Value:
        """Return the noisy sum of one integer tensor at the clients, as float64."""
        modulus = 2**self.bits

        def add_noise(tensor: Tensor) -> Tensor:
            local = self.variance / self.turnout.honest
            return noise.add_skellam(tf.cast(tensor, tf.int64), local)

        def centred(total: Tensor) -> Tensor:
            return double((total + modulus // 2) % modulus - modulus // 2)

        corrupt = None
        if self.noise_multiplier:
            corrupt = self.turnout.fewest - self.turnout.honest
        declared = Declaration(
            min_contributors=self.turnout.fewest,
            corrupt_clients=corrupt,
            hide_carries=True,
            votes=self.votes,
            costs=to_text([Skellam(float(self.noise_multiplier))]),
        )
        noisy = marked(tensors.apply(add_noise, integers), declared)
        total = tff.backends.mapreduce.federated_secure_modular_sum(
            noisy, np.int64(modulus)
        )
        return tensors.apply(centred, total)


def vote_sum(turnout: Turnout, count_stddev: float) -> Callable[[Value], Value]:
    """Return a function that sums votes of -1, 0 or 1, with noise from the clients."""
    # Votes are sent as ±64, so that the extra variance of 9/4 hardly matters.
    skellam = SkellamSum(turnout, 2 * count_stddev, sensitivity=64, bits=0, votes=True)
    spread = math.sqrt(skellam.variance * turnout.most / turnout.honest)
    largest_sum = skellam.sensitivity * turnout.most + 2 * _STDDEVS * spread
    skellam = dataclasses.replace(skellam, bits=math.ceil(math.log2(largest_sum)) + 2)
    scale = int(skellam.sensitivity)

    def noisy_sum(votes: Value) -> Value:
        total = skellam(tensors.apply(lambda vote: vote * scale, votes))
        return tensors.apply(lambda scaled: scaled / scale, total)

    return noisy_sum


def fit_to_ring(
    turnout: Turnout, noise_multiplier: float, bits: int, length: int
) -> tuple[SkellamSum, float]:
    """Return the finest sum that fits, and the scale for rotated unit vectors.

    A coordinate of the sum has the variance of the signal (at worst, all clients send
    the same vector, spread evenly by the rotation), of the rounding and of the noise.
    """

    def fit(bits: int) -> tuple[float, float]:
        # The noise is sized for the fewest honest clients, so the most add too much.
        excess = turnout.most / turnout.honest
        room = (2 ** (bits - 1) / _STDDEVS) ** 2 - turnout.most / 4 - excess * 9 / 4
        squared = max(room, 0) / (
            turnout.most**2 / length + noise_multiplier**2 * excess
        )
        if noise_multiplier:
            cap = _MAX_LOCAL_VARIANCE * turnout.honest / noise_multiplier**2
            squared = min(squared, cap)
        # Rounding a vector of length s keeps its squared length within
        # s² + s + length/4 + √length/2 with a probability above 0.39.
        spare = squared - length / 4 - math.sqrt(length) / 2
        return math.sqrt(squared), math.sqrt(max(spare, 0) + 1 / 4) - 1 / 2

    def usable(bits: int) -> bool:
        sensitivity, scale = fit(bits)
        return scale >= max(sensitivity / 2, 1)

    if not usable(bits):
        needed = next((more for more in range(bits, 33) if usable(more)), None)
        advice = f"Use bits={needed} or more" if needed else "Lower noise_multiplier"
        raise InputError(
            f"bits={bits} is too few for {length} values from up to {turnout.most} "
            f"clients with this noise: rounding would swamp the values. {advice}."
        )
    sensitivity, scale = fit(bits)
    return SkellamSum(turnout, noise_multiplier, sensitivity, bits), scale


def round_within(vector: Tensor, scale: float, sensitivity: float) -> Tensor:
    """Scale a vector of norm up to 1, and round it until its norm is small enough."""
    # The float32 rotation may have lengthened the vector a little.
    factor = scale / tf.maximum(tensors.norm([double(vector)], 2), 1)
    limit = sensitivity**2 * tensors.SHRINK

    def rounded() -> list[Tensor]:
        return [to_integers(vector, factor, Rounding.STOCHASTIC)]

    def too_long(integers: Tensor) -> Tensor:
        return 2 * tf.nn.l2_loss(double(integers)) > limit

    (integers,) = tf.while_loop(too_long, lambda _: rounded(), rounded())
    return integers
