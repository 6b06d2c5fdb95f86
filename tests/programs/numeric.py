"""Programs on floats of fixed shape, which reach the fast paths that rows do not.

A program is plain data: each client holds a vector, or batches that it reduces to one.
It passes through a chain of elementwise steps and norms, becomes integers, and is
summed securely. The sum is the same to the last bit on every path.
"""

import contextlib
from unittest import mock

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff
from hypothesis import strategies as st

import tff_secagg as sa
from tests.programs import strategies
from tff_secagg.crypto import compiled as kernels
from tff_secagg.executor.tuned import fused_encoding
from tff_secagg.runtime import compiled, threads, vectorised_clients


def _through(dtype):
    """Most of these floats do not fit."""
    return lambda x, k: tf.cast(tf.cast(x * 300, dtype), x.dtype)


def _nan_times_zero(x, k):
    product = tf.sqrt(x) * tf.zeros_like(x)
    return tf.where(tf.math.is_nan(product), k + 1, x)


def _broadcast_power(x, k):
    return x + tf.reduce_sum(tf.reduce_max(x) ** tf.constant([2, 2], x.dtype))


def _sign_of_zero(x, k):
    return x + tf.sign(1 / tf.maximum(x - x, -(x - x)))


# Stock TFF is no judge of these: its answer depends on what its optimiser knows.
EDGES = {
    "through uint8": _through(tf.uint8),
    "through int16": _through(tf.int16),
    "through uint32": _through(tf.uint32),
    "NaN times zero": _nan_times_zero,
    "broadcast power": _broadcast_power,
    "sign of zero": _sign_of_zero,
    "sum of four": lambda x, k: tf.add_n([x, x * k, x * 3, x * 1e-3]),
}
# Each takes the vector and a scalar that the server broadcast.
STEPS = {
    "times": lambda x, k: x * k,
    "times or zero": lambda x, k: tf.math.multiply_no_nan(x, k),
    "plus": lambda x, k: x + k,
    "minus": lambda x, k: x - k,
    "over": lambda x, k: tf.math.divide_no_nan(x, k),
    "at most": lambda x, k: tf.minimum(x, k),
    "at least": lambda x, k: tf.maximum(x, -k),
    "clip": lambda x, k: tf.clip_by_value(x, -abs(k), abs(k)),
    "round": lambda x, k: tf.round(x),
    "floor": lambda x, k: tf.floor(x),
    "widen": lambda x, k: tf.cast(x, tf.float64),
    "unit norm": lambda x, k: tf.math.divide_no_nan(x, tf.sqrt(tf.reduce_sum(x * x))),
    "zero if large": lambda x, k: tf.cond(
        tf.reduce_max(abs(x)) > k, lambda: tf.zeros_like(x), lambda: x
    ),
    "tanh": lambda x, k: tf.tanh(x),
    **EDGES,
}
ENCODINGS = {
    "cast": lambda x: tf.cast(x, tf.int64),
    "saturate": lambda x: tf.saturate_cast(tf.math.rint(x), tf.int64),
    "bits": lambda x: (
        tf.bitcast(x + np.float64(1.5 * 2**52), tf.int64) - 0x4338 * 2**48
    ),
}
LARGEST = 2**50
# From a dataset and a number of the client's own, to another dataset.
PIPELINE_STEPS = [
    lambda data, n: data.shuffle(n + 2, seed=n),
    lambda data, n: data.repeat(n % 3 + 1),
    lambda data, n: data.repeat().take(n + 1),
    lambda data, n: data.skip(n % 2),
    lambda data, n: data.map(lambda x: x / (n + 3)),
    lambda data, n: data.map(lambda x: tf.nn.relu(x) - 0.5, num_parallel_calls=2),
    lambda data, n: data.prefetch(2),
]
KINDS = ["vector", "vector", "sliced", "piped", "listed"]
FEATURES = frozenset([*STEPS, *ENCODINGS, *KINDS])

PROGRAMS = st.fixed_dictionaries(
    {
        "numeric": st.sampled_from(KINDS),
        "size": st.sampled_from([1, 3, 5, 1000, 5000]),
        "clients": st.integers(1, 6),
        "scalar": st.sampled_from([0.0, 0.1, 1.0, 3.7, -2.5, 1e6]),
        "graphs": st.lists(
            st.lists(st.sampled_from(list(STEPS)), max_size=3), min_size=1, max_size=3
        ),
        "encoding": st.sampled_from(list(ENCODINGS)),
        "seed": st.integers(0, 999),
    }
)


def features(program):
    steps = [step for graph in program["graphs"] for step in graph]
    return {program["numeric"], program["encoding"], *steps}


def _graph(steps, encoding):
    def run(x, scalar):
        for step in steps:
            x = STEPS[step](x, tf.cast(scalar, x.dtype))
        if encoding is None:
            return x
        scaled = tf.clip_by_value(tf.cast(x, tf.float64) * 2.0**24, -LARGEST, LARGEST)
        return ENCODINGS[encoding](scaled) + LARGEST

    return tff.tensorflow.computation(run)


def _total_of_batches(size):
    def total(data):
        return data.reduce(
            tf.zeros([size]), lambda s, rows: 0.5 * s + tf.reduce_max(rows, 0)
        )

    return tff.tensorflow.computation(total)


def computation(program):
    size, is_vector = program["size"], program["numeric"] == "vector"
    batches = tff.SequenceType(tff.TensorType(np.float32, [None, size]))
    member = tff.TensorType(np.float32, [size]) if is_vector else batches

    @tff.federated_computation(
        tff.FederatedType(np.float32, tff.SERVER),
        tff.FederatedType(member, tff.CLIENTS),
    )
    def run(scalar, values):
        if not is_vector:
            values = tff.federated_map(_total_of_batches(size), values)
        *first, last = program["graphs"]
        sent = tff.federated_broadcast(scalar)
        for steps, encoding in [
            *((own, None) for own in first),
            (last, program["encoding"]),
        ]:
            values = tff.federated_map(_graph(steps, encoding), (values, sent))
        return tff.federated_secure_sum(values, np.int64(2 * LARGEST))

    return run


def arguments(program):
    rng = np.random.default_rng(program["seed"])

    def piped(rows):
        steps = np.random.default_rng(program["seed"]).permutation(
            [lambda data, n: data.batch(2), *PIPELINE_STEPS]
        )
        data = tf.data.Dataset.from_tensor_slices(rows)
        for step in steps:
            data = step(data, int(rng.integers(9)))
        return data

    def value():
        rows = rng.normal(size=(rng.integers(1, 6), program["size"]))
        rows = np.float32(rows * 10.0 ** rng.integers(-3, 3))
        rows[0, 0] = rng.choice([0.0, 0.5, 1e-40, 2.5])
        if program["numeric"] == "piped":
            return piped(rows)
        if program["numeric"] == "sliced":
            return tf.data.Dataset.from_tensor_slices(rows).batch(2)
        return (
            rows[0]
            if program["numeric"] == "vector"
            else np.split(rows, range(2, len(rows), 2))
        )

    return program["scalar"], [value() for _ in range(program["clients"])]


@contextlib.contextmanager
def _forced(*patches):
    """Lowers the sizes from which fast paths are taken."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(compiled, "_cache", {}))
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield stack.enter_context(sa.simulate(min_clients=0, strict=False))


PATHS = {
    "tuned": lambda: sa.simulate(min_clients=0, strict=False),
    "shared cores": lambda: _forced((threads, "_cores", lambda: 13)),
    "vectorised": lambda: _forced((vectorised_clients, "FEWEST_CLIENTS", 1)),
    "compiled": lambda: _forced(
        (fused_encoding, "FEWEST_VALUES", 1),
        (kernels, "_LONG", 1),
        (kernels, "_VALUES_BEFORE_LOADING", 0),
    ),
}


def draw_programs(count, seed):
    return strategies.draw_programs(count, seed, PROGRAMS, ("graphs", "seed"))


def differences(program, stock=None):
    """Map each path whose sum is not the reference path's to how far off it is."""
    run, given = computation(program), arguments(program)

    def outcome(copies=1):
        scalar, values = given
        try:
            return run(scalar, values * copies)
        except sa.InputError:  # A float overflowed, so its integer is out of range.
            return None

    with sa.simulate(sa.Plaintext(), min_clients=0, optimize=False):
        expected = outcome()
    found = {}
    for name, path in PATHS.items():
        with path():
            if not np.array_equal(result := outcome(), expected):
                found[name] = _off(result, expected)
    for copies in _around_stacking(program):
        with sa.simulate():
            result, multiple = outcome(copies), None
        if expected is not None:
            multiple = expected * copies
        if not np.array_equal(result, multiple):
            found[f"{copies * program['clients']} clients"] = _off(result, multiple)
    if stock and suits_stock(program) and expected is not None:
        # Its TensorFlow is another build, whose floats can differ in their last bits.
        result, centre = stock.run(outcome), program["clients"] * LARGEST
        if (
            np.abs(result - expected).max()
            > 99 + 1e-5 * np.abs(expected - centre).max()
        ):
            found["stock"] = _off(result, expected)
    return found


def _around_stacking(program):
    """How many copies of the cohort fall just short of being stacked, and reach it."""
    if program["numeric"] != "vector" or program["size"] > 1000:
        return []
    enough = -(-vectorised_clients.FEWEST_CLIENTS // program["clients"])
    return [enough - 1, enough]


def suits_stock(program):
    """Rounding would turn a difference in the last bit into a large one."""
    return not features(program) & {"round", "floor", *EDGES}


def _off(result, expected):
    if result is None or expected is None:
        return "failed" if result is None else "did not fail"
    return f"is off by up to {np.abs(result - expected).max()}"
