"""A call's flows against its edges, taken one by one."""

import itertools

import numpy as np
import pytest

from tff_secagg.plan.nodes import Call, Place, Slot, TensorSpec


def call_with(needs):
    spec = TensorSpec(np.dtype(np.float32), ())
    slots = (Slot(number, Place.CLIENTS, spec) for number in itertools.count())
    inputs = {at: next(slots) for at in frozenset().union(*needs.values())}
    return Call(None, Place.CLIENTS, inputs, {at: next(slots) for at in needs}, needs)


@pytest.mark.parametrize("seed", range(5))
def test_flows_have_the_edges_of_a_call(seed):
    chosen = np.random.default_rng(seed).random((12, 3)) < 0.5
    needs = {
        2 * at: frozenset(3 * np.flatnonzero(row)) for at, row in enumerate(chosen)
    }
    call = call_with(needs)
    edges = {(call.inputs[i], call.outputs[at]) for at in needs for i in needs[at]}
    assert edges == {edge for flow in call.flows for edge in itertools.product(*flow)}
    outputs = [output.id for flow in call.flows for output in flow.outputs]
    assert sorted(outputs) == [output.id for output in call.writes]
    for slots in map(set, itertools.combinations(call.reads, 2)):
        expected = {output for source, output in edges if source in slots}
        assert set(call.dependents(slots)) == expected


def test_outputs_with_the_same_needs_are_one_flow():
    call = call_with(dict.fromkeys(range(200), frozenset(range(200))))
    assert call.flows == ((call.reads, call.writes),)
