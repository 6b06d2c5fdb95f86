"""From costs to ε: exact for Gaussians, and from dp-accounting for the rest."""

from __future__ import annotations

import bisect
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping

import dp_accounting
import scipy.special
from dp_accounting.pld import privacy_loss_distribution as pld

from tff_secagg.accounting import toeplitz
from tff_secagg.accounting.costs import (
    Correlated,
    Costs,
    Event,
    PrivacyCost,
    Skellam,
    precision,
)
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_USUAL_ORDERS = list(dp_accounting.rdp.rdp_privacy_accountant.DEFAULT_RDP_ORDERS)
_ORDERS = [*_USUAL_ORDERS, *(2**power for power in range(11, 15))]
# The bound for Skellam noise is proved for whole orders only.
_WHOLE_ORDERS = [order for order in _ORDERS if order == int(order)]
# Below this, the rounding errors of a privacy-loss distribution could rival δ.
_LEAST_PLD_DELTA = 1e-11
# Above this, such a distribution takes gigabytes, and its grid is too coarse to gain.
_MOST_PLD_ROUNDS = 1_000_000
# Noise is chosen from a fixed grid, and not by a root finder, because a stored run
# resumes only if its budget gives the noise that it began with.
_GRID = range(1 - 2**17, 17 * 2**13 + 1)


def epsilon(
    spent: Mapping[Costs, int],
    delta: float,
    sampling_rate: float | None = None,
    lost: int = 0,
) -> float:
    """Return ε for so many rounds of each kind.

    ``lost`` says how many of them were released without moving the state on, which
    matters to correlated noise alone.
    """
    check_delta(delta)
    for rounds in spent.values():
        checks.whole_number("rounds", rounds, 0)
    kinds = {type(cost) for costs in spent for cost in costs}
    rate = 1.0 if sampling_rate is None else _checked_rate(sampling_rate, kinds)
    spent = {costs: int(rounds) for costs, rounds in spent.items() if costs and rounds}
    if not spent or rate == 0:
        return 0.0
    total = sum(_precision(cost, n, lost) for cost, n in _uses(spent).items())
    if total == math.inf:
        return math.inf
    if kinds & {Skellam, Event}:
        unsampled = renyi_epsilon(spent, delta, lost)
    else:
        unsampled = gaussian_epsilon(math.sqrt(total), delta)
    if rate == 1 or unsampled == 0:
        return unsampled
    short = sum(spent.values()) <= _MOST_PLD_ROUNDS
    tight = Event not in kinds and delta >= _LEAST_PLD_DELTA and short
    sampled = _sampled_epsilon if tight else _sampled_renyi_epsilon
    return min(unsampled, sampled(spent, delta, rate))


def check_delta(delta: float) -> None:
    if not 0 < checks.number("delta", delta) < 1:
        raise InputError(f"delta must be between 0 and 1, but is {delta!r}.")


def _checked_rate(sampling_rate: float, kinds: set[type[PrivacyCost]]) -> float:
    if Skellam in kinds:
        raise InputError(
            "Distributed noise guards against the server, which knows each cohort, so "
            "sampling amplifies nothing. Leave sampling_rate out."
        )
    if Correlated in kinds:
        raise InputError(
            "Correlated noise needs a client's rounds to lie apart, which independent "
            "sampling does not ensure. Leave sampling_rate out."
        )
    return checks.within("sampling_rate", sampling_rate, 0, 1)


def _uses(spent: Mapping[Costs, int]) -> Counter[PrivacyCost]:
    """Count each cost over all kinds of round, as correlated noise runs through all."""
    uses = Counter[PrivacyCost]()
    for costs, rounds in spent.items():
        correlated = [cost for cost in costs if isinstance(cost, Correlated)]
        if len(set(correlated)) < len(correlated):
            raise InputError(
                "A round uses the same correlated noise twice. If one use takes the "
                "other's state, a client's steps do not lie apart, and ε is unknown. "
                "Aggregate all the values in one use."
            )
        for cost in costs:
            uses[cost] += rounds
    return uses


def _precision(cost: PrivacyCost, rounds: int, lost: int = 0) -> float:
    """Return μ² of the one Gaussian mechanism that these rounds amount to."""
    if isinstance(cost, Event):
        return 0.0
    if isinstance(cost, Correlated):
        lost = min(lost, rounds)
        squared = toeplitz.squared_sensitivity(cost, rounds - lost, lost)
        return squared * precision(cost.multiplier)
    return rounds * precision(cost.multiplier)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """Solve δ = Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ) (Balle and Wang 2018), from above."""
    if mu in (0, math.inf):
        return mu

    def enough(epsilon: float) -> bool:
        first = scipy.special.log_ndtr(mu / 2 - epsilon / mu)
        second = epsilon + scipy.special.log_ndtr(-mu / 2 - epsilon / mu)
        # For a tiny μ the two nearly cancel, so their rounding counts against us.
        gap = min(second - first, 0) + 4e-15 * first
        return bool(first + math.log(-math.expm1(gap - 1e-300)) <= math.log(delta))

    if enough(0):
        return 0.0
    low, high = 0.0, mu * (mu / 2 - float(scipy.special.ndtri(delta)))
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high * (1 + 1e-9)  # The margin is for the rounding of Φ.


def _event(spent: Mapping[Costs, int], lost: int = 0) -> dp_accounting.DpEvent:
    uses = _uses(spent).items()
    events = [
        dp_accounting.SelfComposedDpEvent(cost.event, count)
        for cost, count in uses
        if isinstance(cost, Event)
    ]
    if total := sum(_precision(cost, count, lost) for cost, count in uses):
        events.append(dp_accounting.GaussianDpEvent(total**-0.5))
    return dp_accounting.ComposedDpEvent(events)


def renyi_epsilon(spent: Mapping[Costs, int], delta: float, lost: int = 0) -> float:
    """Return the looser ε that Rényi divergences give, without sampling."""
    whole = any(isinstance(cost, Skellam) for costs in spent for cost in costs)
    accountant = dp_accounting.rdp.RdpAccountant(_WHOLE_ORDERS if whole else _ORDERS)
    accountant.compose(_event(spent, lost))
    return _epsilon_of(accountant, delta)


def _epsilon_of(accountant: dp_accounting.rdp.RdpAccountant, delta: float) -> float:
    # Rounding can make a tiny divergence negative, which dp-accounting reads as ε = 0.
    if (accountant.rdp < 0).any():
        return math.inf
    return float(accountant.get_epsilon(float(delta)))


def _sampled_renyi_epsilon(
    spent: Mapping[Costs, int], delta: float, rate: float
) -> float:
    """Return infinity where dp-accounting has no bound, so that none is claimed."""
    accountant = dp_accounting.rdp.RdpAccountant(_USUAL_ORDERS)
    for costs, rounds in spent.items():
        event = dp_accounting.PoissonSampledDpEvent(rate, _event({costs: 1}))
        if not accountant.supports(event):
            return math.inf
        accountant.compose(event, rounds)
    return _epsilon_of(accountant, delta)


def _sampled_epsilon(spent: Mapping[Costs, int], delta: float, rate: float) -> float:
    # A round's Gaussians share one cohort, so they are sampled as one.
    rounds = [
        (math.sqrt(sum(_precision(cost, 1) for cost in costs)), count)
        for costs, count in spent.items()
    ]
    if max(mu for mu, _ in rounds) > 20:  # Such losses overflow dp-accounting's floats.
        return _sampled_renyi_epsilon(spent, delta, rate)
    step = max(_step(mu, rate, count) for mu, count in rounds)
    losses = (_loss(mu, rate, step).self_compose(count) for mu, count in rounds)
    total = functools.reduce(lambda first, second: first.compose(second), losses)
    return float(total.get_epsilon_for_delta(delta))


def _step(mu: float, rate: float, rounds: int) -> float:
    """Choose the grid of losses. Any grid errs upwards; a finer one errs less."""
    spread = min(rate * math.sqrt(math.expm1(mu**2)), mu)
    widest = math.log1p(rate * math.expm1(mu * (mu / 2 + 10)))
    step = max(spread / 50, widest / 1e5, spread * math.sqrt(rounds) / 1e5, 1e-7)
    return float(2 ** math.floor(math.log2(min(step, max(widest / 2e3, 1e-7)))))


@functools.lru_cache(8)
def _loss(mu: float, rate: float, step: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(
        1 / mu, value_discretization_interval=step, sampling_prob=rate
    )


def least_noise(spends: Callable[[float], float], budget: float) -> float:
    """Return the least multiplier, to 0.01%, for which ``spends`` keeps the budget."""
    least = bisect.bisect_left(
        _GRID, True, key=lambda index: spends(_multiplier(index)) <= budget
    )
    if least == len(_GRID):
        raise InputError(f"No useful noise reaches ε = {budget}. Raise it, or δ.")
    return _multiplier(_GRID[least])


def _multiplier(index: int) -> float:
    """Return a point of the grid, which runs from 0.001 to 2¹⁷ in steps under 0.01%."""
    return float(1000 ** (index / 2**17) if index < 0 else 2 ** (index / 2**13))
