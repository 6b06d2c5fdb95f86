"""Graphs at the edge of each rewrite give the known answer on both paths."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.executor.local_graph import LocalGraph
from tff_secagg.executor.tuned.eligibility import obstacle
from tff_secagg.runtime.compiled import compiled

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning"),
]
federated, local = tff.federated_computation, tff.tensorflow.computation
Dataset = tf.data.Dataset
NUMBERS, VECTOR = tff.SequenceType(np.int32), tff.TensorType(np.int32, [3])
both_paths = pytest.mark.parametrize(
    "optimize", [True, False], ids=["tuned", "reference"]
)


def at_each_client(function, member):
    step = local(function, member)
    return federated(
        lambda x: tff.federated_map(step, x), tff.FederatedType(member, tff.CLIENTS)
    )


def obstacles(computation):
    operations = [node.operation for node in compiled(computation).plan.nodes]
    return [obstacle(graph) for graph in operations if isinstance(graph, LocalGraph)]


def grown(data):
    return data.reduce(tf.zeros([0], tf.int32), lambda s, x: tf.concat([s, [x]], 0))


def shrunk(data):
    return data.reduce(tf.range(5), lambda s, _: s[1:])


def ranked_up(data):
    return data.reduce(tf.constant(1), lambda s, _: s[None])


@both_paths
@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (lambda data: tf.size(grown(data)), 3),
        (lambda data: tf.reduce_sum(tf.ones_like(grown(data))), 3),
        (tf.function(lambda data: tf.shape(shrunk(data))[0]), 2),
        (lambda data: tf.rank(ranked_up(data)), 3),
    ],
)
def test_a_reduction_may_change_its_states_shape(measure, expected, optimize):
    run = at_each_client(measure, NUMBERS)
    assert obstacles(run) == [None]
    with sa.simulate(optimize=optimize, strict=False):
        assert run([[1, 2, 3]]) == [expected]


@both_paths
def test_a_table_may_be_filled_from_a_tensor_that_a_loop_grew(optimize):
    @tf.function
    def read(data):
        seen = tf.zeros([0], tf.int32)
        for n in iter(data):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[(seen, tf.TensorShape([None]))]
            )
            seen = tf.concat([seen, [n]], 0)
        return seen

    def size(data):
        values = tf.concat([read(data), [1]], 0)
        pairs = tf.lookup.KeyValueTensorInitializer(tf.range(tf.size(values)), values)
        return tf.lookup.StaticHashTable(pairs, -1).size()

    with sa.simulate(optimize=optimize, strict=False):
        assert at_each_client(size, NUMBERS)([[4, 5]]) == [3]


def from_a_variable(x):
    first = tf.Variable(x)
    return tf.reduce_sum(tf.Variable(first * 2))


def from_a_chain_of_functions(x):
    variable = tf.Variable(x)
    for _ in range(3):
        variable = tf.Variable(tf.function(lambda v: v + 1)(variable.read_value()))
    return tf.reduce_sum(variable) - 6


def from_a_table_from_a_variable(x):
    values = tf.Variable(x * 2)
    pairs = tf.lookup.KeyValueTensorInitializer(tf.range(3), values.read_value())
    table = tf.lookup.StaticHashTable(pairs, -1)
    return tf.reduce_sum(tf.Variable(table.lookup(tf.range(3))))


def sharing_a_read_with_the_result(x):
    """Running the initialiser again would draw another number."""
    noise = tf.Variable(tf.random.uniform([], 0, 2**20, tf.int32))
    read = noise + tf.reduce_sum(x)
    return read - tf.Variable(read) + 6


@both_paths
@pytest.mark.parametrize(
    "function",
    [
        from_a_variable,
        from_a_chain_of_functions,
        from_a_table_from_a_variable,
        sharing_a_read_with_the_result,
    ],
)
def test_a_read_waits_for_its_resources_initialiser(function, optimize):
    run = at_each_client(function, VECTOR)
    assert obstacles(run) == [None]
    clients = 200 if optimize else 12
    with sa.simulate(optimize=optimize, strict=False):
        assert run([[1, 1, 1]] * clients) == [6] * clients


def reference_variable(x):
    return tf.compat.v1.Variable(x, use_resource=False) + 1


def one_variable_by_two_nodes(x):
    first, second = (
        tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[], shared_name="v") for _ in "ab"
    )
    with tf.control_dependencies(
        [tf.raw_ops.AssignVariableOp(resource=first, value=x)]
    ):
        return tf.raw_ops.ReadVariableOp(resource=second, dtype=tf.int32) + 1


def variable_inside_a_function(x):
    @tf.function
    def count():
        table = tf.raw_ops.MutableHashTableV2(
            key_dtype=tf.int32, value_dtype=tf.int32, shared_name="t"
        )
        keys = tf.range(x + 1)
        tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=keys)
        return tf.cast(tf.raw_ops.LookupTableSizeV2(table_handle=table), tf.int32)

    return count()


def queue(x):
    waiting = tf.queue.FIFOQueue(2, tf.int32, shapes=[[]])
    with tf.control_dependencies([waiting.enqueue(x)]):
        return waiting.size() + x


def old_conditional(x):
    no, yes = tf.raw_ops.Switch(data=x, pred=x > 4)
    return tf.raw_ops.Merge(inputs=[no + 1, yes + 1]).output


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (reference_variable, "reference variable"),
        (one_variable_by_two_nodes, "two nodes name one"),
        (variable_inside_a_function, "inside a function"),
        (queue, "no anonymous twin"),
        (old_conditional, "v1 control flow"),
    ],
)
def test_a_graph_that_fails_a_condition_takes_the_plain_path(function, reason):
    run = at_each_client(function, np.int32)
    assert reason in obstacles(run)[0]
    with sa.simulate(strict=False):
        assert run([7, 2, 5]) == [8, 3, 6]


@both_paths
def test_a_variable_that_nothing_initialises_is_an_error(optimize):
    def read(x):
        handle = tf.raw_ops.VarHandleOp(dtype=tf.int32, shape=[3], shared_name="v")
        return x + tf.reduce_sum(
            tf.raw_ops.ReadVariableOp(resource=handle, dtype="int32")
        )

    with sa.simulate(optimize=optimize, strict=False), pytest.raises(sa.ExecutionError):
        at_each_client(read, np.int32)([1])


def through_a_table(size):
    pairs = tf.lookup.KeyValueTensorInitializer(tf.range(size), 10 * tf.range(size))
    keys = Dataset.from_tensor_slices(tf.range(size))
    return keys.map(tf.lookup.StaticHashTable(pairs, -1).lookup)


def through_a_variable(size):
    factor = tf.Variable(10)
    return Dataset.from_tensor_slices(tf.range(size)).map(lambda x: x * factor)


@both_paths
@pytest.mark.parametrize("make", [through_a_table, through_a_variable])
def test_a_dataset_that_holds_a_resource_can_be_broadcast(make, optimize):
    @federated(tff.FederatedType(np.int32, tff.SERVER))
    def run(size):
        data = tff.federated_broadcast(tff.federated_map(local(make), size))
        total = local(lambda data: data.reduce(0, tf.add), NUMBERS)
        return tff.federated_secure_sum(tff.federated_map(total, data), 100)

    with sa.simulate(default_num_clients=3, optimize=optimize):
        assert (run(3), run(4)) == (90, 180)


@both_paths
@pytest.mark.parametrize("nested", [False, True])
def test_a_seeded_draw_runs_under_xla(nested, optimize):
    draw = tf.function(lambda: tf.random.uniform([], seed=3))
    inner = (lambda: draw()) if nested else draw.python_function
    run = at_each_client(
        lambda x: x + tf.function(inner, jit_compile=True)(), np.float32
    )
    with sa.simulate(optimize=optimize, strict=False):
        assert np.floor(run([1.0, 5.0])).tolist() == [1, 5]


def test_both_paths_make_the_same_seeded_draws():
    def draws(x):
        shared = tf.random.uniform([], seed=1)
        in_a_loop = Dataset.range(3).reduce(
            x, lambda total, _: total + tf.random.normal([], seed=2)
        )
        return tf.Variable(shared).read_value(), shared, in_a_loop

    run, seen = at_each_client(draws, np.float32), []
    for optimize in (True, False):
        with sa.simulate(optimize=optimize, strict=False):
            seen.append(tf.nest.flatten([run([0.0] * 3), run([0.0] * 3)]))
    assert seen[0] == seen[1]
    assert len(set(seen[0])) == 18


@both_paths
def test_every_reader_of_a_seeded_shuffle_gets_its_first_order(optimize):
    shuffled = local(lambda: Dataset.range(9, output_type=tf.int32).shuffle(9, seed=1))
    digits = local(lambda data: data.reduce(0, lambda n, d: 10 * n + d), NUMBERS)

    @federated
    def run():
        data = tff.federated_eval(shuffled, tff.SERVER)
        at_server = [tff.federated_map(digits, data) for _ in range(2)]
        return at_server, tff.federated_map(digits, tff.federated_broadcast(data))

    with sa.simulate(default_num_clients=3, optimize=optimize, strict=False):
        first = digits(shuffled())
        assert run() == ([first] * 2, [first] * 3)


def test_a_recurrent_layer_has_the_same_gradient_on_both_paths():
    def gradient(x):
        ones = tf.keras.initializers.Constant(0.1)
        layer = tf.keras.layers.LSTM(
            2, kernel_initializer=ones, recurrent_initializer=ones
        )
        layer.build(tf.TensorShape([1, 3, 1]))
        with tf.GradientTape() as tape:
            output = layer(tf.reshape(x, [1, 3, 1]))
        return tape.gradient(output, layer.trainable_weights[0])

    run, seen = at_each_client(gradient, tff.TensorType(np.float32, [3])), []
    for optimize in (True, False):
        with sa.simulate(optimize=optimize, strict=False):
            seen.append(run([[1, 2, 3]]))
    assert np.all(np.asarray(seen[0]) > 0)
    np.testing.assert_allclose(*seen, rtol=1e-6)


def nan_times_zero(x):
    return (x / x) * 0.0


def in_a_loop(function):
    return lambda x: tf.while_loop(
        lambda i, _: i < 1, lambda i, y: (i + 1, tf.function(function)(y)), (0, x)
    )[1]


@both_paths
@pytest.mark.parametrize(
    "place",
    [
        lambda function: function,
        tf.function,
        in_a_loop,
        lambda f: lambda x: tf.cond(x < 9, lambda: tf.function(f)(x), lambda: x),
        lambda f: lambda x: Dataset.range(1).reduce(x, lambda y, _: f(y)),
    ],
    ids=["top", "function", "loop", "branch", "reduction"],
)
@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (nan_times_zero, 0.0, np.nan),
        (lambda x: tf.reduce_mean(tf.fill([0], x)) * tf.zeros_like(x), 1.0, np.nan),
        (lambda x: tf.reduce_sum(x ** tf.constant([2.0, 2.0])), 3.0, 18),
        (lambda x: tf.reduce_sum(x ** tf.constant([0.5] * 3)), 4.0, 6),
        (lambda x: tf.add_n([x, -x, x * 2.0**-30, x * 0.0]), 1.0, 2.0**-30),
    ],
    ids=["NaN times 0", "empty mean times 0", "squares", "roots", "sum in order"],
)
def test_arithmetic_is_as_written(function, given, expected, place, optimize):
    with sa.simulate(optimize=optimize, strict=False):
        found = at_each_client(place(function), np.float32)([given])
    np.testing.assert_equal(found, [expected])


@both_paths
def test_a_zero_from_another_graph_is_multiplied_too(optimize):
    @federated(tff.FederatedType(np.float32, tff.CLIENTS))
    def run(x):
        zero = tff.federated_eval(local(lambda: 0.0), tff.CLIENTS)
        return tff.federated_map(local(lambda a, b: a * b), (x, zero))

    with sa.simulate(optimize=optimize, strict=False):
        assert np.isnan(run([np.inf])).all()


def table_read_then_written(x):
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, 1)
    before = table.lookup(0)

    @tf.function
    def write(before):
        table.insert(0, x)
        return before

    return write(before) * 100 + table.lookup(0)


def written_then_read(x):
    variable = tf.Variable(1)
    before = tf.function(lambda: variable.assign(x) * 0 + 1)()
    return before * 100 + variable.read_value()


def with_a_write_that_nothing_needs(x):
    variable = tf.Variable(100)
    variable.assign(0)  # As on TFF, this is never run.
    return variable + x


@both_paths
@pytest.mark.parametrize(
    "function",
    [table_read_then_written, written_then_read, with_a_write_that_nothing_needs],
)
def test_reads_and_writes_keep_their_order_however_often_they_run(function, optimize):
    clients = 300 if optimize else 10
    with sa.simulate(optimize=optimize, strict=False):
        assert at_each_client(function, np.int32)([7] * clients) == [107] * clients
