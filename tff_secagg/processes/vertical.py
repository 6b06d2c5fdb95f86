"""Vertical (split) learning, in which owners' activations meet only in a secure sum.

Here the parties hold different columns of the same rows. Each *owner*, a client to TFF,
runs a *bottom* model on its *slice* of a batch. The server gets only the sum of their
outputs, runs the *top* model on it, and broadcasts the loss's gradient at that sum. A
sum passes its gradient unchanged to each term, so that is all an owner needs to train.

TFF's clients share one type, so slices are padded to the widest. The owners' weights
are part of the state, but are placed at the clients and never reach the server. The
tensor maths is in `vertical_steps.py`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from numpy.typing import ArrayLike, NDArray

from tff_secagg.aggregators.compose.adapters import AnyFactory
from tff_secagg.aggregators.sums.factories import fixed_point_sum
from tff_secagg.bridge.mark_types import ClientState
from tff_secagg.bridge.marks import marked
from tff_secagg.errors import InputError
from tff_secagg.processes.checks import check_optimizer
from tff_secagg.processes.typed import (
    KerasModelFn,
    Loss,
    Optimizer,
    federated,
    tensorflow,
)
from tff_secagg.processes.vertical_steps import ModelState, ServerStep, TrainedModel
from tff_secagg.support import checks, limits

_MOST_ROWS = 2**31 - 1  # Tracing makes a whole batch of zeros.


class VerticalState(NamedTuple):
    """The state of a `VerticalProcess`.

    Attributes:
        server: The top model's ``weights`` and its ``optimizer`` state.
        aggregator: The state of the sum.
        owners: The same as ``server`` for each owner's bottom model. It stays with the
            owners.

    Example:
        >>> import tff_secagg as sa
        >>> def first_kernels(state: sa.VerticalState):
        ...     return [owner.weights[0] for owner in state.owners]
    """

    server: ModelState
    aggregator: object
    owners: list[ModelState]


class VerticalOutput(NamedTuple):
    """The next state, and the metrics ``training`` and ``aggregation``."""

    state: VerticalState
    metrics: Mapping[str, Mapping[str, object]]


def build_vertical_learning(
    bottom_model_fn: KerasModelFn,
    top_model_fn: KerasModelFn,
    *,
    loss: Loss,
    optimizer: Optimizer,
    example_batch: tuple[Mapping[str, ArrayLike], ArrayLike],
    aggregator: AnyFactory | None = None,
) -> VerticalProcess:
    """Build a process that trains ``top(sum of each owner's bottom(slice))``.

    Each owner keeps its features and its own copy of the bottom model. The server holds
    the labels and the top model, and broadcasts the gradient at the sum.

    Args:
        bottom_model_fn: Builds a new Keras model, for a slice padded to the widest.
            An owner runs it twice for a batch, so it may hold no random layer.
        top_model_fn: Builds a new Keras model, for the bottom models' summed output.
        loss: A Keras loss, or any function of labels and predictions.
        optimizer: A ``tff.learning.optimizers.Optimizer``; all run their own.
        example_batch: A pair of slices and labels, as ``data.vertical_split`` gives.
            It fixes the owners and the shapes, the batch size included: at most
            10,000 owners and 2³¹ − 1 rows.
        aggregator: An unweighted ``tff.aggregators`` factory that sums; by default
            ``fixed_point_sum()``, which clips nothing.

    Returns:
        A `VerticalProcess`.

    Raises:
        InputError: A model does not fit its input, the bottom model is random, or
            ``example_batch`` is malformed or beyond the limits.

    Example:
        >>> import numpy as np, tensorflow as tf, tensorflow_federated as tff
        >>> import tff_secagg as sa
        >>> slices = {"a": np.ones((4, 1)), "b": np.ones((4, 2)), "c": np.ones((4, 2))}
        >>> labels = np.ones((4, 1), np.float32)
        >>> def model_fn():
        ...     return tf.keras.Sequential([tf.keras.layers.Dense(1)])
        >>> process = sa.build_vertical_learning(
        ...     model_fn,
        ...     model_fn,
        ...     loss=tf.keras.losses.MeanSquaredError(),
        ...     optimizer=tff.learning.optimizers.build_sgdm(0.1),
        ...     example_batch=(slices, labels),
        ... )
        >>> with sa.simulate():
        ...     state = process.initialize()
        ...     state, metrics = process.next(state, process.pad(slices), labels)
        >>> process.to_keras(state)(slices).shape
        TensorShape([4, 1])
    """
    check_optimizer("optimizer", optimizer)
    if aggregator is None:
        aggregator = fixed_point_sum()
    if not isinstance(aggregator, tff.aggregators.UnweightedAggregationFactory):
        raise InputError(
            "aggregator must be an unweighted factory that sums, such as "
            f"fixed_point_sum(8.0), not a {type(aggregator).__name__}."
        )
    slices = _Slices(example_batch)
    bottom = TrainedModel(
        "bottom_model_fn", bottom_model_fn, slices.padded_shape, optimizer
    )
    bottom.check_repeatable()
    activations = bottom.build()(tf.zeros(slices.padded_shape))
    top = TrainedModel(
        "top_model_fn", top_model_fn, tuple(activations.shape), optimizer
    )
    total = aggregator.create(_type_of(activations))
    labels_type = _type_of(np.asarray(example_batch[1]))
    return VerticalProcess(slices, bottom, top, total, labels_type, loss)


class VerticalProcess:
    """The process that `build_vertical_learning` returns.

    Attributes:
        next: The TFF computation ``next(state, pad(slices), labels)``: one batch. It
            returns ``state`` and ``metrics``.

    Example:
        >>> import tff_secagg as sa
        >>> def train_one_epoch(process: sa.VerticalProcess, state, batches):
        ...     for slices, labels in batches:
        ...         state, _ = process.next(state, process.pad(slices), labels)
        ...     return state
    """

    def __init__(
        self,
        slices: _Slices,
        bottom: TrainedModel,
        top: TrainedModel,
        total: tff.templates.AggregationProcess,
        labels_type: tff.Type,
        loss: Loss,
    ) -> None:
        self._slices, self._bottom, self._top, self._total = slices, bottom, top, total
        state_type = VerticalState(
            tff.FederatedType(_type_of(top.initial_state()), tff.SERVER),
            total.initialize.type_signature.result,
            tff.FederatedType(_type_of(bottom.initial_state()), tff.CLIENTS),
        )
        slice_type = tff.TensorType(np.float32, slices.padded_shape)

        @tensorflow()
        def finish(
            state: ModelState, activations: tf.Tensor, labels: tf.Tensor
        ) -> ServerStep:
            return top.finish(state, activations, labels, loss)

        @federated(
            state_type,
            tff.FederatedType(slice_type, tff.CLIENTS),
            tff.FederatedType(labels_type, tff.SERVER),
        )
        def next_batch(
            state: tff.Value, features: tff.Value, labels: tff.Value
        ) -> VerticalOutput:
            activations = tff.federated_map(
                tensorflow()(bottom.forward), (state.owners, features)
            )
            summed = total.next(state.aggregator, activations)
            server = tff.federated_map(finish, (state.server, summed.result, labels))
            owners = tff.federated_map(
                tensorflow()(bottom.backward),
                (state.owners, features, tff.federated_broadcast(server.gradient)),
            )
            metrics = OrderedDict(
                training=OrderedDict(loss=server.loss), aggregation=summed.measurements
            )
            return VerticalOutput(
                VerticalState(
                    server.state,
                    summed.state,
                    marked(owners, ClientState(optional=False)),
                ),
                tff.federated_zip(metrics),
            )

        self.next = next_batch

    def initialize(self) -> VerticalState:
        """Return a state in which each model has drawn weights of its own."""
        return VerticalState(
            self._top.initial_state(),
            self._total.initialize(),
            [self._bottom.initial_state() for _ in self._slices.shapes],
        )

    def pad(self, slices: Mapping[str, ArrayLike]) -> list[NDArray[np.float32]]:
        """Return the owners' slices padded with zeros: TFF's clients share one type."""
        return self._slices.pad(slices)

    def to_keras(self, state: VerticalState) -> tf.keras.Model:
        """Join all the models into one, which takes the dict of unpadded slices.

        Only a simulation can do this: it reads what the owners keep to themselves.
        """
        inputs, activations = {}, []
        for index, (owner, shape) in enumerate(self._slices.shapes.items()):
            inputs[owner] = tf.keras.Input(shape[1:])
            padded = inputs[owner]
            if shape != self._slices.padded_shape:
                padded = tf.pad(padded, self._slices.padding(owner))
            activations.append(_named(self._bottom, f"bottom_{index}")(padded))
        # One layer, since Keras would walk a chain of additions by recursion.
        total = tf.keras.layers.Add()(activations)
        joined = tf.keras.Model(inputs, _named(self._top, "top")(total))
        assign_weights(joined, state)
        return joined


def assign_weights(joined: tf.keras.Model, state: VerticalState) -> None:
    """Give a model from `VerticalProcess.to_keras` the weights of a state."""
    wrappers = {layer.name: layer for layer in joined.layers}
    parties = {f"bottom_{index}": owner for index, owner in enumerate(state.owners)}
    for name, party in {**parties, "top": state.server}.items():
        (model,) = wrappers[name].layers
        model.set_weights(party.weights)


class _Slices:
    """The shape of each owner's slice of a batch."""

    def __init__(self, batch: object) -> None:
        if not (
            isinstance(batch, tuple)
            and len(batch) == 2
            and isinstance(batch[0], Mapping)
        ):
            raise InputError(
                "example_batch must be a pair of the owners' slices and the labels, as "
                "vertical_split((x, y), owners) returns."
            )
        slices, labels = batch
        checks.whole_number("example_batch's owners", len(slices), 1, limits.OWNERS)
        self.shapes = {owner: np.shape(part) for owner, part in slices.items()}
        rows = np.shape(labels)[:1]
        ranks = {len(shape) for shape in self.shapes.values()}
        if len(ranks) > 1 or any(shape[:1] != rows for shape in self.shapes.values()):
            raise InputError(
                "The slices must have the same number of axes, and one row for each "
                f"label, but their shapes are {self.shapes} and the labels' is {rows}."
            )
        size = rows[0] if rows else 0
        checks.whole_number("example_batch's batch size", size, 1, _MOST_ROWS)
        self.padded_shape = tuple(map(max, zip(*self.shapes.values(), strict=True)))

    def padding(self, owner: str) -> list[tuple[int, int]]:
        sizes = zip(self.padded_shape, self.shapes[owner], strict=True)
        return [(0, padded - own) for padded, own in sizes]

    def pad(self, slices: Mapping[str, ArrayLike]) -> list[NDArray[np.float32]]:
        shapes = {owner: np.shape(part) for owner, part in slices.items()}
        if shapes != self.shapes:
            raise InputError(
                f"The slices have the shapes {shapes}, but the process was built for "
                f"{self.shapes}. Batches(..., last='pad') gives batches of one size."
            )
        return [
            np.pad(np.asarray(slices[owner], np.float32), self.padding(owner))
            for owner in self.shapes
        ]


def _named(trained: TrainedModel, name: str) -> tf.keras.Model:
    """Wrap a new model, since Keras needs different names to join the models."""
    return tf.keras.Sequential([trained.unbuilt()], name)


def _type_of(value: object) -> tff.Type:
    specs = tf.nest.map_structure(lambda v: tf.TensorSpec(v.shape, v.dtype), value)
    return tff.types.tensorflow_to_type(specs)
