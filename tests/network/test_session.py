import dataclasses
import math
import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.network import RoundSettings, Session
from tff_secagg.protocols import Segment
from tff_secagg.protocols.pairwise import PairwiseClient, common

each_protocol = pytest.mark.parametrize(
    "protocol", [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise()], ids=repr
)
SEGMENTS = [Segment("weights", (2, 50), 2**32 - 1), Segment("count", (), 1)]


def start(protocol=None, clients=range(6), segments=SEGMENTS, spread=None, **options):
    return Session(
        RoundSettings(protocol or sa.Additive(), min_clients=3, **options),
        segments,
        clients,
        spread=spread,
    )


def upload(group, clients):
    for client in clients:
        group.upload(client, [np.full((2, 50), client), np.array(1)])
    return group.finish()


def shipped(value):
    return pickle.loads(cloudpickle.dumps(value))


@each_protocol
def test_set_up_and_batches_can_run_elsewhere_and_twice(protocol):
    def spread(function, items):
        for item in items:
            shipped(function)(shipped(item))
        return [shipped(shipped(function)(shipped(item))) for item in items]

    clients = range(1, 40, 2)
    session = start(protocol, clients, spread=spread, hooks=[lambda m, to: to(m)])
    for part in clients[:7], clients[7:], ():
        session.merge(shipped(upload(shipped(session.group(part)), part)))
    weights, count = session.release()
    assert (weights == 400).all()
    assert count == 20
    assert shipped(session.report()).contributors == tuple(clients)


@each_protocol
def test_batches_run_in_threads_and_hooks_one_at_a_time(protocol):
    inside, most = [], []

    def hook(message, forward):
        inside.append(message)
        time.sleep(0.0002)
        most.append(len(inside))
        inside.pop()
        forward(message)

    session = start(protocol, range(8), hooks=[hook])
    parts = [range(first, 8, 4) for first in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for partial in pool.map(upload, [session.group(p) for p in parts], parts):
            session.merge(partial)
    assert (session.release()[0] == 28).all()
    assert max(most) == 1


def test_pairwise_agrees_keys_and_unmasks_only_through_spread(monkeypatch):
    away, steps = [], {False: set(), True: set()}

    def spread(function, items):
        away.append(True)
        answers = [shipped(shipped(function)(shipped(item))) for item in items]
        away.clear()
        return answers

    def watch(owner, name):
        def watched(*args):
            steps[bool(away)].add(name)
            return original(*args)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, watched)

    heavy = {"mask_key", "pair_seed", "self_seed", "commitment"}
    for name in heavy:
        watch(common, name)
    clients, dropout = range(40), sa.Dropout(clients=[1, 20])
    protocol = sa.Pairwise(neighbours=8, threshold=3)
    session = start(protocol, clients, spread=spread, dropout=dropout)
    assert steps[False] == set()
    session.merge(upload(session.group(clients), clients))
    steps[False].clear(), steps[True].clear()
    watch(PairwiseClient, "_unmask")
    assert (session.release()[0] == sum(clients) - 21).all()
    assert steps == {False: set(), True: {*heavy, "_unmask"}}


def test_wrong_shares_are_named_from_elsewhere():
    def spoil(message, forward):
        if (message.sender, message.phase) == ("client 0", "unmask"):
            zeros = message.payload[:32] + bytes(len(message.body))
            message = dataclasses.replace(message, payload=zeros)
        forward(message)

    def spread(function, items):
        return [shipped(function(item)) for item in items]

    session = start(sa.Pairwise(), spread=spread, hooks=[spoil])
    session.merge(upload(session.group(range(6)), range(6)))
    with pytest.raises(sa.ProtocolError, match=r"do not rebuild.*may be known"):
        session.release()


def test_a_lost_batch_can_be_run_again_under_fresh_masks():
    session = start(transcript=True)
    group = session.group(range(6))
    lost, again = (upload(shipped(group), range(6)) for _ in range(2))
    assert not {m.payload for m in lost.record.messages} & {
        m.payload for m in again.record.messages
    }
    session.merge(again)
    with pytest.raises(sa.SecAggError, match="Client 0 would be counted twice"):
        session.merge(lost)
    assert session.release()[1] == 6


def test_a_client_whose_masks_are_fixed_goes_into_one_batch_only():
    session = start(sa.Pairwise())
    session.group([0, 1, 2])
    with pytest.raises(sa.SecAggError, match="Client 2 is in a group already"):
        session.group([2, 3])


def test_misuse_is_refused():
    session = start()
    with pytest.raises(sa.SecAggError, match="only invited"):
        session.group([6])
    with pytest.raises(sa.SecAggError, match="no upload left"):
        upload(session.group([0, 1]), [0, 0])
    with pytest.raises(sa.SecAggError, match="another session"):
        session.merge(upload(start().group([0]), [0]))
    session.merge(upload(session.group(range(5)), range(4)))
    assert session.release()[1] == 4
    with pytest.raises(sa.SecAggError, match="after the release"):
        session.merge(upload(session.group([5]), [5]))
    with pytest.raises(sa.SecAggError, match="only once"):
        session.release()


@pytest.mark.parametrize("clients", [range(10**12), [0, 1, 10**12]])
def test_a_huge_cohort_or_position_is_refused(clients):
    with pytest.raises(sa.InputError, match=r"10,000,000|9999999"):
        start(clients=clients)


@pytest.mark.parametrize("settings", [{"servers": 10**9}, {"servers_needed": 2}])
def test_a_users_protocol_keeps_to_the_limits(settings):
    with pytest.raises(sa.InputError, match=f"protocol.{next(iter(settings))} must"):
        start(type("Mine", (sa.Plaintext,), settings)())


def test_a_wrong_shape_names_the_client_the_tensor_and_both_shapes():
    with pytest.raises(
        sa.InputError, match=r"Client 4 .*'weights'.*\(50,\).*\(2, 50\)"
    ):
        start().group([4]).upload(4, [np.zeros(50, int), np.array(1)])


def test_each_segment_costs_only_its_own_width():
    flags = [Segment(f"flag {i}", (), max_input=1) for i in range(8)]
    layout = sa.Additive().layout([*SEGMENTS, *flags], clients=6)
    assert layout.packed_size == math.ceil(100 * 35 / 8) + math.ceil(9 * 3 / 8)


@each_protocol
def test_a_stage_without_secure_sums_carries_only_plain_messages(protocol):
    session = start(protocol, range(4), [], dropout=sa.Dropout(clients=[3]))
    group, model = session.group(range(4)), bytes(100)
    for client in range(4):
        assert group.download(client, "broadcast", model) is model
        assert group.send_plain(client, "plain", b"abc") == b"abc"
        assert group.upload(client, []) == (client != 3)
    session.merge(group.finish())
    assert session.release() == []
    assert session.report().traffic.by_phase == {"broadcast": 400, "plain": 12}


def test_hooks_can_drop_or_alter_plain_messages():
    def hook(message, forward):
        if message.recipient != "client 0":
            forward(dataclasses.replace(message, payload=message.payload.upper()))

    group = start(hooks=[hook]).group([0, 1])
    assert group.download(0, "broadcast", b"model") is None
    assert group.download(1, "broadcast", b"model") == b"MODEL"
