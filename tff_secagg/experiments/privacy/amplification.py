"""Decides whether ε may claim amplification by sampling.

The claim rests on one premise: a client that is left out of a round looks like one
that sends zeros. That fails if anything published depends on the size of the cohort,
or if one client's presence changes what the others send. This module refuses the
settings in which it does, and bounds the chance that a round is skipped for its size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import scipy.stats

from tff_secagg.accounting.costs import Correlated, SampledRows, Skellam
from tff_secagg.accounting.ledger import Amplification, Ledger
from tff_secagg.errors import InputError
from tff_secagg.experiments.privacy.round_cost import RoundCost
from tff_secagg.network import Dropout, Network
from tff_secagg.network.by_client import ByClient
from tff_secagg.protocols import Pairwise
from tff_secagg.runtime.settings import Settings

_SMALL = 100  # Sizes up to this are tried on `Pairwise` one by one.


def can_be_amplified(cost: RoundCost, sampling_rate: float | None) -> bool:
    """Tell whether sampling can gain anything for this process.

    It cannot for a ``next`` written in Python, which sees its cohort's size and may do
    anything with it. Nor for distributed noise, which guards against the server, and
    the server knows each cohort. An ε that protects rows has its own sampling.
    """
    if sampling_rate in (None, 1) or cost.audit is None or not cost.costs:
        return False
    unsampled = Skellam | Correlated | SampledRows
    return not any(isinstance(one, unsampled) for one in cost.costs)


def amplified_ledger(
    cost: RoundCost,
    settings: Settings,
    population: int,
    rate: float,
    rounds: int,
    delta: float,
) -> Ledger:
    """Return an empty ledger that claims amplification, or raise if it must not."""
    assert cost.audit is not None
    cost.audit.epsilon(1, delta, sampling_rate=rate)  # Refuses a use of the size.
    _refuse_interference(settings)
    chance = _chance_of_skipping(settings, population, rate)
    ledger = Ledger(delta, Amplification(rate, chance))
    if chance and not ledger.with_rounds(cost.costs, rounds).is_amplified:
        advice = "Raise the rate"
        if settings.min_clients:
            advice = "Use simulate(min_clients=0)"
        raise InputError(
            "At this sampling_rate, a cohort is too small to finish with probability "
            f"{chance:.2g}. Skipping its round would give that away, which ε does not "
            f"allow for. {advice}."
        )
    return ledger


def _refuse_interference(settings: Settings) -> None:
    """Refuse settings with which one client's presence acts on the others."""
    if settings.dropout and settings.dropout.clients:
        raise InputError(
            "Dropout names clients by their place in the cohort, which each client "
            "that joins shifts, so ε cannot claim sampling. Give it rates instead."
        )
    if settings.hooks:
        raise InputError(
            "Hooks know clients by their place in the cohort, which each client that "
            "joins shifts, so ε cannot claim sampling. Use cohort_size."
        )
    network = settings.network
    if network is not None and network.deadline is not None:
        # A larger cohort has less of the servers' capacity each, and longer messages.
        independent = Network(
            latency=network.latency,
            compute=network.compute,
            deadline=network.deadline,
            seed=network.seed,
        )
        if network != independent:
            raise InputError(
                "With limited speeds, who misses the deadline depends on the size of "
                "the cohort, so ε cannot claim sampling. Keep only the network's "
                "latency and compute, or drop the deadline, or use cohort_size."
            )


def _chance_of_skipping(settings: Settings, population: int, rate: float) -> float:
    """Return a bound on the chance that a round fails for its cohort's size."""
    dropout = settings.dropout or Dropout()
    loss = _highest(dropout.rate)
    if settings.attack or (settings.network and settings.network.deadline is not None):
        loss = 1.0  # Any number of clients may be rejected or late.
    # Only an empty cohort gets by without its servers.
    fewest = max(settings.min_clients, bool(dropout.servers or dropout.server_rate))
    if isinstance(protocol := settings.protocol, Pairwise):
        if loss:
            raise InputError(
                "If clients can be lost, how often Pairwise aborts depends on a "
                "cohort's size, so ε cannot claim sampling. Use another protocol, or "
                "cohort_size."
            )
        sizes = range(min(population, _SMALL), 0, -1)
        unfit = next((size for size in sizes if not _suits(protocol, size)), -1)
        fewest = max(fewest, unfit + 1, protocol.threshold or 0)
    return float(scipy.stats.binom.cdf(fewest - 1, population, rate * (1 - loss)))


def _highest(rates: ByClient) -> float:
    if isinstance(rates, Mapping):
        return max(rates.values(), default=0.0)
    if isinstance(rates, Iterable):
        return max(rates, default=0.0)
    return rates


def _suits(protocol: Pairwise, size: int) -> bool:
    try:
        protocol.neighbourhood(size)
    except InputError:
        return False
    return True
