"""Coalitions below a threshold see uniform data; those at it see the input."""

import itertools
import math

import numpy as np
import pytest
from scipy import stats

import tff_secagg as sa
from tff_secagg.crypto import shamir
from tff_secagg.network import RoundSettings, Session
from tff_secagg.protocols import Round, Segment
from tff_secagg.protocols.pairwise import common

LENGTH = 6000
INPUTS = {
    "zeros": np.zeros(LENGTH, int),
    "largest": np.full(LENGTH, 1000),
    "ramp": np.arange(LENGTH) % 100,
}
each_input = pytest.mark.parametrize("secret", INPUTS.values(), ids=INPUTS)
SECRET_PROTOCOLS = [sa.Additive(), sa.Additive(3), sa.Threshold(), sa.Pairwise()]


def is_uniform(values, modulus):
    """Fails by chance about twice in 10⁹ calls."""
    values, bins = [int(value) for value in values], min(modulus, 16)
    coarse = np.bincount([v * bins // modulus for v in values], minlength=bins)
    fine = np.bincount([v % bins for v in values], minlength=bins)
    return min(stats.chisquare(coarse).pvalue, stats.chisquare(fine).pvalue) > 1e-9


def transcript_of(protocol, secret, **ring):
    ring = ring or {"max_input": 1000}
    vectors = [secret] * 4
    return sa.secure_sum(vectors, protocol=protocol, transcript=True, **ring).transcript


def lagrange(shares, prime):
    """The value at 0, in Python integers."""
    total = 0
    for x, share in shares.items():
        weight = math.prod(o * pow(o - x, -1, prime) for o in shares if o != x)
        total = total + share.astype(object) * weight
    return total % prime


@each_input
@pytest.mark.parametrize("protocol", SECRET_PROTOCOLS, ids=repr)
@pytest.mark.parametrize(
    "ring", [{"max_input": 1000}, {"max_input": 2**64}, {"modulus": 3 * 2**30 + 1}]
)
def test_any_one_server_sees_uniform_fresh_data(protocol, secret, ring):
    first, second = (transcript_of(protocol, secret, **ring) for _ in range(2))
    for server in (f"server {index}" for index in range(protocol.servers)):
        seen = first.vectors(server)
        assert is_uniform(seen[0], first.modulus())
        assert np.mean(seen[0] == seen[1]) < 0.01
        assert np.mean(seen[0] == second.vectors(server)[0]) < 0.01


@each_input
@pytest.mark.parametrize("bits", [10, 26, 36, 46])
def test_the_raw_bytes_are_uniform_too(secret, bits):
    for protocol in sa.Additive(), sa.Pairwise(), sa.Plaintext():
        transcript = transcript_of(protocol, np.tile(secret, 2), max_input=2**bits - 1)
        message = max(transcript, key=lambda m: len(m.payload))
        assert is_uniform(message.body, 256) == (protocol != sa.Plaintext())


@each_input
def test_additive_needs_every_server(secret):
    transcript = transcript_of(sa.Additive(3), secret)
    modulus = transcript.modulus()
    shares = [transcript.vectors(f"server {index}")[2] for index in range(3)]
    for one, other in itertools.combinations(shares, 2):
        assert is_uniform((one + other) % modulus, modulus)
        assert is_uniform(one % 4 * 4 + other % 4, 16)
    assert (sum(shares) % modulus == secret).all()


@each_input
def test_threshold_needs_three_servers(secret):
    transcript = transcript_of(sa.Threshold(5, 3), secret)
    prime = transcript.modulus()
    shares = {i + 1: transcript.vectors(f"server {i}")[2] for i in range(5)}
    for pair in itertools.combinations(shares, 2):
        assert is_uniform(lagrange({x: shares[x] for x in pair}, prime), prime)
    for triple in itertools.combinations(shares, 3):
        assert (lagrange({x: shares[x] for x in triple}, prime) == secret).all()
    assert not [m for m in transcript.view("collector") if m.phase == "upload"]


@each_input
def test_pairwise_needs_the_server_and_threshold_clients(secret):
    session = Session(
        RoundSettings(sa.Pairwise(threshold=3), min_clients=3, transcript=True),
        [Segment("x", secret.shape, 1000)],
        range(6),
    )
    group = session.group(range(6))
    for client in range(6):
        group.upload(client, [secret])
    partial = group.finish()
    session.merge(partial)
    session.release()
    transcript = session.report().transcript
    round, modulus = partial.clients["client 1"].round, transcript.modulus()
    mask_keys = {
        int(m.sender.split()[1]): bytes(m.body[32:])
        for m in transcript
        if (m.phase, m.recipient) == ("advertise", "server 0")
    }

    def unmask_client_0(corrupt):
        """Pools the shares that corrupt clients were sent, and strips every mask."""
        held = [partial.clients[f"client {c}"]._shares[0] for c in corrupt]
        rows = np.frombuffer(b"".join(held), np.uint32).reshape(len(corrupt), -1)
        secrets = shamir.interpolate([c + 1 for c in corrupt], rows, common.PRIME)
        for_key, for_self = (half.tobytes() for half in np.split(secrets, 2))
        key = common.mask_key(round, for_key, 0)
        seeds = [common.self_seed(round, for_self, 0)] + [
            common.pair_seed(round, key.agree(mask_keys[peer]), b"", 0, peer)
            for peer in range(1, 6)
        ]
        masks = sum(round.layout.decode(round.layout.expand(s))[0] for s in seeds)
        return (transcript.vectors()[0] - masks) % modulus

    assert is_uniform(unmask_client_0([2, 5]), modulus)
    assert (unmask_client_0([1, 2, 5]) == secret).all()


@pytest.mark.parametrize(
    ("protocol", "phase"),
    [(sa.Additive(3), "upload"), (sa.Pairwise(), "advertise")],
)
def test_no_seed_or_key_is_used_twice(protocol, phase):
    bodies = [
        message.body
        for _ in range(2)
        for message in transcript_of(protocol, INPUTS["zeros"])
        if message.phase == phase and len(message.body) <= 64
    ]
    keys = {
        bytes(body[at : at + 32]) for body in bodies for at in range(0, len(body), 32)
    }
    assert len(keys) == 2 * 4 * 2  # Rounds, clients, and what each sends.


def test_derived_keys_depend_on_the_round_the_purpose_and_the_parties():
    rounds = [
        Round(sa.Additive(), [Segment("x", (), 1)], range(3), 3) for _ in range(2)
    ]
    keys = {
        round.derive(bytes(32), purpose, *parties)
        for round in rounds
        for purpose in ("share", "commitment")
        for parties in itertools.permutations(("client 0", "client 1", "server 1"), 2)
    }
    assert len(keys) == 2 * 2 * 6


def test_what_unmasking_reveals_of_a_live_client_is_not_its_mask_key():
    transcript = transcript_of(sa.Pairwise(), INPUTS["zeros"])
    round, _ = transcript._find(None)
    sent = {(m.sender, m.phase): m.body for m in transcript}
    rows = [np.frombuffer(sent[f"client {i}", "unmask"], "<u4", 9) for i in range(4)]
    secret = shamir.interpolate([1, 2, 3, 4], np.stack(rows), common.PRIME).tobytes()
    assert common.commitment(round, secret, 0) == sent["client 0", "share"][:32]
    assert (
        common.mask_key(round, secret, 0).public != sent["client 0", "advertise"][32:]
    )


def test_no_repr_shows_a_payload():
    transcript = transcript_of(sa.Additive(), INPUTS["ramp"])
    assert repr(transcript[0]) == "Message(client 0 -> server 1, upload, 64 bytes)"
