"""Bad input, dropouts, stages, reports and randomness."""

import asyncio
import contextlib
import dataclasses
import warnings
import weakref
from collections import OrderedDict

import numpy as np
import psutil
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
federated, local = tff.federated_computation, tff.tensorflow.computation
modular_sum = tff.backends.mapreduce.federated_secure_modular_sum
PROTOCOLS = [sa.Plaintext(), sa.Additive(3), sa.Threshold(), sa.Pairwise(dropout=0.5)]


def at_clients(dtype, shape=()):
    return tff.FederatedType(tff.TensorType(dtype, shape), tff.CLIENTS)


def summing(intrinsic, bound, dtype=np.int32, shape=()):
    return federated(lambda counts: intrinsic(counts, bound), at_clients(dtype, shape))


@federated(at_clients(np.int64))
def secure_and_plain(values):
    return tff.federated_secure_sum_bitwidth(values, 40), tff.federated_sum(values)


@federated(at_clients(np.int64))
def two_stages(values):
    total = tff.federated_secure_sum_bitwidth(values, 40)
    pair = (tff.federated_broadcast(total), values)
    rest = tff.federated_map(local(lambda everyone, own: everyone - own), pair)
    return total, tff.federated_secure_sum_bitwidth(rest, 40)


def flags(clients):
    return [2**client for client in range(clients)]


@pytest.mark.parametrize(
    ("intrinsic", "bound", "dtype", "values", "message"),
    [
        (tff.federated_secure_sum, 10, np.int32, [1, -7], r"(?i)client 1.*10"),
        (tff.federated_secure_sum, 10, np.int32, [4242, 1], r"(?i)client 0.*10"),
        (tff.federated_secure_sum_bitwidth, 3, np.int32, [1, 4242], r"(?i)client 1.*7"),
        (tff.federated_secure_sum, 5, np.uint64, [2**63, 1], r"(?i)client 0"),
        (
            tff.federated_secure_sum_bitwidth,
            31,
            np.int32,
            [2**31 - 1] * 2,
            "not fit.*int32",
        ),
        (
            tff.federated_secure_sum_bitwidth,
            64,
            np.int64,
            [2**63 - 1] * 3,
            "not fit.*int64",
        ),
        (tff.federated_secure_sum, -1, np.int32, [0, 0], "max_input.*negative"),
        (modular_sum, -5, np.int32, [1, 2], "modulus.*positive"),
        (modular_sum, 0, np.int32, [1, 2], "modulus.*positive"),
        (modular_sum, np.int64(2**31 + 5), np.int32, [1, 2], "modulus.*int32"),
    ],
)
def test_bad_sums_are_named_and_leave_the_context_usable(
    intrinsic, bound, dtype, values, message
):
    with sa.simulate(min_clients=1, strict=False) as run:
        with pytest.raises(sa.InputError, match=message) as caught:
            summing(intrinsic, bound, dtype)(values)
        assert "4242" not in str(caught.value)
        assert secure_and_plain([1, 2]) == (3, 3)
    assert len(run.rounds) == 1


@pytest.mark.parametrize(
    ("intrinsic", "bound", "dtype", "values", "total"),
    [
        (modular_sum, 10**9 + 7, np.int32, [10**9] * 3, 999999986),
        (modular_sum, 7, np.int32, [-1, 20, 3], 1),
        (tff.federated_secure_sum_bitwidth, 32, np.int32, [1, 2, 3], 6),
        (
            tff.federated_secure_sum_bitwidth,
            64,
            np.uint64,
            [2**63, 2**63 - 2, 1],
            2**64 - 1,
        ),
        (tff.federated_secure_sum, 700_000, np.int64, [700_000] * 10_000, 7 * 10**9),
    ],
)
def test_sums_that_wrap_elsewhere_are_exact(intrinsic, bound, dtype, values, total):
    with sa.simulate():
        assert int(summing(intrinsic, bound, dtype)(values)) == total


def test_one_client_is_too_few_by_default():
    with (
        sa.simulate(strict=False),
        pytest.raises(sa.RoundAborted, match="min_clients is 3"),
    ):
        secure_and_plain([5])


def test_a_plain_sum_needs_no_minimum_cohort():
    with sa.simulate(strict=False):
        assert federated(tff.federated_sum, at_clients(np.int32))([5]) == 5


def test_open_shapes_must_agree():
    run = summing(tff.federated_secure_sum, 9, shape=[None])
    with sa.simulate(strict=False):
        assert run([[1, 2]] * 3).tolist() == [3, 6]
        with pytest.raises(
            sa.InputError, match=r"\(3,\) at client 1.*\(1,\) at client 0"
        ):
            run([[1], [1, 2, 3], [1, 2, 3]])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([[1, 2], [1], [1, 2]], r"client 1.*\(2,\).*\(1,\)"),
        ([[1, 2], [1, 2], [1.5, 2]], "client 2.*int32.*float64"),
        ([[1, 2], [1, 2**40], [1, 2]], "client 1.*cannot hold"),
        ([["a", "b"]] * 3, "client 0.*int32"),
        ([None] * 3, "client 0"),
        (7, "list with one"),
    ],
)
def test_arguments_are_checked(values, message):
    run = summing(tff.federated_secure_sum, 9, shape=[2])
    with sa.simulate(transcript=True), pytest.raises(sa.InputError, match=message):
        run(values)


def test_structures_and_cohorts_are_checked():
    member = OrderedDict(a=np.int32, b=np.int32)
    both = federated(
        lambda x, y: (x, y),
        tff.FederatedType(member, tff.CLIENTS),
        at_clients(np.int32),
    )
    count = local(lambda rows: rows.cardinality(), tff.SequenceType(member))
    with sa.simulate(strict=False):
        with pytest.raises(sa.InputError, match="x has 1, y has 2"):
            both([(1, 2)], [1, 2])
        with pytest.raises(TypeError, match=r"fields \['a', 'b'\]"):
            both([{"a": 1, "c": 2}], [1])
        with pytest.raises(sa.InputError, match="elements of type"):
            count(tf.data.Dataset.range(3))


def test_a_dataset_that_only_lacks_batching_is_told_so():
    batches = tff.SequenceType(tff.TensorType(np.float32, [None, 2]))
    count = local(lambda rows: rows.cardinality(), batches)
    with sa.simulate():
        with pytest.raises(sa.InputError, match="Batch the dataset"):
            count(tf.data.Dataset.from_tensor_slices(tf.zeros([4, 2])))
        with pytest.raises(sa.InputError, match=r"but has float32\[3\]\.$"):
            count(tf.data.Dataset.from_tensor_slices(tf.zeros([4, 3])))


@pytest.mark.parametrize(
    "settings",
    [
        {"protocol": "additive"},
        {"min_clients": -1},
        {"dropout": 0.1},
        {"hooks": print},
        {"cluster": "host:1"},
    ],
)
def test_settings_are_checked_at_once(settings):
    with pytest.raises(sa.InputError, match=next(iter(settings))):
        sa.simulate(**settings)


def test_a_failing_graph_names_its_client():
    share = local(lambda x: 6 // x, np.int32)
    run = federated(lambda x: tff.federated_map(share, x), at_clients(np.int32))
    with sa.simulate(strict=False):
        with pytest.raises(sa.SecAggError, match=r"(?s)client 2.*division by zero"):
            run([1, 2, 0, 3])
        assert run([1, 2]) == [6, 3]


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
def test_every_aggregation_has_the_reported_contributors(protocol):
    with sa.simulate(protocol, dropout=sa.Dropout(0.25, seed=1), strict=False) as run:
        for _ in range(3):
            secure, plain = secure_and_plain(flags(20))
            assert secure == plain == sum(2**c for c in run.rounds[-1].contributors)
        total, rest = two_stages(flags(20))
    assert len({report.contributors for report in run.rounds[:3]}) == 3
    assert len(run.rounds[-1].contributors) < 20
    assert total == sum(2**c for c in run.rounds[-1].contributors)
    assert rest == total * (len(run.rounds[-1].contributors) - 1)


def test_other_calls_do_not_change_who_drops_and_set_round_resumes():
    def train(rounds, between=lambda: None, first=0):
        with sa.simulate(dropout=sa.Dropout(0.3, seed=2), strict=False) as run:
            run.set_round(first)
            return [(secure_and_plain(flags(20)), between())[0] for _ in range(rounds)]

    unbroken = train(4)
    assert train(4, lambda: two_stages(flags(20))) == unbroken
    assert train(2, first=2) == unbroken[2:]


def test_a_client_lost_between_stages_aborts_before_the_second_release():
    def lose_client_2_later(message, forward):
        if message.phase != "broadcast" or message.recipient != "client 2":
            forward(message)

    with (
        sa.simulate(hooks=[lose_client_2_later], transcript=True) as run,
        pytest.raises(sa.RoundAborted, match="all 5 clients") as caught,
    ):
        two_stages(flags(5))
    assert caught.value.released_stages == 1
    assert caught.value.report.contributors == (0, 1, 3, 4)
    assert run.rounds == []


def test_dropout_is_refused_where_clients_get_results():
    identity = federated(lambda x: x, at_clients(np.int32))
    with (
        sa.simulate(dropout=sa.Dropout(0.1, seed=0), strict=False),
        pytest.raises(sa.InputError, match="without dropout"),
    ):
        identity([1, 2, 3])


@pytest.mark.parametrize("after_the_sum", [False, True])
def test_a_client_that_did_not_finish_gets_none_as_its_state(after_the_sum):
    @federated(at_clients(np.int64))
    def step(values):
        total = tff.federated_secure_sum_bitwidth(values, 40)
        if after_the_sum:
            pair = (tff.federated_broadcast(total), values)
            values = tff.federated_map(local(lambda all, own: own + 0 * all), pair)
        return total, sa.client_state(values)

    gone = {0: "start", 2: "upload", 3: "after_upload"}
    with sa.simulate(dropout=sa.Dropout(clients=gone)):
        assert step(flags(6)) == (58, [None, 2, None, 8, 16, 32])
    with sa.simulate(dropout=sa.Dropout(clients=[1], stage=int(after_the_sum))):
        assert step(flags(4)) == (15 if after_the_sum else 13, [1, None, 4, 8])


def test_a_program_awaits_the_same_simulation():
    at_server = tff.FederatedType(np.int64, tff.SERVER)
    doubled = federated(
        lambda x: tff.federated_map(local(lambda n: 2 * n), x), at_server
    )
    run = sa.simulate(dropout=sa.Dropout(clients=[0]), strict=False)
    install = tff.framework.get_context_stack().install

    async def program():
        with install(tff.program.NativeFederatedContext(run.asynchronous())):
            referenced = doubled(secure_and_plain(flags(4))[0])
        with install(run.asynchronous()):
            awaited = doubled(doubled(1))
        return await tff.program.materialize_value(referenced), await awaited

    assert asyncio.run(program()) == (28, 4)
    assert [report.contributors for report in run.rounds] == [(1, 2, 3)]


def test_a_failing_client_shows_tensorflows_message():
    loss = local(
        lambda label: tf.cast(
            tf.nn.sparse_softmax_cross_entropy_with_logits([label], [[0.0, 1.0]]),
            tf.int32,
        ),
        np.int32,
    )
    run = federated(
        lambda x: tff.federated_secure_sum(tff.federated_map(loss, x), 9),
        at_clients(np.int32),
    )
    with sa.simulate(), pytest.raises(sa.ExecutionError, match=r"(?s)client 1.*4242"):
        run([0, 4242, 1])


def test_the_servers_never_see_a_secure_input():
    secret = np.full(64, 0x41414141, np.int64)
    run_sum = summing(tff.federated_secure_sum_bitwidth, 32, np.int64, [64])
    seen = {}
    for protocol in PROTOCOLS:
        with sa.simulate(protocol, transcript=True) as run:
            run_sum([secret] * 3)
        seen[protocol] = any(b"A" * 8 in m.payload for m in run.rounds[0].transcript)
    assert list(seen.values()) == [True, False, False, False]


@federated(
    tff.FederatedType(OrderedDict(model=tff.TensorType(np.int32, [1000])), tff.SERVER),
    at_clients(np.int32),
)
def scaled_model(state, factors):
    pair = (tff.federated_broadcast(state.model), factors)
    update = tff.federated_map(local(lambda m, f: OrderedDict(update=m * f)), pair)
    return tff.federated_secure_sum(update, 100), tff.federated_max(factors)


def test_traffic_counts_every_byte_and_names_tensors():
    with sa.simulate(transcript=True, strict=False) as run:
        scaled_model({"model": np.ones(1000, np.int32)}, [1, 2, 3])
    (report,) = run.rounds
    for client in range(3):
        name = f"client {client}"
        sent = sum(len(m.payload) for m in report.transcript if m.sender == name)
        assert report.traffic.uploaded[client] == sent
        assert 4000 < report.traffic.downloaded[client] < 4200
    assert report.plain_aggregations == ("federated_max(factors)",)
    for name in ("state.model", "update", "factors"):
        assert name in str(report.traffic)


def test_a_hook_can_alter_the_broadcast():
    def change_last_value(message, forward):
        if message.phase == "broadcast" and message.recipient == "client 0":
            payload = message.payload[:-4] + (9).to_bytes(4, "little")
            message = dataclasses.replace(message, payload=payload)
        forward(message)

    def truncate(message, forward):
        forward(dataclasses.replace(message, payload=message.payload[:-1]))

    state = {"model": np.ones(1000, np.int32)}
    with sa.simulate(sa.Plaintext(), hooks=[change_last_value]):
        assert scaled_model(state, [1, 1, 1])[0]["update"][-2:].tolist() == [3, 11]
    with (
        sa.simulate(hooks=[truncate], strict=False),
        pytest.raises(sa.InputError, match=r"broadcast.*client 0.*truncated"),
    ):
        scaled_model(state, [1, 1, 1])


def test_plain_aggregations_warn_once_and_strict_refuses_before_any_client_runs():
    class Untouchable:
        def __len__(self):
            return 3

        def __getitem__(self, client):
            raise AssertionError

    with sa.simulate(strict=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        secure_and_plain([1, 2, 3])
        secure_and_plain([1, 2, 3])
    assert [w.category for w in caught] == [sa.LeakWarning]
    with sa.simulate(strict=True):
        assert two_stages([1, 2, 3]) == (6, 12)
        with pytest.raises(sa.LeakError, match="federated_sum of value"):
            secure_and_plain(Untouchable())


def test_lazy_clients_are_made_once_and_forgotten():
    class Lazy:
        def __init__(self):
            self.made, self.most_alive = [], 0

        def __len__(self):
            return 200

        def __getitem__(self, client):
            alive = sum(made() is not None for made in self.made)
            self.most_alive = max(self.most_alive, alive)
            value = np.array(client, np.int64)
            self.made.append(weakref.ref(value))
            return value

    clients = Lazy()
    with sa.simulate():
        assert two_stages(clients)[0] == sum(range(200))
    assert len(clients.made) == 200
    assert clients.most_alive < 70


DRAWS = {
    "uniform": lambda: tf.random.uniform([], seed=1),
    "integer": lambda: tf.cast(
        tf.random.uniform([], 0, 2**24, tf.int32, seed=1), tf.float32
    ),
    "gamma": lambda: tf.random.gamma([], 2.0, seed=1),
    "in a loop": lambda: tf.data.Dataset.range(2).reduce(
        0.0, lambda before, _: tf.random.normal([], seed=1) - before
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_seeded_ops_differ_between_clients_and_calls_but_repeat_between_runs(name):
    @federated
    def draw():
        once = local(DRAWS[name])
        return tff.federated_eval(once, tff.CLIENTS), tff.federated_eval(
            once, tff.SERVER
        )

    def run():
        with sa.simulate(default_num_clients=4, strict=False):
            return tf.nest.flatten([draw(), draw()])

    first = run()
    assert len(set(first)) == 10
    assert run() == first


def test_random_client_values_are_kept_between_stages():
    @federated
    def run():
        draw = local(lambda: tf.random.uniform([], 0, 2**30, tf.int64))
        return two_stages(tff.federated_eval(draw, tff.CLIENTS))

    with sa.simulate(default_num_clients=5):
        total, rest = run()
    assert rest == 4 * total


def test_every_call_of_a_graph_has_its_own_session_token():
    token = local(lambda: tff.framework.get_context_stack().current.session_token)
    run = federated(lambda: [tff.federated_eval(token, tff.CLIENTS) for _ in range(2)])
    with sa.simulate(default_num_clients=3, strict=False):
        assert len(set(tf.nest.flatten([run(), run()]))) == 12


def test_it_runs_inside_an_event_loop_and_starts_no_process():
    async def cell():
        with sa.simulate(strict=False):
            return secure_and_plain([1, 2, 3])

    before = psutil.Process().children()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        assert loop.run_until_complete(cell()) == (6, 6)
    assert set(psutil.Process().children()) <= set(before)


def test_changing_the_cohort_compiles_nothing():
    from tensorflow.python.eager import context

    with sa.simulate():
        two_stages(list(range(80)))
        functions = set(context.context().list_function_names())
        for clients in (120, 93):
            two_stages(list(range(clients)))
    assert set(context.context().list_function_names()) <= functions


def test_encoded_floats_keep_their_names_and_clear_size():
    layer = tff.TensorType(np.float32, [1000])
    process = sa.robust_mean(weighted=False).create(
        tff.to_type(OrderedDict(a=layer, b=layer))
    )
    with sa.simulate() as run:
        process.next(process.initialize(), [[np.zeros(1000)] * 2] * 3)
    traffic = run.rounds[0].traffic
    layers = [row for row in traffic.tensors if row.parameters == 1000]
    assert [(row.name[-1], row.clear_bytes) for row in layers] == [
        ("a", 4000),
        ("b", 4000),
    ]
    assert traffic.expansion == pytest.approx(traffic.uploaded[0] / 8000, rel=0.02)


@pytest.mark.parametrize("dtype", [np.float16, np.int64, np.bool_, np.str_])
def test_a_large_argument_is_copied_whatever_its_strides(dtype):
    given = np.random.default_rng(0).integers(0, 2, (300, 600)).astype(dtype).T[::2]
    expected = given.astype(bytes if dtype is np.str_ else dtype).tolist()
    same = federated(lambda x: x, tff.TensorType(dtype, given.shape))
    with sa.simulate():
        result = same(given)
    given[...] = 0
    assert result.tolist() == expected
