"""DP-SGD (Abadi et al. 2016) over a secure sum, with an ε that protects one row.

In a round, each client draws a Poisson sample of its rows, clips each sampled row's
gradient, and uploads their sum. The server adds Gaussian noise to the total and takes
one step of its optimizer. Three things keep a row's effect on that total within the
clipping norm:

- The model sees each row alone, and as it does when predicting. So no batch statistic
  or dropout mask ties one row to another.
- Each gradient is rounded towards zero before it is added, and integers add exactly.
- The total is never divided by the number of rows, which is secret. The optimizer must
  therefore be one that ignores its gradient's scale, as Adam does.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.accounting.costs import SampledRows
from tff_secagg.aggregators.compose import noise, tensors
from tff_secagg.aggregators.privacy.release import noisy_integer_sum
from tff_secagg.bridge.process_wide import keras_back_to_eager
from tff_secagg.errors import InputError
from tff_secagg.processes.local import ModelWeights, constrained
from tff_secagg.processes.typed import (
    KerasModelFn,
    Loss,
    Optimizer,
    federated,
    tensorflow,
)

_STEPS = 2**20  # The clipping norm, in integer steps.
_MOST_SAMPLED_ROWS = 2**22  # At one client in one round.
_DRAW_LIMIT = 2**32
# Covers float64's rounding in a norm and a product.
_MARGIN = 1 - 2**-30
_RANDOM_OR_WRITING = re.compile("Random|Normal$|Multinomial|^Assign|^ResourceScatter")


class DpSgdState(NamedTuple):
    """The server's state."""

    global_model_weights: ModelWeights
    optimizer: object


@dataclasses.dataclass(frozen=True)
class RowGradients:
    """What a client computes.

    Attributes:
        loss: From one row's label and output, each in a batch of one, to a scalar.
        rate: Each row's chance to be in a round.
        clip: The L2 norm that a row's gradient is clipped to.
        class_weights: What each class's clipped gradients are multiplied by, in
            proportion. Clipping would undo weights in the loss.
        one_by_one: Take the rows' gradients in a loop, and not all at once.
    """

    keras_model_fn: KerasModelFn
    loss: Loss
    rate: float
    clip: float
    class_weights: Sequence[float] | None = None
    one_by_one: bool = False

    def total(self, dataset: tf.data.Dataset, weights: ModelWeights) -> tf.Tensor:
        """Return the sum over a sample of rows, as one vector of integer steps."""
        model = self.keras_model_fn()
        size = sum(v.shape.num_elements() for v in model.trainable_variables)

        def add_batch(total: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
            draws = noise.integers(tf.shape(batch["y"])[:1], _DRAW_LIMIT)
            chosen = tf.where(draws < math.floor(self.rate * _DRAW_LIMIT))[:, 0]
            x, y = tf.gather(batch["x"], chosen), tf.gather(batch["y"], chosen)
            return tf.cond(
                tf.size(chosen) > 0,
                lambda: total + self._clipped_sum(self._gradients(model, x, y), y),
                lambda: total,
            )

        def loop(dataset: tf.data.Dataset, weights: ModelWeights) -> tf.Tensor:
            weights.assign_weights_to(model)
            return dataset.reduce(tf.zeros([size], tf.int64), add_batch)

        return tf.function(loop)(dataset, weights)

    def _gradients(
        self, model: tf.keras.Model, x: tf.Tensor, y: tf.Tensor
    ) -> tf.Tensor:
        """Return a matrix with each row's gradient."""
        variables = model.trainable_variables

        def gradient(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            features, label = row
            with tf.GradientTape() as tape:
                output = model(features[None], training=False)
                loss = tensors.double(self.loss(label[None], output))
                loss += sum(map(tensors.double, model.losses))
            parts = tape.gradient(loss, variables, unconnected_gradients="zero")
            flat = [tf.reshape(tf.convert_to_tensor(part), [-1]) for part in parts]
            return tf.concat([tf.cast(part, tf.float32) for part in flat], 0)

        if self.one_by_one:
            return tf.map_fn(gradient, (x, y), fn_output_signature=tf.float32)
        return tf.vectorized_map(gradient, (x, y), warn=False)

    def _clipped_sum(self, gradients: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        gradients = tensors.double(gradients)
        norms = tf.norm(gradients, axis=1, keepdims=True)
        scales = _STEPS * _MARGIN / tf.maximum(norms, self.clip)
        if self.class_weights is not None:
            shares = np.divide(self.class_weights, max(self.class_weights))
            scales *= tf.gather(shares, y)[:, None]
        # A row whose gradient is not finite counts for nothing.
        scaled = tf.where(tf.math.is_finite(norms), gradients * scales, np.float64(0))
        return tf.reduce_sum(tf.cast(scaled, tf.int64), 0)


def _prediction_ops(model: tf.keras.Model, features: tf.TensorSpec) -> dict[str, str]:
    """Return each kind of op that the model predicts with, and the name of one."""
    predict = tf.function(lambda x: model(x, training=False))
    graph = predict.get_concrete_function(features).graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return {node.op: node.name for node in itertools.chain.from_iterable(bodies)}


def _check_rows_stay_apart(ops: Mapping[str, str]) -> None:
    """Seeded draws go by a row's position, and a variable could remember a row."""
    for op, name in ops.items():
        if _RANDOM_OR_WRITING.search(op):
            raise InputError(
                "The model draws random numbers or changes its state even when it "
                f"predicts, in {name}. One row could then change another's "
                "gradient, so ε cannot protect rows. Take that layer out."
            )


def build_dp_sgd(
    rows: RowGradients,
    batch_spec: Mapping[str, tf.TensorSpec],
    noise_multiplier: float,
    optimizer: Optimizer,
) -> tff.learning.templates.LearningProcess:
    """Build the process. A client's data is all its rows, in batches of any size."""
    with tf.Graph().as_default():
        model = rows.keras_model_fn()
        ops = _prediction_ops(model, batch_spec["x"])
        sample = ModelWeights.from_model(model)
    _check_rows_stay_apart(ops)
    # TensorFlow cannot vectorise the gradient of a recurrent layer.
    if ops.keys() & {"While", "StatelessWhile"}:
        rows = dataclasses.replace(rows, one_by_one=True)
    specs = [tf.TensorSpec(v.shape, v.dtype) for v in sample.trainable]
    constraints = [variable.constraint for variable in sample.trainable]

    @tensorflow()
    def first_state() -> DpSgdState:
        weights = ModelWeights.from_model(rows.keras_model_fn())
        return DpSgdState(weights, optimizer.initialize(specs))

    state_type = first_state.type_signature.result
    weights_type = state_type.global_model_weights
    data_type = tff.SequenceType(tff.types.tensorflow_to_type(batch_spec))

    def take_step(state: DpSgdState, total: tf.Tensor) -> DpSgdState:
        sizes = [spec.shape.num_elements() for spec in specs]
        gradients = [
            tf.cast(tf.reshape(part, spec.shape), spec.dtype)
            for part, spec in zip(tf.split(total / _STEPS, sizes), specs, strict=True)
        ]
        weights = state.global_model_weights
        moved, stepped = optimizer.next(state.optimizer, weights.trainable, gradients)
        stepped = list(map(constrained, constraints, stepped))
        return DpSgdState(weights._replace(trainable=stepped), moved)

    @federated(
        tff.FederatedType(state_type, tff.SERVER),
        tff.FederatedType(data_type, tff.CLIENTS),
    )
    def next_round(
        state: tff.Value, client_data: tff.Value
    ) -> tff.learning.templates.LearningProcessOutput:
        weights = tff.federated_broadcast(state.global_model_weights)
        sums = tff.federated_map(tensorflow()(rows.total), (client_data, weights))
        total = noisy_integer_sum(
            sums,
            SampledRows(noise_multiplier, rows.rate),
            sensitivity=_STEPS,
            bound=_STEPS * _MOST_SAMPLED_ROWS,
        )
        state = tff.federated_map(tensorflow()(take_step), (state, total))
        metrics = tff.federated_value(OrderedDict(), tff.SERVER)
        return tff.learning.templates.LearningProcessOutput(state, metrics)

    @tensorflow(state_type)
    def get_weights(state: DpSgdState) -> ModelWeights:
        return state.global_model_weights

    @tensorflow(state_type, weights_type)
    def set_weights(state: DpSgdState, weights: ModelWeights) -> DpSgdState:
        return state._replace(global_model_weights=weights)

    initialize = federated()(lambda: tff.federated_eval(first_state, tff.SERVER))
    keras_back_to_eager()
    return tff.learning.templates.LearningProcess(
        initialize, next_round, get_weights, set_weights
    )
