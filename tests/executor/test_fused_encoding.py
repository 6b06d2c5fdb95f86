"""The kernel for a sum's last elementwise ops gives TensorFlow's integers."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.crypto import compiled as kernels
from tff_secagg.executor.tuned import encoding_kernel, fused_encoding

SIZE = fused_encoding.FEWEST_VALUES + 3
VECTOR = tff.TensorType(np.float32, [SIZE])


@pytest.fixture
def outcomes(monkeypatch):
    """Whether the kernel took each tensor that it was offered."""
    seen, run = [], encoding_kernel.run
    monkeypatch.setattr(kernels, "_VALUES_BEFORE_LOADING", 0)
    monkeypatch.setattr(
        encoding_kernel, "run", lambda *a: seen.append(run(*a)) or seen[-1]
    )
    return seen


@pytest.mark.parametrize(
    "factory",
    [
        tff.learning.secure_aggregator,
        sa.robust_mean,
        lambda: sa.verified_mean(clip=1.0, max_weight=9),
    ],
    ids=["stock", "robust_mean", "verified_mean"],
)
def test_means_are_the_reference_paths_bit_for_bit(factory, outcomes):
    process = factory().create(VECTOR, tff.TensorType(np.float32))
    rng = np.random.default_rng(0)
    values = [np.float32(rng.normal(0, scale, SIZE)) for scale in (1e-40, 1e-3, 1, 99)]
    seen = []
    for optimize in (True, False):
        with sa.simulate(optimize=optimize):
            seen.append(process.next(process.initialize(), values, [1, 2, 3, 4]).result)
    assert sum(outcomes) >= 3
    assert seen[0].any()
    assert seen[0].tobytes() == seen[1].tobytes()


def summing(encode):
    step = tff.tensorflow.computation(encode, VECTOR)
    return tff.federated_computation(
        lambda x: tff.federated_secure_sum(tff.federated_map(step, x), np.int64(2**40)),
        tff.FederatedType(VECTOR, tff.CLIENTS),
    )


def scaled(x):
    return tf.clip_by_value(tf.cast(tf.cast(x, tf.float64) * 1e30, tf.int64), 0, 2**40)


@pytest.mark.parametrize(
    ("odd", "taken"), [(1e-20, True), (1e-39, True), (1.0, False), (np.nan, False)]
)
def test_tensorflow_decides_what_overflows_or_is_not_finite(odd, taken, outcomes):
    values, run, seen = np.full(SIZE, 3e-29, np.float32), summing(scaled), []
    values[-1] = odd
    for optimize in (True, False):
        with sa.simulate(min_clients=1, optimize=optimize):
            seen.append(run([values]).tolist())
    assert outcomes == [taken]
    assert seen[0] == seen[1]


def test_an_assertion_inside_the_encoding_still_runs(outcomes):
    def checked(x):
        with tf.control_dependencies(
            [tf.raw_ops.Assert(condition=x[0] > 0, data=["no"])]
        ):
            return scaled(x)

    with sa.simulate(min_clients=1), pytest.raises(sa.ExecutionError, match="no"):
        summing(checked)([np.zeros(SIZE)])
