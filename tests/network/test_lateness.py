import math

import numpy as np
import pytest

import tff_secagg as sa

PHONES = sa.Network.preset("phones", deadline=20)


# Stored runs record their protocol, and resume only if it is sized the same again.
@pytest.mark.parametrize(
    ("clients", "rate", "parameters", "bits", "lost"),
    [
        (10, 0, 650, None, 4),
        (10, 0, 10**6, 8, 5),
        (97, 0, 650, None, 10),
        (97, 0.2, 650, None, 41),
        (97, 0, 10**6, None, 58),
        (97, 0.2, 10**6, None, 71),
        (97, 0.2, 10**6, 8, 45),
    ],
)
def test_sizes_stay_the_same(clients, rate, parameters, bits, lost):
    sizes = {"network": PHONES, "parameters": parameters, "bits": bits}
    assert sa.Dropout(rate).tolerance(clients, **sizes) == lost / clients


@pytest.mark.parametrize("seed", range(3))
def test_a_round_that_would_abort_survives_once_it_is_sized(seed):
    network = sa.Network.preset("phones", deadline=4.5, seed=seed)
    dropout, vectors = sa.Dropout(0.01, seed), np.ones((40, 100), int)

    def run(fraction):
        protocol = sa.Pairwise(dropout=fraction)
        return sa.secure_sum(
            vectors, max_input=1, protocol=protocol, dropout=dropout, network=network
        )

    with pytest.raises(sa.RoundAborted, match="deadline"):
        run(dropout.tolerance(40))
    report = run(dropout.tolerance(40, network=network, parameters=100, bits=1))
    assert report.late
    assert (report.total == len(report.contributors)).all()


@pytest.mark.parametrize("network", [None, sa.Network.preset("phones")])
def test_nobody_is_late_without_a_deadline(network):
    assert sa.Dropout(0.1).tolerance(100, network=network) == 0.27


@pytest.mark.parametrize(
    "compute",
    [
        [60] * 10 + [1] * 90,
        {f"site {i}": 60 if i < 10 else 1 for i in range(100)},
        {i: 60 if i >= 4500 else 1 for i in range(5000)},
    ],
    ids=["by position", "by id", "a large population"],
)
def test_slow_clients_may_be_named(compute):
    network = sa.Network(compute=compute, deadline=10)
    assert sa.Dropout().tolerance(100, network=network, parameters=1) == 0.27


def test_values_may_be_wider_than_a_word():
    network = sa.Network(uplink=1e5, deadline=3)
    narrow, wide = (
        sa.Dropout().tolerance(10, network=network, parameters=10_000, bits=bits)
        for bits in (64, 335)
    )
    assert (narrow, wide) == (0, 0.8)


@pytest.mark.parametrize("clients", [0, 1, 2])
def test_the_smallest_cohorts_can_lose_nobody(clients):
    assert sa.Dropout(0.1).tolerance(clients, network=PHONES, parameters=5) == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"network": PHONES}, "Give parameters"),
        ({"network": "phones"}, "must be a Network"),
        ({"parameters": -1}, "parameters must"),
        ({"parameters": math.inf}, "parameters must"),
        ({"bits": 0}, "bits must"),
        ({"bits": 10**9}, "bits must"),
    ],
)
def test_bad_arguments_are_named(options, complaint):
    with pytest.raises(sa.InputError, match=complaint):
        sa.Dropout(0.1).tolerance(10, **options)
