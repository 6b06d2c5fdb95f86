"""Damaged, misplaced and random messages."""

import dataclasses
import functools
import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tff_secagg as sa
from tff_secagg.protocols import Round, Segment, wire

PROTOCOLS = [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise()]
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
VECTORS = np.arange(15).reshape(5, 3)
seeded = settings(derandomize=True, deadline=None, max_examples=80)


def run(protocol, *hooks, **options):
    return sa.secure_sum(
        VECTORS, max_input=99, protocol=protocol, hooks=hooks, **options
    )


@functools.cache
def message_count(protocol):
    return len(run(protocol, transcript=True).transcript)


def is_exact(report):
    return (report.total == VECTORS[list(report.contributors)].sum(axis=0)).all()


def uploads_of(sender, transcript):
    return [m for m in transcript if (m.sender, m.phase) == (sender, "upload")]


def changing_upload(change):
    def hook(message, forward):
        if (message.sender, message.phase) == ("client 2", "upload"):
            message = dataclasses.replace(message, payload=change(message.payload))
        forward(message)

    return hook


@each_protocol
@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda p: b"", "too short"),
        (lambda p: p[:-1], "bytes where"),
        (lambda p: p + bytes(10**5), "bytes where"),
        (lambda p: b"\x63" + p[1:], "version 99"),
        (lambda p: p[:1] + b"\x09" + p[2:], "another phase"),
        (lambda p: p[:2] + bytes(14) + p[16:], "another session"),
        (lambda p: p[:16] + b"\x03" + p[17:], "another sender"),
        (lambda p: p[:24] + b"\xff" * 8 + p[32:], "bytes where"),
    ],
)
def test_a_bad_upload_drops_its_client_and_says_why(protocol, change, complaint):
    report = run(protocol, changing_upload(change))
    assert report.contributors == (0, 1, 3, 4)
    assert is_exact(report)
    error = report.refused[0]
    assert isinstance(error, sa.ProtocolError)
    assert (error.party, error.phase) == ("client 2", "upload")
    assert complaint in str(error)


@each_protocol
def test_an_upload_from_an_earlier_round_is_refused(protocol):
    old = uploads_of("client 2", run(protocol, transcript=True).transcript)[-1]
    report = run(protocol, changing_upload(lambda _: old.payload))
    assert report.contributors == (0, 1, 3, 4)
    assert "another session" in str(report.refused[0])


@each_protocol
def test_every_message_sent_twice_counts_once(protocol):
    def twice(message, forward):
        forward(message)
        forward(message)

    report = run(protocol, twice)
    assert len(report.contributors) == 5
    assert is_exact(report)
    assert report.refused
    assert all("replay" in str(error) for error in report.refused)


@each_protocol
def test_an_upload_that_comes_late_is_not_counted(protocol):
    held = []

    def delay(message, forward):
        if (message.sender, message.phase) == ("client 1", "upload"):
            held.append(message)
            return
        while held:
            forward(held.pop())
        forward(message)

    report = run(protocol, delay)
    assert report.contributors == (0, 2, 3, 4)
    assert is_exact(report)
    assert "out of turn" in str(report.refused[0])


def test_an_abort_names_the_refusal_behind_it():
    def truncate(message, forward):
        if message.sender == "server 1":
            message = dataclasses.replace(message, payload=message.payload[:-1])
        forward(message)

    with pytest.raises(sa.RoundAborted, match="server 1, release phase"):
        run(sa.Additive(), truncate)


@each_protocol
@seeded
@given(victim=st.integers(0, 49), data=st.data())
def test_one_misshapen_message_gives_the_exact_sum_or_an_abort(protocol, victim, data):
    count = iter(range(1000))

    def damage(message, forward):
        if next(count) == victim % message_count(protocol):
            payload = bytearray(message.payload)
            payload[data.draw(st.integers(0, 31))] ^= data.draw(st.integers(0, 255))
            cut = data.draw(st.sampled_from([0, 1, 4, 36, 68, 100]))
            extra = b"" if cut else data.draw(st.binary(max_size=70))
            payload = bytes(payload[: max(len(payload) - cut, 0)]) + extra
            message = dataclasses.replace(message, payload=payload)
        forward(message)

    try:
        report = run(protocol, damage)
    except sa.RoundAborted as error:
        assert error.report.refused
    else:
        assert is_exact(report)


@each_protocol
@seeded
@given(victim=st.integers(0, 49), seed=st.integers(0, 999), resize=st.integers(-2, 1))
def test_a_random_body_under_a_valid_header_crashes_no_decoder(
    protocol, victim, seed, resize
):
    count, hit = iter(range(1000)), []

    def forge(message, forward):
        if next(count) == victim % message_count(protocol):
            size = max(len(message.body) + resize * (1 + seed % 4), 0)
            body = np.random.default_rng(seed).bytes(size)
            payload = message.payload[:24] + size.to_bytes(8, "little") + body
            hit.append(size == len(message.body))
            message = dataclasses.replace(message, payload=payload)
        forward(message)

    try:
        report = run(protocol, forge)
    except (sa.RoundAborted, sa.ProtocolError):
        assert hit
    else:
        assert hit
        # A forged vector of the right size is just another input.
        assert hit == [True] or is_exact(report)


@settings(seeded, max_examples=300)
@given(st.integers(2, 2**64), st.integers(1, 70), st.integers(0, 99))
def test_whatever_unpacks_is_the_one_encoding_of_a_vector(modulus, size, seed):
    layout = sa.Additive().layout([Segment("x", (size,), modulus=modulus)], 3)
    generator = np.random.default_rng(seed)
    data = bytes(generator.integers(0, 256 >> seed % 8, layout.packed_size, np.uint8))
    try:
        vector = layout.unpack(memoryview(data))
    except ValueError as error:
        assert "padding" in str(error) or "outside the ring" in str(error)
    else:
        assert int(layout.decode(vector)[0].max()) < modulus
        assert b"".join(vector.pack()) == data


def test_the_format_changes_only_with_its_version():
    """Whoever changes the layout of a message must also raise ``wire.VERSION``."""
    widths = [1, 5, 12, 28, 38, 64]
    segments = [Segment("x", (n,), modulus=2**w) for w in widths for n in (2, 2**17)]
    segments += [Segment("bit", (), modulus=4), Segment("odd", (40_000,), modulus=1001)]
    round = Round(sa.Plaintext(), segments, range(8), 3)
    client = sa.Plaintext().client(round, "client 7")
    (message,) = client.upload(round.layout.expand(bytes(32)))
    assert wire.VERSION == 2
    assert message.payload[:2] + message.payload[16:24] == b"\2\0\7\0\0\0\0\0\0\x80"
    assert (
        hashlib.sha256(message.body).hexdigest()[:32]
        == "201e2bd8e67241a66d11a17661c64c6e"
    )


@pytest.mark.parametrize("size", [0, 5, 40 << 20])
def test_payloads_are_bytes_that_nothing_can_change_afterwards(size):
    kept = []

    def fill(arrays):
        for value, array in enumerate(arrays, 1):
            array[:] = value
        kept.append(arrays[0])

    payloads = wire.filled_bytes(2, size, fill)
    kept[0][:] = 9
    assert payloads == [b"\1" * size, b"\2" * size]
    assert {type(payload) for payload in payloads} == {bytes}
