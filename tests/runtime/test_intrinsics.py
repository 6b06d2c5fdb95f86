"""Each program runs here and on TFF's test runtime, and must give the known answer."""

import collections
from collections import OrderedDict

import attrs
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]
federated, local = tff.federated_computation, tff.tensorflow.computation
PROGRAMS = {}
Point = collections.namedtuple("Point", ["y", "x"])


@attrs.define
class Box:
    width: object
    label: object


def at_clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


def at_server(member):
    return tff.FederatedType(member, tff.SERVER)


def without_containers(type_spec):
    return tff.types.deserialize_type(tff.types.serialize_type(type_spec))


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def plain(value):
    """Reduce a result to built-in values, keeping the names of its containers."""
    if isinstance(value, tf.data.Dataset):
        return [plain(element) for element in value.as_numpy_iterator()]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if attrs.has(type(value)):
        return type(value).__name__, plain(attrs.astuple(value, recurse=False))
    if hasattr(value, "_fields"):
        return type(value).__name__, plain(tuple(value))
    if isinstance(value, dict):
        return {key: plain(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value


@program
def broadcast_map_sum():
    @federated(at_server(np.int32), at_clients(np.int32))
    def run(factor, values):
        pair = (tff.federated_broadcast(factor), values)
        return tff.federated_sum(tff.federated_map(local(lambda a, b: a * b), pair))

    return run, (3, [1, 2, 4]), 21


@program
def means_and_extremes():
    @federated(at_clients(tff.TensorType(np.float32, [2])), at_clients(np.float32))
    def run(values, weights):
        return (
            tff.federated_mean(values),
            tff.federated_mean(values, weights),
            tff.federated_min(values),
            tff.federated_max(values),
        )

    values = [np.float32(row) for row in ([1, -8], [2, 0], [6, 2])]
    return run, (values, [1.0, 1.0, 2.0]), ([3, -2], [3.75, -1], [1, -8], [6, 2])


@program
def values_and_evals():
    seven = local(lambda: tf.constant(7))

    @federated(at_clients(np.int32))
    def run(_):
        return (
            tff.federated_sum(tff.federated_value(2, tff.CLIENTS)),
            tff.federated_sum(tff.federated_eval(seven, tff.CLIENTS)),
            tff.federated_eval(seven, tff.SERVER),
            tff.federated_value(5, tff.CLIENTS),
            tff.federated_broadcast(tff.federated_value("hi", tff.SERVER)),
        )

    return run, ([0] * 4,), (8, 28, 7, 5, b"hi")


@program
def aggregate_in_client_order():
    digits = local(lambda total, digit: total * 10 + digit, np.int32, np.int32)
    report = local(lambda total: tf.strings.as_string(total), np.int32)

    @federated(at_clients(np.int32))
    def run(values):
        return tff.federated_aggregate(values, 9, digits, digits, report)

    return run, ([1, 2, 3, 4, 5, 6, 7],), b"91234567"


@program
def aggregate_with_a_growing_state():
    rows = tff.TensorType(np.int32, [None])
    append = local(lambda seen, one: tf.concat([seen, [one]], 0), rows, np.int32)
    join = local(lambda a, b: tf.concat([a, b], 0), rows, rows)

    @federated(at_clients(np.int32))
    def run(values):
        zero = local(lambda: tf.zeros([0], tf.int32))()
        return tff.federated_aggregate(
            values, zero, append, join, local(lambda x: tf.sort(x), rows)
        )

    return run, ([5, 1, 3],), [1, 3, 5]


@program
def select():
    table = tff.TensorType(np.str_, [3])
    pick = local(lambda words, key: tf.gather(words, key), table, np.int32)

    @federated(at_server(table), at_clients(tff.TensorType(np.int32, [2])))
    def run(words, keys):
        last = tff.federated_value(2, tff.SERVER)
        return tff.federated_select(keys, last, words, pick)

    return run, (["a", "b", "c"], [[2, 0], [1, 1]]), [[b"c", b"a"], [b"b", b"b"]]


@program
def sequence_operators():
    sequence = tff.SequenceType(np.int64)
    double = local(lambda x: 2 * x, np.int64)
    digits = local(lambda total, digit: total * 10 + digit, np.int64, np.int64)

    @federated(sequence, at_clients(sequence))
    def run(own, theirs):
        return (
            tff.sequence_reduce(tff.sequence_map(double, own), np.int64(0), digits),
            tff.sequence_reduce(
                theirs, tff.federated_value(np.int64(1), tff.CLIENTS), digits
            ),
        )

    return run, ([1, 2, 3], [tf.data.Dataset.range(3), [7]]), (246, [1012, 17])


@program
def sequence_with_unsorted_names():
    element = tff.to_type(OrderedDict(y=np.int32, x=np.int32))
    step = local(lambda total, row: total + row["y"] - row["x"], np.int32, element)

    @federated(tff.SequenceType(element))
    def run(rows):
        return tff.sequence_reduce(rows, 0, step)

    rows = tf.data.Dataset.from_tensor_slices(OrderedDict(y=[10, 20], x=[1, 2]))
    return run, (rows,), 27


@program
def sum_that_needs_a_sum():
    @federated(at_clients(np.int32))
    def run(values):
        squares = tff.federated_map(local(lambda x: x * x), values)
        total = tff.federated_broadcast(tff.federated_secure_sum(squares, 100))
        rest = tff.federated_map(local(lambda all, own: all - own), (total, squares))
        return tff.federated_secure_sum_bitwidth(rest, 8), rest

    return run, ([1, 2, 3],), (28, [13, 10, 5])


@program
def secure_sums_of_structures():
    member = OrderedDict(a=np.int32, b=tff.TensorType(np.int32, [2]))

    @federated(at_clients(member))
    def run(values):
        return (
            tff.federated_secure_sum(values, 9),
            tff.federated_secure_sum_bitwidth(values, OrderedDict(a=2, b=4)),
            tff.backends.mapreduce.federated_secure_modular_sum(values, 5),
        )

    total = {"a": 6, "b": [24, 3]}
    values = [OrderedDict(a=a, b=np.int32([8, 1])) for a in (1, 2, 3)]
    return run, (values,), (total, total, {"a": 1, "b": [4, 3]})


@program
def nested_computations_and_closures():
    add = local(lambda a, b: a + b, np.int32, np.int32)

    @federated(tff.FunctionType(np.int32, np.int32), np.int32)
    def twice(function, x):
        return function(function(x))

    @federated(np.int32, at_clients(np.int32))
    def run(step, values):
        shift = federated(lambda x: add(x, step), np.int32)
        return tff.federated_map(federated(lambda x: twice(shift, x), np.int32), values)

    return run, (10, [1, 2]), [21, 22]


@program
def containers():
    make = local(lambda x: Box(Point(x, [x + 1]), {"b": (), "a": "é"}), np.int32)
    expected = ("Box", (("Point", (1, [2])), {"b": (), "a": "é".encode()}))
    return make, (1,), expected


@program
def empty_structures():
    @federated(at_server(()), at_clients(()), at_clients(np.int32))
    def run(state, nothing, _):
        return state, nothing, tff.federated_sum(nothing)

    return run, ((), [(), ()], [1, 2]), ((), [(), ()], ())


@program
def datasets_in_and_out():
    @local(tff.SequenceType(np.int64))
    def squares(numbers):
        return numbers.map(lambda n: OrderedDict(square=n * n, root=n)).batch(2)

    @federated(at_clients(np.int64))
    def run(sizes):
        ranges = tff.federated_map(local(lambda n: tf.data.Dataset.range(n)), sizes)
        return tff.federated_map(squares, ranges)

    batches = [{"square": [0, 1], "root": [0, 1]}, {"square": [4], "root": [2]}]
    return run, ([3, 0],), [batches, []]


@program
def reductions_with_variables():
    @local(tff.SequenceType(np.int64))
    def count(numbers):
        seen = tf.Variable(np.int64(100))

        @tf.function
        def consume():
            def step(rows, n):
                seen.assign_add(n)
                return rows + numbers.reduce(0, lambda inner, _: inner + 1)

            return numbers.reduce(0, step), seen.read_value()

        return consume()

    run = federated(
        lambda data: tff.federated_map(count, data),
        at_clients(count.type_signature.parameter),
    )
    data = [tf.data.Dataset.range(n) for n in (4, 0, 3)]
    return run, (data,), [(16, 106), (0, 100), (9, 103)]


@program
def lookup_tables():
    words = tff.TensorType(np.str_, [None])

    @local(words)
    def look_up(own):
        numbered = tf.lookup.KeyValueTensorInitializer(own, tf.range(tf.size(own)))
        seen = tf.lookup.experimental.MutableHashTable(tf.string, tf.int32, 0)
        with tf.control_dependencies([seen.insert(own, tf.ones_like(own, tf.int32))]):
            size = seen.size()
        return tf.lookup.StaticHashTable(numbered, -1).lookup(tf.constant("b")), size

    run = federated(lambda x: tff.federated_map(look_up, x), at_clients(words))
    return run, ([["a", "b"], ["b"], ["c", "d", "e"]],), [(1, 2), (0, 1), (-1, 3)]


@program
def table_that_needs_its_own_session():
    @local(tff.SequenceType(np.int64))
    def distinct(numbers):
        table = tf.lookup.experimental.DenseHashTable(tf.int64, tf.int64, 0, -1, -2)
        keys = numbers.batch(100).get_single_element()
        with tf.control_dependencies([table.insert(keys, keys)]):
            return table.size(), numbers.take(1)

    run = federated(
        lambda x: tff.federated_map(distinct, x),
        at_clients(distinct.type_signature.parameter),
    )
    return run, ([[1, 2, 2], [5]],), [(2, [1]), (1, [5])]


@program
def sparse_and_ragged_between_graphs():
    @local(np.int64)
    def make(n):
        return tf.SparseTensor([[1]], [n], [3]), tf.ragged.range([n, 1])

    @local(without_containers(make.type_signature.result))
    def use(sparse, ragged):
        dense = tf.sparse.to_dense(tf.SparseTensor(*sparse))
        rows = tf.RaggedTensor.from_nested_row_splits(ragged[0], list(ragged[1]))
        return dense, rows.row_lengths()

    @federated(at_clients(np.int64))
    def run(sizes):
        return tff.federated_map(use, tff.federated_map(make, sizes))

    return run, ([2, 4],), [([0, 2, 0], [2, 1]), ([0, 4, 0], [4, 1])]


@program
def half_precision_and_bools():
    @federated(at_clients(np.float16), at_clients(np.bool_))
    def run(values, flags):
        return tff.federated_sum(values), tff.federated_map(local(lambda x: ~x), flags)

    return run, ([np.float16(0.5), np.float16(2)], [True, False]), (2.5, [False, True])


@pytest.mark.parametrize("optimize", [True, False], ids=["tuned", "reference"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_gives_its_answer_every_time(name, optimize):
    computation, arguments, expected = PROGRAMS[name]()
    with sa.simulate(min_clients=1, optimize=optimize, strict=False):
        assert plain(computation(*arguments)) == expected
        assert plain(computation(*arguments)) == expected


# TFF's own runtime hangs on the first two, and loses a reference in the third.
BEYOND_STOCK = {
    "sequence_operators",
    "sequence_with_unsorted_names",
    "nested_computations_and_closures",
}


@pytest.mark.parametrize("name", [n for n in PROGRAMS if n not in BEYOND_STOCK])
def test_stock_tff_gives_the_same_types_and_values(name, stock_tff):
    computation, arguments, _ = PROGRAMS[name]()
    with sa.simulate(min_clients=1, strict=False):
        ours = computation(*arguments)
    with stock_tff():
        theirs = computation(*arguments)
    assert plain(ours) == plain(theirs)
    tf.nest.assert_same_structure(ours, theirs)
    for one, other in zip(tf.nest.flatten(ours), tf.nest.flatten(theirs), strict=True):
        if not isinstance(one, tf.data.Dataset):
            assert type(one) is type(other)
            assert np.asarray(one).dtype == np.asarray(other).dtype


def test_sequence_sum():
    element = OrderedDict(b=np.int32, a=np.float32)
    run = federated(tff.sequence_sum, at_clients(tff.SequenceType(element)))
    with sa.simulate(strict=False):
        totals = run([[{"b": 1, "a": 0.5}, {"a": 2.0, "b": 3}], []])
    assert totals == [{"b": 4, "a": 2.5}, {"b": 0, "a": 0}]


def test_sparse_and_ragged_arguments_and_results():
    sparse = tf.SparseTensor([[0, 1]], [5], [2, 2])
    ragged = tf.ragged.constant([[1], [2, 3]])
    example = local(
        lambda: (tf.sparse.from_dense([[0, 5], [0, 0]]), tf.ragged.range([1, 2]))
    )

    @local(without_containers(example.type_signature.result))
    def change(sparse, ragged):
        rows = tf.RaggedTensor.from_nested_row_splits(ragged[0], list(ragged[1]))
        return tf.SparseTensor(*sparse) * 2, rows + 1

    with sa.simulate():
        doubled, shifted = change(sparse, ragged)
    assert tf.sparse.to_dense(doubled).numpy().tolist() == [[0, 10], [0, 0]]
    assert shifted.to_list() == [[2], [3, 4]]


def test_jax_computations():
    scale = tff.jax.computation(
        lambda row: {"z": row["b"] - row["a"], "y": row["a"] * 2},
        OrderedDict(b=np.int32, a=np.int32),
    )
    run = federated(
        lambda x: tff.federated_map(scale, x),
        at_clients(scale.type_signature.parameter),
    )
    with sa.simulate(strict=False):
        assert run([OrderedDict(b=10, a=1)]) == [{"z": 9, "y": 2}]


def test_datasets_from_generators():
    total = local(lambda data: data.reduce(0, tf.add), tff.SequenceType(np.int32))
    data = tf.data.Dataset.from_generator(
        lambda: [1, 2], output_signature=tf.TensorSpec([], tf.int32)
    )
    with sa.simulate():
        assert total(data) == 3


def test_aggregations_over_nobody():
    @federated(at_clients(np.int32))
    def run(values):
        return (
            tff.federated_secure_sum(values, 3),
            tff.federated_sum(values),
            tff.federated_min(values),
        )

    with sa.simulate(min_clients=0, strict=False):
        assert run([]) == (0, 0, 2**31 - 1)


def test_computations_as_arguments():
    twice = federated(
        lambda f, x: f(f(x)), tff.FunctionType(np.int32, np.int32), np.int32
    )
    with sa.simulate():
        assert twice(local(lambda x: x + 1, np.int32), 3) == 5
        assert twice(local(lambda x: x * x, np.int32), 3) == 81


def test_a_lazy_sequence_may_call_a_computation():
    up_to = local(lambda n: tf.data.Dataset.range(n), np.int64)

    class Lazy:
        def __len__(self):
            return 4

        def __getitem__(self, client):
            return up_to(client)

    run = federated(tff.sequence_sum, at_clients(tff.SequenceType(np.int64)))
    with sa.simulate(strict=False):
        assert run(Lazy()) == [0, 0, 1, 3]
