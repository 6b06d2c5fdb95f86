"""Arguments and calls that are easy to get subtly wrong."""

import collections
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
federated, local = tff.federated_computation, tff.tensorflow.computation
Dataset = tf.data.Dataset
Point = collections.namedtuple("Point", ["y", "x"])
NUMBERS = tff.SequenceType(np.int64)


def at_clients(member):
    return tff.FederatedType(member, tff.CLIENTS)


class Lazy:
    def __init__(self, size, make):
        self.size, self.make = size, make

    def __len__(self):
        return self.size

    def __getitem__(self, client):
        return self.make(client)


@local(NUMBERS)
def digits(numbers):
    return numbers.reduce(np.int64(0), lambda total, digit: 10 * total + digit)


@federated(at_clients(NUMBERS))
def digits_of_each(numbers):
    return tff.federated_map(digits, numbers)


@federated(at_clients(np.int64))
def total(values):
    return tff.federated_sum(values)


RESHUFFLING = {
    "shuffled": lambda: Dataset.range(9).shuffle(9, seed=1).prefetch(1),
    "from a computation": local(lambda: Dataset.range(9).shuffle(9, seed=1)),
    "sampled": lambda: Dataset.sample_from_datasets(
        [Dataset.range(5), Dataset.range(5, 9)], seed=1, rerandomize_each_iteration=True
    ),
}


@pytest.mark.parametrize("name", RESHUFFLING)
def test_a_seeded_dataset_gives_every_client_and_call_its_first_order(name):
    with sa.simulate(strict=False):
        data = RESHUFFLING[name]()
        first = int("".join(map(str, data.as_numpy_iterator())))
        assert digits_of_each([data] * 2) == digits_of_each([data] * 2) == [first] * 2


def test_seeded_ops_in_a_returned_dataset_stay_with_their_client():
    @local(np.int64)
    def noise(size):
        return Dataset.range(size).map(
            lambda _: tf.random.uniform([], 0, 9, tf.int64, seed=1)
        )

    make = federated(lambda x: tff.federated_map(noise, x), at_clients(np.int64))
    with sa.simulate(strict=False):
        data = make([9, 9])
        first, second = digits_of_each(data)
        assert first != second
        assert digits_of_each(data[::-1]) == [second, first]


def test_selected_named_tuples_keep_their_fields_apart():
    table = tff.TensorType(np.int32, [2])
    pick = local(lambda rows, key: Point(rows[key], -rows[key]), table, np.int32)
    last_y = local(
        lambda points: points.reduce(0, lambda _, point: point.y),
        tff.SequenceType(pick.type_signature.result),
    )

    @federated(
        tff.FederatedType(table, tff.SERVER), at_clients(tff.TensorType(np.int32, [1]))
    )
    def run(rows, keys):
        last = tff.federated_value(1, tff.SERVER)
        points = tff.federated_select(keys, last, rows, pick)
        return points, tff.federated_map(last_y, points)

    with sa.simulate(strict=False):
        (points,), ys = run([5, 7], [[1]])
    assert list(points.as_numpy_iterator()) == [Point(y=7, x=-7)]
    assert ys == [7]


@pytest.mark.parametrize(
    "words",
    [
        pd.Series([["a"], ["b"]], index=[1, 0]),
        {"bo": ["a"], "al": ["b"]}.values(),
        [[tf.constant("a")], [tf.constant("b")]],
    ],
    ids=["series", "values of a dict", "lists of tensors"],
)
def test_clients_are_taken_by_position(words):
    identity = federated(lambda x: x, at_clients(tff.TensorType(np.str_, [1])))
    with sa.simulate(strict=False):
        assert [own.tolist() for own in identity(words)] == [[b"a"], [b"b"]]


def test_a_lazy_sequence_may_run_clients_of_its_own():
    peak = federated(tff.federated_max, at_clients(np.int64))
    least = federated(tff.federated_min, at_clients(np.int64))
    with sa.simulate(strict=False):
        assert least(Lazy(3, lambda client: peak([client + 4, 1, 2]))) == 4


def test_a_lazy_sequence_may_reuse_its_buffer():
    # TensorFlow could adopt memory that is aligned like its own.
    memory = np.zeros(64, np.int64)
    buffer = memory[-memory.ctypes.data % 64 // 8 :][:32]

    def fill(client):
        buffer[:] = client
        return buffer

    identity = federated(lambda x: x, at_clients(tff.TensorType(np.int64, [32])))
    with sa.simulate(strict=False):
        assert [own[0] for own in identity(Lazy(20, fill))] == list(range(20))


def test_threads_may_share_a_simulation():
    run, inside = sa.simulate(strict=False), threading.Barrier(4, timeout=60)

    def work(value):
        with run:
            inside.wait()
            return [total([value] * 3) for _ in range(5)]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [[3 * n] * 5 for n in range(4)]
    assert len(run.rounds) == 20


def test_an_interrupt_leaves_the_context_usable():
    def interrupt(client):
        if client == 20:
            raise KeyboardInterrupt
        return client

    with sa.simulate(strict=False) as run:
        with pytest.raises(KeyboardInterrupt):
            total(Lazy(100, interrupt))
        assert total([1, 2]) == 3
    assert len(run.rounds) == 1


def test_a_leak_warning_made_an_error_stops_every_call():
    with sa.simulate(strict=False), warnings.catch_warnings():
        warnings.simplefilter("error", sa.LeakWarning)
        for _ in range(2):
            with pytest.raises(sa.LeakWarning):
                total([1, 2])


def test_set_round_checks_its_number():
    with pytest.raises(sa.InputError, match="round"):
        sa.simulate().set_round(-1)


def test_a_lazy_sequences_own_calls_run_in_the_enclosing_simulation():
    draw = local(lambda: tf.random.uniform([], 0, 2**40, tf.int64, seed=1))
    secure = federated(lambda x: tff.federated_secure_sum(x, 9), at_clients(np.int32))
    identity = federated(lambda x: x, at_clients(np.int64))

    def draws():
        with sa.simulate(strict=False):
            return [d for _ in range(2) for d in identity(Lazy(5, lambda _: draw()))]

    assert len(set(draws())) == 10
    assert draws() == draws()
    of_two = Lazy(3, lambda client: secure([client, 1]))
    with sa.simulate(sa.Additive(3), min_clients=2, strict=False) as run:
        assert secure(of_two) == 6
    assert [len(report.contributors) for report in run.rounds] == [2, 2, 2, 3]
    assert {report.protocol for report in run.rounds} == {sa.Additive(3)}
    with (
        sa.simulate(strict=False),
        pytest.raises(sa.RoundAborted, match="min_clients is 3"),
    ):
        secure(of_two)
    with sa.simulate(strict=True), pytest.raises(sa.LeakError):
        secure(Lazy(3, lambda client: total([client])))


def test_a_cohort_past_the_limit_is_refused_at_once():
    with sa.simulate(), pytest.raises(sa.InputError, match="at most 10,000,000"):
        total(Lazy(10**9, abs))
    with pytest.raises(sa.InputError, match="default_num_clients"):
        sa.simulate(default_num_clients=10**9)
