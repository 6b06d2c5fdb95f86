"""Trains for 500 rounds with changing cohorts, noting memory. Prints a line of JSON."""

from __future__ import annotations

import json

import numpy as np
import psutil
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa


def model() -> object:
    return tff.learning.models.from_keras_model(
        tf.keras.Sequential([tf.keras.Input(64), tf.keras.layers.Dense(10)]),
        tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 64]), tf.TensorSpec([None], tf.int32)),
    )


def main() -> None:
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(0.01),
        model_aggregator=sa.robust_mean(),
        metrics_aggregator=sa.secure_metrics(),
    )
    rng = np.random.default_rng(0)

    def dataset() -> object:
        batch = rng.random((8, 64), np.float32), rng.integers(0, 10, 8, np.int32)
        return tf.data.Dataset.from_tensor_slices(batch).batch(8)

    resident = []
    with sa.simulate():
        state = process.initialize()
        for number in range(1, 501):
            cohort = [dataset() for _ in range(rng.integers(80, 121))]
            state = process.next(state, cohort).state
            if number % 100 == 0:
                resident.append(psutil.Process().memory_info().rss)
    print(json.dumps({"resident_bytes": resident}))


if __name__ == "__main__":
    main()
