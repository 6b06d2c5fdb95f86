"""What the runner asks of a process: its first state, its weights and its output."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.bridge import process_wide
from tff_secagg.bridge.keras_versions import refuse_keras_3
from tff_secagg.errors import InputError
from tff_secagg.experiments.store.state_arrays import named_leaves
from tff_secagg.processes.checks import check_model_fn
from tff_secagg.processes.numpy_fed_avg import NumpyFedAvg

# Each process chooses the type of its own state, weights and output.
State = Any
Evaluate = Callable[[State], object]


class Process(Protocol):
    """Anything that can be run round by round, as TFF's templates can."""

    def initialize(self) -> State: ...

    def next(self, state: State, data: State, /) -> State: ...


def traced_next(process: Process) -> tff.Computation | None:
    """Return the one computation that a round calls, if it is known to be one."""
    next_round: object = process.next
    if isinstance(process, NumpyFedAvg):
        next_round = process.computation
    if isinstance(next_round, tff.framework.ConcreteComputation):
        return next_round
    return None


def weights_of(process: Process, state: State) -> State:
    """Return a learning process's model weights, or any other's whole state."""
    if hasattr(process, "get_model_weights"):
        return process.get_model_weights(state)
    return state


def shapes(nest: object) -> list[tuple[int, ...]]:
    """Return the shape of each leaf."""
    return [np.asarray(leaf).shape for leaf in named_leaves(nest).values()]


def split_output(process: Process, output: State) -> tuple[State, object]:
    """Tell the new state from the metrics, in each of TFF's templates."""
    if isinstance(output, tff.templates.MeasuredProcessOutput):
        metrics = {"aggregation": output.measurements, "result": output.result}
        return output.state, metrics
    if isinstance(process, tff.templates.IterativeProcess):
        template: tff.templates.IterativeProcess = process
        if template.state_type.is_assignable_from(template.next.type_signature.result):
            return output, ()
    if isinstance(output, dict):
        output = output.values()
    state, *rest = output
    if len(rest) == 1:
        return state, rest[0]
    return state, rest


def initial_state(
    process: Process, keras_model_fn: Callable[[], tf.keras.Model] | None, seed: int
) -> tuple[State, tf.keras.Model | None]:
    """Return the first state, and the Keras model whose weights it starts from."""
    state = process.initialize()
    if keras_model_fn is None:
        return state, None
    check_model_fn("keras_model_fn", keras_model_fn)
    with process_wide.seeded(seed):
        model = keras_model_fn()
    refuse_keras_3(model)
    is_learning = hasattr(process, "set_model_weights")
    if not (isinstance(model, tf.keras.Model) and is_learning):
        raise InputError(
            "keras_model_fn must return a Keras model, and goes with a LearningProcess."
        )
    learning: tff.learning.templates.LearningProcess = process
    weights = tff.learning.models.ModelWeights.from_model(model)
    expected = weights_of(process, state)
    if shapes(weights) != shapes(expected):
        raise InputError(
            f"keras_model_fn builds weights of shapes {shapes(weights)}, but the "
            f"process trains {shapes(expected)}."
        )
    arrays = [variable.numpy() for variable in tf.nest.flatten(weights)]
    start = tf.nest.pack_sequence_as(expected, arrays)
    return learning.set_model_weights(state, start), model


def final_model(
    process: Process, state: State, model: tf.keras.Model | None
) -> tf.keras.Model | None:
    """Return a Keras model with the state's weights, if there is a way to build one."""
    if model is not None:
        weights_of(process, state).assign_weights_to(model)
    elif hasattr(process, "to_keras"):
        model = process.to_keras(state)
    return model
