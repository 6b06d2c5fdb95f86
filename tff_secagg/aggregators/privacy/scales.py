"""The sizes in a private modular sum: its scale, its sensitivity and its noise.

`noisy_ring.py` says what the scale and the signal are. All else here is in steps. Only
`Scales.sensitivity` and `Scales.noise_variance` matter to ε. The rest is for accuracy.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TypeAlias

import tensorflow as tf

from tff_secagg.aggregators.compose.tensors import Tensor, double
from tff_secagg.aggregators.modular.ring import HEADROOM, ROUNDING_VARIANCE, Ring
from tff_secagg.aggregators.privacy import skellam
from tff_secagg.aggregators.privacy.skellam import Turnout

_Number: TypeAlias = "float | Tensor"  # Known beforehand, or only in the round.

# Rounding may add this share to the noise's variance before a finer scale is worth any
# risk of wrapping: once the signal is known, and in the first round.
_NEGLIGIBLE, _BEARABLE = 0.01, 0.1
_FLOAT32_SLACK = 1 + 2**-14  # A vector is clipped by its norm in float32.


@dataclasses.dataclass(frozen=True)
class Scales:
    """The sizes for one ring. The other attributes are as for `NoisyRingMean`."""

    ring: Ring
    multiplier: float
    expected_clients: float
    turnout: Turnout | None

    def longest(self, scale: _Number) -> _Number:
        """Return the norm to which a client clips what it sends, before rounding."""
        return scale * self._window_norm

    def sensitivity(self, scale: _Number) -> _Number:
        """Return the norm within which a client's integers are.

        For m elements of norm s its square is s² + s + m/4 + √m/2, as in Kairouz et al.
        2021. Rounding seldom passes that, and `rounded_within` enforces it.
        """
        norm = self.longest(scale) * _FLOAT32_SLACK
        return (norm**2 + norm + self._lengthening) ** 0.5

    def noise_variance(self, scale: _Number) -> _Number:
        """Return the variance of the noise that ε counts on."""
        if self.turnout is not None and self.multiplier:
            return skellam.variance_for(self.multiplier, self.sensitivity(scale))
        return (self.multiplier * self.sensitivity(scale)) ** 2

    def noise_excess(self, clients: _Number) -> _Number:
        """Return how many times `noise_variance` a sum of so many clients has."""
        if self.turnout is None:
            return clients * 0 + 1
        return clients / self.turnout.honest

    def usual_errors(self, scale: _Number) -> _Number:
        """Return the variance of noise and rounding in a sum of the expected size."""
        clients = self.expected_clients
        noise = self.noise_variance(scale) * self.noise_excess(clients)
        return noise + clients * ROUNDING_VARIANCE

    def scale_for(self, signal: Tensor) -> Tensor:
        """Return a round's scale. A signal of 0 stands for one that is not known."""
        later = tf.minimum(self._finest(signal), double(self._fine_enough(_NEGLIGIBLE)))
        first = min(self._finest(self._unrelated), self._fine_enough(_BEARABLE))
        return tf.where(signal > 0, later, double(first))

    @property
    def least_signal(self) -> float:
        """The signal of one clipped value."""
        return 1 / math.sqrt(self.ring.rotation.length)

    @property
    def greatest_signal(self) -> float:
        """More than honest clients reach. Following a cheater would only add noise."""
        return 4 * self._crowd.expected_clients * self.least_signal

    @property
    def is_usable(self) -> bool:
        """Whether rounding at most doubles the noise, for unrelated values."""
        if self._crowd.usual_errors(0.0) >= self.ring.room**2:
            return False
        scale = self._finest(self._unrelated)
        return bool(self.sensitivity(scale) <= 2 * self.longest(scale))

    @property
    def usual_error(self) -> float:
        """The variance of an element's error, if the sum has half its greatest norm."""
        signal = self.expected_clients / 2 * self.least_signal
        scale, share = self._finest(signal), self.ring.rotation.share
        errors = self.usual_errors(scale) / scale**2
        return float(errors / share + signal**2 * (1 / share - 1))

    @property
    def _crowd(self) -> Scales:
        """The sizes for the largest cohort that is foreseen."""
        most = 2 * self.expected_clients
        if self.turnout is not None:
            most = self.turnout.most
        return dataclasses.replace(self, expected_clients=most)

    @property
    def _unrelated(self) -> float:
        """The signal of clipped values in unrelated directions."""
        return math.sqrt(self.expected_clients) * self.least_signal

    @functools.cached_property
    def _window_norm(self) -> float:
        """The norm allowed for the window of a unit vector.

        The window has about its share of the squared norm. Allowing for one standard
        deviation more, and not for all, keeps the noise as it is without a window.
        """
        share, sent = self.ring.rotation.share, self.ring.rotation.sent
        return math.sqrt(min(share * (1 + math.sqrt(2 * (1 - share) / sent)), 1))

    @property
    def _lengthening(self) -> float:
        sent = self.ring.rotation.sent
        return sent / 4 + math.sqrt(sent) / 2

    def _finest(self, signal: _Number) -> _Number:
        """Return the scale at which the errors and the signal, with headroom, just fit.

        Their variance is a·scale² + b·scale + c, which is solved for the ring's room.
        """
        noise = self.multiplier**2 * self.noise_excess(self.expected_clients)
        a = (HEADROOM * signal) ** 2 + noise * self._window_norm**2
        b = noise * self._window_norm
        spare = self.ring.room**2 - self.usual_errors(0.0)
        return 2 * spare / (b + (b**2 + 4 * a * spare) ** 0.5)

    def _fine_enough(self, added: float) -> float:
        """Return the scale at which rounding adds this share to the noise's variance.

        It is finer if the ring then still holds the largest possible sum.
        """
        norm = (1 + math.sqrt(1 + 4 * added * self._lengthening)) / (2 * added)
        largest_signal = self._crowd.expected_clients * self.least_signal
        safe = self._crowd._finest(largest_signal) / HEADROOM
        scale = max(norm / self._window_norm, safe)
        if self.turnout is not None and self.multiplier:
            largest = math.sqrt(skellam.MAX_LOCAL_VARIANCE * self.turnout.honest)
            scale = min(scale, largest / self.multiplier / self._window_norm)
        return scale
