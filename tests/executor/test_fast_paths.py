"""Each rewrite in docs/architecture.md is taken, but never on the reference path.

Slices are counted in test_batches.py, fused encoding in test_fused_encoding.py, and
vectorised clients in tests/runtime/test_vectorised_clients.py.
"""

import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.executor import building, datasets, program
from tff_secagg.executor.tuned import direct, fused
from tff_secagg.runtime import compiled, threads

local = tff.tensorflow.computation
IDS = tff.FederatedType(np.int64, tff.CLIENTS)


@pytest.fixture
def seen(monkeypatch):
    """The results of each call of the functions that tell the paths apart."""
    results = {}

    def watch(module, name):
        function, own = getattr(module, name), results.setdefault(name, [])

        def watched(*arguments):
            own.append(result := function(*arguments))
            return result

        monkeypatch.setattr(module, name, watched)

    monkeypatch.setattr(compiled, "_cache", {})
    watch(program, "run_reference")
    watch(direct, "call")
    watch(fused, "_join")
    watch(datasets, "serialize")
    return results


def ops_in(seen):
    functions = [function for library in seen["_join"] for function in library]
    return [node for function in functions for node in function.node_def]


def weighted_total(data):
    weight = tf.Variable(np.int64(2))
    return data.reduce(np.int64(0), lambda total, n: total + weight * n)


@tff.federated_computation(IDS)
def three_graphs(ids):
    data = tff.federated_map(local(lambda n: tf.data.Dataset.range(n)), ids)
    totals = tff.federated_map(local(weighted_total), data)
    return tff.federated_secure_sum(
        tff.federated_map(local(lambda x: x + 1), totals), 99
    )


def test_a_clients_graphs_are_one_function_compiled_once(seen):
    with sa.simulate():
        assert [three_graphs([2, 3, 4]) for _ in range(2)] == [23, 23]
    assert (len(seen["_join"]), len(seen["call"])) == (1, 6)
    assert seen["run_reference"] == seen["serialize"] == []
    ops = {node.op for node in ops_in(seen)}
    assert "While" in ops
    assert "ReduceDataset" not in ops


def test_the_reference_path_runs_each_graph_alone(seen):
    with sa.simulate(optimize=False):
        assert three_graphs([2, 3, 4]) == 23
    assert seen["call"] == []
    assert (len(seen["run_reference"]), len(seen["serialize"])) == (9, 3)


def test_seeded_draws_share_a_function_between_clients(seen):
    draw = local(lambda x: tf.random.uniform([], 0, 9, tf.int64, seed=1) + x)
    run = tff.federated_computation(
        lambda ids: tff.federated_secure_sum(tff.federated_map(draw, ids), 9), IDS
    )
    with sa.simulate():
        run([0] * 20)
    assert (seen["run_reference"], len(seen["call"])) == ([], 20)
    assert len(seen["_join"]) <= threads._cores()
    assert "StatelessRandomUniformInt" in {node.op for node in ops_in(seen)}


@local(np.int64)
def through_a_table(size):
    keys = tf.range(5, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(
        tf.lookup.KeyValueTensorInitializer(keys, keys), 0
    )
    return tf.data.Dataset.range(size).map(table.lookup)


def test_threads_build_graphs_only_under_the_lock(monkeypatch):
    """Otherwise the interpreter can crash, too seldom for a test to wait for."""
    builders = []

    def watch(owner, name):
        function = getattr(owner, name)

        def watched(*arguments, **options):
            builders.append((threading.current_thread().name, building.is_held()))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    add = local(weighted_total, tff.SequenceType(np.int64))

    @tff.federated_computation(IDS)
    def total(ids):
        data = tff.federated_map(through_a_table, ids)
        return tff.federated_secure_sum(tff.federated_map(add, data), 99)

    class Lazy:
        def __len__(self):
            return 4

        def __getitem__(self, client):
            assert building.is_held()
            with sa.simulate():  # Its clients must not wait for the lock that it holds.
                return np.int64(total([1, 1, 1]) + client + 1)

    monkeypatch.setattr(threads, "_cores", lambda: 2)
    monkeypatch.setattr(threads, "_HEAVY_VALUES", 0)
    watch(tf.graph_util, "import_graph_def")
    watch(program.LocalGraph, "nodes")
    with sa.simulate():
        assert total(Lazy()) == 20
    assert any(name.startswith("tff_secagg") for name, _ in builders)
    assert all(held for _, held in builders)


@pytest.mark.parametrize("patient", [True, False])
def test_one_thread_compiles_a_function_while_the_others_wait(monkeypatch, patient):
    """Without patience, a thread goes ahead, so no first call can block it for ever."""
    call, first, joined = direct.call, {}, threading.Event()
    overlaps = []

    def watched(name, *arguments):
        done = first.setdefault(name, own := threading.Event())
        if done is own:
            joined.wait(0.3 if patient else 60)
        elif not done.is_set():
            overlaps.append(name)
            joined.set()
        results = call(name, *arguments)
        own.set()
        return results

    @tff.federated_computation(IDS)
    def total(ids):
        squares = tff.federated_map(local(lambda x: x * x), ids)
        return tff.federated_secure_sum(squares, 99)

    monkeypatch.setattr(compiled, "_cache", {})
    monkeypatch.setattr(threads, "_cores", lambda: 2)
    monkeypatch.setattr(threads, "_HEAVY_VALUES", 0)
    monkeypatch.setattr(direct, "call", watched)
    if not patient:
        monkeypatch.setattr(fused, "_PATIENCE_SECONDS", 0.01)
    with sa.simulate():
        assert total([1, 2, 3, 4]) == 30
    assert bool(overlaps) != patient
