import copy
import math

import numpy as np
import pytest
import scipy.stats
import tensorflow_federated as tff

import tff_secagg as sa

pytestmark = pytest.mark.slow


def track(process, cohorts):
    with sa.simulate(sa.Plaintext(), min_clients=0):
        state = process.initialize()
        estimates = []
        for norms in cohorts:
            state = process.next(state, list(np.asarray(norms, np.float32)))
            estimates.append(process.report(state))
    return np.array(estimates)


def test_is_an_estimation_process_without_leaks():
    quantile = sa.Quantile(0.5)
    assert isinstance(quantile, tff.templates.EstimationProcess)
    assert str(quantile.report.type_signature) == "(float32@SERVER -> float32@SERVER)"
    assert not sa.audit(quantile.next).leaks
    assert copy.deepcopy(quantile) == quantile


@pytest.mark.filterwarnings("ignore::tff_secagg.LeakWarning")
def test_agrees_with_tff(rng):
    cohorts = rng.lognormal(size=(25, 6))
    ours = sa.Quantile(0.7, initial=5, rate=0.5, multiplier=2, increment=1)
    stock = tff.aggregators.PrivateQuantileEstimationProcess.no_noise(
        5.0, 0.7, 0.5, multiplier=2.0, increment=1.0
    )
    np.testing.assert_allclose(track(ours, cohorts), track(stock, cohorts), rtol=1e-5)


@pytest.mark.parametrize("private", [{}, {"noise": 5, "expected_clients": 100}])
@pytest.mark.parametrize("target", [0.1, 0.5, 0.9])
def test_settles_near_the_true_quantile(rng, target, private):
    quantile = sa.Quantile(target, rate=1, **private)
    estimates = track(quantile, rng.lognormal(size=(40, 100)))
    reached = scipy.stats.norm.cdf(np.log(estimates[15:]).mean())
    assert reached == pytest.approx(target, abs=0.05)


@pytest.mark.parametrize(("target", "norm", "way"), [(0.9, 0, -1), (0.1, np.inf, 1)])
def test_heavy_noise_does_not_turn_the_estimate_away(target, norm, way):
    # Noise that was cut off at 0 and 1 would outweigh even a unanimous vote.
    quantile = sa.Quantile(target, rate=0.01, noise=0.4, expected_clients=1)
    drift = np.log(track(quantile, [[norm]] * 400)[-1]) / (400 * 0.01)
    assert 0 < way * drift < 0.2


def test_noise_has_the_stated_size():
    quantile = sa.Quantile(0.5, rate=0.1, noise=3, expected_clients=40)
    steps = np.diff(np.log(track(quantile, [[0, np.inf]] * 400)))
    assert np.std(steps) == pytest.approx(0.1 * 3 / 40, rel=0.2)


@pytest.mark.parametrize("private", [{}, {"noise": 1, "expected_clients": 10}])
def test_no_clients_leave_it_unchanged(private):
    assert track(sa.Quantile(0.8, initial=3, **private), [[], []]).tolist() == [3, 3]


def test_nan_does_not_vote():
    with_nan, without = (track(sa.Quantile(0.8), [[0, *n]]) for n in ([np.nan], []))
    assert with_nan == without == pytest.approx(math.exp(-0.04))


@pytest.mark.parametrize(("extreme", "rounds"), [(0, 200), (np.inf, 45)])
def test_recovers_from_extremes(extreme, rounds):
    quantile = sa.Quantile(0.5, rate=2 * math.log(10))
    estimates = track(quantile, [[extreme]] * rounds + [[5]] * 15)
    assert np.all(np.isfinite(estimates) & (estimates > 0))
    assert 0.5 <= estimates[-1] <= 50


@pytest.mark.parametrize(
    "bad",
    [
        {"target": 80},
        {"target": -0.1},
        {"target": math.nan},
        {"initial": 0},
        {"initial": math.inf},
        {"rate": -1},
        {"multiplier": 0},
        {"increment": -1},
        {"noise": math.nan},
        {"expected_clients": 0},
    ],
)
def test_bad_settings_fail_when_built(bad):
    with pytest.raises(sa.InputError, match=next(iter(bad))):
        sa.Quantile(**{"target": 0.5, **bad})
