"""An abort says truthfully whether anyone could still finish the round."""

import dataclasses
import pickle

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.network import RoundSettings, Session
from tff_secagg.protocols import Protocol, Segment

VECTORS = np.arange(60).reshape(6, 10) % 12


class Mine(Protocol):
    """A user's protocol, which does not say when its sum may be known."""

    servers, closing_phases = 2, ("release",)
    client, server = sa.Additive.client, sa.Additive.server


PROTOCOLS = [sa.Plaintext(), sa.Additive(3), sa.Threshold(), sa.Pairwise(), Mine()]
each_phase = pytest.mark.parametrize(
    ("protocol", "phase"),
    [(p, phase) for p in PROTOCOLS for phase in ("start", *p.phases, "after_upload")],
    ids=str,
)


def failure(protocol, kind=sa.RoundAborted, **options):
    """Returns the error as it would arrive from a worker."""
    with pytest.raises(kind) as caught:
        sa.secure_sum(VECTORS, max_input=11, protocol=protocol, **options)
    error = pickle.loads(pickle.dumps(caught.value))
    assert ("may be known" in str(error)) is error.may_be_known
    assert not (error.may_be_known and "Nothing was released" in str(error))
    return error


@each_phase
def test_servers_that_leave_after_the_upload_take_the_sum_along(protocol, phase):
    gone = range(protocol.servers_needed - 1, protocol.servers)
    error = failure(protocol, dropout=sa.Dropout(servers=gone, phase=phase))
    late = phase in ("after_upload", *protocol.closing_phases)
    # Pairwise's server has left before it could ask for the masks.
    assert error.may_be_known == (late and protocol != sa.Pairwise())
    assert ("Nothing was released" in str(error)) != error.may_be_known


@each_phase
def test_too_few_clients_are_known_only_where_nothing_hides_them(protocol, phase):
    dropout = sa.Dropout(clients=range(4), phase=phase)
    if (
        phase in ("after_upload", *protocol.closing_phases)
        and protocol != sa.Pairwise()
    ):
        report = sa.secure_sum(
            VECTORS, max_input=11, protocol=protocol, dropout=dropout
        )
        assert (report.total == VECTORS.sum(axis=0)).all()
    else:
        known = isinstance(protocol, sa.Plaintext | Mine)
        assert failure(protocol, dropout=dropout).may_be_known == known


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
def test_nothing_is_known_before_an_upload(protocol):
    assert not failure(protocol, min_clients=7).may_be_known
    nobody = sa.Dropout(clients=range(6), phase="start")
    assert not failure(protocol, dropout=nobody).may_be_known


@pytest.mark.parametrize(
    ("corrupt", "replies", "known"),
    [(0.05, 3, False), (0.2, 3, True), (0.2, 2, False), (0.7, 0, False)],
)
def test_corrupt_clients_can_make_up_for_missing_replies(corrupt, replies, known):
    dropout = sa.Dropout(clients=range(replies, 6), phase="unmask")
    error = failure(sa.Pairwise(corrupt, threshold=4), dropout=dropout)
    assert error.may_be_known == known


def replying(change):
    """Changes what the coordinator gets in the last phase."""

    def hook(message, forward):
        closing = message.phase in ("release", "unmask")
        if closing and message.recipient in ("server 0", "collector"):
            message = dataclasses.replace(message, payload=change(message))
        forward(message)

    return hook


@pytest.mark.parametrize("protocol", PROTOCOLS[1:], ids=repr)
def test_a_refused_reply_has_still_been_seen(protocol):
    oversized = replying(lambda message: message.payload + b"\0")
    assert failure(protocol, hooks=[oversized]).may_be_known


@pytest.mark.parametrize("protocol", [sa.Threshold(), sa.Pairwise()], ids=repr)
def test_shares_that_disagree_may_still_give_the_sum_away(protocol):
    def flip_a_bit(message):
        payload = bytearray(message.payload)
        if message.sender in ("server 1", "client 1"):
            first = next(i for i in range(32, len(payload)) if payload[i])
            payload[first] &= payload[first] - 1  # A smaller value stays in the field.
        return bytes(payload)

    assert failure(
        protocol, sa.ProtocolError, hooks=[replying(flip_a_bit)]
    ).may_be_known


@pytest.mark.parametrize("segments", [[], [Segment("x", (), 1)]])
def test_values_sent_in_the_clear_are_never_called_unreleased(segments):
    session = Session(RoundSettings(sa.Additive(), min_clients=3), segments, range(3))
    group = session.group([0])
    group.send_plain(0, "plain", b"loss")
    group.upload(0, [np.array(1)] * len(segments))
    session.merge(group.finish())
    with pytest.raises(sa.RoundAborted) as caught:
        session.release()
    assert caught.value.may_be_known == (not segments)
    assert "Nothing was released" not in str(caught.value)
