"""Keeps each client's own state between the rounds that it joins.

Only a client that has finished a round has an entry. All others share the first state.
"""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow_federated as tff

from tff_secagg.errors import InputError
from tff_secagg.experiments.process import State
from tff_secagg.experiments.rows import stored_id
from tff_secagg.experiments.store.checkpoints import Arrays
from tff_secagg.experiments.store.journal import ClientId
from tff_secagg.experiments.store.shelf import Shelf
from tff_secagg.experiments.store.state_arrays import from_arrays, to_arrays
from tff_secagg.frontend.results import per_client_leaves

_PREFIX = "client "
_SIGNATURE = (
    "With client_state, next must take (state, data, client_states), and return the "
    "clients' new states last"
)


class ClientMemory(Mapping[ClientId, State]):
    """The states of the clients that have one of their own, by id."""

    def __init__(self, first: State, shelf: Shelf) -> None:
        if callable(first):
            raise InputError(
                "client_state must be the arrays with which every client starts, not a "
                "function."
            )
        self._template, self._shelf = first, shelf
        self.first = _copied(to_arrays(first))

    def __iter__(self) -> Iterator[ClientId]:
        keys = (key for key in self._shelf if key.startswith(_PREFIX))
        return (json.loads(key.removeprefix(_PREFIX)) for key in keys)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, client: ClientId) -> State:
        if _key(client) not in self._shelf:
            raise KeyError(client)
        return self._rebuilt(self._shelf[_key(client)])

    def __repr__(self) -> str:
        return f"<the states of {len(self):,} clients>"

    def of_cohort(self, ids: Sequence[Hashable]) -> list[State]:
        """Return copies of these clients' states, which ``next`` may change."""
        return [
            self._rebuilt(self._shelf.get(key, self.first)) for key in map(_key, ids)
        ]

    def update(self, ids: Sequence[Hashable], states: object) -> None:
        """Keep what a round returned. A client with None keeps what it had."""
        if not isinstance(states, list | tuple) or len(states) != len(ids):
            raise InputError(f"{_SIGNATURE}, as a list with one for each client.")
        for client, state in zip(ids, states, strict=True):
            if state is None:
                continue
            arrays = to_arrays(state)
            if different := sorted(arrays.keys() ^ self.first.keys()):
                raise InputError(
                    f"The new state of client {client!r} must be arranged like "
                    f"client_state, but only one of the two has {different[0]!r}."
                )
            self._shelf[_key(client)] = _copied(arrays)

    def _rebuilt(self, arrays: Arrays) -> State:
        return from_arrays(_copied(arrays), self._template)


def check_signature(next_round: tff.Computation | None, *, remembers: bool) -> None:
    """Refuse a traced ``next`` that does not fit the argument ``client_state``."""
    if next_round is None:
        return
    takes, gives = next_round.type_signature.parameter, next_round.type_signature.result
    takes_three = isinstance(takes, tff.StructType) and len(takes) == 3
    if not remembers:
        if takes_three:
            raise InputError(
                "This process's next takes a third argument. If that is the clients' "
                "own state, give its first value as client_state."
            )
        return
    if takes_three and isinstance(gives, tff.StructType):
        *others, last = gives
        at_clients = getattr(last, "placement", None) is tff.CLIENTS
        if at_clients and others and not any(any(per_client_leaves(t)) for t in others):
            return
    raise InputError(f"{_SIGNATURE}, and nothing else at the clients.")


def without_client_states(output: State) -> tuple[tuple[State, ...], object]:
    """Return what ``next`` returned before the clients' states, and those."""
    if isinstance(output, dict):
        output = tuple(output.values())
    if not isinstance(output, tuple | list | tff.structure.Struct) or len(output) < 2:
        raise InputError(f"{_SIGNATURE}.")
    *others, states = output
    return tuple(others), states


def _key(client: Hashable) -> str:
    return _PREFIX + json.dumps(stored_id(client))


def _copied(arrays: Arrays) -> Arrays:
    return {name: np.array(array) for name, array in arrays.items()}
