"""Traffic, transcripts and hooks."""

import dataclasses
import logging
import tracemalloc
from collections import Counter

import numpy as np
import pytest

import tff_secagg as sa
from tff_secagg.network import Report, RoundSettings, Session
from tff_secagg.protocols import Segment

VECTORS = np.arange(600, dtype=np.int16).reshape(6, 100)


def run(**options):
    return sa.secure_sum(VECTORS, max_input=1000, **options)


@pytest.mark.parametrize(
    "protocol", [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise()], ids=repr
)
def test_traffic_is_the_size_of_the_messages_in_the_transcript(protocol):
    dropout = sa.Dropout(clients={1: "start", 5: "upload"})
    report = run(protocol=protocol, dropout=dropout, transcript=True)
    sent, received, phases, cells = Counter(), Counter(), Counter(), Counter()
    for m in report.transcript:
        sent[m.sender] += len(m.payload)
        received[m.recipient] += len(m.payload)
        phases[m.phase] += len(m.payload)
        cells[m.sender, m.phase, "sent"] += len(m.payload)
        cells[m.recipient, m.phase, "received"] += len(m.payload)
    traffic = report.traffic
    assert traffic.uploaded == tuple(sent[f"client {i}"] for i in range(6))
    assert traffic.downloaded == tuple(received[f"client {i}"] for i in range(6))
    assert traffic.uploaded[1] == 0
    assert (Counter(traffic.sent), Counter(traffic.received)) == (sent, received)
    assert list(traffic.by_phase.items()) == list(phases.items())
    assert traffic.total == sent.total()
    assert traffic.expansion == traffic.uploaded[0] / 200
    frame = traffic.to_dataframe().set_index(["party", "phase", "direction"])
    assert frame["bytes"].to_dict() == cells


def stage(name, number):
    segments = [Segment(name, (16,), 255, clear_bytes=4)]
    session = Session(
        RoundSettings(sa.Additive(), min_clients=3, transcript=True),
        segments,
        range(4),
        stage=number,
    )
    group = session.group(range(4))
    for client in range(4):
        group.download(client, "broadcast", bytes(40))
        group.upload(client, [np.full(16, number)])
    session.merge(group.finish())
    session.release()
    return session.report()


def test_stages_combine_and_names_are_escaped():
    report = Report._combine([stage("<b>mean</b>", 0), stage("variance", 1)])
    traffic = report.traffic._with_tensors([("model", "download", 10, 40)])
    assert traffic.uploaded == (2 * (32 + 20 + 32 + 32),) * 4
    assert traffic.downloaded == (80,) * 4
    assert traffic.tensors == (
        ("model", "download", 10, 40, 40),
        ("<b>mean</b>", "upload", 16, 20, 64),
        ("variance", "upload", 16, 20, 64),
    )
    shares = [report.transcript.vectors(f"server {i}", "variance")[3] for i in (0, 1)]
    assert (sum(shares) % report.transcript.modulus("variance") == 1).all()
    report = dataclasses.replace(report, plain_aggregations=("<b>mean</b>",))
    for table in traffic, report:
        assert "<b>mean</b>" in str(table)
        assert "&lt;b&gt;mean" in table._repr_html_()
        assert "<b>" not in table._repr_html_()


def test_a_view_holds_only_what_the_coalition_handled():
    assert run().transcript is None
    transcript = run(protocol=sa.Additive(3), transcript=True).transcript
    assert transcript.parties[-4:] == ("client 5", "server 0", "server 1", "server 2")
    assert [m.recipient for m in transcript.view("client 1")] == [
        "server 1",
        "server 2",
        "server 0",
    ]
    assert len(transcript.view("server 1", "server 2")) == 2 * (6 + 2)
    assert "<td>clients</td><td>server 2</td><td>6</td>" in transcript._repr_html_()
    with pytest.raises(sa.InputError, match=r"'leader' has no message.*server 0"):
        transcript.view("leader")
    with pytest.raises(sa.InputError, match="There are: 'vector'"):
        transcript.vectors(tensor="kernel")
    with pytest.raises(sa.InputError, match="Uploads go to"):
        transcript.vectors("client 1")


def test_plaintext_shows_the_inputs():
    seen = run(protocol=sa.Plaintext(), transcript=True).transcript.vectors()
    assert np.array_equal(list(seen.values()), VECTORS)


def test_hooks_nest_in_order():
    calls = []

    def named(name):
        def hook(message, forward):
            calls.append(f"{name} in")
            forward(message)
            calls.append(f"{name} out")

        return hook

    run(protocol=sa.Plaintext(), hooks=[named("a"), named("b")])
    assert calls == ["a in", "b in", "b out", "a out"] * 6


def test_a_dropped_message_is_sent_but_never_received():
    def lose(message, forward):
        if message.sender != "client 0":
            forward(message)

    report = run(protocol=sa.Plaintext(), hooks=[lose], transcript=True)
    size = report.traffic.uploaded[1]
    assert report.traffic.uploaded[0] == size
    assert report.traffic.received["server 0"] == 5 * size
    assert "client 0" not in report.transcript.parties


def test_a_hook_that_forwards_no_message_is_told_so():
    with pytest.raises(sa.InputError, match="must forward a Message"):
        run(hooks=[lambda message, forward: forward(message.payload)])


def test_a_hook_that_returns_the_message_instead_is_told_so():
    with pytest.raises(sa.InputError, match=r"call forward\(message\)"):
        run(hooks=[lambda message, forward: message])


def test_sizes_and_tables_can_be_logged(caplog):
    with caplog.at_level(logging.INFO, "tff_secagg.traffic"):
        report = run(hooks=[sa.log_sizes])
        report.traffic.log()
    assert caplog.messages[0] == "client 0 -> server 1, upload: 64 bytes"
    assert caplog.messages[-1] == str(report.traffic)
    assert f"{report.traffic.total:,}" in caplog.messages[-1]


def test_a_report_keeps_a_few_bytes_a_client():
    session = Session(RoundSettings(sa.Plaintext(), min_clients=0), [], range(10000))
    group = session.group(range(10_000))
    for client in range(10_000):
        group.download(client, "broadcast", bytes(1000))
        group.upload(client, [])
    session.merge(group.finish())
    session.report()
    tracemalloc.start()
    report = session.report()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(report.contributors) == 10_000
    assert kept < 12 * 10_000
