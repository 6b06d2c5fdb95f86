"""Ways in which a private aggregator could give away more than its ε says."""

import dp_accounting
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
import tensorflow_privacy as tfp

import tff_secagg as sa

pytestmark = pytest.mark.slow

SIZE = 2048
VECTOR = tff.TensorType(np.float32, [SIZE])
ZEROS = np.zeros(SIZE, np.float32)


class OwnQuery(tfp.GaussianSumQuery):
    def __init__(self, add):
        super().__init__(1.0, 2.0)
        self._add = add

    def get_noised_result(self, total, state):
        return self._add(total), state, dp_accounting.GaussianDpEvent(2.0)


def normal(total, **options):
    return tf.random.normal(tf.shape(total), **options)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("query", "divisor"),
    [
        (tfp.GaussianSumQuery(1.0, 2.0), 1),
        (tfp.NormalizedQuery(tfp.GaussianSumQuery(1.0, 2.0), 4.0), 4),
        (OwnQuery(lambda total: normal(total) * 2 + total), 1),
        (OwnQuery(lambda total: total - normal(total) / 0.5), 1),
        (OwnQuery(tf.function(lambda total: total + normal(total, stddev=2.0))), 1),
    ],
)
def test_a_query_s_result_lies_on_a_grid_whatever_the_sum(query, divisor, optimize):
    factory = sa.private_query(query)
    process = factory.create(VECTOR)
    with sa.simulate(optimize=optimize):
        output = process.next(process.initialize(), [ZEROS + 0.021] * 50)
    total = output.result.astype(np.float64) * divisor
    assert not (total * 512 % 1).any()
    assert total.mean() == pytest.approx(1.05, abs=0.25)
    assert total.std() == pytest.approx(2, rel=0.1)
    assert factory.epsilon(1, 1e-5) == sa.private_mean(2.0, 50).epsilon(1, 1e-5)


@pytest.mark.parametrize(
    "add",
    [
        lambda total: total + (normal(total) + normal(total)),
        lambda total: total + normal(total, mean=0.1),
        lambda total: total + tf.abs(normal(total)),
    ],
)
def test_a_query_whose_result_cannot_be_rounded_has_no_epsilon(add):
    with pytest.raises(sa.InputError, match="cannot be rounded"):
        sa.private_query(OwnQuery(add)).epsilon(1, 1e-5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: sa.clipping_factory(1.0, inner),
        lambda inner: sa.zeroing_factory(9.0, inner),
    ],
)
def test_nothing_is_counted_around_a_private_mean_behind_another_factory(wrap):
    hidden = tff.aggregators.HadamardTransformFactory(sa.private_mean(1.0, 5, clip=1.0))
    assert not sa.audit(wrap(hidden).create(VECTOR).next).uncovered


@pytest.mark.parametrize(
    "mean",
    [
        sa.private_mean(200.0, 3, clip=1e3),
        sa.distributed_private_mean(200.0, 3, clip=1e3, bits=26),
        sa.correlated_private_mean(
            200.0, 3, clip=1e3, min_separation=1, max_participations=1
        ),
    ],
)
def test_large_noise_saturates_a_float16(mean):
    process = mean.create(tff.TensorType(np.float16, [256]))
    with sa.simulate():
        output = process.next(process.initialize(), [np.zeros(256, np.float16)] * 3)
    assert np.abs(output.result).max() == np.finfo(np.float16).max


@pytest.mark.parametrize("scale", [0, -1])
def test_attackers_beyond_corrupt_clients_are_refused(scale):
    mean = sa.distributed_private_mean(2.0, 20, corrupt_clients=2, clip=1.0)
    process = mean.create(VECTOR)

    def noise(attackers, **settings):
        attack = sa.Attack(clients=range(attackers), scale=scale)
        with sa.simulate(attack=attack, **settings):
            return process.next(process.initialize(), [ZEROS] * 20).result.std()

    assert noise(2) > 0.93 * 2.0 / 20
    with pytest.raises(sa.LeakError, match=r"3 of these clients.*corrupt_clients=2"):
        noise(3)
    assert noise(3, strict=False) > 0
