"""The rotation of `distributed_private_mean` is TFF's randomised Hadamard transform."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow_federated.python.aggregators import hadamard
from tensorflow_federated.python.aggregators.rotation import sample_rademacher

import tff_secagg as sa
from tff_secagg.aggregators.privacy import rotation

SEED = np.array([0, 3], np.int64)


@pytest.mark.parametrize("length", [2, 4, 16, 32, 256, 2**11, 2**13])
def test_it_is_tffs_rotation_and_can_be_undone(length):
    vector = tf.constant(np.random.default_rng(0).normal(size=length), tf.float32)
    flipped = vector * sample_rademacher([length], tf.float32, SEED)
    expected = hadamard.fast_walsh_hadamard_transform(flipped[None])[0]
    rotated = rotation.rotated(vector, SEED)
    np.testing.assert_allclose(rotated, expected, atol=5e-6)
    np.testing.assert_allclose(rotation.rotated_back(rotated, SEED), vector, atol=5e-6)


def test_a_draw_of_exactly_a_half_loses_no_element(monkeypatch):
    def halves(shape, seed):
        return tf.fill(shape, 0.5)

    monkeypatch.setattr(tf.random, "stateless_uniform", halves)
    vector = tf.constant([1.0, 2.0, 3.0, 4.0])
    restored = rotation.rotated_back(rotation.rotated(vector, SEED), SEED)
    np.testing.assert_array_equal(restored, vector)


def test_the_mean_takes_it_and_keeps_the_state_that_checkpoints_hold(monkeypatch):
    monkeypatch.delattr(hadamard, "fast_walsh_hadamard_transform")
    mean = sa.distributed_private_mean(0.0, 3, clip=1.0)
    process = mean.create(tff.TensorType(np.float32, [3]))
    with sa.simulate():
        state = process.initialize()
        for _ in range(2):
            output = process.next(state, [[0.1, 0.2, 0.3]] * 3)
            state = output.state
    np.testing.assert_allclose(output.result, [0.1, 0.2, 0.3], atol=1e-4)
    assert [leaf.tolist() for leaf in tf.nest.flatten(state)] == [[0, 2]]
