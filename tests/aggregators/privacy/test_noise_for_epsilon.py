import functools

import pytest
import tensorflow_privacy as tfp

import tff_secagg as sa
from tff_secagg.accounting.epsilon import least_noise

pytestmark = pytest.mark.slow

DELTA = 1e-5
correlated = functools.partial(
    sa.correlated_private_mean,
    expected_clients=100,
    clip=1.0,
    min_separation=5,
    max_participations=4,
    rounds=20,
)


def mean(noise):
    return sa.private_mean(noise, 100, clip=1.0)


def query(noise):
    return sa.private_query(tfp.GaussianSumQuery(3.0, stddev=noise), bound=3)


def metrics(noise):
    return sa.private_metrics(noise, {"loss": 200})


@pytest.mark.parametrize(
    "aggregator_fn",
    [
        lambda noise: [correlated(noise)],
        lambda noise: [query(noise)],
        lambda noise: (mean(noise), metrics(4 * noise)),
        lambda noise: [correlated(noise), metrics(20.0)],
    ],
    ids=["correlated", "query", "both scaled", "fixed metrics"],
)
def test_the_noise_is_the_least_that_keeps_the_budget(aggregator_fn):
    noise = sa.noise_for_epsilon(4, 20, DELTA, aggregator_fn=aggregator_fn)
    assert sa.total_epsilon(aggregator_fn(noise), 20, DELTA) <= 4
    assert sa.total_epsilon(aggregator_fn(noise * 0.9998), 20, DELTA) > 4


def test_one_aggregator_is_sized_by_its_own_epsilon():
    expected = least_noise(lambda noise: correlated(noise).epsilon(20, DELTA), 4)
    assert sa.noise_for_epsilon(4, 20, DELTA, aggregator_fn=correlated) == expected


def test_the_means_get_the_same_noise_either_way():
    def distributed(noise):
        return sa.distributed_private_mean(noise, 100, clip=1.0)

    sized = functools.partial(sa.noise_for_epsilon, 4, 20, DELTA)
    assert sized(aggregator_fn=mean) == sized()
    assert sized(aggregator_fn=distributed) == sized(distributed=True)
    assert sized(aggregator_fn=mean, sampling_rate=0.1) == sized(sampling_rate=0.1)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"aggregator_fn": [mean]}, "aggregator_fn must be a function"),
        ({"aggregator_fn": mean, "distributed": True}, "Leave distributed out"),
        ({"aggregator_fn": lambda _: sa.secure_mean()}, "no ε covers"),
        ({"aggregator_fn": lambda _: None}, "NoneType is not one of the private"),
        ({"aggregator_fn": lambda _: []}, "at least one"),
        ({"aggregator_fn": lambda n: [mean(n), metrics(0.1)]}, "No useful noise"),
        ({"aggregator_fn": correlated, "sampling_rate": 0.1}, "sampling_rate out"),
    ],
)
def test_what_cannot_be_sized_is_named(options, complaint):
    with pytest.raises(sa.InputError, match=complaint):
        sa.noise_for_epsilon(4, 20, DELTA, **options)
