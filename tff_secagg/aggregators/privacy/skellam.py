"""Skellam noise from each client (Agarwal et al. 2021).

Skellam noise is the difference of two Poisson draws. It is an integer, and a sum of
such noises is Skellam again, so each client can add a share before a modular sum.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import Skellam, to_text
from tff_secagg.aggregators.compose import noise, tensors
from tff_secagg.aggregators.compose.tensors import Tensor, Value, double
from tff_secagg.bridge.mark_types import Declaration
from tff_secagg.bridge.marks import marked

_Number = TypeVar("_Number", float, Tensor)

# Poisson samplers lose accuracy at much higher rates.
MAX_LOCAL_VARIANCE = 2.0**33
# Votes are sent as ±64, so that the extra variance of 9/4 hardly matters.
_VOTE = 64
_VOTE_STDDEVS = 12  # Their ring holds this many standard deviations, four times over.


@dataclasses.dataclass(frozen=True)
class Turnout:
    """The numbers of clients that noise and ring are sized for.

    Attributes:
        fewest: With fewer contributors the round aborts.
        honest: How many of those surely add their noise.
        most: With more the round fails.
    """

    fewest: int
    honest: int
    most: int

    def declaration(self, multiplier: float) -> Declaration:
        """Return what is declared of a sum to which the clients add their noise."""
        corrupt = None
        if multiplier:
            corrupt = self.fewest - self.honest
        return Declaration(
            min_contributors=self.fewest,
            corrupt_clients=corrupt,
            hide_carries=True,
            costs=to_text([Skellam(float(multiplier))]),
        )

    def contributors(self, ones: Value) -> Value:
        """Return the number of contributors as float64, if it is one that is allowed.

        The server knows who contributed, so their number costs no privacy.
        """

        def checked(clients: Tensor) -> Tensor:
            return tensors.checked(
                double(clients),
                (clients >= self.fewest) & (clients <= self.most),
                f"The distributed private mean is sized for {self.fewest} to "
                f"{self.most} contributors. Change min_clients or max_clients.",
            )

        return tensors.apply(checked, tff.federated_secure_sum(ones, 1))


def variance_for(multiplier: float, sensitivity: _Number) -> _Number:
    """Return the variance that costs no more than a Gaussian with this multiplier.

    At a whole order α, Skellam noise of variance μ has a Rényi divergence of at most
    αΔ₂²/2μ + ((2α − 1)Δ₂² + 6Δ₁)/4μ². Integers have Δ₁ ≤ Δ₂², so for α ≥ 2 that is at
    most (αΔ₂²/2μ)(1 + 9/4μ), which 9/4 more variance makes up for.
    """
    return (multiplier * sensitivity) ** 2 + 9 / 4


def vote_sum(turnout: Turnout, count_stddev: float) -> Callable[[Value], Value]:
    """Return a function that sums votes of -1, 0 or 1, with noise from the clients."""
    multiplier, local_variance = 2 * count_stddev, 0.0
    if multiplier:
        local_variance = variance_for(multiplier, float(_VOTE)) / turnout.honest
    spread = math.sqrt(local_variance * turnout.most)
    largest_sum = _VOTE * turnout.most + _VOTE_STDDEVS * spread
    modulus = 2 ** (math.ceil(math.log2(largest_sum)) + 2)

    def add_noise(vote: Tensor) -> Tensor:
        scaled = tf.cast(vote, tf.int64) * _VOTE
        if not multiplier:
            return scaled
        return noise.add_skellam(scaled, local_variance)

    def centred(total: Tensor) -> Tensor:
        return double((total + modulus // 2) % modulus - modulus // 2) / _VOTE

    def noisy_sum(votes: Value) -> Value:
        declared = turnout.declaration(multiplier) | Declaration(votes=True)
        noisy = marked(tensors.apply(add_noise, votes), declared)
        total = tff.backends.mapreduce.federated_secure_modular_sum(
            noisy, np.int64(modulus)
        )
        return tensors.apply(centred, total)

    return noisy_sum
