"""What a model's outputs mean: how they are trained, and what they predict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy.special
import tensorflow as tf

from tff_secagg.data.checks import Array
from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.training.scores import Predictions

_losses, _metrics = tf.keras.losses, tf.keras.metrics
_ROWS_AT_ONCE = 512
_NO_CLASS = -1  # The prediction of a model that gives NaN.


@dataclasses.dataclass(frozen=True)
class Classes:
    """A logit or a probability for each class, or for each at each step."""

    logits: bool

    def loss(self) -> tf.keras.losses.Loss:
        return _losses.SparseCategoricalCrossentropy(from_logits=self.logits)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Return the loss of each label."""
        return _losses.sparse_categorical_crossentropy(y, outputs, self.logits)

    def metric(self) -> tf.keras.metrics.Metric:
        return _metrics.SparseCategoricalAccuracy()

    def probabilities(self, outputs: Array) -> Array:
        if self.logits:
            return np.asarray(scipy.special.softmax(outputs.astype(np.float64), -1))
        return outputs

    def predictions(self, y: Array, outputs: Array) -> Predictions:
        return _class_predictions(self, y, outputs)


@dataclasses.dataclass(frozen=True)
class Sigmoids(Classes):
    """A sigmoid for each class, which stands for the logit that went into it."""

    logits: bool = True

    def loss(self) -> tf.keras.losses.Loss:
        return _MeanLoss(self)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        return super().losses(y, _logits_of(outputs))

    def probabilities(self, outputs: Array) -> Array:
        return super().probabilities(_logits_of(outputs).numpy())


def _logits_of(sigmoids: tf.Tensor) -> tf.Tensor:
    inside = tf.clip_by_value(tf.cast(sigmoids, tf.float32), 1e-30, 1 - 1e-7)
    return tf.math.log(inside) - tf.math.log1p(-inside)


@dataclasses.dataclass(frozen=True)
class Binary:
    """One logit or probability, for the second of two classes."""

    logits: bool

    def loss(self) -> tf.keras.losses.Loss:
        return _losses.BinaryCrossentropy(from_logits=self.logits)

    def losses(self, y: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Return the loss of each label."""
        if outputs.shape.rank == 1:
            outputs = outputs[:, None]
        return _losses.binary_crossentropy(y[:, None], outputs, self.logits)

    def metric(self) -> tf.keras.metrics.Metric:
        return _metrics.BinaryAccuracy(threshold=0.0 if self.logits else 0.5)

    def probabilities(self, outputs: Array) -> Array:
        second = outputs.ravel().astype(np.float64)
        if self.logits:
            second = scipy.special.expit(second)
        return np.column_stack([1 - second, second])

    def predictions(self, y: Array, outputs: Array) -> Predictions:
        return _class_predictions(self, y, outputs)


def _class_predictions(
    objective: Classes | Binary, y: Array, outputs: Array
) -> Predictions:
    probabilities = objective.probabilities(outputs)
    is_nan = np.isnan(probabilities).any(-1)
    predicted = np.where(is_nan, _NO_CLASS, probabilities.argmax(-1))
    losses = objective.losses(tf.constant(y), tf.constant(outputs)).numpy()
    # Those of every step of every sequence would take too much memory.
    return Predictions(predicted, losses, probabilities if y.ndim == 1 else None)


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

    def predictions(self, y: Array, outputs: Array) -> Predictions:
        predicted = outputs.ravel().astype(np.float64)
        return Predictions(predicted, ((predicted - y) / self.spread) ** 2, None)


class _ScaledSquares(tf.keras.losses.Loss):  # type: ignore[misc]
    def __init__(self, spread: float) -> None:
        super().__init__()
        self._spread = spread

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        errors = tf.reshape(y_pred, [-1]) - tf.reshape(y_true, [-1])
        return tf.square(errors / self._spread)


class _MeanLoss(tf.keras.losses.Loss):  # type: ignore[misc]
    def __init__(self, objective: Classes) -> None:
        super().__init__()
        self._objective = objective

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        return self._objective.losses(y_true, y_pred)


class _ClassWeighted(tf.keras.losses.Loss):  # type: ignore[misc]
    def __init__(self, objective: Classes | Binary, weights: Sequence[float]) -> None:
        super().__init__()
        self._objective, self._weights = objective, list(map(float, weights))

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        losses = self._objective.losses(y_true, y_pred)
        return losses * tf.gather(tf.constant(self._weights, losses.dtype), y_true)


Objective = Classes | Binary | Target
OUTPUTS = "outputs"  # The note of a run that holds one of the names below.
_CLASSIFIERS: dict[str, Classes | Binary] = {
    "logits": Classes(logits=True),
    "probabilities": Classes(logits=False),
    "sigmoids": Sigmoids(),
    "one logit": Binary(logits=True),
    "one probability": Binary(logits=False),
}


def weighted_loss(
    objective: Objective, class_weights: Sequence[float] | None
) -> tf.keras.losses.Loss:
    """Return the loss to train with, as Keras's ``class_weight`` makes it."""
    if class_weights is None or isinstance(objective, Target):
        return objective.loss()
    return _ClassWeighted(objective, class_weights)


def name_of_outputs(objective: Objective) -> str:
    """Return the word by which a run's notes record what its model gives."""
    names = {classifier: name for name, classifier in _CLASSIFIERS.items()}
    return "number" if isinstance(objective, Target) else names[objective]


def objective_of(
    classifier: tf.keras.Model, x: Array, stored: Manifest | None
) -> Classes | Binary:
    """Return the objective that a stored run has, or that a new one is to have."""
    if stored and OUTPUTS in stored.notes:
        return _CLASSIFIERS[stored.notes[OUTPUTS]]
    found = _by_outputs(classifier, x)
    if stored and isinstance(found, Sigmoids):  # Its release trained them as logits.
        return Classes(logits=True)
    return found


def _by_outputs(classifier: tf.keras.Model, x: Array) -> Classes | Binary:
    """Tell from its outputs whether a model gives logits or probabilities."""
    outputs = classifier(x)
    if tuple(outputs.shape[1:]) in ((), (1,)):
        return Binary(logits=not _always(_within_unit, classifier, x))
    if _always(_sum_to_one, classifier, x):
        return Classes(logits=False)
    if hasattr(outputs, "_keras_logits"):  # Keras's sigmoid marks its output so.
        return Sigmoids()
    return Classes(logits=True)


def _within_unit(outputs: Array) -> bool:
    return not ((outputs < 0).any() or (outputs > 1).any())


def _sum_to_one(outputs: Array) -> bool:
    return _within_unit(outputs) and not (np.abs(outputs.sum(-1) - 1) > 0.01).any()


def _always(holds: Callable[[Array], bool], model: tf.keras.Model, x: Array) -> bool:
    """Logits may pass by chance, but not under large random weights as well."""
    if not holds(np.asarray(model(x))):
        return False
    random, weights = np.random.default_rng(0), model.get_weights()
    try:
        for _ in range(16):
            for variable in model.trainable_variables:
                variable.assign(random.normal(0, 3, variable.shape))
            if not holds(np.asarray(model(x))):
                return False
        return True
    finally:
        model.set_weights(weights)


def outputs_of(
    model: Callable[[Array], tf.Tensor], x: Array
) -> Iterator[tuple[slice, Array]]:
    """Yield some rows' positions with their outputs, so that memory stays small."""
    for start in range(0, len(x), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        yield rows, np.asarray(model(x[rows]))
