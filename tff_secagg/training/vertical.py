"""Sets up vertical learning, in which each owner holds some of the columns.

Each owner has one dense layer for its columns. The owners' activations are added in a
secure sum, and the server's layer turns that sum into a prediction. A step trains on
one batch, and a round of the experiment is a whole epoch of steps.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg import data
from tff_secagg.aggregators.sums.factories import fixed_point_sum
from tff_secagg.bridge import process_wide
from tff_secagg.data.checks import Array
from tff_secagg.errors import InputError
from tff_secagg.experiments.process import State
from tff_secagg.experiments.streams import Purpose, Streams
from tff_secagg.processes.vertical import assign_weights, build_vertical_learning
from tff_secagg.training.job import Job
from tff_secagg.training.models.objective import Classes, Target
from tff_secagg.training.options.option import required
from tff_secagg.training.options.table import Options
from tff_secagg.training.scores import Scorer
from tff_secagg.training.setup import Setup

_Epoch = Iterable[tuple[dict[str, Array], Array]]

_ACTIVATION_BOUND = 2**10
_HIDDEN_UNITS = 64
_BATCH_SIZE = 128
_LEARNING_RATE = 0.01


def set_up(job: Job) -> Setup:
    """Build a process in which each round is one epoch."""
    train, test = job.rows.train, job.rows.test
    if train.y.ndim > 1:
        raise InputError("--vertical needs one label for each row, not a sequence.")
    process = _Epochs(job.options, job.streams, train)
    scorer = Scorer(test, job.rows.test_sites)
    owners = len(process.widths)

    def evaluate(state: State) -> dict[str, float]:
        outputs = process.predict(state, test.x)
        return scorer.scores(process.objective.predictions(test.y, outputs))

    widths = ", ".join(map(str, process.widths))
    return Setup(
        process,
        process.batches,
        evaluate,
        cohort_size=owners,
        parameters=process.activations,
        description=f"Vertical learning: {owners} owners hold {widths} columns of "
        f"{len(train):,} examples. A round is one epoch.",
    )


class _Epochs:
    """A vertical process whose ``next`` takes a whole epoch of batches."""

    def __init__(
        self, options: Options, streams: Streams, train: data.Examples
    ) -> None:
        self._streams = streams
        self._joined: tf.keras.Model | None = None
        self._owners = required(options.vertical)
        self._shape = train.x.shape[1:]
        self._axis = min(len(self._shape), 2)  # An image's columns, not its channels.
        self._scale = _column_scaling(train)
        self._arrays = {"x": np.asarray(self._scale(train.x)), "y": train.y}
        self._batch_size = min(options.batch_size or _BATCH_SIZE, len(train))
        example = next(iter(self.batches(0)))
        slices, _ = example
        self.widths = [part.shape[self._axis] for part in slices.values()]
        self.activations = self._batch_size * _HIDDEN_UNITS
        self.objective: Classes | Target = Classes(logits=True)
        if not train.classes:
            self.objective = Target.of(train.y)
        layers = tf.keras.layers

        def owner_model() -> tf.keras.Model:
            return tf.keras.Sequential([layers.Flatten(), layers.Dense(_HIDDEN_UNITS)])

        def server_model() -> tf.keras.Model:
            top = [layers.ReLU(), layers.Dense(len(train.classes) or 1)]
            if isinstance(self.objective, Target):
                top.append(self.objective.last_layer())
            return tf.keras.Sequential(top)

        self._process = build_vertical_learning(
            owner_model,
            server_model,
            loss=self.objective.loss(),
            optimizer=tff.learning.optimizers.build_adam(
                options.learning_rate or _LEARNING_RATE
            ),
            example_batch=example,
            aggregator=fixed_point_sum(_ACTIVATION_BOUND, bits=options.bits),
        )

    def batches(self, round_number: int) -> _Epoch:
        seed = self._streams.seed_for(Purpose.BATCHES, round_number)
        epoch = data.Batches(self._arrays, self._batch_size, seed=seed, last="pad")
        stream: _Epoch = data.vertical_split(epoch, self._owners, self._axis)
        return stream

    def initialize(self) -> State:
        with process_wide.seeded(self._streams.seed):
            return self._process.initialize()

    def next(self, state: State, batches: _Epoch) -> tuple[State, object]:
        losses, zeroed = [], 0
        for slices, labels in batches:
            state, metrics = self._process.next(
                state, self._process.pad(slices), labels
            )
            losses.append(metrics["training"]["loss"])
            counts = metrics["aggregation"]
            if counts["upper_clipped_count"] or counts["lower_clipped_count"]:
                raise InputError(
                    f"An owner's activations went beyond ±{_ACTIVATION_BOUND}, the "
                    "range of their sum. Scale the features to about 1, or lower "
                    "--learning-rate."
                )
            zeroed += counts["zeroed_count"]
        return state, {
            "training": {"loss": np.mean(losses)},
            "aggregation": {"zeroed_count": zeroed},
        }

    def to_keras(self, state: State) -> tf.keras.Model:
        """Return every party's model as one, which takes whole examples."""
        joined = self._process.to_keras(state)
        examples = tf.keras.Input(self._shape)
        return tf.keras.Model(examples, self._outputs(joined, examples))

    def predict(self, state: State, examples: Array) -> Array:
        """Return what `to_keras` would predict, with one model for all rounds."""
        if self._joined is None:
            self._joined = self._process.to_keras(state)
        assign_weights(self._joined, state)
        floats = tf.constant(examples, tf.float32)
        return np.asarray(self._outputs(self._joined, floats))

    def _outputs(self, joined: tf.keras.Model, examples: tf.Tensor) -> tf.Tensor:
        parts = tf.split(self._scale(examples), self.widths, self._axis)
        return joined(dict(zip(joined.input, parts, strict=True)))


def _column_scaling(train: data.Examples) -> tf.keras.layers.Layer:
    """Standardise a table, which each owner can do alone for its own columns."""
    if train.columns is None:
        return tf.keras.layers.Identity()
    mean, variance = train.x.mean(0, np.float64), train.x.var(0, np.float64)
    return tf.keras.layers.Normalization(
        mean=mean.tolist(), variance=np.where(variance > 0, variance, 1).tolist()
    )
