"""A reduction over slices of tensors sees the batches that tf.data would give."""

from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tff_secagg as sa
from tff_secagg.executor.pipelines.deferred import deferred
from tff_secagg.executor.tuned import fused
from tff_secagg.executor.tuned import step as tuned_step
from tff_secagg.runtime import compiled, threads

pytestmark = pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
BATCH = OrderedDict(
    y=tff.TensorType(np.str_, [None]), x=tff.TensorType(np.int32, [None, None])
)
DATA = tff.SequenceType(BATCH)
SLICED, BECAUSE = "data read as slices of tensors", "data read by tf.data, because"


def spell(text, batch):
    numbers = tf.strings.reduce_join(tf.as_string(batch["x"]), separator=",")
    return text + tf.strings.reduce_join(batch["y"]) + numbers + ";"


spelled = tff.tensorflow.computation(lambda data: data.reduce("", spell), DATA)
length_of = tff.tensorflow.computation(lambda text: tf.strings.length(text), np.str_)


@tff.tensorflow.computation(DATA)
def spelled_but_the_first(data):
    return spelled(data.skip(1))


def at_each(computation):
    return tff.federated_computation(
        lambda data: tff.federated_map(computation, data),
        tff.FederatedType(DATA, tff.CLIENTS),
    )


each_spelled = at_each(spelled)


def spelled_by_numpy(batches):
    return b"".join(
        b"".join(batch["y"]) + ",".join(map(str, batch["x"].ravel())).encode() + b";"
        for batch in batches
    )


def rows_of(rows, width):
    x = np.arange(rows * width, dtype=np.int32).reshape(rows, width)
    y = tf.constant([f"é{n}" for n in range(rows)], tf.string)
    return tf.data.Dataset.from_tensor_slices({"x": x, "y": y})


def batched(rows, width, size, drop):
    return rows_of(rows, width).batch(size, drop)


def ten_times(batch):
    return {**batch, "x": batch["x"] * 10}


def plus(number):
    return lambda element: {**element, "x": element["x"] + number}


def step(name, *arguments):
    return st.tuples(st.just(name), *map(st.sampled_from, arguments))


STEP = st.one_of(
    step("shuffle", [1, 2, 5, 99], [0, 1, -7, 2**40], [True, True, False]),
    step("repeat", [0, 1, 2, 3]),
    step("endless", [0, 1, 11]),
    step("take", [-1, 0, 2, 5]),
    step("skip", [-1, 0, 1, 4]),
    step("shard", [2, 3], [0, 1]),
    step("map", [ten_times, plus(1), plus(2)], [None, 2]),
    step("prefetch", [1]),
    step("cache"),
    step("twice"),
)
PIPELINES = st.tuples(
    st.integers(0, 9),
    st.sampled_from([2, 2, 2, 0]),
    st.lists(STEP, max_size=4),
    step("batch", [1, 2, 3, 999], [False, False, True]),
    st.lists(STEP, max_size=3),
)


def built(rows, width, before, batch, after, start=lambda data: data):
    data = start(rows_of(rows, width))
    for name, *arguments in [*before, batch, *after]:
        if name == "endless":
            data = data.repeat().take(*arguments)
        elif name == "twice":
            data = data.concatenate(data)
        else:
            data = getattr(data, name)(*arguments)
    return data


def batches_of(data):
    return list(data.as_numpy_iterator())


def spelled_with_paths(clients, computation=each_spelled, **settings):
    with sa.simulate(strict=False, **settings) as run:
        results = computation(clients)
        total = tff.federated_computation(
            lambda data: tff.federated_sum(
                tff.federated_map(length_of, computation(data))
            ),
            computation.type_signature.parameter,
        )
        total(clients)
    paths = run.rounds[-1].paths
    return results, {path: n for path, n in paths.items() if path.startswith("data")}


@pytest.fixture(autouse=True)
def any_number_of_maps(monkeypatch):
    monkeypatch.setattr(tuned_step, "_MOST_FORMS", 999)


@given(PIPELINES)
@settings(max_examples=150, derandomize=True, deadline=None)
def test_any_pipeline_gives_tf_datas_batches(pipeline):
    shuffles = any(step[0] == "shuffle" for step in pipeline[2] + pipeline[4])
    assume(not shuffles or ("twice",) not in pipeline[2] + pipeline[4])
    assume(not shuffles or ("repeat", 0) not in pipeline[2] + pipeline[4])  # TF fails.
    batches = batches_of(built(*pipeline))
    clients = [built(*pipeline), built(*pipeline, start=deferred), batches]
    with sa.simulate(strict=False):
        assert each_spelled(clients) == [spelled_by_numpy(batches)] * 3
    assert spelled_by_numpy(batches_of(built(*pipeline, start=deferred))) == (
        spelled_by_numpy(batches)
    )


@pytest.mark.parametrize("global_seed", [None, 0, 5])
@pytest.mark.parametrize(("rows", "buffer"), [(1500, 2000), (3000, 700)])
def test_a_long_shuffle_keeps_tensorflows_order(rows, buffer, global_seed):
    def data(start):
        tf.random.set_seed(global_seed)
        seed = 3 if global_seed is None else None
        return start(rows_of(rows, 1)).shuffle(buffer, seed).repeat(2).batch(500)

    try:
        expected = spelled_by_numpy(batches_of(data(lambda same: same)))
        clients = [data(lambda same: same), data(deferred)]
    finally:
        tf.random.set_seed(None)
    assert spelled_with_paths(clients) == ([expected] * 2, {SLICED: 2})


def test_a_shuffle_without_a_seed_differs_between_clients_calls_and_epochs():
    data = rows_of(30, 1).shuffle(30).repeat(2).batch(30)
    (first, paths), (second, _) = (spelled_with_paths([data] * 2) for _ in range(2))
    epochs = [part for text in first + second for part in text.split(b";")[:2]]
    assert (len(set(epochs)), paths) == (8, {SLICED: 2})
    (in_order,) = spelled_by_numpy(batches_of(batched(30, 1, 30, False))).split(b";")[
        :1
    ]
    assert all(sorted(epoch) == sorted(in_order) for epoch in epochs)


def in_a_tf_function(number):
    return tf.function(plus(number))


def with_a_captured_tensor(number):
    return plus(tf.constant(number))


@pytest.mark.parametrize("make_map", [plus, with_a_captured_tensor])
@pytest.mark.parametrize("by_row", [False, True])
def test_new_sizes_and_constants_take_the_fast_path_and_compile_nothing(
    make_map, by_row, monkeypatch
):
    def client(rows):
        data = rows_of(rows, rows % 3 + 1).repeat(2).shuffle(5, seed=rows)
        if by_row:
            return data.map(make_map(rows)).batch(rows // 2).prefetch(2)
        return data.batch(rows // 2).map(make_map(rows)).prefetch(2)

    spelled_with_paths([client(5), client(6)])
    monkeypatch.setattr(fused, "_join", None)
    sizes = 8, 21, 40
    expected = [spelled_by_numpy(batches_of(client(rows))) for rows in sizes]
    assert spelled_with_paths(list(map(client, sizes))) == (expected, {SLICED: 3})


def test_clients_beyond_the_limit_on_maps_are_read_by_tf_data(monkeypatch):
    monkeypatch.setattr(compiled, "_cache", {})
    monkeypatch.setattr(tuned_step, "_MOST_FORMS", 2)
    monkeypatch.setattr(threads, "_cores", lambda: 1)
    clients = [batched(4, 1, 2, False).map(in_a_tf_function(n)) for n in (1, 1, 2, 3)]
    results, paths = spelled_with_paths(clients)
    assert results == [spelled_by_numpy(batches_of(data)) for data in clients]
    assert paths == {
        SLICED: 3,
        f"{BECAUSE} too many clients have maps with different code": 1,
    }


def test_zipped_tensors_are_sliced():
    rows = tf.data.Dataset.from_tensor_slices
    data = tf.data.Dataset.zip({"y": rows(["a", "b", "c"]), "x": rows([[1], [2]])})
    assert spelled_with_paths([data.batch(9)]) == ([b"ab1,2;"], {SLICED: 1})


def randomly(batch):
    return {**batch, "x": batch["x"] + tf.random.uniform([], 0, 1, tf.int32)}


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        (
            lambda d: d.filter(lambda _: True).batch(2),
            "it has a step of the kind Filter",
        ),
        (
            lambda d: d.batch(2).map(randomly),
            "its map has state, in the op RandomUniformInt",
        ),
        (
            lambda d: d.shuffle(5, 1).cache().batch(2),
            "it caches the order of a shuffle",
        ),
        (
            lambda d: d.shuffle(5, 1).repeat(2).batch(2).repeat(2),
            "it repeats a shuffle that was repeated already",
        ),
    ],
)
@pytest.mark.parametrize("start", [lambda same: same, deferred])
def test_the_report_says_why_tf_data_read_a_dataset(steps, reason, start):
    expected = spelled_by_numpy(batches_of(steps(rows_of(5, 2))))
    results = spelled_with_paths([steps(start(rows_of(5, 2))), batched(1, 1, 1, False)])
    assert results[0][0] == expected
    assert results[1] == {f"{BECAUSE} {reason}": 1, SLICED: 1}


@tff.tensorflow.computation(DATA)
def spelled_twice(data):
    return data.reduce(data.reduce("", spell), spell)


@tff.tensorflow.computation(DATA)
def spelled_in_a_loop(data):
    def epoch(at, text):
        return at + 1, data.reduce(text, spell)

    return tf.while_loop(lambda at, _: at < 2, epoch, (0, ""))[1]


@pytest.mark.parametrize("function", [spelled_twice, spelled_in_a_loop])
@pytest.mark.parametrize("epochs", [1, 2])
def test_a_second_pass_over_a_shuffle_has_tf_datas_second_order(function, epochs):
    data = rows_of(20, 1).shuffle(20, seed=1).repeat(epochs).batch(40)
    results, paths = spelled_with_paths([data], at_each(function))
    first, second = (spelled_by_numpy(batches_of(data)) for _ in range(2))
    assert results == [first + second] != [first + first]
    assert paths == {
        f"{BECAUSE} it shuffles, and the computation makes several passes over data": 1
    }


def test_a_map_that_fails_names_its_client():
    clients = [
        batched(3, 1, 2, False).map(lambda b, n=n: {**b, "x": b["x"] // n})
        for n in (1, 0, 2)
    ]
    with pytest.raises(sa.ExecutionError, match=r"(?s)client 1: .*division by zero"):
        spelled_with_paths(clients)


def test_the_reference_path_and_other_dataset_ops_get_a_real_dataset():
    data = batched(5, 2, 2, False)
    batches = batches_of(data)
    results, paths = spelled_with_paths([data], at_each(spelled_but_the_first))
    assert results == [spelled_by_numpy(batches[1:])]
    assert list(paths) == [
        f"{BECAUSE} the computation does more with it than reduce it in one graph"
    ]
    assert spelled_with_paths([data], optimize=False) == (
        [spelled_by_numpy(batches)],
        {},
    )


def test_one_of_two_datasets_may_be_slices():
    both = tff.federated_computation(
        lambda a, b: (tff.federated_map(spelled, a), tff.federated_map(spelled, b)),
        *[tff.FederatedType(DATA, tff.CLIENTS)] * 2,
    )
    sliced, other = batched(5, 2, 2, False), batched(4, 1, 3, False).map(ten_times)
    with sa.simulate(strict=False):
        assert both([sliced], [other]) == tuple(
            [spelled_by_numpy(data.as_numpy_iterator())] for data in (sliced, other)
        )
