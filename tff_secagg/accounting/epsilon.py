"""From costs to ε: exact for Gaussians, and from dp-accounting for the rest.

Gaussian mechanisms compose into one Gaussian mechanism, whose ε is known exactly. That
is the answer without sampling. Skellam noise and a query's own events have only bounds
on their Rényi divergences, so a run with any of those is bounded in that way.

With Poisson sampling, of clients or of rows, there are two more bounds: privacy-loss
distributions (PLDs), which are nearly tight but lose precision over very many rounds,
and sampled Rényi divergences. Each is a true upper bound, so the least is reported.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import dp_accounting
import numpy as np
import scipy.optimize
import scipy.special
from dp_accounting.pld import privacy_loss_distribution as pld
from numpy.typing import NDArray

from tff_secagg.accounting import toeplitz
from tff_secagg.accounting.costs import (
    Correlated,
    Costs,
    Event,
    PrivacyCost,
    SampledRows,
    Skellam,
    precision,
)
from tff_secagg.errors import InputError
from tff_secagg.support import checks

_Floats = NDArray[np.float64]

_USUAL_ORDERS = list(dp_accounting.rdp.rdp_privacy_accountant.DEFAULT_RDP_ORDERS)
_ORDERS = [*_USUAL_ORDERS, *(2**power for power in range(11, 15))]
# The bound for Skellam noise is proved for whole orders only.
_WHOLE_ORDERS = [order for order in _ORDERS if order == int(order)]
# A privacy-loss distribution is composed by a Fourier transform, whose rounding errors
# grow with the rounds. So this much of δ, nine roundings of a float64, is set aside for
# each round.
_PLD_ERROR = 1e-15
_LEAST_PLD_DELTA = 1e-11
# Above this, such a distribution takes gigabytes, and its grid is too coarse to gain.
_MOST_PLD_ROUNDS = 1_000_000
# Noise is chosen from a fixed grid, whatever path the search takes, because a stored
# run resumes only if its budget gives the noise that it began with.
_GRID = range(1 - 2**17, 17 * 2**13 + 1)
_USUAL_SLOPE = -2.0  # Of log ε against log noise, near a multiplier of 1.
_MOST_GUESSES = 12  # After these, the search bisects, which is sure to end soon.


def epsilon(
    spent: Mapping[Costs, int],
    delta: float,
    sampling_rate: float | None = None,
    lost: int = 0,
    unsampled: Mapping[Costs, int] | None = None,
) -> float:
    """Return the least ε that any of our methods proves.

    Args:
        spent: How many rounds of each cost there were.
        delta: δ.
        sampling_rate: Each client's chance to be in each of those rounds.
        lost: How many of them were released without moving the state on, which matters
            to correlated noise alone.
        unsampled: Further releases, for which no sampling is claimed.
    """
    check_delta(delta)
    for rounds in spent.values():
        checks.whole_number("rounds", rounds, 0)
    rate = 1.0
    if sampling_rate is not None:
        rate = _checked_rate(sampling_rate, _kinds(spent))
    sampled = Counter({c: int(n) for c, n in spent.items() if c and n and rate})
    others = Counter(unsampled or {})
    everything = sampled + others
    if not everything:
        return 0.0
    parts = [_Part(costs, count, rate) for costs, count in sampled.items()]
    parts += [_Part(costs, count, 1.0) for costs, count in others.items()]
    if SampledRows in _kinds(everything):
        parts = _row_parts(everything)
    total = sum(_precision(cost, n, lost) for cost, n in _uses(everything).items())
    if total == math.inf:
        return math.inf
    only_gaussians = not _kinds(everything) & {Skellam, Event}
    if only_gaussians:
        bounds = [gaussian_epsilon(math.sqrt(total), delta)]
    else:
        bounds = [renyi_epsilon(everything, delta, lost)]
    if any(part.rate < 1 for part in parts) and bounds[0] > 0:
        pld_bound, is_tight = math.inf, False
        if only_gaussians:
            pld_bound, is_tight = _pld_epsilon(tuple(parts), delta)
        bounds.append(pld_bound)
        if not is_tight:  # Else the Rényi bound, which is slow to find, cannot be less.
            bounds.append(_sampled_renyi_epsilon(parts, delta))
    return min(bounds)


class _Part(NamedTuple):
    """So many releases of one cost, each on a sample that is drawn at one rate."""

    costs: Costs
    times: int
    rate: float

    @property
    def mu(self) -> float:
        """A round's Gaussians share one cohort, so they are sampled as one."""
        return math.sqrt(sum(_precision(cost, 1) for cost in self.costs))


def _row_parts(spent: Mapping[Costs, int]) -> list[_Part]:
    """Each sum over rows draws a sample of its own."""
    parts = []
    for cost, count in _uses(spent).items():
        if not isinstance(cost, SampledRows):
            raise InputError(
                "Some of this noise protects a row and some a whole client, so no one "
                "ε describes it. Use one kind in a run."
            )
        parts.append(_Part((cost,), count, cost.rate))
    return parts


def _kinds(spent: Iterable[Costs]) -> set[type[PrivacyCost]]:
    return {type(cost) for costs in spent for cost in costs}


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
    if SampledRows in kinds:
        raise InputError(
            "A client's rows join a round together, so sampling clients is not "
            "claimed for an ε that protects a row. Leave sampling_rate out."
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

    def excess(epsilon: float) -> float:
        """Return the logarithm of this ε's δ, over the δ that is wanted."""
        first = scipy.special.log_ndtr(mu / 2 - epsilon / mu)
        second = epsilon + scipy.special.log_ndtr(-mu / 2 - epsilon / mu)
        # For a tiny μ the two nearly cancel, so their rounding counts against us.
        gap = min(second - first, 0) + 4e-15 * first
        return float(first + math.log(-math.expm1(gap - 1e-300)) - math.log(delta))

    if excess(0) <= 0:
        return 0.0
    # Here the first term alone is δ, so this ε is enough.
    root = highest = mu * (mu / 2 - float(scipy.special.ndtri(delta)))
    if excess(highest) < 0:
        root = scipy.optimize.brentq(excess, 0, highest, xtol=1e-300, maxiter=500)
    return float(root) * (1 + 1e-9)  # The margin is for the rounding of Φ.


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
    orders = _WHOLE_ORDERS if Skellam in _kinds(spent) else _ORDERS
    accountant = dp_accounting.rdp.RdpAccountant(orders)
    accountant.compose(_event(spent, lost))
    return _epsilon_of(orders, accountant.rdp, delta)


def _epsilon_of(orders: Sequence[float], divergences: _Floats, delta: float) -> float:
    # Rounding can make a tiny divergence negative, which dp-accounting reads as ε = 0.
    if (divergences < 0).any():
        return math.inf
    return float(dp_accounting.rdp.compute_epsilon(orders, divergences, delta)[0])


def _sampled_renyi_epsilon(parts: Sequence[_Part], delta: float) -> float:
    orders = tuple(_USUAL_ORDERS)
    if Skellam in _kinds(part.costs for part in parts):
        orders = tuple(order for order in orders if order == int(order))
    total = np.zeros(len(orders))
    for part in parts:
        total += part.times * _divergences(part.costs, part.rate, orders)
    return _epsilon_of(orders, total, delta)


@functools.lru_cache(8)
def _divergences(costs: Costs, rate: float, orders: tuple[float, ...]) -> _Floats:
    """Return one release's Rényi divergences: infinite if no bound is known."""
    event = _event({costs: 1})
    if rate < 1:
        event = dp_accounting.PoissonSampledDpEvent(rate, event)
    accountant = dp_accounting.rdp.RdpAccountant(orders)
    if not accountant.supports(event):
        return np.full(len(orders), math.inf)
    with _without_convergence_warnings():
        accountant.compose(event)
    return np.asarray(accountant.rdp)


@contextlib.contextmanager
def _without_convergence_warnings() -> Iterator[None]:
    """dp-accounting logs each order that it leaves out, which only loosens ε."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return "failed to converge" not in str(record.msg)

    logger = logging.getLogger("absl")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


@functools.lru_cache(8)  # A run asks about the same rounds several times.
def _pld_epsilon(parts: tuple[_Part, ...], delta: float) -> tuple[float, bool]:
    """Compose privacy-loss distributions, and tell whether their grid was fine.

    Where they are not sound, ε is infinite.
    """
    rounds = sum(part.times for part in parts)
    left = delta - rounds * _PLD_ERROR
    overflows = max(part.mu for part in parts) > 20  # dp-accounting's floats do.
    if overflows or rounds > _MOST_PLD_ROUNDS:
        return math.inf, False
    if delta < _LEAST_PLD_DELTA or left < delta / 2:
        return math.inf, False
    step = max(_step(part.mu, part.rate, part.times) for part in parts)
    losses = (_loss(p.mu, p.rate, step).self_compose(p.times) for p in parts)
    total = functools.reduce(lambda first, second: first.compose(second), losses)
    is_fine = all(step <= _spread(part.mu, part.rate) / 50 for part in parts)
    return float(total.get_epsilon_for_delta(left)), is_fine


def _spread(mu: float, rate: float) -> float:
    """Return about the standard deviation of one round's privacy loss."""
    return min(rate * math.sqrt(math.expm1(mu**2)), mu)


def _step(mu: float, rate: float, rounds: int) -> float:
    """Choose the grid of losses. Any grid errs upwards; a finer one errs less."""
    spread = _spread(mu, rate)
    widest = math.log1p(rate * math.expm1(mu * (mu / 2 + 10)))
    step = max(spread / 50, widest / 1e5, spread * math.sqrt(rounds) / 1e5, 1e-7)
    return float(2 ** math.floor(math.log2(min(step, max(widest / 2e3, 1e-7)))))


@functools.lru_cache(8)
def _loss(mu: float, rate: float, step: float) -> pld.PrivacyLossDistribution:
    return pld.from_gaussian_mechanism(
        1 / mu, value_discretization_interval=step, sampling_prob=rate
    )


def least_noise(spends: Callable[[float], float], budget: float) -> float:
    """Return the least multiplier, to 0.01%, for which ``spends`` keeps the budget.

    Each try narrows a bracket on the grid, as in a bisection, so the answer has been
    seen to keep the budget, and the point below it to exceed it. But one ε can take a
    second, so the tries are chosen by the secant method, and need a third as many.
    """
    too_little, enough = _GRID.start - 1, _GRID.stop
    tries: list[_Try] = []
    while enough - too_little > 1:
        guess = _secant_guess(tries)
        if guess is None or not too_little <= guess <= enough + 1:
            guess = (too_little + enough) // 2
        index = min(max(guess, too_little + 1), enough - 1)
        noise = _multiplier(index)
        spent = spends(noise)
        if spent <= budget:
            enough = index
        else:
            too_little = index
        tries.append(_Try(noise, spent / budget))
    if enough == _GRID.stop:
        raise InputError(f"No useful noise reaches ε = {budget}. Raise it, or δ.")
    return _multiplier(enough)


class _Try(NamedTuple):
    noise: float
    share: float  # Its ε over the budget.


def _secant_guess(tries: Sequence[_Try]) -> int | None:
    """Return the point of the grid that should just keep the budget, if tries tell.

    ε is nearly a power of the noise, so the line is drawn between logarithms.
    """
    if not tries:
        return 0  # A multiplier of 1.
    latest = tries[-2:]
    if len(tries) > _MOST_GUESSES or not all(0 < t.share < math.inf for t in latest):
        return None
    noises, shares = np.log(latest).T
    slope = _USUAL_SLOPE
    if len(latest) == 2:
        slope = (shares[1] - shares[0]) / (noises[1] - noises[0])
    if slope >= 0:
        return None
    root = noises[-1] - shares[-1] / slope
    below = bisect.bisect_left(_GRID, root, key=lambda i: math.log(_multiplier(i)))
    return _GRID.start + below


def _multiplier(index: int) -> float:
    """Return a point of the grid, which runs from 0.001 to 2¹⁷ in steps under 0.01%."""
    if index < 0:
        return float(1000 ** (index / 2**17))
    return float(2 ** (index / 2**13))
