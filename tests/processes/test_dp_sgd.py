"""DP-SGD against NumPy, and the three things that its ε rests on."""

from collections import OrderedDict

import dp_accounting
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Gaussian, SampledRows
from tff_secagg.crypto import noise
from tff_secagg.processes.dp_sgd import RowGradients, build_dp_sgd

pytestmark = pytest.mark.slow

layers = tf.keras.layers
LOSS = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def summing(model_fn, width, *, rate=1.0, clip=1.0, multiplier=0.0, **others):
    """Returns a process, and a function that gives its total over some clients."""
    spec = OrderedDict(
        x=tf.TensorSpec([None, width]), y=tf.TensorSpec([None], tf.int32)
    )
    rows = RowGradients(model_fn, LOSS, rate, clip, **others)
    sgd = tff.learning.optimizers.build_sgdm(1.0)
    process = build_dp_sgd(rows, spec, multiplier, sgd)
    state = process.initialize()

    def flat(state):
        parts = state.global_model_weights.trainable
        return np.concatenate([np.ravel(part) for part in parts]).astype(np.float64)

    def total(*clients, **settings):
        data = [
            [
                OrderedDict(x=x[at : at + 7], y=y[at : at + 7])
                for at in range(0, len(y), 7)
            ]
            for x, y in clients
        ]
        with sa.simulate(min_clients=1, **settings):
            return (flat(state) - flat(process.next(state, data).state)) * clip

    return process, total


def linear(width, classes=3):
    return lambda: tf.keras.Sequential(
        [tf.keras.Input([width]), layers.Dense(classes, kernel_initializer="zeros")]
    )


def rows(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 4)) * random.lognormal(0, 2, (count, 1))
    return x.astype(np.float32), random.integers(3, size=count).astype(np.int32)


@pytest.mark.parametrize("weights", [None, [1.0, 4.0, 2.0]])
@pytest.mark.parametrize("fast", [True, False])
def test_the_total_is_that_of_each_row_s_clipped_gradient(weights, fast, monkeypatch):
    monkeypatch.delattr(tf, "map_fn" if fast else "vectorized_map")
    clients = [rows(count, seed) for seed, count in enumerate([20, 0, 1, 9])]
    x, y = map(np.concatenate, zip(*clients, strict=True))
    errors = scipy.special.softmax(np.zeros((len(y), 3)), 1) - np.eye(3)[y]
    gradients = np.c_[np.einsum("ni,nk->nik", x, errors).reshape(len(y), -1), errors]
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    assert (norms > 2).any() and (norms < 2).any()
    clipped = gradients * np.minimum(1, 2 / norms)
    if weights:
        clipped *= np.array(weights)[y, None] / 4
    _, total = summing(
        linear(4), 4, clip=2.0, class_weights=weights, one_by_one=not fast
    )
    assert total(*clients, optimize=fast) == pytest.approx(clipped.sum(0), abs=1e-4)


@pytest.mark.parametrize("extreme", [1e30, np.inf, np.nan, 3.0])
def test_a_row_moves_the_total_by_at_most_the_norm_whatever_the_layers(extreme):
    def model():
        hidden = [
            layers.Dense(8),
            layers.BatchNormalization(),
            layers.Dropout(0.5, seed=1),
        ]
        return tf.keras.Sequential([tf.keras.Input([4]), *hidden, layers.Dense(3)])

    _, total = summing(model, 4, clip=0.5)
    x, y = rows(40, 0)
    x[0] = extreme
    assert np.linalg.norm(total((x, y)) - total((x[1:], y[1:]))) <= 0.5 * (1 + 1e-4)


def test_a_model_that_is_random_when_it_predicts_is_refused():
    def model():
        x = tf.keras.Input([4])
        return tf.keras.Model(x, layers.Dense(3)(layers.Dropout(0.5)(x, training=True)))

    with pytest.raises(sa.InputError, match="draws random numbers"):
        summing(model, 4)


def test_each_row_is_drawn_on_its_own_by_the_cryptographic_sampler(monkeypatch):
    draws, integers = [], noise.integers
    monkeypatch.setattr(
        noise, "integers", lambda n, limit: draws.append(n) or integers(n, limit)
    )
    # Each row has a feature of its own, whose gradient shows if the row was drawn.
    _, total = summing(linear(300, 2), 300, rate=0.25)
    client = np.eye(300, dtype=np.float32), np.zeros(300, np.int32)
    drawn = np.array([total(client)[:600:2] != 0 for _ in range(20)])
    assert sum(draws) == drawn.size
    assert drawn.mean() == pytest.approx(0.25, abs=0.03)
    assert (drawn[1:] & drawn[:-1]).mean() == pytest.approx(0.25**2, abs=0.02)
    assert drawn.sum(1).std() > 2  # A sample of a fixed size would have none.


def test_the_noise_is_the_multiplier_times_the_norm():
    _, total = summing(linear(3000), 3000, clip=0.5, multiplier=3.0)
    nobody = np.zeros((0, 3000), np.float32), np.zeros(0, np.int32)
    assert total(nobody, nobody).std() == pytest.approx(1.5, rel=0.04)


def test_epsilon_is_read_from_the_computation():
    process, _ = summing(linear(4), 4, rate=0.2, multiplier=1.3)
    found = sa.audit(process.next)
    assert not found.uncovered and not found.leaks
    event = dp_accounting.PoissonSampledDpEvent(0.2, dp_accounting.GaussianDpEvent(1.3))
    expected = dp_accounting.pld.PLDAccountant().compose(event, 100).get_epsilon(1e-5)
    assert found.epsilon(100, 1e-5) == pytest.approx(expected, rel=1e-3)
    with pytest.raises(sa.InputError, match="protects a row"):
        found.epsilon(100, 1e-5, sampling_rate=0.5)


def test_an_epsilon_for_rows_is_not_added_to_one_for_clients():
    by_row, by_client = (SampledRows(1.0, 0.1),), (Gaussian(1.0),)
    with pytest.raises(sa.InputError, match="no one ε"):
        accounting.epsilon({by_row: 3}, 1e-5, unsampled={by_client: 1})


def test_it_runs_on_stock_tff(stock_tff):
    process, total = summing(linear(4), 4)
    x, y = rows(5, 0)
    with stock_tff():
        state = process.next(process.initialize(), [[OrderedDict(x=x, y=y)]]).state
    moved = np.concatenate(list(map(np.ravel, state.global_model_weights.trainable)))
    assert -moved == pytest.approx(total((x, y)), abs=1e-5)
