"""What one client does with a model: ordinary TensorFlow, with nothing federated.

`LocalModel` trains or evaluates the user's model on one dataset. It also answers two
questions about the model by looking at its graph, since Keras does not say: which
non-trainable variables a training step writes, and which weights ``model_fn`` assigned.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.framework.auto_control_deps_utils import (
    get_read_only_resource_input_indices_graph as read_only_inputs,
)

from tff_secagg.bridge.keras_versions import refuse_keras_3
from tff_secagg.errors import InputError
from tff_secagg.processes.checks import check_model_fn
from tff_secagg.processes.functional import WithVariables
from tff_secagg.processes.typed import Hparams, Model, Optimizer

ModelWeights: TypeAlias = tff.learning.models.ModelWeights
Constraint: TypeAlias = Callable[[tf.Tensor], tf.Tensor] | None


class LocalResult(NamedTuple):
    """A client's work. ``update`` is the received weights minus the trained ones."""

    update: ModelWeights
    examples: tf.Tensor
    metrics: object


class LocalModel:
    """A fresh copy of the user's model, in the graph that is being traced."""

    def __init__(self, model_fn: Model) -> None:
        self.model = _built(model_fn)
        self.weights = ModelWeights.from_model(self.model)

    @property
    def data_type(self) -> tff.SequenceType:
        """The TFF type of a client's dataset."""
        return tff.SequenceType(tff.types.tensorflow_to_type(self.model.input_spec))

    def trace_step(self) -> tf.Graph:
        """Return the graph of one forward pass in training."""

        def step(dataset: tf.data.Dataset) -> None:
            self.model.forward_pass(dataset.get_single_element(), training=True)

        batch = tff.types.tensorflow_to_type(self.model.input_spec)
        spec = tf.data.DatasetSpec(tff.types.type_to_tf_tensor_specs(batch))
        return tf.function(step).get_concrete_function(spec).graph

    def statistics_positions(self) -> list[int]:
        """Positions of the non-trainable variables that a training step writes.

        The others, such as a frozen layer's, need no bytes and must get no noise.
        """
        others = tf.nest.flatten(self.weights.non_trainable)
        if not others:
            return []

        graph = self.trace_step()
        read_only = {graph.inputs[index].ref() for index in read_only_inputs(graph)}
        written = {
            outside.ref()
            for outside, inside in graph.captures
            if inside.ref() not in read_only
        }
        return [
            position
            for position, variable in enumerate(others)
            if variable.handle.ref() in written
            and (variable.dtype.is_floating or variable.dtype.is_integer)
        ]

    def assigned_positions(self) -> list[int]:
        """Positions of the weights that ``model_fn`` set or loaded after making them.

        In a graph, that has no effect on the values that they start with.
        """
        return [
            position
            for position, variable in enumerate(tf.nest.flatten(self.weights))
            if any(
                user.type.startswith("Assign") and user is not variable.initializer
                for user in variable.handle.consumers()
            )
        ]

    def train(
        self,
        start: ModelWeights,
        dataset: tf.data.Dataset,
        optimizer: Optimizer,
        hparams: Hparams,
        proximal_strength: float,
    ) -> LocalResult:
        """Make one pass over ``dataset`` from the weights ``start``."""
        variables = tuple(tf.nest.flatten(self.weights.trainable))

        def loop(
            start: ModelWeights, dataset: tf.data.Dataset, hparams: Hparams
        ) -> object:
            self._assign(start)
            specs = tuple(tf.TensorSpec(v.shape, v.dtype) for v in variables)
            state = optimizer.set_hparams(optimizer.initialize(specs), hparams)

            def step(carried: tuple[object, tf.Tensor], batch: object) -> object:
                state, examples = carried
                with tf.GradientTape() as tape:
                    output = self.model.forward_pass(batch, training=True)
                gradients = tape.gradient(output.loss, variables)
                if proximal_strength:
                    anchors = tf.nest.flatten(start.trainable)
                    gradients = tuple(
                        _pulled_back(gradient, variable - anchor, proximal_strength)
                        for gradient, variable, anchor in zip(
                            gradients, variables, anchors, strict=True
                        )
                    )
                state, stepped = optimizer.next(state, variables, gradients)
                for variable, value in zip(variables, stepped, strict=True):
                    variable.assign(constrained(variable.constraint, value))
                return state, examples + _count_examples(output)

            _, examples = dataset.reduce((state, tf.zeros([], tf.int64)), step)
            return LocalResult(
                tf.nest.map_structure(_difference, start, self.weights),
                examples,
                self.model.report_local_unfinalized_metrics(),
            )

        result: LocalResult = tf.function(loop)(start, dataset, hparams)
        return result

    def evaluate(self, weights: ModelWeights, dataset: tf.data.Dataset) -> object:
        """Return the unfinalized metrics of ``weights`` on ``dataset``."""

        def loop(weights: ModelWeights, dataset: tf.data.Dataset) -> object:
            self._assign(weights)

            def step(batches: tf.Tensor, batch: object) -> tf.Tensor:
                self.model.forward_pass(batch, training=False)
                return batches + 1

            dataset.reduce(0, step)
            return self.model.report_local_unfinalized_metrics()

        return tf.function(loop)(weights, dataset)

    def _assign(self, weights: ModelWeights) -> None:
        tf.nest.map_structure(lambda v, w: v.assign(w), self.weights, weights)


def constrained(constraint: Constraint, value: tf.Tensor) -> tf.Tensor:
    """Apply a variable's constraint, as Keras does after each step."""
    return value if constraint is None else constraint(value)


def _pulled_back(
    gradient: tf.Tensor | None, drift: tf.Tensor, strength: float
) -> tf.Tensor | None:
    """Add the gradient of FedProx's term, strength / 2 · ‖drift‖²."""
    if gradient is None:  # The variable is not used, so it never drifts.
        return None
    return tf.convert_to_tensor(gradient) + strength * drift


def _built(model_fn: Model) -> tff.learning.models.VariableModel:
    if isinstance(model_fn, tff.learning.models.FunctionalModel):
        return WithVariables(model_fn)
    check_model_fn("model_fn", model_fn)
    with warnings.catch_warnings():
        # TFF warns that it will not train these variables. Our FedAvg does.
        warnings.filterwarnings("ignore", "Batch Normalization contains")
        model = model_fn()
    refuse_keras_3(model)
    if isinstance(model, tff.learning.models.FunctionalModel):
        raise InputError(
            "model_fn returned a FunctionalModel. Pass that model itself as model_fn."
        )
    if not isinstance(model, tff.learning.models.VariableModel):
        raise InputError(
            f"model_fn returned a {type(model).__name__}. Wrap a Keras model with "
            "tff.learning.models.from_keras_model."
        )
    return model


def _count_examples(output: tff.learning.models.BatchOutput) -> tf.Tensor:
    if output.num_examples is None:
        return tf.shape(tf.nest.flatten(output.predictions)[0], tf.int64)[0]
    return tf.cast(output.num_examples, tf.int64)


def _difference(before: tf.Tensor, after: tf.Variable) -> tf.Tensor:
    numeric = after.dtype.is_floating or after.dtype.is_integer
    return before - after if numeric else before
