"""Many clients at once against the same clients one by one."""

import hashlib
import itertools

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.network import ClientGroup, Network, RoundSettings, Session
from tff_secagg.protocols import Round, Segment, bulk
from tff_secagg.protocols.binding import Broadcast
from tff_secagg.protocols.multi_server import additive

CLIENTS = range(3, 83, 2)
SEGMENTS = [
    Segment("weights", (7, 11), 2**36),
    Segment("dealt", (128,), 2**22),
    Segment("split", (8193,), 2**33),
    Segment("prime", (5,), modulus=1009),
    Segment("wide", (3,), 2**63 - 1),
    Segment("empty", (0, 2), 5),
    *(Segment(f"scalar {bits}", (), 2**bits - 1) for bits in (0, 1, 9, 40)),
]


def inputs(segments=SEGMENTS, clients=CLIENTS):
    draw = np.random.default_rng(0).integers
    return [
        draw(-5000, 5000, (len(clients), *s.shape))
        if s.modulus
        else draw(0, s.largest, (len(clients), *s.shape), endpoint=True)
        for s in segments
    ]


def one_by_one(group, values):
    for client in CLIENTS:
        group.broadcast(client, Broadcast(b"model"))
    present, rows = list(map(group.present, CLIENTS)), enumerate(CLIENTS)
    return present, [group.upload(c, [v[row] for v in values]) for row, c in rows]


def at_once(group, values):
    group.broadcast_many(CLIENTS, Broadcast(b"model"))
    present = list(map(group.present, CLIENTS))
    return present, group.upload_many(CLIENTS, values)


def outcome(send, protocol, segments=SEGMENTS, **options):
    session = Session(RoundSettings(protocol, 1, **options), segments, CLIENTS)
    group, values = session.group(CLIENTS), inputs(segments)
    present, counts = send(group, values)
    session.merge(group.finish())
    totals, report = session.release(), session.report()
    for segment, total, value in zip(segments, totals, values, strict=True):
        exact = value[counts].astype(object).sum(axis=0)
        assert np.all(total == (exact % segment.modulus if segment.modulus else exact))
    traffic = report.traffic.to_dataframe().values.tolist()
    return {
        "answers": (present, counts),
        "traffic": sorted(traffic),
        "who": (report.contributors, report.late, report.absent),
        "times": report.simulated_by_phase,
        "messages": len(report.transcript or ()),
    }


CONDITIONS = {
    "calm": {},
    "dropouts": {"dropout": sa.Dropout(0.4, seed=1)},
    "late": {
        "dropout": sa.Dropout(0.2, seed=2),
        "network": Network(
            uplink=[1e9, 1e9, 1e9, 1e3, 1e9, 1] * 14,
            downlink=[1e9, 1e9, 1e9, 1e9, 0.1] * 17,
            deadline=10,
        ),
    },
}


@pytest.mark.parametrize("conditions", CONDITIONS)
@pytest.mark.parametrize(
    "protocol", [sa.Plaintext(), sa.Additive(), sa.Additive(3)], ids=repr
)
def test_a_batched_round_equals_the_plain_one(monkeypatch, protocol, conditions):
    expected = outcome(one_by_one, protocol, **CONDITIONS[conditions])
    reasons = {"calm": set(), "dropouts": {"dropped"}, "late": {"dropped", "late"}}
    assert set(expected["who"][2].values()) == reasons[conditions]
    monkeypatch.delattr(ClientGroup, "upload")
    assert outcome(at_once, protocol, **CONDITIONS[conditions]) == expected


@pytest.mark.parametrize(
    ("protocol", "segments", "options"),
    [
        (sa.Threshold(), SEGMENTS[:2], {}),
        (sa.Pairwise(threshold=2), SEGMENTS[:2], {}),
        (sa.Plaintext(verify=True), SEGMENTS[-3:], {}),
        (sa.Additive(), SEGMENTS[:2], {"transcript": True}),
        (sa.Additive(), [], {}),
        (sa.Additive(), SEGMENTS[5:7], {}),
    ],
)
def test_other_rounds_come_out_the_same(protocol, segments, options):
    options = {"dropout": sa.Dropout(0.1), **options}
    expected = outcome(one_by_one, protocol, segments, **options)
    assert outcome(at_once, protocol, segments, **options) == expected


def test_a_subclass_keeps_its_own_parties():
    made = []

    class Mine(sa.Additive):
        def client(self, round, name):
            made.append(name)
            return super().client(round, name)

    outcome(at_once, Mine(), SEGMENTS[:1])
    assert len(made) == len(CLIENTS)


@pytest.mark.parametrize("digest", [b"", bytes(range(32))])
def test_each_row_is_the_message_that_its_client_would_send(monkeypatch, digest):
    def count_seeds():
        seeds = (hashlib.sha256(bytes(n)).digest() for n in itertools.count())
        monkeypatch.setattr(additive, "new_seed", seeds.__next__)

    round, values = (
        Round(sa.Additive(), SEGMENTS, CLIENTS, 1, 0, bool(digest)),
        inputs(),
    )
    count_seeds()
    at_once = round.protocol._bulk(round)
    payloads = at_once.upload(CLIENTS, at_once.encode(values), digest)
    assert len({row[32:].tobytes() for row in payloads["server 1"]}) == len(CLIENTS)
    count_seeds()
    for row, client in enumerate(CLIENTS):
        vector = round.layout.encode(client, [v[row] for v in values])
        party = round.protocol.client(round, f"client {client}")
        party.digest = digest
        messages = party.upload(vector)
        assert [(m.recipient, m.payload) for m in messages] == [
            (server, matrix[row].tobytes()) for server, matrix in payloads.items()
        ]


def start(**options):
    session = Session(RoundSettings(sa.Additive(), 1, **options), SEGMENTS, CLIENTS)
    return session.group(CLIENTS)


@pytest.mark.parametrize("bad", [-1, 2**36 + 1])
def test_a_value_out_of_range_names_its_client(monkeypatch, bad):
    monkeypatch.setattr(bulk, "_MOST_CLIENTS", 8)
    group, values = start(), inputs()
    values[0][20, 3, 3] = bad
    with pytest.raises(sa.InputError, match="Client 43 sent 'weights' with a value"):
        group.upload_many(CLIENTS, values)
    assert group.finish().contributors == list(CLIENTS[:20])


def test_misuse_is_refused():
    values = inputs(clients=range(2))
    for clients in [3, 3], [3, 4]:
        with pytest.raises(sa.SecAggError, match="no upload left"):
            start().upload_many(clients, values)
    for wrong, problem in [
        ([v[:1] for v in values], "a row for each of 2 clients"),
        (values[1:], "Client 3 sent 9 tensors"),
        ([values[0] / 2, *values[1:]], "Client 3 sent 'weights' as float64"),
        ([values[0].reshape(2, 11, 7), *values[1:]], "Client 3 .* shape"),
    ]:
        with pytest.raises(sa.InputError, match=problem):
            start().upload_many([3, 5], wrong)
    with pytest.raises(sa.SecAggError, match="With hooks"):
        start(hooks=[sa.log_sizes]).broadcast_many([3], Broadcast(b""))
