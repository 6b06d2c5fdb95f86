"""The tensor maths of each step of FedAvg, with nothing federated in it.

`fed_avg.py` traces these methods into TFF computations. TFF needs each to make its own
variables, so each builds a new model. What must be known before tracing, such as which
variables a training step writes, is read from one sample model in the constructor.
"""

from __future__ import annotations

import enum
import re
from collections import OrderedDict
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from numpy.typing import NDArray

from tff_secagg.errors import InputError
from tff_secagg.processes.aggregation import outcome
from tff_secagg.processes.checks import (
    check_optimizer,
    check_usual_training,
    checked_server_optimizer,
)
from tff_secagg.processes.local import LocalModel, ModelWeights, constrained
from tff_secagg.processes.typed import Hparams, Model, Optimizer, tensorflow
from tff_secagg.support import checks

_LEARNING_RATE = tff.learning.optimizers.LEARNING_RATE_KEY
# The variables of a BatchNormalization layer that must never be negative.
_VARIANCE = re.compile(r"(moving|renorm)_(variance|stddev)")


class Weighting(enum.Enum):
    """What a client's update counts for in a weighted mean."""

    NUM_EXAMPLES = "num_examples"
    UNIFORM = "uniform"
    GIVEN = "given"

    @classmethod
    def of(cls, given: object) -> Weighting:
        """Read one of TFF's ``ClientWeighting``, or a name."""
        if isinstance(given, tff.learning.ClientWeighting):
            return cls[given.name]
        try:
            return cls(given)
        except ValueError:
            raise InputError(
                "client_weighting must be a tff.learning.ClientWeighting, or "
                f"'num_examples', 'uniform' or 'given', not {given!r}."
            ) from None


class FedAvgSteps:
    """The steps for one model and its optimizers.

    An update is a flat list: the changes to the trainable variables, then those to
    statistics such as BatchNorm's. They travel together so that one clipping norm, and
    one privacy budget, covers everything that a client sends.
    """

    def __init__(
        self,
        model_fn: Model,
        client_optimizer: Optimizer,
        server_optimizer: Optimizer | None,
        learning_rate_fn: Callable[[tf.Tensor], tf.Tensor] | None,
    ) -> None:
        check_optimizer("client_optimizer_fn", client_optimizer)
        self._model_fn = model_fn
        self._client_optimizer = client_optimizer
        self.server_optimizer = checked_server_optimizer(server_optimizer)
        self._learning_rate_fn = learning_rate_fn
        with tf.Graph().as_default():
            sample = LocalModel(model_fn)
            check_usual_training(getattr(sample.model, "_keras_model", None))
            assigned = sample.assigned_positions()
            self.metric_finalizers = sample.model.metric_finalizers()
            self._statistics = sample.statistics_positions()
            has_learning_rate = _LEARNING_RATE in self.initial_hparams()
        if learning_rate_fn is not None and not (
            callable(learning_rate_fn) and has_learning_rate
        ):
            raise InputError(
                "client_learning_rate_fn must be a function of the round number, and "
                "the client optimizer must have a learning rate among its hparams."
            )
        self.weights_type = tff.learning.models.weights_type_from_model(sample.model)
        self._dataset_type = sample.data_type
        self._trainable_specs = [
            tf.TensorSpec(variable.shape, variable.dtype)
            for variable in tf.nest.flatten(sample.weights.trainable)
        ]
        self._constraints = [
            variable.constraint
            for variable in tf.nest.flatten(sample.weights.trainable)
        ]
        self._is_variance = [
            bool(_VARIANCE.search(variable.name))
            for variable in tf.nest.flatten(sample.weights.non_trainable)
        ]
        # Weights that `model_fn` sets or loads take effect only outside a graph.
        self._assigned: dict[int, NDArray[np.generic]] = {}
        if assigned:
            built = tf.nest.flatten(LocalModel(model_fn).weights)
            self._assigned = {at: built[at].numpy() for at in assigned}

    def initial_weights(self) -> ModelWeights:
        weights = LocalModel(self._model_fn).weights
        values = tf.nest.flatten(weights)
        for position, value in self._assigned.items():
            values[position] = tf.constant(value)
        return tf.nest.pack_sequence_as(weights, values)

    def initial_hparams(self) -> Hparams:
        state = self._client_optimizer.initialize(tf.TensorSpec([], tf.float32))
        hparams: Hparams = self._client_optimizer.get_hparams(state)
        return hparams

    def initial_optimizer(self) -> object:
        return self.server_optimizer.initialize(self._trainable_specs)

    def hparams_for_round(self, hparams: Hparams, round_number: tf.Tensor) -> Hparams:
        """Return the client optimizer's settings for the coming round."""
        if self._learning_rate_fn is None:
            return hparams
        rate = self._learning_rate_fn(round_number)
        rate = tf.cast(rate, hparams[_LEARNING_RATE].dtype)
        return OrderedDict(hparams, **{_LEARNING_RATE: rate})

    def client_training(
        self, *, scaled: bool, weighting: Weighting, proximal_strength: float
    ) -> tff.Computation:
        """Return the computation that a client runs.

        Its data is a dataset, followed by a factor for the update if ``scaled``, and by
        a weight if that is given.
        """
        proximal_strength = checks.within("proximal_strength", proximal_strength, 0)
        is_given = weighting is Weighting.GIVEN
        beside = [np.float32 for wanted in (scaled, is_given) if wanted]
        data_type = (self._dataset_type, *beside) if beside else self._dataset_type
        hparams_type = tensorflow()(self.initial_hparams).type_signature.result

        @tensorflow(data_type, self.weights_type, hparams_type)
        def train(
            data: tf.data.Dataset | tuple[tf.data.Dataset | tf.Tensor, ...],
            weights: ModelWeights,
            hparams: Hparams,
        ) -> object:
            dataset, *numbers = data if beside else (data,)
            result = LocalModel(self._model_fn).train(
                weights, dataset, self._client_optimizer, hparams, proximal_strength
            )
            others = tf.nest.flatten(result.update.non_trainable)
            update = tf.nest.flatten(result.update.trainable)
            update += [others[position] for position in self._statistics]
            if scaled:
                update = [_scale(change, numbers[0]) for change in update]
            if is_given:
                weight = numbers[-1]
            elif weighting is Weighting.UNIFORM:
                weight = tf.constant(1.0)
            else:
                weight = tf.cast(result.examples, tf.float32)
            return outcome(update, result.examples, weight, result.metrics)

        return train

    def apply_update(
        self,
        weights: ModelWeights,
        optimizer_state: object,
        round_number: tf.Tensor,
        update: list[tf.Tensor],
    ) -> tuple[ModelWeights, object, tf.Tensor]:
        """Step the server optimizer, and move the statistics by their mean change."""
        trainable = tf.nest.flatten(weights.trainable)
        gradients, changes = update[: len(trainable)], update[len(trainable) :]
        optimizer_state, trainable = self.server_optimizer.next(
            optimizer_state, trainable, list(gradients)
        )
        trainable = list(map(constrained, self._constraints, trainable))
        others = tf.nest.flatten(weights.non_trainable)
        for position, change in zip(self._statistics, changes, strict=True):
            moved = others[position] - change
            if self._is_variance[position]:  # Noise could make it negative.
                moved = tf.where(moved < 0, others[position], moved)
            others[position] = moved
        weights = ModelWeights(
            tf.nest.pack_sequence_as(weights.trainable, trainable),
            tf.nest.pack_sequence_as(weights.non_trainable, others),
        )
        return weights, optimizer_state, round_number + 1


def _scale(change: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    if not change.dtype.is_floating:
        return change
    return change * tf.cast(factor, change.dtype)
