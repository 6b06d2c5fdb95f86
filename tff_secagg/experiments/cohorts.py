"""Chooses each round's clients."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tff_secagg.errors import InputError


def sample_clients(population: int, size: int, seed: int, round_: int) -> list[int]:
    """Return the positions of a round's clients, which no other round affects."""
    if size == population:
        return list(range(population))
    random = np.random.default_rng([seed, round_])
    return sorted(random.choice(population, size, replace=False).tolist())


@dataclasses.dataclass(frozen=True)
class Cohort(Sequence[Any]):
    """Clients whose data is made only when it is asked for, wherever they run."""

    make: Callable[[Any], Any]
    keys: Sequence[Any]

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Cohort(self.make, self.keys[index])
        return self.make(self.keys[index])


def cohort_source(clients: Any, size: int | None, seed: int) -> Callable[[int], Any]:
    """Return the function from a round's number to its data."""
    if hasattr(clients, "client_ids"):
        make, keys = clients.create_tf_dataset_for_client, list(clients.client_ids)
    elif isinstance(clients, Sequence | np.ndarray):
        make, keys = clients.__getitem__, list(range(len(clients)))
    elif callable(clients):
        if size is not None:
            raise InputError("A function of the round picks its own cohort_size.")
        return clients  # type: ignore[no-any-return]
    else:
        raise InputError(
            "clients must be a ClientData, a sequence with each client's data or a "
            f"function of the round, not a {type(clients).__name__}."
        )
    wanted = len(keys) if size is None else size
    if not 1 <= wanted <= len(keys):
        raise InputError(
            f"A cohort of {wanted} cannot be drawn from {len(keys)} clients."
        )

    def cohort(round_: int) -> Sequence[Any]:
        chosen = [keys[i] for i in sample_clients(len(keys), wanted, seed, round_)]
        if isinstance(clients, list | tuple):
            return [clients[i] for i in chosen]
        return Cohort(make, chosen)

    return cohort
