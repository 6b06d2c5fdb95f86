"""Many small clients at once get what they would get one by one."""

import contextlib
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.network import ClientGroup
from tff_secagg.runtime import vectorised_clients
from tff_secagg.runtime.compiled import compiled

pytestmark = pytest.mark.slow

federated, local = tff.federated_computation, tff.tensorflow.computation
CLIENTS = 70


@pytest.fixture(autouse=True)
def small_crowds(monkeypatch):
    monkeypatch.setattr(vectorised_clients, "FEWEST_CLIENTS", 10)
    monkeypatch.setattr(vectorised_clients, "_MOST_AT_ONCE", 16)


def is_stacked(computation):
    return compiled(computation).client_stages[0].stacked() is not None


@contextlib.contextmanager
def counting_stacks():
    """Yields, for each group of clients that was tried, whether it ran at once."""
    outcomes, take_turns = [], vectorised_clients.take_turns

    def recorded(*arguments):
        outcomes.append(take_turns(*arguments))
        return outcomes[-1]

    with mock.patch.object(vectorised_clients, "take_turns", recorded):
        yield outcomes


def both_ways(call, **settings):
    """A transcript makes clients go one by one. Without it, some must be stacked."""
    seen = []
    for transcript in (False, True):
        with (
            sa.simulate(transcript=transcript, **settings) as run,
            counting_stacks() as stacks,
        ):
            result = tf.nest.flatten(call())
        assert any(stacks) != transcript
        report = run.rounds[-1]
        assert ("clients vectorised" in report.paths) != transcript
        traffic = list(report.traffic.uploaded), list(report.traffic.downloaded)
        seen.append(
            ([np.asarray(r).tobytes() for r in result], report.contributors, traffic)
        )
    return seen


@pytest.mark.parametrize(
    ("factory", "protocol"),
    [
        (tff.learning.secure_aggregator, sa.Additive()),
        (sa.robust_mean, sa.Threshold()),
        (lambda: sa.verified_mean(clip=1.0, max_weight=9), sa.Plaintext(verify=True)),
    ],
    ids=["stock", "robust_mean", "verified_mean"],
)
def test_means_are_bit_for_bit_those_of_single_clients(factory, protocol):
    value = tff.to_type([(np.float32, [1003]), (np.float32, [3, 7])])
    process = factory().create(value, tff.TensorType(np.float32))
    rng = np.random.default_rng(0)
    sizes = 10 ** rng.uniform(-3, 1.3, CLIENTS)  # Some are clipped, and some zeroed.
    values = [[rng.normal(0, s, 1003), rng.normal(0, s, (3, 7))] for s in sizes]
    values[3][0][5] = np.inf
    weights = rng.uniform(0, 9, CLIENTS)

    def call():
        output = process.next(process.initialize(), values, weights)
        return output.state, output.result, output.measurements

    assert is_stacked(process.next)
    together, alone = both_ways(call, protocol=protocol, dropout=sa.Dropout(0.2))
    assert together == alone


def summing(function, dtype=np.int32, shape=()):
    member = tff.TensorType(dtype, shape)
    return federated(
        lambda x: tff.federated_secure_sum_bitwidth(
            tff.federated_map(local(function, member), x), 32
        ),
        tff.FederatedType(member, tff.CLIENTS),
    )


def bits_of(floats):
    return tf.cast(tf.bitcast(floats, tf.uint32), tf.int64)


@pytest.mark.parametrize("size", [1, 7, 33, 1025, 2**14])
def test_a_sum_of_floats_keeps_its_last_bit(size):
    run = summing(
        lambda x: bits_of(tf.sqrt(tf.reduce_sum(x * x)) / 3), np.float32, [size]
    )
    values = np.random.default_rng(size).normal(size=(CLIENTS, size))
    assert is_stacked(run)
    together, alone = both_ways(lambda: run(values))
    assert together == alone


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.exp(x),
        lambda x: x**3,
        lambda x: tf.reduce_sum(x, axis=0),
        lambda x: x + tf.random.uniform([]),
        lambda x: tf.Variable(x) + 1,
        lambda x: tf.tile(x, [2**14, 1]),
    ],
)
def test_work_that_might_differ_is_not_stacked(function):
    assert not is_stacked(summing(lambda x: bits_of(function(x)), np.float32, [2, 2]))


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (0, sa.ExecutionError, "failed at client 41"),
        (-1, sa.InputError, "Client 41 sent"),
        (0.5, sa.InputError, "client 41: the argument"),
    ],
)
def test_a_failure_names_its_client(bad, error, message):
    run = summing(lambda x: 6 // x)
    assert is_stacked(run)
    with sa.simulate(), pytest.raises(error, match=message):
        run([bad if client == 41 else 1 for client in range(CLIENTS)])


@pytest.mark.parametrize(
    ("function", "usual", "odd"),
    [
        (lambda x: tf.cast(tf.cast(x, tf.uint8), tf.int32), 255.5, 256.0),
        (lambda x: tf.cast(tf.cast(x, tf.int8), tf.int32) + 128, -128.0, -300.0),
        (lambda x: tf.cast(tf.cast(x, tf.uint16), tf.int32), 0.0, np.nan),
        (lambda x: bits_of(tf.maximum(x, -x)), 1.0, 0.0),
        (lambda x: tf.cast(1 / tf.minimum(x, -x) > 0, tf.int32), 1.0, 0.0),
    ],
)
def test_only_the_group_with_an_odd_value_goes_one_by_one(function, usual, odd):
    run = summing(function, np.float32, [3])
    values = np.full((CLIENTS, 3), usual, np.float32)
    values[20:22] = odd
    with sa.simulate(optimize=False):
        one_usual, one_odd = (run([values[at]] * 3) // 3 for at in (0, 20))
    with sa.simulate(), counting_stacks() as stacks:
        assert (run(values) == one_usual * (CLIENTS - 2) + one_odd * 2).all()
    assert 1 <= stacks.count(False) <= 2 < stacks.count(True)


def test_stacked_clients_run_on_the_first_cpu_whatever_the_default_device():
    script = """
import numpy as np, tensorflow as tf
two = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(tf.config.list_physical_devices()[0], two)
import tff_secagg as sa
from tests.runtime.test_vectorised_clients import summing
from tff_secagg.executor.tuned.stacked import StackedGraphs
call = StackedGraphs.__call__
def shown(graphs, own, shared):
    results = call(graphs, own, shared)
    print(*(tensor.device[-5:] for tensor in [*own, *results]))
    return results
StackedGraphs.__call__ = shown
from tff_secagg.runtime import threads
threads._cores = lambda: 1  # The scope holds for this thread alone.
with sa.simulate(), tf.device("CPU:1"):
    assert summing(lambda x: x + 1)([1] * 500) == 1000
"""
    root = Path(__file__).parents[2]
    said = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=root)
    assert set(said.split()) == {"CPU:0"}


def test_a_lazy_sequence_is_read_once_and_may_reuse_its_buffer():
    class Reusing:
        buffer, reads = np.zeros(3, np.int32), 0

        def __len__(self):
            return CLIENTS

        def __getitem__(self, client):
            self.reads += 1
            self.buffer[:] = client
            return self.buffer

    clients = Reusing()
    with sa.simulate():
        total = summing(lambda x: x + 1, shape=[3])(clients)
    assert total.tolist() == [CLIENTS * (CLIENTS + 1) // 2] * 3
    assert clients.reads == CLIENTS


@pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
def test_clients_that_train_upload_together_what_they_would_alone(monkeypatch):
    data_type = tff.SequenceType(tff.TensorType(np.int32, [None]))
    add_up = local(lambda d: d.reduce(0, lambda n, b: n + tf.reduce_sum(b)), data_type)

    @federated(tff.FederatedType(data_type, tff.CLIENTS))
    def totals(data):
        own = tff.federated_map(add_up, data)
        return tff.federated_secure_sum(own, 999), tff.federated_max(own)

    groups, send_rows = [], ClientGroup._send_rows
    monkeypatch.setattr(
        ClientGroup,
        "_send_rows",
        lambda *given: groups.append(given[2]) or send_rows(*given),
    )
    data = [[[n, 1], [2]] for n in range(CLIENTS)]
    network = sa.network.Network(compute=range(CLIENTS), deadline=CLIENTS - 5)
    seen = []
    for transcript in True, False:
        settings = {"dropout": sa.Dropout(0.2), "network": network, "strict": False}
        with sa.simulate(transcript=transcript, **settings) as run:
            total, largest = totals(data)
        report = run.rounds[-1]
        assert total == sum(n + 3 for n in report.contributors)
        assert largest == max(report.contributors) + 3
        assert report.late
        assert bool(groups) != transcript
        traffic = list(report.traffic.uploaded), list(report.traffic.downloaded)
        seen.append((report.absent, report.simulated_by_phase, traffic))
    assert seen[0] == seen[1]


def test_honest_clients_stay_vectorised_beside_attackers():
    process = sa.robust_mean().create(
        tff.TensorType(np.float32, [5]), tff.TensorType(np.float32)
    )
    values = list(np.random.default_rng(0).normal(0, 0.1, (CLIENTS, 5)))

    def call():
        return process.next(process.initialize(), values, [1.0] * CLIENTS).result

    together, alone = both_ways(call, attack=sa.Attack(clients=[3, 40], scale=-9))
    assert together == alone != both_ways(call)[0]
