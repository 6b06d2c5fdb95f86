import bisect
import itertools
import math

import dp_accounting
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

from tff_secagg.accounting import costs, toeplitz
from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Correlated, Gaussian, Skellam
from tff_secagg.accounting.epsilon import epsilon, gaussian_epsilon, renyi_epsilon
from tff_secagg.errors import InputError


@pytest.mark.parametrize(
    ("noise", "rounds", "rate", "delta", "tight"),
    [
        (1, 1, None, 1e-5, 4.3772),
        (5, 100, None, 1e-5, 9.9973),
        (37.306, 100, None, 1e-5, 1.0),
        (1, 100, 0.1, 1e-5, 7.0466),
        (1, 2000, 0.001, 1e-6, 0.2523),
    ],
)
def test_reference_values(noise, rounds, rate, delta, tight):
    found = epsilon({(Gaussian(noise),): rounds}, delta, rate)
    assert found == pytest.approx(tight, rel=1e-3)


@pytest.mark.parametrize("rate", [1, 0.3, 0.01])
@pytest.mark.parametrize("noise", [0.3, 1, 20])
def test_one_round_is_never_below_the_integral_that_defines_delta(noise, rate):
    def delta(at):
        # The density with the client passes e^ε times that without it from here on.
        start = noise**2 * math.log((math.exp(at) - 1 + rate) / rate) + 0.5
        tail = scipy.stats.norm(scale=noise).sf
        return rate * tail(start - 1) + (1 - rate - math.exp(at)) * tail(start)

    found = epsilon({(Gaussian(noise),): 1}, 1e-6, rate)
    assert delta(found) <= 1e-6 < delta(found * 0.999)


def test_extremes_give_numbers():
    assert 0 <= epsilon({(Gaussian(100),): 100}, 1e-9, 1e-6) < 1e-4
    assert 0 < epsilon({(Gaussian(100),): 100}, 1e-13, 1e-6) < 1
    assert epsilon({(Gaussian(0),): 1}, 1e-5, 0.1) == math.inf
    assert epsilon({(Gaussian(1),): 5}, 1e-5, 0) == 0
    assert 5e5 < epsilon({(Gaussian(1e-3),): 1}, 1e-5) < 5.1e5


def test_a_whole_multiplier_drops_nothing():
    def spent(multiplier):
        query = costs.of_event(dp_accounting.GaussianDpEvent(multiplier))
        return epsilon({(*query, Gaussian(0.6)): 100}, 1e-5, 0.1)

    assert 23.2 > spent(10) == spent(10.0) > epsilon({(Gaussian(0.6),): 100}, 1e-5, 0.1)


def exact_renyi_epsilon(rate, rounds, delta):
    """For sampled Gaussian noise with a multiplier of 1, by integration."""
    orders, x = np.arange(1.1, 11, 0.1), np.linspace(-30, 30, 60_001)
    ratio = 1 - rate + rate * np.exp(x - 0.5)
    moments = [np.trapezoid(scipy.stats.norm.pdf(x) * ratio**a, x) for a in orders]
    divergences = rounds * np.log(moments) / (orders - 1)
    slack = np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1)
    return min(divergences + slack)


def test_a_divergence_rounded_below_zero_is_no_perfect_privacy():
    spent, rounds = (Gaussian(1e3),), 10**15
    found = epsilon({spent: rounds}, 1e-5, 1e-7)
    assert found >= gaussian_epsilon(1e-7 * 1e-3 * rounds**0.5, 1e-5) > 0


def test_very_many_sampled_rounds_take_the_renyi_bound():
    rate, rounds = 1e-3, 10**9
    # So many small steps add up to nearly a Gaussian mechanism.
    nearly = gaussian_epsilon(rate * (rounds * np.expm1(1 / 30**2)) ** 0.5, 1e-5)
    assert nearly < epsilon({(Gaussian(30.0),): rounds}, 1e-5, rate) < 1.1 * nearly


@pytest.mark.parametrize(
    ("rounds", "separation", "most"), [(1, 1, 1), (7, 2, 9), (50, 7, 3), (9, 10**12, 2)]
)
def test_the_heaviest_client_is_the_sum_of_its_columns(rounds, separation, most):
    first = toeplitz._coefficients(toeplitz.PUBLISHED, rounds)
    matrix = scipy.linalg.toeplitz(first, np.zeros(rounds))
    expected = matrix[:, ::separation][:, :most].sum(axis=1)
    found = toeplitz._heaviest(toeplitz.PUBLISHED, rounds, separation, most)
    np.testing.assert_allclose(found, expected, rtol=1e-12)


def test_other_events_keep_their_renyi_bound_and_their_spelling():
    event = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(1.0))
    spent = costs.of_event(event)
    # At a fractional order the divergence is an alternating series, whose exact sum
    # gives 7.8993. dp-accounting adds the terms' magnitudes, which bounds it above.
    assert exact_renyi_epsilon(0.1, 100, 1e-5) == pytest.approx(7.8993, rel=1e-4)
    assert epsilon({spent: 100}, 1e-5) == pytest.approx(7.90385, rel=1e-5)
    everything = (*spent, Skellam(2.0), Correlated(1.0, *toeplitz.PUBLISHED, 3, 4))
    assert costs.from_text(costs.to_text(everything)) == everything
    assert renyi_epsilon({(Gaussian(1),): 1}, 1e-5) == pytest.approx(4.7285, rel=1e-4)


@pytest.mark.parametrize(
    ("rounds", "apart", "most", "noise", "delta", "rho", "expected"),
    [
        (100, 50, 2, 1, 1e-5, 3.17226586, 13.3327),
        (2000, 400, 5, 7.379, 1e-10, 0.194627, 3.9264),
    ],
)
def test_published_buffers(rounds, apart, most, noise, delta, rho, expected):
    cost = Correlated(noise, *toeplitz.PUBLISHED, apart, most)
    squared = toeplitz.squared_sensitivity(cost, rounds)
    assert squared / noise**2 / 2 == pytest.approx(rho, rel=1e-5)
    assert epsilon({(cost,): rounds}, delta) == pytest.approx(expected, rel=1e-4)


def matrix(buffers, rounds):
    column = [
        sum(w * t**i for t, w in zip(*buffers, strict=True)) for i in range(rounds - 1)
    ]
    return scipy.linalg.toeplitz([1, *column], np.zeros(rounds))


@pytest.mark.parametrize(("apart", "most"), [(1, 9), (2, 3), (3, 2), (4, 5)])
def test_no_allowed_pattern_passes_the_sensitivity(apart, most):
    cost = Correlated(1, *toeplitz.PUBLISHED, apart, most)
    images = [
        matrix(toeplitz.PUBLISHED, 9)[:, list(joined)].sum(1)
        for count in range(1, most + 1)
        for joined in itertools.combinations(range(9), count)
        if (np.diff(joined) >= apart).all()
    ]
    whole = toeplitz.squared_sensitivity(cost, 9)
    assert whole == pytest.approx(max(image @ image for image in images))
    assert toeplitz.squared_sensitivity(cost, 9, lost=2) == pytest.approx(
        whole + 2 * np.max(images) ** 2, rel=0.02
    )
    assert (
        toeplitz.squared_sensitivity(cost, 9, 2)
        >= whole + 2 * np.max(images) ** 2 - 1e-9
    )


@pytest.mark.parametrize("run", [(100, 1, 100), (60, 10, 6), (1, 1, 1), (2000, 400, 5)])
def test_fitted_buffers_do_as_well_as_published_ones_and_independent_noise(run):
    rounds, _, most = run
    error = toeplitz.prefix_error(toeplitz.fitted(*run), *run)
    assert error <= 1.02 * toeplitz.prefix_error(toeplitz.PUBLISHED, *run)
    assert error <= 1.001 * most * (rounds + 1) / 2


def test_the_error_is_that_of_the_matrices():
    buffers = toeplitz.fitted(60, 10, 6)
    strategy = matrix(buffers, 60)
    running = np.cumsum(np.linalg.inv(strategy), axis=0)
    expected = np.sum(running**2) / 60 * np.sum(strategy[:, ::10].sum(1) ** 2)
    assert toeplitz.prefix_error(buffers, 60, 10, 6) == pytest.approx(expected)


def test_what_has_no_known_sensitivity_is_refused():
    with pytest.raises(InputError, match="never grow"):
        epsilon({(Correlated(1, (0.5,), (1.5,), 1, 1),): 5}, 1e-5)
    with pytest.raises(InputError, match="lie apart"):
        epsilon({(Correlated(1, (0.5,), (0.5,), 1, 1),): 5}, 1e-5, 0.1)
    assert gaussian_epsilon(1e-9, 1e-5) == 0


@pytest.mark.parametrize("beside", [Gaussian(1e9), Skellam(1e9)])
@pytest.mark.parametrize("lost", [1, 3])
def test_correlated_noise_runs_on_through_a_round_that_was_cut_short(beside, lost):
    cost = Correlated(1, *toeplitz.PUBLISHED, 1, 20)
    cut_short = epsilon({(cost, beside): 10, (cost,): 1}, 1e-5, lost=lost)
    assert cut_short == pytest.approx(epsilon({(cost, beside): 11}, 1e-5, lost=lost))


def test_correlated_noise_that_could_take_two_steps_in_a_round_is_refused():
    cost = Correlated(1, *toeplitz.PUBLISHED, 5, 1)
    with pytest.raises(InputError, match="same correlated noise twice"):
        epsilon({(cost, cost): 5}, 1e-5)


@pytest.mark.parametrize("mu", [1e-8, 1e-10, 1e-12])
@pytest.mark.parametrize("delta", [1e-15, 1e-30])
def test_rounding_never_lowers_a_tiny_epsilon(mu, delta):
    # As μ goes to zero, δ/μ goes to φ(t) − t·Φ(−t), where t = ε/μ.
    t = gaussian_epsilon(mu, delta) / mu
    true = mu * (scipy.stats.norm.pdf(t) - t * scipy.stats.norm.sf(t))
    assert delta / 10 < true <= delta


def bisected_noise(spends, budget):
    multiplier, grid = accounting._multiplier, accounting._GRID
    least = bisect.bisect_left(
        grid, True, key=lambda i: spends(multiplier(i)) <= budget
    )
    return multiplier(grid[least])


def counted_search(spends, budget):
    tried = []
    noise = accounting.least_noise(lambda z: tried.append(z) or spends(z), budget)
    assert noise in tried
    assert spends(noise) <= budget
    return noise, len(tried)


@pytest.mark.parametrize(
    ("kind", "budget", "rounds", "rate"),
    [
        (Gaussian, 8, 100, 0.1),
        (Gaussian, 0.5, 5, 0.5),
        (Gaussian, 0.01, 1000, None),
        (Gaussian, 1000, 1, None),
        (Skellam, 3, 50, None),
    ],
)
def test_the_search_finds_a_bisections_noise_in_few_tries(kind, budget, rounds, rate):
    def spends(noise):
        return epsilon({(kind(noise),): rounds}, 1e-5, rate)

    noise, tries = counted_search(spends, budget)
    assert noise == bisected_noise(spends, budget)
    assert tries <= 7


@pytest.mark.parametrize("edge", [1e-4, 0.0011, 0.3, 1, 77, 2**17])
@pytest.mark.parametrize(
    "curve",
    [
        lambda ratio: math.inf if ratio < 1 else 0,
        lambda ratio: 2 if ratio < 1 else 1,
        lambda ratio: 1 + 1e-9 / ratio if ratio < 1 else 1e-9 / ratio,
        lambda ratio: 1 - math.tanh(math.log(ratio)) ** 3,
        lambda ratio: math.floor(4 / ratio) / 4,
    ],
    ids=["all or nothing", "flat", "cliff", "flat at the budget", "stairs"],
)
def test_the_search_ends_soon_where_secants_mislead(curve, edge):
    noise, tries = counted_search(lambda noise: curve(noise / edge), 1)
    assert noise == bisected_noise(lambda noise: curve(noise / edge), 1)
    assert tries <= 32


def test_the_search_keeps_the_budget_where_epsilon_does_not_fall_steadily():
    for budget in np.geomspace(0.01, 100, 50):
        counted_search(lambda z: (1 + 0.1 * math.sin(1e4 * z)) / z, budget)


@pytest.mark.parametrize("spent", [2, math.inf, math.nan])
def test_the_search_refuses_a_budget_that_no_noise_keeps(spent):
    with pytest.raises(InputError, match="No useful noise"):
        accounting.least_noise(lambda _: spent, 1)
