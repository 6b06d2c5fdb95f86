"""A client's graphs give on its own thread what they give on TensorFlow's."""

import sys
import threading

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.executor.tuned import inline
from tff_secagg.runtime import compiled, threads

OWN = "graphs compiled, and run on the client's own thread"
SHARED = "graphs compiled, and run on TensorFlow's threads"
VECTOR = tff.TensorType(np.float32, [2])


def summing(function):
    local = tff.tensorflow.computation(function, VECTOR)
    return tff.federated_computation(
        lambda x: tff.federated_secure_sum(tff.federated_map(local, x), 2**31 - 1),
        tff.FederatedType(VECTOR, tff.CLIENTS),
    )


@pytest.mark.parametrize(("cores", "path"), [(1, OWN), (6, OWN), (7, SHARED)])
def test_a_cohort_that_fills_the_cores_keeps_each_client_on_one(
    cores, path, monkeypatch
):
    callers = set()

    def noted(x):
        callers.add(threading.current_thread())
        return x.astype(np.int32)

    total = summing(
        lambda x: tf.ensure_shape(tf.numpy_function(noted, [x], tf.int32), [2])
    )
    monkeypatch.setattr(threads, "_cores", lambda: cores)
    with sa.simulate(transcript=True) as run:
        assert total([[1, 2]] * 3).tolist() == [3, 6]
    assert run.rounds[-1].paths[path] == 3
    assert (callers == {threading.current_thread()}) == (path == OWN)


def test_subnormal_floats_are_read_as_on_the_other_paths(monkeypatch):
    total = summing(lambda x: tf.bitcast(x * 3, tf.int32))
    results = []
    for cores, optimize in (1, True), (99, True), (1, False):
        monkeypatch.setattr(threads, "_cores", lambda cores=cores: cores)
        with sa.simulate(min_clients=1, optimize=optimize):
            results.append(total([[1e-40, 1.0]]).tolist())
    assert results[0] == results[1] == results[2]
    assert sys.float_info.min / 4 > 0  # Python's own arithmetic is left as it was.


def test_other_sessions_keep_the_threads_of_the_process():
    with sa.simulate():
        summing(lambda x: tf.cast(x, tf.int32) + 5)([[1, 2]] * 99)
    assert inline._switches().shares_threads.value


@pytest.mark.parametrize(
    "obstacle", [("_SHARES_THREADS", "no_such_symbol"), ("LARGEST_REUSED_BYTES", 7)]
)
def test_without_the_switches_or_for_huge_tensors_threads_are_shared(
    obstacle, monkeypatch
):
    monkeypatch.setattr(compiled, "_cache", {})
    monkeypatch.setattr(inline, *obstacle)
    monkeypatch.setattr(inline, "_switches", inline._switches.__wrapped__)
    with sa.simulate() as run:
        assert summing(lambda x: tf.cast(x, tf.int32))([[1, 2]] * 3).tolist() == [3, 6]
    assert run.rounds[-1].paths[SHARED] == 3
