"""A slip of a few zeros is refused before it fills memory."""

import itertools
import types

import pytest

import tff_secagg as sa

HUGE = 10**10
IDLE = types.SimpleNamespace(initialize=lambda: 0, next=lambda state, _: (state, {}))


def correlated(**options):
    return sa.correlated_private_mean(
        1.0, 9, clip=1.0, min_separation=1, max_participations=HUGE, **options
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sa.Attack(clients=range(HUGE)), "clients must have at most"),
        (lambda: sa.Attack(clients=range(HUGE**3)), "clients must have at most"),
        (lambda: sa.Attack(clients=itertools.repeat(0)), "clients must have at most"),
        (lambda: sa.Dropout(range(HUGE)), "rate must have at most"),
        (lambda: sa.Network(uplink=range(1, HUGE)), "uplink must have at most"),
        (lambda: correlated(rounds=10**9), "rounds must be at most"),
        (lambda: correlated().epsilon(10**9, 1e-5), "rounds must be at most"),
        (
            lambda: sa.run_experiment(IDLE, range(HUGE), 1, sampling_rate=1e-9),
            "draw from at most",
        ),
        (
            lambda: sa.run_experiment(IDLE, range(10**8), 1, sampling_rate=0.5),
            "can have at most",
        ),
        (
            lambda: sa.estimate_epsilon(
                sa.private_mean(1.0, 9, clip=1.0), delta=1e-5, dimension=HUGE
            ),
            "canaries × dimension must be",
        ),
    ],
)
def test_it_is_refused_by_name(call, message):
    with pytest.raises(sa.InputError, match=message):
        call()


def test_the_most_correlated_rounds_that_are_allowed_have_an_epsilon():
    assert correlated().epsilon(10**6, 1e-5) > correlated().epsilon(10**5, 1e-5)
