"""``tff-secagg train --vertical N``: each owner holds some of the columns."""

from __future__ import annotations

import argparse
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg import data
from tff_secagg.aggregators.sums.factories import fixed_point_sum
from tff_secagg.bridge import process_wide
from tff_secagg.cli.train.examples import Rows
from tff_secagg.cli.train.objective import Classes, Target
from tff_secagg.cli.train.training import Training
from tff_secagg.data.checks import Array
from tff_secagg.errors import InputError
from tff_secagg.experiments.process import State
from tff_secagg.experiments.streams import Purpose, Streams
from tff_secagg.processes.vertical import build_vertical_learning

_Epoch = Iterable[tuple[dict[str, Array], Array]]

_ACTIVATION_BOUND = 2**10
_HIDDEN_UNITS = 64
_BATCH_SIZE = 128
_LEARNING_RATE = 0.01


def prepare(args: argparse.Namespace, streams: Streams, rows: Rows) -> Training:
    """Build a process in which each round is one epoch."""
    train, test = rows.train, rows.test
    process = _Epochs(args, streams, train)

    def evaluate(state: State) -> dict[str, float]:
        return process.objective.score(test.y, process.to_keras(state)(test.x).numpy())

    widths = ", ".join(map(str, process.widths))
    return Training(
        process,
        process.batches,
        evaluate,
        args.vertical,
        process.activations,
        f"Vertical learning: {args.vertical} owners hold {widths} columns of "
        f"{len(train):,} examples. A round is one epoch.",
    )


class _Epochs:
    """A vertical process whose ``next`` takes a whole epoch of batches."""

    def __init__(
        self, args: argparse.Namespace, streams: Streams, train: data.Examples
    ) -> None:
        self._streams = streams
        self._owners: int = args.vertical
        self._shape = train.x.shape[1:]
        self._axis = min(len(self._shape), 2)  # An image's columns, not its channels.
        self._scale = _column_scaling(train)
        self._arrays = {"x": np.asarray(self._scale(train.x)), "y": train.y}
        self._batch_size = min(args.batch_size or _BATCH_SIZE, len(train))
        example = next(iter(self.batches(0)))
        self.widths = [part.shape[self._axis] for part in example[0].values()]
        self.activations = self._batch_size * _HIDDEN_UNITS
        target = None if train.classes else Target.of(train.y)
        self.objective = target or Classes(logits=True)
        layers = tf.keras.layers
        self._process = build_vertical_learning(
            lambda: tf.keras.Sequential(
                [layers.Flatten(), layers.Dense(_HIDDEN_UNITS)]
            ),
            lambda: tf.keras.Sequential(
                [layers.ReLU(), layers.Dense(len(train.classes) or 1)]
                + ([target.last_layer()] if target else [])
            ),
            loss=self.objective.loss(),
            optimizer=tff.learning.optimizers.build_adam(
                args.learning_rate or _LEARNING_RATE
            ),
            example_batch=example,
            aggregator=fixed_point_sum(_ACTIVATION_BOUND, bits=args.bits),
        )

    def batches(self, round_number: int) -> _Epoch:
        seed = self._streams.seed_for(Purpose.BATCHES, round_number)
        epoch = data.Batches(self._arrays, self._batch_size, seed=seed, last="pad")
        stream: _Epoch = data.vertical_split(epoch, self._owners, self._axis)
        return stream

    def initialize(self) -> State:
        process_wide.reseed(self._streams.seed)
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
        parts = tf.split(self._scale(examples), self.widths, self._axis)
        slices = dict(zip(joined.input, parts, strict=True))
        return tf.keras.Model(examples, joined(slices))


def _column_scaling(train: data.Examples) -> tf.keras.layers.Layer:
    """Standardise a table, which each owner can do alone for its own columns."""
    if train.columns is None:
        return tf.keras.layers.Identity()
    mean, variance = (f(train.x, 0, np.float64) for f in (np.mean, np.var))
    return tf.keras.layers.Normalization(
        mean=mean.tolist(), variance=np.where(variance > 0, variance, 1).tolist()
    )
