"""With the key fixed, a draw shows which sampler made it."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp

import tff_secagg as sa
from tff_secagg.aggregators.compose import noise
from tff_secagg.crypto import noise as samplers

ZEROS = np.zeros(6, np.float32)


@pytest.fixture
def fixed_key(monkeypatch):
    monkeypatch.setattr(samplers, "new_seed", lambda: bytes(32))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("nested", [True, False])
def test_named_draws_are_swapped(fixed_key, monkeypatch, optimize, nested):
    seeds = iter([1, 2])
    expected = samplers.gaussian(6)
    monkeypatch.setattr(samplers, "gaussian", lambda count: expected[:count])
    monkeypatch.setattr(
        samplers, "generator", lambda: np.random.default_rng(next(seeds))
    )

    def draws(like):
        skellam = noise.add_skellam(tf.cast(like, tf.int64), 200.0)
        return noise.gaussian(like), noise.integers(tf.shape(like), 1000), skellam

    traced = tf.function(draws) if nested else draws
    computation = tff.tensorflow.computation(lambda x: traced(x), (np.float32, [2, 3]))
    with sa.simulate(optimize=optimize):
        normal, uniform, skellam = map(np.ravel, computation(ZEROS.reshape(2, 3)))
    assert (normal == expected).all()
    assert (uniform == samplers.integers(6, 1000)).all()
    gain, loss = (np.random.default_rng(seed).poisson(100, 6) for seed in (1, 2))
    assert list(skellam) in (list(gain - loss), list(loss - gain))


class InsideAFunction(tfp.GaussianSumQuery):
    def get_noised_result(self, total, state):
        noised = tf.function(lambda: total + 2 * tf.random.normal(tf.shape(total)))()
        return noised, state, super().get_noised_result(total, state)[2]


@pytest.mark.parametrize(
    "build",
    [
        lambda: sa.private_mean(2.0, 1, clip=1.0),
        lambda: sa.private_query(tfp.GaussianSumQuery(1.0, 2.0)),
        lambda: sa.private_query(InsideAFunction(1.0, 2.0)),
    ],
)
def test_aggregators_draw_from_the_sampler_and_round(fixed_key, build):
    process = build().create(tff.TensorType(np.float32, [6]))
    with sa.simulate():
        result = process.next(process.initialize(), [ZEROS] * 3).result
    np.testing.assert_allclose(
        result, np.rint(1024 * samplers.gaussian(6)) / 512, atol=1e-6
    )


def test_equal_draws_are_neither_shared_nor_folded():
    @tff.tensorflow.computation
    def twice():
        return [
            noise.add_gaussian(tf.fill([50], np.pi * np.float64(1)), 1.0) for _ in "ab"
        ]

    with sa.simulate():
        draws = np.array([*twice(), *twice()])
    assert len(np.unique(draws, axis=0)) == 4
    assert (draws * 1024 % 1 == 0).all()  # No low bit of π is left.
