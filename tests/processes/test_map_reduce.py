"""Rounds in TFF's two map-reduce forms, whole and with steps missing."""

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa

mapreduce = tff.backends.mapreduce
computation = tff.tensorflow.computation
STEPS = ["state", "prepare", "broadcast", "work", "aggregate", "secure_sum", "update"]
CLIENTS = [3, 5, 9]


def build_round(steps):
    state_type = np.int32 if "state" in steps else ()

    @tff.federated_computation(
        tff.FederatedType(state_type, tff.SERVER),
        tff.FederatedType(np.int32, tff.CLIENTS),
    )
    def one_round(state, values):
        message = state if "state" in steps else tff.federated_value(7, tff.SERVER)
        if "prepare" in steps:
            message = tff.federated_map(computation(lambda s: s + 1), message)
        if "broadcast" in steps:
            sent = tff.federated_broadcast(message)
            values = tff.federated_map(computation(lambda v, m: v + m), (values, sent))
        if "work" in steps:
            values = tff.federated_map(computation(lambda v: 2 * v), values)
        plain = secure = tff.federated_value(0, tff.SERVER)
        if "aggregate" in steps:
            plain = tff.federated_sum(values)
        if "secure_sum" in steps:
            secure = tff.federated_secure_sum(values, 1000)
        if {"update", "state"} <= steps:
            add = computation(lambda s, p, q: s + p + q)
            state = tff.federated_map(add, (state, plain, secure))
        return state, tff.federated_zip((plain, secure))

    return one_round


def expected_round(steps):
    message = (7 + ("prepare" in steps)) * ("broadcast" in steps)
    total = sum(value + message for value in CLIENTS) * (1 + ("work" in steps))
    output = [total * ("aggregate" in steps), total * ("secure_sum" in steps)]
    return 7 + sum(output) * ("update" in steps), output


def through_map_reduce_form(one_round):
    form = mapreduce.get_map_reduce_form_for_computation(one_round)
    return mapreduce.get_computation_for_map_reduce_form(form)


def through_distribute_aggregate_form(one_round):
    form = mapreduce.get_distribute_aggregate_form_for_computation(one_round)
    return mapreduce.get_computation_for_distribute_aggregate_form(form)


@pytest.mark.filterwarnings("ignore")  # Most of these rounds have a plain sum.
@pytest.mark.parametrize(
    "convert", [through_map_reduce_form, through_distribute_aggregate_form]
)
@pytest.mark.parametrize(
    "missing", ["", *STEPS, "aggregate secure_sum", "prepare broadcast work update"]
)
def test_a_round_runs_with_steps_missing(convert, missing):
    steps = set(STEPS) - set(missing.split())
    converted = convert(build_round(steps))
    with sa.simulate(strict=False):
        state, output = converted(7 if "state" in steps else (), CLIENTS)
    expected_state, expected_output = expected_round(steps)
    assert list(output) == expected_output
    assert state == expected_state if "state" in steps else len(state) == 0
    assert bool(sa.audit(converted).leaks) == ("aggregate" in steps)
