"""The number of threads follows from a call's plan and sizes, and changes no result."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.runtime import threads, workers

local = tff.tensorflow.computation
CORES, LARGE = 3, threads._HEAVY_VALUES


@pytest.fixture
def chosen(monkeypatch):
    """The number of threads of each stage that has run."""
    counts = []

    def recorded(*arguments):
        counts.append(threads.thread_count(*arguments))
        return counts[-1]

    monkeypatch.setattr(threads, "_cores", lambda: CORES)
    monkeypatch.setattr(workers, "thread_count", recorded)
    return counts


def summing(function, member):
    return tff.federated_computation(
        lambda x: tff.federated_secure_sum(tff.federated_map(local(function), x), 99),
        tff.FederatedType(member, tff.CLIENTS),
    )


def test_each_call_goes_by_its_own_sizes(chosen):
    total = summing(lambda x: tf.reduce_max(x), tff.TensorType(np.int32, [None]))
    with sa.simulate():
        for size in 5, LARGE, 5, 5, LARGE:
            assert total([np.ones(size, np.int32)] * 3) == 3
    assert chosen == [1, CORES, 1, 1, CORES]


@pytest.mark.parametrize(
    ("function", "member", "value"),
    [
        (lambda n: tf.fill([LARGE], n), np.int32, 1),
        (lambda n: tf.while_loop(lambda i: i < 5, lambda i: [i + 1], [n]), np.int32, 1),
        (lambda data: data.reduce(0, tf.add), tff.SequenceType(np.int32), [1, 2]),
    ],
    ids=["large upload", "loop", "dataset"],
)
def test_heavy_clients_get_all_cores_unless_watched(function, member, value, chosen):
    total = summing(function, member)
    for transcript in False, True:
        with sa.simulate(transcript=transcript):
            total([value] * 3)
    assert chosen == [CORES, 1]


def test_training_is_light_only_on_a_few_small_batches(chosen):
    def count(data):
        return data.reduce(0, lambda batches, _: batches + 1)

    total = summing(count, tff.SequenceType(tff.TensorType(np.int32, [None])))
    rows = tf.data.Dataset.from_tensor_slices
    few, many = rows([1, 2]).batch(1), rows([1] * 9).batch(1)
    large, opaque = (
        rows(np.ones(LARGE, np.int32)).batch(LARGE),
        few.filter(lambda _: True),
    )
    with sa.simulate():
        for last in few, many, large, opaque:
            total([few, few, last])
    assert chosen == [1, CORES, CORES, CORES]


def test_the_reference_path_is_never_light(chosen):
    with sa.simulate(optimize=False):
        summing(lambda n: n + 1, np.int32)([1, 2, 3])
    assert chosen == [CORES]


def test_proofs_make_a_small_client_heavy(chosen):
    total = summing(lambda n: n + 1, np.int32)
    for protocol in sa.Verified(), sa.Plaintext(verify=True):
        with sa.simulate(protocol):
            assert total([1, 2, 3]) == 9
    assert chosen == [CORES, 1]


def test_a_bad_value_is_reported_by_its_clients_turn(chosen):
    total = summing(lambda x: tf.reduce_max(x), tff.TensorType(np.int32, [None]))
    with sa.simulate(), pytest.raises(sa.InputError, match="client 0"):
        total(["no number", [1], [2]])
    assert chosen == [1]


@pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
def test_threads_fold_plain_values_in_the_clients_order(chosen, monkeypatch):
    join, same = local(lambda a, b: a + b), local(lambda a: tf.identity(a))
    joined = tff.federated_computation(
        lambda words: tff.federated_aggregate(words, "", join, join, same),
        tff.FederatedType(np.str_, tff.CLIENTS),
    )
    words = [f"{client}," for client in range(50)]
    monkeypatch.setattr(threads, "_HEAVY_VALUES", 0)
    with sa.simulate(strict=False):
        assert joined(words) == "".join(words).encode()
    assert chosen == [CORES]
