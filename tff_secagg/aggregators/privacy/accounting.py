"""ε from aggregators, and noise from ε."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable

from tff_secagg.accounting import epsilon as accounting
from tff_secagg.accounting.costs import Costs, Gaussian, Skellam
from tff_secagg.aggregators.compose.calls import Described
from tff_secagg.errors import InputError
from tff_secagg.support import checks


class PrivateAggregator(Described, abc.ABC):
    """An aggregator that knows how much privacy a round spends.

    The private means, `private_query`, `private_metrics` and `no_metrics` return one.

    Example:
        >>> import tff_secagg as sa
        >>> isinstance(sa.private_mean(1.0, 100), sa.PrivateAggregator)
        True
    """

    @abc.abstractmethod
    def _costs(self) -> Costs: ...

    def epsilon(
        self, rounds: int, delta: float, *, sampling_rate: float | None = None
    ) -> float:
        """Return ε after so many rounds, for a client in as many of them as it may be.

        Args:
            rounds: How many rounds were released.
            delta: δ, between 0 and 1.
            sampling_rate: Claim amplification: each client joins each round
                independently with this probability, and cohorts stay secret.

        Returns:
            ε, which is infinite without noise.

        Raises:
            InputError: An argument is out of range, or ``sampling_rate`` is given for
                distributed or correlated noise.
        """
        return accounting.epsilon({self._costs(): rounds}, delta, sampling_rate)


AggregatorFn = Callable[[float], PrivateAggregator | Iterable[PrivateAggregator]]


def total_epsilon(
    aggregators: Iterable[PrivateAggregator],
    rounds: int,
    delta: float,
    *,
    sampling_rate: float | None = None,
) -> float:
    """Return ε for private aggregators that all run on each round's cohort.

    It holds against the server only if none of them has the server's noise.

    Args:
        aggregators: The aggregators. List one twice if a round uses it twice.
        rounds: How many rounds were released.
        delta: δ, between 0 and 1.
        sampling_rate: See `PrivateAggregator.epsilon`.

    Returns:
        ε for all that they release together.

    Raises:
        InputError: There is no aggregator, one is not private, or a number is out of
            range.

    Example:
        >>> import tff_secagg as sa
        >>> both = [sa.private_mean(2.0, 100), sa.private_metrics(5.0, {"loss": 200})]
        >>> sa.total_epsilon(both, 10, 1e-5) > both[0].epsilon(10, 1e-5)
        True
    """
    return accounting.epsilon({costs_of(aggregators): rounds}, delta, sampling_rate)


def costs_of(aggregators: Iterable[object]) -> Costs:
    """Return what a round of all these aggregators spends."""
    if not isinstance(aggregators, Iterable):
        raise InputError("aggregators must be a list of private aggregators.")
    spent = []
    for aggregator in aggregators:
        if not isinstance(aggregator, PrivateAggregator):
            raise InputError(
                f"A {type(aggregator).__name__} is not one of the private aggregators, "
                "so no ε covers what it releases."
            )
        spent.append(aggregator._costs())
    if not spent:  # An ε of zero would pass for perfect privacy.
        raise InputError("aggregators must hold at least one private aggregator.")
    return tuple(cost for costs in spent for cost in costs)


def noise_for_epsilon(
    epsilon: float,
    rounds: int,
    delta: float,
    *,
    distributed: bool = False,
    sampling_rate: float | None = None,
    aggregator_fn: AggregatorFn | None = None,
) -> float:
    """Return the least noise multiplier, to 0.01%, that stays within ``epsilon``.

    Args:
        epsilon: The budget for the whole run.
        rounds: How many rounds it must last.
        delta: δ, between 0 and 1.
        distributed: Whether it is for `distributed_private_mean`.
        sampling_rate: See `PrivateAggregator.epsilon`.
        aggregator_fn: For any other noise, such as correlated noise or a query's: a
            function from a multiplier to a private aggregator, or to a list of those
            that run on each round's cohort and share the budget. It is called several
            times, and ε must fall as the multiplier grows.

    Returns:
        The ``noise_multiplier`` for a private mean, or the argument for
        ``aggregator_fn``. It is at least 0.001.

    Raises:
        InputError: A number is out of range, no useful noise meets the budget, or
            ``aggregator_fn`` comes with ``distributed`` or returns something that is
            not private.

    Example:
        >>> import tff_secagg as sa
        >>> noise = sa.noise_for_epsilon(8.0, rounds=10, delta=1e-5)
        >>> round(sa.private_mean(noise, 100).epsilon(10, 1e-5), 2)
        8.0
        >>> def both(noise):
        ...     metrics = sa.private_metrics(4 * noise, {"loss": 200})
        ...     return [sa.private_mean(noise, 100), metrics]
        >>> noise = sa.noise_for_epsilon(8.0, 10, 1e-5, aggregator_fn=both)
        >>> round(sa.total_epsilon(both(noise), 10, 1e-5), 2)
        8.0
    """
    epsilon = checks.positive("epsilon", epsilon)
    rounds = checks.whole_number("rounds", rounds, 1)
    if aggregator_fn is not None and not callable(aggregator_fn):
        raise InputError(
            "aggregator_fn must be a function from a noise multiplier to a private "
            "aggregator, such as `lambda noise: private_mean(noise, 100)`, not "
            f"{aggregator_fn!r}."
        )
    if aggregator_fn is not None and distributed:
        raise InputError(
            "Leave distributed out: what aggregator_fn returns has its own kind of "
            "noise."
        )

    def epsilon_at(noise: float) -> float:
        costs: Costs
        if aggregator_fn is not None:
            built = aggregator_fn(noise)
            costs = costs_of(built if isinstance(built, Iterable) else [built])
        elif distributed:
            costs = (Skellam(noise),)
        else:
            costs = (Gaussian(noise),)
        return accounting.epsilon({costs: rounds}, delta, sampling_rate)

    return accounting.least_noise(epsilon_at, epsilon)
