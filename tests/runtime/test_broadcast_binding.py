"""A server that sends clients different broadcasts must not learn one's input."""

import dataclasses

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.protocols.binding import BoundServer

VICTIM, INPUTS = 4, [[100 + client] * 8 for client in range(10)]
TYPES = (
    tff.FederatedType(np.int32, tff.SERVER),
    tff.FederatedType(tff.TensorType(np.int32, [8]), tff.CLIENTS),
)
times = tff.tensorflow.computation(lambda a, b: a * b)
each_protocol = pytest.mark.parametrize(
    "protocol", [sa.Additive(), sa.Threshold(), sa.Verified(), sa.Pairwise()], ids=repr
)


@tff.federated_computation(*TYPES)
def total(model, data):
    update = tff.federated_map(times, (tff.federated_broadcast(model), data))
    return tff.federated_secure_sum(update, 1000)


@tff.federated_computation(*TYPES)
def total_in_a_later_stage(model, data):
    update = tff.federated_map(times, (tff.federated_broadcast(model), data))
    ones = tff.federated_map(tff.tensorflow.computation(lambda x: x[0] * 0 + 1), update)
    one = tff.federated_broadcast(tff.federated_max(ones))
    return tff.federated_secure_sum(tff.federated_map(times, (one, update)), 1000)


def dead_models():
    """A hook that makes the first broadcast 0 for all clients but one."""
    sent = {f"client {VICTIM}"}

    def hook(message, forward):
        if message.phase == "broadcast" and message.recipient not in sent:
            sent.add(message.recipient)
            message = dataclasses.replace(
                message, payload=message.payload[:-4] + bytes(4)
            )
        forward(message)

    return hook


def one_digest(message, forward):
    """A hook that makes all uploads end alike."""
    if message.phase == "upload":
        message = dataclasses.replace(
            message, payload=message.payload[:-32] + bytes(32)
        )
    forward(message)


@pytest.mark.parametrize("computation", [total, total_in_a_later_stage], ids=range(2))
def test_the_attack_works_where_nothing_is_hidden(computation):
    with sa.simulate(sa.Plaintext(), hooks=[dead_models()]):
        assert computation(1, INPUTS).tolist() == INPUTS[VICTIM]


@each_protocol
@pytest.mark.filterwarnings("ignore:This computation")
@pytest.mark.parametrize("computation", [total, total_in_a_later_stage], ids=range(2))
def test_the_round_aborts(protocol, computation):
    with (
        sa.simulate(protocol, hooks=[dead_models()], strict=False),
        pytest.raises(sa.RoundAborted, match="the same broadcast"),
    ):
        computation(1, INPUTS)


def test_a_lone_server_that_ignores_the_rule_gets_noise(monkeypatch):
    monkeypatch.setattr(BoundServer, "require_one_broadcast", lambda server: None)
    with sa.simulate(sa.Pairwise(), hooks=[dead_models()]):
        first = total(1, INPUTS).tolist()
    with sa.simulate(sa.Pairwise(), hooks=[dead_models()]):
        assert INPUTS[VICTIM] != first != total(1, INPUTS).tolist()


def test_forged_digests_give_noise_or_rejections():
    with sa.simulate(hooks=[dead_models(), one_digest]):
        assert total(1, INPUTS).tolist() != INPUTS[VICTIM]
    with (
        sa.simulate(sa.Verified(), hooks=[dead_models(), one_digest]),
        pytest.raises(sa.RoundAborted, match="rejected 10"),
    ):
        total(1, INPUTS)


@each_protocol
def test_it_costs_32_bytes_a_server_and_survives_a_dropout(protocol):
    unbound = tff.federated_computation(
        lambda data: tff.federated_secure_sum(data, 1000), TYPES[1]
    )
    with sa.simulate(protocol, dropout=sa.Dropout(clients=[0])) as run:
        assert total(1, INPUTS).tolist() == unbound(INPUTS).tolist() == [945] * 8
    with_digest, without = (report.traffic.uploaded[1] for report in run.rounds)
    assert with_digest - without == 32 * protocol.servers
