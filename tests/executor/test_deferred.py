"""A ``ClientData``'s preprocessing gives what it always would, with fewer traces."""

import collections
import functools
import random

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from tensorflow.python.data.ops import structured_function

import tff_secagg as sa
from tff_secagg.executor.pipelines import deferred
from tff_secagg.executor.pipelines.purity import trace_key
from tff_secagg.experiments.client_data import dataset_of

ROWS = {"x": np.arange(24, dtype=np.int64)}
CLIENTS = sa.data.partition_by_client(ROWS, list("aaaaabbbbbbbbccccccccccc"))
OFFSET = 1


@pytest.fixture
def traces(monkeypatch):
    """Counts the map functions that tf.data traces."""
    made, wrapper = [], structured_function.StructuredFunctionWrapper
    monkeypatch.setattr(deferred, "_traces", {})
    monkeypatch.setattr(
        structured_function,
        "StructuredFunctionWrapper",
        lambda *args, **kwargs: made.append(args) or wrapper(*args, **kwargs),
    )
    return made


def as_tutorials_do(dataset):
    def to_pair(batch):
        return collections.OrderedDict(x=tf.cast(batch["x"], np.int32) + OFFSET)

    return dataset.repeat(2).shuffle(9, seed=1).batch(4).map(to_pair).prefetch(2)


def elements(dataset):
    return [np.asarray(tf.nest.flatten(element)).tolist() for element in dataset]


def test_run_experiment_traces_a_map_once_and_builds_no_dataset(traces, monkeypatch):
    clients = CLIENTS.preprocess(as_tutorials_do)
    data = tff.SequenceType(collections.OrderedDict(x=tff.TensorType(np.int32, [None])))

    def mixed(dataset):  # It depends on the order of the batches.
        return dataset.reduce(0, lambda n, b: (3 * n + tf.reduce_sum(b["x"])) % 1000)

    @tff.federated_computation
    def initialize():
        return tff.federated_value(0, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result, tff.FederatedType(data, tff.CLIENTS)
    )
    def step(state, datasets):
        own = tff.federated_map(tff.tensorflow.computation(mixed, data), datasets)
        total = tff.federated_secure_sum(own, 999)
        metrics = tff.federated_zip(collections.OrderedDict(total=total))
        return tff.templates.MeasuredProcessOutput(total, total, metrics)

    process = tff.templates.MeasuredProcess(initialize, step)
    expected = sum(
        int(mixed(clients.create_tf_dataset_for_client(name))) for name in "abc"
    )
    traces.clear()
    with sa.simulate() as run:
        assert sa.run_experiment(process, clients, rounds=2).state == expected
        assert len(traces) == 1
        monkeypatch.setattr(deferred.DeferredDataset, "_real", None)
        assert sa.run_experiment(process, clients, rounds=1).state == expected
    assert run.rounds[-1].paths["data read as slices of tensors"] == 3


def by_its_length(dataset):
    return dataset.repeat(2).batch(len(dataset)).map(lambda b: b["x"])


def by_its_values(dataset):
    numbers = dataset.map(lambda row: row["x"])
    total = numbers.reduce(np.int64(0), tf.add)
    return numbers.map(lambda x: x * total).batch(3)


def in_a_loop(dataset):
    dataset = dataset.map(lambda row: row["x"])
    for k in 2, 3:
        dataset = dataset.map(lambda x: x * k)  # noqa: B023 - it is traced at once.
    return dataset.batch(3)


def with_a_random_constant(dataset):
    return dataset.map(lambda row: row["x"] + random.randrange(999)).batch(3)


def with_a_random_op(dataset):
    def noisy(row):
        return row["x"] + tf.random.uniform([], 0, 999, tf.int64)

    return dataset.map(noisy).batch(3)


def with_an_eager_draw(dataset):
    def shifted(row):
        with tf.init_scope():
            shift = tf.random.uniform([], 0, 999, tf.int64)
        return row["x"] + shift

    return dataset.map(shifted).batch(3)


def with_a_list_that_is_used_up(dataset):
    left = [1, 2]

    def add_next(row):
        return {"x": row["x"] + left.pop()}

    return dataset.map(add_next).map(add_next).batch(3 + len(left))


@pytest.mark.parametrize(
    "preprocess",
    [
        as_tutorials_do,
        by_its_length,
        by_its_values,
        in_a_loop,
        with_a_random_constant,
        with_a_random_op,
        with_an_eager_draw,
        with_a_list_that_is_used_up,
        lambda dataset: dataset.shuffle(9).shuffle(4).batch(2, True).unbatch(),
        lambda dataset: dataset.repeat(tf.constant(2, tf.int64)).batch(np.int64(3)),
        tf.function(lambda dataset: dataset.batch(2)),
    ],
)
def test_each_client_gets_what_create_tf_dataset_for_client_gives(preprocess, traces):
    clients = CLIENTS.preprocess(lambda dataset: dataset.take(9)).preprocess(preprocess)

    def read(make):
        random.seed(0)
        tf.random.set_seed(0)
        datasets = [make(name) for name in "abcab"]
        tf.random.set_seed(None)
        return [(elements(dataset), dataset.element_spec) for dataset in datasets]

    expected = read(clients.create_tf_dataset_for_client)
    assert read(functools.partial(dataset_of, clients)) == expected


@pytest.mark.parametrize(
    ("arrays", "is_deferred"),
    [
        ({"y": np.arange(3), "x": np.ones((3, 2), np.float16)}, True),
        (collections.OrderedDict(y=np.arange(6)[::2], x=np.zeros(3, bool)), True),
        ((np.arange(3, dtype=np.uint8), np.eye(3).T), True),
        ({"y": [1, 2, 3]}, False),
        ({"y": np.array(["a", "b"])}, False),
    ],
)
def test_arrays_in_memory_give_the_rows_of_from_tensor_slices(arrays, is_deferred):
    clients = tff.simulation.datasets.TestClientData({"a": arrays})
    ours, theirs = dataset_of(clients, "a"), clients.create_tf_dataset_for_client("a")
    assert isinstance(ours, deferred.DeferredDataset) == is_deferred
    assert repr(ours.element_spec) == repr(theirs.element_spec)
    assert repr(list(ours)) == repr(list(theirs))

    batch = tff.types.tensorflow_to_type(theirs.batch(2).element_spec)
    first = tff.tensorflow.computation(
        lambda data: data.reduce(0.0, lambda n, b: 2 * n + _weighted(b)),
        tff.SequenceType(batch),
    )
    each = tff.federated_computation(
        lambda data: tff.federated_map(first, data),
        tff.FederatedType(tff.SequenceType(batch), tff.CLIENTS),
    )
    with sa.simulate(strict=False):
        one, other = each([ours.batch(2), theirs.batch(2).filter(lambda *_: True)])
    assert one == other > 0


def _weighted(batch):
    leaves = [
        tf.strings.length(leaf) if leaf.dtype == tf.string else leaf
        for leaf in tf.nest.flatten(batch)
    ]
    return sum(
        at * tf.reduce_sum(tf.cast(leaf, tf.float32))
        for at, leaf in enumerate(leaves, 1)
    )


def test_a_global_that_changes_between_rounds_is_seen(traces, monkeypatch):
    clients = CLIENTS.preprocess(as_tutorials_do)
    before = [elements(dataset_of(clients, "a")) for _ in range(2)]
    monkeypatch.setitem(globals(), "OFFSET", 100)
    after = elements(dataset_of(clients, "a"))
    assert before[0] == before[1] != after
    assert after == elements(clients.create_tf_dataset_for_client("a"))


@pytest.mark.parametrize(
    "step", [lambda d: d.batch(0), lambda d: d.shuffle(0), lambda d: d.repeat(1.5)]
)
def test_a_bad_argument_fails_as_it_does_in_tf_data(step):
    dataset = CLIENTS.create_tf_dataset_for_client("a")
    with pytest.raises((tf.errors.InvalidArgumentError, TypeError)) as expected:
        step(dataset)
    with pytest.raises(expected.type):
        step(deferred.deferred(dataset))


def test_what_may_change_unseen_has_no_key():
    array, holder = np.zeros(2), type("Holder", (), {"scale": 2})()

    def importing(x):
        import time

        return x + time.time()

    def recursive(x):
        return recursive(x)

    for function in (
        lambda x: x + array,
        lambda x: x * holder.scale,
        lambda x: x + np.random.rand(),
        lambda x: x + len(open(__file__).read()),  # noqa: SIM115
        importing,
        recursive,
    ):
        assert trace_key(function) is None
    assert len({trace_key(lambda x, k=k: x * k) for k in (1, 1.0, True, 1)}) == 3
