"""Local steps. Each turns a row of integers into another, in TensorFlow and in Python.

A step is `(name, *arguments)` and a chain is a list of steps. Some steps hold chains
of their own. `scope` has the table and the counter that enclosing steps have made.
"""

import dataclasses
import itertools

import tensorflow as tf

from tests.programs.layouts import LIMIT, pack_graph, round_trip, unpack_graph

LONGEST = 8  # Steps that multiply a row's length cut it here.
MISSING = 3  # What a table gives for a key that it lacks.
ANY_ROW = tf.TensorShape([None])
# AutoGraph has nothing to convert here, and would take most of the time.
as_written = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True)
class Step:
    """Two meanings of `(value, scope, *arguments)`, and the kinds of its arguments."""

    graph: object
    python: object
    arguments: tuple = ()


def run_graph(chain, x, scope, steps=None):
    for name, *arguments in chain:
        x = (steps or STEPS)[name].graph(x, scope, *arguments)
    return x


def run_python(chain, x, scope, steps=None):
    for name, *arguments in chain:
        x = (steps or STEPS)[name].python(x, scope, *arguments)
    return x


def _function(body, **options):
    return tf.function(body, autograph=False, **options)


def _running_sums(x):
    return [n % LIMIT for n in itertools.accumulate(x)]


# What XLA can compile.
ARITHMETIC = {
    "affine": Step(
        lambda x, _, k: (x * 3 + k) % LIMIT,
        lambda x, _, k: [(n * 3 + k) % LIMIT for n in x],
        ("number",),
    ),
    "reverse": Step(lambda x, _: tf.reverse(x, [0]), lambda x, _: x[::-1]),
    "cumsum": Step(lambda x, _: tf.cumsum(x) % LIMIT, lambda x, _: _running_sums(x)),
    "append": Step(
        lambda x, _, k: tf.concat([x, [k]], 0), lambda x, _, k: [*x, k], ("number",)
    ),
    "head": Step(lambda x, _, k: x[:k], lambda x, _, k: x[:k], ("number",)),
    "size": Step(
        lambda x, _: tf.concat([[tf.size(x) % LIMIT], x], 0),
        lambda x, _: [len(x) % LIMIT, *x],
    ),
    "shape": Step(lambda x, _: tf.shape(x) % LIMIT, lambda x, _: [len(x) % LIMIT]),
    "ones_like": Step(lambda x, _: tf.ones_like(x), lambda x, _: [1] * len(x)),
    # Runtimes draw different numbers, but all of them are below 1.
    "seeded_draw": Step(
        lambda x, _: x + tf.cast(tf.random.uniform([], seed=3), tf.int32),
        lambda x, _: x,
    ),
}


def _through_strings(x, _):
    text = tf.strings.reduce_join(tf.as_string(x))
    return tf.strings.to_number(tf.strings.bytes_split(text), tf.int32)[:LONGEST]


def _through_sparse(x, _):
    sparse = tf.sparse.from_dense(x % 3)
    return (tf.cast(sparse.indices[:, 0], tf.int32) + sparse.values) % LIMIT


RESHAPING = {
    "evens": Step(
        lambda x, _: tf.boolean_mask(x, tf.equal(x % 2, 0)),
        lambda x, _: [n for n in x if n % 2 == 0],
    ),
    "unique": Step(lambda x, _: tf.unique(x).y, lambda x, _: list(dict.fromkeys(x))),
    "strings": Step(
        _through_strings,
        lambda x, _: [int(digit) for n in x for digit in str(n)][:LONGEST],
    ),
    "ragged": Step(
        lambda x, _: tf.reduce_sum(tf.ragged.range(x % 4), axis=1),
        lambda x, _: [sum(range(n % 4)) for n in x],
    ),
    "sparse": Step(
        _through_sparse,
        lambda x, _: [(i + n % 3) % LIMIT for i, n in enumerate(x) if n % 3],
    ),
}


def _cond(x, scope, even, odd):
    return tf.cond(
        tf.equal(tf.reduce_sum(x) % 2, 0),
        lambda: run_graph(even, x, scope),
        lambda: run_graph(odd, x, scope),
    )


def _while(x, scope, chain):
    times = tf.reduce_sum(x) % 4
    return tf.while_loop(
        lambda i, _: i < times,
        lambda i, row: (i + 1, run_graph(chain, tf.concat([row, [i]], 0), scope)),
        (tf.constant(0), x),
        shape_invariants=(tf.TensorShape([]), ANY_ROW),
    )[1]


def _while_python(x, scope, chain):
    for i in range(sum(x) % 4):
        x = run_python(chain, [*x, i], scope)
    return x


def _call(x, scope, chain, **options):
    return _function(lambda row: run_graph(chain, row, scope), **options)(x)


def _call_python(x, scope, chain):
    return run_python(chain, x, scope)


CONTROL = {
    "cond": Step(
        _cond,
        lambda x, scope, *chains: run_python(chains[sum(x) % 2], x, scope),
        ("chain", "chain"),
    ),
    "while": Step(_while, _while_python, ("chain",)),
    "function": Step(_call, _call_python, ("chain",)),
    "jit_compile": Step(
        # TensorFlow will not start a variable straight from a compiled call.
        lambda x, scope, chain: tf.identity(_call(x, scope, chain, jit_compile=True)),
        _call_python,
        ("arithmetic",),
    ),
    "fork": Step(
        lambda x, scope, chain: tf.concat([run_graph(chain, x, scope), x], 0)[:LONGEST],
        lambda x, scope, chain: (run_python(chain, x, scope) + x)[:LONGEST],
        ("chain",),
    ),
}


def _variables(x, _, count):
    """Start each variable from the one before it."""
    for _ in range(count + 1):
        known = x.shape.is_fully_defined()
        x = tf.Variable(x, shape=x.shape, validate_shape=known) * 2 % LIMIT
    return x


def table_graph(x):
    values = tf.concat([x, [1]], 0)
    start = tf.lookup.KeyValueTensorInitializer(tf.range(tf.size(values)), values)
    return tf.lookup.StaticHashTable(start, MISSING)


def table_python(x):
    return dict(enumerate([*x, 1]))


def _mutable_table(x, _):
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.int32, MISSING)
    with tf.control_dependencies([table.insert(x, x // 2)]):
        return tf.reshape(table.lookup(tf.range(5)), [5])


def _counter(x, scope, chain):
    counter = tf.Variable(tf.reduce_sum(x))

    def count(row):
        row = run_graph([("count",), *chain], row, scope | {"counter": counter})
        return tf.concat([row, [counter % LIMIT]], 0)

    return _function(count)(x)


def _counter_python(x, scope, chain):
    counter = [sum(x)]
    x = run_python([("count",), *chain], x, scope | {"counter": counter})
    return [*x, counter[0] % LIMIT]


def _count_python(x, scope):
    scope["counter"][0] += len(x) + 1
    return [(n + scope["counter"][0]) % LIMIT for n in x]


def _overwrite(x, _, nesting):
    """Read variables, and hand what was read to a call that overwrites them."""
    variables = [tf.Variable([1]) for _ in range(4)]

    def write(row, before):
        for variable in variables:
            variable.assign([tf.reduce_sum(row)])
        return tf.concat([tf.stack(before), row], 0)

    def read_and_write(row):
        return _function(write)(row, [tf.reshape(v, []) for v in variables])

    def call(row, depth):
        """Only a function orders what is in it: a branch or a loop does not."""
        if depth == 0:
            return read_and_write(row)
        if depth == 1:
            return tf.cond(tf.size(row) < 999, lambda: call(row, 0), lambda: row)
        if depth == 2:
            return _function(lambda own: call(own, 1))(row)
        return tf.while_loop(
            lambda i, _: i < 1,
            lambda i, own: (i + 1, call(own, 1)),
            (tf.constant(0), row),
            shape_invariants=(tf.TensorShape([]), ANY_ROW),
        )[1]

    row = call(x, nesting)
    return tf.concat([row[:LONGEST], variables[0] % LIMIT], 0)


# TFF lets only the top of a computation make resources.
RESOURCES = {
    "variables": Step(
        _variables,
        lambda x, _, count: [n * 2 ** (count + 1) % LIMIT for n in x],
        ("number",),
    ),
    "table": Step(
        lambda x, scope, chain: run_graph(
            [("lookup",), *chain], x, scope | {"table": table_graph(x)}
        ),
        lambda x, scope, chain: run_python(
            [("lookup",), *chain], x, scope | {"table": table_python(x)}
        ),
        ("chain with table",),
    ),
}
# TFF runs initialisers first and apart, so none may come after a step that writes.
WRITERS = {
    "mutable_table": Step(
        _mutable_table, lambda x, _: [n // 2 if n in x else MISSING for n in range(5)]
    ),
    "counter": Step(_counter, _counter_python, ("chain with counter",)),
    "overwrite": Step(
        _overwrite,
        lambda x, _, nesting: [*[1, 1, 1, 1, *x][:LONGEST], sum(x) % LIMIT],
        ("number",),
    ),
}
LOOKUP = Step(
    lambda x, scope: scope["table"].lookup(x % 4),
    lambda x, scope: [scope["table"].get(n % 4, MISSING) for n in x],
)
COUNT = Step(
    lambda x, scope: (x + scope["counter"].assign_add(tf.size(x) + 1)) % LIMIT,
    _count_python,
)


def _map(data, function):
    return data.map(as_written(function))


def _batches_python(x, scope, size, chain):
    batches = [x[i : i + size + 1] for i in range(0, len(x), size + 1)]
    return [n for batch in batches for n in run_python(chain, batch, scope)]


def records_graph(data, layout):
    return _map(data, lambda n: pack_graph(layout, n[None]))


def records_python(layout, x):
    """The row that comes of packing each number and reading all of them back."""
    return [m for n in x for m in round_trip(layout, [n])]


# From one dataset of scalars to another.
OPERATORS = {
    "map": Step(
        lambda data, _, k: _map(data, lambda n: (n * 3 + k) % LIMIT),
        ARITHMETIC["affine"].python,
        ("number",),
    ),
    "filter": Step(
        lambda data, _: data.filter(as_written(lambda n: tf.equal(n % 2, 0))),
        RESHAPING["evens"].python,
    ),
    "take": Step(lambda data, _, k: data.take(k), lambda x, _, k: x[:k], ("number",)),
    "skip": Step(lambda data, _, k: data.skip(k), lambda x, _, k: x[k:], ("number",)),
    "repeat": Step(lambda data, _: data.repeat(2), lambda x, _: x * 2),
    "prefetch": Step(lambda data, _: data.prefetch(1), lambda x, _: x),
    "batch": Step(
        lambda data, scope, size, chain: _map(
            data.batch(size + 1), lambda row: run_graph(chain, row, scope)
        ).unbatch(),
        _batches_python,
        ("number", "chain without counter"),
    ),
    "flat_map": Step(
        lambda data, _: data.flat_map(
            as_written(lambda n: tf.data.Dataset.from_tensor_slices(tf.range(n % 3)))
        ),
        lambda x, _: [m for n in x for m in range(n % 3)],
    ),
    "scan": Step(
        lambda data, _: data.scan(0, as_written(lambda s, n: (s + n, (s + n) % LIMIT))),
        lambda x, _: _running_sums(x),
    ),
    "zip": Step(
        lambda data, _: _map(tf.data.Dataset.zip((data, data.skip(1))), tf.maximum),
        lambda x, _: [max(pair) for pair in itertools.pairwise(x)],
    ),
    "records": Step(
        lambda data, _, layout: _map(
            records_graph(data, layout).enumerate(),
            lambda _, record: unpack_graph(layout, record),
        ).unbatch(),
        lambda x, _, layout: records_python(layout, x),
        ("element",),
    ),
    "map_lookup": Step(
        lambda data, scope: _map(data, lambda n: LOOKUP.graph(n, scope)), LOOKUP.python
    ),
}


def dataset_graph(pipeline, x, scope):
    data = tf.data.Dataset.from_tensor_slices(x[:LONGEST])
    return run_graph(pipeline, data, scope, OPERATORS)


def dataset_python(pipeline, x, scope):
    return run_python(pipeline, x[:LONGEST], scope, OPERATORS)


def gather_records(layout, data):
    """Read a dataset into one row, through a state that grows."""
    return data.reduce(
        tf.zeros([0], tf.int32),
        as_written(lambda row, one: tf.concat([row, unpack_graph(layout, one)], 0)),
    )


def _reduce(x, scope, pipeline, chain):
    return dataset_graph(pipeline, x, scope).reduce(
        tf.zeros([0], tf.int32),
        as_written(lambda row, n: run_graph(chain, tf.concat([row, [n]], 0), scope)),
    )


def _reduce_python(x, scope, pipeline, chain):
    row = []
    for n in dataset_python(pipeline, x, scope):
        row = run_python(chain, [*row, n], scope)
    return row


def _iterate(x, scope, pipeline):
    def read(row):
        iterator = iter(dataset_graph(pipeline, row, scope))

        def advance(_, seen):
            item = iterator.get_next_as_optional()
            more = item.has_value()
            return more, tf.cond(
                more, lambda: tf.concat([seen, [item.get_value()]], 0), lambda: seen
            )

        return tf.while_loop(
            lambda more, _: more,
            advance,
            (tf.constant(True), tf.zeros([0], tf.int32)),
            shape_invariants=(tf.TensorShape([]), ANY_ROW),
        )[1]

    return _function(read)(x)


READERS = {
    "reduce": Step(_reduce, _reduce_python, ("pipeline", "chain")),
    "collect": Step(
        lambda x, scope, pipeline: _reduce(x, scope, pipeline, []),
        lambda x, scope, pipeline: dataset_python(pipeline, x, scope),
        ("pipeline",),
    ),
    "iterate": Step(
        _iterate,
        lambda x, scope, pipeline: dataset_python(pipeline, x, scope),
        ("pipeline",),
    ),
}
STEPS = (
    ARITHMETIC
    | RESHAPING
    | CONTROL
    | READERS
    | RESOURCES
    | WRITERS
    | {"lookup": LOOKUP, "count": COUNT}
)
