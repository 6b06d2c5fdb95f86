"""`federated_select`, and `federated_secure_select` by private retrieval."""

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
PROTOCOLS = [sa.Plaintext(), sa.Additive(3), sa.Threshold(), sa.Pairwise()]
TABLE = tff.TensorType(np.int32, [None])
KEYS = tff.FederatedType(tff.TensorType(np.int32, [2]), tff.CLIENTS)
ROWS = [5, 70, 900, 1100]


def selecting(select, pick, then=lambda slices: slices):
    @federated(
        tff.FederatedType(TABLE, tff.SERVER),
        tff.FederatedType(np.int32, tff.SERVER),
        KEYS,
    )
    def run(table, max_key, keys):
        return then(select(keys, max_key, table, local(pick, TABLE, np.int32)))

    return run


def securely_summed(slices):
    return tff.federated_secure_sum(tff.sequence_sum(slices), 10_000)


secure_total = selecting(
    tff.federated_secure_select, lambda rows, key: rows[key], securely_summed
)


def listed(datasets):
    return [list(data.as_numpy_iterator()) for data in datasets]


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
@pytest.mark.parametrize("max_key", [3, 4, 9])
def test_secure_select_gives_the_slices_and_no_leak(protocol, max_key):
    with sa.simulate(protocol, strict=True, transcript=True) as run:
        assert secure_total(ROWS, max_key, [[0, 3], [1, 1], [2, 0]]) == 2150
    (report,) = run.rounds
    got = sum(len(m.payload) for m in report.transcript if m.recipient == "client 0")
    assert report.traffic.downloaded[0] == got > 0


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
def test_no_servers_view_depends_on_the_keys(protocol):
    """Sizes are equal, and each bit sent to a server is set as often for either key."""
    run = selecting(tff.federated_secure_select, lambda rows, key: tf.range(rows[key]))
    views = []
    for key in (0, 3):
        with sa.simulate(protocol, transcript=True, strict=False) as simulation:
            slices = listed(run(ROWS, 3, [[key, key]] * 60))
        assert [len(one) for one in slices[0]] == [ROWS[key]] * 2
        views.append(simulation.rounds[0].transcript)
    routes = [[(m.sender, m.recipient, len(m.payload)) for m in view] for view in views]
    assert routes[0] == routes[1]
    for server in {m.recipient for m in views[0] if m.sender == "client 0"}:
        sent = [[list(m.body) for m in v if m.recipient == server] for v in views]
        ones = np.unpackbits(np.uint8(sent), axis=-1).mean(axis=1)
        assert np.abs(ones[0] - ones[1]).max() < 0.6  # Over six standard deviations.


@pytest.mark.parametrize(
    ("max_key", "key", "error", "message"),
    [
        (3, 4242, sa.InputError, r"client 1 has a key outside the range \[0, 3\]"),
        (3, -1, sa.InputError, "client 1 has a key outside"),
        (9, 7, sa.ExecutionError, "select_fn fails for a key of client 1"),
        (2**31 - 1, 0, sa.InputError, "max_key of federated_secure_select"),
    ],
)
def test_bad_keys_are_named_without_their_value(max_key, key, error, message):
    with sa.simulate(), pytest.raises(error, match=message) as caught:
        secure_total(ROWS, max_key, [[0, 0], [key, 0], [0, 0]])
    assert "4242" not in str(caught.value)


def test_clients_that_drop_out_select_nothing():
    with sa.simulate(dropout=sa.Dropout(clients={0: "start", 1: "upload"})):
        assert secure_total(ROWS, 3, [[3, 3], [2, 2], *[[0, 1]] * 3]) == 225


@pytest.mark.parametrize("select", [tff.federated_select, tff.federated_secure_select])
@pytest.mark.parametrize("seed", [None, 1])
def test_select_fn_runs_once_for_each_key(select, seed):
    run = selecting(select, lambda rows, key: tf.random.uniform([], seed=seed))
    with sa.simulate(strict=False):
        calls = [listed(run(ROWS, 3, [[1, 1], [1, 2], [2, 1]])) for _ in range(2)]
    for slices in calls:
        one, two = slices[1]
        assert slices == [[one, one], [one, two], [two, one]]
    assert len({*calls[0][1], *calls[1][1]}) == 4
