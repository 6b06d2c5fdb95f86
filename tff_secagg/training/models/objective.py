"""What a model's outputs mean: how they are trained, and how they are scored."""

from __future__ import annotations

import dataclasses

import numpy as np
import tensorflow as tf

from tff_secagg.data.checks import Array

_losses, _metrics = tf.keras.losses, tf.keras.metrics


@dataclasses.dataclass(frozen=True)
class Classes:
    """A logit or a probability for each class."""

    logits: bool

    def loss(self) -> tf.keras.losses.Loss:
        return _losses.SparseCategoricalCrossentropy(from_logits=self.logits)

    def metric(self) -> tf.keras.metrics.Metric:
        return _metrics.SparseCategoricalAccuracy()

    def score(self, y: Array, outputs: Array) -> dict[str, float]:
        accuracy = float(np.mean((outputs.argmax(1) == y) & ~np.isnan(outputs).any(1)))
        return {"accuracy": accuracy, "loss": self.loss()(y, outputs).numpy()}


@dataclasses.dataclass(frozen=True)
class Binary:
    """One logit or probability, for the second of two classes."""

    logits: bool

    @property
    def _threshold(self) -> float:
        return 0.0 if self.logits else 0.5

    def loss(self) -> tf.keras.losses.Loss:
        return _losses.BinaryCrossentropy(from_logits=self.logits)

    def metric(self) -> tf.keras.metrics.Metric:
        return _metrics.BinaryAccuracy(threshold=self._threshold)

    def score(self, y: Array, outputs: Array) -> dict[str, float]:
        outputs = outputs.ravel()
        accuracy = float(
            np.mean(((outputs > self._threshold) == y) & ~np.isnan(outputs))
        )
        return {"accuracy": accuracy, "loss": self.loss()(y, outputs).numpy()}


@dataclasses.dataclass(frozen=True)
class Target:
    """A number in the target's units, which is learnt at unit variance."""

    mean: float
    spread: float

    @classmethod
    def of(cls, y: Array) -> Target:
        return cls(float(y.mean(dtype=np.float64)), float(y.std(dtype=np.float64)) or 1)

    def last_layer(self) -> tf.keras.layers.Layer:
        """Return the layer that takes a scaled prediction to the target's units."""
        return tf.keras.layers.Rescaling(self.spread, self.mean)

    def loss(self) -> tf.keras.losses.Loss:
        return _ScaledSquares(self.spread)

    def metric(self) -> tf.keras.metrics.Metric:
        return _metrics.MeanAbsoluteError("mae")

    def score(self, y: Array, outputs: Array) -> dict[str, float]:
        errors = outputs.ravel().astype(np.float64) - y
        mae, rmse = float(np.mean(np.abs(errors))), float(np.sqrt(np.mean(errors**2)))
        return {"mae": mae, "rmse": rmse, "loss": (rmse / self.spread) ** 2}


class _ScaledSquares(tf.keras.losses.Loss):  # type: ignore[misc]
    def __init__(self, spread: float) -> None:
        super().__init__()
        self._spread = spread

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        errors = tf.reshape(y_pred, [-1]) - tf.reshape(y_true, [-1])
        return tf.square(errors / self._spread)


Objective = Classes | Binary | Target
