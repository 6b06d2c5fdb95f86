import functools
import math

import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf
import tensorflow_federated as tff

from tff_secagg.aggregators.modular.rotation import Rotation

ONE = tf.constant(1.0, tf.float64)


def seed(number):
    return tf.constant([0, number], tf.int64)


def there_and_back(rotation, vector, seed):
    sent = rotation.forward([tf.constant(vector, tf.float32)], ONE, seed)
    return rotation.back(sent, ONE, seed, tff.TensorType(np.float32, [len(vector)]))[0]


def dense(axis):
    if axis.bit_count() == 1:
        return scipy.linalg.hadamard(axis) / math.sqrt(axis)
    angles = 2 * np.pi * np.outer(range(axis), range(axis)) / axis
    return (np.cos(angles) + np.sin(angles)) / math.sqrt(axis)


@pytest.mark.parametrize("size", [1, 2, 37, 250, 1024, 1999])
def test_it_is_a_kronecker_product_after_random_signs(rng, size):
    rotation, vector = Rotation.whole(size), rng.normal(size=size)
    matrix = functools.reduce(np.kron, map(dense, rotation.axes))
    rotated = rotation.forward([tf.constant(vector)], ONE, seed(3)).numpy()
    signs = (matrix.T @ rotated)[:size] / vector
    np.testing.assert_allclose(np.abs(signs), 1, atol=1e-2)
    assert abs(signs.mean()) <= 4 / math.sqrt(size)
    back = there_and_back(rotation, vector, seed(3))
    np.testing.assert_allclose(back, vector, atol=5e-6)


def test_padding_is_slight():
    for size in np.geomspace(200, 1e9, 200).astype(int).tolist():
        allowed = 1.02 if size < 10_000 else 1.005
        assert size <= Rotation.whole(size).length <= size * allowed
        assert size <= Rotation.with_window(size, 32).length <= size * 1.07


@pytest.mark.parametrize("sent", [32, 200, 984])
def test_a_window_is_a_run_of_the_whole_rotation(rng, sent):
    leaves = [tf.constant(rng.normal(size=990), tf.float32)]
    starts, rotation = set(), Rotation.with_window(990, sent)
    whole = Rotation(990, rotation.axes, rotation.length)
    for number in range(6):
        everything = whole.forward(leaves, ONE, seed(number)).numpy()
        window = rotation.forward(leaves, ONE, seed(number)).numpy()
        start = np.abs(everything - window[0]).argmin()
        np.testing.assert_allclose(
            window, np.roll(everything, -start)[:sent], atol=1e-5
        )
        starts.add(start)
    assert len(starts) > 3


@pytest.mark.parametrize("size", [1001, 101_770])
def test_a_window_holds_a_steady_share_of_a_lopsided_vector(rng, size):
    """A model's last layer often has most of an update's norm."""
    vector = rng.normal(size=size).astype(np.float32)
    vector[-size // 50 :] *= 20
    rotation = Rotation.with_window(size, size // 14 // 8 * 8)
    forward = tf.function(rotation.forward)
    windows = [forward([tf.constant(vector)], ONE, seed(n)) for n in range(100)]
    shares = np.square(windows).sum(1) / (vector @ vector) / rotation.share
    assert shares.std() < 1.5 * math.sqrt(2 / rotation.sent)


def test_a_window_is_unbiased():
    vector, rounds = np.r_[5.0, 5.0, np.zeros(99), np.ones(3)], 3000
    once = tf.function(
        functools.partial(there_and_back, Rotation.with_window(104, 32), vector)
    )
    results = np.array([once(seed(number)) for number in range(rounds)])
    errors = np.abs(results.mean(0) - vector) / results.std(0) * math.sqrt(rounds)
    assert errors.max() < 4.5
    relative = ((results - vector) ** 2).sum(1).mean() / (vector @ vector)
    assert relative == pytest.approx(104 / 32 - 1, rel=0.1)
