"""`verified_mean` against NumPy, and against clients that cheat."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow_federated as tff

import tff_secagg as sa
from tff_secagg.network import ClientGroup
from tff_secagg.protocols.parties import Cheat

pytestmark = pytest.mark.slow

VALUE = tff.to_type([(np.float32, [40]), (np.float32, [3, 20])])
CLIENTS, CLIP, MAX_WEIGHT = 8, 2.0, 10
FLAT = np.random.default_rng(0).normal(size=(CLIENTS, 100)).astype(np.float32)
FLAT *= np.float32([0.05, 0.1, 0.1, 0.15, 0.3, 1, 5, 1e6])[:, None]
WEIGHTS = np.float32([1, 2, 3, 4, 5, 6, 10, 50])
CLIPPED = FLAT * np.minimum(1, CLIP / np.linalg.norm(FLAT, axis=1))[:, None]
CHECKING = [sa.Verified(), sa.Plaintext(verify=True)]
TRUSTING = [sa.Additive(), sa.Threshold(), sa.Pairwise(), sa.Plaintext()]
FACTORIES = {
    "verified": lambda: sa.verified_mean(clip=CLIP, max_weight=MAX_WEIGHT),
    "secure": lambda: sa.robust_mean(zero=None, clip=CLIP, max_weight=MAX_WEIGHT),
}


@functools.cache
def process(name):
    return FACTORIES[name]().create(VALUE, np.float32)


def run(name, protocol, attack=None, flat=FLAT, weights=WEIGHTS, **settings):
    values = [[row[:40], row[40:].reshape(3, 20)] for row in flat]
    with sa.simulate(protocol, attack=attack, strict=True, **settings) as simulation:
        output = process(name).next(process(name).initialize(), values, weights)
    mean = np.concatenate([part.ravel() for part in output.result])
    return mean, simulation.rounds[-1], output.measurements


def expected(rows=CLIPPED, weights=WEIGHTS, without=()):
    weights = np.minimum(weights, MAX_WEIGHT)
    weights[list(without)] = 0
    return np.average(rows, axis=0, weights=weights)


def with_row(at, row):
    rows = CLIPPED.copy()
    rows[at] = row
    return rows


def test_every_protocol_gives_the_clipped_mean_bit_for_bit():
    means = [run("verified", protocol)[0] for protocol in CHECKING + TRUSTING]
    np.testing.assert_allclose(means[0], expected(), atol=1e-6)
    assert all((mean == means[0]).all() for mean in means)


def test_honest_clients_at_the_edge_are_never_rejected():
    rng = np.random.default_rng(1)
    flat = rng.normal(size=(300, 100)) * (rng.random((300, 100)) < rng.random((300, 1)))
    flat[:, 0] = 1
    flat *= (CLIP / np.linalg.norm(flat, axis=1))[:, None]
    flat[:5] = 0
    flat[:5, 0] = CLIP, 3e38, np.nan, np.inf, 1e-40
    weights = rng.choice([0, 1e-9, 0.3, 10, 1e30, -1, np.nan], 300)
    with np.errstate(invalid="ignore"):
        _, report, counts = run("verified", CHECKING[1], None, flat, weights)
    assert report.rejected == ()
    assert counts["invalid_weight_count"] == np.sum(~(weights >= 0))
    assert counts["small_weight_count"] > 0


@pytest.mark.parametrize("protocol", CHECKING, ids=repr)
@pytest.mark.parametrize(
    "how",
    [
        {"scale": -100},
        {"scale": 1.001},
        {"scale": 1e30},
        {"noise": 1.0},
        {"update": lambda arrays: [array + 1 for array in arrays]},
        {"weight": 11},
        {"forge": "shares"},
        {"forge": "proof"},
    ],
    ids=lambda how: "-".join(
        f"{k}" if callable(v) else f"{k}={v}" for k, v in how.items()
    ),
)
def test_a_cheater_outside_the_bound_is_left_out(protocol, how):
    mean, report, _ = run("verified", protocol, sa.Attack(clients=[5], **how))
    assert report.rejected == report.attackers == (5,)
    np.testing.assert_allclose(mean, expected(without=[5]), atol=1e-6)


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(
    ("name", "protocol"), [("verified", sa.Verified()), ("secure", sa.Additive())]
)
def test_a_cheater_just_inside_the_bound_counts(name, protocol, optimize):
    attack = sa.Attack(clients=[0], scale=-1, within_bound=True, weight=MAX_WEIGHT)
    mean, report, _ = run(name, protocol, attack, optimize=optimize)
    sent = -FLAT[0] * CLIP * (1 - 2**-10) / np.linalg.norm(FLAT[0])
    claimed = np.concatenate([[MAX_WEIGHT], WEIGHTS[1:]])
    assert (report.rejected, report.attackers) == ((), (0,))
    np.testing.assert_allclose(mean, expected(with_row(0, sent), claimed), atol=1e-6)


@pytest.mark.parametrize("protocol", TRUSTING, ids=repr)
@pytest.mark.parametrize("name", FACTORIES)
def test_without_proofs_an_attack_acts_after_clipping(name, protocol):
    mean, report, _ = run(name, protocol, sa.Attack(clients=[5], scale=-20))
    assert report.rejected == ()
    np.testing.assert_allclose(mean, expected(with_row(5, -20 * CLIPPED[5])), atol=1e-5)


def test_rejected_clients_do_not_count_towards_the_minimum():
    with pytest.raises(sa.RoundAborted) as caught:
        run("verified", sa.Verified(), sa.Attack(fraction=0.75, scale=1000))
    assert len(caught.value.report.rejected) == 6


def test_a_false_count_cannot_shift_the_mean():
    """The offset is removed once for each contributor, not for each claimed one."""

    class Miscounting(sa.Plaintext):
        def layout(self, segments, clients):
            layout = super().layout(segments, clients)
            encode = layout.encode
            layout.encode = lambda client, values: encode(
                client,
                [v * (s.largest > 1) for v, s in zip(values, segments, strict=True)],
            )
            return layout

    mean, _, counts = run("verified", Miscounting())
    assert counts["client_count"] == 0
    np.testing.assert_allclose(mean, expected(), atol=1e-6)


@pytest.mark.parametrize(
    ("liars", "max_clip", "last"),
    [(0.3, None, (0.5, 2)), (0.6, None, (10, 10)), (0.6, 3, (3, 3))],
)
def test_lying_voters_cannot_inflate_the_norm_without_end(liars, max_clip, last):
    clip = sa.Quantile(0.5, rate=2.0)
    factory = sa.verified_mean(clip=clip, weighted=False, max_clip=max_clip)
    adaptive = factory.create(np.float32)
    with sa.simulate(CHECKING[1], attack=sa.Attack(fraction=liars, vote="above")):
        state = adaptive.initialize()
        for _ in range(25):
            output = adaptive.next(state, np.linspace(0.5, 1.5, 10))
            state = output.state
    assert last[0] <= output.measurements["clipping_norm"] <= last[1]


def test_private_mean_has_its_sensitivity_enforced():
    private = sa.private_mean(0.0, CLIENTS, clip=CLIP).create(
        tff.TensorType(np.float32, [100])
    )
    for protocol in CHECKING:
        with sa.simulate(
            protocol, attack=sa.Attack(clients=[7], scale=1.01)
        ) as simulation:
            mean = private.next(private.initialize(), FLAT).result
        assert simulation.rounds[-1].rejected == (7,)
        np.testing.assert_allclose(mean, CLIPPED[:7].sum(axis=0) / CLIENTS, atol=1e-6)


def test_what_cannot_be_proven_is_refused_before_a_client_runs():
    class Untouchable:
        def __len__(self):
            return 3

        def __getitem__(self, client):
            raise AssertionError

    vector = tff.TensorType(np.float32, [5000])
    one = sa.verified_mean(clip=1.0, weighted=False).create(vector)
    trusting = sa.robust_mean(weighted=False).create(vector)

    @tff.federated_computation(tff.FederatedType(vector, tff.CLIENTS))
    def twice(values):
        return [one.next(one.initialize(), values).result for _ in range(2)]

    with sa.simulate(sa.Verified()):
        with pytest.raises(sa.InputError, match="only one norm bound"):
            twice(Untouchable())
        with pytest.raises(sa.InputError, match="verified_mean"):
            trusting.next(trusting.initialize(), Untouchable())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip": 1.0}, "needs max_weight"),
        ({"clip": 1.0, "weighted": False, "max_weight": 3}, "takes none"),
        ({"clip": None, "weighted": False}, "finite number"),
        ({"clip": 1.0, "weighted": False, "max_clip": 2}, "only when"),
        ({"clip": sa.Quantile(0.5), "weighted": False, "max_clip": 0.5}, "max_clip"),
    ],
)
def test_settings_are_checked(settings, message):
    with pytest.raises(sa.InputError, match=message):
        sa.verified_mean(**settings)


def test_integers_are_refused():
    with pytest.raises(sa.InputError, match="floats only"):
        sa.verified_mean(clip=1.0, weighted=False).create(np.int32)


@pytest.fixture
def forging(monkeypatch):
    """Lets some clients upload what a function makes of their segments and integers."""

    def install(cheaters, forge):
        upload = ClientGroup.upload

        def forged(group, client, values, cheat=None):
            if client not in cheaters:
                return upload(group, client, values, cheat)
            pairs = zip(group._round.layout.segments, values, strict=True)
            values = [np.full(v.shape, forge(s, v), np.int64) for s, v in pairs]
            return upload(group, client, values, Cheat.VALUES)

        monkeypatch.setattr(ClientGroup, "upload", forged)

    return install


MEDIAN = sa.Quantile(0.5, initial=1.0, rate=1.0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    "factory",
    [
        sa.verified_mean(clip=MEDIAN, weighted=False),
        sa.private_mean(0.0, 10, clip=MEDIAN),
    ],
    ids=["verified", "private"],
)
def test_no_ballot_in_range_counts_for_more_than_one_vote(factory, seed, forging):
    """Four of ten send each corner of the ranges of the ballot's two numbers."""
    corner = itertools.cycle([seed // 2, seed % 2])
    forging(range(4), lambda s, v: next(corner) * s.largest if "norm" in s.name else v)
    adaptive = created(factory)
    with sa.simulate(CHECKING[1]) as simulation:
        state = adaptive.initialize()
        for _ in range(25):
            output = adaptive.next(state, [1.0] * 10)
            state = output.state
    assert simulation.rounds[-1].rejected == ()
    assert (
        sum(
            "norm" in row.name and row.direction == "upload"
            for row in simulation.rounds[-1].traffic.tensors
        )
        == 2
    )
    assert 0.3 < output.measurements["clipping_norm"] < 3


@functools.cache
def created(factory):
    return factory.create(np.float32)


def test_a_metrics_bound_binds(forging):
    forging([0], lambda segment, flag: segment.largest if segment.largest > 1 else flag)
    metrics = sa.secure_metrics(1.0)({"loss": lambda x: x})
    run = tff.federated_computation(
        lambda x: metrics(x), tff.FederatedType({"loss": np.float32}, tff.CLIENTS)
    )
    with sa.simulate(sa.Verified()):
        assert run([{"loss": 0.0}] * 4)["loss"] == pytest.approx(1.0)


def test_a_cheater_cannot_overflow_a_narrow_mean(forging):
    forging([0], lambda segment, _: segment.largest)
    narrow = sa.verified_mean(clip=1e6, weighted=False).create(np.float16)
    with sa.simulate(sa.Verified()):
        assert narrow.next(narrow.initialize(), [0.0] * 4).result == 65504


def test_a_bound_is_proven_whole_or_refused():
    mean, values = process("verified"), tff.FederatedType(VALUE, tff.CLIENTS)
    weights = tff.FederatedType(np.float32, tff.CLIENTS)
    private = sa.private_mean(0.0, 4, clip=CLIP).create(VALUE)
    form = tff.backends.mapreduce.get_map_reduce_form_for_computation(
        tff.federated_computation(
            lambda state, x: (state, private.next(state, x).result),
            private.state_type,
            values,
        )
    )
    merged = tff.backends.mapreduce.get_computation_for_map_reduce_form(form)

    @tff.federated_computation(values, weights)
    def weight_beside_another_mean(x, w):
        total = mean.next(mean.initialize(), x, w).measurements.total_weight
        return total, private.next(private.initialize(), x).result

    @tff.federated_computation(values)
    def merged_beside_whole(x):
        state = private.initialize()
        return merged(state, x), private.next(state, x).result

    given = [[row[:40], row[40:].reshape(3, 20)] for row in FLAT[4:]]
    with sa.simulate(sa.Verified()):
        assert weight_beside_another_mean(given, [5.0] * 4)[0] == pytest.approx(20)
        with pytest.raises(sa.InputError, match="graphs were merged"):
            merged_beside_whole(given)
