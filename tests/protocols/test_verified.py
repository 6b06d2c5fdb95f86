import dataclasses
import json
import pickle
import tracemalloc

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.cli import main
from tff_secagg.crypto import compiled
from tff_secagg.crypto.field import MODULUS
from tff_secagg.network import Report, RoundSettings, Session
from tff_secagg.protocols import Cheat, Role, Segment, Verified
from tff_secagg.protocols.proven import weighted_update

B = 2**25
# Out of the statement's order, on purpose.
SEGMENTS = [
    Segment("votes", (2,), 5),
    Segment("kernel", (1, 2), 2 * B, role=Role.UPDATE),
    Segment("weight", (), B, role=Role.WEIGHT),
    Segment("bias", (), 2 * B, role=Role.UPDATE),
]
CHECKING = [Verified(), Verified(3), sa.Plaintext(verify=True)]
TRUSTING = [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise()]


def tensors(y=(3, 0, -4), weight=5, votes=(0, 5)):
    y = np.array(y) + B
    return [np.array(votes), y[None, :2], np.array(weight), y[2]]


def run(protocol, uploads, segments=SEGMENTS, min_clients=1, **options):
    """Each upload is (values, cheat). They go through two pickled groups."""
    clients = range(len(uploads))
    settings = RoundSettings(protocol, min_clients, **options)
    session = Session(settings, segments, clients)
    for part in clients[::2], clients[1::2]:
        group = session.group(part)
        group = group if settings.hooks else pickle.loads(pickle.dumps(group))
        for client in filter(group.present, part):
            group.upload(client, *uploads[client])
        session.merge(pickle.loads(pickle.dumps(group.finish())))
    return [total.tolist() for total in session.release()], session.report()


def sums(uploads):
    return [np.sum(column, axis=0).tolist() for column in zip(*uploads, strict=True)]


HONEST = [
    (tensors(), None),
    (tensors((0, -B, 0), B), None),
    (tensors((0,) * 3, 0), None),
]


@pytest.mark.parametrize("protocol", CHECKING + TRUSTING, ids=repr)
def test_every_protocol_gives_the_same_totals(protocol):
    totals, report = run(protocol, HONEST)
    assert totals == sums(values for values, _ in HONEST)
    assert report.rejected == report.attackers == ()


@pytest.mark.parametrize("protocol", CHECKING, ids=repr)
def test_exactly_the_false_and_the_forged_are_rejected(protocol):
    good = [(tensors(), None), (tensors((-3, 4, 0)), Cheat.VALUES)]
    false = [
        tensors((3, 1, -4)),  # One more than the squared weight.
        tensors(weight=0),
        tensors(weight=B + 1),
        tensors(weight=-5),
        tensors(votes=(6, 0)),
        tensors(votes=(0, -1)),
        tensors(votes=(2**32, 0)),  # Zero in a narrow ring.
        tensors((2**48, 1, 0)),  # Its squares add up to zero in the field.
        tensors((-(2**63), 2**63 - 1 - B, 0)),
    ]
    bad = [(values, Cheat.VALUES) for values in false]
    bad += [(tensors(), Cheat.SHARES), (tensors(), Cheat.PROOF)]
    totals, report = run(protocol, good + bad)
    assert totals == sums(values for values, _ in good)
    assert report.contributors == (0, 1)
    assert report.rejected == tuple(range(2, 13))
    assert report.attackers == tuple(range(1, 13))
    assert not report.refused
    assert "11 (at 2, 3, 4, 5, 6, ...)" in repr(report)
    assert Report._combine([report, run(protocol, good)[1]]).rejected == report.rejected


@pytest.mark.parametrize("protocol", CHECKING[::2], ids=repr)
@pytest.mark.parametrize("shape", [(0,), (2,)])
def test_forgeries_are_caught_without_an_update(protocol, shape):
    uploads = [([np.ones(shape, int)], cheat) for cheat in (None, *Cheat)]
    totals, report = run(protocol, uploads, [Segment("x", shape, 1)])
    assert (totals, report.rejected) == ([[2] * shape[0]], (2, 3))


@pytest.mark.parametrize("protocol", CHECKING[::2], ids=repr)
def test_the_rejected_do_not_count_towards_min_clients(protocol):
    with pytest.raises(sa.RoundAborted, match=r"Only 3 of 4.*rejected 1") as caught:
        run(protocol, [*HONEST, (tensors(), Cheat.PROOF)], min_clients=4)
    assert caught.value.report.rejected == (3,)
    assert caught.value.may_be_known == (protocol != Verified())


@pytest.mark.parametrize("protocol", CHECKING[::2], ids=repr)
def test_an_honest_client_is_stopped_before_a_false_claim(protocol):
    with pytest.raises(sa.InputError, match=r"Client 0.*'kernel'.*norm"):
        run(protocol, [(tensors(weight=4), None)])


@pytest.mark.parametrize("protocol", CHECKING[::2], ids=repr)
def test_a_cheater_that_vanishes_is_not_rejected(protocol):
    uploads = [*HONEST, (tensors(), Cheat.SHARES)]
    _, report = run(protocol, uploads, dropout=sa.Dropout(clients=[3]))
    assert (report.contributors, report.rejected) == ((0, 1, 2), ())


def once(sender, recipient, phase, change):
    """Returns a hook that turns the first such payload into a list of others."""
    changes = [change]

    def hook(message, forward):
        route = message.sender, message.recipient, message.phase
        hit = changes and route == (sender, recipient, phase)
        for payload in changes.pop()(message.payload) if hit else [message.payload]:
            forward(dataclasses.replace(message, payload=payload))

    return hook


def flip(at):
    return lambda p: [p[:at] + bytes([p[at] ^ 1]) + p[at:][1:]]


@pytest.mark.parametrize("server", [0, 1])
@pytest.mark.parametrize("part", ["public", "share", "proof", "blind", "length"])
def test_an_altered_upload_is_rejected(server, part):
    # Of the public share, a server reads only the other's hashes.
    at = {"public": 64 - 32 * server, "share": 160, "proof": -72, "blind": -1}
    change = flip(at[part]) if part in at else lambda payload: [payload[:-1]]
    hook = once("client 0", f"server {server}", "upload", change)
    totals, report = run(Verified(), HONEST[:2], hooks=[hook])
    assert (totals, report.rejected) == (sums([HONEST[1][0]]), (0,))


@pytest.mark.parametrize(
    "route",
    [
        ("client 0", "server 1", "upload"),
        ("server 1", "server 0", "verify"),
        ("server 0", "server 1", "verify"),
    ],
)
def test_a_lost_or_replayed_message_rejects_nobody(route):
    totals, report = run(Verified(), HONEST, hooks=[once(*route, lambda p: [])])
    assert totals == sums(values for values, _ in HONEST[1:])
    assert report.rejected == ()
    _, report = run(Verified(), HONEST, hooks=[once(*route, lambda p: [p, p])])
    assert (report.contributors, len(report.refused)) == ((0, 1, 2), 1)


def test_an_answer_about_an_earlier_client_is_refused():
    answers = []

    def repeat_first(message, forward):
        if (message.sender, message.phase) == ("server 1", "verify"):
            answers.append(message)
            message = answers[0]
        forward(message)

    _, report = run(Verified(), HONEST, hooks=[repeat_first])
    assert (report.contributors, report.rejected) == ((0,), ())
    assert "about another client" in str(report.refused[0])


def test_a_round_without_the_key_aborts_before_any_upload():
    with pytest.raises(sa.RoundAborted, match="Only 1 of 2 servers") as caught:
        run(
            Verified(),
            HONEST,
            hooks=[once("server 0", "server 1", "key", lambda p: [])],
        )
    assert not caught.value.may_be_known


def test_the_key_is_fresh_and_no_client_hears_anything():
    keys = set()
    for _ in range(2):
        _, report = run(Verified(), HONEST, transcript=True)
        keys.add(bytes(report.transcript[0].body))
        assert set(report.traffic.downloaded) == {0}
        assert list(report.traffic.by_phase) == ["key", "upload", "verify", "release"]
    assert [len(key) for key in keys] == [32, 32]


def looks_uniform(data):
    counts = np.bincount(np.frombuffer(data, np.uint8) >> 4, minlength=16)
    return np.abs(counts - counts.mean()).max() < 8 * counts.mean() ** 0.5


@pytest.mark.parametrize("protocol", CHECKING[1:], ids=repr)
def test_each_server_sees_noise_where_plaintext_shows_the_input(protocol):
    update = np.full(3000, B)
    uploads = [([update, np.array(0)], None)]
    _, report = run(protocol, uploads, weighted_update(3000), transcript=True)
    transcript, secret = report.transcript, isinstance(protocol, Verified)
    shares = [transcript.vectors(f"server {i}")[0] for i in range(protocol.servers)]
    assert transcript.modulus() == MODULUS
    assert (sum(share.astype(object) for share in shares) % MODULUS == update).all()
    assert all(looks_uniform(share.tobytes()) == secret for share in shares)
    long = [m.body for m in transcript if len(m.body) > 1000]
    assert long and all(looks_uniform(body) == secret for body in long)


@pytest.mark.parametrize("protocol", CHECKING[::2], ids=repr)
@pytest.mark.parametrize(
    ("segment", "complaint"),
    [
        (Segment("x", (), modulus=7), "modular"),
        (Segment("x", (10**9,), 255), "verified_mean"),
        (Segment("x", (), 2**62 + 1), r"above 2\*\*62"),
        (Segment("x", (), 2**62), "4 clients could overflow"),
        (Segment("x", (), B, role=Role.UPDATE), "differs from that of 'kernel'"),
        (Segment("x", (), 2 * B + 1, role=Role.UPDATE), "no whole number"),
        (Segment("x", (), 4 * B, role=Role.UPDATE), "no whole number"),
        (Segment("x", (), B, role=Role.WEIGHT), "weight already"),
    ],
)
def test_what_cannot_be_proven_is_refused_by_name(protocol, segment, complaint):
    with pytest.raises(sa.InputError, match=f"'x' cannot be verified.*{complaint}"):
        Session(RoundSettings(protocol, 1), [*SEGMENTS, segment], range(4))


@pytest.mark.parametrize("protocol", TRUSTING, ids=repr)
@pytest.mark.parametrize("cheat", [Cheat.VALUES, Cheat.PROOF])
def test_without_proofs_a_cheater_wraps_the_sum_in_its_ring(protocol, cheat):
    sizes = [(1, 0), (2, 1), (50, 2**20), (8200, 2**35), (3, 2**64 - 1)]
    segments = [Segment(str(n), (n,), most) for n, most in sizes]
    segments.append(Segment("modular", (3,), modulus=1000))
    draw = np.random.default_rng(0).integers
    wild = [draw(-(2**63), 2**63, s.shape) for s in segments]
    tame = [np.full(s.shape, min(s.largest, 1)) for s in segments]
    totals, report = run(protocol, [(tame, None), (wild, cheat)] * 2, segments)
    for segment, total, a, b in zip(segments, totals, tame, wild, strict=True):
        ring = segment.modulus or np.prod(protocol.moduli(segment, 4), dtype=object)
        assert total == (2 * (a.astype(object) + b.astype(object)) % ring).tolist()
    assert (report.attackers, report.rejected) == ((1, 3), ())


@pytest.mark.parametrize("protocol", [*TRUSTING, sa.Threshold(2, 2)], ids=repr)
def test_without_proofs_bad_shares_garble_the_sum_or_are_noticed(protocol):
    uploads = [*HONEST, (tensors(), Cheat.SHARES)]
    if protocol == sa.Threshold():
        with pytest.raises(sa.ProtocolError, match="inconsistent"):
            run(protocol, uploads)
    else:
        totals = run(protocol, uploads)[0]
        assert totals != sums(values for values, _ in uploads)
        assert totals == run(protocol, uploads)[0]


def test_a_client_can_retrieve_before_it_uploads():
    group = Session(RoundSettings(Verified(3), 1), SEGMENTS, [0]).group([0])
    assert group.retrieve(0, [b"first", b"second"], [1]) == [b"second"]
    assert group.upload(0, tensors())


def test_servers_keep_nothing_of_an_upload(monkeypatch):
    monkeypatch.setattr(compiled, "_LONG", 2**20)  # Loading a kernel takes memory.
    values = [np.full(5000, B), np.array(1)]
    session = Session(RoundSettings(Verified(), 1), weighted_update(5000), range(9))
    group, held = session.group(range(9)), []
    group.upload(0, values)
    tracemalloc.start()
    for client in range(1, 5):
        group.upload(client, values, Cheat.PROOF if client % 2 else None)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] - held[0] < 5000 * 8 / 2


@pytest.mark.parametrize("proof", ["range", "norm"])
def test_the_predicted_cost_is_exact(capsys, proof):
    flags = "--clients 3 --parameters 70 --bits 9 --protocol verified --servers 3"
    assert main(f"cost {flags} --json --proof {proof}".split()) == 0
    (predicted,) = json.loads(capsys.readouterr().out)
    if proof == "norm":
        uploads = [([np.full(70, B), np.array(1)], None)] * 3
        _, report = run(Verified(3), uploads, weighted_update(70))
    else:
        vectors = np.ones((3, 70), int)
        report = sa.secure_sum(vectors, max_input=511, protocol=Verified(3))
    assert set(report.traffic.uploaded) == {predicted["upload_bytes"]}
    assert report.traffic.total == predicted["total_bytes"]


def test_plaintext_is_described_as_run_folders_have_it():
    assert repr(sa.Plaintext()) == "Plaintext()"
    assert repr(sa.Plaintext(verify=True)) == "Plaintext(verify=True)"
