"""A seeded block draws what Keras's own seeding gives, and leaves no trace."""

import random

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tff_secagg.bridge.process_wide import seeded


def draws():
    """One draw from each global generator."""
    layer = tf_keras.layers.Dense(2)
    layer.build([None, 2])
    uniform, weight = tf.random.uniform([]).numpy(), layer.kernel[0, 0].numpy()
    return random.random(), np.random.rand(), uniform, weight


def test_a_block_draws_what_keras_would_for_that_seed():
    with seeded(7):
        ours = draws()
        tf_keras.utils.set_random_seed(7)
        assert draws() == ours


def test_the_callers_streams_go_on_unbroken_even_after_an_error():
    with seeded(1):
        unbroken = [draws(), draws()]
    with seeded(1):
        first = draws()
        with pytest.raises(ZeroDivisionError), seeded(2):
            draws()
            raise ZeroDivisionError
        assert [first, draws()] == unbroken


def test_an_unseeded_caller_stays_unseeded():
    with seeded(0):
        tf.random.set_seed(None)
        with seeded(1):
            pass
        assert tf.compat.v1.get_seed(None) == (None, None)
        with tf.Graph().as_default() as graph, seeded(1):
            assert graph.seed == 1
        assert graph.seed is None
