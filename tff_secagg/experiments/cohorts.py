"""Chooses each round's clients.

There are three ways. A cohort of a fixed size is drawn from the seed and the round's
number alone, so a resumed run draws what an unbroken one would. Under Poisson sampling
each client joins by chance, and if ε rests on that chance, no seed fixes it. Under
correlated noise, clients take turns in one shuffled order, so that each one's rounds
lie apart.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np

from tff_secagg.crypto import noise
from tff_secagg.data.batches import FreshBatches
from tff_secagg.errors import InputError
from tff_secagg.experiments.client_data import dataset_of
from tff_secagg.experiments.streams import Purpose, Streams
from tff_secagg.runtime.round_context import Roster
from tff_secagg.support import limits
from tff_secagg.support.checks import distinct_clients, whole_number

if TYPE_CHECKING:
    import tensorflow_federated as tff

    Clients: TypeAlias = (
        tff.simulation.datasets.ClientData
        | FreshBatches
        | Sequence[object]
        | Callable[[int], object]
        | "Population"
    )

_Key = TypeVar("_Key")
# From the arguments of `Sampling.positions` to a round's data, and who those are.
CohortSource: TypeAlias = Callable[[int, int], tuple[object, Roster | None]]


ONE_CLIENT = "one client, with all its data"


class Separation(NamedTuple):
    """What correlated noise demands: a client's rounds lie apart, and are few."""

    min_separation: int
    max_participations: int


def sample_clients(
    population: int, size: int, streams: Streams, round_: int
) -> list[int]:
    """Return the positions of a round's clients, which no other round affects."""
    if size == population:
        return list(range(population))
    random = np.random.default_rng(streams.seed_for(Purpose.COHORT, round_))
    return sorted(random.choice(population, size, replace=False).tolist())


@dataclasses.dataclass(frozen=True)
class Cohort(Sequence[object], Generic[_Key]):
    """Clients whose data is made only when it is asked for, wherever they run."""

    make: Callable[[_Key], object]
    keys: Sequence[_Key]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int | slice) -> object:  # type: ignore[override]
        if isinstance(index, slice):
            return Cohort(self.make, self.keys[index])
        return self.make(self.keys[index])


@dataclasses.dataclass(frozen=True)
class Population:
    """Clients whose data changes from round to round, and who bring their cohort size.

    Attributes:
        ids: What each is called by attacks, networks and the run's record.
        data: From a round's number and a client's position to its data.
        lazy: Make the data only where the client runs.
        unit: What a client stands for, in the words of the privacy statement.
    """

    ids: Sequence[Hashable]
    cohort_size: int | None
    data: Callable[[int, int], object]
    lazy: bool = True
    unit: str = ONE_CLIENT

    @property
    def size(self) -> int:
        return len(self.ids)


@dataclasses.dataclass(frozen=True)
class Sampling:
    """How cohorts are drawn.

    Attributes:
        size: The size of each, or None for everyone.
        rate: Or else each client's chance to be in each.
        secret: ε rests on those chances, so no seed may predict or repeat them.
        separation: How far apart a client's rounds must be, and how many it may have.
        fixed_size: The size of a buffer. ``size`` is then how many train at once.
    """

    streams: Streams
    rounds: int
    size: int | None = None
    rate: float | None = None
    secret: bool = False
    separation: Separation | None = None
    fixed_size: int | None = None

    def checked_for(self, population: int) -> Sampling:
        """Return it with a size or a rate that this population can meet."""
        draws_for_each = self.rate is not None or self.separation is not None
        if draws_for_each and population > limits.POPULATION:
            raise InputError(
                "sampling_rate and correlated noise draw from at most "
                f"{limits.POPULATION:,} clients, and this run has {population:,}."
            )
        if self.rate is not None:
            if self.size is not None:
                raise InputError("Give cohort_size or sampling_rate, not both.")
            if self.rate * population > limits.CLIENTS:
                raise InputError(
                    f"sampling_rate={self.rate:g} draws {self.rate * population:,.0f} "
                    f"clients for a round, which can have at most {limits.CLIENTS:,}."
                )
            if self.separation is not None:
                raise InputError(
                    "Correlated noise needs a client's rounds to lie apart, which "
                    "sampling_rate does not ensure. Give cohort_size instead."
                )
            return self
        size = self.fixed_size or self.size or population
        if not 1 <= size <= population:
            raise InputError(
                f"A cohort of {size} cannot be drawn from {population} clients."
            )
        whole_number("cohort_size", size, 1, limits.CLIENTS)
        if self.separation is not None:
            apart, most = self.separation
            can_be, needed = in_turns(population, size, self.rounds)
            if needed > most or (needed > 1 and can_be < apart):
                raise InputError(
                    f"With {self.rounds} cohorts of {size} from {population} clients, "
                    f"some take part {needed} times, {can_be} rounds apart. The noise "
                    f"needs max_participations={most} and min_separation={apart}."
                )
        return dataclasses.replace(self, size=size)

    def allows_another_round(self, population: Population) -> bool:
        """Tell whether the run could be resumed with one round more."""
        longer = dataclasses.replace(
            self, rounds=self.rounds + 1, size=population.cohort_size
        )
        try:
            longer.checked_for(population.size)
        except InputError:
            return False
        return True

    def positions(self, population: int, round_: int, steps: int) -> list[int]:
        """Return the cohort of a round, after ``steps`` rounds that did not abort."""
        if self.rate is not None:
            if self.secret:
                random = noise.generator()
            else:
                seed = self.streams.seed_for(Purpose.COHORT, round_)
                random = np.random.default_rng(seed)
            joins = random.random(population) < self.rate
            return [int(position) for position in np.flatnonzero(joins)]
        assert self.size is not None
        if self.separation is None:
            return sample_clients(population, self.size, self.streams, round_)
        # Clients take turns in one shuffled order. The turn follows the noise, which an
        # aborted round does not move on.
        random = np.random.default_rng(self.streams.seed_for(Purpose.COHORT))
        turns = (steps * self.size + np.arange(self.size)) % population
        return sorted(random.permutation(population)[turns].tolist())


def in_turns(population: int, size: int, rounds: int) -> tuple[int, int]:
    """Return the least separation and the most participations when taking turns."""
    seats = rounds * size
    return population // size, (seats + population - 1) // population


def fresh_population(
    clients: FreshBatches, size: int | None, streams: Streams
) -> Population:
    """Return clients whose batches the seed, the round and the client fix."""

    def data(round_: int, at: int) -> object:
        seed = streams.seed_for(Purpose.BATCHES, round_, at)
        return clients.draw(clients.client_ids[at], seed)

    return Population(clients.client_ids, size, data)


def population_of(clients: Clients, sampling: Sampling) -> Population | None:
    """Return the clients in one form, or None for a function of the round."""
    if isinstance(clients, Population):
        return clients
    size = sampling.size
    if isinstance(clients, FreshBatches):
        return fresh_population(clients, size, sampling.streams)
    if hasattr(clients, "client_ids"):
        named: tff.simulation.datasets.ClientData = clients
        ids = list(named.client_ids)
        distinct_clients("client_ids", ids)
        return Population(ids, size, lambda _, at: dataset_of(named, ids[at]))
    if isinstance(clients, Sequence | np.ndarray):
        lazy = not isinstance(clients, list | tuple)
        return Population(range(len(clients)), size, lambda _, at: clients[at], lazy)
    if callable(clients):
        return None
    raise InputError(
        "clients must be a ClientData, a sequence with each client's data or a "
        f"function of the round, not a {type(clients).__name__}."
    )


def cohort_source(clients: Clients, sampling: Sampling) -> CohortSource:
    """Return what draws the cohorts. A function of the round gives no ids."""
    population = population_of(clients, sampling)
    if population is None:
        if sampling.size is not None or sampling.rate is not None:
            raise InputError(
                "A function of the round picks its own cohort_size and sampling_rate."
            )
        if sampling.separation is not None:
            raise InputError(
                "Correlated noise needs a client's rounds to lie apart, which cannot "
                "be checked for a function of the round. Pass all the clients."
            )
        assert callable(clients)
        return lambda round_, steps: (clients(round_), None)
    sized = dataclasses.replace(sampling, size=population.cohort_size)
    checked = sized.checked_for(population.size)

    def cohort(round_: int, steps: int) -> tuple[object, Roster]:
        chosen = checked.positions(population.size, round_, steps)
        data: Sequence[object] = Cohort(
            functools.partial(population.data, round_), chosen
        )
        if not population.lazy:
            data = list(data)
        ids = [population.ids[at] for at in chosen]
        return data, Roster(ids, population.ids, draws_by_id=sampling.secret)

    return cohort
