import functools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa


def type_of(value):
    return tff.to_type(
        tf.nest.map_structure(lambda x: tff.TensorType(x.dtype.type, x.shape), value)
    )


class Driver:
    """Runs a factory's process round after round, on secret shares by default."""

    def __init__(self, factory, example, weight_dtype=np.float32, **settings):
        types = [type_of(example)]
        self.weighted = isinstance(factory, tff.aggregators.WeightedAggregationFactory)
        if self.weighted:
            types.append(tff.TensorType(weight_dtype))
        self.process = factory.create(*types)
        self.run = sa.simulate(**{"min_clients": 0, "strict": False, **settings})
        self.reset()

    def reset(self):
        with self.run:
            self.state = self.process.initialize()
        return self

    def __call__(self, values, weights=None):
        inputs = [list(values)]
        if self.weighted:
            inputs.append([1] * len(values) if weights is None else list(weights))
        with self.run:
            output = self.process.next(self.state, *inputs)
        self.state = output.state
        return output.result, output.measurements


@pytest.fixture(scope="session")
def driver():
    return Driver


@pytest.fixture(scope="session")
def shared_mean():
    """A fresh run of robust_mean on float32 vectors, built once for its settings."""

    @functools.cache
    def build(length, **settings):
        return Driver(sa.robust_mean(**settings), np.zeros(length, np.float32))

    return lambda length, **settings: build(length, **settings).reset()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def model_fn():
    def build():
        layer = tf.keras.layers.Dense(1, input_shape=(3,), kernel_initializer="zeros")
        return tff.learning.models.from_keras_model(
            tf.keras.Sequential([layer]),
            loss=tf.keras.losses.MeanSquaredError(),
            input_spec=(tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])),
        )

    return build


@pytest.fixture(scope="session")
def cohort():
    rng = np.random.default_rng(1)
    features = [rng.normal(size=(n, 3)).astype(np.float32) for n in (2, 4, 6, 8)]
    return [
        tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True))).batch(2)
        for x in features
    ]
