"""Times worked out by hand. A header is 32 bytes, and so is a seed or a key."""

import json
import pickle

import numpy as np
import pytest
from scipy import stats

import tff_secagg as sa
from tff_secagg.cli import main
from tff_secagg.network import Network, Report, RoundSettings, Session
from tff_secagg.protocols import Cheat, Client, Protocol, Segment, Server, Verified

# Four clients' 68 values of at most 63 are summed in 8 bits: 100 bytes with a header.
VECTORS = np.arange(4 * 68).reshape(4, 68) % 64
SEGMENTS = [Segment("x", (68,), 63)]
LINKS = {
    "uplink": 100,
    "downlink": 200,
    "latency": 0.5,
    "compute": [1, 2, 3, 4],
    "server_link": 1000,
    "server_latency": 0.25,
}
PROTOCOLS = [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise(), Verified()]


def run(protocol, dropout=None, hooks=(), **conditions):
    options = {"protocol": protocol, "dropout": dropout, "hooks": hooks}
    report = sa.secure_sum(
        VECTORS, max_input=63, network=Network(**conditions), **options
    )
    assert (report.total == VECTORS[list(report.contributors)].sum(axis=0)).all()
    return report


class Chatty(Protocol):
    """The server greets each client, hears back and says goodbye, all in one phase."""

    setup_phases = ("greet",)

    class Guest(Client):
        def receive(self, message):
            greeted = not message.body
            return [self.message("server 0", "greet", bytes(18))] * greeted

        def upload(self, vector):
            return [self.message("server 0", "upload", vector)]

    class Host(Server):
        def begin(self, phase):
            return [self.message(f"client {c}", phase) for c in self.round.clients]

        def receive(self, message):
            return [self.message(message.sender, "greet", bytes(8))]

    def client(self, round, name):
        return self.Guest(round, name)

    def server(self, round, name):
        return self.Host(round, name)


@pytest.mark.parametrize(
    ("protocol", "phases"),
    [
        (sa.Plaintext(), {"upload": 4 + 0.5 + 1}),
        (sa.Additive(), {"upload": 4.5 + 1.64, "release": 0.5 + 0.033 + 0.1}),
        (
            # The prime above 4 × 63 is 257, so a share is 68 × 9 bits, or 77 bytes.
            sa.Threshold(3, 2),
            {
                "quorum": 0.5 + 6 * 0.032,
                "upload": 4.5 + 3 * 1.09,
                "agree": 0.25 + 3 * 0.033,
                "release": 0.5 + 3 * 0.033 + 3 * 0.109,
            },
        ),
        (
            # A roster entry is 68 bytes, a sealed pair of shares 100, and a share 36.
            sa.Pairwise(),
            {
                "advertise": 1 + 32 / 200 + (32 + 64) / 100,
                "share": 1 + (32 + 4 * 68) / 200 + (32 + 32 + 3 * 100) / 100,
                "deliver": 0.5 + (32 + 1 + 3 * 100) / 200,
                "upload": 4.5 + 1,
                "unmask": 1 + 32 / 200 + (32 + 4 * 36) / 100,
            },
        ),
        (Chatty(), {"greet": 1.5 + 0.16 + 0.5 + 0.2, "upload": 5.5}),
    ],
    ids=lambda value: repr(value)[:9],
)
def test_each_phase_takes_the_time_worked_out_by_hand(protocol, phases):
    report = run(protocol, **LINKS)
    assert report.simulated_by_phase == pytest.approx(phases)
    assert report.simulated_seconds == pytest.approx(sum(phases.values()))


def test_verified_takes_the_time_worked_out_by_hand():
    # 408 bits lie in 28 rows of 15 pairs. So each of three proofs has 30 + 63 elements,
    # and its answer has 30 + 2. Seeds and hashes come in twos and fours.
    upload = 2 * (32 + 128) + 8 * (408 + 3 * 93) + 64 + 128
    answer = 32 + 8 + 8 * 3 * 32 + 128
    assert run(Verified(), **LINKS).simulated_by_phase == pytest.approx(
        {
            "key": 0.5 + 0.064 + 0.032,
            "upload": 4.5 + upload / 100,
            "verify": 0.5 + 4 * (answer + 41) / 1000,
            "release": 0.5 + 0.033 + (32 + 8 * 68) / 1000,
        }
    )


def test_invited_clients_share_the_capacity_equally():
    report = run(sa.Plaintext(), uplink=[1000, 1000, 1000, 80], server_capacity=200)
    assert report.simulated_seconds == 100 / 50
    assert run(sa.Plaintext(), uplink=25, server_capacity=200).simulated_seconds == 4


def test_cryptography_has_its_stated_price():
    report = run(sa.Additive(), byte_seconds=1, client_slowdown=10)
    assert report.simulated_by_phase == {"upload": 10 * 2 * 68 + 4 * 68, "release": 0}
    report = run(sa.Pairwise(dropout=0.3), sa.Dropout(clients=[0]), agreement_seconds=1)
    assert list(report.simulated_by_phase.values()) == [2 + 8, 6, 0, 0, 3]
    report = run(Verified(), proof_seconds=1)
    assert list(report.simulated_by_phase.values()) == [0, 408, 4 * 408, 0]


@pytest.mark.parametrize("protocol", [*PROTOCOLS, Chatty()], ids=repr)
def test_a_client_that_misses_the_deadline_drops_out(protocol):
    report = run(protocol, compute=[1, 10, 10.001, 2], deadline=10)
    assert (report.late, report.absent, report.rejected) == ((2,), {2: "late"}, ())
    assert report.simulated_seconds == 10
    assert run(protocol, compute=3, deadline=10).simulated_seconds == 3


def test_a_client_is_late_in_the_phase_that_is_too_long_for_it():
    # Client 0 sends its keys in 2.4 s, but needs 9.1 s for its shares.
    report = run(sa.Pairwise(), uplink=[40, 400, 400, 400], deadline=3)
    assert report.absent == {0: "late"}
    assert list(report.simulated_by_phase.values()) == pytest.approx(
        [96 / 40, 3, 0, 100 / 400, (32 + 3 * 36) / 400]
    )


def test_a_client_that_is_late_after_its_upload_still_counts():
    class Farewell(Chatty):
        setup_phases, closing_phases = (), ("greet",)

    report = run(Farewell(), downlink=[1, 100, 100, 100], deadline=5)
    assert (report.late, report.absent, report.simulated_seconds) == ((0,), {}, 5)


@pytest.mark.parametrize("phase", ["start", "share", "deliver", "upload", "unmask"])
def test_servers_wait_once_for_a_client_that_vanished(phase):
    dropout = sa.Dropout(clients=[1], phase=phase)
    assert run(sa.Pairwise(), dropout, deadline=7).simulated_seconds == 7
    assert run(sa.Pairwise(), dropout).simulated_seconds == 0


def test_too_many_late_clients_abort_the_round():
    with pytest.raises(sa.RoundAborted, match="deadline cut off 2") as caught:
        run(sa.Additive(), compute=[1, 2, 3, 4], deadline=2)
    assert caught.value.report.simulated_seconds == 2


def start(protocol, network, segments=SEGMENTS, clients=range(4), ids=None, **options):
    settings = RoundSettings(protocol, 0, network=network, **options)
    return Session(settings, segments, clients, ids=ids)


def end(session, *groups):
    for group in groups:
        session.merge(pickle.loads(pickle.dumps(group.finish())))
    session.release()
    return session.report()


@pytest.mark.parametrize("segments", [SEGMENTS, []])
def test_broadcasts_retrieval_and_plain_values_count_and_stages_add_up(segments):
    session = start(sa.Additive(), Network(**LINKS), segments, [3])
    group = session.group([3])
    group.download(3, "broadcast", bytes(400))
    assert group.retrieve(3, [b"a" * 8, b"b" * 8], [1]) == [b"b" * 8]
    group.send_plain(3, "plain", bytes(50))
    assert group.upload(3, [VECTORS[3]] * len(segments))
    report = end(session, group)
    retrieval = 0.5 + 2 * 33 / 100 + 0.5 + 2 * 64 / 200
    shares = (64 + 32 + 51) / 100 * len(segments)  # A lone client needs 6 bits.
    seconds = 0.5 + 2 + retrieval + 4 + 0.5 + 0.5 + shares
    assert report.simulated_by_phase["upload"] == pytest.approx(seconds)
    twice = Report._combine([report, report])
    assert twice.simulated_seconds == pytest.approx(2 * report.simulated_seconds)


def test_a_client_can_be_late_without_a_secure_sum():
    network = Network(downlink=[1, 100, 100, 100], compute=[0, 9, 0, 0], deadline=5)
    session = start(sa.Additive(), network, [])
    group = session.group(range(4))
    arrived = [group.download(c, "broadcast", bytes(10)) is not None for c in range(4)]
    assert arrived == [group.present(c) for c in range(4)] == [False, True, True, True]
    assert [group.upload(c, []) for c in range(4)] == [False, False, True, True]
    assert end(session, group).absent == {0: "late", 1: "late"}


@pytest.mark.parametrize("protocol", [sa.Pairwise(dropout=0.6), Verified()], ids=repr)
def test_the_split_into_batches_changes_nothing(protocol):
    network, results = Network.preset("phones", deadline=7, server_capacity=1e5), []
    for parts in [range(12)], [[11, 2, 5], [9], [0, 1, 3, 4, 6, 7, 8, 10]]:
        session = start(protocol, network, clients=range(12))
        groups = [pickle.loads(pickle.dumps(session.group(part))) for part in parts]
        for group, part in zip(groups, parts, strict=True):
            for client in part:
                group.upload(client, [VECTORS[0]])
        report = end(session, *groups)
        results.append((report.late, report.contributors, report.simulated_by_phase))
    assert results[0] == results[1]
    assert 0 < len(report.late) < 12


def test_a_draw_depends_on_the_seed_and_the_id_alone():
    network = Network(uplink=stats.uniform(1, 1), compute=stats.uniform(1, 1))
    links = network._links(range(2000))
    assert stats.kstest(links.compute, stats.uniform(1, 1).cdf).pvalue > 0.001
    assert abs(np.corrcoef(links.uplink, links.compute)[0, 1]) < 0.1
    again = network._links([0, 2], ids=np.array([1500, 9, 7]))
    assert again.compute.tolist() == links.compute[[1500, 7]].tolist()
    other = Network(compute=network.compute, seed=1)
    assert other._links([7]).compute != links.compute[7]
    assert repr(other) == "Network(compute=uniform(1, 1), seed=1)"


def test_the_report_says_why_each_client_did_not_count():
    def lose(message, forward):
        if message.sender != "client 3":
            forward(message)

    ids = list("edcba")
    network = Network(compute=dict.fromkeys(ids, 1) | {"d": 9}, deadline=5)
    dropout = sa.Dropout(dict.fromkeys(ids, 0) | {"e": 1})
    protocol, options = sa.Plaintext(verify=True), {"dropout": dropout, "hooks": [lose]}
    session = start(protocol, network, SEGMENTS, range(5), ids, **options)
    group = session.group(range(5))
    for client in filter(group.present, range(5)):
        group.upload(client, [VECTORS[0]], Cheat.PROOF if client == 2 else None)
    report = end(session, group)
    assert report.absent == {0: "dropped", 1: "late", 2: "rejected", 3: "lost"}
    assert Report._combine([report, run(protocol)]).absent == report.absent


def test_rates_by_client_use_the_draws_of_a_plain_rate():
    def absent(rate):
        options = {"protocol": sa.Plaintext(), "dropout": sa.Dropout(rate)}
        return set(sa.secure_sum([1] * 60, max_input=1, **options).absent)

    assert absent(np.array([0.5, 0] * 30)) == {c for c in absent(0.5) if c % 2 == 0}
    assert sa.Dropout({"a": 0.1, "b": 0}).tolerance(100) == sa.Dropout(0.1).tolerance(
        100
    )
    with pytest.raises(sa.InputError, match="rate has 2 entries"):
        absent([0.1, 0.2])
    with pytest.raises(sa.InputError, match="Each rate must be a fraction"):
        sa.Dropout([2])


@pytest.mark.parametrize(
    ("conditions", "complaint"),
    [
        ({"uplink": 0}, "uplink must be above 0"),
        ({"uplink": "fast"}, "uplink must be a number"),
        ({"latency": [1, -1]}, "Each latency must be from 0"),
        ({"compute": float("inf")}, "finite"),
        ({"deadline": 0}, "deadline must be above 0"),
        ({"compute": stats.norm(5)}, r"never be negative, unlike norm\(5\)"),
        ({"compute": stats.expon}, "frozen"),
        ({"uplink": stats.bernoulli(0.01)}, "Each draw of uplink"),
        ({"compute": [1, 2]}, "compute has 2 entries"),
        ({"compute": {"a": 1}}, "no entry for the client 0"),
    ],
)
def test_bad_conditions_are_named(conditions, complaint):
    with pytest.raises(sa.InputError, match=complaint):
        run(sa.Plaintext(), **conditions)


def test_without_a_network_there_is_no_time():
    report = sa.secure_sum(VECTORS, max_input=63)
    assert (report.simulated_seconds, report.late) == (None, ())
    with pytest.raises(sa.InputError, match="no timeline"):
        report.plot_timeline()
    with pytest.raises(sa.InputError, match="network must be a Network"):
        sa.secure_sum(VECTORS, max_input=63, network="phones")


def test_the_timeline_shows_each_client_up_to_the_deadline():
    report = run(sa.Plaintext(), **LINKS, deadline=5)
    axes = report.plot_timeline().axes[1]
    uploads = [
        path.vertices[:2, 0].tolist() for path in axes.collections[2].get_paths()
    ]
    assert uploads == [[1, 2.5], [2, 3.5], [3, 4.5], [4, 5]]
    assert axes.lines[0].get_xydata().tolist() == [[5, 3]]


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
def test_the_cost_command_predicts_the_clock(capsys, protocol):
    size = f"--clients 4 --parameters 68 --bits 6 --protocol {type(protocol).__name__}"
    assert main(f"cost {size} --json --network phones,seed=3,uplink=1e3".split()) == 0
    (row,) = json.loads(capsys.readouterr().out)
    network = Network.preset("phones", seed=3, uplink=1e3)
    report = sa.secure_sum(VECTORS, max_input=63, protocol=protocol, network=network)
    assert row["simulated_seconds"] == pytest.approx(
        report.simulated_seconds, rel=1e-12
    )


@pytest.mark.parametrize("text", ["moon", "uplink=x", "uplink=0", "seed=1,seed=2", ""])
def test_a_bad_network_flag_is_named(capsys, text):
    assert main(["cost", "--clients", "4", "--parameters", "4", "--network", text]) == 1
    assert "--network" in capsys.readouterr().err
