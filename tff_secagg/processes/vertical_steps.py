"""What the owners and the server compute in vertical learning: ordinary TensorFlow.

An owner's forward and backward passes are in different stages, with the secure sum
between them, and a gradient tape cannot outlive its graph. So `backward` runs the model
again. That gives the right gradient only if the model has no random layer, which
`check_repeatable` tests.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tff_secagg.errors import InputError
from tff_secagg.processes.checks import check_model_fn, check_returned_model
from tff_secagg.processes.local import constrained
from tff_secagg.processes.typed import KerasModelFn, Loss, Optimizer

_Result = TypeVar("_Result")


class ModelState(NamedTuple):
    """One model's weights, as Keras's ``get_weights`` lists them, and its optimizer."""

    weights: list[NDArray[np.generic]]
    optimizer: object


class ServerStep(NamedTuple):
    """The server's next state, the loss's gradient at the sum, and the loss."""

    state: ModelState
    gradient: tf.Tensor
    loss: tf.Tensor


class TrainedModel:
    """A model that an owner or the server trains, on batches of one shape."""

    def __init__(
        self,
        name: str,
        model_fn: KerasModelFn,
        input_shape: tuple[int, ...],
        optimizer: Optimizer,
    ) -> None:
        check_model_fn(name, model_fn)
        self._name = name
        self._model_fn = model_fn
        self._input_shape = input_shape
        self._optimizer = optimizer

    def unbuilt(self) -> tf.keras.Model:
        """Return a new model, which may make its weights at its first call."""
        model = self._model_fn()
        check_returned_model(self._name, model)
        return model

    def build(self) -> tf.keras.Model:
        """Return a new model, with its weights made."""
        model = self.unbuilt()
        try:
            model(tf.zeros(self._input_shape), training=False)
        except (ValueError, tf.errors.InvalidArgumentError) as error:
            raise InputError(
                f"The model from {self._name} must take examples of shape "
                f"{self._input_shape[1:]}."
            ) from error
        return model

    def initial_state(self) -> ModelState:
        model = self.build()
        specs = [tf.TensorSpec(v.shape, v.dtype) for v in model.trainable_variables]
        optimizer = tf.nest.map_structure(
            lambda value: tf.convert_to_tensor(value).numpy(),
            self._optimizer.initialize(specs),
        )
        return ModelState(model.get_weights(), optimizer)

    def check_repeatable(self) -> None:
        """An owner runs its model again for the gradient, and must get the same."""
        model = self.build()
        batch = np.random.default_rng(0).random(self._input_shape, np.float32)
        first, second = (model(batch, training=True) for _ in range(2))
        if not np.allclose(first, second, atol=1e-6, equal_nan=True):
            raise InputError(
                f"The model from {self._name} is random while it trains, so its "
                "gradient would be wrong. Move layers such as Dropout to the top model."
            )

    def forward(self, state: ModelState, features: tf.Tensor) -> tf.Tensor:
        """An owner's activations."""
        return self._run(state, lambda model: model(features, training=True))

    def backward(
        self, state: ModelState, features: tf.Tensor, gradient: tf.Tensor
    ) -> ModelState:
        """An owner's next state, from the loss's gradient at the summed activations."""

        def step(model: tf.keras.Model) -> ModelState:
            with tf.GradientTape() as tape:
                activations = model(features, training=True)
                objective = tf.reduce_sum(activations * gradient) + sum(model.losses)
            gradients = tape.gradient(objective, model.trainable_variables)
            return self._stepped(model, state, gradients)

        return self._run(state, step)

    def finish(
        self, state: ModelState, total: tf.Tensor, labels: tf.Tensor, loss_fn: Loss
    ) -> ServerStep:
        """The server's next state, the gradient to broadcast, and the loss."""

        def step(model: tf.keras.Model) -> ServerStep:
            with tf.GradientTape() as tape:
                tape.watch(total)
                loss = tf.reduce_mean(loss_fn(labels, model(total, training=True)))
                objective = loss + sum(model.losses)
            own, back = tape.gradient(objective, (model.trainable_variables, total))
            return ServerStep(self._stepped(model, state, own), back, loss)

        return self._run(state, step)

    def _run(
        self, state: ModelState, step: Callable[[tf.keras.Model], _Result]
    ) -> _Result:
        model = self.build()

        def with_weights() -> _Result:
            for variable, value in zip(model.weights, state.weights, strict=True):
                variable.assign(value)
            return step(model)

        result: _Result = tf.function(with_weights, autograph=False)()
        return result

    def _stepped(
        self, model: tf.keras.Model, state: ModelState, gradients: list[tf.Tensor]
    ) -> ModelState:
        variables = model.trainable_variables
        if not variables:
            return ModelState([tf.identity(v) for v in model.weights], state.optimizer)
        optimizer, values = self._optimizer.next(state.optimizer, variables, gradients)
        for variable, value in zip(variables, values, strict=True):
            variable.assign(constrained(variable.constraint, value))
        return ModelState([tf.identity(v) for v in model.weights], optimizer)
