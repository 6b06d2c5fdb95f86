import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import tff_secagg as sa
from tff_secagg.network import RoundSettings, Session

PROTOCOLS = [sa.Plaintext(), sa.Additive(), sa.Threshold(), sa.Pairwise(dropout=0.4)]


def run(clients, protocol, dropout, bits=8, **options):
    vectors = np.random.default_rng(0).integers(0, 2**bits, (clients, 5), np.uint64)
    report = sa.secure_sum(
        vectors, max_input=2**bits - 1, protocol=protocol, dropout=dropout, **options
    )
    expected = vectors[list(report.contributors)].astype(object).sum(axis=0)
    assert report.total.tolist() == expected.tolist()
    return report


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=repr)
@settings(derandomize=True, deadline=None, max_examples=80)
@given(clients=st.integers(3, 12), bits=st.integers(1, 64), data=st.data())
def test_any_schedule_gives_the_exact_sum_or_a_due_abort(protocol, clients, bits, data):
    phases = st.sampled_from(["start", *protocol.phases, "after_upload"])
    gone = data.draw(st.dictionaries(st.integers(0, clients - 1), phases))
    server_numbers = st.integers(0, protocol.servers - 1)
    lost = data.draw(st.just({}) | st.dictionaries(server_numbers, phases))
    late = ("after_upload", *protocol.closing_phases)
    expected = tuple(c for c in range(clients) if gone.get(c, late[0]) in late)
    enough = (
        len(expected) >= 3 and protocol.servers - len(lost) >= protocol.servers_needed
    )
    try:
        report = run(clients, protocol, sa.Dropout(clients=gone, servers=lost), bits)
    except sa.RoundAborted as error:
        assert not enough or (protocol == PROTOCOLS[3] and len(gone) > 0.4 * clients)
        assert ("Nothing was released" in str(error)) != error.may_be_known
        assert error.report.total is None
    else:
        assert enough
        assert report.contributors == expected


@settings(derandomize=True, deadline=None, max_examples=8)
@given(clients=st.integers(50, 70), data=st.data())
def test_a_sparse_graph_never_aborts_within_its_tolerance(clients, data):
    protocol, most = sa.Pairwise(), clients // 10
    phases = st.sampled_from(protocol.phases)
    names = st.integers(0, clients - 1)
    gone = data.draw(st.dictionaries(names, phases, min_size=most, max_size=most))
    assert protocol.neighbourhood(clients).neighbours < clients - 1
    report = run(clients, protocol, sa.Dropout(clients=gone))
    assert len(report.contributors) >= clients - most


@pytest.mark.parametrize(
    ("seed", "lost"), [(0, [1, 10]), (1, [8, 9]), (2, [3, 14]), (3, [0, 2, 14])]
)
def test_one_seed_gives_all_protocols_the_same_contributors(seed, lost):
    """The draws are pinned, as a stored run resumes with them."""
    sets = {run(16, p, sa.Dropout(0.25, seed=seed)).contributors for p in PROTOCOLS}
    assert sets == {tuple(sorted(set(range(16)) - set(lost)))}


def test_one_named_schedule_serves_all_protocols():
    dropout = sa.Dropout(clients={0: "share", 3: "upload", 5: "unmask", 6: "release"})
    for protocol in PROTOCOLS:
        assert run(10, protocol, dropout).contributors == (1, 2, 4, 5, 6, 7, 8, 9)


def fates(dropout, clients=4000, **options):
    session = Session(
        RoundSettings(sa.Additive(), min_clients=0, dropout=dropout),
        [],
        range(clients),
        **options,
    )
    group = session.group(range(clients))
    return [(group.present(c), group.upload(c, [])) for c in range(clients)]


def test_clients_vanish_before_during_and_after_the_upload():
    drawn = fates(sa.Dropout(0.4, seed=1))
    assert drawn.count((False, False)) == pytest.approx(800, abs=90)
    assert drawn.count((True, False)) == pytest.approx(400, abs=70)


def test_the_draw_follows_the_seed_and_the_call_and_spares_later_stages():
    dropout = sa.Dropout(0.5, seed=1)
    assert fates(dropout, 50, call=2) == fates(dropout, 50, call=2)
    assert fates(dropout, 50, call=2) != fates(dropout, 50, call=3)
    assert fates(dropout, 50) != fates(sa.Dropout(0.5, seed=2), 50)
    assert set(fates(dropout, 50, stage=1)) == {(True, True)}


def test_no_seed_picks_one_that_repeats_the_run():
    dropout = sa.Dropout(0.5, seed=None)
    assert fates(dropout, 200) != fates(sa.Dropout(0.5, seed=None), 200)
    assert fates(dropout, 200) == fates(sa.Dropout(0.5, seed=dropout.seed), 200)


def test_a_named_client_vanishes_only_in_its_stage():
    dropout = sa.Dropout(clients=[1], phase="start", stage=1)
    assert fates(dropout, 2, stage=0) == [(True, True), (True, True)]
    assert fates(dropout, 2, stage=1) == [(True, True), (False, False)]


def test_servers_vanish_at_random():
    outcomes = set()
    for seed in range(20):
        try:
            report = run(4, sa.Threshold(), sa.Dropout(server_rate=0.4, seed=seed))
            frame = report.traffic.to_dataframe()
            outcomes.add(
                len(frame.query("phase == 'release' and direction == 'sent'")) - 1
            )
        except sa.RoundAborted:
            outcomes.add("aborted")
    assert {3, 4, "aborted"} <= outcomes <= {3, 4, 5, "aborted"}


def test_an_abort_gives_the_counts_and_a_report():
    with pytest.raises(
        sa.RoundAborted, match=r"Only 2 of 10 clients .* is 3"
    ) as caught:
        run(10, sa.Additive(), sa.Dropout(clients=range(8)))
    assert caught.value.report.contributors == (8, 9)
    assert list(caught.value.report.traffic.by_phase) == ["upload"]


@pytest.mark.parametrize(("rate", "clients"), [(0.2, 20), (0.1, 100), (0.01, 10_000)])
def test_tolerance_is_the_binomial_quantile(rate, clients):
    most = round(sa.Dropout(rate).tolerance(clients) * clients)
    assert stats.binom.sf(most, clients, rate) < 1e-6
    assert stats.binom.sf(most - 1, clients, rate) >= 1e-6


def test_tolerance_refuses_a_huge_cohort():
    with pytest.raises(sa.InputError, match="clients must be a whole number from 0 to"):
        sa.Dropout(0.1).tolerance(10**12)


@pytest.mark.parametrize("rate", [0, 0.2, 0.9, 1])
def test_tolerance_always_suits_pairwise(rate):
    for clients in [*range(1, 60), 100, 1000]:
        protocol = sa.Pairwise(dropout=sa.Dropout(rate).tolerance(clients))
        assert protocol.neighbourhood(clients).threshold <= clients


@pytest.mark.parametrize(
    ("settings_", "complaint"),
    [
        ({"rate": 10}, "rate must be a fraction"),
        ({"rate": "0.1"}, "rate must be a fraction"),
        ({"seed": -1}, "seed"),
        ({"clients": range(10**12)}, "clients .* to 9999999"),
        ({"servers": {1000: "start"}}, "servers .* to 999"),
        ({"clients": 3}, "list of numbers"),
        ({"clients": ["alice"]}, "clients"),
        ({"clients": [4]}, "client 4, but this round has only 4"),
        ({"servers": [2]}, "server 2, but this round has only 2"),
        ({"clients": [1], "phase": "uplaod"}, "'uplaod'.* start, upload, after_upload"),
        ({"rate": 0.1, "phase": "start"}, "only to named"),
    ],
)
def test_bad_settings_are_named(settings_, complaint):
    with pytest.raises(sa.InputError, match=complaint):
        run(4, sa.Additive(), sa.Dropout(**settings_))
