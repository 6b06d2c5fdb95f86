"""The protocols with several servers: quorums, releases and cheating servers."""

import dataclasses
import itertools

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.network import RoundSettings, Session
from tff_secagg.protocols import Round, Segment, wire

VECTORS = np.arange(12).reshape(4, 3)


def run(protocol=None, **options):
    protocol = protocol or sa.Threshold()
    return sa.secure_sum(VECTORS, max_input=1000, protocol=protocol, **options)


@pytest.mark.parametrize("phase", sa.Threshold().phases)
def test_any_three_of_five_servers_finish(phase):
    for gone in itertools.combinations(range(5), 2):
        report = run(dropout=sa.Dropout(servers=gone, phase=phase))
        assert report.total.tolist() == [18, 22, 26]
    with pytest.raises(sa.RoundAborted, match=r"Only 2 of 5 servers .* needs 3"):
        run(dropout=sa.Dropout(servers=[0, 2, 4], phase=phase))


def test_a_server_that_hears_nothing_is_left_out_of_the_quorum():
    def cut_off(message, forward):
        if message.recipient != "server 1":
            forward(message)

    report = run(hooks=[cut_off])
    assert report.contributors == (0, 1, 2, 3)
    assert report.total.tolist() == [18, 22, 26]


@pytest.mark.parametrize("protocol", [sa.Additive(3), sa.Threshold()], ids=repr)
@pytest.mark.parametrize("server", ["server 0", "server 2"])
def test_a_client_counts_only_if_every_server_holds_its_share(protocol, server):
    def lose(message, forward):
        if (message.sender, message.recipient) != ("client 1", server):
            forward(message)

    report = run(protocol, hooks=[lose])
    assert report.contributors == (0, 2, 3)
    assert report.total.tolist() == [15, 18, 21]


def cheating(cheat):
    def hook(message, forward):
        if (message.sender, message.phase) == (cheat, "release"):
            zeros = bytes(len(message.body))
            payload = message.payload[: wire.HEADER.size] + zeros
            message = dataclasses.replace(message, payload=payload)
        forward(message)

    return hook


@pytest.mark.parametrize("cheat", [f"server {i}" for i in range(4)])
def test_one_spare_notices_an_inconsistent_server_and_two_name_it(cheat):
    with pytest.raises(sa.ProtocolError, match="inconsistent") as caught:
        run(sa.Threshold(4, 3), hooks=[cheating(cheat)])
    assert cheat in caught.value.party
    with pytest.raises(sa.ProtocolError, match="inconsistent") as caught:
        run(sa.Threshold(5, 3), hooks=[cheating(cheat)])
    assert (caught.value.party, caught.value.phase) == (cheat, "release")


@pytest.mark.parametrize("protocol", [sa.Additive(), sa.Threshold()], ids=repr)
def test_a_server_releases_once_over_its_own_set_of_enough_clients(protocol):
    round = Round(protocol, [Segment("x", (3,), 99)], range(4), min_clients=3)
    holder = protocol.server(round, "server 1")
    coordinator = protocol.server(round, protocol.coordinator)

    def upload(position):
        client = protocol.client(round, f"client {position}")
        messages = client.upload(round.layout.encode(position, [VECTORS[position]]))
        holder.deliver(next(m for m in messages if m.recipient == holder.name))
        holder.commit(position)

    def ask(clients):
        subset = wire.pack_subset(clients, round.clients)
        return holder.deliver(coordinator.message(holder.name, "release", subset))

    upload(0)
    upload(1)
    with pytest.raises(sa.ProtocolError, match="fewer than min_clients"):
        ask({0, 1})
    upload(2)
    with pytest.raises(sa.ProtocolError, match="another set"):
        ask({0, 1, 3})
    subset = wire.pack_subset({0, 1, 2}, round.clients)
    outsider = protocol.client(round, "client 0")
    with pytest.raises(sa.ProtocolError, match="no such message"):
        holder.deliver(outsider.message(holder.name, "release", subset))
    assert len(ask({0, 1, 2})) == 1
    upload(3)
    with pytest.raises(sa.ProtocolError, match="replay"):
        ask({0, 1, 2, 3})


@pytest.mark.parametrize("protocol", [sa.Additive(), sa.Threshold()], ids=repr)
def test_the_coordinator_itself_enforces_min_clients(protocol):
    session = Session(
        RoundSettings(protocol, min_clients=3), [Segment("x", (3,), 99)], range(4)
    )
    group = session.group(range(2))
    for client in range(2):
        group.upload(client, [VECTORS[client]])
    session.merge(group.finish())
    with pytest.raises(sa.RoundAborted, match="Only 2 of 4 clients"):
        for phase in protocol.closing_phases:  # Past the session's own check.
            session._run_phase(phase)


def test_threshold_hides_carries_only_modulo_a_prime():
    def start(protocol, modulus):
        segment = Segment("noisy", (2,), modulus=modulus, hide_carries=True)
        session = Session(
            RoundSettings(protocol, min_clients=3, transcript=True), [segment], range(3)
        )
        group = session.group(range(3))
        group.upload(0, [np.zeros(2, int)])
        session.merge(group.finish())
        return session.report().transcript.modulus()

    assert start(sa.Threshold(), 65521) == 65521
    assert start(sa.Additive(), 2**16) == start(sa.Pairwise(), 2**16) == 2**16
    with pytest.raises(sa.InputError, match=r"'noisy'.*carries.*Additive or Pairwise"):
        start(sa.Threshold(), 2**16)
