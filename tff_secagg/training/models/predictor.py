"""The Keras model of a run: the built-in one, or the user's own.

TFF builds the model many times and in graphs of its own, so what is kept is a function
that builds it. A user's model can fail in many ways, some of them only when it is saved
after the last round. So one sample is built first, and is called, traced and saved. The
sample's outputs also show which loss fits: logits or probabilities, for one class or
for each.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.framework.errors_impl import InaccessibleTensorError

from tff_secagg.data import Examples
from tff_secagg.data.checks import Array, some
from tff_secagg.data.formats.arrays import DIVIDED
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.manifest import Manifest
from tff_secagg.experiments.store.models import check_saves
from tff_secagg.processes.checks import check_returned_model
from tff_secagg.processes.local import LocalModel
from tff_secagg.training.models.objective import (
    Objective,
    Target,
    objective_of,
    outputs_of,
    weighted_loss,
)
from tff_secagg.training.models.user_model import brief, copier, name_of, user_model_fn
from tff_secagg.training.options.table import Options
from tff_secagg.training.scores import Predictions


class Predictor:
    """A way to build a Keras model, checked against the data that it will train on."""

    def __init__(
        self, options: Options, train: Examples, stored: Manifest | None = None
    ) -> None:
        """The model reveals ``train``'s scaling, so in a private run it is public."""
        source, standardize = options.model, bool(options.standardize)
        self._seed = options.seed
        self._scaling: dict[str, object] | None = None
        self._target: Target | None = None
        self._name = name_of(source)
        self._label_shape = train.y.shape[1:]
        self.class_weights = _class_weights(options, train)
        self.input_shape = train.x.shape[1:]
        self._columns = train.columns
        self.takes_bytes = False
        if source is None:
            self._build = _built_in(train, options.weight_decay or 0)
        else:
            self._build = user_model_fn(source, train)
        try:
            self._sample = self.build()
            self._adopt_input_shape()
            self.is_adapted = _is_adapted(self._sample)
            self.scales_its_input = standardize or _scales_its_input(self._sample)
            if self.is_adapted:  # `adapt` cannot run in TFF's graphs.
                self._build = copier(self._sample)
            if starts_with_embedding(self._sample):
                self._take_ids(train, standardize)
            self.outline = _outline(self._sample)
            if standardize:
                self._scaling = _standardizing(train.x, self.input_shape)
            if not train.classes:
                self._target = Target.of(train.y)
            if self._scaling or self._target:
                self._sample = self.build()
            self.objective = self._find_objective(train, stored)
            if source is not None:
                check_saves(self._sample)
                self._check_trains()
                # Tracing has left Keras's classes in graph mode until the next model.
                self._sample = self.build()
        except InputError:
            raise
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"{self._name} failed: {brief(error)}") from error
        self._predict = tf.function(self._sample, reduce_retracing=True)

    @property
    def parameters(self) -> int:
        """The model's size."""
        return int(self._sample.count_params())

    @property
    def batch_spec(self) -> OrderedDict[str, tf.TensorSpec]:
        """The type of a batch."""
        label_type = tf.float32 if self._target else tf.int32
        return OrderedDict(
            x=tf.TensorSpec([None, *self.input_shape], tf.float32),
            y=tf.TensorSpec([None, *self._label_shape], label_type),
        )

    @property
    def trains_as_it_predicts(self) -> bool:
        """Whether it has no layer, such as Dropout, that acts only in training."""
        x = tf.TensorSpec([None, *self.input_shape])
        call = tf.function(self._sample)
        first, second = (
            [
                op.type
                for op in call.get_concrete_function(x, mode).graph.get_operations()
            ]
            for mode in (True, False)
        )
        return first == second

    def shaped(self, x: Array) -> Array:
        """Return examples in the shape that the model takes."""
        if self.takes_bytes:  # Undo the division that took the bytes for pixels.
            x = np.rint(x * 255)
        return x.reshape(-1, *self.input_shape)

    def build(self) -> tf.keras.Model:
        """Return a new Keras model that is built and not compiled."""
        model = self._build()
        check_returned_model(self._name, model)
        if not model.built:
            model(tf.keras.Input(self.input_shape))
        for what, tensors in ("inputs", model.inputs), ("outputs", model.outputs):
            if len(tensors or ()) > 1:
                raise InputError(
                    f"{self._name} has {len(tensors)} {what}, and train takes a model "
                    "with one input and one output. build_fed_avg trains others."
                )
        if getattr(model, "optimizer", None) is not None and model.inputs:
            model = tf.keras.Model(model.inputs, model.outputs, name=model.name)
        layers = [model]
        if self._scaling:
            layers.insert(0, tf.keras.layers.Rescaling(**self._scaling))
        if self._target:
            layers.append(self._target.last_layer())
        if len(layers) == 1:
            return model
        return tf.keras.Sequential([tf.keras.Input(self.input_shape), *layers])

    def model_fn(self) -> tff.learning.models.VariableModel:
        """Return a new model for TFF."""
        tf.random.set_seed(self._seed)  # Keras's Dropout layers read this seed.
        return tff.learning.models.from_keras_model(
            self.build(),
            weighted_loss(self.objective, self.class_weights),
            self.batch_spec,
            metrics=[self.objective.metric()],
        )

    def predict(
        self, weights: tff.learning.models.ModelWeights, x: Array, y: Array
    ) -> Predictions:
        """Return what the model makes of some examples, with these weights."""
        weights.assign_weights_to(self._sample)
        return Predictions.joined(
            self.objective.predictions(y[rows], outputs)
            for rows, outputs in outputs_of(self._predict, self.shaped(x))
        )

    def _take_ids(self, train: Examples, standardize: bool) -> None:
        """Make sure that an Embedding gets whole numbers."""
        self.takes_bytes = DIVIDED in train.summary
        if standardize or not (self.takes_bytes or (train.x % 1 == 0).all()):
            cause = "--standardize makes" if standardize else "the data has"
            raise InputError(
                f"{self._name} starts with an Embedding, which needs whole numbers, "
                f"but {cause} fractions."
            )

    def _find_objective(self, train: Examples, stored: Manifest | None) -> Objective:
        x, classes = self.shaped(train.x[:32]), len(train.classes)
        outputs = self._sample(x)
        if tf.nest.is_nested(outputs):
            raise InputError(
                f"{self._name} gives a {type(outputs).__name__} of outputs, and train "
                "takes a model that gives one tensor."
            )
        shape = tuple(outputs.shape[1:])
        is_single = shape in ((), (1,)) and not self._label_shape
        if self._target and is_single:
            return self._target
        fits = shape[:-1] == self._label_shape and shape[-1:] >= (classes,)
        if classes and (fits or (classes == 2 and is_single)):
            return objective_of(self._sample, x, stored)
        wanted = f"a score for each of {classes} classes" if classes else "a number"
        if self._label_shape:
            wanted += f" at each of {self._label_shape[0]} steps"
        raise InputError(
            f"{self._name} must give {wanted}, but its output for one example has "
            f"shape {shape}."
        )

    def _check_trains(self) -> None:
        for layer in self._sample.submodules:
            if getattr(layer, "activity_regularizer", None) is not None:
                raise InputError(
                    f"{self._name}: the layer {layer.name!r} has an "
                    "activity_regularizer, which TFF cannot train. A "
                    "kernel_regularizer works."
                )
        for variable in self._sample.trainable_variables:
            if variable.dtype != tf.float32:
                raise InputError(
                    f"{self._name} has {variable.dtype.name} weights, such as "
                    f"{variable.name}, and TFF's optimizers need float32."
                )
        try:
            with tf.Graph().as_default():
                LocalModel(self.model_fn).trace_step()
        except InaccessibleTensorError as error:
            raise InputError(
                f"{self._name} calls add_loss on an activation, which TFF cannot "
                "train. A loss on weights works, as in add_loss(lambda: ...)."
            ) from error

    def _adopt_input_shape(self) -> None:
        """Let a model take 8×8 images as 64 numbers, or as 8×8×1."""
        if not self._sample.inputs:
            return
        shape = tuple(self._sample.inputs[0].shape[1:])
        if None in shape:
            return
        if math.prod(shape) != math.prod(self.input_shape):
            features = ""
            if self._columns:  # Categories and gaps make more of them than columns.
                features = f" Their features are {some(map(repr, self._columns), 40)}."
            raise InputError(
                f"{self._name} takes examples of shape {shape}, but the data's have "
                f"shape {self.input_shape}.{features}"
            )
        self.input_shape = shape


def _is_adapted(model: tf.keras.Model) -> bool:
    """Go by the layers' state, since a copied or loaded one forgets `is_adapted`."""
    layers = tf.keras.layers
    for layer in model.submodules:
        if isinstance(layer, layers.Normalization):
            if int(getattr(layer, "count", 0)):
                return True
        elif isinstance(layer, layers.IntegerLookup | layers.StringLookup):
            if layer.input_vocabulary is None:
                return True
        elif getattr(layer, "is_adapted", False):
            return True
    return False


def _scales_its_input(model: tf.keras.Model) -> bool:
    layers = tf.keras.layers
    kinds = layers.Rescaling, layers.Normalization, layers.Embedding
    return any(isinstance(layer, kinds) for layer in model.submodules)


def _class_weights(options: Options, train: Examples) -> Sequence[float] | None:
    given, classes = options.class_weights, train.classes
    if given is None:
        return None
    if isinstance(given, str):  # "balanced", as scikit-learn has it.
        sizes = np.bincount(train.y.ravel(), minlength=len(classes))
        return list(train.y.size / (len(classes) * np.maximum(sizes, 1)))
    if unknown := sorted(given.keys() - set(classes)):
        raise InputError(
            f"--class-weights names {unknown[0]!r}, but the classes are "
            f"{some(map(repr, classes))}."
        )
    return [given.get(name, 1.0) for name in classes]


def starts_with_embedding(model: tf.keras.Model) -> bool:
    """Tell whether the whole input goes to an Embedding, before any other weights."""
    layers = [
        layer
        for layer in model.layers
        if not isinstance(layer, tf.keras.layers.InputLayer)
    ]
    if not layers:
        return False
    return any(
        isinstance(layer, tf.keras.layers.Embedding)
        and layer.embeddings is model.weights[0]
        for layer in (layers[0], *layers[0].submodules)
    )


def _outline(model: tf.keras.Model) -> list[str]:
    """Name each layer, with the settings that leave no trace in weights' shapes."""
    keys = ("activation", "rate", "strides", "padding", "trainable")
    outline = []
    for layer in model.layers:
        found = (getattr(layer, key) for key in keys if hasattr(layer, key))
        words = (str(getattr(value, "__name__", value)) for value in found)
        outline.append(" ".join((type(layer).__name__, *words)))
    return outline


def _standardizing(x: Array, shape: tuple[int, ...]) -> dict[str, object]:
    """Return the settings of a ``Rescaling`` layer for examples in that shape."""
    rows, axis = x, None
    if x.ndim == 2:  # Each of a table's columns has its own unit.
        rows, axis = x.reshape(-1, *shape), 0
    spread = rows.std(axis, np.float64)
    scale = 1 / np.where(spread > 0, spread, 1)
    offset = -rows.mean(axis, np.float64) * scale
    return {"scale": scale.tolist(), "offset": offset.tolist()}


def _built_in(train: Examples, weight_decay: float) -> Callable[[], tf.keras.Model]:
    if train.y.ndim > 1:
        raise InputError(
            "Each example has a sequence of labels, which the built-in model cannot "
            "give. Give --model, with a score for each class at each step."
        )
    x = train.x
    scaling: dict[str, object] = {"scale": 1.0, "offset": 0.0}
    if train.columns is not None or x.min() < 0 or x.max() > 1:
        scaling = _standardizing(x, x.shape[1:])

    def build() -> tf.keras.Model:
        layers = tf.keras.layers
        outputs, activation = 1, None
        if train.classes:
            outputs, activation = len(train.classes), "softmax"
        decay = tf.keras.regularizers.L2(weight_decay / 2) if weight_decay else None
        return tf.keras.Sequential(
            [
                tf.keras.Input(x.shape[1:]),
                layers.Rescaling(**scaling),
                layers.Flatten(),
                layers.Dense(128, "relu", kernel_regularizer=decay),
                layers.Dense(outputs, activation, kernel_regularizer=decay),
            ]
        )

    return build
