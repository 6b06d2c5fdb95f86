"""Private retrieval: right answers, lost servers, damage, and what servers see."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.network import RoundSettings, Session
from tff_secagg.protocols import Protocol, Segment, wire
from tff_secagg.protocols.retrieval import Table

TABLE = [b"", b"a", b"\0\0", b"longer than one word\0", *(b"%d" % i for i in range(7))]
SUM = [Segment("x", (), 1)]


class Replicated(Protocol):
    """A user's protocol, of which retrieval needs only the numbers of servers."""

    servers, servers_needed = 3, 1
    client = server = None


PROTOCOLS = [sa.Plaintext(), sa.Additive(3), sa.Threshold(), sa.Pairwise()]
each_protocol = pytest.mark.parametrize(
    "protocol", [*PROTOCOLS, Replicated()], ids=repr
)


def start(protocol, segments=(), **options):
    return Session(
        RoundSettings(protocol, min_clients=0, transcript=True, **options),
        segments,
        range(3),
    )


def retrieve(protocol, keys, table=TABLE, **options):
    session = start(protocol, **options)
    group = pickle.loads(pickle.dumps(session.group([1]))) if not options else None
    group = group or session.group([1])
    entries = group.retrieve(1, table, keys)
    session.merge(group.finish())
    return entries, session.report()


def changing(sender, change):
    def hook(message, forward):
        payloads = [message.payload]
        if (message.sender, message.phase) == (sender, "retrieve"):
            payloads = change(message.payload)
        for payload in payloads:
            forward(dataclasses.replace(message, payload=payload))

    return hook


@each_protocol
@pytest.mark.parametrize(
    ("table", "keys"),
    [
        (TABLE, range(11)),
        (TABLE, np.array([3, 0, 3])),
        (TABLE, []),
        ([], []),
        ([b""], [0]),
    ],
)
def test_a_client_gets_its_entries_and_every_byte_is_counted(protocol, table, keys):
    prepared = pickle.loads(pickle.dumps(Table(table)))
    for given in table, prepared:
        entries, report = retrieve(protocol, keys, given)
        assert entries == [table[key] for key in keys]
        assert not report.refused
        assert len(report.transcript) == (
            2 * protocol.servers if protocol.servers > 1 else 1
        )
        size = sum(len(message.payload) for message in report.transcript)
        assert report.traffic.by_phase == {"retrieve": size}


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
def test_clients_retrieve_twice_and_then_upload(protocol):
    session = start(protocol, SUM)
    group = session.group(range(3))
    for client, key in itertools.product(range(3), (1, 3)):
        assert group.retrieve(client, TABLE, [key]) == [TABLE[key]]
    assert all(group.upload(client, [np.array(1)]) for client in range(3))
    session.merge(group.finish())
    assert session.release() == [3]


@each_protocol
@pytest.mark.parametrize("key", [-777, 777, 11, 1.5, "777"])
def test_a_bad_key_is_refused_but_not_shown(protocol, key):
    with pytest.raises(sa.InputError, match=r"Client 1 .* 11 entries") as caught:
        retrieve(protocol, [0, key])
    assert "777" not in str(caught.value)


@pytest.mark.parametrize("segments", [[], SUM])
@pytest.mark.parametrize("phase", ["start", "upload"])
def test_threshold_survives_lost_servers(segments, phase):
    dropout = sa.Dropout(servers=[0, 3], phase=phase)
    entries, report = retrieve(sa.Threshold(), [3], segments=segments, dropout=dropout)
    assert entries == [TABLE[3]]
    asked = {m.recipient for m in report.transcript if m.sender == "client 1"}
    assert asked == {"server 1", "server 2", "server 4"}


@each_protocol
def test_too_few_servers_abort(protocol):
    gone = range(protocol.servers - protocol.servers_needed + 1)
    session = start(protocol, dropout=sa.Dropout(servers=gone))
    with pytest.raises(sa.RoundAborted, match=r"servers .* Nothing was") as caught:
        session.group([0]).retrieve(0, TABLE, [1])
    assert not caught.value.may_be_known


def test_a_last_server_is_sent_no_query():
    entries, report = retrieve(Replicated(), [3], dropout=sa.Dropout(servers=[0, 1]))
    assert entries == [TABLE[3]]
    assert [message.sender for message in report.transcript] == ["server 2"]


def test_silent_servers_are_left_out_but_never_below_the_threshold():
    silent = [changing(f"server {index}", lambda _: []) for index in range(3)]
    assert retrieve(sa.Threshold(), [3], hooks=silent[:2])[0] == [TABLE[3]]
    entries, report = retrieve(sa.Threshold(), [3], hooks=silent)
    assert entries is None
    assert sum(message.sender == "client 1" for message in report.transcript) == 5


def test_a_client_that_is_gone_sends_nothing():
    dropout = sa.Dropout(clients=[1], phase="start")
    entries, report = retrieve(sa.Additive(), [3], dropout=dropout)
    assert (entries, report.traffic.total) == (None, 0)


def shortened(payload):
    body = payload[wire.HEADER.size : -1]
    return [payload[:24] + len(body).to_bytes(8, "little") + body]


def flipped(payload):
    return [payload[:32] + bytes([payload[32] ^ 1]) + payload[33:]]


@pytest.mark.parametrize(
    ("protocol", "sender", "change", "complaint"),
    [
        (sa.Additive(), "server 1", shortened, "47 bytes where 48"),
        (sa.Additive(), "client 1", shortened, "1 bytes where 2"),
        (sa.Additive(), "server 1", flipped, "do not add up"),
        (
            sa.Additive(),
            "server 0",
            lambda p: [p[:-1] + bytes([p[-1] ^ 1])],
            "do not add",
        ),
        (sa.Pairwise(), "server 0", shortened, "bytes where"),
        (sa.Pairwise(), "server 0", flipped, "wrong lengths"),
        (sa.Pairwise(), "server 0", lambda p: [b""], "too short"),
    ],
)
def test_a_malformed_message_is_refused(protocol, sender, change, complaint):
    entries, report = retrieve(protocol, [1], hooks=[changing(sender, change)])
    assert entries is None
    assert report.refused[0].phase == "retrieve"
    assert sender in report.refused[0].party
    assert complaint in str(report.refused[0])


@pytest.mark.parametrize("protocol", [sa.Additive(), sa.Pairwise()], ids=repr)
def test_a_lost_reply_stops_the_client_and_a_replay_does_not(protocol):
    assert (
        retrieve(protocol, [1], hooks=[changing("server 0", lambda p: [])])[0] is None
    )
    twice = changing("server 0", lambda p: [p, p])
    entries, report = retrieve(protocol, [1], hooks=[twice])
    assert entries == [b"a"]
    assert "replay" in str(report.refused[0])


@each_protocol
def test_routes_and_sizes_do_not_depend_on_the_keys(protocol):
    views = {
        tuple(
            (
                m.sender,
                m.recipient,
                len(m.payload) if protocol.servers > 1 else bytes(m.body),
            )
            for m in retrieve(protocol, keys)[1].transcript
        )
        for keys in ([0, 0], [3, 1], [10, 3])
    }
    assert len(views) == 1


@pytest.mark.parametrize("key", [0, 7])
@pytest.mark.parametrize(
    ("protocol", "gone"),
    [
        (sa.Additive(), []),
        (sa.Additive(3), []),
        (sa.Threshold(), []),
        (sa.Threshold(), [1, 2]),
    ],
    ids=repr,
)
def test_only_all_the_asked_servers_together_see_the_keys(protocol, gone, key):
    """Replies follow from queries, so uniform queries make a view free of the keys."""
    count, dropout = 400, sa.Dropout(servers=gone)
    shares = []
    for _ in range(2):
        _, report = retrieve(protocol, [key] * (count // 2), TABLE[:8], dropout=dropout)
        shares.append(
            [list(m.body) for m in report.transcript if m.sender == "client 1"]
        )
    bits = np.unpackbits(np.hstack(shares).astype(np.uint8)[..., None], axis=2)
    assert (np.bitwise_xor.reduce(bits) == np.eye(8)[key]).all()
    assert not any(first == second for first, second in zip(*shares, strict=True))
    for size in range(1, len(bits)):
        for coalition in itertools.combinations(bits, size):
            # Bits are jointly uniform if every parity of them is. Allow 7 deviations.
            ones = np.bitwise_xor.reduce(coalition).sum(axis=0, dtype=int)
            assert np.abs(ones - count / 2).max() < 70
