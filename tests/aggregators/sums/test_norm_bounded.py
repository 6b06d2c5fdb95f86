"""The encoder of a private mean sends no more bits than its protocol can prove."""

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.runtime.vectorised_clients import FEWEST_CLIENTS

VALUE = np.array([1 / 3, -1 / 7])


@pytest.fixture(scope="module")
def process():
    return sa.private_mean(0.0, 1, clip=1.0).create(tff.TensorType(np.float64, [2]))


def rounded(bound):
    return np.trunc(VALUE * bound) / bound


@pytest.mark.parametrize("clients", [3, FEWEST_CLIENTS])
@pytest.mark.parametrize(("verify", "bound"), [(False, 2**31 - 64), (True, 2**25 - 1)])
def test_the_width_follows_the_protocol(process, clients, verify, bound):
    with sa.simulate(sa.Plaintext(verify=verify)) as run:
        total = process.next(process.initialize(), [VALUE] * clients).result
    np.testing.assert_allclose(total / clients, rounded(bound), rtol=1e-14)
    assert run.rounds[-1].rejected == ()


def test_another_runtime_gets_the_full_width(process, stock_tff):
    with stock_tff():
        total = process.next(process.initialize(), [VALUE] * 3).result
    np.testing.assert_allclose(total / 3, rounded(2**31 - 64), rtol=1e-14)
